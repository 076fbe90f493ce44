// No scheduler touches a kernel that has a schedule, even a serial one.

// RUN: fuser-opt %s -p fuser-pipeline | filecheck %s

// CHECK:     fgpu.kernel fill by hand {
// CHECK:       fgpu.for i < 4096 serial {
fuser.program by_hand {
  %y = fuser.alloc : f32[4096] global
  fiter.kernel fill by hand {
    %i = fiter.axis 4096
    %all = fiter.nest (%i)
    %one = fiter.constant 1.0 : f32
    fiter.store %one to %y[i] in %all
  }
  fuser.return (%y)
}
