// RUN: fuser-opt %s -p confine-guards | filecheck %s

// Only the last step can pass the end, and only the first lie before the start.
// CHECK:      floop.load %x[{{.*}}] if (max({{.*}}-k + 2{{.*}}) >= 0)
// CHECK:      floop.load %x[{{.*}}] if (max({{.*}}k - 1{{.*}}) >= 0)
// A condition that can fail at every step stays.
// CHECK:      floop.store {{.*}} if (tx < 7)
fuser.program ends {
  %x = fuser.input 0 : f32[100] global
  %y = fuser.alloc : f32[128] global
  floop.kernel ends launch (block.x = 32) {
    floop.for k < 4 unroll {
      floop.let i = k*32 + tx
      %a = floop.load %x[i] if (i < 100) : f32
      %b = floop.load %x[i - 28] if (i >= 28) : f32
      %sum = fuser.apply add(%a, %b) : f32
      floop.store %sum to %y[i] if (tx < 7)
    }
  }
}
