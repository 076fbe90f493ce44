"""What each value is computed from, and so what computing it again would cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import tensor
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.types import Tensor, tensor_of
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.effort import COSTLY, instructions_of
from fusermlir.scalars.functions import FUNCTIONS

# Work on less than this takes no longer than its launch.
SMALL_BYTES = 1 << 20
# Beyond these, a value that another kernel has is written there and read here.
MOST_RECOMPUTED_OPS = 64
MOST_RECOMPUTED_SOURCES = 6


@dataclass(frozen=True)
class Origin:
    """What computing a value from memory and from reductions' results takes."""

    sources: tuple[SSAValue, ...] | None  # None: too many to list
    ops: int
    reduction: Operation | None  # the last one that it depends on
    costly: bool = False


def _is_costly(op: Operation) -> bool:
    if isinstance(op, tensor.GatherOp):
        return True
    if not isinstance(op, tensor.MapOp) or FUNCTIONS[op.function.data].expand is not None:
        return False
    return instructions_of(op.function.data, DType.F32, DType.F32) >= COSTLY


class Origins:
    def __init__(self, order: Mapping[Operation, int], sizes: Sizes) -> None:
        self._order, self._sizes = order, sizes
        self._found: dict[SSAValue, Origin] = {}
        self._bytes: dict[Tensor, int] = {}

    def __getitem__(self, value: SSAValue) -> Origin:
        return self._found[value]

    def bytes_of(self, value: SSAValue) -> int:
        if (kind := tensor_of(value)) not in self._bytes:
            self._bytes[kind] = self._sizes.peek(kind.numel) * kind.dtype.itemsize
        return self._bytes[kind]

    def count(self, value: SSAValue) -> int:
        return self.bytes_of(value) // tensor_of(value).dtype.itemsize

    def note(self, op: Operation, in_memory: bool) -> None:
        """Tell of each op, in order."""
        for result in op.results:
            if isinstance(op, CombiningOp):
                self._found[result] = Origin((result,), 0, op)
            elif in_memory:
                self._found[result] = Origin((result,), 0, None)
            else:
                parts = [self._found[operand] for operand in op.operands]
                sources = tuple(dict.fromkeys(s for part in parts for s in part.sources or ()))
                if len(sources) > MOST_RECOMPUTED_SOURCES:  # scalars and statistics weigh nothing
                    least = max(map(self.bytes_of, sources)) // 64
                    sources = tuple(s for s in sources if self.bytes_of(s) >= least)
                listed = len(sources) <= MOST_RECOMPUTED_SOURCES and all(
                    part.sources is not None for part in parts
                )
                reductions = [part.reduction for part in parts if part.reduction is not None]
                self._found[result] = Origin(
                    sources if listed else None,
                    1 + max((part.ops for part in parts), default=0),
                    max(reductions, key=self._order.__getitem__, default=None),
                    any(part.costly for part in parts) or _is_costly(op),
                )

    def weight(self, value: SSAValue) -> int:
        """A broadcast says no more about where to place than what it was made from."""
        sources = self._found[value].sources
        largest = max(map(self.bytes_of, sources), default=0) if sources is not None else None
        return self.bytes_of(value) if largest is None else largest

    def costs_more(self, value: SSAValue, passes: int) -> bool:
        """Whether recomputing costs more than moving the value's bytes `passes` times."""
        origin = self._found[value]
        if origin.sources is None or origin.ops > MOST_RECOMPUTED_OPS:
            return True
        return sum(map(self.bytes_of, origin.sources)) > passes * self.bytes_of(value)
