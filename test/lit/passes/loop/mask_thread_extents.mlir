// RUN: fuser-opt %s --split-input-file -p mask-thread-extents,mask-thread-extents | filecheck %s

// CHECK-LABEL: floop.kernel nested launch (grid.x = m, block.x = 128) {
// CHECK-NEXT:    %v = floop.load %x[bx, tx] : f32
// CHECK-NEXT:    floop.store %v to %y[bx, tx]{{$}}
fuser.program nested sizes (m = 4) {
  %x = fuser.input 0 : f32[m, 128] global
  %y = fuser.alloc : f32[m, 128] global
  floop.kernel nested {
    floop.for i < m grid.x {
      floop.for j < 128 block.x {
        %v = floop.load %x[i, j] : f32
        floop.store %v to %y[i, j]
      }
    }
  }
}

// -----

// The smaller loop is guarded, but neither its barrier nor its private registers.
// CHECK-LABEL: floop.kernel unequal launch (block.x = 128) {
// CHECK:         floop.let k2 = tx + 1
// CHECK:         floop.load %x[tx] if (tx < 100)
// CHECK-NEXT:    floop.store %v to %r[0]{{$}}
// CHECK-NEXT:    floop.barrier block
// CHECK-NEXT:    floop.load %r[0] : f32
// CHECK:         floop.fault %bad "is NaN" if (tx < 100)
// CHECK-NEXT:    floop.store %w to %y[tx] if (tx < 100)
// CHECK-NEXT:    floop.let k = tx*2
// CHECK-NEXT:    floop.load %x[tx] : f32
fuser.program unequal {
  %x = fuser.input 0 : f32[128] global
  %y = fuser.alloc : f32[100] global
  floop.kernel unequal {
    floop.for i < 100 block.x {
      floop.let k = i + 1
      %r = floop.alloc : f32[1] register
      %v = floop.load %x[i] : f32
      floop.store %v to %r[0]
      floop.barrier block
      %w = floop.load %r[0] : f32
      %bad = fuser.apply isnan(%w) : bool
      floop.fault %bad "is NaN"
      floop.store %w to %y[i]
    }
    floop.for i < 128 block.x {
      floop.let k = i*2
      %u = floop.load %x[i] : f32
    }
  }
}

// -----

// CHECK-LABEL: floop.kernel symbolic launch (block.x = max(m, n)) {
// CHECK:         floop.store %one to %y[tx] if (tx < m)
// CHECK-NEXT:    floop.store %one to %z[tx] if (tx < n)
fuser.program symbolic sizes (m = 4, n = 9) {
  %y = fuser.alloc : f32[m] global
  %z = fuser.alloc : f32[n] global
  floop.kernel symbolic {
    %one = fuser.constant 1.0 : f32
    floop.for i < m block.x {
      floop.store %one to %y[i]
    }
    floop.for i < n block.x {
      floop.store %one to %z[i]
    }
  }
}

// -----

// Every block has its own shared memory, and every thread its registers.
// CHECK-LABEL: floop.kernel unbound launch (grid.x = 3, block.x = 32) {
// CHECK:         floop.store %one to %r[0]{{$}}
// CHECK-NEXT:    floop.store %one to %s[0] if (tx == 0)
// CHECK-NEXT:    floop.store %one to %y[0] if (bx == 0, tx == 0)
// CHECK-NEXT:    floop.store %one to %y[bx + 1] if (tx == 0)
// CHECK-NEXT:    floop.store %one to %z[bx, tx]{{$}}
fuser.program unbound {
  %y = fuser.alloc : f32[4] global
  %z = fuser.alloc : f32[3, 32] global
  floop.kernel unbound {
    %r = floop.alloc : f32[1] register
    %s = floop.alloc : f32[1] shared
    %one = fuser.constant 1.0 : f32
    floop.store %one to %r[0]
    floop.store %one to %s[0]
    floop.store %one to %y[0]
    floop.for b < 3 grid.x {
      floop.store %one to %y[b + 1]
      floop.for t < 32 block.x {
        floop.store %one to %z[b, t]
      }
    }
  }
}

// -----

// Lanes beyond the loop hold the identity in a collective inside it, and leave alone the registers
// that one outside it reads.
// CHECK-LABEL: floop.kernel collective launch (block.x = 64) {
// CHECK:         floop.store %v to %peak[0]{{$}}
// CHECK-NEXT:    floop.store %v to %total[0] if (tx < 40)
// CHECK-NEXT:    %[[LEAST:.*]] = fuser.constant -inf : f32
// CHECK-NEXT:    floop.for element < 1 unroll {
// CHECK-NEXT:      floop.store %[[LEAST]] to %peak[element] if (tx >= 40)
// CHECK-NEXT:    }
// CHECK-NEXT:    floop.reduce max(%peak) over [block.x]
// CHECK-NEXT:    floop.reduce sum(%total) over [block.x]
fuser.program collective {
  %x = fuser.input 0 : f32[40] global
  floop.kernel collective {
    %peak = floop.alloc : f32[1] register
    %total = floop.alloc : f32[1] register
    %zero = fuser.constant 0.0 : f32
    floop.store %zero to %total[0]
    floop.for i < 40 block.x {
      %v = floop.load %x[i] : f32
      floop.store %v to %peak[0]
      floop.store %v to %total[0]
      floop.reduce max(%peak) over [block.x]
    }
    floop.for i < 64 block.x {
      floop.reduce sum(%total) over [block.x]
    }
  }
}

// -----

// Variables may be named like ids, and an extent may depend on an outer loop.
// CHECK-LABEL: floop.kernel names launch (block.x = 8, block.y = 8) {
// CHECK:         floop.for tx2 < 2 serial {
// CHECK-NEXT:      floop.store %one to %y[ty, tx, tx2] if (tx <= ty)
fuser.program names {
  %y = fuser.alloc : f32[8, 8, 2] global
  floop.kernel names {
    %one = fuser.constant 1.0 : f32
    floop.for row < 8 block.y {
      floop.for ty < row + 1 block.x {
        floop.for tx < 2 serial {
          floop.store %one to %y[row, ty, tx]
        }
      }
    }
  }
}

// -----

// A declared dimension is bound already.
// CHECK-LABEL: floop.kernel declared launch (block.x = 32, block.y = 2) {
// CHECK:         floop.store %one to %y[ty, tx]{{$}}
fuser.program declared {
  %y = fuser.alloc : f32[2, 32] global
  floop.kernel declared launch (block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.for i < 2 block.y {
      floop.store %one to %y[i, tx]
    }
  }
}
