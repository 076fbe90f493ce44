// RUN: fuser-opt %s -p remove-empty | filecheck %s

// CHECK-LABEL: fuser.program reductions
// CHECK-NEXT: ftensor.input
// CHECK-NEXT: %sum = ftensor.constant 0.0 : f32[6]
// CHECK-NEXT: %max = ftensor.constant -inf : f32[6]
// CHECK-NEXT: %across = ftensor.constant 0.0 : f32[0]
// CHECK-NEXT: ftensor.output %sum
fuser.program reductions {
  %x = ftensor.input 0 : f32[6, 0]
  %e = ftensor.map exp(%x) : f32[6, 0]
  %sum = ftensor.reduce sum(%e) axes [1] : f32[6]
  %max = ftensor.reduce max(%e) axes [1] : f32[6]
  %across = ftensor.reduce sum(%e) axes [0] : f32[0]
  ftensor.output %sum
  ftensor.output %max
  ftensor.output %across
}

// CHECK-LABEL: fuser.program resizes
// CHECK: %padded = ftensor.broadcast %fill axes [] : f32[3]
// CHECK-NEXT: %joined = ftensor.cat (%y, %padded) axis 0 : f32[7]
// CHECK-NEXT: ftensor.output %joined
// CHECK-NEXT: }
fuser.program resizes {
  %x = ftensor.input 0 : f32[0]
  %y = ftensor.input 1 : f32[4]
  %fill = ftensor.input 2 : f32[]
  %padded = ftensor.pad %x before [1] fill %fill : f32[3]
  %joined = ftensor.cat (%y, %x, %padded) axis 0 : f32[7]
  ftensor.output %joined
  ftensor.update %x with %x
}

// CHECK-LABEL: fuser.program no_updates
// CHECK-NOT: ftensor.scatter
// CHECK: ftensor.output %base
fuser.program no_updates {
  %base = ftensor.input 0 : f32[4]
  %updates = ftensor.input 1 : f32[0]
  %i = ftensor.input 2 : i64[0]
  %y = ftensor.scatter %updates into %base axes [-1] indices (%i) : f32[4]
  ftensor.output %y
}

// CHECK-LABEL: fuser.program products
// CHECK: = ftensor.constant 0.0 : f32[3, 5]
// CHECK-NEXT: = ftensor.broadcast %bias axes [1] : f32[3, 5]
fuser.program products {
  %a = ftensor.input 0 : f32[3, 0]
  %b = ftensor.input 1 : f32[0, 5]
  %w = ftensor.input 2 : f32[5, 0]
  %bias = ftensor.input 3 : f32[5]
  %c = ftensor.library matmul(%a, %b) : f32[3, 5]
  %d = ftensor.library linear(%a, %w, %bias) : f32[3, 5]
  ftensor.output %c
  ftensor.output %d
}

// A tensor of rank 0 has an element.
// CHECK-LABEL: fuser.program not_empty
// CHECK: ftensor.map neg(%x)
fuser.program not_empty {
  %x = ftensor.input 0 : f32[]
  %unused = ftensor.input 1 : f32[0]
  %y = ftensor.map neg(%x) : f32[]
  ftensor.output %y
}
