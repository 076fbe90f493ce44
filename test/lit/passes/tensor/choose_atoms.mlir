// RUN: fuser-opt %s --split-input-file -p choose-atoms | filecheck %s --check-prefixes CHECK,GROUPS
// RUN: fuser-opt %s --split-input-file -p 'choose-atoms{portable=true}' | filecheck %s --check-prefixes CHECK,WARPS

// Tiles are copied from memory, so a computed operand is stored first.
// CHECK-LABEL: fuser.program tiled
// CHECK:         %[[STORED:.*]] = ftensor.cut %rounded
// GROUPS:        ftensor.contract sum(%a, %[[STORED]]) axes [2] atom wgmma.bf16 :
// WARPS:         ftensor.contract sum(%a, %[[STORED]]) axes [2] atom mma.bf16 :
fuser.program tiled {
  %a = ftensor.input 0 : bf16[512, 1, 256]
  %b = ftensor.input 1 : i8[1, 512, 256]
  %rounded = ftensor.map cast(%b) : bf16[1, 512, 256]
  %c = ftensor.contract sum(%a, %rounded) axes [2] : bf16[512, 512]
  ftensor.output %c
}

// -----

// CHECK-LABEL: fuser.program few_rows
// CHECK-NOT:     ftensor.cut
// CHECK:         ftensor.contract sum(%a, %rounded) axes [2] atom mma.bf16 streamed
fuser.program few_rows {
  %a = ftensor.input 0 : bf16[32, 1, 256]
  %b = ftensor.input 1 : i8[1, 512, 256]
  %rounded = ftensor.map cast(%b) : bf16[1, 512, 256]
  %c = ftensor.contract sum(%a, %rounded) axes [2] : bf16[32, 512]
  ftensor.output %c
}

// -----

// CHECK-LABEL: fuser.program few_tiles
// CHECK:         %[[PARTS:.*]] = ftensor.contract sum(%{{.*}}) axes [3] atom {{.*}} : f32[{{[0-9]+}}, 64, 64]
// CHECK:         %[[STORED:.*]] = ftensor.cut %[[PARTS]]
// CHECK:         ftensor.reduce sum(%[[STORED]]) axes [0] : f32[64, 64]
fuser.program few_tiles {
  %a = ftensor.input 0 : f16[64, 1, 65536]
  %b = ftensor.input 1 : f16[1, 64, 65536]
  %c = ftensor.contract sum(%a, %b) axes [2] : f16[64, 64]
  ftensor.output %c
}

// -----

// CHECK-LABEL: fuser.program float32
// CHECK:         ftensor.map mul(%a, %b)
// CHECK:         %exact = ftensor.reduce sum
// CHECK:         %rough = ftensor.contract sum(%a, %b) axes [2] atom {{(wg)?}}mma.tf32
fuser.program float32 {
  %a = ftensor.input 0 : f32[512, 1, 64]
  %b = ftensor.input 1 : f32[1, 512, 64]
  %exact = ftensor.contract sum(%a, %b) axes [2] : f32[512, 512]
  %rough = ftensor.contract sum(%a, %b) axes [2] rough : f32[512, 512]
  ftensor.output %exact
  ftensor.output %rough
}

// -----

// A warpgroup keeps too few bits of a sum of FP8, unless that is allowed.
// CHECK-LABEL: fuser.program fp8
// CHECK:         %exact = {{.*}} atom mma.e4m3.e5m2
// GROUPS:        %rough = {{.*}} atom wgmma.e4m3.e5m2
fuser.program fp8 {
  %a = ftensor.input 0 : f8e4m3[512, 1, 64]
  %b = ftensor.input 1 : f8e5m2[1, 512, 64]
  %exact = ftensor.contract sum(%a, %b) axes [2] : f32[512, 512]
  %rough = ftensor.contract sum(%a, %b) axes [2] rough : f32[512, 512]
  ftensor.output %exact
  ftensor.output %rough
}

// -----

// Halves that meet become two products, which `segment` gives one kernel.
// CHECK-LABEL: fuser.program packed_gate
// CHECK-COUNT-2: ftensor.contract {{.*}} : bf16[4096, 1024]
fuser.program packed_gate {
  %x = ftensor.input 0 : bf16[4096, 1, 512]
  %w = ftensor.input 1 : bf16[1, 2048, 512]
  %y = ftensor.contract sum(%x, %w) axes [2] : bf16[4096, 2048]
  %gate = ftensor.slice %y start [0, 0] step [1, 1] : bf16[4096, 1024]
  %up = ftensor.slice %y start [0, 1024] step [1, 1] : bf16[4096, 1024]
  %a = ftensor.map cast(%gate) : f32[4096, 1024]
  %b = ftensor.map cast(%up) : f32[4096, 1024]
  %z = ftensor.map mul(%a, %b) : f32[4096, 1024]
  ftensor.output %z
}
