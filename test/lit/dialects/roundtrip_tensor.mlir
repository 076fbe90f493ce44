// RUN: fuser-opt %s --print-op-generic | fuser-opt | filecheck %s

fuser.program tensors sizes (m = 4, n = 8, w = 3) assume (m >= 2) target sm_80(sms = 64) {
  %x = ftensor.input 0 strides [1, m] align 4 : f32[m, n]
  %width = ftensor.input 1 scalar equals w : i64[]
  %ids = ftensor.input 2 : i64[m]
  %z = ftensor.input 3 : c64[m]
  ftensor.require (w < n) "\22w\22 is {} \C3\A9" figures [w]
  %zero = ftensor.constant -0.0 : f32[]
  %small = ftensor.constant 1.0e-05 : f32[]
  %low = ftensor.constant -inf : f32[]
  %unit = ftensor.constant complex(0.0, 1.0) : c64[]
  %yes = ftensor.constant true : bool[m]
  %position = ftensor.index d0*n + d1 : i64[m, n]
  %sum = ftensor.map add(%x, %small) : f32[m, n]
  %best, %where = ftensor.reduce argmax(%sum, %position) axes [1] : f32[m], i64[m]
  %running = ftensor.scan sum(%x) axes [1] : f32[m, n]
  %rising = ftensor.sort min(%ids) axes [0] : i64[m]
  %rolled = ftensor.remap %x[d0, (d1 + 3) mod n] : f32[m, n]
  %picked = ftensor.gather %x axes [0, -1] indices (%ids) : f32[m]
  %added = ftensor.scatter %picked into %x axes [0, -1] indices (%ids) accumulate : f32[m, n]
  %column = ftensor.broadcast %best axes [0] : f32[m, 1]
  %flat = ftensor.squeeze %column axes [1] : f32[m]
  %line = ftensor.reshape %x : f32[m*n]
  %turned = ftensor.permute %x axes [1, 0] : f32[n, m]
  %odd = ftensor.slice %x start [0, 1] step [1, 2] : f32[m, n div 2]
  %framed = ftensor.pad %x before [1, 1] fill %zero : f32[m + 2, n + 2]
  %both = ftensor.cat (%x, %sum) axis 1 : f32[m, n*2]
  %parts = ftensor.reinterpret %z : f32[m, 2]
  %stored = ftensor.cut %both
  %order = ftensor.library argsort(%x) options (dim = 1, descending = true) : i64[m, n]
  ftensor.update %x with %added
  ftensor.output %stored order [1, 0]
}
fuser.program segments sizes (m = 4, pitch = 9, w = 3) {
  %x = fuser.input 0 : f32[m, 8] global strides [pitch, 1] align 4
  %width = fuser.input 1 equals w : i64[] param
  %ids = fuser.input 2 : i32[m, 1] global
  %half = fuser.view %x offset 4 : f32[m, 4] global strides [pitch, 1] align 4
  %y = fuser.alloc : f32[m, 4] global
  ftensor.segment scatter roots (row = m, col = 4) cut "it comes first" {
    %in = ftensor.read %half
    %rows = ftensor.read %ids
    ftensor.write %in to %y at [row, col] if (col < 4) axes [-1, 1] indices (%rows) accumulate
  }
  %top, %which = fuser.call topk(%y) options (dim = 1) : f32[m, 2] global, i64[m, 2] global
  fuser.return (%top, %which)
}

// CHECK:      fuser.program tensors sizes (m = 4, n = 8, w = 3) assume (m >= 2) target sm_80(sms = 64) {
// CHECK-NEXT:   %x = ftensor.input 0 strides [1, m] align 4 : f32[m, n]
// CHECK-NEXT:   %width = ftensor.input 1 scalar equals w : i64[]
// CHECK-NEXT:   %ids = ftensor.input 2 : i64[m]
// CHECK-NEXT:   %z = ftensor.input 3 : c64[m]
// CHECK-NEXT:   ftensor.require (w < n) "\22w\22 is {} \C3\A9" figures [w]
// CHECK-NEXT:   %zero = ftensor.constant -0.0 : f32[]
// CHECK-NEXT:   %small = ftensor.constant 1.0e-05 : f32[]
// CHECK-NEXT:   %low = ftensor.constant -inf : f32[]
// CHECK-NEXT:   %unit = ftensor.constant complex(0.0, 1.0) : c64[]
// CHECK-NEXT:   %yes = ftensor.constant true : bool[m]
// CHECK-NEXT:   %position = ftensor.index d0*n + d1 : i64[m, n]
// CHECK-NEXT:   %sum = ftensor.map add(%x, %small) : f32[m, n]
// CHECK-NEXT:   %best, %where = ftensor.reduce argmax(%sum, %position) axes [1] : f32[m], i64[m]
// CHECK-NEXT:   %running = ftensor.scan sum(%x) axes [1] : f32[m, n]
// CHECK-NEXT:   %rising = ftensor.sort min(%ids) axes [0] : i64[m]
// CHECK-NEXT:   %rolled = ftensor.remap %x[d0, (d1 + 3) mod n] : f32[m, n]
// CHECK-NEXT:   %picked = ftensor.gather %x axes [0, -1] indices (%ids) : f32[m]
// CHECK-NEXT:   %added = ftensor.scatter %picked into %x axes [0, -1] indices (%ids) accumulate : f32[m, n]
// CHECK-NEXT:   %column = ftensor.broadcast %best axes [0] : f32[m, 1]
// CHECK-NEXT:   %flat = ftensor.squeeze %column axes [1] : f32[m]
// CHECK-NEXT:   %line = ftensor.reshape %x : f32[m*n]
// CHECK-NEXT:   %turned = ftensor.permute %x axes [1, 0] : f32[n, m]
// CHECK-NEXT:   %odd = ftensor.slice %x start [0, 1] step [1, 2] : f32[m, n div 2]
// CHECK-NEXT:   %framed = ftensor.pad %x before [1, 1] fill %zero : f32[m + 2, n + 2]
// CHECK-NEXT:   %both = ftensor.cat (%x, %sum) axis 1 : f32[m, n*2]
// CHECK-NEXT:   %parts = ftensor.reinterpret %z : f32[m, 2]
// CHECK-NEXT:   %stored = ftensor.cut %both
// CHECK-NEXT:   %order = ftensor.library argsort(%x) options (dim = 1, descending = true) : i64[m, n]
// CHECK-NEXT:   ftensor.update %x with %added
// CHECK-NEXT:   ftensor.output %stored order [1, 0]
// CHECK-NEXT: }
// CHECK-NEXT: fuser.program segments sizes (m = 4, pitch = 9, w = 3) {
// CHECK-NEXT:   %x = fuser.input 0 : f32[m, 8] global strides [pitch, 1] align 4
// CHECK-NEXT:   %width = fuser.input 1 equals w : i64[] param
// CHECK-NEXT:   %ids = fuser.input 2 : i32[m, 1] global
// CHECK-NEXT:   %half = fuser.view %x offset 4 : f32[m, 4] global strides [pitch, 1] align 4
// CHECK-NEXT:   %y = fuser.alloc : f32[m, 4] global
// CHECK-NEXT:   ftensor.segment scatter roots (row = m, col = 4) cut "it comes first" {
// CHECK-NEXT:     %in = ftensor.read %half
// CHECK-NEXT:     %rows = ftensor.read %ids
// CHECK-NEXT:     ftensor.write %in to %y at [row, col] if (col < 4) axes [-1, 1] indices (%rows) accumulate
// CHECK-NEXT:   }
// CHECK-NEXT:   %top, %which = fuser.call topk(%y) options (dim = 1) : f32[m, 2] global, i64[m, 2] global
// CHECK-NEXT:   fuser.return (%top, %which)
// CHECK-NEXT: }

fuser.program named sizes (n = 4) {
  %whole = ftensor.input 0 : f32[n]
  ftensor.size kept = max(0, n - 1)
  %part = ftensor.slice %whole start [0] step [1] : f32[kept]
  ftensor.output %part
}

// CHECK:      fuser.program named sizes (n = 4) {
// CHECK-NEXT:   %whole = ftensor.input 0 : f32[n]
// CHECK-NEXT:   ftensor.size kept = max(0, n - 1)
// CHECK-NEXT:   %part = ftensor.slice %whole start [0] step [1] : f32[kept]
// CHECK-NEXT:   ftensor.output %part
// CHECK-NEXT: }
