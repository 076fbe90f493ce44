"""How a table describes a computation without knowing which level it is built at."""

from typing import Protocol, TypeVar

from fusermlir.scalars.dtypes import Number

V = TypeVar("V")


class Emit(Protocol[V]):
    """Builds values of some kind `V`: tensors, stages, SSA scalars or NumPy arrays."""

    def __call__(self, function: str, *operands: V) -> V:
        """Apply one of `FUNCTIONS`, other than `cast`."""

    def constant(self, value: Number, like: V) -> V:
        """A constant of the dtype of `like`."""
