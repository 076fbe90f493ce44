#loc1 = loc("linear.py":134:0)
#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0, d1) -> (d1)>
module {
  func.func @main(%arg0: tensor<?x12xf32> loc("linear.py":134:0)) -> tensor<?x7xf32> {
    %c0 = arith.constant 0 : index loc(#loc)
    %cst = arith.constant 0.000000e+00 : f32 loc(#loc1)
    %cst_0 = arith.constant dense_resource<torch_tensor_7_torch.float32> : tensor<7xf32> loc(#loc1)
    %cst_1 = arith.constant dense_resource<torch_tensor_7_12_torch.float32> : tensor<7x12xf32> loc(#loc1)
    %0 = tensor.empty() : tensor<12x7xf32> loc(#loc1)
    %transposed = linalg.transpose ins(%cst_1 : tensor<7x12xf32>) outs(%0 : tensor<12x7xf32>) permutation = [1, 0]  loc(#loc1)
    %dim = tensor.dim %arg0, %c0 : tensor<?x12xf32> loc(#loc1)
    %1 = tensor.empty(%dim) : tensor<?x7xf32> loc(#loc1)
    %2 = linalg.fill ins(%cst : f32) outs(%1 : tensor<?x7xf32>) -> tensor<?x7xf32> loc(#loc1)
    %3 = linalg.matmul ins(%arg0, %transposed : tensor<?x12xf32>, tensor<12x7xf32>) outs(%2 : tensor<?x7xf32>) -> tensor<?x7xf32> loc(#loc1)
    %4 = linalg.generic {indexing_maps = [#map, #map1, #map], iterator_types = ["parallel", "parallel"]} ins(%3, %cst_0 : tensor<?x7xf32>, tensor<7xf32>) outs(%1 : tensor<?x7xf32>) {
    ^bb0(%in: f32 loc("linear.py":134:0), %in_2: f32 loc("linear.py":134:0), %out: f32 loc("linear.py":134:0)):
      %5 = arith.addf %in, %in_2 : f32 loc(#loc1)
      linalg.yield %5 : f32 loc(#loc1)
    } -> tensor<?x7xf32> loc(#loc1)
    return %4 : tensor<?x7xf32> loc(#loc1)
  } loc(#loc1)
} loc(#loc)
#loc = loc(unknown)

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_7_torch.float32: "0x0400000000000000A46A573FB7C7683FC381103ECFBD41BF107C75BF8C0F8FBE",
      torch_tensor_7_12_torch.float32: "0x0400000000000000A46A573FB7C7683FC381103ECFBD41BF107C75BF8C0F8FBE4630283F95467D3F3201D33EF8440BBF5CFF7FBFD85C09BF2220D73E72987D3F4479263F106893BE251E76BFB34040BF6979193EC8B6693F102F563F150511BCE7A158BFFCD367BF388707BE0837433F0ED5743F2AB48A3EE9E329BFA4EF7CBF06DECEBE4D2A0D3F39FA7F3FF771073FC23ADBBE38E57DBFEABE24BF9FBD973E4BBB763FBCBF3E3FFB6D22BE28A16ABF31EF54BFA103913CD0D4593F9ADB663FE813FD3D56AC44BF222974BFFF5586BE24942B3FA0937C3FB4B6CA3ECD0C0FBFF4EF7FBF5E8405BFFD50DF3EE72C7E3F4301233F23109CBE7F5377BFF23A3DBF4B5F2B3ED4866B3F0BAB533FCE81D9BC5B035BBF97DE65BF4D14EBBDB31D463F5178733F23F5813EED402DBF8C327CBF518BC6BE6EEC103F8EE07F3F1894033FBC62E3BE7D6F7EBF574021BF865FA03EBCE6773F"
    }
  }
#-}
