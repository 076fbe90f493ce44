// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-transpose | filecheck %s

// The load and the store have nests of their own, and meet in a swizzled tile.
// CHECK-LABEL: fuser.program turned
// CHECK:         fiter.kernel {{.*}} by transpose because
// CHECK:           %[[SPREAD:.*]] = fiter.swizzle
// CHECK:           %[[LOADED:.*]] = fiter.load %x[row, col] in %[[AWAY:\w+]]
// CHECK-NEXT:      %[[TILE:.*]] = fiter.copy %[[LOADED]] in %[[AWAY]] space shared layout [{{.*}}[[SPREAD]]
// CHECK-NEXT:      fiter.copy %[[TILE]] in %[[HOME:\w+]]
// CHECK-NOT:       in %[[AWAY]] :
// CHECK:           fiter.store %{{.*}} to %y[row, col] in %[[HOME]]
fuser.program turned {
  %x = ftensor.input 0 strides [1, 1024] : f32[1024, 2048]
  %y = ftensor.map neg(%x) : f32[1024, 2048]
  ftensor.output %y order [0, 1]
}

// -----

// CHECK-LABEL: fuser.program same_layout
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program same_layout {
  %x = ftensor.input 0 strides [1, 1024] : f32[1024, 2048]
  %y = ftensor.map neg(%x) : f32[1024, 2048]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program tiny
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program tiny {
  %x = ftensor.input 0 strides [1, 4] : f32[4, 8]
  %y = ftensor.map neg(%x) : f32[4, 8]
  ftensor.output %y order [0, 1]
}
