// RUN: fuser-opt %s -p 'chain-contractions,segment,lower-to-iter,schedule-chains' | filecheck %s

// A bias that 64 heads share is first copied into the order in which threads read it.
// CHECK:      %packed = fuser.alloc : bf16[32, 1024, 32]
// CHECK:      fiter.kernel
// CHECK:        fiter.load %bias[{{.*}}, {{.*}}atom*8{{.*}}]
// CHECK:        fiter.store {{.*}} to %packed
// CHECK:      fiter.kernel {{.*}} by chains
// CHECK:        fiter.load %packed[{{.*}} div 32, {{.*}}, {{.*}}quad*8{{.*}}]
// CHECK-NOT:  fiter.kernel
fuser.program biased {
  %q = ftensor.input 0 : bf16[64, 1024, 1, 64]
  %k = ftensor.input 1 : bf16[64, 1, 1024, 64]
  %v = ftensor.input 2 : bf16[64, 1, 32, 1024]
  %bias = ftensor.input 3 : bf16[1, 1024, 1024]
  %s = ftensor.contract sum(%q, %k) axes [3] : f32[64, 1024, 1024]
  %wide = ftensor.map cast(%bias) : f32[1, 1024, 1024]
  %biased = ftensor.map add(%s, %wide) : f32[64, 1024, 1024]
  %p = ftensor.map sigmoid(%biased) : f32[64, 1024, 1024]
  %narrow = ftensor.map cast(%p) : bf16[64, 1024, 1024]
  %rows = ftensor.reshape %narrow : bf16[64, 1024, 1, 1024]
  %o = ftensor.contract sum(%rows, %v) axes [3] : bf16[64, 1024, 32]
  ftensor.output %o
}
