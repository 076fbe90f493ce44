// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-odd-rows | filecheck %s

// Rows are loaded as one run of vectors, and read back from shared memory in a nest of their own.
// CHECK-LABEL: fuser.program odd
// CHECK:         fiter.kernel {{.*}} by odd_rows because
// CHECK:           fiter.parallelize %{{.*}} lanes
// CHECK:           %[[LOADED:.*]] = fiter.load %x[row, col] in %[[MOVING:\w+]]
// CHECK-NEXT:      %[[TILE:.*]] = fiter.copy %[[LOADED]] in %[[MOVING]] space shared
// CHECK-NEXT:      %[[ROW:.*]] = fiter.copy %[[TILE]] in
// CHECK-NEXT:      fiter.reduce sum(%[[ROW]])
fuser.program odd {
  %x = ftensor.input 0 : f32[65536, 49]
  %total = ftensor.reduce sum(%x) axes [1] : f32[65536]
  ftensor.output %total
}

// -----

// CHECK-LABEL: fuser.program vectors_divide
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     fiter.parallelize
// CHECK:         fuser.return
fuser.program vectors_divide {
  %x = ftensor.input 0 : f32[65536, 48]
  %total = ftensor.reduce sum(%x) axes [1] : f32[65536]
  ftensor.output %total
}

// -----

// CHECK-LABEL: fuser.program long_rows
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     fiter.parallelize
// CHECK:         fuser.return
fuser.program long_rows {
  %x = ftensor.input 0 : f32[1024, 50257]
  %total = ftensor.reduce sum(%x) axes [1] : f32[1024]
  ftensor.output %total
}

// -----

// CHECK-LABEL: fuser.program few_rows
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     fiter.parallelize
// CHECK:         fuser.return
fuser.program few_rows {
  %x = ftensor.input 0 : f32[4, 49]
  %total = ftensor.reduce sum(%x) axes [1] : f32[4]
  ftensor.output %total
}

// -----

// CHECK-LABEL: fuser.program down_columns
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     fiter.parallelize
// CHECK:         fuser.return
fuser.program down_columns {
  %x = ftensor.input 0 : f32[65536, 49]
  %total = ftensor.reduce sum(%x) axes [0] : f32[49]
  ftensor.output %total
}
