// Row sums and column sums from one read, as in the backward of a norm. Each of four blocks takes
// every fourth row. Its threads share out the columns, and keep running sums of their own. A second
// kernel adds up the blocks' parts.
//
//   fuser-opt examples/ir/two_directions.mlir -p fuser-pipeline --emit=cuda
fuser.program sums sizes (m = 10, n = 200) assume (m >= 1, n >= 4, n < 257, n mod 4 == 0) {
  %x = fuser.input 0 : f32[m, n] global
  %row_sums = fuser.alloc : f32[m] global
  %parts = fuser.alloc : f32[4, n] global
  fiter.kernel both_ways by hand {
    %row = fiter.axis m
    %col = fiter.axis n
    %step, %turn = fiter.split %row by 4
    %block = fiter.parallelize %turn grid.x
    %padded = fiter.resize %col left 0 extent 256
    %vector, %part = fiter.split %padded by 4
    %thread = fiter.parallelize %vector block.x
    %lane = fiter.parallelize %part lanes
    %all = fiter.nest (%block, %step, %thread, %lane)
    %threads = fiter.nest (%block, %step, %thread)
    %rows = fiter.nest (%block, %step)
    %cols = fiter.nest (%block, %thread, %lane)

    %value = fiter.load %x[row, col] in %all
    %own = fiter.reduce sum(%value) over [lane] in %all
    %row_sum = fiter.reduce sum(%own) over [thread] in %threads
    fiter.store %row_sum to %row_sums[row] in %rows
    %running = fiter.reduce sum(%value) over [step] in %all
    fiter.store %running to %parts[block, col] in %cols
  }
  %col_sums = fuser.alloc : f32[n] global
  fiter.kernel add_parts by hand {
    %block = fiter.axis 4
    %col = fiter.axis n
    %thread = fiter.parallelize %col block.x
    %all = fiter.nest (%thread, %block)
    %cols = fiter.nest (%thread)
    %part = fiter.load %parts[block, col] in %all
    %total = fiter.reduce sum(%part) over [block] in %all
    fiter.store %total to %col_sums[col] in %cols
  }
  fuser.return (%row_sums, %col_sums)
}
