// RUN: fuser-opt %s --split-input-file -p segment,apply-hand-schedule | filecheck %s
// RUN: fuser-opt %s --split-input-file -p fuser-pipeline --run | filecheck %s --check-prefix=RIGHT
// RUN: not fuser-opt %s -p segment,lower-to-iter 2>&1 | filecheck %s --check-prefix=IGNORED

// IGNORED: lower-to-iter would ignore the schedule

// A block has a row. Each thread sums its steps, and then the block sums those.
// RIGHT:      row_sums: {{.*}} matches the tensor evaluator
// CHECK:      fiter.kernel row_sums_hand by hand
// CHECK:        %col_outer, %col_inner = fiter.split %col by 32
// CHECK-DAG:    %grid_x = fiter.parallelize %row grid.x
// CHECK-DAG:    %block_x = fiter.parallelize %col_inner block.x
// CHECK:        %[[X:.*]] = fiter.load %x[row, col] in %{{.*}} at 1
// CHECK-NEXT:   %partial = fiter.reduce sum(%[[X]]) over [col_outer]
// CHECK-NEXT:   %[[TOTAL:.*]] = fiter.reduce sum(%partial) over [block_x]
// CHECK-NEXT:   fiter.store %[[TOTAL]]
// CHECK-NOT:  fschedule
fuser.program row_sums {
  %x = ftensor.input 0 : f32[6, 100]
  %total = ftensor.reduce sum(%x) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %step, %part = fiter.split %col by 32
  %block = fiter.parallelize %row grid.x
  %thread = fiter.parallelize %part block.x
  %total = fschedule.match total (%row, %col) reducing [1]
  fschedule.place %total on (%block, %step, %thread) reducing [1, 2]
  %partial = fschedule.rfactor %total reducing [1]
}

// -----

// The tile is written along the rows of x, and read along those of y.
// RIGHT:      transpose: {{.*}} matches the tensor evaluator
// CHECK:      fiter.kernel transpose_hand by hand
// CHECK:        %tile = fiter.copy {{.*}} space shared
fuser.program transpose sizes (m = 20, n = 12) {
  %x = ftensor.input 0 : f32[m, n]
  %y = ftensor.permute %x axes [1, 0] : f32[n, m]
  ftensor.output %y order [0, 1]
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %rows, %i = fiter.split %row by 8
  %cols, %j = fiter.split %col by 8
  %down = fiter.parallelize %rows grid.y
  %across = fiter.parallelize %cols grid.x
  %loader = fiter.parallelize %j block.x
  %storer = fiter.parallelize %i block.x
  %x = fschedule.match x (%row, %col)
  %tile = fschedule.cache_after %x
  fschedule.place %tile on (%down, %across, %i, %loader)
  fschedule.space %tile shared
  %y = fschedule.match y (%col, %row)
  fschedule.place %y on (%down, %across, %j, %storer)
}

// -----

// The sum and its quotient are one tensor. The squares share its row loop, and hold a row.
// RIGHT:      means: {{.*}} matches the tensor evaluator
// CHECK:      fiter.kernel means_hand by hand
// CHECK:        %square = fiter.map mul({{.*}} at 1 limit 1
// CHECK:        %computed = fiter.map div
fuser.program means {
  %x = ftensor.input 0 : f32[6, 4]
  %square = ftensor.map mul(%x, %x) : f32[6, 4]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  %count = ftensor.constant 4.0 : f32[]
  %mean = ftensor.map div(%total, %count) : f32[6]
  ftensor.output %mean
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %square = fschedule.match square (%row, %col)
  fschedule.inline %square at 1
  %mean = fschedule.match total (%row, %col) reducing [1]
  fschedule.gives %mean as mean (%row)
  %computed = fschedule.cache_before %mean
  fschedule.inline %computed
  %gone = fschedule.match gone (%row) optional
}

// -----

// A view that is matched is copied. One whose match is optional still launches nothing.
// RIGHT:      views: {{.*}} matches the tensor evaluator
// CHECK:      fiter.kernel views_hand by hand
// CHECK:        fiter.parallelize %{{.*}} block.x
// CHECK:        fiter.store
// CHECK-NOT:    fiter.store
// CHECK:      %turned = fuser.view %x
fuser.program views {
  %x = ftensor.input 0 : f32[6, 4]
  %flat = ftensor.reshape %x : f32[24]
  %turned = ftensor.permute %x axes [1, 0] : f32[4, 6]
  ftensor.output %flat
  ftensor.output %turned
} schedule {
  %element = fiter.axis ?
  %row = fiter.axis ?
  %col = fiter.axis ?
  %thread = fiter.parallelize %element block.x
  %flat = fschedule.match flat (%element)
  fschedule.place %flat on (%thread)
  %turned = fschedule.match turned (%col, %row) optional
}

// -----

// A cache that travels by cp_async is the load itself.
// RIGHT:      staged: {{.*}} matches the tensor evaluator
// CHECK:      fiter.kernel staged_hand by hand
// CHECK:        %tile = fiter.load %x[row, col] {{.*}} space shared asynchronous
fuser.program staged {
  %x = ftensor.input 0 : f32[6, 32]
  %y = ftensor.map neg(%x) : f32[6, 32]
  ftensor.output %y
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %vectors, %lanes = fiter.split %col by 4
  %block = fiter.parallelize %row grid.x
  %loader = fiter.parallelize %vectors block.x
  %lane = fiter.parallelize %lanes lanes
  %storer = fiter.parallelize %col block.x
  %x = fschedule.match x (%row, %col)
  %tile = fschedule.cache_after %x
  fschedule.place %tile on (%block, %loader, %lane)
  fschedule.travel %tile by cp_async
  %y = fschedule.match y (%row, %col)
  fschedule.place %y on (%block, %storer)
}
