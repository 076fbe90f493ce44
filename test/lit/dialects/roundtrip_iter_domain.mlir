// RUN: fuser-opt %s --print-op-generic | fuser-opt | filecheck %s

fuser.program stages sizes (m = 4) {
  %x = fuser.input 0 : f32[m, 128] global
  %y = fuser.alloc : f32[m, 128] global
  fiter.kernel everything by hand because "it shows each op" cut "it comes first" occupancy 2 {
    %row = fiter.axis m
    %col = fiter.axis 128
    %element = fiter.merge %row, %col
    %half, %rest = fiter.split %element by 2 outer
    %aligned = fiter.resize %col left row mod 4 extent 132
    %backwards = fiter.reverse %row
    %chunk, %lane = fiter.split %col by 4
    %spread = fiter.swizzle %chunk by row
    %t = fiter.parallelize %chunk block.x
    %v = fiter.parallelize %lane lanes
    %all = fiter.nest (%row, %t, %v)
    %one = fiter.constant 1.0 : f32
    %position = fiter.index col + row in %all : i64
    %left = fiter.test (col < 64) in %all at 1 limit 1
    %j = fiter.lookup %position below 128 if (col < 64) in %all
    %far = fiter.load %x[row, j] if (col < 64) using (%j) in %all
    %near = fiter.load %x[row, col] in %all width 4 ragged hint stream prefetch row
    %chosen = fiter.map where(%left, %far, %near) in %all at 2 : f32
    %tile = fiter.copy %chosen in %all space shared layout [spread, lane]
    %turned = fiter.copy %tile with (col = (col + 64) mod 128) in %all
    %peak, %mass = fiter.reduce softmax(%turned, %one) over [t, v] in %all
    %before = fiter.scan sum(%near) over [t] exclusive in %all
    %rising = fiter.sort min(%position) over [t, v] in %all
    %next = fiter.load %x[row, col + 1] in %all windowed
    fiter.store %before to %y[row, col] accumulate if (col < 100) in %all
  }
  fuser.return (%y)
}

// CHECK:      fuser.program stages sizes (m = 4) {
// CHECK-NEXT:   %x = fuser.input 0 : f32[m, 128] global
// CHECK-NEXT:   %y = fuser.alloc : f32[m, 128] global
// CHECK-NEXT:   fiter.kernel everything by hand because "it shows each op" cut "it comes first" occupancy 2 {
// CHECK-NEXT:     %row = fiter.axis m
// CHECK-NEXT:     %col = fiter.axis 128
// CHECK-NEXT:     %element = fiter.merge %row, %col
// CHECK-NEXT:     %half, %rest = fiter.split %element by 2 outer
// CHECK-NEXT:     %aligned = fiter.resize %col left row mod 4 extent 132
// CHECK-NEXT:     %backwards = fiter.reverse %row
// CHECK-NEXT:     %chunk, %lane = fiter.split %col by 4
// CHECK-NEXT:     %spread = fiter.swizzle %chunk by row
// CHECK-NEXT:     %t = fiter.parallelize %chunk block.x
// CHECK-NEXT:     %v = fiter.parallelize %lane lanes
// CHECK-NEXT:     %all = fiter.nest (%row, %t, %v)
// CHECK-NEXT:     %one = fiter.constant 1.0 : f32
// CHECK-NEXT:     %position = fiter.index col + row in %all : i64
// CHECK-NEXT:     %left = fiter.test (col < 64) in %all at 1 limit 1
// CHECK-NEXT:     %j = fiter.lookup %position below 128 if (col < 64) in %all
// CHECK-NEXT:     %far = fiter.load %x[row, j] if (col < 64) using (%j) in %all
// CHECK-NEXT:     %near = fiter.load %x[row, col] in %all width 4 ragged hint stream prefetch row
// CHECK-NEXT:     %chosen = fiter.map where(%left, %far, %near) in %all at 2 : f32
// CHECK-NEXT:     %tile = fiter.copy %chosen in %all space shared layout [spread, lane]
// CHECK-NEXT:     %turned = fiter.copy %tile with (col = (col + 64) mod 128) in %all
// CHECK-NEXT:     %peak, %mass = fiter.reduce softmax(%turned, %one) over [t, v] in %all
// CHECK-NEXT:     %before = fiter.scan sum(%near) over [t] exclusive in %all
// CHECK-NEXT:     %rising = fiter.sort min(%position) over [t, v] in %all
// CHECK-NEXT:     %next = fiter.load %x[row, col + 1] in %all windowed
// CHECK-NEXT:     fiter.store %before to %y[row, col] accumulate if (col < 100) in %all
// CHECK-NEXT:   }
// CHECK-NEXT:   fuser.return (%y)
// CHECK-NEXT: }
