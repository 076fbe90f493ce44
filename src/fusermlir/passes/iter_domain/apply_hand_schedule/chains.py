"""What a schedule's ops add up to for each tensor: read from them, and written as them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

from xdsl.ir import Block, Operation, Region, SSAValue

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import schedule as fschedule
from fusermlir.dialects.base import Op, describe
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.iter_domain import lineage
from fusermlir.errors import ScheduleRefused
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule


@dataclass(eq=False)
class Step:
    """One handle. Its readers share its first `inline` axes, or for None as many as is legal."""

    name: str
    kind: Literal["input", "partial", "compute", "copy"]
    axes: list[SSAValue]
    reducing: tuple[int, ...] = ()
    space: Space = Space.REGISTER
    inline: int | None = 0
    strict: bool = False
    is_placed: bool = True
    op: Operation | None = None  # whose line an error cites
    layout: tuple[SSAValue, ...] = ()
    swizzles: tuple[tuple[SSAValue, SSAValue], ...] = ()  # a key, and the axis that it moves
    mma: tuple[int, ...] = ()
    tma: tuple[int, ...] = ()
    way: str | None = None  # in which a cache is filled
    stages: int = 0
    specialized: bool = False
    handle: SSAValue | None = None

    def refusal(self, number: int | None, complaint: str) -> ScheduleRefused:
        where = "" if number is None else f", axis {number}"
        message = f"cannot schedule {self.name}{where}: {complaint}"
        return ScheduleRefused(describe(self.op, message) if self.op else message)

    def not_covered(self, cause: str = "") -> ScheduleRefused:
        return self.refusal(None, f"its loop axes do not meet each of its elements once{cause}")

    def kept(self) -> list[SSAValue]:
        return [axis for number, axis in enumerate(self.axes) if number not in self.reducing]


@dataclass(eq=False)
class Chain:
    """The steps that lead to a matched tensor: partial reductions, the op itself, and caches."""

    match: fschedule.MatchOp
    steps: list[Step]
    gives: dict[str, tuple[SSAValue, ...]] = field(default_factory=dict)  # each tensor's roots
    values: dict[SSAValue, tuple[SSAValue, ...]] = field(default_factory=dict)  # once found

    @property
    def own(self) -> int:
        """The number of the step that is the op itself."""
        return next(n for n, step in enumerate(self.steps) if step.kind in ("input", "compute"))

    @property
    def is_on_tensor_cores(self) -> bool:
        """If it is a product. What follows one may be bound alike."""
        return any(step.mma for step in self.steps[: self.own + 1])

    def matched(self) -> dict[str, tuple[SSAValue, ...]]:
        roots = (r for n, r in enumerate(self.match.roots) if n not in self.match.reducing.data)
        return {self.match.tensor.data: tuple(roots)}


def read_chains(ops: Iterable[Operation]) -> list[Chain]:
    chains: list[Chain] = []
    known: dict[SSAValue, tuple[Chain, Step]] = {}
    for op in ops:
        if isinstance(op, fschedule.MatchOp):
            name = op.result.name_hint or op.tensor.data
            step = Step(name, "compute", [*op.roots], op.reducing.data, is_placed=False, op=op)
            chains.append(Chain(op, [step]))
            known[op.result] = chains[-1], step
        elif isinstance(op, fschedule.ScheduleOp):
            chain, step = known[op.operands[0]]
            if op.results:
                known[op.results[0]] = chain, _add_step(op, chain.steps, step)
            elif isinstance(op, fschedule.GivesOp):
                chain.gives[op.tensor.data] = tuple(op.roots)
            elif isinstance(op, fschedule.PlaceOp):
                step.axes, step.reducing = [*op.axes], op.reducing.data
                step.is_placed, step.op, step.mma, step.tma = True, op, op.mma.data, op.tma.data
            elif isinstance(op, fschedule.TravelOp):
                step.way, step.space = op.way.data, fschedule.WAYS[op.way.data]
            elif isinstance(op, fschedule.RingOp):
                step.stages, step.specialized = op.stages.data, op.specialized.data
            elif isinstance(op, fschedule.SpaceOp):
                step.space = op.space.data
            elif isinstance(op, fschedule.LayoutOp):
                step.layout = tuple(op.axes)
                step.swizzles = tuple((op.axes[key], op.axes[moved]) for key, moved in op.pairs())
            elif isinstance(op, fschedule.InlineOp):
                step.inline = None if op.position is None else op.position.data
                step.strict = step.inline is not None and not op.best_effort.data
    for handle, (_, step) in known.items():
        step.handle = handle
        if step.way and step.space is not fschedule.WAYS[step.way]:
            raise step.refusal(None, f"{step.way} fills a {fschedule.WAYS[step.way]} buffer")
    return chains


def _add_step(op: Operation, steps: list[Step], step: Step) -> Step:
    name = op.results[0].name_hint or f"{step.name}_cache"
    new = Step(name, step.kind, step.axes, step.reducing, op=op)
    steps.insert(steps.index(step) + isinstance(op, fschedule.CacheAfterOp), new)
    if isinstance(op, fschedule.RfactorOp):
        if step.kind == "copy" or not set(op.reducing.data) <= set(step.reducing):
            raise replace(step, op=op).refusal(None, "rfactor takes axes that it reduces")
        new.kind, new.reducing = "partial", op.reducing.data
        left = [number for number in range(len(step.axes)) if number not in new.reducing]
        step.axes = new.kept()
        step.reducing = tuple(n for n, old in enumerate(left) if old in step.reducing)
    else:
        copy = new if isinstance(op, fschedule.CacheAfterOp) else step
        new.mma = step.mma * (copy is step)
        copy.kind, copy.axes, copy.reducing, copy.mma = "copy", step.kept(), (), ()
    return new


class ScheduleWriter:
    """Its `axes` are made as a scheduler makes a kernel's, so equal transforms are one value."""

    def __init__(self, program: ProgramOp) -> None:
        self.axes = Schedule(fiter.KernelOp.make(title="axes"), Sizes(program))
        self._ops: list[Operation] = []

    def bind(self, axis: SSAValue, binding: Binding) -> SSAValue:
        name = binding.replace(".", "_")
        return axis if binding is Binding.SERIAL else self.axes.bind(axis, binding, name) or axis

    def _add(self, kind: type[Op], *operands: SSAValue, **properties: Any) -> Operation:
        self._ops.append(kind.make(operands, **properties))
        return self._ops[-1]

    def write(self, chain: Chain, matched: Step) -> None:
        """`matched` is the step that the handle of the match stands for."""
        self._ops.append(chain.match)
        add, steps, first = self._add, chain.steps, chain.steps.index(matched)
        handles = {matched: chain.match.results[0]}
        for name, roots in chain.gives.items() if chain.gives != chain.matched() else ():
            add(fschedule.GivesOp, handles[matched], *roots, tensor=name)
        for reader, step in pairwise(steps[first::-1]):
            kind = fschedule.CacheBeforeOp if reader.kind == "copy" else fschedule.RfactorOp
            handles[step] = add(kind, handles[reader]).results[0]
        for source, step in pairwise(steps[first:]):
            handles[step] = add(fschedule.CacheAfterOp, handles[source]).results[0]
        for step in steps:
            handles[step].name_hint = step.name
            if step.is_placed:
                numbered = {"reducing": step.reducing, "mma": step.mma, "tma": step.tma}
                add(fschedule.PlaceOp, handles[step], *step.axes, **numbered)
            if step.way:
                add(fschedule.TravelOp, handles[step], way=step.way)
            if step.stages:
                ring = {"stages": step.stages, "specialized": step.specialized}
                add(fschedule.RingOp, handles[step], **ring)
            if step.space is not Space.REGISTER and not step.way:
                add(fschedule.SpaceOp, handles[step], space=step.space)
            if step.space is not Space.REGISTER and step.layout:
                numbers = tuple(step.layout.index(axis) for pair in step.swizzles for axis in pair)
                add(fschedule.LayoutOp, handles[step], *step.layout, swizzling=numbers)
            if step.inline != 0:
                lenient = step.inline is not None and not step.strict
                add(fschedule.InlineOp, handles[step], position=step.inline, best_effort=lenient)

    def finish(self) -> Region:
        """What was written, after the axes that it uses. The next schedule starts empty."""
        ops, self._ops, copies = self._ops, [], dict[SSAValue, SSAValue]()
        used = {source.op for op in ops for value in op.operands for source in lineage(value)}
        axes = (op for op in self.axes.kernel.block.ops if op in used)
        return Region(Block([op.clone(copies) for op in (*axes, *ops)]))
