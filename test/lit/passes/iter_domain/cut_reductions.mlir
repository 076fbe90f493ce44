// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,cut-reductions | filecheck %s

// Only the sums go through memory: the second kernel reads the input again.
// CHECK-LABEL: fuser.program normalises
// CHECK:         fiter.kernel {{\w+}} {
// CHECK:           %[[TOTAL:.*]] = fiter.reduce sum
// CHECK-NEXT:      fiter.store %[[TOTAL]] to %[[SUMS:\w+]][row]
// CHECK:         fiter.kernel {{\w+}} cut "{{.+}}" {
// CHECK-DAG:       fiter.load %x[row, col]
// CHECK-DAG:       fiter.map exp
// CHECK-DAG:       fiter.load %[[SUMS]][row]
// CHECK-NOT:       fiter.reduce
// CHECK:           fiter.store %{{.*}} to %y[row, col]
fuser.program normalises {
  %x = ftensor.input 0 : f32[4, 16777216]
  %e = ftensor.map exp(%x) : f32[4, 16777216]
  %sums = ftensor.reduce sum(%e) axes [1] : f32[4]
  %column = ftensor.broadcast %sums axes [0] : f32[4, 1]
  %y = ftensor.map div(%e, %column) : f32[4, 16777216]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program nothing_is_reused
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program nothing_is_reused {
  %x = ftensor.input 0 : f32[4, 16777216]
  %total = ftensor.reduce sum(%x) axes [1] : f32[4]
  ftensor.output %total
}
