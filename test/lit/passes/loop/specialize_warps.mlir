// RUN: fuser-opt %s --split-input-file -p specialize-warps | filecheck %s

// One more warpgroup copies. A step's atoms run on into the next, so its slot is freed a step late.
// CHECK-LABEL: fuser.program warpgroups
// CHECK:         floop.kernel k launch (block.x = 4, block.y = 8, block.z = 8)
// CHECK:           fuser.signal_init %full at signal count 1
// CHECK:           fuser.signal_init %empty at signal count 4
// CHECK:           floop.barrier block
// CHECK-NEXT:      floop.if (tz >= 4) {
// CHECK:             floop.for step < 16 serial {
// CHECK-NEXT:          fuser.await_signal %empty at step mod 3 parity (step div 3 + 1) mod 2
// CHECK-NEXT:          fuser.signal %full at step mod 3 expects 16384
// CHECK-NEXT:          fuser.tile_copy %a{{.*}} signals %full at step mod 3
// CHECK:           } else {
// CHECK:             floop.for step < 16 serial {
// CHECK-NEXT:          fuser.await_signal %full at step mod 3 parity (step div 3) mod 2
// CHECK-NEXT:          fuser.mma_begin
// CHECK:               fuser.mma_wait () leaving 1
// CHECK-NEXT:          fuser.signal %empty at (step + 2) mod 3 if ({{.*}}step >= 1)
// CHECK-NEXT:        }
// CHECK-NEXT:        fuser.mma_wait (%sums) leaving 0
fuser.program warpgroups {
  %a = fuser.input 0 : bf16[64, 1024] global
  %b = fuser.input 1 : bf16[64, 1024] global
  floop.kernel k launch (block.x = 4, block.y = 8, block.z = 4) {
    %a_tile = floop.alloc at 0 : bf16[3, 4096] shared
    %b_tile = floop.alloc at 24576 : bf16[3, 4096] shared
    %sums = floop.alloc : f32[32] register
    floop.for step < 16 serial {
      fuser.tile_copy %a[0, step*64] to %a_tile[step mod 3, 0] rows 64
      fuser.tile_copy %b[0, step*64] to %b_tile[step mod 3, 0] rows 64
      fuser.mma_begin (%sums)
      fuser.mma wgmma.bf16 %a_tile[step mod 3, 0] by %b_tile[step mod 3, 0] into (%sums) at 0 columns 64
      fuser.mma_wait (%sums) leaving 0
    }
  }
  fuser.return ()
}

// -----

// CHECK-LABEL: fuser.program warps
// CHECK-NOT:     signal
// CHECK:         fuser.return
fuser.program warps {
  %a = fuser.input 0 : bf16[64, 1024] global
  %b = fuser.input 1 : bf16[64, 1024] global
  floop.kernel k launch (block.x = 4, block.y = 8, block.z = 4) {
    %a_tile = floop.alloc at 0 : bf16[3, 4096] shared
    %b_tile = floop.alloc at 24576 : bf16[3, 4096] shared
    %sums = floop.alloc : f32[32] register
    floop.for step < 16 serial {
      fuser.tile_copy %a[0, step*64] to %a_tile[step mod 3, 0] rows 64
      fuser.tile_copy %b[0, step*64] to %b_tile[step mod 3, 0] rows 64
      %held = floop.alloc : bf16[16] register
      fuser.load_matrices %a_tile[step mod 3, (ty*4 + tx)*64] to %held at 0
      fuser.load_matrices %b_tile[step mod 3, (ty*4 + tx)*64] to %held at 8
      fuser.mma mma.bf16 %held[0, 2, 4, 6] by %held[8, 10] into (%sums) at 0
    }
  }
  fuser.return ()
}
