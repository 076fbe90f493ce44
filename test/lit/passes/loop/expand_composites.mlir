// RUN: fuser-opt %s -p expand-composites | filecheck %s

// CHECK-LABEL: floop.kernel activations
// CHECK-NEXT:    %a = floop.load
// CHECK-NEXT:    [[ONE:%\d+]] = fuser.constant 1.0 : f32
// CHECK-NEXT:    [[NEG:%\d+]] = fuser.apply neg(%a)
// CHECK-NEXT:    [[EXP:%\d+]] = fuser.apply exp([[NEG]])
// CHECK-NEXT:    [[SUM:%\d+]] = fuser.apply add([[ONE]], [[EXP]])
// CHECK-NEXT:    %gate = fuser.apply div(%a, [[SUM]]) : f32
// CHECK-NEXT:    %kept = fuser.apply tanh(%gate)
// CHECK-NEXT:    floop.if
// CHECK-NEXT:      %whole = fuser.apply cast(%kept) : i32
// CHECK-NEXT:      [[ZERO:%\d+]] = fuser.constant 0 : i32
// CHECK-NEXT:      %positive = fuser.apply maximum(%whole, [[ZERO]]) : i32
// CHECK-NEXT:      floop.store %positive
fuser.program activations {
  %x = fuser.input 0 : f32[32] global
  %y = fuser.alloc : i32[32] global
  floop.kernel activations launch (block.x = 32) {
    %a = floop.load %x[tx] : f32
    %gate = fuser.apply silu(%a) : f32
    %kept = fuser.apply tanh(%gate) : f32
    floop.if (tx < 9) {
      %whole = fuser.apply cast(%kept) : i32
      %positive = fuser.apply relu(%whole) : i32
      floop.store %positive to %y[tx]
    }
  }
}
