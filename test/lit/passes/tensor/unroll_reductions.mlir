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

// -----

// Its result is read at two places, which would take a second kernel.
// CHECK-LABEL: fuser.program moved
// CHECK-NOT:   ftensor.reduce
// CHECK:       ftensor.output
fuser.program moved {
  %x = ftensor.input 0 : f32[2, 512, 256]
  %total = ftensor.reduce sum(%x) axes [0] : f32[512, 256]
  %low = ftensor.slice %total start [0, 0] step [1, 1] : f32[512, 128]
  %high = ftensor.slice %total start [0, 128] step [1, 1] : f32[512, 128]
  %y = ftensor.map sub(%low, %high) : f32[512, 128]
  ftensor.output %y
}

// -----

// Only pointwise work is transposed in tiles.
// CHECK-LABEL: fuser.program transposed
// CHECK-NOT:   ftensor.reduce
// CHECK:       ftensor.output
fuser.program transposed {
  %x = ftensor.input 0 : f32[3, 512, 256]
  %total = ftensor.reduce sum(%x) axes [0] : f32[512, 256]
  ftensor.output %total order [1, 0]
}
