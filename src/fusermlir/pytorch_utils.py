"""Converting dtypes, under the names that nvFuser's clients import."""

from fusermlir.frontend.data_types import DATA_TYPES, DataType, data_type_of, type_of_number
from fusermlir.scalars.dtypes import Number


def python_scalar_to_nvfuser_dtype(number: Number) -> DataType:
    return DATA_TYPES[type_of_number(number)]


def torch_dtype_to_nvfuser_dtype(dtype: object) -> DataType:
    """Of a `torch.dtype`, or of `bool`, `int`, `float` or `complex`."""
    for number in (False, 0, 0.0, 0j):
        if dtype is type(number):
            return python_scalar_to_nvfuser_dtype(number)
    return data_type_of(dtype)
