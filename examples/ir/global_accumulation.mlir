// Two ways to accumulate into global memory. Each thread adds its column of `x` to its own element
// of `columns`, which `registerize` loads once and stores once. All threads add to `total`, which
// takes an atomic `accumulate`.
//
//   fuser-opt examples/ir/global_accumulation.mlir -p mask-thread-extents,registerize
fuser.program accumulate sizes (m = 9, n = 300) assume (m >= 1, n >= 1) {
  %x = fuser.input 0 : f32[m, n] global
  %columns = fuser.input 1 : f32[n] global
  %total = fuser.input 2 : f32[1] global
  floop.kernel accumulate {
    floop.for block < (n + 127) div 128 grid.x {
      floop.for thread < 128 block.x {
        floop.let column = block*128 + thread
        floop.if (column < n) {
          floop.for row < m serial {
            %before = floop.load %columns[column] : f32
            %element = floop.load %x[row, column] : f32
            %after = fuser.apply add(%before, %element) : f32
            floop.store %after to %columns[column]
          }
          %sum = floop.load %columns[column] : f32
          floop.store %sum to %total[0] accumulate
        }
      }
    }
  }
  fuser.return (%columns, %total)
}
