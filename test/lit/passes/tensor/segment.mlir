// RUN: fuser-opt %s --split-input-file --verify-diagnostics -p segment | filecheck %s

// A reduction, and the work before and after it, are one kernel.
// CHECK-LABEL: fuser.program normalise
// CHECK:         ftensor.segment {{.*}} roots (row = 64, col = 256) {
// CHECK-NOT:     ftensor.segment
// CHECK:           ftensor.reduce sum({{.*}}) axes [1] at [row, col]
// CHECK-NOT:     ftensor.segment
// CHECK:           ftensor.write {{.*}} at [row, col]
// CHECK-NEXT:    }
// CHECK-NEXT:    fuser.return
fuser.program normalise {
  %x = ftensor.input 0 : f32[64, 256]
  %e = ftensor.map exp(%x) : f32[64, 256]
  %total = ftensor.reduce sum(%e) axes [1] : f32[64]
  %column = ftensor.broadcast %total axes [0] : f32[64, 1]
  %y = ftensor.map div(%e, %column) : f32[64, 256]
  ftensor.output %y
}

// -----

// Outputs that read the same bytes share a kernel.
// CHECK-LABEL: fuser.program siblings
// CHECK:         ftensor.segment
// CHECK-NOT:     ftensor.segment
// CHECK:         fuser.return
fuser.program siblings {
  %x = ftensor.input 0 : f32[64, 256]
  %a = ftensor.map exp(%x) : f32[64, 256]
  %b = ftensor.reduce max(%x) axes [1] : f32[64]
  ftensor.output %a
  ftensor.output %b
}

// -----

// Only the small result goes through memory: the exp is computed again.
// CHECK-LABEL: fuser.program transposed_use
// CHECK:         fuser.alloc : f32[64] global
// CHECK:         ftensor.segment
// CHECK:           ftensor.map exp
// CHECK:           ftensor.reduce sum
// CHECK:         ftensor.segment {{.*}} cut "{{.+}}" {
// CHECK:           ftensor.map exp
// CHECK-NOT:     ftensor.segment
fuser.program transposed_use {
  %x = ftensor.input 0 : f32[64, 64]
  %e = ftensor.map exp(%x) : f32[64, 64]
  %total = ftensor.reduce sum(%e) axes [1] : f32[64]
  %column = ftensor.broadcast %total axes [0] : f32[64, 1]
  %row = ftensor.broadcast %total axes [1] : f32[1, 64]
  %both = ftensor.map mul(%column, %row) : f32[64, 64]
  %y = ftensor.map div(%e, %both) : f32[64, 64]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program library
// CHECK:         ftensor.segment
// CHECK:           ftensor.write {{.*}} to %[[OPERAND:.*]] at
// CHECK:         %[[PRODUCT:.*]] = fuser.call matmul(%[[OPERAND]], %b)
// CHECK:         ftensor.segment
// CHECK-NEXT:      ftensor.read %[[PRODUCT]]
fuser.program library {
  %a = ftensor.input 0 : f32[8, 16]
  %b = ftensor.input 1 : f32[16, 4]
  %e = ftensor.map exp(%a) : f32[8, 16]
  %c = ftensor.library matmul(%e, %b) : f32[8, 4]
  %y = ftensor.map neg(%c) : f32[8, 4]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program forced
// CHECK:         ftensor.map exp
// CHECK:         ftensor.segment {{.*}} cut "{{.+}}" {
// CHECK-NOT:       ftensor.map exp
// CHECK:           ftensor.map neg
fuser.program forced {
  %x = ftensor.input 0 : f32[256]
  %e = ftensor.map exp(%x) : f32[256]
  %stored = ftensor.cut %e
  %y = ftensor.map neg(%stored) : f32[256]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program only_a_view
// CHECK-NEXT:    %x = fuser.input 0
// CHECK-NEXT:    %[[VIEW:.*]] = fuser.view %x offset 2 : f32[6, 4] global strides [1, 8]
// CHECK-NEXT:    fuser.return (%[[VIEW]])
fuser.program only_a_view {
  %x = ftensor.input 0 : f32[4, 8]
  %s = ftensor.slice %x start [0, 2] step [1, 1] : f32[4, 6]
  %t = ftensor.permute %s axes [1, 0] : f32[6, 4]
  ftensor.output %t
}

// -----

// An output's layout follows the input's, unless it asks for one.
// CHECK-LABEL: fuser.program layouts
// CHECK:         %[[LIKE:.*]] = fuser.alloc : f32[4, 8] global strides [1, 4]{{$}}
// CHECK:         %[[ASKED:.*]] = fuser.alloc : f32[4, 8] global{{$}}
// CHECK:         fuser.return (%[[LIKE]], %[[ASKED]])
fuser.program layouts {
  %x = ftensor.input 0 strides [1, 4] : f32[4, 8]
  %a = ftensor.map exp(%x) : f32[4, 8]
  %b = ftensor.map neg(%x) : f32[4, 8]
  ftensor.output %a
  ftensor.output %b order [0, 1]
}

// -----

fuser.program size_one_arrives sizes (m = 8, n = 1) {
  %a = ftensor.input 0 : f32[m]
  %b = ftensor.input 1 : f32[n]
  // expected-error @below {{stretches only after concretize-broadcasts}}
  %y = ftensor.map add(%a, %b) : f32[m]
  ftensor.output %y
}

// -----

// A scatter that replaces an input writes only its own elements, and later readers find them there.
// CHECK-LABEL: fuser.program scatter_in_place
// CHECK-NOT:     fuser.alloc : f32[4, 64]
// CHECK:         ftensor.write {{.*}} to %cache
// CHECK-NOT:     to %cache
// CHECK:         ftensor.read %cache
// CHECK-NOT:     to %cache
// CHECK:         fuser.return
fuser.program scatter_in_place {
  %cache = ftensor.input 0 : f32[4, 64]
  %new = ftensor.input 1 : f32[4, 2]
  %at = ftensor.input 2 : i64[4, 2]
  %next = ftensor.scatter %new into %cache axes [0, -1] indices (%at) : f32[4, 64]
  ftensor.update %cache with %next
  %part = ftensor.slice %next start [0, 0] step [1, 1] : f32[4, 8]
  %y = ftensor.map neg(%part) : f32[4, 8]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program old_value_is_needed
// CHECK:         fuser.alloc : f32[4, 64]
fuser.program old_value_is_needed {
  %cache = ftensor.input 0 : f32[4, 64]
  %new = ftensor.input 1 : f32[4, 2]
  %at = ftensor.input 2 : i64[4, 2]
  %next = ftensor.scatter %new into %cache axes [0, -1] indices (%at) : f32[4, 64]
  ftensor.update %cache with %next
  %part = ftensor.slice %cache start [0, 0] step [1, 1] : f32[4, 8]
  %y = ftensor.map neg(%part) : f32[4, 8]
  ftensor.output %y
}
