// RUN: fuser-opt %s --split-input-file -p max-inline-position | filecheck %s

// What is read after the reduction stays outside its loops. No load or store shares the lanes.
// CHECK-LABEL: fiter.kernel normalise
// CHECK:         %a = fiter.load %x[row, col] in %all at 2{{$}}
// CHECK-NEXT:    %e = fiter.map exp(%a) in %all at 1 : f32
// CHECK-NEXT:    %square = fiter.map mul(%e, %e) in %all at 3 : f32
// CHECK-NEXT:    %total = fiter.reduce sum(%square) over [k, v] in %all at 1{{$}}
// CHECK-NEXT:    %d = fiter.map div(%e, %total) in %all at 3 : f32
// CHECK-NEXT:    %n = fiter.map neg(%d) in %all at 2 : f32
// CHECK-NEXT:    fiter.store %n to %y[row, col] in %all{{$}}
fuser.program normalise {
  %x = fuser.input 0 : f32[6, 16] global
  %y = fuser.alloc : f32[6, 16] global
  fiter.kernel normalise by hand {
    %row = fiter.axis 6
    %col = fiter.axis 16
    %k, %part = fiter.split %col by 4
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%row, %k, %v)
    %a = fiter.load %x[row, col] in %all
    %e = fiter.map exp(%a) in %all : f32
    %square = fiter.map mul(%e, %e) in %all : f32
    %total = fiter.reduce sum(%square) over [k, v] in %all
    %d = fiter.map div(%e, %total) in %all : f32
    %n = fiter.map neg(%d) in %all : f32
    fiter.store %n to %y[row, col] in %all
  }
}

// -----

// CHECK-LABEL: fiter.kernel limited
// CHECK:         %a = fiter.load %x[i, j] in %all at 1 limit 1
// CHECK-NEXT:    %e = fiter.map exp(%a) in %all at 2
fuser.program limited {
  %x = fuser.input 0 : f32[6, 8] global
  %y = fuser.alloc : f32[6, 8] global
  fiter.kernel limited by hand {
    %i = fiter.axis 6
    %j = fiter.axis 8
    %all = fiter.nest (%i, %j)
    %a = fiter.load %x[i, j] in %all limit 1
    %e = fiter.map exp(%a) in %all : f32
    fiter.store %e to %y[i, j] in %all
  }
}

// -----

// A reader that loops in another order shares no loop, and one at another index not that loop.
// CHECK-LABEL: fiter.kernel apart
// CHECK-DAG:     %a = fiter.load %x[i, j] in %turned{{$}}
// CHECK-DAG:     %b = fiter.load %x[i, j] in %all at 1{{$}}
// CHECK-DAG:     %mirrored = fiter.copy %b with ({{.*}}) in %all at 2
fuser.program apart {
  %x = fuser.input 0 : f32[6, 8] global
  %y = fuser.alloc : f32[6, 8] global
  fiter.kernel apart by hand {
    %i = fiter.axis 6
    %j = fiter.axis 8
    %all = fiter.nest (%i, %j)
    %turned = fiter.nest (%j, %i)
    %a = fiter.load %x[i, j] in %turned
    %b = fiter.load %x[i, j] in %all
    %mirrored = fiter.copy %b with (j = 7 - j) in %all
    %s = fiter.map add(%a, %mirrored) in %all : f32
    fiter.store %s to %y[i, j] in %all
  }
}

// -----

// A stage that lacks its readers' outer loop stays outside it, unless that takes too much room.
// CHECK-LABEL: fiter.kernel short_row
// CHECK:         %b = fiter.load %bias[j] in %columns{{$}}
// CHECK-LABEL: fiter.kernel long_row
// CHECK:         %[[BOTH:nest.*]] = fiter.nest (%i, %j)
// CHECK-NEXT:    %b = fiter.load %bias[j] in %[[BOTH]] at 2
fuser.program recomputed sizes (n = 8) assume (n >= 8) {
  %bias = fuser.input 0 : f32[n] global
  %y = fuser.alloc : f32[6, n] global
  fiter.kernel short_row by hand {
    %i = fiter.axis 6
    %j = fiter.axis 8
    %all = fiter.nest (%i, %j)
    %columns = fiter.nest (%j)
    %b = fiter.load %bias[j] in %columns
    fiter.store %b to %y[i, j] in %all
  }
  fiter.kernel long_row by hand {
    %i = fiter.axis 6
    %j = fiter.axis n
    %all = fiter.nest (%i, %j)
    %columns = fiter.nest (%j)
    %b = fiter.load %bias[j] in %columns
    fiter.store %b to %y[i, j] in %all
  }
}

// -----

// One loop over the lanes for all that reads %r would put the rows' second reader after their sum.
// CHECK-LABEL: fiter.kernel rolled_first
// CHECK-DAG:     %a = fiter.load %x[i, j] in %all at 1
// CHECK-DAG:     %r = fiter.map rsqrt(%v) in %columns : f32
fuser.program rolled_first {
  %x = fuser.input 0 : f32[4096, 4] global
  %variance = fuser.input 1 : f32[4] global
  %y = fuser.alloc : f32[4096, 4] global
  %z = fuser.alloc : f32[4] global
  fiter.kernel rolled_first by hand {
    %i = fiter.axis 4096
    %j = fiter.axis 4
    %lane = fiter.parallelize %j lanes
    %all = fiter.nest (%i, %lane)
    %columns = fiter.nest (%lane)
    %a = fiter.load %x[i, j] in %all
    %v = fiter.load %variance[j] in %columns
    %total = fiter.reduce sum(%a) over [i] in %all
    %r = fiter.map rsqrt(%v) in %columns : f32
    %gain = fiter.map neg(%r) in %columns : f32
    %scaled = fiter.map mul(%a, %gain) in %all : f32
    %slope = fiter.map mul(%total, %r) in %columns : f32
    fiter.store %scaled to %y[i, j] in %all
    fiter.store %slope to %z[j] in %columns
  }
}
