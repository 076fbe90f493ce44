// RUN: fuser-opt %s --split-input-file -p 'choose-atoms,segment,lower-to-iter,schedule-few-rows{warps=8 cluster=1}' | filecheck %s

// A lane loads 16 bytes of weights, which become the atom's first operand. Warps share the sum.
// CHECK-LABEL: fuser.program bytes
// CHECK:         fiter.kernel {{.*}} by few_rows because "16 rows of weights to a block, over 8 warps"
// CHECK:           %vectors, %lanes = fiter.split %i2 by 16
// CHECK:           %[[BYTES:.*]] = fiter.load %w[{{.*}} prefetch step
// CHECK:           %[[WEIGHTS:.*]] = fiter.map cast(%[[BYTES]])
// CHECK:           %[[PART:.*]] = fiter.contract mma.bf16(%[[WEIGHTS]], %{{.*}}) over [step, vector] streamed
// CHECK:           fiter.reduce sum(%[[PART]]) over [warp]
fuser.program bytes {
  %x = ftensor.input 0 : bf16[16, 1, 4096]
  %w = ftensor.input 1 : i8[1, 1024, 4096]
  %weights = ftensor.map cast(%w) : bf16[1, 1024, 4096]
  %y = ftensor.contract sum(%x, %weights) axes [2] : bf16[16, 1024]
  ftensor.output %y
}

// -----

// Past the end of the sum, a computed operand need not be zero by itself.
// CHECK-LABEL: fuser.program ragged
// CHECK:           %[[WEIGHTS:.*]] = fiter.map where(
// CHECK:           fiter.contract mma.bf16(%[[WEIGHTS]],
fuser.program ragged {
  %x = ftensor.input 0 : bf16[16, 1, 4000]
  %w = ftensor.input 1 : f32[1, 1024, 4000]
  %logs = ftensor.map log(%w) : f32[1, 1024, 4000]
  %weights = ftensor.map cast(%logs) : bf16[1, 1024, 4000]
  %y = ftensor.contract sum(%x, %weights) axes [2] : bf16[16, 1024]
  ftensor.output %y
}

// -----

// Where memory runs across the weights' rows, a vector has one weight of each of 8 rows.
// CHECK-LABEL: fuser.program across
// CHECK:         fiter.kernel {{.*}} by few_rows because "64 rows of weights to a block, over 8 warps"
// CHECK:           %[[REST:.*]], %few = fiter.split %i1 by 8
// CHECK:           fiter.parallelize %few lanes
fuser.program across {
  %x = ftensor.input 0 : bf16[8, 1, 4096]
  %w = ftensor.input 1 strides [0, 1, 1024] : i8[1, 1024, 4096]
  %weights = ftensor.map cast(%w) : bf16[1, 1024, 4096]
  %y = ftensor.contract sum(%x, %weights) axes [2] : bf16[8, 1024]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program many_rows
// CHECK-NOT:     fiter.parallelize
// CHECK:         fuser.return
fuser.program many_rows {
  %x = ftensor.input 0 : bf16[33, 1, 64]
  %w = ftensor.input 1 : bf16[1, 1024, 64]
  %y = ftensor.contract sum(%x, %w) axes [2] : bf16[33, 1024]
  ftensor.output %y
}
