// RUN: fuser-opt %s --split-input-file -p widen-reductions | filecheck %s
// RUN: fuser-opt %s --split-input-file -p widen-reductions --run

// Added rows are dropped again, and added columns hold the identity.
// CHECK-LABEL: fuser.program padded
// CHECK:       [[LEAST:%\w+]] = ftensor.constant {{-inf|0xFF800000}}
// CHECK:       [[WIDE:%\w+]] = ftensor.pad %x before [2, 0] fill [[LEAST]] : f32[704, 104]
// CHECK-NEXT:  [[PEAK:%\w+]] = ftensor.reduce max([[WIDE]]) axes [1] : f32[704]
// CHECK-NEXT:  ftensor.slice [[PEAK]] start [2]
fuser.program padded {
  %x = ftensor.input 0 : f32[700, 100]
  %peak = ftensor.reduce max(%x) axes [1] : f32[700]
  %column = ftensor.broadcast %peak axes [0] : f32[700, 1]
  %y = ftensor.map sub(%x, %column) : f32[700, 100]
  %one = ftensor.constant 1.0 : f32[]
  %framed = ftensor.pad %y before [2, 0] fill %one : f32[704, 104]
  ftensor.output %framed
}

// -----

// CHECK-LABEL: fuser.program cropped
// CHECK:       ftensor.reduce max(%x)
fuser.program cropped {
  %x = ftensor.input 0 : f32[700, 100]
  %peak = ftensor.reduce max(%x) axes [1] : f32[700]
  %column = ftensor.broadcast %peak axes [0] : f32[700, 1]
  %y = ftensor.map sub(%x, %column) : f32[700, 100]
  %one = ftensor.constant 1.0 : f32[]
  %framed = ftensor.pad %y before [0, -1] fill %one : f32[800, 104]
  ftensor.output %framed
}
