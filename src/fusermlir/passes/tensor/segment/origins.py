"""What each value is computed from, and so what computing it again would cost."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.cost import streamed
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import tensor
from fusermlir.dialects.target import Target
from fusermlir.dialects.tensor.compute import AlongOp, CombiningOp
from fusermlir.dialects.types import Tensor, dtype_of, tensor_of
from fusermlir.passes.editing.rules import view_base
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.effort import COSTLY, instructions_of
from fusermlir.scalars.functions import FUNCTIONS

# Work on less than this takes no longer than its launch.
SMALL_BYTES = 1 << 20
# Beyond these, a value that another kernel has is written there and read here.
MOST_RECOMPUTED_OPS = 96
MOST_RECOMPUTED_SOURCES = 6
_FEW_COPIES, _MOST_COPIES = 12, 49  # as of windows of 3 x 3 and 7 x 7
_LOAD = 3  # instructions for an element, with its guard
_NOTICEABLE = 1.05


@dataclass(frozen=True)
class Origin:
    """What computing a value from memory and from reductions' results takes."""

    sources: tuple[SSAValue, ...] | None  # None: too many to list
    ops: frozenset[Operation] | None  # that do arithmetic; None: too many
    reduction: Operation | None  # the last one that it depends on
    costly: bool = False
    is_scores: bool = False  # it follows from a dot, so only a chain can compute it


def _instructions(op: Operation) -> float:
    """For each element."""
    if not isinstance(op, tensor.MapOp):
        return COSTLY
    return instructions_of(op.function.data, dtype_of(op.operands[-1]), dtype_of(op.result))


def _is_costly(op: Operation) -> bool:
    if isinstance(op, tensor.MapOp) and FUNCTIONS[op.function.data].expand is None:
        return instructions_of(op.function.data, DType.F32, DType.F32) >= COSTLY
    return isinstance(op, tensor.GatherOp)


def _ops_behind(op: Operation, parts: list[Origin]) -> frozenset[Operation] | None:
    ops = frozenset[Operation]([op] if isinstance(op, tensor.MapOp | tensor.GatherOp) else [])
    for part in parts:
        if part.ops is None:
            return None
        ops |= part.ops
    return ops if len(ops) <= MOST_RECOMPUTED_OPS else None


class Origins:
    def __init__(self, order: Mapping[Operation, int], sizes: Sizes, target: Target) -> None:
        self._order, self._sizes, self._target = order, sizes, target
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
                self._found[result] = Origin((result,), frozenset(), op)
            elif in_memory:
                self._found[result] = Origin((result,), frozenset(), None)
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
                    _ops_behind(op, parts),
                    max(reductions, key=self._order.__getitem__, default=None),
                    any(part.costly for part in parts) or _is_costly(op),
                    any(part.is_scores for part in parts) or isinstance(op, tensor.DotOp),
                )

    def from_products(self, ops: list[CombiningOp]) -> set[Operation]:
        """The contractions among `ops`, and all that follows from them."""
        kinds = tensor.ContractOp | tensor.ChainOp
        found: set[Operation] = {op for op in ops if isinstance(op, kinds)}
        for op in self._order if found else ():
            found.update([op] * any(operand.owner in found for operand in op.operands))
        return found

    def weight(self, value: SSAValue) -> int:
        """A broadcast says no more about where to place than what it was made from."""
        sources = self._found[value].sources
        largest = max(map(self.bytes_of, sources), default=0) if sources is not None else None
        return self.bytes_of(value) if largest is None else largest

    def _arithmetic(self, ops: frozenset[Operation]) -> float:
        return math.fsum(_instructions(op) * self.count(op.results[0]) for op in ops)

    def instructions(self, value: SSAValue) -> float:
        """For each of its elements, with the loads."""
        origin, most = self._found[value], MOST_RECOMPUTED_SOURCES
        arithmetic = (
            MOST_RECOMPUTED_OPS if origin.ops is None else sum(map(_instructions, origin.ops))
        )
        return arithmetic + _LOAD * (most if origin.sources is None else len(origin.sources))

    def outgrows_its_product(self, value: SSAValue) -> bool:
        """Whether the product behind it is better passed on: it is narrower, or this is a part."""
        origin, count = self._found[value], self.count(value)
        if not isinstance(origin.reduction, tensor.ContractOp) or origin.ops is None:
            return False
        behind = (op.results[0] for op in (origin.reduction, *origin.ops))
        narrower = any(
            self.count(x) == count and self.bytes_of(x) < self.bytes_of(value)
            for x in behind
            if self._found[x].reduction is origin.reduction
        )
        return narrower or count < self.count(origin.reduction.results[0])

    def follows_a_better_one(self, value: SSAValue) -> bool:
        """Whether it is made from a scan alone, by way of a narrower value or a shared one."""
        origin, count, size = self._found[value], self.count(value), self.bytes_of(value)
        if not isinstance(origin.reduction, AlongOp) or origin.ops is None:
            return False
        behind = (op.results[0] for op in (origin.reduction, *origin.ops) if op is not value.owner)
        return any(
            self.bytes_of(x) < size or (self.bytes_of(x) == size and not x.has_one_use())
            for x in behind
            if self.count(x) == count and self._is_on_every_path(x, origin)
        )

    def _is_on_every_path(self, value: SSAValue, later: Origin) -> bool:
        own = self._found[value]
        if own.sources != later.sources or own.ops is None or later.ops is None:
            return False
        operands = (self._found[x] for op in later.ops - own.ops for x in op.operands)
        return all(own.ops <= (each.ops or frozenset()) for each in operands if each.reduction)

    def is_better_stored(self, value: SSAValue, copies: int, points: int) -> bool:
        """Than computed `copies` times at each of a kernel's `points`."""
        origin, size, times = (
            self._found[value],
            self.bytes_of(value),
            copies * points / max(self.count(value), 1),
        )
        if times <= 2 or copies <= _FEW_COPIES:  # a trial decides those
            return False
        if origin.ops is None or copies > _MOST_COPIES or len(origin.sources or ()) != 1:
            return True
        again = streamed(2 * size, times * self._arithmetic(origin.ops), self._target)
        return again > streamed(4 * size, 0, self._target)

    def _read(self, source: SSAValue, ops: frozenset[Operation]) -> int:
        """The bytes of `source` that `ops` take, which may be only slices of it."""
        operands = {x for op in ops for x in op.operands if view_base(x) is source}
        return min(
            self.bytes_of(source), sum(map(self.bytes_of, operands)) or self.bytes_of(source)
        )

    def costs_more(self, value: SSAValue, passes: int) -> bool:
        """Whether recomputing costs more than moving the value's bytes `passes` times.

        Either way its reader moves about as much again, which hides some of the arithmetic.
        """
        origin, size = self._found[value], self.bytes_of(value)
        if origin.sources is None or origin.ops is None:
            return True
        read = sum(self._read(source, origin.ops) for source in origin.sources)
        again = streamed(read + size, self._arithmetic(origin.ops), self._target)
        moved = streamed((passes + 1) * size, 0, self._target)
        return read > passes * size or again > _NOTICEABLE * moved
