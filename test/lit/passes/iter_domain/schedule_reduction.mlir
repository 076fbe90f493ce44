// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-reduction | filecheck %s

// Each thread sums its own elements, and then the threads' sums are merged.
// CHECK-LABEL: fuser.program rows
// CHECK:         fiter.kernel {{.*}} by reduction because
// CHECK:           %[[THREAD:.*]] = fiter.parallelize %{{.*}} block.x
// CHECK:           %[[PART:.*]] = fiter.reduce sum(%{{.*}}) over
// CHECK-NEXT:      fiter.reduce sum(%[[PART]]) over [[[THREAD]]]
// CHECK-NOT:     fiter.kernel
// CHECK:         fuser.return
fuser.program rows {
  %x = ftensor.input 0 : f32[16384, 4096]
  %total = ftensor.reduce sum(%x) axes [1] : f32[16384]
  ftensor.output %total
}

// -----

// Down columns, the lanes lie along the kept axis.
// CHECK-LABEL: fuser.program columns
// CHECK:         fiter.kernel {{.*}} by reduction because
// CHECK:           %{{.*}}, %[[PART:.*]] = fiter.split %col by 4
// CHECK-NEXT:      fiter.parallelize %[[PART]] lanes
fuser.program columns {
  %x = ftensor.input 0 : f32[4096, 4096]
  %total = ftensor.reduce sum(%x) axes [0] : f32[4096]
  ftensor.output %total
}

// -----

// With one output, many blocks each leave a part, and a second kernel merges them without atomics.
// CHECK-LABEL: fuser.program everything
// CHECK:         fiter.kernel {{.*}} by reduction
// CHECK:           fiter.parallelize %{{.*}} grid.x
// CHECK:           fiter.store %{{.*}} to %[[PARTS:\w+]][{{\w+}}] in
// CHECK:         fiter.kernel {{.*}} by reduction {{.*}} cut "
// CHECK:           fiter.load %[[PARTS]][
// CHECK:           fiter.store %{{.*}} to %total[] in
fuser.program everything {
  %x = ftensor.input 0 : f32[67108864]
  %total = ftensor.reduce sum(%x) axes [0] : f32[]
  ftensor.output %total
}

// -----

// A normalisation needs its input again, so it cannot stream.
// CHECK-LABEL: fuser.program normalises
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program normalises {
  %x = ftensor.input 0 : f32[64, 256]
  %e = ftensor.map exp(%x) : f32[64, 256]
  %total = ftensor.reduce sum(%e) axes [1] : f32[64]
  %column = ftensor.broadcast %total axes [0] : f32[64, 1]
  %y = ftensor.map div(%e, %column) : f32[64, 256]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program pointwise
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program pointwise {
  %x = ftensor.input 0 : f32[4096]
  %y = ftensor.map neg(%x) : f32[4096]
  ftensor.output %y
}
