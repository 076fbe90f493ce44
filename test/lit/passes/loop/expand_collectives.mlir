// RUN: fuser-opt %s --split-input-file --verify-diagnostics -p expand-collectives | filecheck %s

// Rows that fit in a warp need no shared memory.
// CHECK-LABEL: floop.kernel part_of_a_warp
// CHECK-NOT:     shared
// CHECK:         floop.for [[LEVEL:\w+]] < 3 unroll {
// CHECK:           floop.shuffle %{{.*}} xor pow2([[LEVEL]]){{$}}
// CHECK-NEXT:      fuser.apply add
// CHECK-NOT:     floop.reduce
fuser.program part_of_a_warp {
  floop.kernel part_of_a_warp launch (block.x = 8, block.y = 16) {
    %total = floop.alloc : f32[] register
    floop.reduce sum(%total) over [block.x]
  }
}

// -----

// One lane of each warp publishes its part. Barriers are left to insert-syncs.
// CHECK-LABEL: floop.kernel block
// CHECK:         %[[PARTS:.*]] = floop.alloc : f32[{{.*}}8] shared
// CHECK:         floop.shuffle
// CHECK:         floop.store %{{.*}} to %[[PARTS]][{{.*}}tx div 32] if (tx mod 32 == 0)
// CHECK-NOT:     floop.barrier
// CHECK:         floop.load %[[PARTS]]
// CHECK-NOT:     floop.reduce
fuser.program block {
  floop.kernel block launch (block.x = 256) {
    %peak = floop.alloc : f32[] register
    floop.reduce max(%peak) over [block.x]
  }
}

// -----

// Lanes that hold different columns are never shuffled together.
// CHECK-LABEL: floop.kernel down_columns
// CHECK:         floop.shuffle %{{.*}} xor pow2({{\w+}})*8
// CHECK-LABEL: floop.kernel a_warp_of_columns
// CHECK-NOT:     floop.shuffle
// CHECK:         floop.store %{{.*}} to %{{.*}}[ty, tx]
// CHECK-NOT:     floop.shuffle
// CHECK:         fuser.return
fuser.program columns {
  floop.kernel down_columns launch (block.x = 8, block.y = 4) {
    %total = floop.alloc : f32[] register
    floop.reduce sum(%total) over [block.y]
  }
  floop.kernel a_warp_of_columns launch (block.x = 32, block.y = 4) {
    %total = floop.alloc : f32[] register
    floop.reduce sum(%total) over [block.y]
  }
  fuser.return ()
}

// -----

// CHECK-LABEL: floop.kernel cluster
// CHECK:         %[[PARTS:.*]] = floop.alloc : {{.*}} shared
// CHECK:         floop.store %{{.*}} to %[[PARTS]][{{.*}}] peer
// CHECK:         floop.load %[[PARTS]]
fuser.program cluster {
  floop.kernel cluster launch (cluster.x = 4, block.x = 64) {
    %total = floop.alloc : f32[] register
    floop.reduce sum(%total) over [block.x, cluster.x]
  }
}

// -----

// Neighbours both publish before either reads, so that one barrier will serve them.
// CHECK-LABEL: floop.kernel neighbours
// CHECK-DAG:     floop.store %{{.*}} to %a_parts
// CHECK-DAG:     floop.store %{{.*}} to %b_parts
// CHECK:         floop.load %a_parts
// CHECK:         floop.load %b_parts
fuser.program neighbours {
  floop.kernel neighbours launch (block.x = 64) {
    %a = floop.alloc : f32[] register
    %b = floop.alloc : f32[] register
    floop.reduce sum(%a) over [block.x]
    floop.reduce max(%b) over [block.x]
  }
}

// -----

// CHECK-LABEL: floop.kernel running
// CHECK:         floop.shuffle %{{.*}} up pow2(
// CHECK:         floop.store %{{.*}} if (tx mod 32 == 31)
// CHECK-NOT:     floop.scan
fuser.program running {
  floop.kernel running launch (block.x = 128) {
    %total = floop.alloc : f32[] register
    floop.scan sum(%total) over [block.x]
  }
}

// -----

fuser.program no_launch {
  // expected-error @below {{run mask-thread-extents first}}
  floop.kernel k {
    floop.for t < 32 block.x {
      %total = floop.alloc : f32[] register
      floop.reduce sum(%total) over [block.x]
    }
  }
}

// -----

// The blocks of a grid meet in a workspace.
// CHECK-LABEL: fuser.program grid
// CHECK:         %[[PARTS:.*]] = fuser.alloc : f32[{{.*}}12] global
// CHECK:         floop.store %{{.*}} to %[[PARTS]][{{.*}}bx] if (tx == 0)
// CHECK:         floop.load %[[PARTS]]
fuser.program grid {
  floop.kernel grid launch (grid.x = 12, block.x = 32) cooperative {
    %total = floop.alloc : f32[] register
    floop.reduce sum(%total) over [block.x, grid.x]
  }
}
