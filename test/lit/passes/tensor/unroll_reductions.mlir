// RUN: fuser-opt %s --split-input-file -p unroll-reductions | filecheck %s

// A broadcast made what is summed, so its three terms are written out.
// CHECK-LABEL: fuser.program distances
// CHECK-NOT:   ftensor.reduce
// CHECK:       ftensor.slice %squares start [0, 0, 2]
// CHECK-NOT:   ftensor.reduce
// CHECK:       ftensor.output
fuser.program distances {
  %points = ftensor.input 0 : f32[4096, 1, 3]
  %centres = ftensor.input 1 : f32[1, 16, 3]
  %gaps = ftensor.map sub(%points, %centres) : f32[4096, 16, 3]
  %squares = ftensor.map mul(%gaps, %gaps) : f32[4096, 16, 3]
  %total = ftensor.reduce sum(%squares) axes [2] : f32[4096, 16]
  ftensor.output %total
}

// -----

// Alone, a short reduction cuts nothing.
// CHECK-LABEL: fuser.program alone
// CHECK:       ftensor.reduce sum(%x)
fuser.program alone {
  %x = ftensor.input 0 : f32[65536, 3]
  %total = ftensor.reduce sum(%x) axes [1] : f32[65536]
  ftensor.output %total
}

// -----

// CHECK-LABEL: fuser.program short_scan
// CHECK-NOT:   ftensor.scan
// CHECK:       ftensor.cat (%{{\w+}}, %{{\w+}}, %{{\w+}}) axis 1
fuser.program short_scan {
  %x = ftensor.input 0 : f32[65536, 3]
  %running = ftensor.scan sum(%x) axes [1] : f32[65536, 3]
  ftensor.output %running
}
