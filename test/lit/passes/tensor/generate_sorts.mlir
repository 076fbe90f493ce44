// RUN: fuser-opt %s --split-input-file -p generate-sorts | filecheck %s

// Sixteen bits of value and ten of position and sign make one key of 32.
// CHECK-LABEL: fuser.program sorts
// CHECK-NOT:   ftensor.library
// CHECK:       ftensor.sort min(%{{.*}}) axes [1] : i32[64, 300]
fuser.program sorts {
  %x = ftensor.input 0 : bf16[64, 300]
  %order = ftensor.library argsort(%x) options (dim = 1, descending = false, stable = true) : i64[64, 300]
  ftensor.output %order
}

// -----

// CHECK-LABEL: fuser.program selects
// CHECK-NOT:   ftensor.library
// CHECK:       ftensor.reduce top4(%{{.*}}) axes [1] : i64[64], i64[64], i64[64], i64[64]
fuser.program selects {
  %x = ftensor.input 0 : f32[64, 50000]
  %best, %where = ftensor.library topk(%x) options (k = 3, dim = 1, largest = true, sorted = true) : f32[64, 3], i64[64, 3]
  ftensor.output %best
  ftensor.output %where
}

// -----

// CHECK-LABEL: fuser.program too_long
// CHECK:       ftensor.library argsort
fuser.program too_long {
  %x = ftensor.input 0 : f32[64, 50000]
  %order = ftensor.library argsort(%x) options (dim = 1, descending = false, stable = true) : i64[64, 50000]
  ftensor.output %order
}
