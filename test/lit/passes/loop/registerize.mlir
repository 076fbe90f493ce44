// RUN: fuser-opt %s --split-input-file -p registerize | filecheck %s

// CHECK-LABEL: floop.kernel accumulate
// CHECK:         %y_element = floop.alloc : f32[1] register
// CHECK-NEXT:    %[[FIRST:.*]] = floop.load %y[tx] if (tx < 20)
// CHECK-NEXT:    floop.store %[[FIRST]] to %y_element[0]
// CHECK-NEXT:    floop.for k
// CHECK-NEXT:      floop.load %y_element[0]
// CHECK-NEXT:      floop.load %x[tx, k]
// CHECK-NEXT:      fuser.apply add
// CHECK-NEXT:      floop.store %sum to %y_element[0]
// CHECK-NEXT:    }
// CHECK-NEXT:    %[[LAST:.*]] = floop.load %y_element[0]
// CHECK-NEXT:    floop.store %[[LAST]] to %y[tx] if (tx < 20)
fuser.program accumulate sizes (n = 9) assume (n >= 1) {
  %x = fuser.input 0 : f32[32, n] global
  %y = fuser.input 1 : f32[20] global
  floop.kernel accumulate launch (block.x = 32) {
    floop.for k < n serial {
      %old = floop.load %y[tx] if (tx < 20) : f32
      %v = floop.load %x[tx, k] : f32
      %sum = fuser.apply add(%old, %v) : f32
      floop.store %sum to %y[tx] if (tx < 20)
    }
  }
}

// -----

// The store to y[j] may overlap and cuts the range; the one to y[1] cannot. A range that starts
// with a store loads nothing.
// CHECK-LABEL: floop.kernel cut
// CHECK-NOT:     floop.load %y[
// CHECK:         floop.store %one to %[[A:y_element.*]][0]
// CHECK-NEXT:    floop.store %one to %y[1]
// CHECK-NEXT:    %a = floop.load %[[A]][0]
// CHECK-NEXT:    floop.load %[[A]][0]
// CHECK-NEXT:    floop.store %{{.*}} to %y[0]
// CHECK-NEXT:    floop.store %a to %y[j]
// CHECK-NEXT:    %[[B:.*]] = floop.alloc
// CHECK-NEXT:    floop.load %y[0]
// CHECK:         %b = floop.load %[[B]][0]
// CHECK-NEXT:    %c = floop.load %[[B]][0]
// CHECK-NOT:     floop.store
fuser.program cut sizes (j = 0) {
  %y = fuser.alloc : f32[8] global
  floop.kernel cut {
    %one = fuser.constant 1.0 : f32
    floop.store %one to %y[0]
    floop.store %one to %y[1]
    %a = floop.load %y[0] : f32
    floop.store %a to %y[j]
    %b = floop.load %y[0] : f32
    %c = floop.load %y[0] : f32
  }
}

// -----

// y[0] is also accessed outside the condition, and z[0] is not.
// CHECK-LABEL: floop.kernel conditions
// CHECK-NOT:     %z
// CHECK:         floop.if (n >= 3) {
// CHECK-NEXT:      floop.store %v to %y_element[0]
// CHECK-NEXT:      %z_element = floop.alloc
// CHECK:           floop.store %{{.*}} to %z[0]
// CHECK-NEXT:    }
// CHECK:         floop.store %{{.*}} to %y[0]
fuser.program conditions sizes (n = 9) {
  %y = fuser.input 0 : f32[1] global
  %z = fuser.input 1 : f32[1] global
  floop.kernel conditions {
    %v = floop.load %y[0] : f32
    floop.if (n >= 3) {
      floop.store %v to %y[0]
      %w = floop.load %z[0] : f32
      floop.store %w to %z[0]
    }
  }
}

// -----

// The register starts after the value that its index depends on.
// CHECK-LABEL: floop.kernel gathered
// CHECK:         floop.bind j
// CHECK-NEXT:    %x_element = floop.alloc
// CHECK-NEXT:    floop.load %x[j]
// CHECK:         floop.for k
fuser.program gathered {
  %x = fuser.input 0 : f32[8] global
  %labels = fuser.input 1 : i32[4] global
  floop.kernel gathered {
    floop.for i < 4 serial {
      %label = floop.load %labels[i] : i32
      floop.bind j = %label below 8
      floop.for k < 3 serial {
        %v = floop.load %x[j] : f32
      }
    }
  }
}

// -----

// Left alone: a loop that may run zero times, a barrier, an element that another thread reads in
// between, one that another thread writes, and atomic additions.
// CHECK-LABEL: floop.kernel untouched
// CHECK-NOT:     register
fuser.program untouched sizes (n = 9) assume (n >= 0) {
  %x = fuser.input 0 : f32[n] global
  %y = fuser.input 1 : f32[1] global
  floop.kernel untouched launch (block.x = 32) {
    %a = floop.alloc : f32[32] shared
    %b = floop.alloc : f32[33] shared
    %c = floop.alloc : f32[1] shared
    %one = fuser.constant 1.0 : f32
    floop.for k < n serial {
      %v = floop.load %x[0] : f32
    }
    floop.store %one to %a[tx]
    floop.barrier block
    %w = floop.load %a[tx] : f32
    floop.store %one to %b[tx]
    %next = floop.load %b[tx + 1] : f32
    floop.store %next to %b[tx]
    floop.store %one to %c[0] if (tx == 0)
    %all = floop.load %c[0] : f32
    floop.for k < 4 serial {
      floop.store %one to %y[0] accumulate
    }
  }
}

// -----

// Nothing leaves the loop in which its buffer is allocated.
// CHECK-LABEL: floop.kernel scoped
// CHECK-NOT:     register
fuser.program scoped {
  floop.kernel scoped launch (block.x = 32) {
    %one = fuser.constant 1.0 : f32
    floop.for k < 4 serial {
      %a = floop.alloc : f32[32] shared
      floop.store %one to %a[tx]
    }
  }
}
