// RUN: fuser-opt %s --split-input-file -p pack-kernels | filecheck %s

// Each kernel gets a range of the grid, and its own block numbers there.
// CHECK-LABEL: fuser.program independent
// CHECK:         floop.kernel one launch (grid.x = 9, block.x = 32)
// CHECK-NEXT:      floop.if (bx < 2) {
// CHECK:             floop.store %{{.*}} to %a[
// CHECK:             floop.if (bx < 5) {
// CHECK-NEXT:          %[[NUMBER:.*]] = fuser.index bx - 2
// CHECK-NEXT:          floop.bind [[BLOCK:\w+]] = %[[NUMBER]] below 3
// CHECK:               floop.store %{{.*}} to %b[[[BLOCK]]*32 + tx]
// CHECK:               fuser.index bx - 5
// CHECK:               floop.store %{{.*}} to %c[
// CHECK-NOT:     floop.kernel
// CHECK:         fuser.return
fuser.program independent {
  %x = fuser.input 0 : f32[256] global
  %a = fuser.alloc : f32[256] global
  %b = fuser.alloc : f32[256] global
  %c = fuser.alloc : f32[256] global
  floop.kernel one launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %a[bx*32 + tx]
  }
  floop.kernel two launch (grid.x = 3, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %b[bx*32 + tx]
  }
  floop.kernel three launch (grid.x = 4, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %c[bx*32 + tx]
  }
  fuser.return (%a, %b, %c)
}

// -----

// CHECK-LABEL: fuser.program read_after_write
// CHECK:         floop.kernel one
// CHECK:         floop.kernel two
// CHECK:         floop.kernel three
fuser.program read_after_write {
  %x = fuser.input 0 : f32[256] global
  %a = fuser.alloc : f32[256] global
  %b = fuser.alloc : f32[256] global
  %c = fuser.alloc : f32[256] global
  floop.kernel one launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %a[bx*32 + tx]
  }
  floop.kernel two launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %a[bx*32 + tx] : f32
    floop.store %v to %b[bx*32 + tx]
  }
  floop.kernel three launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %b[bx*32 + tx] : f32
    floop.store %v to %c[bx*32 + tx]
  }
  fuser.return (%a, %b, %c)
}

// -----

// CHECK-LABEL: fuser.program write_after_read
// CHECK:         floop.kernel one
// CHECK:         floop.kernel two
// CHECK:         floop.kernel three
fuser.program write_after_read {
  %x = fuser.input 0 : f32[256] global
  %a = fuser.alloc : f32[256] global
  %b = fuser.alloc : f32[256] global
  %c = fuser.alloc : f32[256] global
  floop.kernel one launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %a[bx*32 + tx]
  }
  floop.kernel two launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %b[bx*32 + tx]
  }
  floop.kernel three launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %c[bx*32 + tx] : f32
    floop.store %v to %x[bx*32 + tx]
  }
  fuser.return (%a, %b, %c)
}

// -----

// CHECK-LABEL: fuser.program other_block_shapes
// CHECK:         floop.kernel one
// CHECK:         floop.kernel two
// CHECK:         floop.kernel three
fuser.program other_block_shapes {
  %x = fuser.input 0 : f32[256] global
  %a = fuser.alloc : f32[256] global
  %b = fuser.alloc : f32[256] global
  %c = fuser.alloc : f32[256] global
  floop.kernel one launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %a[bx*32 + tx]
  }
  floop.kernel two launch (grid.x = 2, block.x = 64) by pointwise {
    %v = floop.load %x[bx*64 + tx] : f32
    floop.store %v to %b[bx*64 + tx]
  }
  floop.kernel three launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %c[bx*32 + tx]
  }
  fuser.return (%a, %b, %c)
}

// -----

// CHECK-LABEL: fuser.program a_call_between
// CHECK:         floop.kernel one
// CHECK:         floop.kernel two
// CHECK:         floop.kernel three
fuser.program a_call_between {
  %x = fuser.input 0 : f32[256] global
  %a = fuser.alloc : f32[256] global
  %b = fuser.alloc : f32[256] global
  %c = fuser.alloc : f32[256] global
  floop.kernel one launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %a[bx*32 + tx]
  }
  floop.kernel two launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %b[bx*32 + tx]
  }
  %d = fuser.call matmul(%a, %b) : f32[] global
  floop.kernel three launch (grid.x = 2, block.x = 32) by pointwise {
    %v = floop.load %x[bx*32 + tx] : f32
    floop.store %v to %c[bx*32 + tx]
  }
  fuser.return (%a, %b, %c)
}
