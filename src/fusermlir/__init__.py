"""A GPU fusion compiler with nvFuser's Python API."""

from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DataType
from fusermlir.frontend.definition import FusionDefinition
from fusermlir.frontend.handles import Scalar, Tensor, Vector

__all__ = ["DataType", "FusionDefinition", "FusionError", "Scalar", "Tensor", "Vector"]
