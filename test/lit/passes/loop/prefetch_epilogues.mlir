// RUN: fuser-opt %s -p prefetch-epilogues | filecheck %s

// The wide load is asked for in a loop like its own. The narrow one and the store are not.
// CHECK:      floop.for sweep < 4 unroll {
// CHECK-NEXT:   fuser.prefetch %residual offset {{.*}}sweep*1024{{.*}} if (tz < 3)
// CHECK-NEXT: }
// CHECK-NEXT: floop.for step < 16 serial {
// CHECK-NOT:  fuser.prefetch
fuser.program epilogue {
  %a = fuser.input 0 : bf16[64, 1024] global
  %residual = fuser.input 1 : bf16[4096] global
  %bias = fuser.input 2 : bf16[64] global
  %y = fuser.alloc : bf16[4096] global
  floop.kernel k launch (block.x = 4, block.y = 8, block.z = 4) {
    %tile = floop.alloc at 0 : bf16[3, 4096] shared
    floop.for step < 16 serial {
      fuser.tile_copy %a[0, step*64] to %tile[step mod 3, 0] rows 64
    }
    floop.for sweep < 4 unroll {
      %held = floop.alloc : bf16[8] register
      floop.copy %bias[tx*2] to %held[0] width 2 flat
      floop.copy %residual[sweep*1024 + tz*256 + ty*32 + tx*8] to %held[0] width 8 flat if (tz < 3)
      floop.copy %held[0] to %y[sweep*1024 + tz*256 + ty*32 + tx*8] width 8 flat
    }
  }
  fuser.return (%y)
}
