// RUN: fuser-opt %s --split-input-file -p 'choose-atoms,segment,lower-to-iter,schedule-products{rows=128 columns=128 warps=4 teams=2 cluster=1 stages=4}' | filecheck %s

// The rounded sums pass through padded rows of shared memory, to be stored along memory.
// CHECK-LABEL: fuser.program stored
// CHECK:         fiter.kernel {{.*}} by products because "wgmma.bf16 on tiles of 128 x 128, 4 stages, two teams
// CHECK:           %padded = fiter.resize %column left 0 extent 72
// CHECK:           %a_tile = fiter.load {{.*}} space shared box [128, 64] stages 4
// CHECK:           %b_tile = fiter.load {{.*}} space shared box [64, 128] turned stages 4
// CHECK:           fiter.contract wgmma.bf16(%a_tile, %b_tile) over [step] within
// CHECK:           %staging = fiter.copy {{.*}} space shared layout [warp, part_row, padded]
// CHECK:           %turned = fiter.copy %staging
// CHECK:           fiter.store %turned
fuser.program stored {
  %a = ftensor.input 0 : bf16[4096, 256, 1]
  %b = ftensor.input 1 : bf16[1, 256, 4096]
  %c = ftensor.contract sum(%a, %b) axes [1] : bf16[4096, 4096]
  ftensor.output %c
}

// -----

// The sums are reduced where they lie. Each of the 32 tiles across leaves a part.
// CHECK-LABEL: fuser.program reduced
// CHECK:         fuser.alloc : f32[{{32, 4096|4096, 32}}] global
// CHECK:         fiter.kernel {{.*}} by products
// CHECK-NOT:       %staging
// CHECK:           fiter.reduce max
// CHECK:         fiter.kernel
// CHECK:           fiter.reduce max
fuser.program reduced {
  %a = ftensor.input 0 : bf16[4096, 1, 256]
  %b = ftensor.input 1 : bf16[1, 4096, 256]
  %c = ftensor.contract sum(%a, %b) axes [2] : f32[4096, 4096]
  %best = ftensor.reduce max(%c) axes [1] : f32[4096]
  ftensor.output %best
}

// -----

// Rows of 75 elements do not start on 16 bytes, so a kernel packs them first.
// CHECK-LABEL: fuser.program odd
// CHECK:         %packed = fuser.alloc : bf16[4096, 80] global
// CHECK:         fiter.kernel
// CHECK:           fiter.store %{{.*}} to %packed
// CHECK:         fiter.kernel {{.*}} by products
// CHECK:           fiter.load %packed{{.*}} box [128, 64]
fuser.program odd {
  %a = ftensor.input 0 : bf16[4096, 75, 1]
  %b = ftensor.input 1 : bf16[1, 75, 4096]
  %c = ftensor.contract sum(%a, %b) axes [1] : bf16[4096, 4096]
  ftensor.output %c
}
