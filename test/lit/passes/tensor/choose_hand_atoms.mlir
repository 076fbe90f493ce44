// RUN: fuser-opt %s --split-input-file -p choose-hand-atoms | filecheck %s
// RUN: fuser-opt %s --split-input-file -p choose-hand-atoms,segment,apply-hand-schedule | filecheck %s --check-prefix=ITER
// RUN: fuser-opt %s --split-input-file -p fuser-pipeline --run | filecheck %s --check-prefix=RIGHT

// A cache that travels by tma asks for a warpgroup's atom. Its ring goes to the product.
// RIGHT:     warpgroups: {{.*}} matches the tensor evaluator
// CHECK:     %c = ftensor.contract sum({{.*}}) axes [2] atom wgmma.bf16
// CHECK-NOT: fschedule.cache_after
// CHECK:     fschedule.ring %c stages 3
// ITER:      fiter.kernel warpgroups_hand by hand
// ITER:        fiter.parallelize %row_tile grid.y
// ITER:        fiter.load {{.*}} box [128, 64] stages 3
// ITER-NEXT:   fiter.load {{.*}} box [64, 64] stages 3
// ITER-NEXT:   fiter.contract wgmma.bf16
fuser.program warpgroups {
  %a = ftensor.input 0 : bf16[136, 72]
  %b = ftensor.input 1 : bf16[40, 72]
  %c = ftensor.library linear(%a, %b) : bf16[136, 40]
  ftensor.output %c
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %depth = fiter.axis ?
  %row_tiles, %tile_rows = fiter.split %row by 128
  %groups, %rows = fiter.split %tile_rows by 64
  %col_tiles, %cols = fiter.split %col by 64
  %down = fiter.parallelize %row_tiles grid.y
  %across = fiter.parallelize %col_tiles grid.x
  %group = fiter.parallelize %groups block.y
  %a = fschedule.match a (%row, %depth)
  %tiles = fschedule.cache_after %a
  fschedule.travel %tiles by tma
  fschedule.ring %tiles stages 3 specialized
  %c = fschedule.match c (%row, %col)
  fschedule.place %c on (%down, %across, %group, %rows, %cols) mma [3, 4]
}

// -----

// Without caches it is a warp's. One block takes the tiles down a column in turn.
// RIGHT:     warps: {{.*}} matches the tensor evaluator
// CHECK:     %c = ftensor.contract sum({{.*}}) axes [2] atom mma.f16
// ITER:      fiter.kernel warps_hand by hand
// ITER:        fiter.parallelize %row_tile serial
// ITER:        fiter.contract mma.f16
fuser.program warps {
  %a = ftensor.input 0 : f16[100, 16]
  %b = ftensor.input 1 : f16[16, 40]
  %c = ftensor.library matmul(%a, %b) : f16[100, 40]
  ftensor.output %c
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %row_tiles, %rows = fiter.split %row by 64
  %col_tiles, %cols = fiter.split %col by 64
  %across = fiter.parallelize %col_tiles grid.x
  %c = fschedule.match c (%row, %col)
  fschedule.place %c on (%across, %row_tiles, %rows, %cols) mma [2, 3]
}
