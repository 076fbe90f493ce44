// RUN: fuser-opt %s --split-input-file -p pipeline-loops | filecheck %s

// Two steps' tiles start before the loop. Each step waits for its own, and starts those of two on.
// CHECK-LABEL: fuser.program warps
// CHECK:         floop.for ahead < 2 unroll {
// CHECK:           fuser.async_fill %a
// CHECK:           fuser.async_fill %b
// CHECK:         floop.for step < 16 serial {
// CHECK-NEXT:      fuser.async_group leaving 1
// CHECK-NEXT:      floop.barrier block
// CHECK:           fuser.async_fill %a {{.*}} to %a_tile offset {{.*}}(step + 2) mod 3{{.*}} count 8 if (step < 14)
// CHECK-NOT:       {{fuser.tile_copy|floop.barrier}}
// CHECK:           fuser.load_matrices %a_tile[step mod 3,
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

// -----

// CHECK-LABEL: fuser.program warpgroups
// CHECK-NOT:     fuser.async_fill
// CHECK:         fuser.tile_copy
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
