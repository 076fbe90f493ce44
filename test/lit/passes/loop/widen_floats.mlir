// RUN: fuser-opt %s --split-input-file -p widen-floats | filecheck %s

// Loaded registers stay packed, results wait as f32 for the copy, and a plain move is untouched.
// CHECK-LABEL: floop.kernel lanes
// CHECK-NEXT:    %xr = floop.alloc : bf16[8] register
// CHECK-NEXT:    %yr = floop.alloc : f32[8] register
// CHECK-NEXT:    %raw = floop.alloc : bf16[8] register
// CHECK:           %a = floop.load %xr[v] : f32
// CHECK-NEXT:      %e = fuser.apply exp(%a) : f32
// CHECK-NEXT:      floop.store %e to %yr[v]
fuser.program lanes {
  %x = fuser.input 0 : bf16[16] global
  %y = fuser.alloc : bf16[16] global
  floop.kernel lanes {
    %xr = floop.alloc : bf16[8] register
    %yr = floop.alloc : bf16[8] register
    %raw = floop.alloc : bf16[8] register
    floop.copy %x[0] to %xr[0] width 8
    floop.for v < 8 lanes {
      %a = floop.load %xr[v] : bf16
      %f = fuser.apply cast(%a) : f32
      %e = fuser.apply exp(%f) : f32
      %h = fuser.apply cast(%e) : bf16
      floop.store %h to %yr[v]
    }
    floop.copy %yr[0] to %y[0] width 8
    floop.copy %x[8] to %raw[0] width 8
    floop.copy %raw[0] to %y[8] width 8
  }
}

// -----

// A rounding stays if arithmetic reads it, or if the store is of another type.
// CHECK-LABEL: floop.kernel seen
// CHECK-NEXT:    %a = floop.load %x[0] : f64
// CHECK-NEXT:    [[SINGLE:%\d+]] = fuser.apply cast(%a) : f32
// CHECK-NEXT:    %h = fuser.apply round_to_bf16([[SINGLE]]) : f32
// CHECK-NEXT:    %tenth = fuser.constant 0.10009765625 : f32
// CHECK-NEXT:    %sum = fuser.apply add(%h, %tenth)
// CHECK-NEXT:    %first = fuser.apply round_to_bf16(%sum)
// CHECK-NEXT:    floop.store %first to %y[0]
fuser.program seen {
  %x = fuser.input 0 : f64[1] global
  %y = fuser.alloc : f16[1] global
  floop.kernel seen {
    %a = floop.load %x[0] : f64
    %h = fuser.apply cast(%a) : bf16
    %tenth = fuser.constant 0.1 : bf16
    %f = fuser.apply cast(%h) : f32
    %g = fuser.apply cast(%tenth) : f32
    %sum = fuser.apply add(%f, %g) : f32
    %first = fuser.apply cast(%sum) : bf16
    %second = fuser.apply cast(%first) : f16
    floop.store %second to %y[0]
  }
}

// -----

// A choice among exact values needs no rounding, nor does one that is only stored.
// CHECK-LABEL: floop.kernel choices
// CHECK-NOT:     round_to
// CHECK:         %either = fuser.apply where(%c, %e, %a) : f32
// CHECK-NEXT:    floop.store %either to %y[0]
fuser.program choices {
  %x = fuser.input 0 : f16[1] global
  %y = fuser.alloc : f16[1] global
  floop.kernel choices {
    %a = floop.load %x[0] : f16
    %f = fuser.apply cast(%a) : f32
    %zero = fuser.constant 0.0 : f32
    %relu = fuser.apply maximum(%f, %zero) : f32
    %h = fuser.apply cast(%relu) : f16
    %g = fuser.apply cast(%h) : f32
    %e = fuser.apply exp(%g) : f32
    %c = fuser.apply lt(%e, %f) : bool
    %r = fuser.apply cast(%e) : f16
    %either = fuser.apply where(%c, %r, %a) : f16
    floop.store %either to %y[0]
  }
}

// -----

// Registers that are read back hold rounded values: packed, or a lone one as f32.
// CHECK-LABEL: floop.kernel read_back
// CHECK-NEXT:    %one = floop.alloc : f32[1] register
// CHECK-NEXT:    %pair = floop.alloc : bf16[2] register
// CHECK-NEXT:    %a = floop.load
// CHECK-NEXT:    [[ROUNDED:%\d+]] = fuser.apply round_to_bf16(%a)
// CHECK-NEXT:    floop.store [[ROUNDED]] to %one[0]
fuser.program read_back {
  %x = fuser.input 0 : f32[2] global
  %y = fuser.alloc : bf16[2] global
  floop.kernel read_back {
    %one = floop.alloc : bf16[1] register
    %pair = floop.alloc : bf16[2] register
    %a = floop.load %x[0] : f32
    floop.store %a to %one[0]
    floop.store %a to %pair[0]
    %b = floop.load %one[0] : f32
    %c = floop.load %pair[0] : f32
    %d = fuser.apply mul(%b, %c) : f32
    floop.store %d to %pair[1]
    floop.copy %pair[0] to %y[0] width 2
  }
}
