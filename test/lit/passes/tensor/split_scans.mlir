// RUN: fuser-opt %s --split-input-file -p split-scans | filecheck %s

// CHECK-LABEL: fuser.program long
// CHECK:       [[CHUNKS:%\w+]] = ftensor.reshape %x : f32[128, 8192]
// CHECK-NEXT:  [[TOTALS:%\w+]] = ftensor.reduce sum([[CHUNKS]]) axes [1] : f32[128]
// CHECK-NEXT:  ftensor.scan sum([[TOTALS]]) axes [0] : f32[128]
// CHECK:       [[SEEDED:%\w+]] = ftensor.map where(%{{.*}}, [[CHUNKS]]) : f32[128, 8192]
// CHECK-NEXT:  ftensor.scan sum([[SEEDED]]) axes [1] : f32[128, 8192]
fuser.program long {
  %x = ftensor.input 0 : f32[1048576]
  %running = ftensor.scan sum(%x) axes [0] : f32[1048576]
  ftensor.output %running
}

// -----

// Its rows fill the GPU.
// CHECK-LABEL: fuser.program many
// CHECK:       %running = ftensor.scan sum(%x) axes [1] : f32[512, 1048576]
fuser.program many {
  %x = ftensor.input 0 : f32[512, 1048576]
  %running = ftensor.scan sum(%x) axes [1] : f32[512, 1048576]
  ftensor.output %running
}
