// A loop as people write it to be safe, with a barrier after every access. The buffer has two
// halves that take turns, so `remove-redundant-syncs` leaves one barrier of the three.
//
//   fuser-opt examples/ir/cautious_barriers.mlir -p remove-redundant-syncs
fuser.program reverse_rows sizes (m = 5) assume (m >= 1) {
  %x = fuser.input 0 : f32[m, 128] global
  %y = fuser.alloc : f32[m, 128] global
  floop.kernel reverse_rows launch (block.x = 128) {
    %turns = floop.alloc : f32[2, 128] shared
    floop.for row < m serial {
      %element = floop.load %x[row, tx] : f32
      floop.store %element to %turns[row mod 2, tx]
      floop.barrier block
      %mirrored = floop.load %turns[row mod 2, 127 - tx] : f32
      floop.barrier block
      floop.store %mirrored to %y[row, tx]
      floop.barrier block
    }
  }
  fuser.return (%y)
}
