"""`Sizes`, under the name by which passes outside this package know it."""

from fusermlir.analysis.sizes import Sizes

__all__ = ["Sizes"]
