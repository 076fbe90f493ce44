// RUN: fuser-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{must be inside a fuser.program}}
%v = fuser.alloc : f32[4] global

// -----

// expected-error @below {{a size is declared twice}}
fuser.program bad sizes (m = 1, m = 2) {}

// -----

// expected-error @below {{size m needs a number, got n}}
fuser.program bad sizes (m = n, n = 2) {}

// -----

// expected-error @below {{size m does not fit 64 bits}}
fuser.program bad sizes (m = 100000000000000000000) {}

// -----

// expected-error @below {{the sizes given contradict m >= 2}}
fuser.program bad sizes (m = 1) assume (m >= 2) {}

// -----

// expected-error @below {{takes no block arguments}}
fuser.program bad {
^entry(%v: i32):
}

// -----

fuser.program bad {
  // expected-error @below {{uses k, not among the sizes}}
  %v = fuser.alloc : f32[k] global
}

// -----

// expected-error @below {{cannot hold floop.barrier outside a kernel}}
fuser.program bad {
  floop.barrier block
}

// -----

fuser.program bad {
  // expected-error @below {{cannot be inside another op}}
  fuser.program inner {}
}

// -----

fuser.program bad {
  // expected-error @below {{-1 is no argument's position}}
  %v = fuser.input -1 : f32[4] global
}

// -----

fuser.program bad {
  %u = fuser.input 0 : f32[4] global
  // expected-error @below {{input 0 is declared twice}}
  %v = fuser.input 0 : f32[4] global
}

// -----

fuser.program bad {
  // expected-error @below {{an extent is negative}}
  %v = ftensor.input 0 : f32[-1, 8]
}

// -----

fuser.program bad {
  // expected-error @below {{cannot be shared}}
  %v = fuser.input 0 : f32[4] shared
}

// -----

fuser.program bad {
  // expected-error @below {{a param has rank 0}}
  %v = fuser.input 0 : f32[4] param
}

// -----

fuser.program bad {
  // expected-error @below {{the host allocates global memory}}
  %v = fuser.alloc : f32[4] shared
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  // expected-error @below {{cannot see global memory as shared}}
  %v = fuser.view %y : f32[8] shared
}

// -----

fuser.program bad {
  // expected-error @below {{must end the program}}
  fuser.return ()
  %v = fuser.alloc : f32[4] global
}

// -----

fuser.program bad {
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{unknown function frobnicate}}
    %v = fuser.apply frobnicate(%one) : f32
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{add expects 2 operands, got 1}}
    %v = fuser.apply add(%one) : f32
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{1.5 is not a i32}}
    %v = fuser.constant 1.5 : i32
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{300 does not fit u8}}
    %v = fuser.constant 300 : u8
  }
}

// -----

fuser.program bad {
  floop.kernel k {
    // expected-error @below {{gives i32 or i64, not f32}}
    %v = fuser.index 1 : f32
  }
}

// -----

fuser.program bad sizes (m = 4) {
  floop.kernel k {
    // expected-error @below {{gives bool}}
    %v = fuser.test (m >= 1) : i32
  }
}
