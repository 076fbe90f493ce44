"""Which of an unscheduled kernel's roots are its product's rows, columns and batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.analysis.iter_domain.structure import Roots
from fusermlir.dialects import iter_domain as fiter


class Sides(NamedTuple):
    """The first operand has the `rows`, and the others have the `columns`."""

    batch: Roots
    rows: Roots
    columns: Roots
    summed: Roots

    def swapped(self) -> Sides:
        return self._replace(rows=self.columns, columns=self.rows)

    def narrowed(self, rows: int, columns: int) -> Sides:
        """With only the last few roots of each side, and the others in the batch."""
        batch = (*self.batch, *self.rows[:-rows], *self.columns[:-columns])
        return Sides(batch, self.rows[-rows:], self.columns[-columns:], self.summed)


def contractions(kernel: fiter.KernelOp) -> list[fiter.ContractOp]:
    return [op for op in kernel.block.ops if isinstance(op, fiter.ContractOp)]


def varies_along(values: Iterable[SSAValue]) -> set[SSAValue]:
    return {a for v in values if isinstance(v.owner, fiter.Stage) for a in kept_axes(v.owner)}


def sides_of(products: Sequence[fiter.ContractOp], last_column: SSAValue | None = None) -> Sides:
    """An operand that is expanded varies along less than its shape says. Any side serves that."""
    first, kept = products[0], kept_axes(products[0])
    left = varies_along(first.inputs[:1])
    right = varies_along(value for each in products for value in each.inputs[1:])
    rows = [root for root in kept if root in left - right]
    columns = [root for root in kept if root in right - left or root is last_column]
    idle = [root for root in kept if root not in left | right and root is not last_column]
    columns += [idle.pop()] if idle and not columns else []
    rows += [idle.pop()] if idle and not rows else []
    batch = tuple(root for root in kept if root not in (*rows, *columns))
    return Sides(batch, tuple(rows), tuple(columns), tuple(a for a in first.axes if a not in kept))


def summed_by(stage: fiter.ContractOp) -> Roots:
    return tuple(axis for axis in stage.axes if fiter.name_of(axis) in stage.over.data)


def leading_to(values: Iterable[SSAValue], stages: Sequence[fiter.Stage]) -> list[fiter.Stage]:
    """Those of `stages` that the values are computed by."""
    found = {value.owner for value in values}
    for stage in reversed(stages):
        found.update(value.owner for value in stage.reads if stage in found)
    return [stage for stage in stages if stage in found]
