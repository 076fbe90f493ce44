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
