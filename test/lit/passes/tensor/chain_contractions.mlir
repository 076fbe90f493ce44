// RUN: fuser-opt %s --split-input-file -p chain-contractions | filecheck %s --check-prefixes CHECK,GROUPS
// RUN: fuser-opt %s --split-input-file -p 'chain-contractions{portable=true}' | filecheck %s --check-prefixes CHECK,WARPS
// RUN: fuser-opt %s --split-input-file -p 'chain-contractions{attention=library}' | filecheck %s --check-prefix OFF

// OFF-NOT: ftensor.chain

// The division moves after the chain, where a row of -inf still gives NaN.
// CHECK-LABEL: fuser.program softmax
// GROUPS:        ftensor.dot wgmma.bf16(%q, %k) along head : f32[32768, 512]
// WARPS:         ftensor.dot mma.bf16(%q, %k) along head : f32[32768, 512]
// CHECK-NOT:     ftensor.reduce
// CHECK:         ftensor.chain softmax({{.*}} : f32[32768, 32], f32[32768, 1], f32[32768, 1]
// CHECK:         ftensor.constant nan
// CHECK:         ftensor.map reciprocal({{.*}} : f32[32768, 1]
// CHECK:         ftensor.map mul({{.*}} : f32[32768, 32]
fuser.program softmax {
  %q = ftensor.input 0 : bf16[32768, 1, 64]
  %k = ftensor.input 1 : bf16[1, 512, 64]
  %v = ftensor.input 2 : bf16[1, 32, 512]
  %s = ftensor.contract sum(%q, %k) axes [2] : f32[32768, 512]
  %max = ftensor.reduce max(%s) axes [1] : f32[32768]
  %maxes = ftensor.reshape %max : f32[32768, 1]
  %shifted = ftensor.map sub(%s, %maxes) : f32[32768, 512]
  %e = ftensor.map exp(%shifted) : f32[32768, 512]
  %sum = ftensor.reduce sum(%e) axes [1] : f32[32768]
  %sums = ftensor.reshape %sum : f32[32768, 1]
  %p = ftensor.map div(%e, %sums) : f32[32768, 512]
  %narrow = ftensor.map cast(%p) : bf16[32768, 512]
  %rows = ftensor.reshape %narrow : bf16[32768, 1, 512]
  %o = ftensor.contract sum(%rows, %v) axes [2] : bf16[32768, 32]
  ftensor.output %o
}

// -----

// Few keys take the warps' atom.
// CHECK-LABEL: fuser.program pointwise
// CHECK:         %[[SCORES:.*]] = ftensor.dot mma.f16(%q, %k)
// CHECK:         ftensor.map sigmoid(%[[SCORES]])
// CHECK:         ftensor.chain sum({{.*}} atom mma.f16 : f32[64, 32]
fuser.program pointwise {
  %q = ftensor.input 0 : f16[64, 1, 64]
  %k = ftensor.input 1 : f16[1, 48, 64]
  %v = ftensor.input 2 : f16[1, 32, 48]
  %s = ftensor.contract sum(%q, %k) axes [2] : f32[64, 48]
  %p = ftensor.map sigmoid(%s) : f32[64, 48]
  %narrow = ftensor.map cast(%p) : f16[64, 48]
  %rows = ftensor.reshape %narrow : f16[64, 1, 48]
  %o = ftensor.contract sum(%rows, %v) axes [2] : f16[64, 32]
  ftensor.output %o
}

// -----

// Few rows cannot fill the GPU, so the keys are cut in parts, which are then merged.
// CHECK-LABEL: fuser.program decoding
// CHECK:         ftensor.chain softmax({{.*}} : f32[{{[0-9]+}}, 4, 32],
// CHECK:         ftensor.cut
// CHECK:         ftensor.map maximum(
fuser.program decoding {
  %q = ftensor.input 0 : bf16[4, 1, 64]
  %k = ftensor.input 1 : bf16[1, 8192, 64]
  %v = ftensor.input 2 : bf16[1, 32, 8192]
  %s = ftensor.contract sum(%q, %k) axes [2] : f32[4, 8192]
  %max = ftensor.reduce max(%s) axes [1] : f32[4]
  %maxes = ftensor.reshape %max : f32[4, 1]
  %shifted = ftensor.map sub(%s, %maxes) : f32[4, 8192]
  %e = ftensor.map exp(%shifted) : f32[4, 8192]
  %sum = ftensor.reduce sum(%e) axes [1] : f32[4]
  %sums = ftensor.reshape %sum : f32[4, 1]
  %p = ftensor.map div(%e, %sums) : f32[4, 8192]
  %narrow = ftensor.map cast(%p) : bf16[4, 8192]
  %rows = ftensor.reshape %narrow : bf16[4, 1, 8192]
  %o = ftensor.contract sum(%rows, %v) axes [2] : bf16[4, 32]
  ftensor.output %o
}

// -----

// CHECK-LABEL: fuser.program along_the_queries
// CHECK-NOT:     ftensor.dot
// CHECK:         ftensor.contract
// CHECK:         ftensor.contract
fuser.program along_the_queries {
  %q = ftensor.input 0 : bf16[64, 1, 64]
  %k = ftensor.input 1 : bf16[1, 64, 64]
  %v = ftensor.input 2 : bf16[1, 32, 64]
  %s = ftensor.contract sum(%q, %k) axes [2] : f32[64, 64]
  %max = ftensor.reduce max(%s) axes [0] : f32[64]
  %maxes = ftensor.reshape %max : f32[1, 64]
  %shifted = ftensor.map sub(%s, %maxes) : f32[64, 64]
  %e = ftensor.map exp(%shifted) : f32[64, 64]
  %sum = ftensor.reduce sum(%e) axes [0] : f32[64]
  %sums = ftensor.reshape %sum : f32[1, 64]
  %p = ftensor.map div(%e, %sums) : f32[64, 64]
  %narrow = ftensor.map cast(%p) : bf16[64, 64]
  %rows = ftensor.reshape %narrow : bf16[64, 1, 64]
  %o = ftensor.contract sum(%rows, %v) axes [2] : bf16[64, 32]
  ftensor.output %o
}

// -----

// CHECK-LABEL: fuser.program wide_heads
// CHECK-NOT:     ftensor.dot
// CHECK:         ftensor.contract
// CHECK:         ftensor.contract
fuser.program wide_heads {
  %q = ftensor.input 0 : bf16[64, 1, 264]
  %k = ftensor.input 1 : bf16[1, 64, 264]
  %v = ftensor.input 2 : bf16[1, 32, 64]
  %s = ftensor.contract sum(%q, %k) axes [2] : f32[64, 64]
  %p = ftensor.map sigmoid(%s) : f32[64, 64]
  %narrow = ftensor.map cast(%p) : bf16[64, 64]
  %rows = ftensor.reshape %narrow : bf16[64, 1, 64]
  %o = ftensor.contract sum(%rows, %v) axes [2] : bf16[64, 32]
  ftensor.output %o
}

// -----

// CHECK-LABEL: fuser.program few_keys
// CHECK-NOT:     ftensor.dot
// CHECK:         ftensor.contract
// CHECK:         ftensor.contract
fuser.program few_keys {
  %q = ftensor.input 0 : bf16[64, 1, 64]
  %k = ftensor.input 1 : bf16[1, 15, 64]
  %v = ftensor.input 2 : bf16[1, 32, 15]
  %s = ftensor.contract sum(%q, %k) axes [2] : f32[64, 15]
  %p = ftensor.map sigmoid(%s) : f32[64, 15]
  %narrow = ftensor.map cast(%p) : bf16[64, 15]
  %rows = ftensor.reshape %narrow : bf16[64, 1, 15]
  %o = ftensor.contract sum(%rows, %v) axes [2] : bf16[64, 32]
  ftensor.output %o
}

// -----

// CHECK-LABEL: fuser.program float32
// CHECK-NOT:     ftensor.dot
// CHECK:         ftensor.contract
// CHECK:         ftensor.contract
fuser.program float32 {
  %q = ftensor.input 0 : f32[64, 1, 64]
  %k = ftensor.input 1 : f32[1, 64, 64]
  %v = ftensor.input 2 : f32[1, 32, 64]
  %s = ftensor.contract sum(%q, %k) axes [2] : f32[64, 64]
  %p = ftensor.map sigmoid(%s) : f32[64, 64]
  %narrow = ftensor.map cast(%p) : f32[64, 64]
  %rows = ftensor.reshape %narrow : f32[64, 1, 64]
  %o = ftensor.contract sum(%rows, %v) axes [2] : f32[64, 32]
  ftensor.output %o
}
