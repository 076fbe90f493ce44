// RUN: fuser-opt %s --split-input-file --verify-diagnostics

fuser.program bad {
  // expected-error @below {{launches only hardware dimensions}}
  floop.kernel k launch (unroll = 4) {}
}

// -----

fuser.program bad {
  // expected-error @below {{launches a dimension twice}}
  floop.kernel k launch (block.x = 4, block.x = 8) {}
}

// -----

fuser.program bad {
  // expected-error @below {{cannot hold fgpu.barrier}}
  floop.kernel k {
    fgpu.barrier block
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  floop.kernel k {
    floop.for i < 4 serial {}
    // expected-error @below {{i is not bound here}}
    %v = floop.load %y[i] : f32
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{tx is not bound here}}
    floop.let i = tx
  }
}

// -----

fuser.program bad sizes (m = 4) {
  floop.kernel k {
    // expected-error @below {{m is already bound}}
    floop.let m = 1
  }
}

// -----

fuser.program bad sizes (m = 4) {
  floop.kernel k {
    // expected-error @below {{an unrolled loop needs a constant extent, got m}}
    floop.for i < m unroll {}
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    floop.for i < 4 block.x {
      // expected-error @below {{is inside another loop bound to block.x}}
      floop.for j < 4 block.x {}
    }
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{binds an integer, not f32}}
    floop.bind i = %one below 8
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{a kernel allocates register or shared memory, not global}}
    %v = floop.alloc : f32[4] global
  }
}

// -----

fuser.program bad sizes (m = 4) {
  floop.kernel k {
    // expected-error @below {{registers need a constant count, got m}}
    %v = floop.alloc : f32[m] register
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{only shared memory has an offset}}
    %v = floop.alloc at 0 : f32[4] register
  }
}

// -----

fuser.program bad sizes (m = 4) {
  %x = fuser.input 0 : f32[m, 8] global
  floop.kernel k {
    // expected-error @below {{expected 2 indices, got 1}}
    %v = floop.load %x[0] : f32
  }
}

// -----

fuser.program bad sizes (m = 4) {
  %x = fuser.input 0 : f32[m, 8] global
  floop.kernel k {
    // expected-error @below {{expected 1 indices, got 2}}
    %v = floop.load %x[0, 0] flat : f32
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  floop.kernel k {
    // expected-error @below {{the buffer holds f32, not f64}}
    %v = floop.load %y[0] : f64
  }
}

// -----

fuser.program bad {
  %p = fuser.input 2 : f32[] param
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{cannot write a param}}
    floop.store %one to %p[]
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{a peer shares only shared memory}}
    floop.store %one to %y[0] peer 1
  }
}

// -----

fuser.program bad {
  %h = fuser.input 1 : f16[8] global
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{accumulates into global elements of 32 or 64 bits}}
    floop.store %one to %h[0] accumulate
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  floop.kernel k {
    %tile = floop.alloc at 0 : f32[8] shared
    // expected-error @below {{copies between registers and global or shared memory}}
    floop.copy %y[0] to %tile[0] width 4
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %narrow = floop.alloc : bf16[8] register
    %wide = floop.alloc : f32[8] register
    // expected-error @below {{between registers it takes one dtype and no guard}}
    floop.copy %narrow[0] to %wide[0] width 4
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  floop.kernel k {
    %r = floop.alloc : f32[8] register
    // expected-error @below {{moves a power of two of elements, from 2 up to 16 bytes}}
    floop.copy %y[0] to %r[0] width 8
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %int = fuser.constant 1 : i64
    // expected-error @below {{takes a bool}}
    floop.fault %int "bad"
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %tile = floop.alloc at 0 : f32[8] shared
    // expected-error @below {{the state must be in registers}}
    floop.reduce sum(%tile) over [block.x]
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[8] register
    %r2 = floop.alloc : f32[4] register
    // expected-error @below {{the state's parts differ in shape}}
    floop.reduce softmax(%r, %r2) over [block.x]
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[8] register
    // expected-error @below {{blocks wait for the grid only in a cooperative kernel}}
    floop.reduce sum(%r) over [grid.x]
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[8] register
    // expected-error @below {{cannot run over cluster.x}}
    floop.scan sum(%r) over [cluster.x]
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{blocks wait for the grid only in a cooperative kernel}}
    floop.barrier grid
  }
}

// -----

fuser.program bad {
  // expected-error @below {{a cooperative kernel has no clusters}}
  floop.kernel k launch (cluster.x = 2) cooperative {
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[8] register
    // expected-error @below {{only the threads of merged blocks can be alike}}
    floop.reduce sum(%r) over [block.x] alike [block.y]
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[8] register
    // expected-error @below {{scans along one dimension}}
    floop.scan sum(%r) over [block.x, block.y]
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %r = floop.alloc : f32[8] register
    // expected-error @below {{sorts i32 or i64 by min}}
    floop.sort min(%r) over [block.x]
  }
}

// -----

fuser.program bad {
  %x = fuser.input 0 : f32[8] global
  floop.kernel k {
    %r = floop.alloc : f32[8] register
    // expected-error @below {{accumulates into global f32}}
    floop.copy %x[0] to %r[0] width 4 accumulate
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{typo is not bound here}}
    %tile = floop.alloc : f32[typo, 32] shared
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{offset 1 is no multiple of 16}}
    %tile = floop.alloc at 1 : f32[32] shared
  }
}

// -----

fuser.program bad sizes (n = 4) {
  %x = fuser.input 0 : f32[64] global
  floop.kernel k {
    // expected-error @below {{the start -1 is negative}}
    floop.for i < 4 from -1 serial {
    }
  }
}

// -----

fuser.program bad sizes (n = 4) {
  %x = fuser.input 0 : f32[64] global
  floop.kernel k {
    // expected-error @below {{the step must be positive, got 0}}
    floop.for i < 4 step 0 serial {
    }
  }
}

// -----

fuser.program bad sizes (n = 4) {
  %x = fuser.input 0 : f32[64] global
  floop.kernel k {
    // expected-error @below {{an unrolled loop needs a constant start, got n}}
    floop.for i < 8 from n unroll {
    }
  }
}

// -----

fuser.program bad sizes (n = 4) {
  %x = fuser.input 0 : f32[64] global
  floop.kernel k {
    // expected-error @below {{a block.x loop has no start and no step}}
    floop.for i < 8 step 2 block.x {
    }
  }
}

// -----

fuser.program bad sizes (n = 4) {
  %x = fuser.input 0 : f32[64] global
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{each region must end in a yield}}
    %v = floop.if (n >= 2) yields f32 {
      floop.yield (%one)
    }
  }
}

// -----

fuser.program bad sizes (n = 4) {
  %x = fuser.input 0 : f32[64] global
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{must end a region of an if}}
    floop.yield (%one)
  }
}

// -----

fuser.program bad sizes (n = 4) {
  %x = fuser.input 0 : f32[64] global
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    floop.if (n >= 2) {
      // expected-error @below {{the branch yields [], not [f32]}}
      floop.yield (%one)
    }
  }
}

// -----

fuser.program bad sizes (n = 4) {
  %x = fuser.input 0 : f32[64] global
  floop.kernel k {
    %tile = floop.alloc : f32[64] shared
    // expected-error @below {{copies global to shared memory of one dtype}}
    floop.async_copy %tile[0] to %x[0] width 4
  }
}

// -----

fuser.program bad sizes (n = 4) {
  %x = fuser.input 0 : f32[64] global
  floop.kernel k {
    %tile = floop.alloc : f32[64] shared
    // expected-error @below {{moves 4, 8 or 16 bytes, not 32}}
    floop.async_copy %x[0] to %tile[0] width 8
  }
}
