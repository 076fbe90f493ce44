// RUN: fuser-opt %s -p welford-variance | filecheck %s

// CHECK-LABEL: fuser.program variance
// CHECK-NOT: ftensor.reduce sum
// CHECK: %mean, %squares, %{{.*}} = ftensor.reduce welford(%x, %{{.*}}, %{{.*}}) axes [1]
// CHECK-NOT: ftensor.reduce sum
// CHECK: ftensor.output %squares
fuser.program variance sizes (n = 6) {
  %x = ftensor.input 0 : f32[4, n]
  %total = ftensor.reduce sum(%x) axes [1] : f32[4]
  %size = ftensor.index n : i64[]
  %count = ftensor.map cast(%size) : f32[]
  %mean = ftensor.map div(%total, %count) : f32[4]
  %column = ftensor.broadcast %mean axes [0] : f32[4, 1]
  %d = ftensor.map sub(%x, %column) : f32[4, n]
  %square = ftensor.map mul(%d, %d) : f32[4, n]
  %squares = ftensor.reduce sum(%square) axes [1] : f32[4]
  ftensor.output %squares
}

// The factor is right for this call, but not for every n.
// CHECK-LABEL: fuser.program fixed_factor
// CHECK-NOT: ftensor.reduce welford
fuser.program fixed_factor sizes (n = 4) {
  %x = ftensor.input 0 : f32[n]
  %total = ftensor.reduce sum(%x) axes [0] : f32[]
  %quarter = ftensor.constant 0.25 : f32[]
  %mean = ftensor.map mul(%total, %quarter) : f32[]
  %d = ftensor.map sub(%x, %mean) : f32[n]
  %square = ftensor.map mul(%d, %d) : f32[n]
  %squares = ftensor.reduce sum(%square) axes [0] : f32[]
  ftensor.output %squares
}

// Beside an infinity the deviations are infinite, but from a one-pass mean they would be NaN.
// CHECK-LABEL: fuser.program deviations_are_seen
// CHECK-NOT: ftensor.reduce welford
fuser.program deviations_are_seen {
  %x = ftensor.input 0 : f32[4]
  %total = ftensor.reduce sum(%x) axes [0] : f32[]
  %quarter = ftensor.constant 0.25 : f32[]
  %mean = ftensor.map mul(%total, %quarter) : f32[]
  %d = ftensor.map sub(%x, %mean) : f32[4]
  %square = ftensor.map mul(%d, %d) : f32[4]
  %squares = ftensor.reduce sum(%square) axes [0] : f32[]
  %scaled = ftensor.map mul(%d, %quarter) : f32[4]
  ftensor.output %squares
  ftensor.output %scaled
}
