// RUN: fuser-opt %s --print-op-generic | fuser-opt | filecheck %s

// CHECK: %c = ftensor.contract sum(%a, %b) axes [2] rough atom mma.tf32 streamed : f32[8, 64]
fuser.program tensors {
  %a = ftensor.input 0 : f32[8, 1, 64]
  %b = ftensor.input 1 : f32[1, 64, 64]
  %c = ftensor.contract sum(%a, %b) axes [2] rough atom mma.tf32 streamed : f32[8, 64]
}

// CHECK:      %tile = fiter.load %x[0, k*64] in %all space shared box [64, 64] turned stages 4
// CHECK-NEXT: %sums = fiter.contract wgmma.f16(%tile, %tile) over [k] within [0, 0] span 64 if (k < 3) in %all : f32
fuser.program stages {
  %x = fuser.input 0 : f16[64, 256] global
  fiter.kernel k {
    %k = fiter.axis 4
    %all = fiter.nest (%k)
    %tile = fiter.load %x[0, k*64] in %all space shared box [64, 64] turned stages 4
    %sums = fiter.contract wgmma.f16(%tile, %tile) over [k] within [0, 0] span 64 if (k < 3) in %all : f32
  }
}

// CHECK:      fuser.keep_registers 232 more
// CHECK-NEXT: fuser.signal_init %full at 0 count 1
// CHECK-NEXT: fuser.signal %full at 0 expects 8192 if (tx == 0)
// CHECK-NEXT: fuser.signal %full at 1 peer 1
// CHECK-NEXT: fuser.tile_copy %x[0, 64] to %ring[1, 0] rows 64 signals %full at 0 multicast if (tx == 0)
// CHECK-NEXT: fuser.await_signal %full at 0 parity 1
// CHECK-NEXT: fuser.async_fill %x offset tx*8 to %ring offset tx*8 count 5 if (tx < 64)
// CHECK-NEXT: fuser.async_group leaving 1
// CHECK-NEXT: fuser.load_matrices %ring[0, tx*8] to %held at 0 turned
// CHECK-NEXT: fuser.round_pairs %sums to %held
// CHECK-NEXT: fuser.mma_begin (%sums, %held)
// CHECK-NEXT: fuser.mma wgmma.f16 %held[0, 2, 4, 6] by %ring[1, 0] turned into (%sums) at 0 columns 16
// CHECK-NEXT: fuser.mma_wait (%sums) leaving 0
fuser.program tiles {
  %x = fuser.input 0 : f16[64, 256] global
  floop.kernel k launch (cluster.x = 2, block.x = 128) {
    %ring = floop.alloc at 0 : f16[2, 4096] shared
    %full = floop.alloc at 16384 : u64[2] shared
    %sums = floop.alloc : f32[8] register
    %held = floop.alloc : f16[8] register
    fuser.keep_registers 232 more
    fuser.signal_init %full at 0 count 1
    fuser.signal %full at 0 expects 8192 if (tx == 0)
    fuser.signal %full at 1 peer 1
    fuser.tile_copy %x[0, 64] to %ring[1, 0] rows 64 signals %full at 0 multicast if (tx == 0)
    fuser.await_signal %full at 0 parity 1
    fuser.async_fill %x offset tx*8 to %ring offset tx*8 count 5 if (tx < 64)
    fuser.async_group leaving 1
    fuser.load_matrices %ring[0, tx*8] to %held at 0 turned
    fuser.round_pairs %sums to %held
    fuser.mma_begin (%sums, %held)
    fuser.mma wgmma.f16 %held[0, 2, 4, 6] by %ring[1, 0] turned into (%sums) at 0 columns 16
    fuser.mma_wait (%sums) leaving 0
  }
}

// CHECK:      %scores = ftensor.dot mma.bf16(%q, %k) along head : f32[8, 1, 32]
// CHECK-NEXT: %o = ftensor.chain sum(%scores, %v) axes [2] atom mma.bf16 : f32[8, 64]
fuser.program chained {
  %q = ftensor.input 0 : bf16[8, 1, 1, 64]
  %k = ftensor.input 1 : bf16[1, 1, 32, 64]
  %v = ftensor.input 2 : bf16[1, 64, 32]
  %scores = ftensor.dot mma.bf16(%q, %k) along head : f32[8, 1, 32]
  %o = ftensor.chain sum(%scores, %v) axes [2] atom mma.bf16 : f32[8, 64]
}
