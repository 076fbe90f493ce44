"""`affine`, for the index arithmetic that MLIR's folders leave."""

from xdsl.dialects import affine

from fusermlir.dialects.upstream.patching import patched


class MaxOp(affine.MinOp):
    name = "affine.max"


AFFINE = patched(affine.Affine, [MaxOp])
