"""The one indexer: from a stage's own axes to any other axis, and to its producers' buffers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.ir import OpResult, SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import BLOCK, Binding, Space
from fusermlir.dialects.host import storage_of
from fusermlir.dialects.iter_domain import binding_of, extent_of, name_of
from fusermlir.errors import ScheduleRefused
from fusermlir.index import ONE, ZERO, Condition, Expr, Facts, Guard, Index, at_least, product, var

NEVER: Guard = (at_least(-1, 0),)
SUMMARIES = (fiter.ReduceOp, fiter.ContractOp)  # whose results lack the axes that they run over


def refuse(stage: fiter.Stage, complaint: str) -> ScheduleRefused:
    name = next((f"%{r.name_hint}" for r in stage.results if r.name_hint), stage.name)
    return ScheduleRefused(describe(stage, f"{name}: {complaint}"))


def kept_axes(stage: fiter.Stage) -> tuple[SSAValue, ...]:
    """The axes along which a stage's value varies."""
    if isinstance(stage, SUMMARIES):
        return tuple(axis for axis in stage.axes if name_of(axis) not in stage.over.data)
    return stage.axes


def is_collective(stage: fiter.Stage) -> bool:
    if not isinstance(stage, fiter.CombiningStage):
        return False
    across = any(binding_of(axis).is_hardware for axis in stage.combined)
    return across or isinstance(stage, fiter.SortOp)


def lanes_of(stage: fiter.Stage) -> SSAValue | None:
    loops = stage.loops
    return loops[-1] if loops and binding_of(loops[-1]) is Binding.LANES else None


class Geometry:
    def __init__(self, kernel: fiter.KernelOp, facts: Facts) -> None:
        ops = list(kernel.block.ops)
        self.transforms = [op for op in ops if isinstance(op, fiter.Transform)]
        self.axes = {name_of(axis): axis for op in self.transforms for axis in op.results}
        self.names = {op: list(map(name_of, op.results)) for op in self.transforms}
        self.extents = {name: facts.simplify(extent_of(axis)) for name, axis in self.axes.items()}
        lookups = [
            (name_of(op.result), op.extent.data) for op in ops if isinstance(op, fiter.LookupOp)
        ]
        self.facts = facts.with_ranges([*self.extents.items(), *lookups])
        self.written = {storage_of(op.buffer) for op in ops if isinstance(op, fiter.StoreOp)}
        self._frames: dict[tuple[SSAValue, ...], Frame] = {}

    def extent(self, axis: SSAValue) -> Expr:
        return self.extents[name_of(axis)]

    def frame(self, stage: fiter.Stage) -> Frame:
        axes = stage.axes
        if axes not in self._frames:
            self._frames[axes] = Frame(self, stage)
        return self._frames[axes]

    def buffer_axes(self, stage: fiter.Stage) -> list[SSAValue]:
        """What a block's buffer for a stage holds: its unshared loops and, in memory, threads."""
        if stage.layout is not None:
            unknown = [name for name in stage.layout.data if name not in self.axes]
            if unknown:
                raise refuse(stage, f"its layout names {unknown[0]}, which is no axis")
            return [self.axes[name] for name in stage.layout.data]
        sharing = () if stage.space.data is Space.REGISTER else BLOCK
        unshared = stage.loops[stage.position.data :]
        return [a for a in kept_axes(stage) if a in unshared or binding_of(a) in sharing]

    def determined_by(self, axes: Iterable[SSAValue]) -> set[SSAValue]:
        """The axes whose indices follow from those of `axes`."""
        known = set(axes)
        for op in reversed(self.transforms):
            known.update(op.operands if known.issuperset(op.results) else ())
        for op in self.transforms:
            known.update(op.results if op.operands and known.issuperset(op.operands) else ())
        return known

    def check_layout(self, stage: fiter.Stage) -> None:
        """Refuse a layout in which two elements that are alive at once would have one slot."""
        sharing = () if stage.space.data is Space.REGISTER else BLOCK
        known = {*self.buffer_axes(stage), *stage.loops[: stage.position.data]}
        known.update(
            a for a in stage.axes if binding_of(a).is_hardware and binding_of(a) not in sharing
        )
        known.update(axis for axis in self.axes.values() if self.extent(axis) is ONE)
        known = self.determined_by(known)
        for axis in kept_axes(stage):
            if axis not in known:
                raise refuse(stage, f"its layout does not tell apart the steps of {name_of(axis)}")

    def locate(self, reader: fiter.Stage, axes: Sequence[SSAValue]) -> Index:
        """Where along `axes`, which are a producer's, `reader` reads."""
        frame = self.frame(reader)
        values = frame.values
        if isinstance(reader, fiter.CopyOp) and reader.substitutions.data:
            values = frame.substituted(reader)
        return tuple(frame.derive(axis, values, reader) for axis in axes)


class Frame:
    """The indices of all axes that a nest determines, in terms of its own."""

    def __init__(self, geometry: Geometry, stage: fiter.Stage) -> None:
        self._geometry = geometry
        self._leaves = {name_of(axis) for axis in stage.axes}
        self.values = {
            name: ZERO if geometry.extents[name] is ONE else var(name)
            for name in sorted(self._leaves)
        }
        undone: list[fiter.Transform] = []
        for op in reversed(geometry.transforms):
            if op.operands and self.values.keys() >= set(made := geometry.names[op]):
                indices = op.backward(tuple([self.values[name] for name in made]))
                for axis, index in zip(op.operands, indices, strict=True):
                    if name_of(axis) in self.values:
                        raise refuse(stage, f"its nest runs through axis {name_of(axis)} twice")
                    self.values[name_of(axis)] = geometry.facts.simplify(index)
                undone.append(op)
        # A resize's offset or a swizzle's key may mention axes that were worked out after it.
        for name in list(self.values):
            self.values[name] = self.resolve(self.values[name], stage)
        self._conditions = [
            (op.operands[0], condition)
            for op in undone
            for condition in op.validity(tuple(self.values[name_of(axis)] for axis in op.operands))
        ]
        self.validity = self.simplified(condition for _, condition in self._conditions)
        self._undone = undone

    @property
    def bare_validity(self) -> Guard:
        """Without what the rest implies: a split that divides its axis cannot overrun it."""
        same = self._geometry.facts.same
        exact = {
            op.source
            for op in self._undone
            if isinstance(op, fiter.SplitOp)
            and same(product(op.extents()), fiter.extent_of(op.source))
        }
        return self.simplified(c for axis, c in self._conditions if axis not in exact)

    def resolve(self, expr: Expr, stage: fiter.Stage) -> Expr:
        """`expr`, which may mention any axis, in terms of the nest's own."""
        geometry = self._geometry
        for _ in () if expr.variables <= self._leaves else geometry.transforms:
            others = sorted((expr.variables & geometry.axes.keys()) - self._leaves)
            if not others:
                break
            known = {name: self.derive(geometry.axes[name], self.values, stage) for name in others}
            expr = expr.substitute(known)
        return geometry.facts.simplify(expr)

    def derive(self, axis: SSAValue, values: dict[str, Expr], stage: fiter.Stage) -> Expr:
        """The index along `axis`, going forward from the axes in `values`."""
        name = name_of(axis)
        if name not in values:
            assert isinstance(axis, OpResult) and isinstance(axis.op, fiter.Transform)
            op = axis.op
            if self._geometry.extents[name] is ONE:
                return ZERO
            if not op.operands:
                raise refuse(stage, f"it depends on axis {name}, which its nest does not cover")
            mentioned = sorted(op.variables() & self._geometry.axes.keys())
            known = {n: self.derive(self._geometry.axes[n], values, stage) for n in mentioned}
            placeholders = tuple(var(f"operand.{number}") for number in range(len(op.operands)))
            for placeholder, operand in zip(placeholders, op.operands, strict=True):
                known[str(placeholder)] = self.derive(operand, values, stage)
            index = op.forward(placeholders)[axis.index].substitute(known)
            return self._geometry.facts.simplify(index)
        return values[name]

    def substituted(self, copy: fiter.CopyOp) -> dict[str, Expr]:
        """`values` after a copy's substitutions: what was made from those axes is unknown again."""
        changed = {name: self.resolve(expr, copy) for name, expr in copy.substitutions.data}
        stale = set(changed)
        for op in self._geometry.transforms:
            if stale & {*map(name_of, op.operands), *op.variables()}:
                stale.update(map(name_of, op.results))
        return {name: index for name, index in self.values.items() if name not in stale} | changed

    def simplified(self, guard: Iterable[Condition]) -> Guard:
        simple = self._geometry.facts.simplify_guard(guard)
        return NEVER if simple is None else simple

    def guard(self, stage: fiter.Stage) -> Guard:
        """The nest's validity together with the stage's own guard."""
        own: Guard = stage.guard.data if hasattr(stage, "guard") else ()
        if not own:
            return self.validity
        return self.simplified((*self.validity, *self.resolve_guard(own, stage)))

    def resolve_guard(self, guard: Guard, stage: fiter.Stage) -> Guard:
        return tuple(
            condition.with_expr(self.resolve(condition.expr, stage)) for condition in guard
        )

    def validity_along(self, axes: Sequence[SSAValue]) -> Guard:
        """The part of the validity that concerns the roots of `axes`."""
        roots = {root for axis in axes for root in fiter.roots_of(axis)}
        return self.simplified(
            c for a, c in self._conditions if roots.intersection(fiter.roots_of(a))
        )
