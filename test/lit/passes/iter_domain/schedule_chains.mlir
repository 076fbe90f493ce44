// RUN: fuser-opt %s --split-input-file -p 'chain-contractions,segment,lower-to-iter,schedule-chains{warps=4 keys=64 stages=3 blocks=1}' | filecheck %s
// RUN: fuser-opt %s --split-input-file --mlir-print-ir-after unswitch --stop-at gpu -o /dev/null 2>&1 | filecheck %s --check-prefix UNSWITCHED

// Each step scales the sums so far down to its maximum, and steps past the diagonal are skipped.
// CHECK-LABEL: fuser.program causal
// CHECK:         fiter.kernel {{.*}} by chains because "wgmma.bf16 on 64 rows, 64 keys a step, skipping masked steps"
// CHECK:           %q_tile = fiter.load {{.*}} space shared box [64, 64]{{$}}
// CHECK:           %k_tile = fiter.load {{.*}} space shared box [64, 64] stages 3
// CHECK:           fiter.contract wgmma.bf16(%q_tile, %k_tile) over []
// CHECK:           fiter.reduce max({{.*}}) over [atom, pair] padded
// CHECK:           fiter.scan max({{.*}}) over [step] exclusive
// CHECK:           fiter.reduce decaying(%decay, {{.*}}) over [step]
// CHECK:           fiter.contract wgmma.bf16(%powers, %v_tile, %decay) over [step] decays {{.*}}if (
// CHECK-NOT:     fiter.kernel
//
// Only steps on the diagonal test each score.
// UNSWITCHED-LABEL: fuser.program causal
// UNSWITCHED:         floop.if (
// UNSWITCHED-NOT:       fuser.test
// UNSWITCHED:         } else {
// UNSWITCHED:           fuser.test
// UNSWITCHED:         fuser.round_pairs
fuser.program causal {
  %q = ftensor.input 0 : bf16[32768, 1, 64]
  %k = ftensor.input 1 : bf16[1, 32768, 64]
  %v = ftensor.input 2 : bf16[1, 32, 32768]
  %s = ftensor.contract sum(%q, %k) axes [2] : f32[32768, 32768]
  %row = ftensor.index d0 : i64[32768, 1]
  %key = ftensor.index d1 : i64[1, 32768]
  %seen = ftensor.map ge(%row, %key) : bool[32768, 32768]
  %low = ftensor.constant -inf : f32[]
  %masked = ftensor.map where(%seen, %s, %low) : f32[32768, 32768]
  %max = ftensor.reduce max(%masked) axes [1] : f32[32768]
  %maxes = ftensor.reshape %max : f32[32768, 1]
  %shifted = ftensor.map sub(%masked, %maxes) : f32[32768, 32768]
  %e = ftensor.map exp(%shifted) : f32[32768, 32768]
  %sum = ftensor.reduce sum(%e) axes [1] : f32[32768]
  %sums = ftensor.reshape %sum : f32[32768, 1]
  %p = ftensor.map div(%e, %sums) : f32[32768, 32768]
  %narrow = ftensor.map cast(%p) : bf16[32768, 32768]
  %rows = ftensor.reshape %narrow : bf16[32768, 1, 32768]
  %o = ftensor.contract sum(%rows, %v) axes [2] : bf16[32768, 32]
  ftensor.output %o
}

// -----

// Keys past the end weigh nothing, though sigmoid(0) is not 0.
// CHECK-LABEL: fuser.program ragged
// CHECK:         fiter.kernel {{.*}} by chains because "mma.bf16 on 64 rows, 64 keys a step"
// CHECK:           fiter.test ({{.*}} < 104)
// CHECK:           %[[WEIGHTS:.*]] = fiter.map select(
// CHECK-NOT:       fiter.scan
// CHECK:           fiter.contract mma.bf16(%[[WEIGHTS]], %v_tile) over [step] within
fuser.program ragged {
  %q = ftensor.input 0 : bf16[64, 1, 64]
  %k = ftensor.input 1 : bf16[1, 104, 64]
  %v = ftensor.input 2 : bf16[1, 32, 104]
  %s = ftensor.contract sum(%q, %k) axes [2] : f32[64, 104]
  %p = ftensor.map sigmoid(%s) : f32[64, 104]
  %narrow = ftensor.map cast(%p) : bf16[64, 104]
  %rows = ftensor.reshape %narrow : bf16[64, 1, 104]
  %o = ftensor.contract sum(%rows, %v) axes [2] : bf16[64, 32]
  ftensor.output %o
}

// -----

// A sum along the keys joins the chain. One across the batch has both operands' tiles move.
// CHECK-LABEL: fuser.program summed
// CHECK:         fiter.kernel {{.*}} by chains
// CHECK:           %a_tile = fiter.load {{.*}} box [64, 64] stages 3
// CHECK:           fiter.reduce sum({{.*}}) over [step]
// CHECK:         fiter.kernel {{.*}} by chains
// CHECK:           %a_tile = fiter.load {{.*}} box [64, 64]{{$}}
// CHECK:           fiter.reduce sum({{.*}}) over [quad]
// CHECK-NOT:     fiter.kernel {{.*}} by chains
fuser.program summed {
  %q = ftensor.input 0 : bf16[2, 4096, 1, 64]
  %k = ftensor.input 1 : bf16[2, 1, 4096, 64]
  %a = ftensor.input 2 : bf16[2, 4096, 1, 64]
  %b = ftensor.input 3 : bf16[2, 1, 4096, 64]
  %v = ftensor.input 4 : bf16[2, 1, 32, 4096]
  %s = ftensor.contract sum(%q, %k) axes [3] : f32[2, 4096, 4096]
  %t = ftensor.contract sum(%a, %b) axes [3] : f32[2, 4096, 4096]
  %both = ftensor.map mul(%s, %t) : f32[2, 4096, 4096]
  %shared = ftensor.reduce sum(%both) axes [0] : f32[4096, 4096]
  %rows = ftensor.reduce sum(%both) axes [2] : f32[2, 4096]
  %narrow = ftensor.map cast(%both) : bf16[2, 4096, 4096]
  %weights = ftensor.reshape %narrow : bf16[2, 4096, 1, 4096]
  %o = ftensor.contract sum(%weights, %v) axes [3] : f32[2, 4096, 32]
  ftensor.output %shared
  ftensor.output %rows
  ftensor.output %o
}
