// RUN: fuser-opt %s --split-input-file --verify-diagnostics

fuser.program bad {
  // expected-error @below {{cannot hold floop.barrier}}
  fiter.kernel k {
    floop.barrier block
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    // expected-error @below {{its name is an index variable, so give it one}}
    %0 = fiter.axis 8
  }
}

// -----

fuser.program bad sizes (m = 4) {
  fiter.kernel k {
    // expected-error @below {{the name m is taken}}
    %m = fiter.axis 8
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    // expected-error @below {{k is no axis, lookup or size}}
    %v = fiter.load %y[k] in %all
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    // expected-error @below {{k is no axis, lookup or size}}
    %v = fiter.copy %one in %all space shared layout [k]
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    // expected-error @below {{k is no axis, lookup or size}}
    %v = fiter.copy %one with (k = 0) in %all
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    // expected-error @below {{the extent -1 is negative}}
    %k = fiter.axis -1
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    // expected-error @below {{the factor must be positive, got 0}}
    %o, %k = fiter.split %i by 0
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    // expected-error @below {{merges an axis with itself}}
    %k = fiter.merge %i, %i
  }
}

// -----

fuser.program bad sizes (m = 4) {
  fiter.kernel k {
    %j = fiter.axis m
    // expected-error @below {{the extent must be a power of two, got m}}
    %k = fiter.swizzle %j by 1
  }
}

// -----

fuser.program bad sizes (m = 4) {
  fiter.kernel k {
    %j = fiter.axis m
    // expected-error @below {{lanes needs a constant extent, got m}}
    %k = fiter.parallelize %j lanes
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    // expected-error @below {{lists an axis twice}}
    %both = fiter.nest (%i, %i)
  }
}

// -----

fuser.program bad sizes (m = 4) {
  fiter.kernel k {
    %i = fiter.axis 8
    %j = fiter.axis m
    %t = fiter.parallelize %i block.x
    %u = fiter.parallelize %j block.x
    // expected-error @below {{binds two axes to block.x}}
    %both = fiter.nest (%t, %u)
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    // expected-error @below {{position 2 is not among its 1 loops}}
    %v = fiter.map neg(%one) in %all at 2 : f32
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    // expected-error @below {{a stage cannot be a param}}
    %v = fiter.map neg(%one) in %all space param : f32
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %int = fiter.constant 1 : i64
    // expected-error @below {{uses only fiter.lookup}}
    %v = fiter.load %y[i] using (%int) in %all
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    // expected-error @below {{0.5 is not a i32}}
    %v = fiter.constant 0.5 : i32
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    // expected-error @below {{gives i32 or i64}}
    %v = fiter.index i in %all : f32
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    // expected-error @below {{looks up an integer}}
    %k = fiter.lookup %one below 8 in %all
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    // expected-error @below {{unknown function frobnicate}}
    %v = fiter.map frobnicate(%one) in %all : f32
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    // expected-error @below {{width 3 is no power of two}}
    %v = fiter.load %y[i] in %all width 3
  }
}

// -----

fuser.program bad sizes (m = 4) {
  %x = fuser.input 0 : f32[m, 8] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    // expected-error @below {{expected 2 indices}}
    %v = fiter.load %x[i] in %all
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    // expected-error @below {{k is not one of its loops}}
    %v = fiter.load %y[i] in %all prefetch k
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %int = fiter.constant 1 : i64
    %k = fiter.lookup %int below 8 in %all
    // expected-error @below {{cannot prefetch at an index that is looked up}}
    %v = fiter.load %y[k] using (%k) in %all prefetch i
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    // expected-error @below {{fills shared memory, plainly}}
    %v = fiter.load %y[i] in %all asynchronous
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    // expected-error @below {{expected 1 indices}}
    fiter.store %one to %y[i, i] in %all
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %int = fiter.constant 1 : i64
    // expected-error @below {{the buffer holds f32}}
    fiter.store %int to %y[i] in %all
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    // expected-error @below {{k is not in its nest}}
    %v = fiter.reduce sum(%one) over [k] in %all
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    // expected-error @below {{its readers cannot share i, which it reduces}}
    %v = fiter.reduce sum(%one) over [i] in %all at 1
  }
}

// -----

fuser.program bad {
  fiter.kernel k {
    %i = fiter.axis 8
    %one = fiter.constant 1.0 : f32
    %t = fiter.parallelize %i block.x
    %threads = fiter.nest (%t)
    // expected-error @below {{across threads it is exclusive and over one axis}}
    %v = fiter.scan sum(%one) over [t] in %threads
  }
}
