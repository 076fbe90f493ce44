#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<()[s0, s1] -> (s0 + s1)>
module {
  func.func @main(%arg0: tensor<?x?xf32>, %arg1: tensor<?x?xf32>) -> tensor<?x?xf32> {
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %cst = arith.constant 2.000000e+00 : f32
    %c2 = arith.constant 2 : index
    %c1_i64 = arith.constant 1 : i64
    %dim = tensor.dim %arg1, %c0 : tensor<?x?xf32>
    %dim_0 = tensor.dim %arg1, %c1 : tensor<?x?xf32>
    %0 = tensor.empty(%dim, %dim_0) : tensor<?x?xf32>
    %1 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg1 : tensor<?x?xf32>) outs(%0 : tensor<?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.mulf %in, %cst : f32
      linalg.yield %10 : f32
    } -> tensor<?x?xf32>
    %concat = tensor.concat dim(1) %arg0, %1 : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
    %dim_1 = tensor.dim %arg0, %c1 : tensor<?x?xf32>
    %dim_2 = tensor.dim %1, %c1 : tensor<?x?xf32>
    %2 = affine.apply #map1()[%dim_1, %dim_2]
    %3 = arith.index_cast %2 : index to i64
    %4 = arith.minsi %3, %c1_i64 : i64
    %5 = arith.index_cast %4 : i64 to index
    %dim_3 = tensor.dim %arg0, %c0 : tensor<?x?xf32>
    %6 = arith.subi %2, %5 : index
    %7 = arith.addi %6, %c1 : index
    %8 = arith.floordivsi %7, %c2 : index
    %9 = arith.maxsi %8, %c0 : index
    %extracted_slice = tensor.extract_slice %concat[0, %5] [%dim_3, %9] [1, 2] : tensor<?x?xf32> to tensor<?x?xf32>
    return %extracted_slice : tensor<?x?xf32>
  }
}
