"""`fd.sched`: the scheduling calls. Axis numbers refer to a tensor's loop axes as they are now."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fusermlir.dialects.hardware import Space
from fusermlir.errors import FusionError, ScheduleRefused
from fusermlir.frontend.graph import Graph
from fusermlir.frontend.handles import Scalar, Tensor
from fusermlir.frontend.recording import Recorder, journaled, users_line
from fusermlir.frontend.scheduling.enums import CacheOp, LoadStoreOpType, MemoryType, ParallelType
from fusermlir.frontend.scheduling.loops import Loops
from fusermlir.frontend.scheduling.methods import Intermediate, Schedulable
from fusermlir.frontend.scheduling.tensors import Tensors
from fusermlir.passes.iter_domain.apply_hand_schedule.plan import Axis, Merged, Root

if TYPE_CHECKING:
    from fusermlir.frontend.ops import Operators

_SPACES = {"local": Space.REGISTER, "shared": Space.SHARED, "global": Space.GLOBAL}
_Change = Callable[[Tensors], object]


class SchedulingRecorder(Recorder):
    """Lets a tensor find its definition's schedule."""

    sched: SchedulingCalls


def _expect(argument: object, kind: type) -> None:
    if not isinstance(argument, kind):
        raise TypeError(f"expected a {kind.__name__}, got {argument!r}")


def _either(tensor: Schedulable | None, reference_tv: Schedulable | None) -> Schedulable | None:
    """The two spellings name the parameter differently. Not `or`: a comparison may be false."""
    return reference_tv if tensor is None else tensor


def _text(axis: Axis) -> str:
    if isinstance(axis, Root):
        return f"i{axis.number}"
    if isinstance(axis, Merged):
        return f"({_text(axis.outer)}*{_text(axis.inner)})"
    fixed = axis.is_inner == axis.inner_split
    return str(axis.factor) if fixed else f"{_text(axis.source)}/{axis.factor}"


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
            for change in self._changes:
                change(tensors)
            self._known = count, tensors
        return self._known[1]

    def _apply(self, call: str, change: _Change) -> None:
        try:
            tensors, self._known = self._tensors(), None  # a refused call may leave half a change
            change(tensors)
        except ScheduleRefused as error:
            raise ScheduleRefused("{}: {} (at {}:{})".format(call, error, *users_line())) from None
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

    def _edit(self, call: str, tensor: object, change: Callable[[Loops], object]) -> None:
        key = self._key(tensor)
        self._apply(call, lambda tensors: change(tensors[key]))

    def _add(
        self, call: str, tensor: object, add: Callable[[Tensors, Loops, object], None]
    ) -> Intermediate:
        key, new = self._key(tensor), object()
        self._apply(call, lambda tensors: add(tensors, tensors[key], new))
        return Intermediate(self._ops, new)

    def _spread(
        self,
        call: str,
        reference: object,
        selected: Sequence[Schedulable],
        change: Callable[[Loops, Loops], object],
    ) -> None:
        """Change each of `selected`, or each tensor, after the model of `reference`."""
        key, keys = self._key(reference), list(map(self._key, selected))

        def spread(tensors: Tensors) -> None:
            for loops in [tensors[k] for k in keys] or tensors:
                change(loops, tensors[key])

        self._apply(call, spread)

    def _axis_count(self, tensor: Schedulable) -> int:
        return len(self._tensors()[self._key(tensor)].leaves)

    def _axis_number(self, tensor: Schedulable, axis: int) -> int:
        return self._tensors()[self._key(tensor)].number(axis)

    def split(
        self, arg: Schedulable, dim: int, factor: int | Scalar, inner_split: bool = True
    ) -> None:
        """n becomes [ceil(n/factor), factor], or the reverse. The tail is guarded."""
        given: Any = factor._constant if isinstance(factor, Scalar) else factor
        if isinstance(given, bool) or not hasattr(given, "__index__"):
            raise TypeError(f"the factor must be a constant integer, got {factor!r}")
        count, inner = operator.index(given), bool(inner_split)
        self._edit("split", arg, lambda loops: loops.split(dim, count, inner))

    def merge(self, arg: Schedulable, dim: int, inner: int | None = None) -> None:
        """One axis for `dim` and `inner`, by default the next, in the place of the earlier."""

        def merge(loops: Loops) -> None:
            loops.merge(dim, loops.number(dim) + 1 if inner is None else inner)

        self._edit("merge", arg, merge)

    def reorder(self, arg: Schedulable, old2new: Mapping[int, int]) -> None:
        """Moves some axes. The others keep their order."""
        _expect(old2new, Mapping)
        moves = dict(old2new)
        self._edit("reorder", arg, lambda loops: loops.reorder(moves))

    def parallelize(self, tensor: Schedulable, axis: int, parallel_type: ParallelType) -> None:
        _expect(parallel_type, ParallelType)
        self._edit("parallelize", tensor, lambda loops: loops.parallelize(axis, parallel_type))

    def rfactor(self, arg: Schedulable, dims: Sequence[int]) -> Intermediate:
        """A new producer that reduces `dims`. `arg` reduces what is left."""
        axes = list(dims)
        return self._add("rfactor", arg, lambda all, loops, key: all.rfactor(loops, axes, key))

    reduction_factor = rfactor

    def cache_after(
        self,
        tensor: Schedulable,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
    ) -> Intermediate:
        """A copy that the readers of `tensor` read instead. A pass chooses the cache hints."""
        _expect(cache_op, CacheOp)
        self._expect_plain("cache_after", tensor, op_type)
        return self._add("cache_after", tensor, Tensors.cache_after)

    def cache_before(
        self, tensor: Schedulable, op_type: LoadStoreOpType = LoadStoreOpType.set
    ) -> Intermediate:
        """A tensor that takes over the computation, and which `tensor` then copies."""
        self._expect_plain("cache_before", tensor, op_type)
        return self._add("cache_before", tensor, Tensors.cache_before)

    def _expect_plain(self, call: str, tensor: Schedulable, op_type: LoadStoreOpType) -> None:
        def refuse(loops: Loops) -> None:
            raise loops.refusal(None, f"LoadStoreOpType.{op_type.name} is not supported")

        _expect(op_type, LoadStoreOpType)
        if op_type is not LoadStoreOpType.set:
            self._edit(call, tensor, refuse)

    def set_memory_type(self, tensor: Schedulable, memory_type: MemoryType) -> None:
        _expect(memory_type, MemoryType)
        key, space = self._key(tensor), _SPACES.get(memory_type.name)

        def change(tensors: Tensors) -> None:
            loops = tensors[key]
            if space is None:
                raise loops.refusal(None, f"MemoryType.{memory_type.name} is not supported")
            if space is not Space.GLOBAL and (loops.kind == "input" or tensors.is_output(loops)):
                raise loops.refusal(None, "inputs and outputs are in global memory; cache it first")
            if not tensors.is_only_returned(loops):  # or it needs no buffer but the output
                loops.space = space

        self._apply("set_memory_type", change)

    def transform_like(
        self,
        tensor: Schedulable | None = None,
        selected_tensors: Sequence[Schedulable] = (),
        *,
        reference_tv: Schedulable | None = None,
    ) -> None:
        """Gives others the splits, merges and order of this tensor, on the axes that they have."""
        key, keys = self._key(_either(tensor, reference_tv)), list(map(self._key, selected_tensors))

        def change(tensors: Tensors) -> None:
            for loops in [tensors[k] for k in keys] or tensors:
                if loops is not tensors[key]:
                    loops.transform_like(tensors[key], tensors.roots)

        self._apply("transform_like", change)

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

        def change(loops: Loops, reference: Loops) -> None:
            shared = (axis for axis in _leading(reference, pos) if axis in loops.leaves)
            wanted = {axis: reference.bindings.get(axis, ParallelType.serial) for axis in shared}
            wanted = {axis: kind for axis, kind in wanted.items() if kind in kinds}
            for axis in wanted:
                loops.bindings.pop(axis, None)
            for axis, kind in wanted.items():
                loops.parallelize(loops.leaves.index(axis), kind)

        self._spread("parallelize_like", _either(tensor, reference_tv), selected_tensors, change)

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

        def change(loops: Loops, reference: Loops) -> None:
            outer, count = iter(_leading(reference, pos)), 0
            while count < len(loops.leaves) and loops.leaves[count] in outer:
                count += 1
            if loops.kind != "input" and loops.inline is not None and count > loops.inline:
                loops.inline, loops.strict = count, not best_effort

        self._spread("inline_at", _either(tensor, reference_tv), selected_tensors, change)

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
        return bool(self._tensors()[self._key(tensor)].reduces)

    def to_string(self, tensor: Schedulable) -> str:
        """Its name and loop axes, such as `tv1[i0 grid_x, reduce i1/128, reduce 128 block_x]`."""
        loops = self._tensors()[self._key(tensor)]
        axes = (
            "reduce " * loops.is_reduced(axis)
            + _text(axis)
            + (f" {loops.bindings[axis].name}" if axis in loops.bindings else "")
            for axis in loops.leaves
        )
        return f"{loops.name}[{', '.join(axes)}]"


def _leading(loops: Loops, pos: int) -> list[Axis]:
    """The first `pos` leaves. -1 stands for all, -2 for all but the last."""
    count = len(loops.leaves)
    if not -count - 1 <= operator.index(pos) <= count:
        raise loops.refusal(None, f"position {pos} is not among its {count} loop axes")
    return loops.leaves[: pos % (count + 1)]
