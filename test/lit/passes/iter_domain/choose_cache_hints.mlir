// RUN: fuser-opt %s -p choose-cache-hints | filecheck %s

// CHECK-LABEL: fiter.kernel first_pass
// CHECK-NOT:     hint

// What a broadcast reads for every row, and a narrow access, get no hint.
// CHECK-LABEL: fiter.kernel second_pass
// CHECK:         %a = {{.*}} width 4 hint last_use{{$}}
// CHECK-NEXT:    %for_every_row = {{.*}} width 4{{$}}
// CHECK-NEXT:    %narrow = {{.*}} in %all{{$}}
// CHECK-NEXT:    fiter.store {{.*}} width 4 hint last_use{{$}}

// CHECK-LABEL: fiter.kernel other_data
// CHECK-NOT:     hint
fuser.program twice {
  %x = fuser.input 0 : f32[4, 128] global
  %bias = fuser.input 1 : f32[128] global
  %loose = fuser.input 2 : f32[4, 128] global align 4
  %z = fuser.input 3 : f32[4, 128] global
  %y = fuser.alloc : f32[4, 128] global
  fiter.kernel first_pass by hand {
    %row = fiter.axis 4
    %col = fiter.axis 128
    %chunk, %part = fiter.split %col by 4
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%row, %chunk, %v)
    %a = fiter.load %x[row, col] in %all width 4
    fiter.store %a to %y[row, col] in %all width 4
  }
  fiter.kernel second_pass by hand cut "it is too long" {
    %row = fiter.axis 4
    %col = fiter.axis 128
    %chunk, %part = fiter.split %col by 4
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%row, %chunk, %v)
    %a = fiter.load %x[row, col] in %all width 4
    %for_every_row = fiter.load %bias[col] in %all width 4
    %narrow = fiter.load %loose[row, col] in %all
    fiter.store %a to %y[row, col] in %all width 4
  }
  fiter.kernel other_data by hand cut "it is apart" {
    %row = fiter.axis 4
    %col = fiter.axis 128
    %chunk, %part = fiter.split %col by 4
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%row, %chunk, %v)
    %a = fiter.load %z[row, col] in %all width 4
    fiter.store %a to %y[row, col] in %all width 4
  }
}
