// RUN: fuser-opt %s --split-input-file --verify-diagnostics -p check-accesses | filecheck %s

// Guards, branches and data keep these in range.
// CHECK-LABEL: fgpu.kernel guarded
fuser.program guarded sizes (n = 100) {
  %x = fuser.input 0 : f32[n] global
  %at = fuser.input 1 : i32[1] global
  fgpu.kernel guarded launch (block.x = 128) arguments (n = n) {
    %v = fgpu.load %x[tx] if (tx < n) : f32
    fgpu.if (tx >= 100) {
    } else {
      %w = fgpu.load %x[tx] : f32
    }
    %index = fgpu.load %at[0] : i32
    fgpu.bind j = %index below 1000
    %u = fgpu.load %x[j] : f32
  }
}

// -----

fuser.program last_thread {
  %x = fuser.input 0 : f32[4096] global
  fgpu.kernel last_thread launch (grid.x = 8, block.x = 128) {
    fgpu.for k < 4 unroll {
      // expected-error @below {{out of bounds: offset 4096 of %x, which spans 0 to 4095}}
      %v = fgpu.load %x[bx*512 + k*128 + tx + 1] : f32
    }
  }
}

// -----

fuser.program registers {
  fgpu.kernel registers launch (block.x = 1) {
    %r = fgpu.alloc : f32[4] register
    fgpu.for k < 4 unroll {
      // expected-error @below {{out of bounds: offset -1 of %r}}
      %v = fgpu.load %r[k - 1] : f32
    }
  }
}

// -----

fuser.program odd_threads {
  %x = fuser.input 0 : f32[256] global
  fgpu.kernel odd_threads launch (block.x = 32) {
    %r = fgpu.alloc : f32[4] register
    // expected-error @below {{misaligned: 4 elements at offset}}
    fgpu.copy %x[tx*2] to %r[0] width 4
  }
}

// -----

fuser.program loose_buffer {
  %x = fuser.input 0 : f32[256] global align 4
  fgpu.kernel loose_buffer launch (block.x = 32) {
    %r = fgpu.alloc : f32[4] register
    // expected-error @below {{misaligned: 16 bytes of %x, which is aligned to 4}}
    fgpu.copy %x[tx*4] to %r[0] width 4
  }
}

// -----

fuser.program long_view {
  %x = fuser.input 0 : f32[16] global
  // expected-error @below {{out of bounds: it reaches beyond %x}}
  %tail = fuser.view %x offset 8 : f32[9] global
  fgpu.kernel long_view launch (block.x = 1) {
  }
}

// -----

fuser.program shifted_view {
  %x = fuser.input 0 : f32[16] global
  // expected-error @below {{misaligned: it is accessed 16 bytes at a time, from byte 4}}
  %tail = fuser.view %x offset 1 : f32[8] global
  fgpu.kernel shifted_view launch (block.x = 1) {
    %r = fgpu.alloc : f32[4] register
    fgpu.copy %tail[0] to %r[0] width 4
  }
}
