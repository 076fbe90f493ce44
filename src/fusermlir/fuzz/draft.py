"""A fusion while it is being made up: its values so far, and sources of sizes and inputs."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from fusermlir.frontend.data_types import DATA_TYPES, DataType, element_type
from fusermlir.frontend.definition import FusionDefinition
from fusermlir.fuzz.case import Extent, Shape, Value
from fusermlir.fuzz.inputs import NEEDS_TORCH, Input
from fusermlir.scalars.dtypes import DType, Kind, Number

T = TypeVar("T")

_SMALL = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 24, 31, 32, 33, 64, 65)
_DTYPES = (
    *[DType.F32] * 10,
    *[DType.BF16, DType.F16, DType.F64, DType.I32, DType.I64] * 3,
    *(DType.BOOL, DType.I8, DType.U8, DType.I16, DType.U64, DType.F8E4M3, DType.F8E5M2),
)


def elements(shape: Shape) -> int:
    """The most in any call, where an empty axis counts as 1: reducing it leaves the others."""
    return max((math.prod(max(n, 1) for n in call) for call in zip(*shape, strict=True)), default=1)


def met(a: Shape, b: Shape) -> Shape | None:
    """The shape that `a` and `b` broadcast to, if they do in every call."""
    long, short = (a, b) if len(a) >= len(b) else (b, a)
    lead = len(long) - len(short)
    pairs = [list(zip(m, n, strict=True)) for m, n in zip(long[lead:], short, strict=True)]
    if any(m != n and 1 not in (m, n) for axis in pairs for m, n in axis):
        return None
    return (*long[:lead], *(tuple(n if m == 1 else m for m, n in axis) for axis in pairs))


class Draft:
    """`budget` is about the most elements in a tensor."""

    def __init__(self, seed: int, budget: int, has_torch: bool) -> None:
        self.random = random.Random(seed)
        self.budget = budget
        self.calls = self.pick(1, 1, 2, 3)
        self.torch = self.chance(0.6) and has_torch
        self.values: list[Value] = []
        self.updated: set[str] = set()
        # Each fusion has a temperament, so that plain ones and thoroughly odd ones both occur.
        self._static = self.pick(0, 0, 0.5, 1, 1)
        self._awkward = self.pick(0, 0, 0.15, 0.4)
        self._coarse = self.chance(0.4)
        self._usual = self.any_dtype()
        # Result dtypes are the frontend's to decide, so each line is also run as it is written.
        fd = FusionDefinition()
        self._scope: dict[str, Any] = {"fd": fd, "ops": fd.ops, "DataType": DataType}

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def some_axes(self, rank: int, probability: float) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if self.chance(probability))

    def shuffled(self, rank: int) -> list[int]:
        return self.random.sample(range(rank), rank)

    def any_dtype(self) -> DType:
        return self.pick(*_DTYPES)

    def passable(self, dtype: DType) -> DType:
        """The nearest dtype that this fusion's kind of array has."""
        return dtype if self.torch or dtype not in NEEDS_TORCH else DType.F16

    def fixed(self, number: int) -> Extent:
        return (number,) * self.calls

    def varying(self, n: int) -> Extent:
        """`n` in the first call, and perhaps nearby or degenerate in the others."""
        if self.chance(self._static):
            return self.fixed(n)
        others = (n, n, n, n + 1, max(n - 1, 0), n + 8, n // 2, self.random.randint(0, n), 1, 0)
        return (n, *(self.pick(*others) for _ in range(self.calls - 1)))

    def small_extent(self) -> Extent:
        return self.varying(0 if self.chance(0.02) else self.pick(*_SMALL))

    def _large(self, most: int) -> int:
        n = round(most ** self.random.uniform(0.7, 1))
        return max(self.pick(n, n // 8 * 8, n // 128 * 128, 1 << n.bit_length() >> 1), 2)

    def any_shape(self) -> Shape:
        """Mostly small. Large ones are long rows, many rows or tiles, to reach each scheduler."""
        if self.chance(0.55):
            shape = [self.small_extent() for _ in range(self.pick(0, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5))]
            while elements(tuple(shape)) > self.budget // 8:
                shape.pop()
            return tuple(shape)
        if self.chance(0.2):
            return self._images()
        batch = [self.pick(1, 2, 3, 4)] if self.chance(0.3) else []
        room = self.budget // math.prod(batch)
        short = self.pick(1, 2, 3, self.pick(*_SMALL), *[self._large(math.isqrt(room))] * 2)
        long = self._large(room // short)
        sizes = self.pick([short, long], [short, long], [long, short], [long, short], [long])
        sizes[(at := self.pick(0, 0, 1, 2)) : at] = batch
        return tuple(map(self.varying, sizes))

    def _images(self) -> Shape:
        side, channels = self.pick(3, 7, 8, 14, 16), self.pick(3, 8, 20, 32, 64)
        batch = self._large(max(self.budget // (channels * side * side), 2))
        sizes = self.pick([batch, channels, side, side], [batch, side, side, channels])
        return tuple(map(self.varying, sizes))

    def _add(self, value: Value) -> Value:
        exec(value.line(), self._scope)
        self.values.append(value)
        return value

    def emit(self, code: str, shape: Shape) -> Value:
        name = f"t{len(self.values)}"
        self._scope[name] = result = eval(code, self._scope)
        self.values.append(Value(name, element_type(result.dtype()), shape, code))
        return self.values[-1]

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype is dtype:
            return x
        return self.emit(f"ops.cast({x}, {DATA_TYPES[dtype]!r})", x.shape)

    def floating(self, x: Value) -> Value:
        return x if x.dtype is DType.F64 else self.cast(x, DType.F32)

    def scalar(self, *numbers: Number) -> tuple[str, tuple[Any, ...]]:
        """A constant or a scalar input: its text, and its value in each call."""
        if self.chance(0.7):
            number = self.pick(*numbers)
            return repr(number), (number,) * self.calls
        given = tuple(self.pick(*numbers) for _ in range(self.calls))
        dtype = {int: DType.I64, float: DType.F64, complex: DType.C128}[type(numbers[0])]
        return self._add(Value(f"s{len(self.values)}", dtype, arguments=given)).name, given

    def input(
        self,
        shape: Shape,
        dtype: DType | None = None,
        *,
        below: Extent | None = None,
        distinct: bool = False,
    ) -> Value:
        dtype = self.passable(dtype or (self._usual if self.chance(0.8) else self.any_dtype()))
        nans = dtype.kind is Kind.FLOAT and self.chance(0.03)
        layout = self._layout(len(shape), distinct)
        arguments = []
        for call in range(self.calls):
            arguments.append(
                Input(
                    DATA_TYPES[dtype],
                    tuple(extent[call] for extent in shape),
                    seed=self.random.randrange(1000),
                    coarse=self._coarse and dtype.kind >= Kind.FLOAT,
                    nans=nans,
                    below=None if below is None else below[call],
                    distinct=distinct,
                    **layout,
                )
            )
            layout = self._layout(len(shape), distinct) if self.chance(0.4) else layout
        static = tuple(len(set(n)) == 1 and self.chance(self._static) for n in shape)
        return self._add(Value(f"t{len(self.values)}", dtype, shape, "", tuple(arguments), static))

    def update(self, target: Value) -> None:
        """`target` is to be written in place, so each of its elements gets memory of its own."""
        self.updated.add(target.name)
        arguments = tuple(
            replace(given, expanded=(), overlapping=False)
            for given in target.arguments
            if isinstance(given, Input)
        )
        self.values[self.values.index(target)] = replace(target, arguments=arguments)

    def _layout(self, rank: int, distinct: bool) -> dict[str, Any]:
        quirks: dict[str, Any] = {
            "step": self.pick(1, 2, 3),
            "gap": self.pick(1, 2, 4, 8, 16),
            "offset": self.pick(1, 1, 2, 3, 4, 8),
            "overlapping": self.chance(0.5) and not distinct,
            "expanded": () if distinct else self.some_axes(rank, 0.4),
            "flipped": () if self.torch else self.some_axes(rank, 0.3),
        }
        layout = {name: quirk for name, quirk in quirks.items() if self.chance(self._awkward)}
        if self.chance(0.08 + self._awkward):
            layout["order"] = tuple(self.shuffled(rank))
        return layout

    def tensors(self) -> list[Value]:
        return [value for value in self.values if not value.is_scalar]

    def real_tensors(self) -> list[Value]:
        return [value for value in self.tensors() if value.dtype.kind is not Kind.COMPLEX]

    def recent(self, values: Sequence[Value]) -> Value:
        return values[-1] if self.chance(0.65) else self.pick(*values)

    def partner(self, x: Value, dtype: DType | None = None) -> tuple[Value, Shape]:
        """An old value or a new input that broadcasts with `x`, and the shape that they make."""
        fitting = [
            (other, shape)
            for other in self.real_tensors()
            if (shape := met(x.shape, other.shape)) is not None and other is not x
            if elements(shape) <= 2 * self.budget
        ]
        if fitting and self.chance(0.55):
            other, shape = self.pick(*fitting)
            return self.cast(other, dtype or other.dtype), shape
        own = list(x.shape[self.random.randint(0, x.rank) if self.chance(0.3) else 0 :])
        for axis in self.some_axes(len(own), self.pick(0, 0.4)):
            # An extent of 1 may be declared, or arrive in only some calls.
            own[axis] = tuple(1 if self.chance(0.8) else n for n in own[axis])
        other = self.input(tuple(own), dtype)
        return self.cast(other, dtype or other.dtype), x.shape
