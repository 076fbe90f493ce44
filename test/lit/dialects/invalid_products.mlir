// RUN: fuser-opt %s --split-input-file --verify-diagnostics

fuser.program bad {
  %a = ftensor.input 0 : f16[4, 8]
  %b = ftensor.input 1 : f16[4, 8]
  // expected-error @below {{is one sum of two tensors' products}}
  %c = ftensor.contract max(%a, %b) axes [1] : f16[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f16[4, 8]
  %b = ftensor.input 1 : bf16[4, 8]
  // expected-error @below {{cannot multiply f16 by bf16}}
  %c = ftensor.contract sum(%a, %b) axes [1] : f32[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : i8[4, 8]
  %b = ftensor.input 1 : u8[4, 8]
  // expected-error @below {{sums in i32, so cannot give i8}}
  %c = ftensor.contract sum(%a, %b) axes [1] : i8[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f16[4, 8]
  %b = ftensor.input 1 : f16[4, 8]
  // expected-error @below {{mma.bf16 cannot multiply f16 by f16}}
  %c = ftensor.contract sum(%a, %b) axes [1] atom mma.bf16 : f16[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f16[4, 8]
  %b = ftensor.input 1 : f16[4, 8]
  // expected-error @below {{unknown atom mma.f64: choose from}}
  %c = ftensor.contract sum(%a, %b) axes [1] atom mma.f64 : f16[4]
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %v = fiter.constant 0.0 : f32
    // expected-error @below {{takes one i8, and one i8 for each result}}
    %s = fiter.contract mma.s8(%v, %v) over [i] in %all : i32
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %v = fiter.constant 0.0 : f32
    // expected-error @below {{gives f32}}
    %s = fiter.contract mma.tf32(%v, %v) over [i] in %all : f16
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %v = fiter.constant 0.0 : f32
    // expected-error @below {{j is not in its nest}}
    %s = fiter.contract mma.tf32(%v, %v) over [j] in %all : f32
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %v = fiter.constant 0.0 : f32
    // expected-error @below {{lies at a row and a column}}
    %s = fiter.contract mma.tf32(%v, %v) over [i] within [i] in %all : f32
  }
}

// -----

fuser.program bad {
  %x = fuser.input 0 : f32[64, 64] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    // expected-error @below {{a box has two sides}}
    %t = fiter.load %x[0, 0] in %all box [64]
  }
}

// -----

fuser.program bad {
  %x = fuser.input 0 : f32[64, 64] global
  floop.kernel k {
    %line = floop.alloc at 0 : f32[2048] shared
    // expected-error @below {{tiles lie in a ring}}
    fuser.tile_copy %x[0, 0] to %line[0, 0] rows 64
  }
}

// -----

fuser.program bad {
  %x = fuser.input 0 : f32[64, 64] global
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    // expected-error @below {{a place in a ring is a slot and an offset}}
    fuser.tile_copy %x[0, 0] to %ring[0] rows 64
  }
}

// -----

fuser.program bad {
  %h = fuser.input 0 : f16[64, 64] global
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    // expected-error @below {{keeps the dtype}}
    fuser.tile_copy %h[0, 0] to %ring[0, 0] rows 64
  }
}

// -----

fuser.program bad {
  %row = fuser.input 0 : f32[64] global
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    // expected-error @below {{copies from 2 to 5 axes}}
    fuser.tile_copy %row[0] to %ring[0, 0] rows 64
  }
}

// -----

fuser.program bad {
  %x = fuser.input 0 : f32[64, 64] global
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    // expected-error @below {{expected 2 indices}}
    fuser.tile_copy %x[0] to %ring[0, 0] rows 64
  }
}

// -----

fuser.program bad {
  %odd = fuser.input 0 : f32[64, 63] global
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    // expected-error @below {{its rows are contiguous, and aligned}}
    fuser.tile_copy %odd[0, 0] to %ring[0, 0] rows 64
  }
}

// -----

fuser.program bad {
  %x = fuser.input 0 : f32[64, 64] global
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    // expected-error @below {{copies 8, 16, ... or 256 rows}}
    fuser.tile_copy %x[0, 0] to %ring[0, 0] rows 60
  }
}

// -----

fuser.program bad {
  %x = fuser.input 0 : f32[64, 64] global
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    %full = floop.alloc at 16384 : u64[2] shared
    // expected-error @below {{signals at one index}}
    fuser.tile_copy %x[0, 0] to %ring[0, 0] rows 64 signals %full
  }
}

// -----

fuser.program bad {
  %x = fuser.input 0 : f32[64, 64] global
  floop.kernel k {
    %r = floop.alloc : f32[4] register
    // expected-error @below {{fills shared memory of its dtype}}
    fuser.async_fill %x offset 0 to %r offset 0 count 4
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    %i = floop.alloc : i32[4] register
    // expected-error @below {{keeps the dtype}}
    fuser.load_matrices %ring[0, 0] to %i at 0
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    %r = floop.alloc : f32[4] register
    // expected-error @below {{turns only 16-bit elements}}
    fuser.load_matrices %ring[0, 0] to %r at 0 turned
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[4] register
    %i = floop.alloc : i32[4] register
    // expected-error @below {{rounds registers}}
    fuser.round_pairs %r to %i
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[4] register
    %n = floop.alloc : f16[2] register
    // expected-error @below {{takes pairs}}
    fuser.round_pairs %r to %n
  }
}

// -----

fuser.program bad target sm_80 {
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    %r = floop.alloc : f32[4] register
    // expected-error @below {{sm_80 has no wgmma.tf32}}
    fuser.mma wgmma.tf32 %ring[0, 0] by %ring[1, 0] into (%r) at 0
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[4] register
    // expected-error @below {{expected 4 registers}}
    fuser.mma mma.tf32 %r[0, 1] by %r[0, 1] into (%r) at 0
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    %r = floop.alloc : f32[4] register
    // expected-error @below {{mma.tf32 takes registers}}
    fuser.mma mma.tf32 %ring[0, 0] by %r[0, 1] into (%r) at 0
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %i = floop.alloc : i32[4] register
    %r = floop.alloc : f32[4] register
    // expected-error @below {{mma.tf32 takes f32, not i32}}
    fuser.mma mma.tf32 %i[0, 1, 2, 3] by %r[0, 1] into (%r) at 0
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %ring = floop.alloc at 0 : f32[2, 2048] shared
    %r = floop.alloc : f32[4] register
    // expected-error @below {{wgmma.tf32 cannot turn a tile}}
    fuser.mma wgmma.tf32 %ring[0, 0] by %ring[1, 0] turned into (%r) at 0
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[4] register
    // expected-error @below {{has no 16 columns}}
    fuser.mma mma.tf32 %r[0, 1, 2, 3] by %r[0, 1] into (%r) at 0 columns 16
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[4] register
    %i = floop.alloc : i32[4] register
    // expected-error @below {{adds to f32}}
    fuser.mma mma.tf32 %r[0, 1, 2, 3] by %r[0, 1] into (%i) at 0
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %line = floop.alloc at 0 : f32[2048] shared
    // expected-error @below {{takes shared u64s}}
    fuser.await_signal %line at 0 parity 0
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %full = floop.alloc at 16384 : u64[2] shared
    // expected-error @below {{expects from 1 to a million arrivals}}
    fuser.signal_init %full at 0 count 0
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %full = floop.alloc at 16384 : u64[2] shared
    // expected-error @below {{expects bytes only in its block}}
    fuser.signal %full at 0 peer 1 expects 16
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{keeps 24, 32, ... or 256 registers}}
    fuser.keep_registers 100
  }
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f16[16, 1, 64]
  %b = ftensor.input 1 : f16[1, 16, 64]
  // expected-error @below {{has the dtypes of mma.bf16}}
  %s = ftensor.dot mma.bf16(%a, %b) along depth : f32[16, 16]
}

// -----

fuser.program bad {
  %s = ftensor.input 0 : f32[16, 1, 32]
  %v = ftensor.input 1 : bf16[1, 64, 32]
  // expected-error @below {{is a sum, or a weighted softmax}}
  %o = ftensor.chain max(%s, %v) axes [2] atom mma.bf16 : f32[16, 64]
}

// -----

fuser.program bad {
  %s = ftensor.input 0 : f32[16, 1, 32]
  %v = ftensor.input 1 : f16[1, 64, 32]
  // expected-error @below {{mma.bf16 cannot take its values}}
  %o = ftensor.chain sum(%s, %v) axes [2] atom mma.bf16 : f32[16, 64]
}

// -----

fuser.program bad {
  %s = ftensor.input 0 : bf16[16, 1, 32]
  %v = ftensor.input 1 : bf16[1, 64, 32]
  // expected-error @below {{all but its values are f32}}
  %o = ftensor.chain sum(%s, %v) axes [2] atom mma.bf16 : f32[16, 64]
}

// -----

fuser.program bad {
  %s = ftensor.input 0 : f32[16, 1, 32]
  %v = ftensor.input 1 : bf16[1, 64, 32]
  // expected-error @below {{sums its last axis}}
  %o = ftensor.chain sum(%s, %v) axes [1] atom mma.bf16 : f32[16, 32]
}
