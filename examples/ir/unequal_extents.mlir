// The sum of each window of five elements. A block stages 68 elements to compute 64 sums, and
// copies a header of `k`: three loops of different extents on `block.x`. The launch takes the
// largest, and the others get guards.
//
//   fuser-opt examples/ir/unequal_extents.mlir -p mask-thread-extents,insert-syncs
fuser.program window_sums sizes (blocks = 3, k = 10) assume (blocks >= 1, k >= 1, k <= 128) {
  %x = fuser.input 0 : f32[blocks, 68] global
  %header = fuser.input 1 : f32[k] global
  %sums = fuser.alloc : f32[blocks, 64] global
  %copy = fuser.alloc : f32[k] global
  floop.kernel window_sums {
    floop.for block < blocks grid.x {
      %staged = floop.alloc : f32[68] shared
      floop.for i < 68 block.x {
        %element = floop.load %x[block, i] : f32
        floop.store %element to %staged[i]
      }
      floop.for i < 64 block.x {
        %sum = floop.alloc : f32[1] register
        %zero = fuser.constant 0.0 : f32
        floop.store %zero to %sum[0]
        floop.for tap < 5 unroll {
          %before = floop.load %sum[0] : f32
          %neighbour = floop.load %staged[i + tap] : f32
          %after = fuser.apply add(%before, %neighbour) : f32
          floop.store %after to %sum[0]
        }
        %total = floop.load %sum[0] : f32
        floop.store %total to %sums[block, i]
      }
    }
    // Outside the loop over blocks, only block 0 stores.
    floop.for i < k block.x {
      %word = floop.load %header[i] : f32
      floop.store %word to %copy[i]
    }
  }
  fuser.return (%sums, %copy)
}
