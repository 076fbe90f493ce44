// RUN: fuser-opt %s -p flatten-indices | filecheck %s

// CHECK-LABEL: floop.kernel offsets
// CHECK:         %dense = floop.load %x[bx*8 + tx] flat
// CHECK-NEXT:    %pitched = floop.load %p[bx*pitch + tx] flat if (tx < 5)
// CHECK-NEXT:    %expanded = floop.load %e[tx] flat
// CHECK-NEXT:    %scalar = floop.load %s[0] flat
// CHECK-NEXT:    %already = floop.load %p[tx] flat
// CHECK-NEXT:    floop.copy %x[bx*8 + 4] to %r[4] width 4 flat

// Merged axes lose their division only where memory is contiguous across them.
// CHECK-NEXT:    floop.for i < 32 serial {
// CHECK-NEXT:      floop.store %dense to %x[i] flat
// CHECK-NEXT:      floop.store %dense to %p[{{.*}}(i div 8){{.*}}] flat
fuser.program offsets sizes (pitch = 12) {
  %x = fuser.input 0 : f32[4, 8] global
  %p = fuser.input 1 : f32[4, 8] global strides [pitch, 1]
  %e = fuser.input 2 : f32[4, 8] global strides [0, 1]
  %s = fuser.input 3 : f32[] global
  floop.kernel offsets launch (grid.x = 4, block.x = 8) {
    %r = floop.alloc : f32[2, 4] register
    %dense = floop.load %x[bx, tx] : f32
    %pitched = floop.load %p[bx, tx] if (tx < 5) : f32
    %expanded = floop.load %e[bx, tx] : f32
    %scalar = floop.load %s[] : f32
    %already = floop.load %p[tx] flat : f32
    floop.copy %x[bx, 4] to %r[1, 0] width 4
    floop.for i < 32 serial {
      floop.store %dense to %x[i div 8, i mod 8]
      floop.store %dense to %p[i div 8, i mod 8]
    }
  }
}
