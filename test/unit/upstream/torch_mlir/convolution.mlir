#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
module {
  func.func @main(%arg0: tensor<2x3x6x6xf32>) -> tensor<2x4x3x3xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense_resource<torch_tensor_4_3_3_3_torch.float32> : tensor<4x3x3x3xf32>
    %cst_2 = arith.constant dense_resource<torch_tensor_4_torch.float32> : tensor<4xf32>
    %padded = tensor.pad %arg0 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg1: index, %arg2: index, %arg3: index, %arg4: index):
      tensor.yield %cst : f32
    } : tensor<2x3x6x6xf32> to tensor<2x3x8x8xf32>
    %0 = tensor.empty() : tensor<2x4x6x6xf32>
    %broadcasted = linalg.broadcast ins(%cst_2 : tensor<4xf32>) outs(%0 : tensor<2x4x6x6xf32>) dimensions = [0, 2, 3] 
    %1 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%padded, %cst_1 : tensor<2x3x8x8xf32>, tensor<4x3x3x3xf32>) outs(%broadcasted : tensor<2x4x6x6xf32>) -> tensor<2x4x6x6xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%1 : tensor<2x4x6x6xf32>) outs(%0 : tensor<2x4x6x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %7 = arith.cmpf ugt, %in, %cst : f32
      %8 = arith.select %7, %in, %cst : f32
      linalg.yield %8 : f32
    } -> tensor<2x4x6x6xf32>
    %3 = tensor.empty() : tensor<2x4x3x3xf32>
    %4 = linalg.fill ins(%cst_0 : f32) outs(%3 : tensor<2x4x3x3xf32>) -> tensor<2x4x3x3xf32>
    %5 = tensor.empty() : tensor<2x2xf32>
    %6 = linalg.pooling_nchw_max {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%2, %5 : tensor<2x4x6x6xf32>, tensor<2x2xf32>) outs(%4 : tensor<2x4x3x3xf32>) -> tensor<2x4x3x3xf32>
    return %6 : tensor<2x4x3x3xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_4_3_3_3_torch.float32: "0x0400000000000000A46A573FB7C7683FC381103ECFBD41BF107C75BF8C0F8FBE4630283F95467D3F3201D33EF8440BBF5CFF7FBFD85C09BF2220D73E72987D3F4479263F106893BE251E76BFB34040BF6979193EC8B6693F102F563F150511BCE7A158BFFCD367BF388707BE0837433F0ED5743F2AB48A3EE9E329BFA4EF7CBF06DECEBE4D2A0D3F39FA7F3FF771073FC23ADBBE38E57DBFEABE24BF9FBD973E4BBB763FBCBF3E3FFB6D22BE28A16ABF31EF54BFA103913CD0D4593F9ADB663FE813FD3D56AC44BF222974BFFF5586BE24942B3FA0937C3FB4B6CA3ECD0C0FBFF4EF7FBF5E8405BFFD50DF3EE72C7E3F4301233F23109CBE7F5377BFF23A3DBF4B5F2B3ED4866B3F0BAB533FCE81D9BC5B035BBF97DE65BF4D14EBBDB31D463F5178733F23F5813EED402DBF8C327CBF518BC6BE6EEC103F8EE07F3F1894033FBC62E3BE7D6F7EBF574021BF865FA03EBCE6773F5CB23B3F2B4D34BEC6676CBFA76252BFD0FD103D822D5C3FF7DC643FFB0FD93D178B47BF9EC272BF56237BBE3DEA2E3F68CC7B3FF25BC23E28C912BF05CC7FBF2EA101BFED6FE73EF8AC7E3F2F7C1F3FB1ABA4BE007578BF03263ABF6D373D3E",
      torch_tensor_4_torch.float32: "0x0400000000000000A46A573FB7C7683FC381103E"
    }
  }
#-}
