"""`define_function`: a pointwise function of the user's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusermlir.errors import FusionError
from fusermlir.frontend.handles import Handle, Operand
from fusermlir.frontend.ops import Operators
from fusermlir.scalars import defined
from fusermlir.scalars.functions import FUNCTIONS


@dataclass(frozen=True)
class DefinedFunction:
    """Call it on the tensors, scalars and numbers of a fusion."""

    name: str
    cuda: str

    def __call__(self, *operands: Operand, **naming: str) -> Any:
        ops: Any = next((x._ops for x in operands if isinstance(x, Handle)), None)
        if ops is None:
            found = ", ".join(type(x).__name__ for x in operands) or "nothing"
            raise TypeError(f"{self.name} needs a Tensor or a Scalar of a fusion, got {found}")
        return ops.apply(self, operands, **naming)

    def __reduce__(self) -> tuple[Any, ...]:
        """As Python's own functions are, it is pickled by name."""
        return _defined_alike, (self.name, self.cuda)


def _defined_alike(name: str, cuda: str) -> DefinedFunction:
    row = FUNCTIONS.get(name)
    if row is None or row.template != cuda:
        found = "is not defined" if row is None else f"is defined as {row.template!r}"
        raise FusionError(f"this needs define_function({name!r}, cuda={cuda!r}), but it {found}")
    return DefinedFunction(name, cuda)


def define_function(
    name: str, numpy: Callable[..., Any] | None = None, cuda: str = ""
) -> DefinedFunction:
    """A pointwise function of floats, known from now on to the evaluator, simulator and emitter.

    `numpy` computes it on arrays; without that it runs only on a GPU. `cuda` is an expression of
    the operands `{0}`, `{1}`, ..., in which `{T}` is their type and `{f}` the `f` of `fabsf`.
    """
    if not isinstance(name, str) or not isinstance(cuda, str):
        raise TypeError(f"a function's name and `cuda` must be strings, got {name!r} and {cuda!r}")
    if numpy is not None and not callable(numpy):
        raise TypeError(f"`numpy` must be a function of arrays, got {numpy!r}")
    try:
        if not name.startswith("_") and callable(getattr(Operators, name, None)):
            raise FusionError("that is a built-in function")
        defined.define(name, numpy, cuda)
    except FusionError as error:
        raise FusionError(f"cannot define {name!r}: {error}") from None
    return DefinedFunction(name, FUNCTIONS[name].template)
