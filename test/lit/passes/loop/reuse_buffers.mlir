// RUN: fuser-opt %s --split-input-file -p reuse-buffers | filecheck %s

// Two halves move in when the whole has gone, after a barrier. The small one keeps its own bytes.
// CHECK-LABEL: floop.kernel in_turn
// CHECK-NEXT:    %small = floop.alloc at 4096 :
// CHECK-NEXT:    %whole = floop.alloc at 0 :
// CHECK-NEXT:    %left = floop.alloc at 0 :
// CHECK-NEXT:    %right = floop.alloc at 2048 :
// CHECK:         floop.load %whole
// CHECK-NEXT:    floop.barrier block
// CHECK-NEXT:    floop.store %v to %left
fuser.program in_turn {
  floop.kernel in_turn launch (block.x = 512) {
    %small = floop.alloc : f32[3] shared
    %whole = floop.alloc : f32[1024] shared
    %left = floop.alloc : f32[512] shared
    %right = floop.alloc : f32[512] shared
    %one = fuser.constant 1.0 : f32
    floop.store %one to %whole[tx*2]
    %v = floop.load %whole[tx*2] : f32
    floop.store %v to %left[tx]
    floop.store %v to %right[tx]
    %w = floop.load %left[tx] : f32
    floop.store %w to %small[0] if (tx == 0)
  }
}

// -----

// CHECK-LABEL: floop.kernel symbolic
// CHECK-NEXT:    %fixed = floop.alloc at 0 :
// CHECK-NEXT:    %a = floop.alloc at 32 :
// CHECK-NEXT:    %b = floop.alloc at 32 :
fuser.program symbolic sizes (n = 1000) assume (n >= 1) {
  floop.kernel symbolic {
    %fixed = floop.alloc at 0 : f32[5] shared
    %a = floop.alloc : f32[n] shared
    %b = floop.alloc : f32[n] shared
    %one = fuser.constant 1.0 : f32
    floop.store %one to %a[0]
    floop.store %one to %b[0]
  }
}

// -----

// No reuse: of buffers that live round a loop, that peers write, or that are small.
// CHECK-LABEL: floop.kernel apart
// CHECK-NEXT:    %remote = floop.alloc at 0 :
// CHECK-NEXT:    %a = floop.alloc at 1024 :
// CHECK-NEXT:    %b = floop.alloc at 2048 :
// CHECK-NEXT:    %c = floop.alloc at 3072 :
// CHECK-NEXT:    %d = floop.alloc at 3088 :
fuser.program apart {
  floop.kernel apart launch (cluster.x = 2) {
    %remote = floop.alloc : f32[256] shared
    %a = floop.alloc : f32[256] shared
    %b = floop.alloc : f32[256] shared
    %c = floop.alloc : f32[3] shared
    %d = floop.alloc : f32[3] shared
    %one = fuser.constant 1.0 : f32
    floop.store %one to %remote[cx] peer 0
    floop.for i < 4 serial {
      %v = floop.load %a[i - 1] if (i >= 1) : f32
      floop.store %one to %a[i]
      floop.store %v to %b[i]
    }
    floop.store %one to %c[0]
    floop.store %one to %d[0]
  }
}
