// RUN: fuser-opt %s --split-input-file -p find-contractions | filecheck %s --check-prefixes CHECK,AUTO
// RUN: fuser-opt %s --split-input-file -p find-contractions --products=generate | filecheck %s --check-prefixes CHECK,ALL
// RUN: fuser-opt %s --split-input-file -p find-contractions --products=library | filecheck %s --check-prefix NONE

// NONE-NOT: ftensor.contract

// The bias is added to sums that are not yet rounded.
// CHECK-LABEL: fuser.program followed
// CHECK:         %[[X:.*]] = ftensor.broadcast %x axes [0, 2] : bf16[8192, 1, 256]
// CHECK:         %[[SUMS:.*]] = ftensor.contract sum(%[[X]], %{{.*}}) axes [2] : f32[8192, 4096]
// CHECK:         ftensor.map add(%[[SUMS]], %{{.*}}) : f32[8192, 4096]
// CHECK-NOT:     ftensor.library
fuser.program followed {
  %x = ftensor.input 0 : bf16[8192, 256]
  %w = ftensor.input 1 : bf16[4096, 256]
  %bias = ftensor.input 2 : bf16[4096]
  %y = ftensor.library linear(%x, %w, %bias) : bf16[8192, 4096]
  %wide = ftensor.map cast(%y) : f32[8192, 4096]
  %z = ftensor.map tanh(%wide) : f32[8192, 4096]
  ftensor.output %z
}

// -----

// CHECK-LABEL: fuser.program bare
// AUTO:          ftensor.library matmul(%a, %b)
// ALL:           ftensor.contract sum(%{{.*}}, %{{.*}}) axes [3] : f16[4, 512, 1024]
fuser.program bare {
  %a = ftensor.input 0 : f16[4, 512, 256]
  %b = ftensor.input 1 : f16[256, 1024]
  %c = ftensor.library matmul(%a, %b) : f16[4, 512, 1024]
  ftensor.output %c
}

// -----

// CHECK-LABEL: fuser.program summed
// CHECK:         ftensor.contract sum(%{{.*}}, %{{.*}}) axes [1] : f32[96, 80]
// CHECK-NOT:     ftensor.reduce
fuser.program summed {
  %a = ftensor.input 0 : bf16[96, 64, 1]
  %b = ftensor.input 1 : bf16[1, 64, 80]
  %wide_a = ftensor.map cast(%a) : f32[96, 64, 1]
  %wide_b = ftensor.map cast(%b) : f32[1, 64, 80]
  %terms = ftensor.map mul(%wide_a, %wide_b) : f32[96, 64, 80]
  %c = ftensor.reduce sum(%terms) axes [1] : f32[96, 80]
  ftensor.output %c
}

// -----

// No tensor core multiplies float32 exactly.
// CHECK-LABEL: fuser.program wide
// CHECK-NOT:     ftensor.contract
// CHECK:         ftensor.reduce sum
fuser.program wide {
  %a = ftensor.input 0 : f32[96, 64, 1]
  %b = ftensor.input 1 : f32[1, 64, 80]
  %terms = ftensor.map mul(%a, %b) : f32[96, 64, 80]
  %c = ftensor.reduce sum(%terms) axes [1] : f32[96, 80]
  ftensor.output %c
}
