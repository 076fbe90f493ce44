// RUN: fuser-opt %s --split-input-file -p segment,lower-to-iter | filecheck %s
// RUN: not fuser-opt %s -p lower-to-iter 2>&1 | filecheck %s --check-prefix=UNCUT
// UNCUT: error: lower-to-iter needs segments: run segment first

// Two uses at one index are one stage, and a broadcast drops a coordinate.
// CHECK-LABEL: fuser.program normalise
// CHECK:         %row = fiter.axis 64
// CHECK-NEXT:    %col = fiter.axis 256
// CHECK:         %[[X:.*]] = fiter.load %x[row, col]
// CHECK-NEXT:    fiter.load %weight[col]
// CHECK-NEXT:    %e = fiter.map exp(%[[X]])
// CHECK-NEXT:    %total = fiter.reduce sum(%e) over [col]
// CHECK-NEXT:    fiter.map div(%e, %total)
// CHECK-NEXT:    fiter.map mul
// CHECK-NEXT:    fiter.store %{{.*}} to %z[row, col]
fuser.program normalise {
  %x = ftensor.input 0 : f32[64, 256]
  %weight = ftensor.input 1 : f32[256]
  %e = ftensor.map exp(%x) : f32[64, 256]
  %total = ftensor.reduce sum(%e) axes [1] : f32[64]
  %column = ftensor.broadcast %total axes [0] : f32[64, 1]
  %y = ftensor.map div(%e, %column) : f32[64, 256]
  %rows = ftensor.broadcast %weight axes [1] : f32[1, 256]
  %z = ftensor.map mul(%y, %rows) : f32[64, 256]
  ftensor.output %z
}

// -----

// Uses at two indices are two stages. Movement ops leave none.
// CHECK-LABEL: fuser.program differences
// CHECK:         fiter.load %x[[[I:\w+]]*2]
// CHECK-NEXT:    fiter.load %x[[[I]]*2 + 1]
// CHECK-NEXT:    fiter.map exp
// CHECK-NEXT:    fiter.map exp
// CHECK-NEXT:    fiter.map sub
// CHECK-NEXT:    fiter.store
fuser.program differences {
  %x = ftensor.input 0 : f32[64]
  %e = ftensor.map exp(%x) : f32[64]
  %odd = ftensor.slice %e start [1] step [2] : f32[32]
  %even = ftensor.slice %e start [0] step [2] : f32[32]
  %y = ftensor.map sub(%odd, %even) : f32[32]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program reshaped
// CHECK:         fiter.load %x[col*4 + row]
fuser.program reshaped {
  %x = ftensor.input 0 : f32[24]
  %r = ftensor.reshape %x : f32[6, 4]
  %t = ftensor.permute %r axes [1, 0] : f32[4, 6]
  %y = ftensor.map neg(%t) : f32[4, 6]
  ftensor.output %y order [0, 1]
}

// -----

// A pad's guard reaches the load, through the stage between.
// CHECK-LABEL: fuser.program padded
// CHECK:         fiter.load %x[[[I:\w+]] - 2] if ([[I]] < 10, [[I]] >= 2)
// CHECK:         %[[FILL:.*]] = fiter.constant 5.0
// CHECK-NEXT:    %[[INSIDE:.*]] = fiter.test ([[I]] < 10, [[I]] >= 2)
// CHECK-NEXT:    fiter.map where(%[[INSIDE]], %e, %[[FILL]])
fuser.program padded {
  %x = ftensor.input 0 : f32[8]
  %e = ftensor.map exp(%x) : f32[8]
  %fill = ftensor.constant 5.0 : f32[]
  %y = ftensor.pad %e before [2] fill %fill : f32[12]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program gathered
// CHECK:         %[[LABEL:.*]] = fiter.load %labels[[[I:\w+]]]
// CHECK-NEXT:    %[[J:.*]] = fiter.lookup %[[LABEL]] below 10
// CHECK-NEXT:    fiter.load %logits[[[I]], [[J]]] using (%[[J]])
fuser.program gathered {
  %logits = ftensor.input 0 : f32[8, 10]
  %labels = ftensor.input 1 : i64[8]
  %picked = ftensor.gather %logits axes [0, -1] indices (%labels) : f32[8]
  ftensor.output %picked
}
