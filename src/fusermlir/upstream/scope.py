"""The state of a function's conversion: what each value became, and where the next op goes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from xdsl.dialects.builtin import TensorType, UnknownLoc
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.dialects.base import describe
from fusermlir.dialects.host import ProgramOp, ReturnOp
from fusermlir.dialects.tensor import GatherOp, RequireOp, ReshapeOp, coordinate
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import FusionError
from fusermlir.index import ONE, Condition, Expr, Facts, Index, const, equal
from fusermlir.scalars.dtypes import DType
from fusermlir.upstream import arithmetic, sizes
from fusermlir.upstream.types import Unsupported, dtype_for, extents_of

MAX_OPS = 200_000


class Value(NamedTuple):
    """Within loops, a scalar is a tensor of their rank, with extent 1 where it does not vary."""

    tensor: SSAValue
    size: Expr | None = None  # an integer, in sizes and the coordinates of the loops
    condition: Condition | None = None  # what an i1 that compares two sizes says
    elements: tuple[Expr | None, ...] = ()  # of a small tensor, which may be a shape

    @property
    def shape(self) -> Index:
        return shape_of(self.tensor)

    def extent(self) -> Expr:
        if self.size is None:
            raise Unsupported(
                "an extent must follow from the arguments' sizes by integer arithmetic"
            )
        return self.size


Converter: TypeAlias = Callable[["Scope", Operation], Sequence[Value | None]]


class Scope:
    def __init__(self, program: ProgramOp, arity: int, converters: Mapping[str, Converter]) -> None:
        self._end = ReturnOp.make()  # only marks the place
        program.block.add_op(self._end)
        self._converters = converters
        self._values: dict[SSAValue, Value] = {}
        self._count = 0
        self.build = Builder(self._end)
        self.facts = Facts()
        self.arity = arity  # of the function
        self.held: dict[Attribute, SSAValue] = {}  # large constants, as inputs after its arguments
        self.loops: Index | None = None  # the extents of the loops around the current op
        self.checks: list[SSAValue] = []  # true, or else a fault when computed
        self.narrower: dict[SSAValue, SSAValue] = {}  # a cheaper way to a value, once rounded

    def close(self) -> None:
        Rewriter.erase_op(self._end)

    def __getitem__(self, value: SSAValue) -> Value:
        if value not in self._values:
            raise Unsupported("an operand is not defined before it is used")
        return self._values[value]

    def define(self, old: SSAValue, new: Value) -> None:
        """Holds `new` to the type of `old`, whose static extents it takes on."""
        dtype, extents = dtype_for(old.type), extents_of(old.type)
        is_tensor = isinstance(old.type, TensorType)
        if dtype is not dtype_of(new.tensor) or (is_tensor and len(extents) != len(new.shape)):
            found = f"{dtype_of(new.tensor)}{list(new.shape)}"
            raise Unsupported(f"gives {found}, which is no {old.type}")
        if is_tensor:
            pairs = zip(new.shape, extents, strict=True)
            shape = tuple(have if stated is None else const(stated) for have, stated in pairs)
            new = new._replace(tensor=self.respelled(new.tensor, shape, "its type"))
        is_element = isinstance(old, BlockArgument) and self.loops is not None  # all are `%in`
        if old.name_hint and old.name_hint.isidentifier() and not is_element:
            new.tensor.name_hint = new.tensor.name_hint or old.name_hint
        self._values[old] = new

    @contextmanager
    def at(self, op: Operation) -> Iterator[None]:
        """What is built within has the location of `op`, and what is refused has its name."""
        outer = self._end.location
        if not isinstance(op.location, UnknownLoc):
            self._end.location = self.build.location = op.location
        try:
            yield
        except Unsupported as why:
            raise FusionError(describe(self._end, f"{op.name}: {why}")) from None
        self._end.location = self.build.location = outer

    def convert(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            with self.at(op):
                self._count += 1
                if self._count > MAX_OPS:
                    raise Unsupported(f"a function is above the limit of {MAX_OPS} ops")
                if op.name not in self._converters:
                    raise Unsupported("this op is not supported")
                for type in (*op.operand_types, *op.result_types):
                    dtype_for(type)
                if self.loops is not None and any(
                    isinstance(t, TensorType) for t in op.result_types
                ):
                    raise Unsupported("a tensor cannot be made inside another op's region")
                made = self._converters[op.name](self, op)
                if len(made) != len(op.results):
                    raise Unsupported(f"expected {len(made)} results, got {len(op.results)}")
                for result, value in zip(op.results, made, strict=True):
                    if value is not None:
                        self.define(result, value)

    @contextmanager
    def inside(self, loops: Index) -> Iterator[None]:
        outer = self.loops, self.checks
        self.loops, self.checks = loops, []
        yield
        self.loops, self.checks = outer

    def require(self, condition: Condition, complaint: str, *figures: Expr) -> None:
        """`complaint` has a `{}` for each of `figures`."""
        known = self.facts.decide(condition)
        if known is False and not any(figure.terms for figure in figures):
            raise Unsupported(complaint.format(*figures))
        if not known:
            made = RequireOp.make(guard=(condition,), complaint=complaint, figures=figures)
            self.build.insert(made)
        if known is None:
            self.facts = self.facts.assume(condition)

    def respelled(self, tensor: SSAValue, shape: Index, source: str) -> SSAValue:
        """`tensor`, whose extents must equal those that `source` gives."""
        if len(shape) != len(shape_of(tensor)):
            raise Unsupported(f"expected rank {len(shape)}, got {len(shape_of(tensor))}")
        for axis, pair in enumerate(zip(shape_of(tensor), shape, strict=True)):
            complaint = f"a tensor has extent {{}} on axis {axis}, but {source} gives {{}}"
            self.require(equal(*pair), complaint, *pair)
        return self.reshape(tensor, shape)

    def reshape(self, tensor: SSAValue, shape: Iterable[Expr]) -> SSAValue:
        shape = tuple(shape)
        return tensor if shape == shape_of(tensor) else self.build.make(ReshapeOp, [tensor], shape)

    def integer(self, size: Expr | int) -> Value:
        size = const(size)
        build = self.build
        return Value(build.index(size) if size.terms else build.full(size.offset, DType.I64), size)

    def coordinate(self, loop: int) -> Value:
        if self.loops is None or not 0 <= loop < len(self.loops):
            raise Unsupported(f"there is no loop {loop} here")
        line = tuple(n if axis == loop else ONE for axis, n in enumerate(self.loops))
        return Value(self.build.index(coordinate(loop), line), coordinate(loop))

    def coordinates(self) -> frozenset[str]:
        return frozenset(str(coordinate(loop)) for loop in range(len(self.loops or ())))

    def apply(
        self, name: str, *operands: Value, dtype: DType | None = None, predicate: str = ""
    ) -> Value:
        """An op of `arith` or `math`, whose result is by default like its last operand."""
        tensors = [operand.tensor for operand in operands]
        dtypes = dtype_of(tensors[-1]), DType.BOOL if predicate else dtype or dtype_of(tensors[-1])
        tensor = arithmetic.compute(self.build, name, tensors, dtypes[1], predicate)
        known = [operand.size for operand in operands if operand.size is not None]
        if len(known) < len(operands):
            return Value(tensor)
        if name not in sizes.LINEAR and any(n.variables & self.coordinates() for n in known):
            return Value(tensor)
        if name != "arith.cmpi":
            return Value(tensor, sizes.size_of(name, known, dtypes, self.facts))
        is_signed_bit = dtypes[0] is DType.BOOL and predicate[0] == "s"
        condition = None if is_signed_bit else sizes.comparison(predicate, known, self.facts)
        return Value(tensor, condition and sizes.truth(condition, self.facts), condition)

    def check(self, holds: SSAValue) -> None:
        """Only an index can fault in a kernel, so a false `holds` picks one out of range."""
        build = self.build
        zero, two = (build.full(n, DType.I64) for n in (0, 2))
        index, table = build("where", holds, zero, two), build.index(coordinate(0), (const(2),))
        picked = build.make(GatherOp, [table, index], shape_of(index), axes=(-1,))
        self.checks.append(build("eq", picked, zero))

    def checked(self, tensor: SSAValue, checks: Iterable[SSAValue]) -> SSAValue:
        """`tensor`, made to depend on `checks`, since only what an output needs is computed."""
        for each in checks:
            tensor = self.build("where", each, tensor, self.build.constant(0, tensor))
        return tensor
