// RUN: fuser-opt %s -p convert-linalg-to-ftensor --split-input-file --verify-diagnostics

func.func @unknown_op(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{tm_tensor.scan is not registered}}
  %y = tm_tensor.scan dimension(0) inclusive(true) ins(%x : tensor<4xf32>)
  return %y : tensor<4xf32>
}

// -----

func.func @loop(%n: index) {
  // expected-error @below {{scf.for}}
  scf.for %i = %n to %n step %n {
  }
  return
}

// -----

func.func @bare_result_type(%n: index, %x: f32) -> f32 {
  // expected-error @below {{scf.for: this op is not supported}}
  %y = scf.for %i = %n to %n step %n iter_args(%a = %x) -> f32 {
    scf.yield %a : f32
  }
  return %y : f32
}

// -----

func.func @bit_count(%x: tensor<4xi32>) -> tensor<4xi32> {
  // expected-error @below {{math.ctpop: this op is not supported}}
  %y = math.ctpop %x : tensor<4xi32>
  return %y : tensor<4xi32>
}

// -----

// expected-error @below {{func.func: the type memref<4xf32> is not supported}}
func.func @buffers(%x: memref<4xf32>) {
  return
}

// -----

// expected-error @below {{the type tensor<*xf32> is not supported}}
func.func @unranked(%x: tensor<*xf32>) -> tensor<*xf32> {
  return %x : tensor<*xf32>
}

// -----

func.func @recurrence(%x: tensor<4xf32>, %start: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{linalg.reduce: output 0 is reduced in a way that is not supported}}
  %y = linalg.reduce ins(%x : tensor<4xf32>) outs(%start : tensor<f32>) dimensions = [0] (%v: f32, %so_far: f32) {
    %scaled = arith.mulf %so_far, %v : f32
    %next = arith.addf %scaled, %v : f32
    linalg.yield %next : f32
  }
  return %y : tensor<f32>
}

// -----

func.func @extent_from_data(%x: tensor<index>) -> tensor<?xf32> {
  %n = tensor.extract %x[] : tensor<index>
  // expected-error @below {{tensor.empty: an extent must follow from the arguments' sizes}}
  %y = tensor.empty(%n) : tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

func.func @mismatch(%x: tensor<4xf32>, %y: tensor<1xf32>) -> tensor<4xf32> {
  // expected-error @below {{linalg.add: an operand has extent 1 on axis 0, where another has 4}}
  %z = linalg.add ins(%x, %y : tensor<4xf32>, tensor<1xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  return %z : tensor<4xf32>
}

// -----

func.func @elided() -> tensor<4xf32> {
  // expected-error @below {{arith.constant: the data of this constant is not in the file}}
  %w = arith.constant dense_resource<__elided__> : tensor<4xf32>
  return %w : tensor<4xf32>
}

// -----

func.func @endless(%x: f32) -> f32 {
  // expected-error @below {{func.call: @endless calls itself}}
  %y = call @endless(%x) : (f32) -> f32
  return %y : f32
}

// -----

func.func @branches(%x: f32) -> f32 {
  // expected-error @below {{cf.br: a function must be one block}}
  cf.br ^end
^end:
  return %x : f32
}

// -----

func.func @rounding(%x: tensor<4xf32>) -> tensor<4xf16> {
  // expected-error @below {{arith.truncf: only the rounding to_nearest_even is supported}}
  %y = arith.truncf %x downward : tensor<4xf32> to tensor<4xf16>
  return %y : tensor<4xf16>
}

// -----

// expected-error @below {{fuser.sizes gives integers to its sizes (arg0_0), got n}}
func.func @unknown_size(%x: tensor<?xf32>) -> tensor<?xf32> attributes {fuser.sizes = {n = 4}} {
  return %x : tensor<?xf32>
}
