// RUN: fuser-opt %s --split-input-file -p nest-reductions | filecheck %s

// The total is the sum of the row sums, which are there already.
// CHECK-LABEL: fuser.program shared
// CHECK:       %rows = ftensor.reduce sum(%x) axes [1] : f32[6, 64]
// CHECK-NEXT:  %total = ftensor.reduce sum(%rows) axes [0, 1] : f32[]
fuser.program shared {
  %x = ftensor.input 0 : f32[6, 32, 64]
  %rows = ftensor.reduce sum(%x) axes [1] : f32[6, 64]
  %total = ftensor.reduce sum(%x) axes [0, 1, 2] : f32[]
  ftensor.output %rows
  ftensor.output %total
}

// -----

// A result that meets the whole tensor again needs a second pass in any case.
// CHECK-LABEL: fuser.program reused
// CHECK:       %top = ftensor.reduce max(%x) axes [0, 1] : f32[]
fuser.program reused {
  %x = ftensor.input 0 : f32[6, 32]
  %top = ftensor.reduce max(%x) axes [0, 1] : f32[]
  %below = ftensor.map sub(%x, %top) : f32[6, 32]
  %rows = ftensor.reduce sum(%below) axes [1] : f32[6]
  ftensor.output %rows
}
