// RUN: fuser-opt %s --split-input-file --verify-diagnostics

fuser.program bad {
  // expected-error @below {{index_bits is 32 or 64}}
  fgpu.kernel k index_bits 16 {}
}

// -----

fuser.program bad {
  // expected-error @below {{cannot hold floop.barrier}}
  fgpu.kernel k {
    floop.barrier block
  }
}

// -----

fuser.program bad {
  %h = fuser.input 1 : f16[8] global
  // expected-error @below {{fgpu.load gives a narrow float}}
  fgpu.kernel k {
    %v = fgpu.load %h[0] : f16
  }
}

// -----

fuser.program bad sizes (m = 4) {
  fgpu.kernel k {
    // expected-error @below {{m is not bound here}}
    fgpu.let i = m
  }
}

// -----

fuser.program bad {
  fgpu.kernel k {
    // expected-error @below {{one thread's loop is not bound to hardware}}
    fgpu.for i < 4 block.x {}
  }
}

// -----

fuser.program bad {
  fgpu.kernel k {
    fgpu.let i = 4
    // expected-error @below {{an unrolled loop needs a constant extent, got i}}
    fgpu.for j < i unroll {}
  }
}

// -----

fuser.program bad {
  fgpu.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{binds an integer, not f32}}
    fgpu.bind i = %one below 8
  }
}

// -----

fuser.program bad {
  fgpu.kernel k {
    // expected-error @below {{shared memory needs an offset}}
    %v = fgpu.alloc : f32[4] shared
  }
}

// -----

fuser.program bad {
  fgpu.kernel k {
    // expected-error @below {{offset 4 is no multiple of 16}}
    %v = fgpu.alloc at 4 : f32[4] shared
  }
}

// -----

fuser.program bad sizes (m = 4) {
  %x = fuser.input 0 : f32[m, 8] global
  fgpu.kernel k {
    // expected-error @below {{expected 1 indices, got 2}}
    %v = fgpu.load %x[0, 0] : f32
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fgpu.kernel k {
    %int = fuser.constant 1 : i64
    // expected-error @below {{the buffer holds f32, not i64}}
    fgpu.store %int to %y[0]
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fgpu.kernel k {
    %r = fgpu.alloc : f32[8] register
    // expected-error @below {{moves a power of two of elements}}
    fgpu.copy %y[0] to %r[0] width 3
  }
}

// -----

fuser.program bad {
  fgpu.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{takes a bool}}
    fgpu.fault %one "bad"
  }
}

// -----

fuser.program bad {
  fgpu.kernel k {
    fgpu.for i < 2 serial {
      // expected-error @below {{must be in no loop or branch}}
      fgpu.await_previous
    }
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[1] global
  fgpu.kernel k {
    %one = fuser.constant 1.0 : f32
    fgpu.store %one to %y[0]
    // expected-error @below {{must come before every write to global memory}}
    fgpu.await_previous
  }
}
