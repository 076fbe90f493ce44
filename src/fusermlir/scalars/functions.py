"""The pointwise functions: one row defines one for every level."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusermlir.scalars.dtypes import DType


@dataclass(frozen=True)
class Function:
    arity: int
    # The operands' dtype from the result's, or None where the op states it (`cast`).
    compares: bool = False
    # A composite's definition, `expand(emit, *operands)`; None for a primitive.
    expand: Callable[..., Any] | None = None

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        """For every function but `cast`, whose op states it."""
        return DType.BOOL if self.compares else operands[-1]

    def complaint(self, operands: Sequence[DType], result: DType) -> str | None:
        """What is wrong with these dtypes, if anything."""
        return None if len(operands) == self.arity else f"expects {self.arity} operands"


FUNCTIONS: dict[str, Function] = {
    **{n: Function(1) for n in ("cast", "neg", "exp", "exp_approx", "exp_flush", "rsqrt")},
    **{n: Function(2) for n in ("add", "sub", "mul", "div", "div_approx", "maximum", "minimum")},
    **{n: Function(2) for n in ("bitwise_and", "bitwise_or")},
    **{n: Function(2, True) for n in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{n: Function(3) for n in ("where", "fma")},
}
