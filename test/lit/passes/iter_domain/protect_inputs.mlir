// RUN: fuser-opt %s --split-input-file -p protect-inputs | filecheck %s

// Each thread reads the element that it writes.
// CHECK-LABEL: fuser.program own_element
// CHECK-NOT:     fuser.alloc
// CHECK:         fiter.store %e to %x[i]
// CHECK-NOT:     fiter.kernel
fuser.program own_element {
  %x = fuser.input 0 : f32[64] global
  fiter.kernel update by hand {
    %i = fiter.axis 64
    %t = fiter.parallelize %i block.x
    %all = fiter.nest (%t)
    %a = fiter.load %x[i] in %all
    %e = fiter.map exp(%a) in %all : f32
    fiter.store %e to %x[i] in %all
  }
  fuser.return ()
}

// -----

// CHECK-LABEL: fuser.program another_element
// CHECK:         %[[SPARE:.*]] = fuser.alloc : f32[64] global
// CHECK:           fiter.store %a to %[[SPARE]][i]
// CHECK:         fiter.kernel {{.*}} cut "an in-place update must wait
// CHECK:           fiter.load %[[SPARE]][
// CHECK:           fiter.store %{{.*}} to %x[
fuser.program another_element {
  %x = fuser.input 0 : f32[64] global
  fiter.kernel flip by hand {
    %i = fiter.axis 64
    %t = fiter.parallelize %i block.x
    %all = fiter.nest (%t)
    %a = fiter.load %x[63 - i] in %all
    fiter.store %a to %x[i] in %all
  }
  fuser.return ()
}

// -----

// CHECK-LABEL: fuser.program read_before
// CHECK-NEXT:    %x = fuser.input
// CHECK-NEXT:    %c = fuser.call
// CHECK-NEXT:    fiter.kernel
// CHECK:           fiter.store %one to %x[
// CHECK-NOT:     fiter.kernel
fuser.program read_before {
  %x = fuser.input 0 : f32[8, 8] global
  %c = fuser.call matmul(%x, %x) : f32[8, 8] global
  fiter.kernel fill by hand {
    %i = fiter.axis 8
    %t = fiter.parallelize %i block.x
    %all = fiter.nest (%t)
    %one = fiter.constant 1.0 : f32
    fiter.store %one to %x[i, i] in %all
  }
  fuser.return (%c)
}

// -----

// A later reader, here through a view, must still see the old value.
// CHECK-LABEL: fuser.program read_after
// CHECK:         fiter.store %one to %[[SPARE:updated.*]][i]
// CHECK:         fuser.call matmul(%square, %square)
// CHECK-NEXT:    fiter.kernel
// CHECK:           fiter.load %[[SPARE]][
// CHECK:           fiter.store %{{.*}} to %x[
fuser.program read_after {
  %x = fuser.input 0 : f32[64] global
  %square = fuser.view %x : f32[8, 8] global
  fiter.kernel fill by hand {
    %i = fiter.axis 64
    %t = fiter.parallelize %i block.x
    %all = fiter.nest (%t)
    %one = fiter.constant 1.0 : f32
    fiter.store %one to %x[i] in %all
  }
  %c = fuser.call matmul(%square, %square) : f32[8, 8] global
  fuser.return (%c)
}

// -----

// Threads that would read a running statistic only to drop it skip the read.
// CHECK-LABEL: fuser.program idle_threads
// CHECK:         %old = fiter.load %running[i] if (t == 0)
// CHECK:         fiter.store %new to %running[i]
// CHECK-NOT:     fiter.kernel
fuser.program idle_threads {
  %x = fuser.input 0 : f32[4, 32] global
  %running = fuser.input 1 : f32[4] global
  fiter.kernel update by hand {
    %i = fiter.axis 4
    %j = fiter.axis 32
    %b = fiter.parallelize %i grid.x
    %t = fiter.parallelize %j block.x
    %all = fiter.nest (%b, %t)
    %rows = fiter.nest (%b)
    %a = fiter.load %x[i, j] in %all
    %total = fiter.reduce sum(%a) over [t] in %all
    %old = fiter.load %running[i] in %rows
    %new = fiter.map add(%old, %total) in %rows : f32
    fiter.store %new to %running[i] in %rows
  }
  fuser.return ()
}
