// RUN: fuser-opt %s --split-input-file --verify-diagnostics -p lower-to-gpu | filecheck %s

// The program now assumes that its offsets fit 32 bits, and the host prepares the division.
// CHECK-LABEL: fuser.program narrow {{.*}} assume (n >= 1, {{.*}}n < {{[0-9]+}}
// CHECK:         fgpu.kernel narrow launch (grid.x = n, block.x = 32) arguments ({{.*}}magic(n){{.*}}) {
// CHECK-NEXT:      %a = fgpu.load %x[mulshift(bx*32 + tx, {{.*}})] : f32
// CHECK-NEXT:      fgpu.store %a to %y[bx*32 + tx]{{$}}
fuser.program narrow sizes (n = 100) assume (n >= 1) {
  %x = fuser.input 0 : f32[32] global
  %y = fuser.alloc : f32[n, 32] global
  floop.kernel narrow launch (grid.x = n, block.x = 32) {
    %a = floop.load %x[(bx*32 + tx) div n] flat : f32
    floop.store %a to %y[bx*32 + tx] flat
  }
}

// -----

// CHECK-LABEL: fuser.program wide
// CHECK:         fgpu.kernel wide {{.*}} index_bits 64
fuser.program wide {
  %y = fuser.alloc : f32[16777217, 128] global
  floop.kernel wide launch (grid.x = 16777217, block.x = 128) {
    %one = fuser.constant 1.0 : f32
    floop.store %one to %y[bx*128 + tx] flat
  }
}

// -----

// Only grid.x may be longer than 65535.
// CHECK-LABEL: fgpu.kernel tall launch (grid.x = 131072)
// CHECK-LABEL: fgpu.kernel short launch (grid.x = 2, grid.y = 65535)
fuser.program grids {
  %y = fuser.alloc : f32[65536, 2] global
  floop.kernel tall launch (grid.x = 2, grid.y = 65536) {
    %one = fuser.constant 1.0 : f32
    floop.store %one to %y[by*2 + bx] flat
  }
  floop.kernel short launch (grid.x = 2, grid.y = 65535) {
    %one = fuser.constant 1.0 : f32
    floop.store %one to %y[by*2 + bx] flat
  }
}

// -----

// No block writes to a peer that may not have started.
// CHECK-LABEL: fgpu.kernel peers
// CHECK-NEXT:    fgpu.cluster_arrive
// CHECK:         fgpu.cluster_wait
// CHECK-NEXT:    fgpu.store %one to %slots[0] peer
fuser.program peers {
  floop.kernel peers launch (cluster.x = 2) {
    %slots = floop.alloc at 0 : f32[1] shared
    %one = fuser.constant 1.0 : f32
    floop.store %one to %slots[0] flat peer 1 - cx
    floop.barrier cluster
  }
}

// -----

// A later kernel is launched early, and waits, only where the target can do that.
// CHECK-LABEL: fuser.program hopper
// CHECK:         fgpu.kernel second
// CHECK-NEXT:      fgpu.await_previous
// CHECK-LABEL: fuser.program ampere
// CHECK-NOT:     fgpu.await_previous
fuser.program hopper target sm_90 {
  floop.kernel first launch (block.x = 32) {
    floop.barrier block
  }
  floop.kernel second launch (block.x = 32) {
    floop.barrier block
  }
}
fuser.program ampere target sm_80 {
  floop.kernel first launch (block.x = 32) {
    floop.barrier block
  }
  floop.kernel second launch (block.x = 32) {
    floop.barrier block
  }
}

// -----

// Loads of what the kernel before does not write go ahead of the wait, but not past their use.
// CHECK-LABEL: fuser.program settled
// CHECK:         fgpu.kernel first
// CHECK-NEXT:      fgpu.await_previous
// CHECK-NEXT:      fgpu.load %w
// CHECK:         fgpu.kernel second
// CHECK-NEXT:      fgpu.let next
// CHECK-NEXT:      fgpu.load %w[next]
// CHECK-NEXT:      fgpu.await_previous
// CHECK-NEXT:      fgpu.load %half
// CHECK-NEXT:      fuser.apply mul
// CHECK-NEXT:      fgpu.load %w[tx]
// An index that the kernel before has written holds its load back.
// CHECK:         fgpu.kernel gather
// CHECK-NEXT:      fgpu.await_previous
// If the kernel before may be skipped, an earlier one may still run.
// CHECK:         fgpu.kernel last
// CHECK-NEXT:      fgpu.await_previous
fuser.program settled sizes (m = 4) target sm_90 follows {
  %w = fuser.input 0 : i32[64] global
  %a = fuser.alloc : i32[64] global
  %half = fuser.view %a : i32[32] global
  %b = fuser.alloc : i32[32] global
  %c = fuser.alloc : i32[m, 32] global
  floop.kernel first launch (block.x = 32) {
    %u = floop.load %w[tx] flat : i32
    floop.store %u to %a[tx] flat
  }
  floop.kernel second launch (block.x = 32) {
    %x = floop.load %half[tx] flat : i32
    floop.let next = tx + 1
    %v = floop.load %w[next] flat : i32
    %p = fuser.apply mul(%x, %v) : i32
    %late = floop.load %w[tx] flat : i32
    %q = fuser.apply add(%p, %late) : i32
    floop.store %q to %b[tx] flat
  }
  floop.kernel gather launch (grid.x = m, block.x = 32) {
    %at = floop.load %b[tx] flat : i32
    floop.bind j = %at below 64
    %g = floop.load %w[j] flat : i32
    floop.store %g to %c[bx*32 + tx] flat
  }
  floop.kernel last launch (block.x = 32) {
    %z = floop.load %b[tx] flat : i32
    floop.store %z to %a[tx] flat
  }
}

// -----

fuser.program hardware_loop {
  floop.kernel k {
    // expected-error @below {{run mask-thread-extents first}}
    floop.for t < 32 block.x {
    }
  }
}

// -----

fuser.program collective {
  floop.kernel k launch (block.x = 32) {
    %total = floop.alloc : f32[] register
    // expected-error @below {{run expand-collectives first}}
    floop.reduce sum(%total) over [block.x]
  }
}

// -----

fuser.program coordinates {
  %x = fuser.input 0 : f32[4, 8] global
  floop.kernel k {
    // expected-error @below {{run flatten-indices first}}
    %a = floop.load %x[1, 2] : f32
  }
}

// -----

fuser.program composite {
  floop.kernel k {
    %one = fuser.constant 1.0 : f32
    // expected-error @below {{run expand-composites first}}
    %s = fuser.apply sigmoid(%one) : f32
  }
}

// -----

fuser.program narrow_float {
  floop.kernel k {
    // expected-error @below {{run widen-floats first}}
    %one = fuser.constant 1.0 : bf16
  }
}

// -----

fuser.program no_offset {
  floop.kernel k {
    // expected-error @below {{run reuse-buffers first}}
    %tile = floop.alloc : f32[32] shared
  }
}

// -----

// The quotient reaches 3999, since the divisor is only 3.
// CHECK-LABEL: fuser.program small_divisor
// CHECK:         fgpu.kernel small_divisor {{.*}} index_bits 64
fuser.program small_divisor sizes (m = 12000, n = 103, p = 1000000) assume (m >= 1, n >= 101, p >= 1) {
  %x = fuser.input 0 : f32[m, n] global strides [p, 1]
  %y = fuser.alloc : f32[m] global
  floop.kernel small_divisor launch (grid.x = m) {
    %v = floop.load %x[(bx div (n - 100))*p] flat : f32
    floop.store %v to %y[bx] flat
  }
}

// -----

fuser.program crowd {
  // expected-error @below {{its 200 blocks are more than the target's 132 multiprocessors}}
  floop.kernel crowd launch (grid.x = 200) cooperative {
    floop.barrier grid
  }
}

// -----

// What may be negative, but not by much, is lifted by whole divisors and divided unsigned.
// CHECK-LABEL: fuser.program lifted
// CHECK:         fgpu.load %x[udiv(tx - bx + 102, 6)*6 - umod(tx - bx + 102, 6) + 5]
fuser.program lifted {
  %x = fuser.input 0 : f32[256] global
  %y = fuser.alloc : f32[100, 32] global
  floop.kernel lifted launch (grid.x = 100, block.x = 32) {
    %v = floop.load %x[((tx - bx) div 6)*6 - (tx - bx) mod 6 + 107] flat : f32
    floop.store %v to %y[bx*32 + tx] flat
  }
}
