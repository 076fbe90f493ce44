// RUN: fuser-opt %s --print-op-generic | fuser-opt | filecheck %s

fuser.program loops sizes (m = 4) {
  %x = fuser.input 0 : bf16[m, 128] global
  %y = fuser.alloc : f32[m] global
  floop.kernel everything launch (cluster.x = 2) by hand {
    %tile = floop.alloc at 16 : f32[32] shared
    floop.for i < m grid.x {
      floop.for t < 32 block.x {
        floop.let base = t*4
        %lanes = floop.alloc : f32[4] register
        floop.copy %x[i, base] to %lanes[0] width 4 hint last_use if (base < 128)
        floop.reduce sum(%lanes) over [block.x, cluster.x]
        floop.scan max(%lanes) over [block.x]
        %keys = floop.alloc : i32[4] register
        floop.sort min(%keys) over [block.x]
        floop.copy %lanes[0] to %y[0] width 4 accumulate
        %v = floop.load %x[base] flat if (t ne 3) : f32
        %other = floop.shuffle %v xor 16
        %half = fuser.constant 0.5 : f32
        %sum = fuser.apply add(%other, %half) : f32
        floop.store %sum to %tile[t] peer 1 overlapping
        floop.barrier cluster
        %label = fuser.index min(3, t) : i64
        %outside = fuser.test (m <= t) : bool
        floop.fault %outside "out of range" if (t < 4)
        floop.bind j = %label below m
        floop.if (t == 0) {
          floop.store %sum to %y[j] accumulate
        } else {
          floop.store %half to %lanes[0]
        }
      }
    }
  }
  fuser.return (%y)
}

// CHECK:      fuser.program loops sizes (m = 4) {
// CHECK-NEXT:   %x = fuser.input 0 : bf16[m, 128] global
// CHECK-NEXT:   %y = fuser.alloc : f32[m] global
// CHECK-NEXT:   floop.kernel everything launch (cluster.x = 2) by hand {
// CHECK-NEXT:     %tile = floop.alloc at 16 : f32[32] shared
// CHECK-NEXT:     floop.for i < m grid.x {
// CHECK-NEXT:       floop.for t < 32 block.x {
// CHECK-NEXT:         floop.let base = t*4
// CHECK-NEXT:         %lanes = floop.alloc : f32[4] register
// CHECK-NEXT:         floop.copy %x[i, base] to %lanes[0] width 4 hint last_use if (base < 128)
// CHECK-NEXT:         floop.reduce sum(%lanes) over [block.x, cluster.x]
// CHECK-NEXT:         floop.scan max(%lanes) over [block.x]
// CHECK-NEXT:         %keys = floop.alloc : i32[4] register
// CHECK-NEXT:         floop.sort min(%keys) over [block.x]
// CHECK-NEXT:         floop.copy %lanes[0] to %y[0] width 4 accumulate
// CHECK-NEXT:         %v = floop.load %x[base] flat if (t ne 3) : f32
// CHECK-NEXT:         %other = floop.shuffle %v xor 16
// CHECK-NEXT:         %half = fuser.constant 0.5 : f32
// CHECK-NEXT:         %sum = fuser.apply add(%other, %half) : f32
// CHECK-NEXT:         floop.store %sum to %tile[t] peer 1 overlapping
// CHECK-NEXT:         floop.barrier cluster
// CHECK-NEXT:         %label = fuser.index min(3, t) : i64
// CHECK-NEXT:         %outside = fuser.test (m <= t) : bool
// CHECK-NEXT:         floop.fault %outside "out of range" if (t < 4)
// CHECK-NEXT:         floop.bind j = %label below m
// CHECK-NEXT:         floop.if (t == 0) {
// CHECK-NEXT:           floop.store %sum to %y[j] accumulate
// CHECK-NEXT:         } else {
// CHECK-NEXT:           floop.store %half to %lanes[0]
// CHECK-NEXT:         }
// CHECK-NEXT:       }
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   fuser.return (%y)
// CHECK-NEXT: }

fuser.program steps {
  %from = fuser.input 0 : f32[64] global
  %to = fuser.alloc : f32[64] global
  floop.kernel steps launch (block.x = 16) {
    %ahead = floop.alloc at 0 : f32[64] shared
    floop.async_copy %from[tx*4] to %ahead[tx*4] width 4 if (tx < 8)
    floop.async_wait
    floop.for i < 64 from tx step 16 serial {
      %either = floop.if (i < 32) yields f32 {
        %near = floop.load %ahead[i] : f32
        floop.yield (%near)
      } else {
        %far = floop.load %from[i] : f32
        floop.yield (%far)
      }
      floop.store %either to %to[i]
    }
  } private (%to)
}

// CHECK:      fuser.program steps {
// CHECK-NEXT:   %from = fuser.input 0 : f32[64] global
// CHECK-NEXT:   %to = fuser.alloc : f32[64] global
// CHECK-NEXT:   floop.kernel steps launch (block.x = 16) {
// CHECK-NEXT:     %ahead = floop.alloc at 0 : f32[64] shared
// CHECK-NEXT:     floop.async_copy %from[tx*4] to %ahead[tx*4] width 4 if (tx < 8)
// CHECK-NEXT:     floop.async_wait
// CHECK-NEXT:     floop.for i < 64 from tx step 16 serial {
// CHECK-NEXT:       %either = floop.if (i < 32) yields f32 {
// CHECK-NEXT:         %near = floop.load %ahead[i] : f32
// CHECK-NEXT:         floop.yield (%near)
// CHECK-NEXT:       } else {
// CHECK-NEXT:         %far = floop.load %from[i] : f32
// CHECK-NEXT:         floop.yield (%far)
// CHECK-NEXT:       }
// CHECK-NEXT:       floop.store %either to %to[i]
// CHECK-NEXT:     }
// CHECK-NEXT:   } private (%to)
// CHECK-NEXT: }
