// RUN: fuser-opt %s --split-input-file -p segment | filecheck %s

// One kernel over a piece's shape writes both, and reads %x once.
// CHECK-LABEL: fuser.program costly
// CHECK-COUNT-2: fuser.view %y
// CHECK:         ftensor.segment
// CHECK-NOT:     ftensor.cat
// CHECK-NOT:     ftensor.segment
fuser.program costly {
  %x = ftensor.input 0 : f32[8192, 1024]
  %a = ftensor.map sin(%x) : f32[8192, 1024]
  %b = ftensor.map cos(%x) : f32[8192, 1024]
  %both = ftensor.cat (%a, %b) axis 1 : f32[8192, 2048]
  %y = ftensor.map cast(%both) : bf16[8192, 2048]
  ftensor.output %y
}

// -----

// Pieces of a few bytes would be stored across memory.
// CHECK-LABEL: fuser.program narrow
// CHECK:         ftensor.cat
fuser.program narrow {
  %x = ftensor.input 0 : f32[2097152, 3]
  %a = ftensor.map sin(%x) : f32[2097152, 3]
  %b = ftensor.map cos(%x) : f32[2097152, 3]
  %both = ftensor.cat (%a, %b) axis 1 : f32[2097152, 6]
  ftensor.output %both
}
