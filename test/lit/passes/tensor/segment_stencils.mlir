// RUN: fuser-opt %s --split-input-file -p segment | filecheck %s

// A costly value that each point needs at four places is stored once.
// CHECK-LABEL: fuser.program costly
// CHECK:         ftensor.segment
// CHECK:         ftensor.segment
fuser.program costly {
  %x = ftensor.input 0 : f32[4099, 4096]
  %s = ftensor.map tan(%x) : f32[4099, 4096]
  %a = ftensor.slice %s start [0, 0] step [1, 1] : f32[4096, 4096]
  %b = ftensor.slice %s start [1, 0] step [1, 1] : f32[4096, 4096]
  %c = ftensor.slice %s start [2, 0] step [1, 1] : f32[4096, 4096]
  %d = ftensor.slice %s start [3, 0] step [1, 1] : f32[4096, 4096]
  %y = ftensor.map addcmul(%a, %b, %c, %d) : f32[4096, 4096]
  ftensor.output %y
}

// -----

// CHECK-LABEL: fuser.program cheap
// CHECK:         ftensor.segment
// CHECK-NOT:     ftensor.segment
fuser.program cheap {
  %x = ftensor.input 0 : f32[4099, 4096]
  %s = ftensor.map abs(%x) : f32[4099, 4096]
  %a = ftensor.slice %s start [0, 0] step [1, 1] : f32[4096, 4096]
  %b = ftensor.slice %s start [1, 0] step [1, 1] : f32[4096, 4096]
  %c = ftensor.slice %s start [2, 0] step [1, 1] : f32[4096, 4096]
  %d = ftensor.slice %s start [3, 0] step [1, 1] : f32[4096, 4096]
  %y = ftensor.map addcmul(%a, %b, %c, %d) : f32[4096, 4096]
  ftensor.output %y
}
