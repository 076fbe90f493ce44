"""`fd.sched`: the scheduling calls. Axis numbers refer to a tensor's loop axes as they are now."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from xdsl.ir import SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import Space
from fusermlir.errors import FusionError, ScheduleRefused
from fusermlir.frontend.graph import Graph
from fusermlir.frontend.handles import Scalar, Tensor
from fusermlir.frontend.nvfuser.axes import Domains, IterDomain
from fusermlir.frontend.recording import Recorder, journaled, users_line
from fusermlir.frontend.scheduling.enums import CacheOp, LoadStoreOpType, MemoryType, ParallelType
from fusermlir.frontend.scheduling.loops import Loops
from fusermlir.frontend.scheduling.methods import Intermediate, Schedulable
from fusermlir.frontend.scheduling.tensors import Tensors
from fusermlir.passes.iter_domain.apply_hand_schedule.loops import covers

if TYPE_CHECKING:
    from fusermlir.frontend.ops import Operators

_Method = Callable[..., None]  # of `Loops` or `Tensors`, and named as the user's call is
_Change = Callable[[Tensors], object]


class SchedulingRecorder(Recorder):
    """Lets a tensor find its definition's schedule."""

    sched: SchedulingCalls


def _expect(argument: object, kind: type) -> None:
    if not isinstance(argument, kind):
        raise TypeError(f"expected a {kind.__name__}, got {argument!r}")


def _text(axis: SSAValue) -> str:
    if isinstance(op := axis.owner, fiter.MergeOp):
        return f"({_text(op.outer)}*{_text(op.inner)})"
    if isinstance(op, fiter.SplitOp):
        fixed = (axis is op.outer) == op.fixes_outer.data
        return str(op.factor.data) if fixed else f"{_text(op.source)}/{op.factor.data}"
    return fiter.name_of(axis)


@journaled
class SchedulingCalls:
    """Each call is checked at once. All are made again if the definition has grown since."""

    def __init__(self, ops: Operators, graph: Graph, on_change: Callable[[], None]) -> None:
        self._ops, self._graph, self._on_change = ops, graph, on_change
        self._changes: list[_Change] = []
        self._known: tuple[int, Tensors] | None = None

    def _given(self) -> list[Tensor]:
        results = (call.result for call in self._ops._recorder.calls)
        flat = (x for r in results for x in (r if isinstance(r, list) else [r]))
        return [x for x in flat if isinstance(x, Tensor)]

    def _tensors(self) -> Tensors:
        count = len(self._ops._recorder.calls)
        if self._known is None or self._known[0] != count:
            tensors = Tensors(self._graph.module(), [x._value for x in self._given()])
            for x in (x for x in self._given() if x._order):
                loops, roots = tensors[x._value], tensors.roots.of(x._value)
                loops.lay_out([roots[a] for a in x._order or () if roots[a] in loops.logical])
            for change in self._changes:
                change(tensors)
            self._known = count, tensors
        return self._known[1]

    def _apply(self, call: str, change: _Change) -> None:
        try:
            tensors, self._known = self._tensors(), None  # a refused call may leave half a change
            change(tensors)
        except ScheduleRefused as error:
            complaint = str(error).removeprefix("cannot schedule ")
            where = "{}:{}".format(*users_line())
            raise ScheduleRefused(f"{call}: {complaint} (at {where})") from None
        self._known = len(self._ops._recorder.calls), tensors
        self._changes.append(change)
        self._on_change()

    def _all_or_none(self, calls: Callable[[], None]) -> None:
        """If `calls` fails it may be tried again, so it must leave nothing behind."""
        before = len(self._changes)
        try:
            calls()
        except BaseException:
            self._changes, self._known = self._changes[:before], None
            raise

    def _key(self, tensor: object) -> object:
        if not isinstance(tensor, Tensor | Intermediate):
            raise TypeError(f"expected a tensor of this fusion, got {tensor!r}")
        if tensor._ops is not self._ops:
            raise FusionError(f"{tensor} belongs to another fusion")
        return tensor._value if isinstance(tensor, Tensor) else tensor._key

    def _loops(self, tensor: object) -> Loops:
        return self._tensors()[self._key(tensor)]

    def _edit(self, change: _Method, tensor: object, *args: object) -> None:
        key = self._key(tensor)
        remedy = "parallelize_like" if change is Loops.parallelize else "transform_like"
        self._apply(change.__name__, lambda tensors: change(tensors.asked(key, remedy), *args))

    def _add(self, add: _Method, tensor: object, *args: object) -> Intermediate:
        key, new = self._key(tensor), object()
        self._apply(add.__name__, lambda t: add(t, t.asked(key, "transform_like"), new, *args))
        return Intermediate(self._ops, new)

    def _spread(
        self, change: _Method, model: tuple[object, object], selected: Sequence[object], *args: Any
    ) -> None:
        """Change each of `selected`, or each tensor, after a model that has two keywords."""
        key = self._key(model[model[0] is None])  # not `or`: a comparison may be false
        keys = list(map(self._key, selected))

        def spread(tensors: Tensors) -> None:
            for loops in (chosen := [tensors[k] for k in keys] or list(tensors)):
                change(loops, tensors[key], *args)
            tensors.pass_on(change.__name__, tensors[key], chosen)

        self._apply(change.__name__, spread)

    def split(
        self, arg: Schedulable, dim: int, factor: int | Scalar, inner_split: bool = True
    ) -> None:
        """n becomes [ceil(n/factor), factor], or the reverse. The tail is guarded."""
        given: Any = factor._constant if isinstance(factor, Scalar) else factor
        if isinstance(given, bool) or not hasattr(given, "__index__"):
            raise TypeError(f"the factor must be a constant integer, got {factor!r}")
        self._edit(Loops.split, arg, dim, operator.index(given), bool(inner_split))

    def merge(self, arg: Schedulable, dim: int, inner: int | None = None) -> None:
        """One axis for `dim` and `inner`, by default the next, in the place of the earlier."""
        self._edit(Loops.merge, arg, dim, inner)

    def reorder(self, arg: Schedulable, old2new: Mapping[int, int]) -> None:
        """Moves some axes. The others keep their order."""
        _expect(old2new, Mapping)
        self._edit(Loops.reorder, arg, dict(old2new))

    def parallelize(self, tensor: Schedulable, axis: int, parallel_type: ParallelType) -> None:
        _expect(parallel_type, ParallelType)
        self._edit(Loops.parallelize, tensor, axis, parallel_type)

    def rfactor(self, arg: Schedulable, dims: Sequence[int]) -> Intermediate:
        """A new producer that reduces `dims`. `arg` reduces what is left."""
        return self._add(Tensors.rfactor, arg, list(dims))

    reduction_factor = rfactor

    def cache_after(
        self,
        tensor: Schedulable,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
    ) -> Intermediate:
        """A copy that the readers of `tensor` read instead. A pass chooses the cache hints."""
        _expect(cache_op, CacheOp)
        _expect(op_type, LoadStoreOpType)
        return self._add(Tensors.cache_after, tensor, op_type)

    def cache_before(
        self, tensor: Schedulable, op_type: LoadStoreOpType = LoadStoreOpType.set
    ) -> Intermediate:
        """A tensor that takes over the computation, and which `tensor` then copies."""
        _expect(op_type, LoadStoreOpType)
        return self._add(Tensors.cache_before, tensor, op_type)

    def set_memory_type(self, tensor: Schedulable, memory_type: MemoryType) -> None:
        _expect(memory_type, MemoryType)
        key = self._key(tensor)
        self._apply("set_memory_type", lambda tensors: tensors.set_memory(key, memory_type))

    def circular_buffer(
        self, tv: Schedulable, number_of_stages: int, prefetch_distance: int = -1
    ) -> None:
        """The cache of a product's operand holds so many steps' tiles, and is filled ahead."""
        self._ring("circular_buffer", tv, number_of_stages, prefetch_distance)

    def warp_specialize(
        self,
        tv: Schedulable,
        number_of_stages: int,
        prefetch_distance: int,
        parallel_type: ParallelType,
        num_registers: tuple[int, int] | None = None,
    ) -> None:
        """As `circular_buffer`, for a cache that `tma` fills: further warps do only that."""
        _expect(parallel_type, ParallelType)
        if parallel_type not in (ParallelType.block_y, ParallelType.block_z):
            complaint = f"a product's warps lie along block_y or block_z, not {parallel_type.name}"
            raise ScheduleRefused(f"warp_specialize: {complaint}")
        if num_registers is not None:
            complaint = "specialize-warps shares out the registers itself; leave num_registers out"
            raise ScheduleRefused(f"warp_specialize: {complaint}")
        self._ring("warp_specialize", tv, number_of_stages, prefetch_distance)

    def _ring(self, call: str, tensor: Schedulable, stages: int, distance: int) -> None:
        key, numbers = self._key(tensor), (operator.index(stages), operator.index(distance))
        self._apply(call, lambda t: t[key].make_ring(*numbers, call == "warp_specialize"))

    def swizzle(self, tensor: Schedulable, x: int, y: int) -> None:
        """Its buffer holds step j of loop axis `y` at j XOR the step of `x`. No loop changes."""
        key = self._key(tensor)
        self._apply("swizzle", lambda tensors: tensors.with_own_buffer(key).swizzle(x, y))

    def set_allocation_domain(
        self, tensor: Schedulable, axes: Sequence[IterDomain], contiguity: object = True
    ) -> None:
        """The axes of its buffer, outermost first. Whatever `contiguity` allows, it has no gaps."""
        key, loops = self._key(tensor), self._loops(tensor)
        for axis in axes:
            _expect(axis, IterDomain)

        def found(loops: Loops) -> list[SSAValue]:
            chosen = [a for a in map(Domains(tensor, loops).find, axes) if not loops.is_reduced(a)]
            kept = (leaf for leaf in loops.logical if not loops.is_reduced(leaf))
            if not covers(chosen, kept):
                raise loops.refusal(None, f"{list(axes)} do not meet each of its elements once")
            return chosen

        may_be_output = key in self._graph.outputs or not self._ops._recorder.closed
        if isinstance(tensor, Tensor) and may_be_output and loops.space is Space.REGISTER:
            roots, chosen = self._tensors().roots.of(tensor._value), found(loops)
            if {*chosen} <= {
                *roots
            }:  # which is no schedule yet, so the automatic one may follow it
                places = [chosen[::-1].index(r) if r in chosen else len(roots) for r in roots]
                ranks = sorted(range(len(roots)), key=places.__getitem__)
                order = [ranks.index(axis) for axis in range(len(roots))]
                self._ops._recorder.definition.set_stride_order(tensor, order)
                return
        self._apply(
            "set_allocation_domain", lambda t: t.with_own_buffer(key).lay_out(found(t[key]))
        )

    def bounded_transform_backward(
        self,
        from_tv: Schedulable,
        pos: int,
        to: Sequence[Schedulable],
        propagate_parallel_type: bool = False,
    ) -> None:
        """`transform_like` for its first `pos` axes, on its producers back to but without `to`."""
        key, ends = self._key(from_tv), list(map(self._key, to))

        def change(tensors: Tensors) -> None:
            leading = replace(tensors[key], axes=tensors[key].leading(pos))
            chosen = tensors.upstream(tensors[key], [tensors[end] for end in ends])
            for loops in chosen:
                loops.transform_like(leading)
                if propagate_parallel_type:
                    loops.parallelize_like(leading, -1, set(ParallelType))

        self._apply("bounded_transform_backward", change)

    def transform_like(
        self,
        tensor: Schedulable | None = None,
        selected_tensors: Sequence[Schedulable] = (),
        *,
        reference_tv: Schedulable | None = None,
    ) -> None:
        """Gives others the splits, merges and order of this tensor, on the axes that they have."""
        self._spread(Loops.transform_like, (tensor, reference_tv), selected_tensors)

    def parallelize_like(
        self,
        tensor: Schedulable | None = None,
        pos: int = -1,
        selected_tensors: Sequence[Schedulable] = (),
        selected_parallel_types: Collection[ParallelType] = (),
        propagate_padding: bool = True,
        *,
        reference_tv: Schedulable | None = None,
    ) -> None:
        """Binds the same axes of other tensors as the first `pos` of this one are bound."""
        kinds = set(selected_parallel_types) or set(ParallelType)
        for kind in kinds:
            _expect(kind, ParallelType)
        self._spread(Loops.parallelize_like, (tensor, reference_tv), selected_tensors, pos, kinds)

    def inline_at(
        self,
        tensor: Schedulable | None = None,
        pos: int = -1,
        best_effort: bool = False,
        selected_tensors: Sequence[Schedulable] = (),
        *,
        reference_tv: Schedulable | None = None,
    ) -> None:
        """Tensors share this one's first `pos` loops, if they have them, with their readers.

        Where that is not legal the schedule is refused, or with `best_effort` they share fewer.
        """
        strict = not best_effort
        self._spread(Loops.inline_at, (tensor, reference_tv), selected_tensors, pos, strict)

    def inline_most(self, selected_tensors: Sequence[Schedulable] = ()) -> None:
        """Tensors share as many loops with their readers as is legal."""
        keys = list(map(self._key, selected_tensors))

        def change(tensors: Tensors) -> None:
            for loops in [tensors[key] for key in keys] or tensors:
                if loops.kind != "input":
                    loops.inline, loops.strict = None, False

        self._apply("inline_most", change)

    def tensors(self) -> list[Schedulable]:
        """All that can be scheduled, producers first. So too the reductions inside `softmax`."""
        tensors = self._tensors()
        given = {tensors[x._value]: x for x in reversed(self._given())}
        return [
            given[t] if t in given else Intermediate(self._ops, tensors.key_of(t)) for t in tensors
        ]

    def is_reduction(self, tensor: Schedulable) -> bool:
        return bool(self._loops(tensor).reduces)

    def to_string(self, tensor: Schedulable) -> str:
        """Its name and loop axes, such as `tv1[i0 grid_x, reduce i1/128, reduce 128 block_x]`."""
        loops = self._loops(tensor)
        axes = (
            "reduce " * loops.is_reduced(axis)
            + _text(axis)
            + (f" {loops.bindings[axis].name}" if axis in loops.bindings else "")
            for axis in loops.axes
        )
        return f"{loops.name}[{', '.join(axes)}]"
