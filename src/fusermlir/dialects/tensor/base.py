"""What tensor ops demand of sizes that may be known only at run time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.dialects.base import Op
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.index import Condition, Expr


class Requirement(NamedTuple):
    """A condition on sizes. `complaint` has a `{}` for each of `figures`."""

    condition: Condition
    complaint: str
    figures: tuple[Expr, ...] = ()


class TensorOp(Op):
    def stretches(self) -> Iterable[tuple[Expr, Expr]]:
        """Pairs (an operand's extent, the extent it is used at): equal, or the first is 1."""
        return ()

    def requirements(self) -> Iterable[Requirement]:
        """What else must hold. `concretize-broadcasts` checks both against the arguments."""
        return ()

    def verify_sizes(self) -> None:
        """Refuse what is wrong whatever the symbols stand for."""
        for have, need in self.stretches():
            if not have.terms and not need.terms:
                self.expect(have.offset in (1, need.offset), f"cannot stretch {have} to {need}")
        for condition, complaint, figures in self.requirements():
            # With symbols among the figures, a call's own sizes make the clearer complaint.
            if not condition.variables and not any(figure.terms for figure in figures):
                self.expect(condition.evaluate({}), complaint.format(*figures))

    def verify_rank(self, value: SSAValue, rank: int, what: str) -> None:
        found = len(shape_of(value))
        self.expect(found == rank, f"{what} must have rank {rank}, got {found}")

    def verify_shape(self, value: SSAValue, shape: Sequence[Expr]) -> None:
        """Symbolic extents may be spelled in several ways, so only numbers are compared."""
        found = shape_of(value)
        agree = len(found) == len(shape) and all(
            not (a - b).constant for a, b in zip(found, shape, strict=True)
        )
        self.expect(agree, f"expected shape {list(shape)}, got {list(found)}")

    def verify_same_dtype(self, *values: SSAValue) -> None:
        dtypes = [str(dtype) for dtype in dict.fromkeys(map(dtype_of, values))]
        self.expect(len(dtypes) == 1, f"expected one dtype, got {' and '.join(dtypes)}")

    def verify_stretchable(self, values: Iterable[SSAValue], rank: int) -> None:
        for value in values:
            if shape_of(value):
                self.verify_rank(value, rank, "an operand that is no scalar")


def stretched(values: Iterable[SSAValue], shape: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """`stretches` of operands that have rank 0 or the rank of `shape`."""
    for value in values:
        yield from zip(shape_of(value), shape, strict=False)
