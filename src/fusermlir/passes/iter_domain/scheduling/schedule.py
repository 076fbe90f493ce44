"""Edits a kernel's schedule. Automatic schedulers and hand schedules write `fiter` through this."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

from xdsl.ir import Attribute, Operation, SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.analysis.names import Names
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import Stage, extent_of, lineage, name_of, roots_of
from fusermlir.dialects.types import dtype_of, scalar_type
from fusermlir.errors import ScheduleRefused
from fusermlir.index import ZERO, Expr, ExprLike, at_least, const, equal, var
from fusermlir.passes.remarks import remark
from fusermlir.scalars.combiners import COMBINERS
from fusermlir.scalars.dtypes import DType, Number
from fusermlir.scalars.functions import FUNCTIONS

S = TypeVar("S", bound=Stage)


def present(*axes: SSAValue | None) -> tuple[SSAValue, ...]:
    """Without those that stand for an extent of 1."""
    return tuple(axis for axis in axes if axis is not None)


class Schedule:
    """Makes the axes of its `kernel`, and moves stages onto them. `sizes` is the program's `Sizes`.

    An axis is an SSA value, and `axes` has each by its name. Equal transforms of one axis give the
    same value, and so do equal nests. Where None is taken or given, it is an axis of extent 1.
    """

    def __init__(self, kernel: fiter.KernelOp, sizes: Sizes) -> None:
        self.kernel, self.sizes = kernel, sizes
        ops = list(kernel.block.ops)
        self.axes = {
            name_of(r): r for op in ops if isinstance(op, fiter.Transform) for r in op.results
        }
        lookups = (name_of(op.result) for op in ops if isinstance(op, fiter.LookupOp))
        self.names = Names([*sizes.symbols, *self.axes, *lookups])
        self._made: dict[object, Sequence[SSAValue]] = {}
        self._last_axis: Operation | None = None

    def _insert(self, op: Operation) -> None:
        """After the last axis or nest. `prune` may have erased the one that was."""
        block, last = self.kernel.block, self._last_axis
        if last is None or last.parent is None:
            axes = (o for o in reversed(block.ops) if isinstance(o, fiter.Transform | fiter.NestOp))
            last = next(axes, None)
        block.add_op(op) if last is None else block.insert_op_after(op, last)

    def extent(self, axis: SSAValue) -> Expr:
        """The extent of `axis`, simplified."""
        return self.sizes.facts.simplify(extent_of(axis))

    def _transform(
        self, kind: Any, axes: Sequence[SSAValue], names: Sequence[str], **properties: Any
    ) -> Sequence[SSAValue]:
        key = (kind, *axes, *properties.items())
        if key not in self._made or self._made[key][0].owner.parent is None:
            op = kind.make(axes, location=self.kernel.location, **properties)
            self._insert(op)
            self._last_axis, self._made[key] = op, op.results
            for result, name in zip(op.results, names, strict=True):
                if kind is fiter.NestOp:
                    result.name_hint = name
                else:
                    self.axes[name_of(named(result, self.names.fresh(name)))] = result
        return self._made[key]

    def root(self, extent: Expr, name: str) -> SSAValue:
        """A new axis that is made from no other."""
        self._made.pop((fiter.AxisOp, ("extent", extent)), None)  # equal roots are not one axis
        return self._transform(fiter.AxisOp, (), [name], extent=extent)[0]

    def split(
        self,
        axis: SSAValue,
        factor: ExprLike,
        names: tuple[str, str] = ("outer", "inner"),
        *,
        outer: bool = False,
    ) -> tuple[SSAValue, SSAValue]:
        """The outer and the inner part. The inner has extent `factor`; with `outer`, the outer."""
        parts = self._transform(
            fiter.SplitOp, [axis], names, factor=const(factor), fixes_outer=outer
        )
        return parts[0], parts[1]

    def merge(self, axes: Iterable[SSAValue | None], name: str = "merged") -> SSAValue | None:
        """One axis for those given, outermost first; None for none."""
        merged = None
        for axis in axes:
            if axis is not None:
                merged = (
                    axis
                    if merged is None
                    else self._transform(fiter.MergeOp, [merged, axis], [name])[0]
                )
        return merged

    def resize(self, axis: SSAValue, left: Expr, extent: Expr, name: str) -> SSAValue:
        """An axis of `extent` in which `axis` starts at `left`."""
        return self._transform(fiter.ResizeOp, [axis], [name], left=left, extent=extent)[0]

    def padded(self, axis: SSAValue, extent: int) -> SSAValue:
        """`axis`, lengthened at its end if it is not known to have this extent."""
        if not self.sizes.holds(at_least(extent, extent_of(axis))):
            raise ScheduleRefused(f"axis {name_of(axis)} is longer than the {extent} meant for it")
        fits = extent_of(axis).constant == extent
        return axis if fits else self.resize(axis, ZERO, const(extent), "padded")

    def reverse(self, axis: SSAValue) -> SSAValue:
        """`axis`, from its end."""
        return self._transform(fiter.ReverseOp, [axis], ["backwards"])[0]

    def swizzle(self, axis: SSAValue, key: Expr) -> SSAValue:
        """`axis`, whose extent is a power of two, in an order XORed with `key`."""
        return self._transform(fiter.SwizzleOp, [axis], ["swizzled"], key=key)[0]

    def join(self, axes: Iterable[SSAValue | None], name: str) -> SSAValue:
        """`merge`, where at least one axis is given."""
        merged = self.merge(axes, name)
        assert merged is not None
        return merged

    @overload
    def bind(self, axis: SSAValue, binding: Binding, name: str) -> SSAValue: ...
    @overload
    def bind(self, axis: None, binding: Binding, name: str) -> None: ...
    def bind(self, axis: SSAValue | None, binding: Binding, name: str) -> SSAValue | None:
        """`axis` on blocks or threads, unrolled, or as the lanes of a wide access."""
        if axis is None:
            return None
        return self._transform(fiter.ParallelizeOp, [axis], [name], binding=binding)[0]

    def peel(
        self, axis: SSAValue | None, count: int, binding: Binding, name: str
    ) -> tuple[SSAValue | None, SSAValue | None]:
        """Bind the innermost `count` of `axis`. Gives the rest and that part; None stands for 1."""
        if axis is None or count == 1:
            return axis, None
        if extent_of(axis).constant == count:
            return None, self.bind(axis, binding, name)
        rest, part = self.split(axis, count, ("rest", "part"))
        return rest, self.bind(part, binding, name)

    def nest(self, axes: Iterable[SSAValue]) -> SSAValue:
        """The list of axes that a stage runs over. Its loops are outermost first."""
        return self._transform(fiter.NestOp, list(axes), ["nest"])[0]

    def place(
        self, leaves: Iterable[SSAValue | None], stages: Iterable[Stage] | None = None
    ) -> None:
        """Move stages from their roots to those of `leaves`, in that order, that they depend on."""
        ordered = [leaf for leaf in leaves if leaf is not None]
        sources = {leaf: set[SSAValue](lineage(leaf)) for leaf in ordered}
        for stage in self.kernel.stages() if stages is None else stages:
            roots, spanned = set(stage.axes), set(stage.axes)
            chosen = self._determining(spanned, sources)
            while isinstance(stage, fiter.StoreOp) and (
                more := {r for a in chosen for r in roots_of(a)} - spanned
            ):
                # Roots that were merged in would repeat the store, so it takes their first point.
                spanned |= more
                chosen = self._determining(spanned, sources)
            if extra := sorted(map(name_of, spanned - roots)):
                assert isinstance(stage, fiter.StoreOp)
                stage.set(guard=(*stage.guard.data, *(equal(var(name), 0) for name in extra)))
            if isinstance(stage, fiter.CombiningStage):
                combined = set(stage.combined)
                stage.set(over=tuple(name_of(leaf) for leaf in chosen if combined & sources[leaf]))
            stage.move_to(self.nest(chosen))

    def _determining(
        self, axes: set[SSAValue], sources: dict[SSAValue, set[SSAValue]]
    ) -> list[SSAValue]:
        """The leaves from which the indices of `axes` follow."""
        needed = set(axes)
        while True:
            chosen = [leaf for leaf, ancestors in sources.items() if ancestors & needed]
            offsets = {
                self.axes[name]
                for leaf in chosen
                for axis in sources[leaf]
                if isinstance(axis.owner, fiter.ResizeOp) and needed.intersection(lineage(axis))
                for name in axis.owner.left.data.variables & self.axes.keys()
            }
            if offsets <= needed:
                return chosen
            needed |= offsets

    def add(
        self,
        kind: type[S],
        operands: Sequence[SSAValue],
        axes: Iterable[SSAValue],
        before: Stage,
        types: Sequence[Attribute] | None = None,
        **properties: Any,
    ) -> S:
        """A new stage of this `kind` over `axes`, put in front of `before`."""
        stage = kind.make(
            [*operands, self.nest(axes)], types, location=before.location, **properties
        )
        self.kernel.block.insert_op_before(stage, before)
        return stage

    def rfactor(self, stage: fiter.ReduceOp, axes: Iterable[SSAValue | None]) -> fiter.ReduceOp:
        """Reduce those of `axes` that `stage` does in a new stage before it, and give that."""
        given = list(axes)
        first = tuple(name_of(axis) for axis in stage.combined if axis in given)
        if not first or len(first) == len(stage.over.data):
            return stage
        partial = self.add(
            fiter.ReduceOp,
            stage.inputs,
            stage.axes,
            stage,
            combiner=stage.combiner.data,
            over=first,
        )
        stage.operands = [*partial.results, self.nest(kept_axes(partial))]
        stage.set(over=tuple(name for name in stage.over.data if name not in first))
        return partial

    def go_over_twice(self, stage: fiter.ReduceOp) -> None:
        """Replace a tuple reduction over unrolled loops by plain ones, if its combiner can."""
        two_pass = COMBINERS[stage.combiner.data].two_pass
        if two_pass is None or not all(fiter.binding_of(a).is_unrolled for a in stage.combined):
            return

        def reduce(combiner: str, state: Sequence[SSAValue], role: str) -> SSAValue:
            over = stage.over.data
            made = self.add(fiter.ReduceOp, state, stage.axes, stage, combiner=combiner, over=over)
            return named(made.results[0], f"thread_{role}")

        results = two_pass(StageEmitter(self, stage), reduce, list(stage.inputs))
        roles = COMBINERS[stage.combiner.data].state
        for old, new, role in zip(stage.results, results, roles, strict=True):
            old.replace_all_uses_with(named(new, old.name_hint or f"thread_{role}"))
        self.kernel.block.erase_op(stage)

    def issue_loads_first(self) -> None:
        """Keep the loads out of their readers' unrolled loops, so all are under way at once."""
        for stage in self.kernel.stages():
            if isinstance(stage, fiter.LoadOp):
                stage.set(limit=sum(fiter.binding_of(a) is Binding.SERIAL for a in stage.loops))

    def finish(self, scheduler: str, reason: str, occupancy: int | None = None) -> None:
        """Record who chose the schedule and why, so that no other scheduler takes the kernel.

        `occupancy` asks the assembler to fit that many blocks on a multiprocessor.
        """
        title = f"{self.kernel.title.data}_{scheduler}"
        self.kernel.set(title=title, scheduler=scheduler, reason=reason, occupancy=occupancy)
        remark(self.kernel, f"{scheduler}: {reason}")
        prune(self.kernel)


class StageEmitter:
    """An `Emit` that makes stages before `before`, each over those of its axes that it needs."""

    def __init__(self, schedule: Schedule, before: Stage) -> None:
        self._schedule, self._before = schedule, before

    def __call__(self, function: str, *operands: SSAValue) -> SSAValue:
        neutral = {"mul": 1, "add": 0}.get(function)
        for value, other in (operands, operands[::-1]) if neutral is not None else ():
            if isinstance(other.owner, fiter.ConstantOp) and other.owner.value.data == neutral:
                return value
        varying = {a for v in operands if isinstance(v.owner, Stage) for a in kept_axes(v.owner)}
        dtype = FUNCTIONS[function].result_dtype([dtype_of(operand) for operand in operands])
        axes = [axis for axis in self._before.axes if axis in varying]
        return self._schedule.add(
            fiter.MapOp, operands, axes, self._before, [scalar_type(dtype)], function=function
        ).result

    def constant(self, value: Number, like: SSAValue) -> SSAValue:
        made = fiter.ConstantOp.make((), [like.type], value=value)
        self._schedule.kernel.block.insert_op_before(made, self._before)
        return made.result


def choose_without_branch(stage: Stage) -> None:
    """Make a float32 `where` a `select`: a branch around each element would serialise them."""
    chooses = isinstance(stage, fiter.MapOp) and stage.function.data == "where"
    if chooses and dtype_of(stage.results[0]) is DType.F32:
        stage.set(function="select")


def prune(kernel: fiter.KernelOp) -> None:
    """Erase the stages, nests and axes that no store needs."""
    mentioned: set[str] = set()
    for op in reversed(list(kernel.block.ops)):
        axes = [name_of(r) for r in op.results] if isinstance(op, fiter.Transform) else []
        used = any(result.first_use for result in op.results) or mentioned.intersection(axes)
        if op.results and not used:
            kernel.block.erase_op(op)
        elif isinstance(op, Stage) and op.layout is not None:
            mentioned.update(op.layout.data)
