// RUN: fuser-opt %s --split-input-file -p spread-scatters | filecheck %s

// Each run of 256 updates goes to the next copy.
// CHECK-LABEL: fuser.program histogram
// CHECK:       [[EMPTY:%\w+]] = ftensor.constant 0 : i64[1024, 100]
// CHECK:       [[COPY:%\w+]] = ftensor.index {{.*}}d0 div 256{{.*}} mod 1024
// CHECK:       [[PARTS:%\w+]] = ftensor.scatter %ones into [[EMPTY]] axes [-1, -1] indices ([[COPY]], %bins) accumulate
// CHECK:       [[SUMS:%\w+]] = ftensor.reduce sum([[PARTS]]) axes [0] : i64[100]
// CHECK:       ftensor.map add(%counts, [[SUMS]])
fuser.program histogram {
  %counts = ftensor.input 0 : i64[100]
  %bins = ftensor.input 1 : i64[1000000]
  %ones = ftensor.constant 1 : i64[1000000]
  %new = ftensor.scatter %ones into %counts axes [-1] indices (%bins) accumulate : i64[100]
  ftensor.output %new
}

// -----

// CHECK-LABEL: fuser.program few_meet
// CHECK:       ftensor.scatter %ones into %counts
fuser.program few_meet {
  %counts = ftensor.input 0 : i64[100000]
  %bins = ftensor.input 1 : i64[1000000]
  %ones = ftensor.constant 1 : i64[1000000]
  %new = ftensor.scatter %ones into %counts axes [-1] indices (%bins) accumulate : i64[100000]
  ftensor.output %new
}
