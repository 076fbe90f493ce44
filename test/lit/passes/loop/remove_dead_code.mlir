// RUN: fuser-opt %s --split-input-file -p remove-dead-code | filecheck %s

// CHECK-LABEL: floop.kernel unobserved
// CHECK-NEXT:    %a = floop.load %x[tx]
// CHECK-NEXT:    %e = fuser.apply exp(%a)
// CHECK-NEXT:    %s = fuser.apply add(%e, %e)
// CHECK-NEXT:    floop.store %s to %x[tx]
// CHECK-NEXT:  }
fuser.program unobserved {
  %x = fuser.input 0 : f32[32] global
  floop.kernel unobserved launch (block.x = 32) {
    floop.let unused = tx*2
    %a = floop.load %x[tx] : f32
    %e = fuser.apply exp(%a) : f32
    %again = fuser.apply exp(%a) : f32
    %s = fuser.apply add(%e, %again) : f32
    %unread = floop.alloc : f32[4] register
    floop.for i < 4 unroll {
      %b = floop.load %x[i] : f32
      floop.store %b to %unread[i]
    }
    floop.store %s to %x[tx]
  }
}

// -----

// Loads with a store between them differ, as do the two zeros, and values in different branches.
// Shared memory, barriers and faults are observed.
// CHECK-LABEL: floop.kernel kept
// CHECK-NEXT:    %tile = floop.alloc
// CHECK-NEXT:    %plus = fuser.constant 0.0
// CHECK-NEXT:    %minus = fuser.constant -0.0
// CHECK-NEXT:    %a = floop.load %x[tx]
// CHECK-NEXT:    floop.store %plus to %x[tx]
// CHECK-NEXT:    %b = floop.load %x[tx]
// CHECK-NEXT:    floop.if (tx < 8) {
// CHECK-NEXT:      %inside = fuser.apply exp(%a)
// CHECK:         %after = fuser.apply exp(%a)
// CHECK-NEXT:    floop.store %minus to %tile[tx]
// CHECK-NEXT:    floop.barrier block
// CHECK-NEXT:    %bad = fuser.apply lt(%after, %b)
// CHECK-NEXT:    floop.fault %bad
fuser.program kept {
  %x = fuser.input 0 : f32[32] global
  floop.kernel kept launch (block.x = 32) {
    %tile = floop.alloc : f32[32] shared
    %plus = fuser.constant 0.0 : f32
    %minus = fuser.constant -0.0 : f32
    %a = floop.load %x[tx] : f32
    floop.store %plus to %x[tx]
    %b = floop.load %x[tx] : f32
    floop.if (tx < 8) {
      %inside = fuser.apply exp(%a) : f32
      floop.store %inside to %x[tx]
    }
    %after = fuser.apply exp(%a) : f32
    floop.store %minus to %tile[tx]
    floop.barrier block
    %bad = fuser.apply lt(%after, %b) : bool
    floop.fault %bad "too small"
  }
}

// -----

// A register just stored is not loaded again, unless the store rounds, is guarded or is overtaken.
// CHECK-LABEL: floop.kernel forwarded
// CHECK-NOT:     %plain
// CHECK:         %rounded = floop.load %narrow[]
// CHECK:         %maybe = floop.load %guarded[]
// CHECK:         %merged = floop.load %total[]
// CHECK-NEXT:    fuser.apply fma(%a, %rounded, %maybe)
fuser.program forwarded {
  %x = fuser.input 0 : f32[32] global
  floop.kernel forwarded launch (block.x = 32) {
    %a = floop.load %x[tx] : f32
    %plain = floop.alloc : f32[] register
    floop.store %a to %plain[]
    %same = floop.load %plain[] : f32
    %narrow = floop.alloc : bf16[] register
    floop.store %a to %narrow[]
    %rounded = floop.load %narrow[] : f32
    %guarded = floop.alloc : f32[] register
    floop.store %rounded to %guarded[]
    floop.store %a to %guarded[] if (tx < 8)
    %maybe = floop.load %guarded[] : f32
    %total = floop.alloc : f32[] register
    floop.store %a to %total[]
    floop.reduce sum(%total) over [block.x]
    %merged = floop.load %total[] : f32
    %s = fuser.apply fma(%same, %rounded, %maybe) : f32
    %y = fuser.apply add(%s, %merged) : f32
    floop.store %y to %x[tx]
  }
}
