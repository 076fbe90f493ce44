"""How each fused torch op is written in `ftensor`. Importing a family adds it to the table."""

from fusermlir.torch.lower import (  # noqa: F401
    adaptive_pooling,
    arithmetic,
    borders,
    complex_numbers,
    diagonals,
    grid_sampling,
    indexing,
    interpolation,
    movement,
    pointwise,
    pooling,
    products,
    random,
    reductions,
    sorting,
)
from fusermlir.torch.lower.table import Lowering, built_in_lowering, lowering_of

__all__ = ["Lowering", "built_in_lowering", "lowering_of"]
