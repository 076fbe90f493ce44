// RUN: fuser-opt %s -p pair-operands,remove-dead-code | filecheck %s

// Both halves of each byte, less 8: one subtraction takes off the exponent's 128 and the 8.
// CHECK-LABEL: floop.kernel nibbles
// CHECK:         %weights = floop.alloc : i32[4] register
// CHECK:         %[[WORD:.*]] = fuser.apply join_bytes(
// CHECK:         %[[HIGH:.*]] = fuser.apply rotate_right(%[[WORD]],
// CHECK:         %[[BOTH:.*]] = fuser.apply permute_bytes(%[[WORD]], %[[HIGH]],
// CHECK:         %[[FLOATS:.*]] = fuser.apply masked_xor(%[[BOTH]],
// CHECK:         %[[EXCESS:.*]] = fuser.constant -1022835960 : i32
// CHECK-NEXT:    fuser.apply fma_pairs_bf16(%[[FLOATS]], %{{.*}}, %[[EXCESS]])
// CHECK:         fuser.mma mma.bf16 %weights[0, 1, 2, 3] by %row[0, 2]

// A whole byte does not fit under bfloat16's exponent.
// CHECK-LABEL: floop.kernel bytes
// CHECK:         %weights = floop.alloc : f32[8] register
fuser.program weights {
  %packed = fuser.input 0 : u8[256] global
  %x = fuser.input 1 : bf16[128] global
  %y = fuser.alloc : f32[128] global
  floop.kernel nibbles launch (block.x = 32) {
    %stored = floop.alloc : u8[4] register
    %row = floop.alloc : bf16[4] register
    %sums = floop.alloc : f32[4] register
    %weights = floop.alloc : f32[8] register
    floop.copy %packed[tx*4] to %stored[0] width 4 flat
    floop.copy %x[tx*4] to %row[0] width 4 flat
    floop.for lane < 8 lanes {
      %byte = floop.load %stored[lane div 2] flat : u8
      %mask = fuser.constant 15 : u8
      %four = fuser.constant 4 : u8
      %eight = fuser.constant 8.0 : f32
      %low = fuser.apply bitwise_and(%byte, %mask) : u8
      %high = fuser.apply bitwise_right_shift(%byte, %four) : u8
      %even = fuser.test (lane mod 2 < 1) : bool
      %field = fuser.apply where(%even, %low, %high) : u8
      %float = fuser.apply cast(%field) : f32
      %weight = fuser.apply sub(%float, %eight) : f32
      floop.store %weight to %weights[lane] flat
    }
    fuser.mma mma.bf16 %weights[0, 2, 4, 6] by %row[0, 2] into (%sums) at 0
    floop.copy %sums[0] to %y[tx*4] width 4 flat
  }
  floop.kernel bytes launch (block.x = 32) {
    %stored = floop.alloc : u8[8] register
    %row = floop.alloc : bf16[4] register
    %sums = floop.alloc : f32[4] register
    %weights = floop.alloc : f32[8] register
    floop.copy %packed[tx*8] to %stored[0] width 8 flat
    floop.copy %x[tx*4] to %row[0] width 4 flat
    floop.for lane < 8 lanes {
      %byte = floop.load %stored[lane] flat : u8
      %weight = fuser.apply cast(%byte) : f32
      floop.store %weight to %weights[lane] flat
    }
    fuser.mma mma.bf16 %weights[0, 2, 4, 6] by %row[0, 2] into (%sums) at 0
    floop.copy %sums[0] to %y[tx*4] width 4 flat
  }
  fuser.return (%y)
}
