// RUN: fuser-opt %s -p convert-linalg-to-ftensor --split-input-file | filecheck %s

// CHECK-LABEL: fuser.program add_bias
// CHECK-NEXT: %x = ftensor.input 0 : f32[4, 8]
// CHECK-NEXT: %bias = ftensor.input 1 : f32[8]
// CHECK: %rows = ftensor.broadcast {{.*}} : f32[4, 8]
// CHECK-NEXT: %y = ftensor.map add(%x, %rows) : f32[4, 8]
// CHECK-NEXT: ftensor.output %y order [0, 1]
func.func @add_bias(%x: tensor<4x8xf32>, %bias: tensor<8xf32>) -> tensor<4x8xf32> {
  %empty = tensor.empty() : tensor<4x8xf32>
  %rows = linalg.broadcast ins(%bias : tensor<8xf32>) outs(%empty : tensor<4x8xf32>) dimensions = [0]
  %y = linalg.add ins(%x, %rows : tensor<4x8xf32>, tensor<4x8xf32>) outs(%empty : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// An output that starts from the identity leaves nothing to add.
// CHECK-LABEL: fuser.program row_sum sizes (arg0_0 = 64, arg0_1 = 1000) target sm_80
// CHECK-NEXT: %x = ftensor.input 0 : f32[arg0_0, arg0_1]
// CHECK-NEXT: %sum = ftensor.reduce sum(%x) axes [1] : f32[arg0_0]
// CHECK-NEXT: ftensor.output %sum
func.func @row_sum(%x: tensor<?x?xf32>) -> tensor<?xf32> attributes {fuser.sizes = {arg0_1 = 1000}, fuser.target = "sm_80"} {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %m = tensor.dim %x, %c0 : tensor<?x?xf32>
  %empty = tensor.empty(%m) : tensor<?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?xf32>) -> tensor<?xf32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<?x?xf32>) outs(%zeros : tensor<?xf32>) dimensions = [1]
  return %sum : tensor<?xf32>
}

// -----

// The example's size is moved until the assertion holds.
// CHECK-LABEL: fuser.program asserted sizes (arg0_0 = 100)
// CHECK: ftensor.require (arg0_0 >= 100) "too short
// CHECK-NEXT: %y = ftensor.map exp(%x)
func.func @asserted(%x: tensor<?xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %c100 = arith.constant 100 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %is_long = arith.cmpi sge, %n, %c100 : index
  cf.assert %is_long, "too short"
  %y = math.exp %x : tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

// CHECK-LABEL: fuser.program product
// CHECK: %y = ftensor.library matmul({{.*}}) : f32[4, 6]
// CHECK-NEXT: ftensor.output %y
func.func @product(%x: tensor<4x8xf32>, %w: tensor<8x6xf32>) -> tensor<4x6xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4x6xf32>
  %y = linalg.matmul ins(%x, %w : tensor<4x8xf32>, tensor<8x6xf32>) outs(%zeros : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}

// -----

// CHECK: fuser.constants = {weighted = [dense<[0, 1, 2, {{.*}}, 32]> : tensor<33xi8>]}
// CHECK-NEXT: fuser.program weighted
// CHECK-NEXT: %x = ftensor.input 0 : i8[33]
// CHECK-NEXT: %w = ftensor.input 1 : i8[33]
func.func @weighted(%x: tensor<33xi8>) -> tensor<33xi8> {
  %w = arith.constant dense_resource<counting> : tensor<33xi8>
  %y = arith.muli %x, %w : tensor<33xi8>
  return %y : tensor<33xi8>
}
{-# dialect_resources: { builtin: {
  counting: "0x01000000000102030405060708090A0B0C0D0E0F101112131415161718191A1B1C1D1E1F20"
} } #-}

// -----

// CHECK-LABEL: fuser.program already_ours
// CHECK-NEXT: %x = ftensor.input 0 : f32[4]
// CHECK-NEXT: ftensor.output %x
fuser.program already_ours {
  %x = ftensor.input 0 : f32[4]
  ftensor.output %x
}
