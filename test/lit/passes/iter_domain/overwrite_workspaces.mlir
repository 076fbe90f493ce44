// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter,schedule-pointwise,max-inline-position,overwrite-workspaces | filecheck %s

// CHECK-LABEL: fuser.program in_place
// CHECK:         %[[BOTH:.*]] = fuser.alloc
// CHECK-NOT:     fuser.alloc
// CHECK:         fuser.return (%[[BOTH]])
fuser.program in_place {
  %x = ftensor.input 0 : f32[2048, 1024]
  %e = ftensor.map exp(%x) : f32[2048, 1024]
  %stored = ftensor.cut %e
  %y = ftensor.map abs(%stored) : f32[2048, 1024]
  ftensor.output %y
}

// -----

// Another thread still needs the element.
// CHECK-LABEL: fuser.program turned
// CHECK-COUNT-2: fuser.alloc
fuser.program turned {
  %x = ftensor.input 0 : f32[1024, 1024]
  %e = ftensor.map exp(%x) : f32[1024, 1024]
  %stored = ftensor.cut %e
  %t = ftensor.permute %stored axes [1, 0] : f32[1024, 1024]
  %y = ftensor.map add(%stored, %t) : f32[1024, 1024]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program returned_too
// CHECK-COUNT-2: fuser.alloc
fuser.program returned_too {
  %x = ftensor.input 0 : f32[2048, 1024]
  %e = ftensor.map exp(%x) : f32[2048, 1024]
  %stored = ftensor.cut %e
  %y = ftensor.map abs(%stored) : f32[2048, 1024]
  ftensor.output %stored
  ftensor.output %y
}
