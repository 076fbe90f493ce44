// RUN: fuser-opt %s --print-op-generic | fuser-opt | filecheck %s

fuser.program threads sizes (m = 4) {
  %x = fuser.input 0 : f32[m, 128] global
  %y = fuser.alloc : f32[m] global
  fgpu.kernel everything launch (grid.x = m, cluster.x = 2, block.x = 32) arguments (rows = m) index_bits 64 {
    fgpu.await_previous
    fgpu.cluster_arrive
    %tile = fgpu.alloc at 0 : f32[32] shared
    %lanes = fgpu.alloc : f32[4] register
    fgpu.let base = bx*128
    fgpu.copy %x[tx*4 + base] to %lanes[0] width 4 hint stream
    fgpu.cluster_wait
    fgpu.for k < 4 unroll {
      %v = fgpu.load %lanes[k] if (k < 3) : f32
      %other = fgpu.shuffle %v up 1
      fgpu.store %other to %tile[tx] peer 0
      fgpu.barrier cluster
    }
    fgpu.if (tx == 0) {
      %label = fuser.index bx : i32
      %outside = fuser.test (rows <= bx) : bool
      fgpu.fault %outside "out of range"
      fgpu.bind j = %label below rows
      %first = fgpu.load %tile[0] : f32
      fgpu.store %first to %y[j] accumulate
    }
  }
  fuser.return (%y)
}

// CHECK:      fuser.program threads sizes (m = 4) {
// CHECK-NEXT:   %x = fuser.input 0 : f32[m, 128] global
// CHECK-NEXT:   %y = fuser.alloc : f32[m] global
// CHECK-NEXT:   fgpu.kernel everything launch (grid.x = m, cluster.x = 2, block.x = 32) arguments (rows = m) index_bits 64 {
// CHECK-NEXT:     fgpu.await_previous
// CHECK-NEXT:     fgpu.cluster_arrive
// CHECK-NEXT:     %tile = fgpu.alloc at 0 : f32[32] shared
// CHECK-NEXT:     %lanes = fgpu.alloc : f32[4] register
// CHECK-NEXT:     fgpu.let base = bx*128
// CHECK-NEXT:     fgpu.copy %x[tx*4 + base] to %lanes[0] width 4 hint stream
// CHECK-NEXT:     fgpu.cluster_wait
// CHECK-NEXT:     fgpu.for k < 4 unroll {
// CHECK-NEXT:       %v = fgpu.load %lanes[k] if (k < 3) : f32
// CHECK-NEXT:       %other = fgpu.shuffle %v up 1
// CHECK-NEXT:       fgpu.store %other to %tile[tx] peer 0
// CHECK-NEXT:       fgpu.barrier cluster
// CHECK-NEXT:     }
// CHECK-NEXT:     fgpu.if (tx == 0) {
// CHECK-NEXT:       %label = fuser.index bx : i32
// CHECK-NEXT:       %outside = fuser.test (rows <= bx) : bool
// CHECK-NEXT:       fgpu.fault %outside "out of range"
// CHECK-NEXT:       fgpu.bind j = %label below rows
// CHECK-NEXT:       %first = fgpu.load %tile[0] : f32
// CHECK-NEXT:       fgpu.store %first to %y[j] accumulate
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   fuser.return (%y)
// CHECK-NEXT: }

fuser.program steps {
  %from = fuser.input 0 : f32[64] global
  %to = fuser.alloc : f32[64] global
  fgpu.kernel steps launch (block.x = 16) {
    %ahead = fgpu.alloc at 0 : f32[64] shared
    fgpu.async_copy %from[tx*4] to %ahead[tx*4] width 4 if (tx < 8)
    fgpu.async_wait
    fgpu.for i < 64 from tx step 16 serial {
      %either = fgpu.if (i < 32) yields f32 {
        %near = fgpu.load %ahead[i] : f32
        fgpu.yield (%near)
      } else {
        %far = fgpu.load %from[i] : f32
        fgpu.yield (%far)
      }
      fgpu.store %either to %to[i]
    }
  }
}

// CHECK:      fuser.program steps {
// CHECK-NEXT:   %from = fuser.input 0 : f32[64] global
// CHECK-NEXT:   %to = fuser.alloc : f32[64] global
// CHECK-NEXT:   fgpu.kernel steps launch (block.x = 16) {
// CHECK-NEXT:     %ahead = fgpu.alloc at 0 : f32[64] shared
// CHECK-NEXT:     fgpu.async_copy %from[tx*4] to %ahead[tx*4] width 4 if (tx < 8)
// CHECK-NEXT:     fgpu.async_wait
// CHECK-NEXT:     fgpu.for i < 64 from tx step 16 serial {
// CHECK-NEXT:       %either = fgpu.if (i < 32) yields f32 {
// CHECK-NEXT:         %near = fgpu.load %ahead[i] : f32
// CHECK-NEXT:         fgpu.yield (%near)
// CHECK-NEXT:       } else {
// CHECK-NEXT:         %far = fgpu.load %from[i] : f32
// CHECK-NEXT:         fgpu.yield (%far)
// CHECK-NEXT:       }
// CHECK-NEXT:       fgpu.store %either to %to[i]
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT: }
