// RUN: fuser-opt %s --split-input-file -p analyze-vectorization | filecheck %s

// Each access has its own width: an awkward one narrows no other.
// CHECK-LABEL: fiter.kernel widths
// CHECK:         %whole = {{.*}} in %all width 4{{$}}
// CHECK-NEXT:    %halves = {{.*}} in %all width 8{{$}}
// CHECK-NEXT:    %shifted_by_two = {{.*}} in %all windowed{{$}}
// CHECK-NEXT:    %shifted_by_one = {{.*}} in %all windowed{{$}}
// CHECK-NEXT:    %strided = {{.*}} in %all windowed{{$}}
// CHECK-NEXT:    %backwards = {{.*}} in %all windowed{{$}}
// CHECK-NEXT:    %misaligned = {{.*}} in %all width 2{{$}}
// CHECK-NEXT:    %odd_pitch = {{.*}} in %all{{$}}
// CHECK-NEXT:    %outer_pad = {{.*}} in %all width 4{{$}}
// CHECK-NEXT:    %inner_pad = {{.*}} in %all width 4{{$}}
// CHECK-NEXT:    %odd_pad = {{.*}} in %all windowed{{$}}
// CHECK-NEXT:    %inside_the_lanes = {{.*}} in %all at 1{{$}}
// CHECK-NEXT:    fiter.store {{.*}} in %all width 4{{$}}
// CHECK-NEXT:    fiter.store {{.*}} accumulate in %all width 4{{$}}
fuser.program widths {
  %x = fuser.input 0 : f32[4, 512] global
  %h = fuser.input 1 : bf16[4, 256] global
  %loose = fuser.input 2 : f32[4, 256] global align 8
  %odd = fuser.input 3 : f32[4, 257] global
  %x0 = fuser.input 4 : f32[4, 512] global
  %x1 = fuser.input 5 : f32[4, 512] global
  %x2 = fuser.input 6 : f32[4, 512] global
  %x3 = fuser.input 7 : f32[4, 512] global
  %x4 = fuser.input 8 : f32[4, 512] global
  %x5 = fuser.input 9 : f32[4, 512] global
  %x6 = fuser.input 10 : f32[4, 512] global
  %y = fuser.alloc : f32[4, 256] global
  fiter.kernel widths by hand {
    %row = fiter.axis 4
    %col = fiter.axis 256
    %chunk, %part = fiter.split %col by 8
    %b = fiter.parallelize %row grid.x
    %t = fiter.parallelize %chunk block.x
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%b, %t, %v)
    %whole = fiter.load %x[row, col] in %all
    %halves = fiter.load %h[row, col] in %all
    %shifted_by_two = fiter.load %x0[row, col + 2] in %all
    %shifted_by_one = fiter.load %x1[row, col + 1] in %all
    %strided = fiter.load %x2[row, col*2] in %all
    %backwards = fiter.load %x3[row, 255 - col] in %all
    %misaligned = fiter.load %loose[row, col] in %all
    %odd_pitch = fiter.load %odd[row, col] in %all
    %outer_pad = fiter.load %x4[row - 1, col] if (row >= 1) in %all
    %inner_pad = fiter.load %x5[row, col - 4] if (col >= 4) in %all
    %odd_pad = fiter.load %x6[row, col] if (col < 101) in %all
    %inside_the_lanes = fiter.load %x[row, col] in %all at 1
    fiter.store %whole to %y[row, col] in %all
    fiter.store %whole to %y[row, col] accumulate in %all
  }
}

// -----

// Loads that lie near each other pick from the same aligned chunks.
// CHECK-LABEL: fiter.kernel neighbours
// CHECK:         %here = {{.*}} windowed
// CHECK-NEXT:    %next = {{.*}} windowed
fuser.program neighbours {
  %x = fuser.input 0 : f32[4, 512] global
  %y = fuser.alloc : f32[4, 256] global
  fiter.kernel neighbours by hand {
    %row = fiter.axis 4
    %col = fiter.axis 256
    %chunk, %part = fiter.split %col by 8
    %b = fiter.parallelize %row grid.x
    %t = fiter.parallelize %chunk block.x
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%b, %t, %v)
    %here = fiter.load %x[row, col] in %all
    %next = fiter.load %x[row, col + 1] in %all
    %step = fiter.map sub(%next, %here) in %all : f32
    fiter.store %step to %y[row, col] in %all
  }
}

// -----

// Only what the program assumes of a size counts, not its example.
// CHECK-LABEL: fiter.kernel divisible
// CHECK:         fiter.load {{.*}} in %all width 4{{$}}
// CHECK-NEXT:    fiter.store {{.*}} in %all{{$}}
// CHECK-LABEL: fiter.kernel any_length
// CHECK:         fiter.load {{.*}} in %all width 4 ragged{{$}}
fuser.program symbolic sizes (m = 64, n = 64) assume (m mod 4 == 0, n >= m) {
  %x = fuser.input 0 : f32[2, m] global
  %y = fuser.input 1 : f32[2, n] global
  fiter.kernel divisible by hand {
    %col = fiter.axis m
    %chunk, %part = fiter.split %col by 4
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%chunk, %v)
    %a = fiter.load %x[1, col] in %all
    fiter.store %a to %y[1, col] in %all
  }
  fiter.kernel any_length by hand {
    %col = fiter.axis n
    %chunk, %part = fiter.split %col by 4
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%chunk, %v)
    %a = fiter.load %y[0, col] in %all
  }
}

// -----

// A resize lines rows of odd pitch up with memory, and leaves ragged ends.
// CHECK-LABEL: fiter.kernel lined_up
// CHECK:         fiter.load {{.*}} in %all width 4 ragged{{$}}
fuser.program lined_up {
  %x = fuser.input 0 : f32[4, 125] global
  fiter.kernel lined_up by hand {
    %row = fiter.axis 4
    %col = fiter.axis 125
    %aligned = fiter.resize %col left (row*125) mod 4 extent 128
    %chunk, %part = fiter.split %aligned by 4
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%row, %chunk, %v)
    %a = fiter.load %x[row, col] in %all
  }
}

// -----

// Eight narrow elements that start between aligned addresses come from the two chunks around them.
// CHECK-LABEL: fiter.kernel skewed
// CHECK:         %shifted = {{.*}} in %all width 8 skewed{{$}}
// CHECK-NEXT:    %strided = {{.*}} in %all{{$}}
// CHECK-NEXT:    fiter.store {{.*}} in %all{{$}}
fuser.program skewed sizes (n = 3) assume (n < 200) {
  %x = fuser.input 0 : bf16[1024] global
  %y = fuser.alloc : bf16[512] global
  fiter.kernel skewed by hand {
    %i = fiter.axis 256
    %chunk, %part = fiter.split %i by 8
    %t = fiter.parallelize %chunk block.x
    %v = fiter.parallelize %part lanes
    %all = fiter.nest (%t, %v)
    %shifted = fiter.load %x[i + n] in %all
    %strided = fiter.load %x[i*2 + n] in %all
    fiter.store %shifted to %y[i + 3] in %all
  }
}
