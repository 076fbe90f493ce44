// RUN: fuser-opt %s --split-input-file --verify-diagnostics

fuser.program bad {
} schedule {
  // expected-error @below {{cannot be in a schedule}}
  %one = fiter.constant 1.0 : f32
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis 8
  // expected-error @below {{with roots, each a `fiter.axis ?`}}
  %x = fschedule.match x (%i)
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  // expected-error @below {{expected distinct axes below 1, got [1]}}
  %x = fschedule.match x (%i) reducing [1]
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  %cache = fschedule.cache_after %x
  // expected-error @below {{takes the handle of a match}}
  fschedule.gives %cache as y (%i)
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  %b = fiter.parallelize %i block.x
  %o, %p = fiter.split %b by 2
  // expected-error @below {{transformed after it is bound}}
  fschedule.place %x on (%o, %p)
}

// -----

fuser.program bad sizes (m = 2) {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  %o, %p = fiter.split %i by m
  // expected-error @below {{a factor must be a constant}}
  fschedule.place %x on (%o, %p)
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  %j = fiter.axis ?
  // expected-error @below {{no tensor's axis is paired with %j}}
  fschedule.place %x on (%j)
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  %c = fiter.parallelize %i cluster.x
  // expected-error @below {{clusters can be written only in a fiter.kernel}}
  fschedule.place %x on (%c)
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  %o, %p = fiter.split %i by 2
  %a = fiter.parallelize %o block.x
  %b = fiter.parallelize %p block.x
  // expected-error @below {{binds two axes to block.x}}
  fschedule.place %x on (%a, %b)
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  // expected-error @below {{a tensor cannot be a param}}
  fschedule.space %x param
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  // expected-error @below {{the position is negative}}
  fschedule.inline %x at -1
}

// -----

fuser.program bad {
  // expected-error @below {{uses ?, not among the sizes}}
  %x = ftensor.input 0 : f32[?]
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %j = fiter.axis ?
  %x = fschedule.match x (%i, %j)
  // expected-error @below {{swizzling takes pairs of axes}}
  fschedule.layout %x as (%i, %j) swizzling [0]
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %j = fiter.axis ?
  %x = fschedule.match x (%i, %j)
  // expected-error @below {{expected distinct axes below 2}}
  fschedule.layout %x as (%i, %j) swizzling [0, 1, 1, 0]
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  %block = fiter.parallelize %i grid.x
  // expected-error @below {{binds axis 0 twice}}
  fschedule.place %x on (%block) mma [0]
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  %tile = fschedule.cache_after %x
  // expected-error @below {{the way is one of cp_async, tma, load_matrix}}
  fschedule.travel %tile by post
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  // expected-error @below {{takes the handle of a cache_after}}
  fschedule.travel %x by tma
}

// -----

fuser.program bad {
} schedule {
  %i = fiter.axis ?
  %x = fschedule.match x (%i)
  // expected-error @below {{a ring has 2 stages or more}}
  fschedule.ring %x stages 1
}
