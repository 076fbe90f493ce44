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
