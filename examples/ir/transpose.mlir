// A transpose through a tile of shared memory, with wide accesses to global memory on both sides.
// The load runs along the rows of x, and the store along those of y. The swizzle spreads a column
// of the tile over the banks. The barrier and the guards follow from this.
//
//   fuser-opt examples/ir/transpose.mlir -p fuser-pipeline --emit=cuda
fuser.program transpose sizes (m = 72, n = 40) assume (m >= 4, n >= 4, m mod 4 == 0, n mod 4 == 0) {
  %x = fuser.input 0 : f32[m, n] global
  %y = fuser.alloc : f32[n, m] global
  fiter.kernel transpose by hand {
    %row = fiter.axis m
    %col = fiter.axis n
    %tile_row, %i = fiter.split %row by 32
    %tile_col, %j = fiter.split %col by 32
    %down = fiter.parallelize %tile_row grid.y
    %across = fiter.parallelize %tile_col grid.x

    %by_rows = fiter.merge %i, %j
    %load_vector, %load_part = fiter.split %by_rows by 4
    %loader = fiter.parallelize %load_vector block.x
    %load_lane = fiter.parallelize %load_part lanes
    %loading = fiter.nest (%down, %across, %loader, %load_lane)

    %by_cols = fiter.merge %j, %i
    %store_vector, %store_part = fiter.split %by_cols by 4
    %storer = fiter.parallelize %store_vector block.x
    %store_lane = fiter.parallelize %store_part lanes
    %storing = fiter.nest (%down, %across, %storer, %store_lane)

    %chunk, %word = fiter.split %j by 4
    %spread = fiter.swizzle %chunk by i div 4

    %loaded = fiter.load %x[row, col] in %loading
    %tile = fiter.copy %loaded in %loading space shared layout [i, spread, word]
    %turned = fiter.copy %tile in %storing
    fiter.store %turned to %y[col, row] in %storing
  }
  fuser.return (%y)
}
