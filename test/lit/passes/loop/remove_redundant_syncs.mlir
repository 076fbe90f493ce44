// RUN: fuser-opt %s --split-input-file -p remove-redundant-syncs | filecheck %s

// CHECK-LABEL: floop.kernel needless
// CHECK-NOT:     floop.barrier
// CHECK:         floop.store %own to %b[tx]
// CHECK-NEXT:    floop.barrier block
// CHECK-NEXT:    floop.load %b
// CHECK-NOT:     floop.barrier
fuser.program needless {
  floop.kernel needless launch (cluster.x = 2, block.x = 32) {
    %a = floop.alloc : f32[32] shared
    %b = floop.alloc : f32[32] shared
    %one = fuser.constant 1.0 : f32
    floop.barrier block
    floop.store %one to %a[tx]
    floop.barrier block
    %own = floop.load %a[tx] : f32
    floop.store %own to %b[tx]
    floop.barrier block
    floop.barrier cluster
    %other = floop.load %b[0] : f32
    floop.barrier block
  }
}

// -----

// The second barrier guards the back edge of the first loop, but not that of a double buffer.
// CHECK-LABEL: floop.kernel loops
// CHECK:         floop.barrier block
// CHECK-NEXT:    floop.load %single
// CHECK-NEXT:    floop.barrier block
// CHECK:         floop.barrier block
// CHECK-NEXT:    floop.load %double
// CHECK-NEXT:    }
fuser.program loops sizes (n = 4) {
  floop.kernel loops launch (block.x = 32) {
    %single = floop.alloc : f32[32] shared
    %double = floop.alloc : f32[2, 32] shared
    %one = fuser.constant 1.0 : f32
    floop.for i < n serial {
      floop.store %one to %single[tx]
      floop.barrier block
      %v = floop.load %single[0] : f32
      floop.barrier block
    }
    floop.for i < n serial {
      floop.store %one to %double[i mod 2, tx]
      floop.barrier block
      %w = floop.load %double[i mod 2, 0] : f32
      floop.barrier block
    }
  }
}

// -----

// These stay: one orders two stores to an output, and one a peer's store.
// CHECK-LABEL: floop.kernel needed
// CHECK:         floop.store %zero to %y
// CHECK-NEXT:    floop.barrier block
// CHECK:         floop.store %one to %inbox
// CHECK-NEXT:    floop.barrier cluster
fuser.program needed {
  %y = fuser.alloc : f32[2, 32] global
  floop.kernel needed launch (cluster.x = 2, block.x = 32) {
    %inbox = floop.alloc : f32[32] shared
    %zero = fuser.constant 0.0 : f32
    %one = fuser.constant 1.0 : f32
    floop.store %zero to %y[cx, tx]
    floop.barrier block
    floop.store %one to %y[cx, 5] if (tx == 0)
    floop.store %one to %inbox[tx] peer 1 - cx
    floop.barrier cluster
    %v = floop.load %inbox[tx] : f32
  }
}
