// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-inner-outer | filecheck %s

// One read serves both directions. The blocks' column results go to a second kernel.
// CHECK-LABEL: fuser.program both
// CHECK:         fiter.kernel {{.*}} by inner_outer because
// CHECK:           fiter.load %x[row, col]
// CHECK-NOT:       fiter.load
// CHECK:           fiter.store %{{.*}} to %[[PARTS:\w+]][{{\w+}}, col]
// CHECK:         fiter.kernel {{.*}} cut "
// CHECK-NOT:       fiter.load %x
// CHECK:           fiter.load %[[PARTS]][
// CHECK:           fiter.reduce max
// CHECK:           fiter.store %{{.*}} to %columns[
fuser.program both {
  %x = ftensor.input 0 : f32[16384, 2048]
  %rows = ftensor.reduce sum(%x) axes [1] : f32[16384]
  %columns = ftensor.reduce max(%x) axes [0] : f32[2048]
  ftensor.output %rows
  ftensor.output %columns
}

// -----

// CHECK-LABEL: fuser.program rows_too_long
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program rows_too_long {
  %x = ftensor.input 0 : f32[64, 16777216]
  %rows = ftensor.reduce sum(%x) axes [1] : f32[64]
  %columns = ftensor.reduce max(%x) axes [0] : f32[16777216]
  ftensor.output %rows
  ftensor.output %columns
}

// -----

// CHECK-LABEL: fuser.program one_direction
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program one_direction {
  %x = ftensor.input 0 : f32[64, 256]
  %e = ftensor.map exp(%x) : f32[64, 256]
  %total = ftensor.reduce sum(%e) axes [1] : f32[64]
  %column = ftensor.broadcast %total axes [0] : f32[64, 1]
  %y = ftensor.map div(%e, %column) : f32[64, 256]
  ftensor.output %y
}
