// RUN: fuser-opt %s -p 'choose-cache-hints{loads=stream stores=none}' | filecheck %s

// Only a wide load of what nothing reads again streams.
// CHECK:      %once = {{.*}} width 4 hint stream{{$}}
// CHECK-NEXT: %for_every_row = {{.*}} width 4{{$}}
// CHECK-NEXT: %here = {{.*}} width 4{{$}}
// CHECK-NEXT: %below = {{.*}} width 4{{$}}
// CHECK-NEXT: %narrow = {{.*}} in %all{{$}}
// CHECK-NEXT: fiter.store {{.*}} width 4{{$}}
fuser.program hints {
  %x = fuser.input 0 : f32[4, 128] global
  %bias = fuser.input 1 : f32[128] global
  %stencil = fuser.input 2 : f32[5, 128] global
  %loose = fuser.input 3 : f32[4, 128] global align 4
  %y = fuser.alloc : f32[4, 128] global
  fiter.kernel hints by hand {
    %row = fiter.axis 4
    %col = fiter.axis 128
    %chunk, %part = fiter.split %col by 4
    %b = fiter.parallelize %row grid.x
    %t = fiter.parallelize %chunk block.x
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%b, %t, %v)
    %once = fiter.load %x[row, col] in %all width 4
    %for_every_row = fiter.load %bias[col] in %all width 4
    %here = fiter.load %stencil[row, col] in %all width 4
    %below = fiter.load %stencil[row + 1, col] in %all width 4
    %narrow = fiter.load %loose[row, col] in %all
    fiter.store %once to %y[row, col] in %all width 4
  }
}
