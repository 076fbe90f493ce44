// RUN: fuser-opt %s --split-input-file --verify-diagnostics

fuser.program bad {
  // expected-error @below {{%nowhere is not defined here}}
  ftensor.output %nowhere
}

// -----

fuser.program bad {
  // expected-error @below {{expected an operand}}
  ftensor.output order [0]
}

// -----

fuser.program bad {
  // expected-error @below {{ftensor.nothing is not registered}}
  ftensor.nothing ()
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{expected a name}}
  %v = ftensor.map 3(%a) : f32[4, 8]
}

// -----

fuser.program bad {
  %a = ftensor.input 0 : f32[4, 8]
  // expected-error @below {{expected a name, got "a;b"}}
  %v = "ftensor.map"(%a) <{function = #fuser.name<"a;b">}> : (!ftensor.tensor<f32[4, 8]>) -> !ftensor.tensor<f32[4, 8]>
}

// -----

fuser.program bad {
  // expected-error @below {{not the result of an earlier op}}
  "ftensor.output"(%late) : (!ftensor.tensor<f32[]>) -> ()
  %late = ftensor.input 0 : f32[]
}

// -----

fuser.program bad {
  // expected-error @below {{expected 1 strides, got 2}}
  %v = fuser.input 0 : f32[4] global strides [1, 1]
}

// -----

fuser.program bad {
  // expected-error @below {{an alignment is a power of two, got 3}}
  %v = fuser.input 0 : f32[4] global align 3
}

// -----

fuser.program bad {
  // expected-error @below {{min takes 2 operands, got 1}}
  %v = ftensor.input 0 : f32[min(4)]
}

// -----

fuser.program bad {
  // expected-error @below {{pow2 shifts by 0 to 64 bits, got 1000}}
  %v = ftensor.input 0 : f32[pow2(1000)]
}

// -----

fuser.program bad {
  // expected-error @below {{has at most 128 bits}}
  %v = ftensor.input 0 : f32[0x100000000000000000000000000000000]
}

// -----

fuser.program bad sizes (m = 4) {
  // expected-error @below {{expected one of <, <=, >, >=, == and ne}}
  ftensor.require (m) "bad"
}

// -----

// expected-error @below {{expected a target from sm_80 up, got sm_70}}
fuser.program bad target sm_70 {}

// -----

// expected-error @below {{a target's figures must be positive}}
fuser.program bad target sm_90(sms = 0) {}
