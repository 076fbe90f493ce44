// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-tiles | filecheck %s

// A row's norm, and then a maximum over each piece of it, in one kernel.
// CHECK-LABEL: fuser.program nested
// CHECK:         fiter.kernel {{.*}} by tiles because "a tile stays on chip
// CHECK:           fiter.reduce sum(
// CHECK:           fiter.reduce max(
// CHECK-NOT:     fiter.kernel
// CHECK:         fuser.return
fuser.program nested {
  %x = ftensor.input 0 : f32[512, 16, 128]
  %total = ftensor.reduce sum(%x) axes [1, 2] : f32[512]
  %spread = ftensor.broadcast %total axes [0] : f32[512, 1, 1]
  %shares = ftensor.map div(%x, %spread) : f32[512, 16, 128]
  %peak = ftensor.reduce max(%shares) axes [2] : f32[512, 16]
  ftensor.output %shares
  ftensor.output %peak
}

// -----

// CHECK-LABEL: fuser.program turned
// CHECK:         fiter.kernel {{.*}} by tiles because "{{.*}}, turned in shared memory"
// CHECK:           fiter.copy {{.*}} space shared
fuser.program turned {
  %x = ftensor.input 0 : f32[4096, 128]
  %total = ftensor.reduce sum(%x) axes [1] : f32[4096]
  %spread = ftensor.broadcast %total axes [0] : f32[4096, 1]
  %shares = ftensor.map div(%x, %spread) : f32[4096, 128]
  ftensor.output %shares order [1, 0]
}
