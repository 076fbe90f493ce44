// RUN: fuser-opt %s --split-input-file --verify-diagnostics -p lower-to-loop | filecheck %s

// A split that divides has no guard, and a stage inside all its loops has no buffer.
// CHECK-LABEL: floop.kernel even
// CHECK-NEXT:    floop.for b < 4 grid.x {
// CHECK-NEXT:      floop.for t < 32 block.x {
// CHECK-NEXT:        %[[A:.*]] = floop.load %x[b*32 + t] : f32
// CHECK-NEXT:        %[[E:.*]] = fuser.apply exp(%[[A]]) : f32
// CHECK-NEXT:        floop.store %[[E]] to %y[b*32 + t]{{$}}
fuser.program even {
  %x = fuser.input 0 : f32[128] global
  %y = fuser.alloc : f32[128] global
  fiter.kernel even by hand {
    %i = fiter.axis 128
    %outer, %inner = fiter.split %i by 32
    %b = fiter.parallelize %outer grid.x
    %t = fiter.parallelize %inner block.x
    %all = fiter.nest (%b, %t)
    %a = fiter.load %x[i] in %all
    %e = fiter.map exp(%a) in %all : f32
    fiter.store %e to %y[i] in %all
  }
}

// -----

// Each split that does not divide is guarded: the root's guard alone would sum elements twice.
// CHECK-LABEL: floop.kernel uneven
// CHECK:         floop.store %{{.*}} to %[[SUM:.*]][]{{$}}
// CHECK-NEXT:    floop.for a < 3 serial {
// CHECK-NEXT:      floop.for b < 2 serial {
// CHECK-NEXT:        floop.for c < 3 serial {
// CHECK:               floop.store %{{.*}} to %[[SUM]][] if (a*5 + b*3 + c < 13, b*3 + c < 5)
fuser.program uneven {
  %x = fuser.input 0 : f32[13] global
  %y = fuser.alloc : f32[] global
  fiter.kernel uneven by hand {
    %i = fiter.axis 13
    %a, %inner = fiter.split %i by 5
    %b, %c = fiter.split %inner by 3
    %all = fiter.nest (%a, %b, %c)
    %none = fiter.nest ()
    %v = fiter.load %x[i] in %all at 3
    %total = fiter.reduce sum(%v) over [a, b, c] in %all
    fiter.store %total to %y[] in %none
  }
}

// -----

// A buffer holds the loops past a stage's position. Hardware axes reduce in an unguarded collective,
// and one thread of them stores the result.
// CHECK-LABEL: floop.kernel row_sum
// CHECK:         %[[ROW:.*]] = floop.alloc : f32[2, 4] register
// CHECK-NEXT:    floop.for k < 2 unroll {
// CHECK-NEXT:      floop.copy %x[k*128 + t*4] to %[[ROW]][k, 0] width 4 if (k*32 + t < 50)
// CHECK:         floop.reduce sum(%{{.*}}) over [block.x]{{$}}
// CHECK:         floop.store %{{.*}} to %y[] if (t == 0)
fuser.program row_sum {
  %x = fuser.input 0 : f32[200] global
  %y = fuser.alloc : f32[] global
  fiter.kernel row_sum by hand {
    %i = fiter.axis 200
    %chunk, %part = fiter.split %i by 4
    %step, %thread = fiter.split %chunk by 32
    %t = fiter.parallelize %thread block.x
    %k = fiter.parallelize %step unroll
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%t, %k, %v)
    %none = fiter.nest ()
    %a = fiter.load %x[i] in %all width 4
    %total = fiter.reduce sum(%a) over [k, v, t] in %all
    fiter.store %total to %y[] in %none
  }
}

// -----

// CHECK-LABEL: floop.kernel through_shared
// CHECK:         %[[TILE:.*]] = floop.alloc : f32[32] shared
// CHECK:         floop.store %{{.*}} to %[[TILE]][t]
// CHECK:         floop.load %[[TILE]][{{-t \+ 31|31 - t}}]
fuser.program through_shared {
  %x = fuser.input 0 : f32[32] global
  %y = fuser.alloc : f32[32] global
  fiter.kernel through_shared by hand {
    %i = fiter.axis 32
    %t = fiter.parallelize %i block.x
    %all = fiter.nest (%t)
    %a = fiter.load %x[i] in %all
    %tile = fiter.copy %a in %all space shared
    %mirrored = fiter.copy %tile with (i = 31 - i) in %all
    fiter.store %mirrored to %y[i] in %all
  }
}

// -----

fuser.program registers_of_another_thread {
  %x = fuser.input 0 : f32[32] global
  %y = fuser.alloc : f32[32] global
  fiter.kernel k by hand {
    %i = fiter.axis 32
    %t = fiter.parallelize %i block.x
    %all = fiter.nest (%t)
    // expected-error @below {{axis t, but a thread reads only its own registers}}
    %a = fiter.load %x[i] in %all
    %mirrored = fiter.copy %a with (i = 31 - i) in %all
    fiter.store %mirrored to %y[i] in %all
  }
}

// -----

fuser.program across_blocks {
  %x = fuser.input 0 : f32[32] global
  %y = fuser.alloc : f32[] global
  fiter.kernel k by hand {
    %i = fiter.axis 32
    %b = fiter.parallelize %i grid.x
    %all = fiter.nest (%b)
    %none = fiter.nest ()
    %a = fiter.load %x[i] in %all
    // expected-error @below {{axis b}}
    %total = fiter.reduce sum(%a) over [b] in %all
    fiter.store %total to %y[] in %none
  }
}

// -----

fuser.program uncovered {
  %x = fuser.input 0 : f32[32] global
  %y = fuser.alloc : f32[32] global
  fiter.kernel k by hand {
    %i = fiter.axis 32
    %outer, %inner = fiter.split %i by 4
    %half = fiter.nest (%outer)
    // expected-error @below {{axis i}}
    %a = fiter.load %x[i] in %half
    fiter.store %a to %y[i] in %half
  }
}
