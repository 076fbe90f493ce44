// RUN: fuser-opt %s -p concretize-broadcasts | filecheck %s

// One program serves every row count from 2 up. Only the pitch is specialised on alignment.
// CHECK-LABEL: fuser.program rows sizes (m = 64, n = 24) assume (m >= 2, n >= 2, n mod 8 == 0) {
// CHECK: %w = ftensor.input 1 : f32[1, n]
// CHECK: %y = ftensor.map mul(%x, %w) : f32[m, n]
fuser.program rows sizes (m = 64, n = 24, a = 1, b = 24) {
  %x = ftensor.input 0 : f32[m, n]
  %w = ftensor.input 1 : f32[a, b]
  %y = ftensor.map mul(%x, %w) : f32[broadcast(a, m), broadcast(b, n)]
  ftensor.output %y
}

// Extents that never meet stay apart, though they happen to be equal.
// CHECK-LABEL: fuser.program square sizes (m = 6, n = 6) assume (m >= 2, n >= 2, n mod 2 == 0, n mod 4 ne 0) {
fuser.program square sizes (m = 6, n = 6) {
  %x = ftensor.input 0 : f32[m, n]
  ftensor.output %x
}

// CHECK-LABEL: fuser.program bytes sizes (m = 4, p = 48) assume (m >= 2, p >= 2, p mod 16 == 0) {
fuser.program bytes sizes (m = 4, p = 48) {
  %x = ftensor.input 0 strides [p, 1] : u8[m, 32]
  ftensor.output %x
}

// The stride of an axis of extent 1 binds nothing.
// CHECK-LABEL: fuser.program one_row {
// CHECK-NEXT: ftensor.input 0 strides [32, 1] : f32[1, 32]
fuser.program one_row sizes (m = 1, p = 48) {
  %x = ftensor.input 0 strides [p, 1] : f32[m, 32]
  ftensor.output %x
}

// CHECK-LABEL: fuser.program expanded
// CHECK: %[[ONE:.*]] = ftensor.slice %x start [0, 0] step [1, 1] : f32[4, 1]
// CHECK-NEXT: %[[ALL:.*]] = ftensor.broadcast %[[ONE]] axes [0, 1] : f32[4, n]
// CHECK-NEXT: ftensor.map neg(%[[ALL]])
fuser.program expanded sizes (n = 7) {
  %x = ftensor.input 0 strides [1, 0] : f32[4, n]
  %y = ftensor.map neg(%x) : f32[4, n]
  ftensor.output %y
}

// A width given at run time leaves one element, which broadcasts.
// CHECK-LABEL: fuser.program cropped {
// CHECK: %w = ftensor.input 2 scalar equals -2 : i64[]
// CHECK: %p = ftensor.pad %x before [0] fill %zero : f32[1]
// CHECK-NEXT: ftensor.map add(%p, %y) : f32[8]
fuser.program cropped sizes (w = -2) {
  %x = ftensor.input 0 : f32[3]
  %y = ftensor.input 1 : f32[8]
  %w = ftensor.input 2 scalar equals w : i64[]
  %zero = ftensor.constant 0.0 : f32[]
  %p = ftensor.pad %x before [0] fill %zero : f32[w + 3]
  %z = ftensor.map add(%p, %y) : f32[8]
  ftensor.output %z
}

// A scalar that is only data is not looked at.
// CHECK-LABEL: fuser.program data sizes (k = 1) {
fuser.program data sizes (k = 1) {
  %k = ftensor.input 0 scalar equals k : i64[]
  %i = ftensor.index min(d0, k) : i64[8]
  ftensor.output %i
}

// CHECK-LABEL: fuser.program clamped sizes (n = 40) assume (n >= 5, n mod 8 == 0) {
// CHECK: ftensor.slice %x start [3] step [1] : f32[n - 3]
fuser.program clamped sizes (n = 40) {
  %x = ftensor.input 0 : f32[n]
  %y = ftensor.slice %x start [min(3, n)] step [1] : f32[max(min(9223372036854775807, n) - min(3, n), 0)]
  ftensor.output %y
}

// CHECK-LABEL: fuser.program reshaped sizes (m = 5, n = 24)
// CHECK-SAME: n mod 3 == 0
// CHECK: %a = ftensor.input 1 scalar equals m : i64[]
// CHECK-NEXT: %flat = ftensor.input 2 : f32[m*n]
// CHECK-NEXT: ftensor.reshape %x : f32[m, 3, n div 3]
// CHECK-NEXT: ftensor.reshape %flat : f32[m, n]
// CHECK-NEXT: ftensor.output
fuser.program reshaped sizes (m = 5, n = 24, a = 5, k = 120) {
  %x = ftensor.input 0 : f32[m, n]
  %a = ftensor.input 1 scalar equals a : i64[]
  %flat = ftensor.input 2 : f32[k]
  %y = ftensor.reshape %x : f32[a, 3, n div 3]
  %z = ftensor.reshape %flat : f32[m, n]
  ftensor.require (m >= 1) "no rows"
  ftensor.output %y
  ftensor.output %z
}
