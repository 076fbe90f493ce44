// RUN: fuser-opt %s --split-input-file -p hoist-indices | filecheck %s

// Offsets and their guards share one sum.
// CHECK-LABEL: floop.kernel repeated
// CHECK-NEXT:    floop.let [[AT:\w+]] = bx*32 + tx
// CHECK-NEXT:    floop.load %x[[[AT]]] if ([[AT]] < n)
// CHECK-NEXT:    floop.store %a to %y[[[AT]]*2 + 1] if ([[AT]] < n)
fuser.program repeated sizes (n = 100) {
  %x = fuser.input 0 : f32[n] global
  %y = fuser.alloc : f32[n*2] global
  floop.kernel repeated launch (grid.x = (n + 31) div 32, block.x = 32) {
    %a = floop.load %x[bx*32 + tx] if (bx*32 + tx < n) : f32
    floop.store %a to %y[bx*64 + tx*2 + 1] if (bx*32 + tx < n)
  }
}

// -----

// Each part rises out of the loops that it ignores, and no further.
// CHECK-LABEL: floop.kernel nested
// CHECK:         floop.let [[ROW:\w+]] = tx div 3
// CHECK-NEXT:    floop.for i < 8 serial {
// CHECK-NEXT:      floop.let [[START:\w+]] = {{.*}}[[ROW]]
// CHECK-NEXT:      floop.for j < 8 serial {
// CHECK-NEXT:        floop.store %one to %y[[[START]]*8 + j]
fuser.program nested {
  %y = fuser.alloc : f32[1024] global
  floop.kernel nested launch (block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.for i < 8 serial {
      floop.for j < 8 serial {
        floop.store %one to %y[(tx div 3)*64 + i*8 + j]
      }
    }
  }
}

// -----

// CHECK-LABEL: floop.kernel looked_up
// CHECK-NOT:     floop.let
// CHECK:         floop.bind j
// CHECK-NEXT:    floop.let [[AT:\w+]] = j*32 + tx
fuser.program looked_up {
  %labels = fuser.input 0 : i64[32] global
  %y = fuser.input 1 : f32[256] global
  floop.kernel looked_up launch (block.x = 32) {
    %label = floop.load %labels[tx] : i64
    floop.bind j = %label below 8
    %a = floop.load %y[j*32 + tx] : f32
    floop.store %a to %y[j*32 + tx]
  }
}

// -----

// What is used once stays, and what depends on sizes alone is left to the host.
// CHECK-LABEL: floop.kernel left_alone
// CHECK-NOT:     floop.let
fuser.program left_alone sizes (n = 100) {
  %y = fuser.input 0 : f32[n] global
  floop.kernel left_alone launch (grid.x = 2, block.x = 32) {
    %a = floop.load %y[n div 3] : f32
    floop.store %a to %y[bx*32 + tx + n div 3]
  }
}
