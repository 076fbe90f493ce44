// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-scan,schedule-reduction,schedule-pointwise | filecheck %s

// One factor runs along the sum and the other across it, so one is turned.
// CHECK-LABEL: fuser.program product_sum
// CHECK:         fiter.kernel {{.*}} by reduction because "its tensors lie differently: boxes of
// CHECK:           fiter.copy {{.*}} space shared
fuser.program product_sum {
  %x = ftensor.input 0 : f32[8192, 1024]
  %y = ftensor.input 1 strides [1, 8192] : f32[8192, 1024]
  %p = ftensor.map mul(%x, %y) : f32[8192, 1024]
  %s = ftensor.reduce sum(%p) axes [1] : f32[8192]
  ftensor.output %s
}

// -----

// A scan's own result, in another order than its input, is written by the scan's kernel.
// CHECK-LABEL: fuser.program turned_scan
// CHECK:         fiter.kernel {{.*}} by scan because "its tensors lie differently: boxes of
// CHECK-NOT:     fiter.kernel
// CHECK:         fuser.return
fuser.program turned_scan {
  %x = ftensor.input 0 : f32[32768, 320]
  %s = ftensor.scan sum(%x) axes [1] : f32[32768, 320]
  ftensor.output %s order [1, 0]
}

// -----

// So it is where the lines are too few for boxes to fill the GPU.
// CHECK-LABEL: fuser.program few_turned_lines
// CHECK:         fiter.kernel {{.*}} by scan
// CHECK-NOT:     fiter.kernel
// CHECK:         fuser.return
fuser.program few_turned_lines {
  %x = ftensor.input 0 : f32[600, 1000]
  %s = ftensor.scan sum(%x) axes [1] : f32[600, 1000]
  ftensor.output %s order [1, 0]
}

// -----

// CHECK-LABEL: fuser.program alike
// CHECK-NOT:     boxes of
// CHECK:         fuser.return
fuser.program alike {
  %x = ftensor.input 0 : f32[8192, 1024]
  %y = ftensor.input 1 : f32[8192, 1024]
  %p = ftensor.map mul(%x, %y) : f32[8192, 1024]
  ftensor.output %p
}

// -----

// Rows that are loaded aligned and stored ragged are lined up with the store.
// CHECK-LABEL: fuser.program ragged_store
// CHECK:         fiter.resize %col left
fuser.program ragged_store {
  %x = ftensor.input 0 strides [4096, 1] : bf16[512, 4095]
  %wide = ftensor.map cast(%x) : f32[512, 4095]
  %s = ftensor.reduce sum(%wide) axes [1] : f32[512]
  %size = ftensor.map abs(%wide) : f32[512, 4095]
  %copy = ftensor.map cast(%size) : bf16[512, 4095]
  ftensor.output %s
  ftensor.output %copy
}

// -----

// At the end of a sum down columns, each column has a thread of its own.
// CHECK-LABEL: fuser.program owners
// CHECK:         %owner = fiter.parallelize {{.*}} block.x
fuser.program owners {
  %x = ftensor.input 0 : f32[65536, 256]
  %s = ftensor.reduce sum(%x) axes [0] : f32[256]
  ftensor.output %s
}
