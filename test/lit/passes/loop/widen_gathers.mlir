// RUN: fuser-opt %s --split-input-file -p widen-gathers | filecheck %s

// Even and odd elements share their two chunks.
// CHECK-LABEL: floop.kernel pairs
// CHECK-NEXT:    %window = floop.alloc : f32[8] register
// CHECK-NEXT:    floop.copy %x[tx*8] to %window[0] width 4
// CHECK-NEXT:    floop.copy %x[tx*8 + 4] to %window[4] width 4
// CHECK-NEXT:    floop.for lane < 4 lanes {
// CHECK-NEXT:      floop.load %window[lane*2]
// CHECK-NEXT:      floop.load %window[lane*2 + 1]
fuser.program pairs {
  %x = fuser.input 0 : f32[256] global
  %y = fuser.alloc : f32[128] global
  floop.kernel pairs launch (block.x = 32) {
    floop.for lane < 4 lanes {
      %even = floop.load %x[tx*8 + lane*2] : f32
      %odd = floop.load %x[tx*8 + lane*2 + 1] : f32
      %sum = fuser.apply add(%even, %odd) : f32
      floop.store %sum to %y[tx*4 + lane]
    }
  }
}

// -----

// Not for a long stride, a start that is not aligned, or a buffer that the kernel writes.
// CHECK-LABEL: floop.kernel refused
// CHECK-NOT:     floop.copy
fuser.program refused {
  %x = fuser.input 0 : f32[512] global
  %y = fuser.input 1 : f32[256] global
  floop.kernel refused launch (block.x = 32) {
    floop.for lane < 4 lanes {
      %far = floop.load %x[tx*16 + lane*4] : f32
      %skewed = floop.load %x[tx*9 + lane*2] : f32
      %own = floop.load %y[tx*8 + lane*2] : f32
      %both = fuser.apply add(%far, %skewed) : f32
      %sum = fuser.apply add(%both, %own) : f32
      floop.store %sum to %y[tx*8 + lane*2]
    }
  }
}
