// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-scan | filecheck %s

// The lanes are scanned, and the totals of the threads and steps before are merged in.
// CHECK-LABEL: fuser.program rows
// CHECK:         fiter.kernel {{.*}} by scan because
// CHECK:           %[[LANE:.*]] = fiter.parallelize %{{.*}} lanes
// CHECK:           %[[THREAD:.*]] = fiter.parallelize %{{.*}} block.x
// CHECK:           fiter.scan sum(%{{.*}}) over [[[LANE]]] in
// CHECK:           fiter.scan sum(%{{.*}}) over [[[THREAD]]] exclusive
// CHECK:           fiter.scan sum(%{{.*}}) over [step, k] exclusive
fuser.program rows {
  %x = ftensor.input 0 : f32[512, 65536]
  %total = ftensor.scan sum(%x) axes [1] : f32[512, 65536]
  ftensor.output %total
}

// -----

// With this many columns, a thread takes a vector of them all the way down.
// CHECK-LABEL: fuser.program columns
// CHECK:         fiter.kernel {{.*}} by scan because "it has to scan columns: 1 threads
// CHECK:           fiter.load {{.*}} prefetch
fuser.program columns {
  %x = ftensor.input 0 : f32[64, 1048576]
  %total = ftensor.scan sum(%x) axes [0] : f32[64, 1048576]
  ftensor.output %total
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

// -----

// CHECK-LABEL: fuser.program sorts
// CHECK:         fiter.kernel {{.*}} by scan because "it has to sort rows
// CHECK:           fiter.resize {{.*}} extent 64
// CHECK:           fiter.sort min(%{{.*}}) over [
fuser.program sorts {
  %x = ftensor.input 0 : i32[512, 200]
  %rising = ftensor.sort min(%x) axes [1] : i32[512, 200]
  ftensor.output %rising
}

// -----

// One long row is shared by a grid, and waits in shared memory for the totals of the blocks before.
// CHECK-LABEL: fuser.program one_row
// CHECK:         fiter.kernel {{.*}} cooperative
// CHECK:           fiter.load {{.*}} prefetch held
// CHECK:           fiter.copy {{.*}} shared
// CHECK:           fiter.scan sum(%{{.*}}) over [share] exclusive
// CHECK-NOT:     fiter.kernel
fuser.program one_row {
  %x = ftensor.input 0 : f32[33554432]
  %total = ftensor.scan sum(%x) axes [0] : f32[33554432]
  ftensor.output %total
}
