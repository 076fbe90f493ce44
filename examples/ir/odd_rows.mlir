// Each row less its maximum, where rows of 1003 floats start at any alignment. The resize shifts a
// row so that its vectors line up with memory. The accesses are then `ragged`: wide in the middle,
// and lane by lane at the two ends.
//
//   fuser-opt examples/ir/odd_rows.mlir -p max-inline-position,analyze-vectorization
fuser.program odd_rows sizes (m = 5) assume (m >= 1) {
  %x = fuser.input 0 : f32[m, 1003] global
  %y = fuser.alloc : f32[m, 1003] global
  fiter.kernel odd_rows by hand {
    %row = fiter.axis m
    %col = fiter.axis 1003
    %aligned = fiter.resize %col left (row*1003) mod 4 extent 1006
    %vector, %part = fiter.split %aligned by 4
    %turn, %slot = fiter.split %vector by 128
    %block = fiter.parallelize %row grid.x
    %thread = fiter.parallelize %slot block.x
    %k = fiter.parallelize %turn unroll
    %lane = fiter.parallelize %part lanes
    %all = fiter.nest (%block, %thread, %k, %lane)
    %threads = fiter.nest (%block, %thread)

    %value = fiter.load %x[row, col] in %all
    %own = fiter.reduce max(%value) over [k, lane] in %all
    %peak = fiter.reduce max(%own) over [thread] in %threads
    %shifted = fiter.map sub(%value, %peak) in %all : f32
    fiter.store %shifted to %y[row, col] in %all
  }
  fuser.return (%y)
}
