// RUN: fuser-opt %s --split-input-file -p fold-counts | filecheck %s

// CHECK-LABEL: floop.kernel counted
// CHECK-NOT:     floop.for
// CHECK:         fuser.constant 32.0
// CHECK-NOT:     floop.shuffle
fuser.program counted {
  %y = fuser.alloc : f32[32] global
  floop.kernel counted launch (block.x = 32) {
    %count = floop.alloc : f32[] register
    %one = fuser.constant 1.0 : f32
    floop.store %one to %count[]
    floop.for level < 5 unroll {
      %mine = floop.load %count[] : f32
      %other = floop.shuffle %mine xor pow2(level)
      %both = fuser.apply add(%mine, %other) : f32
      floop.store %both to %count[]
    }
    %all = floop.load %count[] : f32
    floop.store %all to %y[tx]
  }
}

// -----

// After a guarded store the threads differ.
// CHECK-LABEL: floop.kernel guarded
// CHECK:         floop.shuffle
fuser.program guarded {
  %y = fuser.alloc : f32[32] global
  floop.kernel guarded launch (block.x = 32) {
    %count = floop.alloc : f32[] register
    %zero = fuser.constant 0.0 : f32
    %one = fuser.constant 1.0 : f32
    floop.store %zero to %count[]
    floop.store %one to %count[] if (tx < 20)
    floop.for level < 5 unroll {
      %mine = floop.load %count[] : f32
      %other = floop.shuffle %mine xor pow2(level)
      %both = fuser.apply add(%mine, %other) : f32
      floop.store %both to %count[]
    }
    %all = floop.load %count[] : f32
    floop.store %all to %y[tx]
  }
}
