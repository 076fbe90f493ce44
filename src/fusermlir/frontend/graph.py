"""Builds the generic `ftensor` program, one op at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, product
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fusermlir.dialects import tensor as ft
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.tensor.builder import Builder, T
from fusermlir.dialects.types import Tensor, TensorType, dtype_of, shape_of, tensor_of
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import label, literal
from fusermlir.index import (
    ONE,
    ZERO,
    Atom,
    Condition,
    Expr,
    Facts,
    Index,
    at_least,
    broadcast_extent,
    call,
    const,
    var,
)
from fusermlir.scalars.dtypes import DType, Number
from fusermlir.scalars.functions import FUNCTIONS

MAX_RANK = 32
MAX_INPUTS = 2048

_LONG_EXPRESSION = 160  # characters, from which on a size gets a name
_NAMED = "size"
_MOST_TERMS = 27  # in a shape's count of elements, once its extents are multiplied out
_OPEN_TERMS = 4  # what is left of more than those, by sealing the outer extents

_Term = frozenset[Atom]  # its factors; the powers of one mostly vanish with a `min` or `max`


def meet(extents: Iterable[Expr]) -> Expr:
    """The extent of an axis on which these extents meet."""
    distinct = [extent for extent in dict.fromkeys(extents) if extent is not ONE]
    if len(distinct) <= 1:
        return distinct[0] if distinct else ONE
    return broadcast_extent(*distinct)


def common_shape(shapes: Sequence[Index]) -> Index:
    """What these shapes stretch to, once their last axes are aligned."""
    distinct = [shape for shape in dict.fromkeys(shapes) if shape]
    if len(distinct) <= 1:
        return distinct[0] if distinct else ()
    result = []
    for axis in range(-max(map(len, distinct)), 0):
        extents = [shape[axis] for shape in distinct if -axis <= len(shape)]
        if len({extent.constant for extent in extents} - {None, 1}) > 1:
            listed = " and ".join(str(list(shape)) for shape in distinct)
            raise FusionError(f"shapes {listed} do not broadcast")
        result.append(meet(extents))
    return tuple(result)


def _sources_of_axis(value: SSAValue, axis: int) -> list[tuple[SSAValue, int]] | None:
    """The operands' axes that alone make `value` vary along `axis`; None if more can."""
    op = value.owner
    if isinstance(op, ft.BroadcastOp):
        return [(op.source, op.axes.data.index(axis))] if axis in op.axes.data else []
    if isinstance(op, ft.PermuteOp):
        return [(op.source, op.axes.data[axis])]
    if isinstance(op, ft.SqueezeOp | ft.ReduceOp):
        kept = [a for a in range(len(shape_of(op.operands[0]))) if a not in op.axes.data]
        return [(operand, kept[axis]) for operand in op.operands if shape_of(operand)]
    if isinstance(op, ft.MapOp | ft.CutOp | ft.SliceOp):
        return [(operand, axis) for operand in op.operands if shape_of(operand)]
    return None


def _is_kept(value: SSAValue) -> bool:
    return value.owner.parent is not None


def _default_name(op: ft.InputOp) -> str:
    return f"{'scalar' if op.scalar.data else 'in'}{op.position.data}"


class Graph(Builder):
    """A builder for sizes that are not known yet. It checks them, and promotes nothing."""

    def __init__(self, title: str) -> None:
        self._program = ProgramOp.make(title=title)
        super().__init__(self._program.block)
        self._module = ModuleOp([self._program])
        self.call = ""  # the name of the user's call that is being recorded
        self.inputs: list[SSAValue] = []
        self.expanded_axes: dict[SSAValue, list[int]] = {}  # of inputs, as declared
        self.host_tensors: list[SSAValue] = []
        self.updated: list[SSAValue] = []
        self.outputs: list[SSAValue] = []
        self._symbols: dict[str, bool] = {}  # whether each may be negative
        self._named: dict[Expr, ft.SizeOp] = {}
        self._named_terms: dict[str, list[_Term]] = {}
        self._placed = 0
        self._facts = Facts()
        self._types: dict[Tensor, TensorType] = {}
        self._shared: dict[object, SSAValue] = {}
        self._random_streams = 0

    def module(self) -> ModuleOp:
        self._program.set(
            sizes=tuple((name, const(2)) for name in self._symbols if not name.startswith(_NAMED))
        )
        return self._module

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """What fails within leaves no op behind, since even an unused one makes demands."""
        block = self._program.block
        last = block.last_op
        try:
            yield
        except BaseException:
            while (op := block.last_op) is not None and op is not last:
                if isinstance(op, ft.UpdateOp):
                    self.updated.pop()
                block.erase_op(op, safe_erase=False)  # the op that was refused may use it
            self.inputs = list(filter(_is_kept, self.inputs))
            self._shared = {key: value for key, value in self._shared.items() if _is_kept(value)}
            raise

    def symbol(self, *, signed: bool = False) -> Expr:
        name = f"n{len(self._symbols)}"
        self._symbols[name] = signed
        return var(name)

    def declare(self, expr: Expr, *, signed: bool) -> None:
        """Takes note of symbols that were named elsewhere."""
        for name in sorted(expr.variables):
            self._symbols[name] = signed and self._symbols.get(name, True)

    def is_from_integer_inputs(self, expr: Expr) -> bool:
        """Whether it is a plain sum or product with such an input, and so may be negative."""
        plain = all(atom.name for atom in expr.atoms())
        return plain and any(self._symbols[name] for name in expr.variables)

    def facts_about(self, *exprs: Expr) -> Facts:
        """All that is known before the arguments come: no extent of theirs is negative."""
        names = sorted(frozenset().union(*(expr.variables for expr in exprs)))
        extents = (name for name in names if not self._symbols.get(name, True))
        return self._facts.assume(*(at_least(var(name), 0) for name in extents))

    def nonnegative(self, expr: Expr) -> bool:
        return self.facts_about(expr).nonnegative(expr) if expr.terms else expr.offset >= 0

    def insert(self, op: T) -> T:
        if isinstance(op, ft.TensorOp):
            op.verify_sizes()
        return super().insert(op)

    def short(self, size: Expr) -> Expr:
        """`size`, or a name for it if it is long, so that building on it again stays cheap."""
        if not size.terms or len(repr(size)) <= _LONG_EXPRESSION:
            return size
        if size not in self._named or self._named[size].parent is None:
            name = f"{_NAMED}{len(self._symbols)}"
            self._symbols[name] = not self.nonnegative(size)
            self._named_terms[name] = self._terms(size)
            self._named[size] = self.insert(ft.SizeOp.make(variable=name, value=size))
        return var(self._named[size].defined_size)

    def _terms(self, size: Expr) -> list[_Term]:
        """Those it may have once its names, `min` and `max` are resolved, up to one too many."""

        def of_atom(atom: Atom) -> list[_Term]:
            if atom.is_call("min", "max", "broadcast"):
                return max(map(self._terms, atom.args), key=len)
            return self._named_terms.get(atom.text, [frozenset([atom])])

        found: dict[_Term, None] = {frozenset(): None} if size.offset or not size.terms else {}
        for monomial, _ in size.terms:
            choices = islice(product(*map(of_atom, monomial)), _MOST_TERMS + 1)
            found.update(dict.fromkeys(frozenset(chain(*choice)) for choice in choices))
        return list(found)[: _MOST_TERMS + 1]

    def _compact(self, shape: Index) -> Index:
        """The same extents, spelled so that neither they nor their product can grow very long."""
        extents = list(map(self.short, shape))
        terms = [len(self._terms(extent)) for extent in extents]
        if math.prod(terms) <= _MOST_TERMS:
            return tuple(extents)
        # The innermost sum always stays open, since wide accesses depend on it.
        for axis in [axis for axis, count in enumerate(terms) if count > 1][:-1]:
            if math.prod(terms[axis:]) > _OPEN_TERMS:
                self.require(at_least(extents[axis], 0), "an extent would be {}", extents[axis])
                extents[axis] = call("sealed", extents[axis])
        return tuple(extents)

    def _type(self, dtype: DType, shape: Index) -> TensorType:
        tensor = Tensor(dtype, self._compact(shape))
        if tensor not in self._types:
            if len(tensor.shape) > MAX_RANK:
                raise FusionError(f"rank {len(tensor.shape)} is past the limit of {MAX_RANK}")
            self._types[tensor] = TensorType(tensor)
        return self._types[tensor]

    def input(self, dtype: DType, shape: Index, **properties: Any) -> SSAValue:
        position = len(self.inputs)
        if position == MAX_INPUTS:
            raise FusionError(f"a fusion may have at most {MAX_INPUTS} inputs")
        value = self.make(ft.InputOp, (), shape, dtype, position=position, **properties)
        assert isinstance(value.owner, ft.InputOp)
        value.name_hint = _default_name(value.owner)
        self.inputs.append(value)
        return value

    def place_next(self, value: SSAValue) -> None:
        """Renumbers the inputs, so that `value` follows those that were placed before it."""
        if self.inputs.index(value) < self._placed:
            raise FusionError(f"it is already input {self.inputs.index(value)}")
        self.inputs.remove(value)
        self.inputs.insert(self._placed, value)
        self._placed += 1
        for position, argument in enumerate(self.inputs):
            op = argument.owner
            assert isinstance(op, ft.InputOp)
            unnamed = argument.name_hint == _default_name(op)
            op.set(position=position)
            if unnamed:
                argument.name_hint = _default_name(op)

    def update(self, target: SSAValue, value: SSAValue) -> None:
        """`target` is an input, or a cast of one."""
        while isinstance(target.owner, ft.MapOp) and target.owner.function.data == "cast":
            target = target.owner.operands[0]
        if not isinstance(target.owner, ft.InputOp) or target.owner.scalar.data:
            raise FusionError("only an input tensor in device memory can be updated in place")
        if target in self.updated:
            raise FusionError(f"input {target.owner.position.data} is already updated in place")
        dtype, shape = tensor_of(target)
        if len(shape_of(value)) != len(shape):
            raise FusionError(f"shape {list(shape_of(value))} cannot replace {list(shape)}")
        self.emit(ft.UpdateOp, (target, self.cast(value, dtype)))
        self.updated.append(target)

    def refuse_host_outputs(self) -> None:
        """Beside GPU tensors, PyTorch would leave such an output on the host, and we cannot."""
        if not self.host_tensors:
            return
        on_host = dict.fromkeys(self.host_tensors)
        on_device = {
            x for x in self.inputs if isinstance(x.owner, ft.InputOp) and not x.owner.scalar.data
        }
        for op in self._program.block.ops:
            if any(x in on_device for x in op.operands) or any(map(shape_of, op.results)):
                on_device.update(op.results)
            elif any(x in on_host for x in op.operands):
                on_host.update(dict.fromkeys(op.results))
        for number, output in enumerate(self.outputs):
            if output in on_host:
                raise FusionError(f"output {number} is computed only from CPU scalar tensors")

    def require(self, condition: Condition, complaint: str, *figures: Expr) -> None:
        """Refuse now what is certain to fail, and leave what may fail to each call."""
        if not condition.variables:
            if not condition.evaluate({}):
                raise FusionError(complaint.format(*figures))
        elif not self.facts_about(condition.expr).prove(condition):
            complaint = f"{self.call}: {complaint}"
            self.emit(ft.RequireOp, (), guard=(condition,), complaint=complaint, figures=figures)

    def _once(self, key: object, make: Callable[..., SSAValue], *arguments: Any) -> SSAValue:
        if key not in self._shared:
            self._shared[key] = make(*arguments)
        return self._shared[key]

    def full(self, value: Number, dtype: DType, shape: Index = ()) -> SSAValue:
        value = literal(value, dtype)
        return self._once((repr(value), dtype, shape), super().full, value, dtype, shape)

    def index(self, value: Expr, shape: Index = ()) -> SSAValue:
        return self._once((value, shape), super().index, value, shape)

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        return self._once((value, dtype), super().cast, value, dtype)

    def apply(self, function: str, *operands: SSAValue) -> SSAValue:
        """One of `FUNCTIONS`, on operands whose last axes line up."""
        dtypes = [dtype_of(operand) for operand in operands]
        dtype = FUNCTIONS[function].result_dtype(dtypes)
        if FUNCTIONS[function].complaint(dtypes, dtype):
            raise FusionError(f"is not defined for {label(dtypes[-1])}")
        shape = common_shape([shape_of(operand) for operand in operands])
        aligned = [self._with_rank(operand, len(shape)) for operand in operands]
        return self.make(ft.MapOp, aligned, shape, dtype, function=function)

    def _with_rank(self, value: SSAValue, rank: int) -> SSAValue:
        own = len(shape_of(value))
        return value if own == 0 else self.unsqueeze(value, range(rank - own, rank), rank)

    def unsqueeze(self, value: SSAValue, axes: Iterable[int], rank: int) -> SSAValue:
        """`value` with its axes at `axes` of `rank`; the others have extent 1."""
        extents = dict(zip(axes, shape_of(value), strict=True))
        return self.broadcast(value, extents, tuple(extents.get(a, ONE) for a in range(rank)))

    def corner(self, value: SSAValue, shape: Index) -> SSAValue:
        """The part of `value` that has this shape and starts at its first element."""
        return value if shape == shape_of(value) else self.slice(value, (ZERO,) * len(shape), shape)

    def select(self, value: SSAValue, axis: int, position: Expr) -> SSAValue:
        """One position of an axis, which the result lacks."""
        start = (position if at == axis else ZERO for at in range(len(shape_of(value))))
        shape = tuple(ONE if at == axis else n for at, n in enumerate(shape_of(value)))
        return self.squeeze(self.slice(value, start, shape), [axis])

    def is_expanded(self, value: SSAValue, axis: int) -> bool:
        """Whether the definition shows that `value` only repeats itself along `axis`."""
        pending = [(value, axis)]
        seen = set(pending)
        while pending:
            value, axis = pending.pop()
            if shape_of(value)[axis] is ONE or axis in self.expanded_axes.get(value, ()):
                continue
            sources = _sources_of_axis(value, axis)
            if sources is None:
                return False
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        return True

    def reduce(
        self, combiner: str, state: Sequence[SSAValue], axes: Iterable[int]
    ) -> Sequence[SSAValue]:
        if not (axes := list(axes)):  # one element is not always its own sum: -0.0 gives +0.0
            state, axes = [self.broadcast(value, (), (ONE,)) for value in state], [0]
        return super().reduce(combiner, state, axes)

    def random_stream(self) -> tuple[SSAValue, SSAValue]:
        """A seed and a stream, drawn afresh on each call, that no other op of the fusion has."""
        key = "rng_state"
        if key not in self._shared:
            self._shared[key] = self.make(ft.LibraryOp, (), (const(2),), DType.I64, function=key)
        seed, stream = (self.select(self._shared[key], 0, const(at)) for at in range(2))
        if self._random_streams:
            # Far from the streams of later calls, which count up by one.
            apart = self.full(self._random_streams << 46, DType.I64)
            stream = self.apply("add", stream, apart)
        self._random_streams += 1
        return seed, stream
