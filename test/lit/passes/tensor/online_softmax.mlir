// RUN: fuser-opt %s -p online-softmax | filecheck %s

// CHECK-LABEL: fuser.program softmax
// CHECK: %peak, %[[SUM:.*]] = ftensor.reduce softmax(%x, %{{.*}}) axes [1] : f32[4], f32[4]
// CHECK: %e = ftensor.map exp(%d)
// CHECK: %total = ftensor.map where(%{{.*}}, %{{.*}}, %[[SUM]]) : f32[4]
fuser.program softmax {
  %x = ftensor.input 0 : f32[4, 6]
  %peak = ftensor.reduce max(%x) axes [1] : f32[4]
  %column = ftensor.broadcast %peak axes [0] : f32[4, 1]
  %d = ftensor.map sub(%x, %column) : f32[4, 6]
  %e = ftensor.map exp(%d) : f32[4, 6]
  %total = ftensor.reduce sum(%e) axes [1] : f32[4]
  ftensor.output %e
  ftensor.output %total
}

// Each column is shifted by a row's maximum.
// CHECK-LABEL: fuser.program transposed_maximum
// CHECK-NOT: ftensor.reduce softmax
fuser.program transposed_maximum {
  %x = ftensor.input 0 : f32[4, 4]
  %peak = ftensor.reduce max(%x) axes [1] : f32[4]
  %row = ftensor.broadcast %peak axes [1] : f32[1, 4]
  %d = ftensor.map sub(%x, %row) : f32[4, 4]
  %e = ftensor.map exp(%d) : f32[4, 4]
  %total = ftensor.reduce sum(%e) axes [1] : f32[4]
  ftensor.output %total
}

// CHECK-LABEL: fuser.program maximum_of_another
// CHECK-NOT: ftensor.reduce softmax
fuser.program maximum_of_another {
  %x = ftensor.input 0 : f32[6]
  %y = ftensor.input 1 : f32[6]
  %peak = ftensor.reduce max(%y) axes [0] : f32[]
  %d = ftensor.map sub(%x, %peak) : f32[6]
  %e = ftensor.map exp(%d) : f32[6]
  %total = ftensor.reduce sum(%e) axes [0] : f32[]
  ftensor.output %total
}
