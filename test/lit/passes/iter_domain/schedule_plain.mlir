// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-plain | filecheck %s
// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-plain --run

// No thread meets another, and a row is loaded again rather than kept.
// CHECK-LABEL: fuser.program normalises
// CHECK:         fiter.kernel {{.*}} by plain because
// CHECK:           fiter.load %x[row, col]
// CHECK:           fiter.load %x[row, col]
// CHECK:           fiter.reduce sum(%{{.*}}) over [{{\w+}}]
fuser.program normalises {
  %x = ftensor.input 0 : f32[300, 20]
  %e = ftensor.map exp(%x) : f32[300, 20]
  %total = ftensor.reduce sum(%e) axes [1] : f32[300]
  %column = ftensor.broadcast %total axes [0] : f32[300, 1]
  %y = ftensor.map div(%e, %column) : f32[300, 20]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program two_directions
// CHECK:         fiter.kernel {{.*}} by plain
// CHECK:         fiter.kernel {{.*}} by plain {{.*}} cut "
fuser.program two_directions {
  %x = ftensor.input 0 : f32[30, 20]
  %rows = ftensor.reduce sum(%x) axes [1] : f32[30]
  %columns = ftensor.reduce max(%x) axes [0] : f32[20]
  ftensor.output %rows
  ftensor.output %columns
}

// -----

// CHECK-LABEL: fuser.program scans
// CHECK:         fiter.kernel {{.*}} by plain
// CHECK:           fiter.scan sum(%{{.*}}) over [{{\w+}}]
fuser.program scans {
  %x = ftensor.input 0 : f32[20, 300]
  %total = ftensor.scan sum(%x) axes [0] : f32[20, 300]
  ftensor.output %total
}
