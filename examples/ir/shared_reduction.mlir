// Row sums, with a tree in shared memory. There is no barrier here: `insert-syncs` places them.
//
//   fuser-opt examples/ir/shared_reduction.mlir -p mask-thread-extents,insert-syncs
fuser.program row_sums sizes (m = 6, n = 1000) assume (m >= 1, n >= 1) {
  %x = fuser.input 0 : f32[m, n] global
  %sums = fuser.alloc : f32[m] global
  floop.kernel row_sums {
    floop.for row < m grid.x {
      %partial = floop.alloc : f32[128] shared
      floop.for thread < 128 block.x {
        %zero = fuser.constant 0.0 : f32
        floop.store %zero to %partial[thread]
        // `registerize` keeps the running sum in a register.
        floop.for step < (n + 127) div 128 serial {
          floop.let column = step*128 + thread
          %element = floop.load %x[row, column] if (column < n) : f32
          %before = floop.load %partial[thread] : f32
          %after = fuser.apply add(%before, %element) : f32
          floop.store %after to %partial[thread]
        }
        floop.for level < 7 unroll {
          floop.let half = pow2(6 - level)
          floop.if (thread < half) {
            %own = floop.load %partial[thread] : f32
            %other = floop.load %partial[thread + half] : f32
            %both = fuser.apply add(%own, %other) : f32
            floop.store %both to %partial[thread]
          }
        }
      }
      // Outside the loop over threads, only thread 0 stores.
      %total = floop.load %partial[0] : f32
      floop.store %total to %sums[row]
    }
  }
  fuser.return (%sums)
}
