"""Makes a schedule's axes again in a kernel, from that kernel's roots."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.hardware import BLOCK, GRID, Binding
from fusermlir.dialects.iter_domain import binding_of, lineage, name_of, roots_of
from fusermlir.dialects.target import WARP, Target
from fusermlir.errors import ScheduleRefused
from fusermlir.index import ONE, ZERO, Expr, at_least, const, dense_strides, dot
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Step
from fusermlir.passes.iter_domain.apply_hand_schedule.lowering import IndexedTensor
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule

_MOST = {Binding.BLOCK_Z: 64, **dict.fromkeys(GRID, 2**31 - 1)}  # a tall grid is folded later
_LONGEST_UNROLL = 1024
_NAMES = {Binding.LANES: "lane", Binding.UNROLL: "unrolled"}


class Loop(NamedTuple):
    """The kernel's `axis` for the step's axis of this `number`."""

    step: Step
    number: int
    axis: SSAValue

    @property
    def reduced(self) -> bool:
        return self.number in self.step.reducing

    @property
    def binding(self) -> Binding:
        return binding_of(self.step.axes[self.number])

    def refusal(self, complaint: str) -> ScheduleRefused:
        return self.step.refusal(self.number, complaint)


class Placed(NamedTuple):
    """A step, and its loops in one kernel."""

    step: Step
    loops: list[Loop]


def covers(leaves: Sequence[SSAValue], roots: Iterable[SSAValue]) -> bool:
    """Whether the indices of `roots` follow from `leaves`, none of which overlaps another."""
    users: dict[SSAValue, Operation | None] = dict.fromkeys(leaves)
    ops = {axis.op for leaf in leaves for axis in lineage(leaf)}
    overlaps = any(users.setdefault(source, op) is not op for op in ops for source in op.operands)

    def is_known(axis: SSAValue) -> bool:
        return axis in users and ((op := users[axis]) is None or all(map(is_known, op.results)))

    return not overlaps and len(set(leaves)) == len(leaves) and all(map(is_known, roots))


class LoopMaker:
    """An axis of extent 1 has no root in the kernel, and makes no loop."""

    def __init__(self, schedule: Schedule, tensors: Iterable[IndexedTensor]) -> None:
        """Where `tensors` disagree about a root, the first has it."""
        self._schedule, self._sizes = schedule, schedule.sizes
        self._kernel_roots = dict(schedule.axes)
        self._roots: dict[SSAValue, SSAValue] = {}
        for tensor in tensors:
            self._roots = self._roots_of(tensor) | self._roots
        self._pads_warps = False

    def _roots_of(self, tensor: IndexedTensor) -> dict[SSAValue, SSAValue]:
        """Where a reshape lies between, the kernel's roots are merged and split to give these."""
        runs: list[tuple[set[str], list[int]]] = []
        for number, index in enumerate(tensor.at):
            names, numbers = set(index.variables & self._kernel_roots.keys()), [number]
            for run in [run for run in runs if run[0] & names]:
                runs.remove(run)
                names, numbers = names | run[0], sorted(numbers + run[1])
            runs += [(names, numbers)] if names else []
        offset = dot(tensor.at, dense_strides(tensor.shape))
        found = {}
        for names, (outermost, *inner) in runs:
            ordered = sorted(names, key=lambda name: (-self._stride(offset, name), name))
            rest = self._schedule.join(map(self._kernel_roots.get, ordered), "merged")
            for number in reversed(inner):
                rest, found[number] = self._schedule.split(rest, tensor.shape[number])
            found[outermost] = rest
        return {tensor.roots[number]: axis for number, axis in found.items()}

    def _stride(self, offset: Expr, name: str) -> int:
        origin = dict.fromkeys(offset.variables - self._sizes.symbols, ZERO)
        step = offset.substitute(origin | {name: ONE}) - offset.substitute(origin)
        return abs(self._sizes.peek(step))

    def _replay(self, axis: SSAValue, roots: Mapping[SSAValue, SSAValue]) -> SSAValue | None:
        op = axis.owner
        assert isinstance(op, fiter.Transform)
        if axis in roots:
            return roots[axis]
        # Two roots of the schedule may be one in the kernel, as for a diagonal.
        source = self._schedule.merge(dict.fromkeys(self._replay(a, roots) for a in op.operands))
        if not isinstance(op, fiter.SplitOp) or source is None:
            return source
        stem, *others = map(name_of, roots_of(source))
        names = ("outer", "inner") if others else (f"{stem}_outer", f"{stem}_inner")
        halves = self._schedule.split(source, op.factor.data, names, outer=op.fixes_outer.data)
        return halves[axis is op.inner]

    def made_of(self, axis: SSAValue, known: Mapping[SSAValue, SSAValue]) -> SSAValue | None:
        """The kernel's axis for one of the schedule's, some of whose sources are `known`."""
        return self._replay(axis, {**self._roots, **known})

    def unbound(self, step: Step, own: IndexedTensor | None = None) -> list[Loop]:
        """A tensor's `own` index in the kernel overrules all others."""
        roots = self._roots if own is None else self._roots | self._roots_of(own)
        made = enumerate(self._replay(axis, roots) for axis in step.axes)
        return [Loop(step, number, axis) for number, axis in made if axis is not None]

    def layout(self, step: Step) -> dict[SSAValue, SSAValue]:
        """The kernel's axis for each of the step's buffer."""
        made = ((axis, self._replay(axis, self._roots)) for axis in step.layout)
        return {axis: ours for axis, ours in made if ours is not None}

    def check_launch(self, loops: Iterable[Loop], target: Target) -> None:
        """Refuse bindings that the GPU cannot launch. This comes before any `bound`."""
        threads = target.threads_per_block
        longest: dict[Binding, tuple[int, Loop]] = {}
        extents: dict[Binding, dict[Expr, None]] = {}
        for loop in loops:
            binding, extent = loop.binding, self._schedule.extent(loop.axis)
            count, most = self._sizes.peek(extent), _MOST.get(binding, threads)
            if binding.is_unrolled and (extent.terms or count > _LONGEST_UNROLL):
                complaint = f"to unroll or vectorize needs a constant up to {_LONGEST_UNROLL}"
                raise loop.refusal(f"its extent is {extent}, but {complaint}")
            if binding.is_hardware and not self._sizes.holds(at_least(most, extent)):
                raise loop.refusal(f"its extent is {count}, but {binding} ends at {most}")
            if binding in BLOCK:
                extents.setdefault(binding, {})[extent] = None
                if count >= longest.get(binding, (0,))[0]:
                    longest[binding] = count, loop
        counts = [longest[dimension][0] if dimension in longest else 1 for dimension in BLOCK]
        if math.prod(counts) > threads:
            _, loop = max(longest.values(), key=lambda found: found[0])
            shape = " x ".join(map(str, counts))
            raise loop.refusal(f"a block of {shape} has more than {threads} threads")
        padded = _whole_warps(counts[0])
        self._pads_warps = padded * counts[1] * counts[2] <= threads
        counts[0] = padded if self._pads_warps else counts[0]
        for dimension, count in zip(BLOCK, counts, strict=True):
            for extent in extents.get(dimension, ()):
                self._sizes.holds(at_least(count, extent))  # so that larger sizes are checked anew

    def bound(self, loop: Loop) -> Loop:
        axis, binding = loop.axis, loop.binding
        if binding is Binding.SERIAL:
            return loop
        extent = self._schedule.extent(axis)
        if binding is Binding.BLOCK_X and extent.terms and self._pads_warps:
            # Shuffles need a count of threads that is known, and best a multiple of the warp.
            padded = _whole_warps(self._sizes.peek(extent))
            self._sizes.holds(at_least(padded, extent))
            self._sizes.holds(at_least(extent, max(padded - WARP, 0) + 1))
            axis = self._schedule.resize(axis, ZERO, const(padded), "padded")
        elif binding.is_unrolled and fiter.extent_of(axis).terms:
            axis = self._schedule.resize(axis, ZERO, extent, "padded")  # constant only by the facts
        made = self._schedule.bind(axis, binding, _NAMES.get(binding, binding.replace(".", "_")))
        return loop._replace(axis=made or axis)


def _whole_warps(threads: int) -> int:
    return -(-threads // WARP) * WARP
