// RUN: fuser-opt %s -p split-complex | filecheck %s

// CHECK-LABEL: fuser.program conjugate
// CHECK: %[[PAIRS:.*]] = ftensor.reinterpret %z : f32[4, 2]
// CHECK: %[[COLUMN:.*]] = ftensor.slice %[[PAIRS]] start [0, 1] step [1, 1] : f32[4, 1]
// CHECK-NEXT: %[[IM:.*]] = ftensor.squeeze %[[COLUMN]] axes [1] : f32[4]
// CHECK-NEXT: ftensor.map neg(%[[IM]]) : f32[4]
// CHECK: %[[BOTH:.*]] = ftensor.cat ({{.*}}) axis 1 : f32[4, 2]
// CHECK-NEXT: %[[WHOLE:.*]] = ftensor.reinterpret %[[BOTH]] : c64[4]
// CHECK-NEXT: ftensor.output %[[WHOLE]]
fuser.program conjugate {
  %z = ftensor.input 0 : c64[4]
  %y = ftensor.map conj(%z) : c64[4]
  ftensor.output %y
}

// CHECK-LABEL: fuser.program product
// CHECK: ftensor.reduce complex_prod({{.*}}) axes [0] : f64[], f64[]
fuser.program product {
  %z = ftensor.input 0 : c128[4]
  %y = ftensor.reduce prod(%z) axes [0] : c128[]
  ftensor.output %y
}

// CHECK-LABEL: fuser.program untouched
// CHECK-NEXT: ftensor.input
// CHECK-NEXT: %y = ftensor.library matmul(%z, %z) : c64[4, 4]
// CHECK-NEXT: ftensor.output %y
fuser.program untouched {
  %z = ftensor.input 0 : c64[4, 4]
  %y = ftensor.library matmul(%z, %z) : c64[4, 4]
  ftensor.output %y
}
