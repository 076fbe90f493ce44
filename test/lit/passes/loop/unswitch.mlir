// RUN: fuser-opt %s --split-input-file -p unswitch | filecheck %s

// CHECK-LABEL: floop.kernel tail
// CHECK-NEXT:    floop.if (bx*128 + tx*4 < n - 3) {
// CHECK-NEXT:      floop.for lane < 4 lanes {
// CHECK-NEXT:        floop.load %x[bx*128 + tx*4 + lane] : f32
// CHECK-NEXT:        floop.store %{{.*}} to %y[bx*128 + tx*4 + lane]{{$}}
// CHECK-NEXT:      }
// CHECK-NEXT:    } else {
// CHECK-NEXT:      floop.for lane < 4 lanes {
// CHECK-NEXT:        floop.load %x[bx*128 + tx*4 + lane] if (bx*128 + tx*4 + lane < n)
// CHECK-NEXT:        floop.store %{{.*}} if (bx*128 + tx*4 + lane < n)
fuser.program tail sizes (n = 100001) {
  %x = fuser.input 0 : f32[n] global
  %y = fuser.alloc : f32[n] global
  floop.kernel tail launch (grid.x = (n + 127) div 128, block.x = 32) {
    floop.for lane < 4 lanes {
      %a = floop.load %x[bx*128 + tx*4 + lane] if (bx*128 + tx*4 + lane < n) : f32
      floop.store %a to %y[bx*128 + tx*4 + lane] if (bx*128 + tx*4 + lane < n)
    }
  }
}

// -----

// Where threads meet, only a loop's body is doubled: the barrier stays under no guard.
// CHECK-LABEL: floop.kernel streaming
// CHECK:         floop.for step < 100 serial {
// CHECK-NEXT:      floop.if (
// CHECK:           } else {
// CHECK:         {{^      }}floop.barrier block
fuser.program streaming {
  %y = fuser.alloc : f32[12799] global
  floop.kernel streaming launch (block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.for step < 100 serial {
      floop.for lane < 4 lanes {
        floop.store %one to %y[step*128 + tx*4 + lane] if (step*128 + tx*4 + lane < 12799)
      }
    }
    floop.barrier block
  }
}

// -----

// CHECK-LABEL: floop.kernel threads_meet
// CHECK-NOT:     floop.if
// CHECK-LABEL: floop.kernel one_guard_for_all_lanes
// CHECK-NOT:     floop.if
// CHECK-LABEL: floop.kernel most_threads_fail
// CHECK-NOT:     floop.if
fuser.program left_alone {
  %y = fuser.alloc : f32[128] global
  floop.kernel threads_meet launch (block.x = 32) {
    %one = fuser.constant 1.0 : f32
    %other = floop.shuffle %one xor 1
    floop.for lane < 4 lanes {
      floop.store %other to %y[tx*4 + lane] if (tx*4 + lane < 127)
    }
  }
  floop.kernel one_guard_for_all_lanes launch (block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.for lane < 4 lanes {
      floop.store %one to %y[tx*4 + lane] if (tx < 31)
    }
  }
  floop.kernel most_threads_fail launch (block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.for lane < 4 lanes {
      floop.store %one to %y[tx*4 + lane] if (tx*4 + lane < 7)
    }
  }
}

// -----

// The second `lane` goes up to 99, so the loop's range proves nothing about it.
// CHECK-LABEL: floop.kernel name_reused
// CHECK-NEXT:    floop.for lane
// CHECK:         floop.bind lane
// CHECK-NEXT:    floop.store {{.*}} if (tx*4 + lane < 123)
fuser.program name_reused {
  %x = fuser.input 0 : i32[1] global
  %y = fuser.alloc : i32[123] global
  floop.kernel name_reused launch (block.x = 32) {
    floop.for lane < 4 lanes {
      %zero = fuser.constant 0 : i32
      floop.store %zero to %y[tx*4 + lane] if (tx*4 + lane < 123)
    }
    %pick = floop.load %x[0] : i32
    floop.bind lane = %pick below 100
    floop.store %pick to %y[tx*4 + lane] if (tx*4 + lane < 123)
  }
}
