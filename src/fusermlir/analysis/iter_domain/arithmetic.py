"""Counts the arithmetic of one thread, as the assembler will leave it.

Once loops are unrolled, equal values are computed once and constants not at all. So each value gets
a number at each unrolled point, made from the numbers of its operands, and only new ones count.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from fusermlir.analysis.cost import Work
from fusermlir.analysis.iter_domain.geometry import Geometry, kept_axes
from fusermlir.analysis.iter_domain.value_ranges import value_ranges
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import binding_of, name_of
from fusermlir.dialects.types import buffer_of, dtype_of
from fusermlir.index import ZERO, Atom, Expr, Guard, dot
from fusermlir.scalars.dtypes import Kind
from fusermlir.scalars.effort import instructions_of

_PRIME, _SCRAMBLE = 2**31 - 1, 48271
_SELECTIONS = ("where", "maximum", "minimum")
_VALUES = (fiter.Stage, fiter.ConstantOp)
_PREDICATES = 8  # if as many are kept for later, they are packed into a register
_UNPACKING = 4
_TEST, _SHIFT, _CALL, _ADDRESS, _LOOKUP = 2, 2, 6, 2, 10  # instructions


def _calls(expr: Expr) -> Iterator[Atom]:
    for atom in expr.atoms() if expr.has_calls else ():
        if atom.args:
            yield atom
            for argument in atom.args:
                yield from _calls(argument)


def _is_absorbed(stage: fiter.MapOp) -> bool:
    """A product becomes part of its sum, and narrow floats are widened as they are loaded."""
    function, source = stage.function.data, dtype_of(stage.inputs[-1])
    if function == "mul" and (user := stage.result.get_user_of_unique_use()) is not None:
        return isinstance(user, fiter.MapOp) and user.function.data in ("add", "sub")
    return function == "cast" and source.is_narrow


class Arithmetic:
    """Adds to `work`. `extents` are those of all the axes that stages run over."""

    def __init__(
        self,
        kernel: fiter.KernelOp,
        geometry: Geometry,
        extents: Mapping[SSAValue, int],
        example: Mapping[str, int],
        work: Work,
    ) -> None:
        self._geometry, self._work = geometry, work
        unrolled = [axis for axis in extents if binding_of(axis).is_unrolled]
        points = np.indices([extents[axis] for axis in unrolled], sparse=True)
        self._unrolled = set(map(name_of, unrolled))
        self._lanes = {name_of(axis) for axis in unrolled if binding_of(axis) is Binding.LANES}
        self._values: dict[str, Any] = dict(example)
        self._values.update((name_of(axis), extent // 2 | 1) for axis, extent in extents.items())
        self._values.update(zip(map(name_of, unrolled), points, strict=True))
        self._bounded = value_ranges(kernel)
        self._numbers: dict[SSAValue, Any] = {}
        self._varying: set[SSAValue] = set()  # not known when the kernel is assembled
        self._names: dict[object, int] = {}
        self._seen: set[int] = set()
        self._counted: set[Expr] = set()

    def _number(self, name: object, *operands: Any) -> Any:
        number = self._names.setdefault(name, len(self._names) + 1) * _SCRAMBLE**2 % _PRIME
        for operand in operands:
            number = (number * _SCRAMBLE + operand) % _PRIME
            number = number * (number + 1) % _PRIME
        return number

    def _of(self, value: SSAValue) -> Any:
        if isinstance(value.owner, fiter.ConstantOp):
            return self._number(repr(value.owner.value.data))
        return self._numbers[value]

    def _charge(self, numbers: Any, each: float, *, logic: bool = True) -> None:
        new = set(np.ravel(numbers).tolist()) - self._seen
        self._seen |= new
        self._work.instructions += each * len(new)
        self._work.logic += each * len(new) * logic

    def _index(self, expr: Expr, times: float) -> Any:
        for atom in _calls(expr):
            if atom.expr not in self._counted and not atom.variables <= self._unrolled:
                self._counted.add(atom.expr)
                by = atom.args[-1].constant if atom.is_call("div", "mod") else None
                numbers = self._number(atom.name, *(a.evaluate(self._values) for a in atom.args))
                self._charge(numbers, times * (_SHIFT if by and not by & (by - 1) else _CALL))
        return expr.evaluate(self._values)

    def _tests(self, guard: Guard, times: float) -> list[Any]:
        """A bound that moves with the lanes can fail only at their ends, and counts once."""
        numbers = []
        for expr in (condition.expr for condition in guard):
            if not any(atom.args and atom.variables & self._lanes for atom in expr.atoms()):
                expr = expr.substitute(dict.fromkeys(self._lanes, ZERO))
            numbers.append(self._number(expr - expr.offset, self._index(expr, times)))
        for condition, number in zip(guard, numbers, strict=True):
            self._charge(number, _TEST * times * (not condition.variables <= self._unrolled))
        return numbers

    def _masking(self, outcomes: int, elements: int, width: int) -> float:
        """For each element of a guarded load, whose guard has so many separate outcomes."""
        if outcomes * width <= elements and outcomes < _PREDICATES:
            return 1 / width
        return _UNPACKING if _PREDICATES <= outcomes < elements else 1

    def add(self, stage: fiter.Stage, times: float, width: int) -> None:
        """In order. It runs `times` times at each unrolled point, and moves `width` at once."""
        frame = self._geometry.frame(stage)
        operands: Sequence[Any] = [self._of(v) for v in stage.reads if isinstance(v.owner, _VALUES)]
        varies = any(value in self._varying for value in stage.reads)
        if isinstance(stage, fiter.MapOp):
            function, dtypes = (
                stage.function.data,
                (dtype_of(stage.inputs[-1]), dtype_of(stage.result)),
            )
            number = self._number((function, dtypes), *operands)
            logic = function in _SELECTIONS or {dtype.kind for dtype in dtypes} != {Kind.FLOAT}
            each = 0 if _is_absorbed(stage) else instructions_of(function, *dtypes)
            if dtypes[1].kind is Kind.INTEGER and stage.inputs[-1] not in self._varying:
                each = min(each, _CALL)  # a division by a constant
            self._charge(number, times * varies * each, logic=logic)
        elif isinstance(stage, fiter.IndexOp):
            value = frame.resolve(stage.value.data, stage)
            varies = not value.variables <= self._unrolled
            number = self._number(value - value.offset, self._index(value, times))
            self._charge(number, times * varies)
        elif isinstance(stage, fiter.TestOp):
            guard = frame.simplified(frame.resolve_guard(stage.guard.data, stage))
            varies = not all(condition.variables <= self._unrolled for condition in guard)
            number = self._number("test", *self._tests(guard, times))
        elif isinstance(stage, fiter.LookupOp):
            number = self._values[name_of(stage.result)] = self._number("lookup", *operands)
            self._charge(number, times * _LOOKUP * varies * (stage.source not in self._bounded))
        elif isinstance(stage, fiter.LoadOp | fiter.StoreOp):
            offset = frame.resolve(dot(stage.index.data, buffer_of(stage.buffer).strides), stage)
            tests = self._tests(frame.guard(stage), times) * bool(stage.guard.data)
            number, varies = self._number(stage.buffer, self._index(offset, times), *tests), True
            widens = isinstance(stage, fiter.LoadOp) and dtype_of(stage.result).is_narrow
            # Unless it lies a constant away from the last, an address is added up anew.
            uneven = any(a.args and a.variables & self._unrolled for a in offset.atoms())
            masks = self._masking(np.size(sum(tests)), np.size(number), width) * bool(tests)
            address = uneven * (len(offset.terms) + _ADDRESS) / width
            self._charge(number, times * (widens + masks + address))
        else:
            own = (self._values[name_of(axis)] for axis in kept_axes(stage))
            number, varies = self._number(stage, *own), True
        for place, result in enumerate(stage.results):
            self._numbers[result] = number + place
            self._varying.update([result] * varies)
