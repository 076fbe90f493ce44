// RUN: fuser-opt %s --split-input-file --verify-diagnostics

fuser.program bad {
  // expected-error @below {{with these strides the input must have rank 1, got 2}}
  %v = ftensor.input 0 strides [1] : f32[4, 8]
}

// -----

fuser.program bad {
  // expected-error @below {{a scalar must have rank 0, got 1}}
  %v = ftensor.input 0 scalar : f32[4]
}

// -----

fuser.program bad sizes (m = 4) {
  // expected-error @below {{only a scalar equals a size}}
  %v = ftensor.input 0 equals m : i64[]
}

// -----

fuser.program bad {
  // expected-error @below {{align 12 is no power of two}}
  %v = ftensor.input 0 align 12 : f32[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{with this order the output must have rank 1, got 2}}
  ftensor.output %a order [0]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{expected distinct axes below 2, got [1, 1]}}
  ftensor.output %a order [1, 1]
}

// -----

fuser.program bad {
  %s = ftensor.input 4 scalar : f32[]
  // expected-error @below {{updates an input tensor}}
  ftensor.update %s with %s
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %half = ftensor.input 2 : f16[4, 8]
  // expected-error @below {{expected one dtype, got f32 and f16}}
  ftensor.update %a with %half
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %b = ftensor.input 1 : f32[8]
  // expected-error @below {{the value must have rank 2, got 1}}
  ftensor.update %a with %b
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %c = ftensor.input 5 : f32[3, 8]
  // expected-error @below {{the value has extent 3 on axis 0, but the input it replaces 4}}
  ftensor.update %a with %c
}

// -----

fuser.program bad sizes (m = 4) {
  // expected-error @below {{the complaint needs a}}
  ftensor.require (m >= 1) "m is {}"
}

// -----

fuser.program bad {
  // expected-error @below {{never}}
  ftensor.require (1 >= 2) "never"
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{pairs f32 with c64}}
  %v = ftensor.reinterpret %a : f64[4, 4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{expected shape [4, 2], got [4, 8]}}
  %v = ftensor.reinterpret %a : c64[4]
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  // expected-error @below {{expects parent op}}
  %v = ftensor.read %y
}

// -----

fuser.program bad {
  // expected-error @below {{0.5 is not a i64}}
  %v = ftensor.constant 0.5 : i64[]
}

// -----

fuser.program bad {
  // expected-error @below {{gives i64}}
  %v = ftensor.index d0 : i32[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{unknown function frobnicate}}
  %v = ftensor.map frobnicate(%a) : f32[4, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %b = ftensor.input 1 : f32[8]
  // expected-error @below {{an operand that is no scalar must have rank 2, got 1}}
  %v = ftensor.map add(%a, %b) : f32[4, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %c = ftensor.input 5 : f32[3, 8]
  // expected-error @below {{cannot stretch 3 to 4}}
  %v = ftensor.map add(%a, %c) : f32[4, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{unknown combiner mean}}
  %v = ftensor.reduce mean(%a) axes [1] : f32[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{decaying runs only over a thread's own loops}}
  %factor, %sum = ftensor.reduce decaying(%a, %a) axes [1] : f32[4], f32[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{welford takes (mean, m2, count), got 1}}
  %v = ftensor.reduce welford(%a) axes [1] : f32[4]
}

// -----

fuser.program bad {
  %half = ftensor.input 2 : f16[4, 8]
  // expected-error @below {{f16 accumulates in f32}}
  %v = ftensor.reduce sum(%half) axes [1] : f16[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %n8 = ftensor.input 6 : i64[4, 8]
  // expected-error @below {{softmax takes floats of one dtype}}
  %u, %v = ftensor.reduce softmax(%a, %n8) axes [1] : f32[4], i64[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{a position is an integer, not f32}}
  %u, %v = ftensor.reduce argmax(%a, %a) axes [1] : f32[4], f32[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{expected distinct axes below 2, got [2]}}
  %v = ftensor.reduce sum(%a) axes [2] : f32[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{results keep the inputs' dtypes}}
  %v = ftensor.reduce sum(%a) axes [1] : f64[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{expected shape [4], got [8]}}
  %v = ftensor.reduce sum(%a) axes [1] : f32[8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{scans one axis}}
  %v = ftensor.scan sum(%a) axes [0, 1] : f32[4, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %ids = ftensor.input 3 : i64[4]
  // expected-error @below {{expected 2 axes, got 1}}
  %v = ftensor.gather %a axes [-1] indices (%ids) : f32[4]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %ids = ftensor.input 3 : i64[4]
  // expected-error @below {{expected 2 index tensors}}
  %v = ftensor.gather %a axes [-1, -1] indices (%ids) : f32[4]
}

// -----

fuser.program bad {
  %b = ftensor.input 1 : f32[8]
  // expected-error @below {{indices are integers}}
  %v = ftensor.gather %b axes [-1] indices (%b) : f32[8]
}

// -----

fuser.program bad {
  %ids = ftensor.input 3 : i64[4]
  %c = ftensor.input 5 : f32[3, 8]
  // expected-error @below {{the index has extent 4 where the tensor has only 3}}
  %v = ftensor.gather %c axes [0, -1] indices (%ids) : f32[4]
}

// -----

fuser.program bad {
  %half = ftensor.input 2 : f16[4, 8]
  %n8 = ftensor.input 6 : i64[4, 8]
  // expected-error @below {{adds 32 or 64 bits}}
  %v = ftensor.scatter %half into %half axes [0, -1] indices (%n8) accumulate : f16[4, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %n8 = ftensor.input 6 : i64[4, 8]
  // expected-error @below {{expected shape [4, 8], got [4, 9]}}
  %v = ftensor.scatter %a into %a axes [0, -1] indices (%n8) : f32[4, 9]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{the source must have rank 1, got 2}}
  %v = ftensor.broadcast %a axes [0] : f32[4, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{axes must rise, got [1, 0]}}
  %v = ftensor.broadcast %a axes [1, 0] : f32[8, 4]
}

// -----

fuser.program bad {
  %b = ftensor.input 1 : f32[8]
  // expected-error @below {{axis 0 would have extent -2}}
  %v = ftensor.broadcast %b axes [1] : f32[-2, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{axis 0 has extent 4, not 1}}
  %v = ftensor.squeeze %a axes [0] : f32[8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{cannot reshape [4, 8] (32 elements) to [33] (33 elements)}}
  %v = ftensor.reshape %a : f32[33]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{expected shape [8, 4], got [4, 8]}}
  %v = ftensor.permute %a axes [1, 0] : f32[4, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{expected 2 starts and steps}}
  %v = ftensor.slice %a start [0] step [1] : f32[4, 8]
}

// -----

fuser.program bad {
  %b = ftensor.input 1 : f32[8]
  // expected-error @below {{element 9 is outside axis 0, of extent 8}}
  %v = ftensor.slice %b start [1] step [2] : f32[5]
}

// -----

fuser.program bad {
  %b = ftensor.input 1 : f32[8]
  // expected-error @below {{the fill must have rank 0, got 1}}
  %v = ftensor.pad %b before [1] fill %b : f32[9]
}

// -----

fuser.program bad {
  %b = ftensor.input 1 : f32[8]
  %s = ftensor.input 4 scalar : f32[]
  // expected-error @below {{leaves the negative extent -1}}
  %v = ftensor.pad %b before [0] fill %s : f32[-1]
}

// -----

fuser.program bad {
  // expected-error @below {{needs a piece}}
  %v = ftensor.cat () axis 0 : f32[0]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %b = ftensor.input 1 : f32[8]
  // expected-error @below {{each piece must have rank 2, got 1}}
  %v = ftensor.cat (%a, %b) axis 0 : f32[5, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %c = ftensor.input 5 : f32[3, 8]
  // expected-error @below {{piece 1 has extent 3 on axis 0, expected 4}}
  %v = ftensor.cat (%a, %c) axis 1 : f32[4, 16]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  %c = ftensor.input 5 : f32[3, 8]
  // expected-error @below {{the pieces add up to 7, not 8}}
  %v = ftensor.cat (%a, %c) axis 0 : f32[8, 8]
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  ftensor.segment s roots (i = 8) {
    %v = ftensor.read %y
    // expected-error @below {{at these coordinates the value must have rank 2, got 1}}
    ftensor.write %v to %y at [i, i]
  }
}

// -----

fuser.program bad {
  %y = fuser.alloc : f32[8] global
  ftensor.segment s roots (i = 8) {
    %v = ftensor.read %y
    // expected-error @below {{k is no root or size}}
    ftensor.write %v to %y at [k]
  }
}

// -----

fuser.program bad {
  // expected-error @below {{cannot hold floop.barrier}}
  ftensor.segment s roots () {
    floop.barrier block
  }
}

// -----

fuser.program bad sizes (n = 4) {
  // expected-error @below {{the size n is defined twice}}
  ftensor.size n = 3
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : i32[4, 8]
  // expected-error @below {{sorts one axis}}
  %y = ftensor.sort min(%x) axes [0, 1] : i32[4, 8]
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[4]
  %i = ftensor.input 1 : i64[4]
  // expected-error @below {{only accumulates by a real maximum, minimum or mul}}
  %y = ftensor.scatter %x into %x axes [-1] indices (%i) accumulate by sub : f32[4]
}
