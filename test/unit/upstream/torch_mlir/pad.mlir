#map = affine_map<()[s0] -> (s0 + 3)>
#map1 = affine_map<(d0, d1) -> (d0, d1)>
module {
  func.func @main(%arg0: tensor<?x?xf32>) -> tensor<?x?xf32> {
    %c-2_i64 = arith.constant -2 : i64
    %c0_i64 = arith.constant 0 : i64
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.000000e+00 : f32
    %c-1 = arith.constant -1 : index
    %cst_0 = arith.constant 3.000000e+00 : f32
    %c-2 = arith.constant -2 : index
    %padded = tensor.pad %arg0 low[0, 1] high[0, 2] {
    ^bb0(%arg1: index, %arg2: index):
      tensor.yield %cst_0 : f32
    } : tensor<?x?xf32> to tensor<?x?xf32>
    %dim = tensor.dim %arg0, %c1 : tensor<?x?xf32>
    %0 = affine.apply #map()[%dim]
    %1 = arith.subi %0, %c1 : index
    %dim_1 = tensor.dim %arg0, %c0 : tensor<?x?xf32>
    %2 = tensor.empty(%dim_1, %0) : tensor<?x?xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<?x?xf32>) -> tensor<?x?xf32>
    %4 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%padded : tensor<?x?xf32>) outs(%3 : tensor<?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %20 = linalg.index 0 : index
      %21 = linalg.index 1 : index
      %22 = arith.subi %1, %21 : index
      %extracted = tensor.extract %padded[%20, %22] : tensor<?x?xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x?xf32>
    %5 = arith.index_cast %0 : index to i64
    %6 = arith.addi %5, %c-2_i64 : i64
    %7 = arith.maxsi %6, %c0_i64 : i64
    %8 = arith.minsi %7, %5 : i64
    %9 = arith.index_cast %8 : i64 to index
    %10 = arith.subi %0, %9 : index
    %11 = arith.maxsi %10, %c0 : index
    %extracted_slice = tensor.extract_slice %4[0, %9] [%dim_1, %11] [1, 1] : tensor<?x?xf32> to tensor<?x?xf32>
    %12 = arith.minsi %5, %c0_i64 : i64
    %13 = arith.index_cast %12 : i64 to index
    %14 = arith.addi %0, %c-2 : index
    %15 = arith.cmpi slt, %14, %c0 : index
    %16 = arith.select %15, %c-1, %14 : index
    %17 = arith.minsi %16, %0 : index
    %18 = arith.subi %17, %13 : index
    %19 = arith.maxsi %18, %c0 : index
    %extracted_slice_2 = tensor.extract_slice %4[0, %13] [%dim_1, %19] [1, 1] : tensor<?x?xf32> to tensor<?x?xf32>
    %concat = tensor.concat dim(1) %extracted_slice, %extracted_slice_2 : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
    return %concat : tensor<?x?xf32>
  }
}
