// RUN: fuser-opt %s -p 'segment,apply-hand-schedule{plan="(Chain((Named(\"total\", (0,)),), Named(\"total\", (0, 1)), (Step(\"partial\", \"partial\", (Leaf(Root(0), \"grid.x\", False), Leaf(Part(Root(1), 32, True, False), \"serial\", True), Leaf(Part(Root(1), 32, True, True), \"block.x\", False)), \"register\", None, False), Step(\"total\", \"compute\", (Leaf(Root(0), \"grid.x\", False), Leaf(Part(Root(1), 32, True, True), \"block.x\", True)), \"register\", None, False))),)"}' | filecheck %s
// RUN: fuser-opt %s -p segment,apply-hand-schedule | filecheck %s --check-prefix=EMPTY

// The plan gives a block to each row, and an rfactor whose partial sums are spread over threads.
// CHECK:      fiter.kernel row_sums_hand by hand
// CHECK:        %col_outer, %col_inner = fiter.split %col by 32
// CHECK-DAG:    %grid_x = fiter.parallelize %row grid.x
// CHECK-DAG:    %block_x = fiter.parallelize %col_inner block.x
// CHECK:        %[[X:.*]] = fiter.load %x[row, col] in %{{.*}} at 1
// CHECK-NEXT:   %partial = fiter.reduce sum(%[[X]]) over [col_outer]
// CHECK-NEXT:   %[[TOTAL:.*]] = fiter.reduce sum(%partial) over [block_x]
// CHECK-NEXT:   fiter.store %[[TOTAL]]

// What the plan does not mention stays serial.
// EMPTY:      fiter.kernel row_sums_hand by hand
// EMPTY-NOT:    fiter.parallelize
// EMPTY:        fiter.reduce sum(%{{.*}}) over [col]
fuser.program row_sums {
  %x = ftensor.input 0 : f32[6, 100]
  %total = ftensor.reduce sum(%x) axes [1] : f32[6]
  ftensor.output %total
}
