// RUN: fuser-opt %s --split-input-file -p hoist-loads | filecheck %s

// CHECK-LABEL: floop.kernel ahead
// CHECK-NEXT:    %a = floop.load %x[tx]
// CHECK-NEXT:    %b = floop.load %x[tx + 32] if (tx < 9)
// CHECK-NEXT:    %r = floop.alloc
// CHECK-NEXT:    floop.for i < 2 unroll {
// CHECK-NEXT:      floop.copy
// CHECK-NEXT:    }
// CHECK-NEXT:    fuser.apply exp
// CHECK-NEXT:    floop.store
fuser.program ahead {
  %x = fuser.input 0 : f32[256] global
  %y = fuser.alloc : f32[32] global
  floop.kernel ahead launch (block.x = 32) {
    %a = floop.load %x[tx] : f32
    %e = fuser.apply exp(%a) : f32
    floop.store %e to %y[tx]
    %b = floop.load %x[tx + 32] if (tx < 9) : f32
    %r = floop.alloc : f32[8] register
    floop.for i < 2 unroll {
      floop.copy %x[i*128 + tx*4] to %r[i*4] width 4
    }
  }
}

// -----

// Each load stops at what it needs: a store through a view, its index, its registers' last reader.
// CHECK-LABEL: floop.kernel stops
// CHECK:         floop.store %e to %alias
// CHECK-NEXT:    %b = floop.load %x[1]
// CHECK:         floop.bind j
// CHECK-NEXT:    %c = floop.load %z[j]
// CHECK:         %old = floop.load %r[0]
// CHECK-NEXT:    floop.copy %z[4]
// CHECK-NEXT:    fuser.apply exp(%old)
fuser.program stops {
  %x = fuser.input 0 : f32[8] global
  %z = fuser.input 1 : f32[8] global
  %alias = fuser.view %x offset 1 : f32[4] global align 4
  floop.kernel stops {
    %r = floop.alloc : f32[4] register
    floop.copy %z[0] to %r[0] width 4
    %a = floop.load %x[0] : f32
    %e = fuser.apply exp(%a) : f32
    floop.store %e to %alias[0]
    %label = fuser.apply cast(%e) : i32
    %b = floop.load %x[1] : f32
    floop.bind j = %label below 8
    %f = fuser.apply exp(%b) : f32
    %c = floop.load %z[j] : f32
    %old = floop.load %r[0] : f32
    %g = fuser.apply exp(%old) : f32
    floop.copy %z[4] to %r[0] width 4
  }
}

// -----

// None leaves its branch, or crosses a barrier, a shuffle or a loop that reduces.
// CHECK-LABEL: floop.kernel walls
// CHECK:         floop.barrier
// CHECK-NEXT:    %b = floop.load
// CHECK-NEXT:    floop.shuffle
// CHECK-NEXT:    %c = floop.load
// CHECK:           floop.store %sum
// CHECK-NEXT:    }
// CHECK-NEXT:    %d = floop.load
// CHECK-NEXT:    floop.if
// CHECK-NEXT:      %f = floop.load
// CHECK-NEXT:      fuser.apply exp
fuser.program walls {
  %x = fuser.input 0 : f32[32] global
  floop.kernel walls launch (block.x = 32) {
    %total = floop.alloc : f32[1] register
    %a = floop.load %x[0] : f32
    floop.store %a to %total[0]
    floop.barrier block
    %b = floop.load %x[1] : f32
    %other = floop.shuffle %b xor 1
    %c = floop.load %x[2] : f32
    floop.for i < 4 unroll {
      %old = floop.load %total[0] : f32
      %sum = fuser.apply add(%old, %c) : f32
      floop.store %sum to %total[0]
    }
    %d = floop.load %x[3] : f32
    floop.if (tx < 4) {
      %e = fuser.apply exp(%d) : f32
      %f = floop.load %x[tx] : f32
    }
  }
}
