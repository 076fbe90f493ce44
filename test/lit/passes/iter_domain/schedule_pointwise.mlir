// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-pointwise | filecheck %s

// Contiguous axes are one run of 16-byte vectors.
// CHECK-LABEL: fuser.program dense
// CHECK:         fiter.kernel {{.*}} by pointwise because
// CHECK:           %[[FLAT:.*]] = fiter.merge %row, %col
// CHECK-NEXT:      %{{.*}}, %[[PART:.*]] = fiter.split %[[FLAT]] by 4
// CHECK-NEXT:      fiter.parallelize %[[PART]] lanes
// CHECK-DAG:       fiter.parallelize %{{.*}} block.x
// CHECK-DAG:       fiter.parallelize %{{.*}} grid.x
fuser.program dense {
  %x = ftensor.input 0 : f32[4096, 30]
  %y = ftensor.map neg(%x) : f32[4096, 30]
  ftensor.output %y
}

// -----

// The lanes follow memory, not the order of the axes.
// CHECK-LABEL: fuser.program column_major
// CHECK:         fiter.merge %col, %row
fuser.program column_major {
  %x = ftensor.input 0 strides [1, 512] : f32[512, 256]
  %y = ftensor.map neg(%x) : f32[512, 256]
  ftensor.output %y
}

// -----

// A bias is loaded once for all the rows that a thread takes.
// CHECK-LABEL: fuser.program bias
// CHECK:         %{{.*}}, %[[ROWS:.*]] = fiter.split %row by
// CHECK-NEXT:    fiter.parallelize %[[ROWS]] unroll
fuser.program bias {
  %x = ftensor.input 0 : f32[16384, 4096]
  %b = ftensor.input 1 : f32[1, 4096]
  %y = ftensor.map add(%x, %b) : f32[16384, 4096]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program reduces
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program reduces {
  %x = ftensor.input 0 : f32[64, 256]
  %total = ftensor.reduce sum(%x) axes [1] : f32[64]
  ftensor.output %total
}
