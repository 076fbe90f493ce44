// RUN: fuser-opt %s --split-input-file -p simplify-predicates | filecheck %s

// CHECK-LABEL: floop.kernel ranges
// CHECK-NEXT:    %one = fuser.constant
// CHECK-NEXT:    floop.store %one to %y[0]{{$}}
// CHECK-NEXT:    floop.store %one to %y[1]{{$}}
// CHECK-NEXT:    floop.store %one to %y[2] if (tx < 31){{$}}
// CHECK-NEXT:    %zero = fuser.constant 0
// CHECK-NEXT:    %true = fuser.constant true
// CHECK-NEXT:    floop.store %one to %y[4]{{$}}
// CHECK-NEXT:  }
fuser.program ranges {
  %y = fuser.alloc : f32[8] global
  floop.kernel ranges launch (grid.x = 4, block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.store %one to %y[0] if (tx >= 0, tx < 32)
    floop.store %one to %y[1] if (bx*32 + tx < 128)
    floop.store %one to %y[2] if (bx < 4, tx < 31)
    floop.store %one to %y[3] if (tx >= 32)
    %zero = floop.load %y[0] if (bx >= 4) : f32
    %true = fuser.test (tx < 40) : bool
    floop.for i < 1 serial {
      floop.store %one to %y[i + 4]
    }
    floop.for i < 0 serial {
      floop.store %one to %y[5]
    }
  }
}

// -----

// A split needs no guard only if the program assumes that it divides. The example proves nothing.
// CHECK-LABEL: floop.kernel divisible
// CHECK:         floop.store %one to %y[bx*32 + tx]{{$}}
// CHECK-LABEL: floop.kernel by_one
// CHECK:         floop.store %one to %z[bx]{{$}}
// CHECK-LABEL: floop.kernel indivisible
// CHECK:         floop.store %one to %z[bx*32 + tx] if (bx*32 + tx < n)
fuser.program splits sizes (m = 64, n = 64) assume (m mod 32 == 0) {
  %y = fuser.alloc : f32[m] global
  %z = fuser.alloc : f32[n] global
  floop.kernel divisible launch (grid.x = (m + 31) div 32, block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.store %one to %y[bx*32 + tx] if (bx*32 + tx < m)
  }
  floop.kernel by_one launch (grid.x = (n + 1 - 1) div 1) {
    %one = fuser.constant 1.0 : f32
    floop.store %one to %z[bx] if (bx < n)
  }
  floop.kernel indivisible launch (grid.x = (n + 31) div 32, block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.store %one to %z[bx*32 + tx] if (bx*32 + tx < n)
  }
}

// -----

// Each side of a branch knows which it is. That the conditions are not both true says nothing of one.
// CHECK-LABEL: floop.kernel branches
// CHECK:         floop.if (tx < 8) {
// CHECK-NEXT:      floop.store %one to %y[0]{{$}}
// CHECK-NEXT:    } else {
// CHECK-NEXT:      floop.store %one to %y[2]{{$}}
// CHECK-NEXT:    }
// CHECK-NEXT:    floop.if (bx < 2, tx < 8) {
// CHECK-NEXT:    } else {
// CHECK-NEXT:      floop.store %one to %y[3] if (tx >= 8)
// CHECK-NEXT:    }
// CHECK-NEXT:    floop.store %one to %y[5]
// CHECK-NEXT:  }
fuser.program branches {
  %y = fuser.alloc : f32[8] global
  floop.kernel branches launch (grid.x = 4, block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.if (tx < 8) {
      floop.store %one to %y[0] if (tx < 16)
    } else {
      floop.store %one to %y[1] if (tx < 4)
      floop.store %one to %y[2] if (tx >= 8)
    }
    floop.if (bx < 2, tx < 8) {
    } else {
      floop.store %one to %y[3] if (tx >= 8)
    }
    floop.if (tx >= 64) {
      floop.store %one to %y[4]
    } else {
      floop.store %one to %y[5]
    }
  }
}

// -----

// From the third step on, no thread stores.
// CHECK-LABEL: floop.kernel shortened
// CHECK:         floop.for k < 2 unroll
fuser.program shortened {
  %y = fuser.alloc : f32[40] global
  floop.kernel shortened launch (block.x = 32) {
    floop.for k < 8 unroll {
      %one = fuser.constant 1.0 : f32
      floop.store %one to %y[k*32 + tx] if (k*32 + tx < 40)
    }
  }
}
