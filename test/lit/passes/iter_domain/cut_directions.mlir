// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,cut-directions | filecheck %s

// Each direction reads the input for itself, and is left for a scheduler.
// CHECK-LABEL: fuser.program both
// CHECK:         fiter.kernel {{\w+}} {
// CHECK:           fiter.load %x[
// CHECK-NEXT:      fiter.reduce
// CHECK-NEXT:      fiter.store
// CHECK:         fiter.kernel {{\w+}} cut "{{.+}}" {
// CHECK:           fiter.load %x[
// CHECK-NEXT:      fiter.reduce
// CHECK-NEXT:      fiter.store
fuser.program both {
  %x = ftensor.input 0 : f32[64, 256]
  %rows = ftensor.reduce sum(%x) axes [1] : f32[64]
  %columns = ftensor.reduce max(%x) axes [0] : f32[256]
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

// -----

// The rows lie across memory. The kernel that sums the columns streams, so it can turn the result.
// CHECK-LABEL: fuser.program turned
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:       to %y[
// CHECK:         fiter.kernel {{\w+}} cut "reductions in two directions{{.+}}" {
// CHECK:           to %y[
// CHECK-NOT:     fiter.kernel
// CHECK:         fuser.return
fuser.program turned {
  %x = ftensor.input 0 strides [1, 4100] : f32[4100, 512]
  %total = ftensor.reduce sum(%x) axes [1] : f32[4100]
  %column = ftensor.broadcast %total axes [0] : f32[4100, 1]
  %y = ftensor.map div(%x, %column) : f32[4100, 512]
  %sums = ftensor.reduce sum(%y) axes [0] : f32[512]
  ftensor.output %y order [0, 1]
  ftensor.output %sums
}
