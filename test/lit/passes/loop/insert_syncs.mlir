// RUN: fuser-opt %s --split-input-file -p insert-syncs,insert-syncs | filecheck %s

// Two tiles, one swizzled, are written in a loop and read in another: one barrier, between them.
// CHECK-LABEL: floop.kernel transpose
// CHECK-NOT:     floop.barrier
// CHECK:         floop.store %w to %plain
// CHECK-NEXT:    }
// CHECK-NEXT:    floop.barrier block
// CHECK-NEXT:    floop.for j
// CHECK-NOT:     floop.barrier
fuser.program transpose {
  %x = fuser.input 0 : f32[32, 32] global
  floop.kernel transpose launch (block.x = 64) {
    %tile = floop.alloc : f32[32, 32] shared
    %plain = floop.alloc : f32[256] shared
    %r = floop.alloc : f32[4] register
    floop.for i < 4 unroll {
      floop.let row = i*8 + tx div 8
      floop.copy %x[row, (tx mod 8)*4] to %r[0] width 4
      floop.copy %r[0] to %tile[row, xor(tx mod 8, row div 4)*4] width 4
      %w = floop.load %r[0] : f32
      floop.store %w to %plain[i*64 + tx]
    }
    floop.for j < 16 unroll {
      %v = floop.load %tile[tx mod 32, j*2 + tx div 32] : f32
      %u = floop.load %plain[j] : f32
    }
  }
}

// -----

// Threads that keep to their own elements, or to separate ranges, need none.
// CHECK-LABEL: floop.kernel private
// CHECK-NOT:     floop.barrier
fuser.program private sizes (n = 96, k = 3) assume (n >= 1) {
  floop.kernel private launch (block.x = n) {
    %own = floop.alloc : f32[k, n, 4] shared
    %halves = floop.alloc : f32[n*2] shared
    %r = floop.alloc : f32[4] register
    %one = fuser.constant 1.0 : f32
    floop.for i < k serial {
      floop.for lane < 4 lanes {
        floop.store %one to %own[i, tx, lane]
      }
    }
    floop.for i < k serial {
      floop.copy %own[k - 1 - i, tx, 0] to %r[0] width 4
    }
    floop.store %one to %halves[tx]
    %v = floop.load %halves[n*2 - 1 - tx] : f32
  }
}

// -----

// Round the back edge, the next write waits for the reads.
// CHECK-LABEL: floop.kernel back_edge
// CHECK:         floop.for step
// CHECK-NEXT:      floop.barrier block
// CHECK-NEXT:      floop.for i
// CHECK-NEXT:        floop.store
// CHECK-NEXT:      }
// CHECK-NEXT:      floop.barrier block
// CHECK-NEXT:      floop.load
// CHECK-NOT:     floop.barrier
fuser.program back_edge sizes (n = 5) {
  floop.kernel back_edge launch (block.x = 128, block.y = 2) {
    %sh = floop.alloc : f32[2, 4, 3] shared
    %one = fuser.constant 1.0 : f32
    floop.for step < n serial {
      floop.for i < 3 unroll {
        floop.store %one to %sh[ty, tx div 32, i] if (tx mod 32 == 0)
      }
      %v = floop.load %sh[ty, tx mod 4, 0] : f32
    }
  }
}

// -----

// With two buffers in turn, it need not.
// CHECK-LABEL: floop.kernel double_buffer
// CHECK-NOT:     floop.barrier
// CHECK:           floop.store
// CHECK-NEXT:      floop.barrier block
// CHECK-NEXT:      floop.load
// CHECK-NOT:     floop.barrier
fuser.program double_buffer sizes (n = 5) {
  floop.kernel double_buffer launch (block.x = 128, block.y = 2) {
    %sh = floop.alloc : f32[2, 2, 4] shared
    %one = fuser.constant 1.0 : f32
    floop.for step < n serial {
      floop.store %one to %sh[step mod 2, ty, tx div 32] if (tx mod 32 == 0)
      %v = floop.load %sh[step mod 2, ty, tx mod 4] : f32
    }
  }
}

// -----

// A barrier in a loop that may not run orders nothing. One in a loop that must run does.
// CHECK-LABEL: floop.kernel zero_trips
// CHECK:         }
// CHECK-NEXT:    floop.barrier block
// CHECK-NEXT:    floop.load %a
// CHECK:         }
// CHECK-NEXT:    floop.load %b
fuser.program zero_trips sizes (n = 5) assume (n >= 0) {
  floop.kernel zero_trips launch (block.x = 32) {
    %a = floop.alloc : f32[32] shared
    %b = floop.alloc : f32[32] shared
    %one = fuser.constant 1.0 : f32
    floop.store %one to %a[tx]
    floop.for i < n serial {
      floop.barrier block
    }
    %v = floop.load %a[31 - tx] : f32
    floop.store %one to %b[tx]
    floop.for i < n + 1 serial {
      floop.barrier block
    }
    %w = floop.load %b[31 - tx] : f32
  }
}

// -----

// Shared buffers alias where their bytes overlap, and views alias their storage.
// CHECK-LABEL: floop.kernel aliases
// CHECK:         floop.load %a
// CHECK-NEXT:    floop.store %v to %apart
// CHECK-NEXT:    floop.barrier block
// CHECK-NEXT:    floop.store %v to %over
// CHECK-NEXT:    floop.store %v to %y
// CHECK-NEXT:    floop.barrier block
// CHECK-NEXT:    floop.load %next
fuser.program aliases {
  %y = fuser.alloc : f32[33] global
  %next = fuser.view %y offset 1 : f32[32] global align 4
  floop.kernel aliases launch (block.x = 32) {
    %a = floop.alloc at 0 : f32[32] shared
    %apart = floop.alloc at 256 : f32[32] shared
    %over = floop.alloc at 64 : f32[32] shared
    %v = floop.load %a[tx] : f32
    floop.store %v to %apart[tx]
    floop.store %v to %over[tx]
    floop.store %v to %y[tx]
    %w = floop.load %next[tx] : f32
  }
}

// -----

// CHECK-LABEL: floop.kernel peers
// CHECK:         floop.for step
// CHECK-NEXT:      floop.barrier cluster
// CHECK-NEXT:      floop.store
// CHECK-NEXT:      floop.barrier cluster
// CHECK-NEXT:      floop.load
// CHECK-NOT:     floop.barrier
// CHECK:         floop.for turn
// CHECK-NEXT:      floop.store
// CHECK-NEXT:      floop.barrier cluster
// CHECK-NEXT:      floop.load
// CHECK-NOT:     floop.barrier
fuser.program peers sizes (n = 5) {
  floop.kernel peers launch (grid.x = 3, cluster.x = 4, block.x = 32) {
    %single = floop.alloc : f32[4] shared
    %double = floop.alloc : f32[2, 4] shared
    %one = fuser.constant 1.0 : f32
    floop.for step < n serial {
      floop.store %one to %single[cx] peer tx if (tx < 4)
      %v = floop.load %single[tx mod 4] : f32
    }
    floop.for turn < n serial {
      floop.store %one to %double[turn mod 2, cx] peer tx if (tx < 4)
      %w = floop.load %double[turn mod 2, tx mod 4] : f32
    }
  }
}

// -----

// A branch that only some threads take gives way to guards. One that all take alike stays.
// CHECK-LABEL: floop.kernel branches
// CHECK:         floop.if (bx == 0) {
// CHECK-NEXT:      floop.store %one to %a[tx] if (tx < 16)
// CHECK-NEXT:      floop.barrier block
// CHECK-NEXT:      floop.load %a[{{.*}}] if (tx < 16)
fuser.program branches {
  floop.kernel branches launch (grid.x = 2, block.x = 32) {
    %a = floop.alloc : f32[16] shared
    %one = fuser.constant 1.0 : f32
    floop.if (bx == 0) {
      floop.if (tx < 16) {
        floop.store %one to %a[tx]
        %v = floop.load %a[15 - tx] : f32
      }
    }
  }
}

// -----

// In place, wide or lane by lane, each thread updates its own elements.
// CHECK-LABEL: floop.kernel in_place
// CHECK-NOT:     floop.barrier
fuser.program in_place sizes (m = 6, n = 1000, pitch = 1024) assume (n >= 1) {
  %x = fuser.input 0 : f32[m, n] global strides [pitch, 1]
  %sum = fuser.input 1 : f32[1] global
  floop.kernel in_place launch (grid.x = m, block.x = 128) {
    %r = floop.alloc : f32[2, 4] register
    floop.for i < 2 unroll {
      floop.copy %x[bx, i*512 + tx*4] to %r[i, 0] width 4 if (i*512 + tx*4 < n)
    }
    floop.for i < 2 unroll {
      floop.for lane < 4 lanes {
        %v = floop.load %r[i, lane] : f32
        floop.store %v to %x[bx, i*512 + tx*4 + lane] if (i*512 + tx*4 + lane < n)
        floop.store %v to %sum[0] accumulate
      }
    }
  }
}

// -----

// Before masking: the total is cleared at index 0, and then all add to it.
// CHECK-LABEL: floop.kernel cleared
// CHECK:         floop.store %zero
// CHECK:         floop.barrier block
// CHECK-NEXT:    floop.store %v to %total[0] accumulate
fuser.program cleared {
  %x = fuser.input 0 : f32[64] global
  %total = fuser.alloc : f32[1] global
  floop.kernel cleared {
    %zero = fuser.constant 0.0 : f32
    floop.store %zero to %total[0]
    floop.for i < 64 block.x {
      %v = floop.load %x[i] : f32
      floop.store %v to %total[0] accumulate
    }
  }
}

// -----

// In a tree, the halves that a level reads and writes are apart: one barrier to a level.
// CHECK-LABEL: floop.kernel tree
// CHECK:         floop.for level
// CHECK-NEXT:      floop.let half
// CHECK-NEXT:      floop.barrier block
// CHECK-NEXT:      floop.if (tx < half)
// CHECK-NOT:     floop.barrier
fuser.program tree {
  floop.kernel tree launch (block.x = 128) {
    %partial = floop.alloc : f32[128] shared
    floop.for level < 7 unroll {
      floop.let half = pow2(6 - level)
      floop.if (tx < half) {
        %other = floop.load %partial[tx + half] : f32
        floop.store %other to %partial[tx]
      }
    }
  }
}

// -----

// Nothing reads the buffer, but the second store must come after another thread's first.
// CHECK-LABEL: floop.kernel overwritten
// CHECK:         floop.store %zero
// CHECK:         floop.barrier block
// CHECK-NEXT:    floop.store %one
fuser.program overwritten {
  %y = fuser.alloc : f32[32] global
  floop.kernel overwritten launch (block.x = 32) {
    %zero = fuser.constant 0.0 : f32
    %one = fuser.constant 1.0 : f32
    floop.store %zero to %y[tx]
    floop.store %one to %y[tx*2] if (tx < 16)
  }
}

// -----

// Stores to different elements, or to a thread's own, need none.
// CHECK-LABEL: floop.kernel halves
// CHECK-NOT:     floop.barrier
fuser.program halves {
  %y = fuser.alloc : f32[64] global
  floop.kernel halves launch (block.x = 32) {
    %zero = fuser.constant 0.0 : f32
    floop.store %zero to %y[tx]
    floop.store %zero to %y[63 - tx]
    floop.store %zero to %y[tx]
  }
}

// -----

// A copy is waited for before its first reader, and only then can a barrier order it. The copies of
// a loop do not wait for each other.
// CHECK-LABEL: floop.kernel under_way
// CHECK:         floop.for k
// CHECK-NEXT:      floop.async_copy
// CHECK-NEXT:    }
// CHECK-NEXT:    floop.load %x
// CHECK-NEXT:    floop.async_wait
// CHECK-NEXT:    floop.barrier block
// CHECK-NEXT:    floop.load %tile
fuser.program under_way {
  %x = fuser.input 0 : f32[512] global
  floop.kernel under_way launch (block.x = 32) {
    %tile = floop.alloc : f32[512] shared
    floop.for k < 4 unroll {
      floop.async_copy %x[k*128 + tx*4] to %tile[k*128 + tx*4] width 4
    }
    %other = floop.load %x[0] : f32
    %v = floop.load %tile[511 - tx] : f32
  }
}

// -----

// Threads that stride over a buffer keep to their own elements.
// CHECK-LABEL: floop.kernel strided
// CHECK-NOT:     floop.barrier
fuser.program strided sizes (n = 100) {
  %y = fuser.input 0 : f32[n] global
  floop.kernel strided launch (block.x = 32) {
    floop.for i < n from tx step 32 serial {
      %v = floop.load %y[i] : f32
      floop.store %v to %y[i]
    }
  }
}

// -----

// The blocks of a cooperative kernel may read what others wrote.
// CHECK-LABEL: floop.kernel neighbours
// CHECK:         floop.store
// CHECK-NEXT:    floop.barrier grid
// CHECK-NEXT:    floop.load
fuser.program neighbours {
  %y = fuser.alloc : f32[4] global
  floop.kernel neighbours launch (grid.x = 4) cooperative {
    %one = fuser.constant 1.0 : f32
    floop.store %one to %y[bx]
    %v = floop.load %y[3 - bx] : f32
  }
}
