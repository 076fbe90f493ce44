"""The values between two products: which they are, and their copies that are never stored."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.index_walk import Request, stretch
from fusermlir.analysis.tensor.matching import arguments_of, behind
from fusermlir.dialects import tensor
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of, tensor_of
from fusermlir.index import ONE, ZERO, Facts, Index
from fusermlir.index.condition import COMPARISONS
from fusermlir.passes.editing.rules import view_base
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.effort import instructions_of

_LONGEST = 200  # values between the products
_CHEAP = 3  # instructions, that an op beside the scores may take to compute again
# A reduction's result is left in memory by its own kernel.
_FREE = (
    tensor.ReduceOp,
    tensor.ChainOp,
    tensor.InputOp,
    tensor.CutOp,
    tensor.ConstantOp,
    tensor.IndexOp,
    tensor.SizeOp,
)


class Unchained(Exception):
    """Why two products stay apart."""


class Place(NamedTuple):
    """A value, at an index in terms of the second product's axes."""

    value: SSAValue
    at: Index

    def operands(self, facts: Facts) -> list[Place]:
        """Of a map or a view; none for anything else."""
        op, request = self.value.owner, Request(*self)
        if isinstance(op, tensor.ViewOp):
            return [Place(op.source, tuple(map(facts.simplify, op.source_index(self.at))))]
        operands = op.operands if isinstance(op, tensor.MapOp) else ()
        return [Place(*stretch(request, operand)[:2]) for operand in operands]

    def sources(self, facts: Facts) -> Iterator[Place]:
        """Where its maps and views begin."""
        seen, waiting = {self}, [self]
        while waiting:
            if len(seen) > _LONGEST:
                raise Unchained("too much lies between them")
            operands = (place := waiting.pop()).operands(facts)
            waiting += (each for each in operands if each not in seen)
            seen.update(operands)
            if not operands:
                yield place

    def has(self, name: str) -> bool:
        return any(name in i.variables for i in self.at)


def own_index(shape: Index) -> Index:
    return tuple(ZERO if n is ONE else tensor.coordinate(axis) for axis, n in enumerate(shape))


def is_pointwise(op: Operation) -> bool:
    return isinstance(op, tensor.MapOp | tensor.ViewOp)


class Cuts:
    """One for each value, so that chains over the same scores come to have the same ops."""

    def __init__(self) -> None:
        self._made: dict[SSAValue, SSAValue] = {}

    def of(self, value: SSAValue, build: Builder) -> SSAValue:
        if value not in self._made:
            self._made[value] = build.make(tensor.CutOp, [value], shape_of(value))
        return self._made[value]

    def in_memory(self, value: SSAValue, build: Builder) -> SSAValue:
        """Views and copies stay after the cut, so that a repeated head is stored only once."""
        op, source = value.owner, _uncopied(value)
        if isinstance(op, tensor.ViewOp):
            return build.insert(op.clone({op.source: self.in_memory(op.source, build)})).result
        if source is not value:
            return self.in_memory(source, build)
        return value if isinstance(op, tensor.InputOp | tensor.CutOp) else self.of(value, build)


def _uncopied(value: SSAValue) -> SSAValue:
    sources = arguments_of(value, "cast")
    return sources[0] if sources and sources[0].type == value.type else value


def stored_base(value: SSAValue) -> SSAValue:
    """What `in_memory` makes it a view of."""
    while (source := _uncopied(view_base(value))) is not value:
        value = source
    return value


def _is_cheap(op: object) -> bool:
    if not isinstance(op, tensor.MapOp):
        return isinstance(op, tensor.ViewOp)
    return (
        instructions_of(op.function.data, dtype_of(op.operands[-1]), dtype_of(op.result)) <= _CHEAP
    )


class Scores:
    """Copies values, with `dots` for the first products. What follows from those stays in f32."""

    def __init__(
        self, dots: dict[SSAValue, SSAValue], build: Builder, sizes: Sizes, cuts: Cuts
    ) -> None:
        self._made, self._build, self._sizes = dict(dots), build, sizes
        self._cuts = cuts
        self._stored: dict[SSAValue, float] = {}
        self._products = {value.owner for value in dots}

    @property
    def copies(self) -> dict[SSAValue, SSAValue]:
        """Of the values that follow from the first products."""
        return {value: made for value, made in self._made.items() if self._follows(value)}

    def _follows(self, value: SSAValue) -> bool:
        return not self._products.isdisjoint(behind(value, is_pointwise))

    def copy(self, value: SSAValue) -> SSAValue:
        if value not in self._made:
            follows = self._follows(value)
            self._made[value] = self._following(value) if follows else self._beside(value)
        return self._made[value]

    def _following(self, value: SSAValue) -> SSAValue:
        op, dtype = value.owner, dtype_of(value)
        assert isinstance(op, tensor.MapOp | tensor.ViewOp)
        dtype = DType.F32 if dtype.is_narrow and dtype.itemsize == 2 else dtype
        function = op.function.data if isinstance(op, tensor.MapOp) else ""
        if function in COMPARISONS and not any(map(self._is_fixed, op.operands)):
            raise Unchained("scores are compared with a tensor, which may hold them as rounded")
        operands = [self.copy(operand) for operand in op.operands]
        rounds = function in ("cast", "round_to_bf16", "round_to_f16")
        if rounds and dtype_of(operands[0]) is dtype:
            return self._build.stretch(operands[0], shape_of(value))
        properties = {name: held.data for name, held in op.properties.items()}  # type: ignore[attr-defined]
        if function == "exp" and dtype is DType.F32:
            properties["function"] = "exp_flush"
        return self._build.make(type(op), operands, shape_of(value), dtype, **properties)

    @staticmethod
    def _is_fixed(value: SSAValue) -> bool:
        """Whether it comes from numbers alone."""
        sources = (op for op in behind(value, is_pointwise) if not is_pointwise(op))
        return all(
            isinstance(op, tensor.ConstantOp | tensor.IndexOp)
            or (isinstance(op, tensor.InputOp) and op.scalar.data)
            for op in sources
        )

    def _beside(self, value: SSAValue) -> SSAValue:
        """A mask or a bias. What is costly in it is read from memory, where that is smallest."""
        value = self._from_memory(value)
        return self._build.cast(value, DType.F32) if dtype_of(value).is_narrow else value

    def _bytes(self, value: SSAValue) -> int:
        return self._sizes.peek(tensor_of(value).numel) * dtype_of(value).itemsize

    def _least_stored(self, value: SSAValue) -> float:
        """The bytes to store if `value` is computed from its operands, or infinity."""
        if value not in self._stored:
            op = value.owner
            assert isinstance(op, Operation)
            own = (min(self._least_stored(x), self._bytes(x)) for x in op.operands)
            self._stored[value] = (
                0 if isinstance(op, _FREE) else sum(own) if _is_cheap(op) else math.inf
            )
        return self._stored[value]

    def _from_memory(self, value: SSAValue) -> SSAValue:
        op, stored = value.owner, self._least_stored(value)
        assert isinstance(op, Operation)
        if stored > self._bytes(value):
            return self._cuts.of(value, self._build)
        operands = {operand: self._from_memory(operand) for operand in op.operands if stored}
        return self._build.insert(op.clone(operands)).results[0] if stored else value
