// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-persistent | filecheck %s

// A row is loaded once, and nothing loops over it serially.
// CHECK-LABEL: fuser.program rows
// CHECK:         fiter.kernel {{.*}} by persistent because
// CHECK-NOT:       cluster.x
// CHECK:           fiter.load %x[row, col]
// CHECK-NOT:       fiter.load
// CHECK:           fiter.store
// CHECK-NEXT:    }
// CHECK-NEXT:    fuser.return
fuser.program rows {
  %x = ftensor.input 0 : f32[8192, 1024]
  %e = ftensor.map exp(%x) : f32[8192, 1024]
  %total = ftensor.reduce sum(%e) axes [1] : f32[8192]
  %column = ftensor.broadcast %total axes [0] : f32[8192, 1]
  %y = ftensor.map div(%e, %column) : f32[8192, 1024]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program short_rows_share_a_block
// CHECK:         fiter.parallelize %{{.*}} block.y
fuser.program short_rows_share_a_block {
  %x = ftensor.input 0 : f32[65536, 16]
  %e = ftensor.map exp(%x) : f32[65536, 16]
  %total = ftensor.reduce sum(%e) axes [1] : f32[65536]
  %column = ftensor.broadcast %total axes [0] : f32[65536, 1]
  %y = ftensor.map div(%e, %column) : f32[65536, 16]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program long_rows_spread
// CHECK:         %[[RANK:.*]] = fiter.parallelize %{{.*}} cluster.x
// CHECK:         fiter.reduce sum(%{{.*}}) over [{{.*}}[[RANK]]{{.*}}]
fuser.program long_rows_spread {
  %x = ftensor.input 0 : f32[1024, 131072]
  %e = ftensor.map exp(%x) : f32[1024, 131072]
  %total = ftensor.reduce sum(%e) axes [1] : f32[1024]
  %column = ftensor.broadcast %total axes [0] : f32[1024, 1]
  %y = ftensor.map div(%e, %column) : f32[1024, 131072]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program no_clusters
// CHECK-NOT:     cluster.x
// CHECK:         fuser.return
fuser.program no_clusters target sm_80 {
  %x = ftensor.input 0 : f32[1024, 131072]
  %e = ftensor.map exp(%x) : f32[1024, 131072]
  %total = ftensor.reduce sum(%e) axes [1] : f32[1024]
  %column = ftensor.broadcast %total axes [0] : f32[1024, 1]
  %y = ftensor.map div(%e, %column) : f32[1024, 131072]
  ftensor.output %y
}

// -----

// A size that is not static is held to a range, not to its example.
// CHECK-LABEL: fuser.program symbolic
// CHECK-SAME:    assume ({{.*}}n{{[^,]*}} < {{[0-9]+}}
// CHECK:         fiter.kernel {{.*}} by persistent
// CHECK:           fiter.axis n
fuser.program symbolic sizes (n = 1000) assume (n mod 4 == 0) {
  %x = ftensor.input 0 : f32[8192, n]
  %e = ftensor.map exp(%x) : f32[8192, n]
  %total = ftensor.reduce sum(%e) axes [1] : f32[8192]
  %column = ftensor.broadcast %total axes [0] : f32[8192, 1]
  %y = ftensor.map div(%e, %column) : f32[8192, n]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program too_long
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program too_long {
  %x = ftensor.input 0 : f32[4, 16777216]
  %e = ftensor.map exp(%x) : f32[4, 16777216]
  %total = ftensor.reduce sum(%e) axes [1] : f32[4]
  %column = ftensor.broadcast %total axes [0] : f32[4, 1]
  %y = ftensor.map div(%e, %column) : f32[4, 16777216]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program nothing_is_reused
// CHECK:         fiter.kernel {{\w+}} {
// CHECK-NOT:     {{fiter.parallelize|fiter.kernel}}
// CHECK:         fuser.return
fuser.program nothing_is_reused {
  %x = ftensor.input 0 : f32[64, 256]
  %total = ftensor.reduce sum(%x) axes [1] : f32[64]
  ftensor.output %total
}
