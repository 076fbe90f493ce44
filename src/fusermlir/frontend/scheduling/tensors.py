"""A definition's tensors as a schedule sees them, and the `fschedule` ops that they add up to."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue

from fusermlir.analysis.names import Names
from fusermlir.analysis.tensor.families import Families
from fusermlir.dialects import tensor as ft
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import programs
from fusermlir.dialects.schedule import WAYS, MatchOp
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import ScheduleRefused
from fusermlir.frontend.scheduling.enums import LoadStoreOpType, MemoryType, ParallelType
from fusermlir.frontend.scheduling.loops import Loops
from fusermlir.frontend.scheduling.roots import Roots
from fusermlir.graphs import reachable
from fusermlir.index import ONE
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Chain, ScheduleWriter, Step
from fusermlir.scalars.dtypes import Kind

# What these read and make is in global memory.
_BOUNDARIES = (ft.InputOp, ft.OutputOp, ft.UpdateOp, ft.LibraryOp, ft.CutOp, ft.ScatterOp)
_SPACES = {"local": Space.REGISTER, "shared": Space.SHARED, "global": Space.GLOBAL}
_NOT_INHERITED = (ParallelType.vectorize, ParallelType.mma, ParallelType.tma)


@dataclass(eq=False)
class _Chain:
    values: list[SSAValue]  # several for the results of one reduction, which share a schedule
    combining: CombiningOp | None
    steps: list[Loops] = field(default_factory=list)


def _name(value: SSAValue) -> str:
    return re.sub(r"(_\d+)+$", "", value.name_hint or "")  # xDSL drops one from each clone


class Tensors:
    """The tensors that the user was `given`, and the reductions and scans inside their ops."""

    def __init__(self, module: ModuleOp, given: Sequence[SSAValue]) -> None:
        self._program = next(programs(module))
        self._ops = ops = list(self._program.block.ops)
        values = [result for op in ops for result in op.results]
        for bad in (value.op for value in values if dtype_of(value).kind is Kind.COMPLEX):
            raise ScheduleRefused(describe(bad, "complex numbers cannot be scheduled by hand"))
        stored = (v for op in ops if isinstance(op, _BOUNDARIES) for v in op.operands)
        seen = dict.fromkeys((*given, *stored))
        self._fresh = Names().fresh
        self._names = {v: self._fresh(_name(v) or f"tv{n}") for n, v in enumerate(seen)}
        self._names |= {v: self._fresh(_name(v)) for v in values if _name(v) and v not in seen}
        self.roots = Roots(ops, ScheduleWriter(self._program))
        inside = {op: _Chain([], op) for op in ops if isinstance(op, CombiningOp)}
        self._chain_of: dict[SSAValue, _Chain] = {}
        for value in seen:
            op = _combining_within(value, seen)
            self._chain_of[value] = inside[op] if op else _Chain([], None)
            self._chain_of[value].values.append(value)
        for op, chain in inside.items():
            self._names.setdefault(op.results[0], self._fresh(f"{op.combiner.data}_state"))
            for result in () if chain.values else op.results:
                chain.values.append(result)
                self._names.setdefault(result, self._fresh(self._names[op.results[0]]))
                self._chain_of[result] = chain
        self._chains = list(dict.fromkeys(self._chain_of[v] for v in values if v in self._chain_of))
        self._keys: dict[object, Loops] = {}
        self._owners: dict[Loops, _Chain] = {}
        for chain in self._chains:
            self._start(chain)

    def _start(self, chain: _Chain) -> None:
        value, op = chain.values[0], chain.combining
        roots = self.roots.of(whole := op.operands[0] if op else value)
        loops = Loops(
            *(self._names[value], "compute", [*roots]),
            roots=self.roots,
            bases=[*roots],
            logical=[*roots],
            extents=dict(zip(roots, shape_of(whole), strict=True)),
            reshapes=shape_of(value.owner.source)
            if isinstance(value.owner, ft.ReshapeOp)
            else None,
        )
        if isinstance(op, ft.ReduceOp):
            loops.reduces, loops.closed = frozenset(roots[axis] for axis in op.axes.data), True
        elif isinstance(value.owner, _BOUNDARIES):
            loops.kind = "input"
        chain.steps, self._owners[loops] = [loops], chain
        self._keys.update(dict.fromkeys(chain.values, loops))

    def _insert(self, new: Loops, key: object, beside: Loops, offset: int) -> None:
        chain = self._owners[new] = self._owners[beside]
        chain.steps.insert(chain.steps.index(beside) + offset, new)
        self._keys[key] = new

    def __getitem__(self, key: object) -> Loops:
        """`key` is a value of the graph, or what was given when a tensor was added."""
        return self._keys[key]

    def __iter__(self) -> Iterator[Loops]:
        return (loops for chain in self._chains for loops in chain.steps)

    def key_of(self, loops: Loops) -> object:
        return next(key for key, found in self._keys.items() if found is loops)

    def _readers(self, loops: Loops) -> set[type[Operation]]:
        chain = self._owners[loops]
        values = chain.values if loops is chain.steps[-1] else []
        return {type(use.operation) for value in values for use in value.uses}

    def _is_from(self, loops: Loops, kind: type[Operation]) -> bool:
        return isinstance(self._owners[loops].values[0].owner, kind)

    def asked(self, key: object, remedy: str) -> Loops:
        """For a call that a kernel must follow, unless the call `remedy` passes it on to others."""
        if (loops := self[key]).kind != "input" or not self._is_from(loops, ft.InputOp):
            loops.asked |= {remedy}
        return loops

    def pass_on(self, call: str, reference: Loops, others: Iterable[Loops]) -> None:
        """A view may launch nothing, so it neither passes a call on nor takes one over."""
        heirs = (t for t in others if t is not reference and {*t.axes} & {*reference.axes})
        taken = any(t.kind != "input" and not self._is_from(t, ft.ViewOp) for t in heirs)
        if taken and not self._is_from(reference, ft.ViewOp):
            reference.asked -= {call}

    def set_memory(self, key: object, memory: MemoryType) -> None:
        space, readers = _SPACES.get(memory.name), self._readers(loops := self[key])
        if space is None:
            raise loops.refusal(None, f"MemoryType.{memory.name} is not supported")
        if space is not Space.GLOBAL and (loops.kind == "input" or ft.OutputOp in readers):
            raise loops.refusal(None, "inputs and outputs are in global memory; cache it first")
        if loops.way and space is not loops.space:
            complaint = f"{loops.way} cannot fill MemoryType.{memory.name}"
            raise loops.refusal(None, f"{complaint}; cache it with LoadStoreOpType.set")
        if readers != {ft.OutputOp} and loops.kind != "input":  # or it has its buffer already
            self.asked(key, "none").space = space

    def with_own_buffer(self, key: object) -> Loops:
        if (loops := self[key]).kind == "input" or ft.OutputOp in self._readers(loops):
            raise loops.refusal(None, "an input or output has one stride an axis; cache it first")
        return loops

    def upstream(self, start: Loops, ends: Sequence[Loops]) -> list[Loops]:
        """The producers that lead to `start`, back to `ends` and without them."""
        producers: dict[Loops, list[Loops]] = {}
        for producer, reader in self._reads():
            producers.setdefault(reader, []).append(producer)
        reached = {start}
        for loops in reversed(list(self)):
            reached.update(
                p for p in producers.get(loops, ()) if loops in reached and p not in ends
            )
        return [loops for loops in self if loops in reached and loops is not start]

    def rfactor(self, loops: Loops, key: object, axes: Sequence[int]) -> None:
        self._insert(loops.rfactor(axes, self._fresh(f"{loops.name}_partial")), key, loops, 0)

    def cache_before(self, loops: Loops, key: object, op_type: LoadStoreOpType) -> None:
        if op_type is not LoadStoreOpType.set:
            raise loops.refusal(None, f"{op_type.name} only loads; use it with cache_after")
        if loops.way:
            raise loops.refusal(None, f"{loops.way} fills it from its source, with nothing between")
        self._insert(self._cache(loops), key, loops, 0)
        if loops.kind == "input":
            raise loops.refusal(None, "this kernel does not compute it; use cache_after")
        loops.become_copy()

    def cache_after(self, loops: Loops, key: object, op_type: LoadStoreOpType) -> None:
        (cache := self._cache(loops)).become_copy()
        if op_type is not LoadStoreOpType.set:
            cache.way, cache.space = op_type.name, WAYS[op_type.name]
        if ft.OutputOp in self._readers(loops):
            raise loops.refusal(None, "it is an output; use cache_before")
        self._insert(cache, key, loops, 1)
        loops.asked = frozenset()

    def _cache(self, loops: Loops) -> Loops:
        return loops.twin(self._fresh(f"{loops.name}_cache"))

    def _reads(self) -> Iterator[tuple[Loops, Loops]]:
        """Each producer with each of its readers."""
        behind: dict[SSAValue, dict[_Chain, None]] = {}
        for op in self._ops:
            chains = {chain: None for operand in op.operands for chain in behind[operand]}
            for result in op.results:
                chain = self._chain_of.get(result)
                behind[result] = chains if chain is None else {chain: None}
                if chain is not None and chain.steps[0].kind != "input":
                    yield from ((c.steps[-1], chain.steps[0]) for c in chains if c is not chain)
        for chain in self._chains:
            yield from pairwise(chain.steps)

    def _inherited(self) -> dict[Loops, dict[SSAValue, ParallelType]]:
        """A loop that tensors share has one binding, so it is enough to give it to one of them."""
        shared = Families[tuple[Loops, SSAValue]]()
        for producer, reader in self._reads():
            theirs = iter(reader.axes)
            for axis in producer.axes[: producer.inline]:
                if producer.is_reduced(axis) or axis not in theirs:
                    break
                shared.link((producer, axis), (reader, axis))
        given: dict[tuple[Loops, SSAValue], set[ParallelType]] = {}
        for loops in self:
            for axis, kind in loops.bindings.items():
                given.setdefault(shared.head((loops, axis)), set()).add(kind)
        inherited: dict[Loops, dict[SSAValue, ParallelType]] = {loops: {} for loops in self}
        for loops, own in inherited.items():
            for axis in loops.axes:
                kind, *others = given.get(shared.head((loops, axis)), [ParallelType.vectorize])
                repeats = kind is not ParallelType.unroll and kind in own.values()
                free = loops.bound_to(kind) is None and not repeats
                if free and not others and kind not in _NOT_INHERITED:
                    own[axis] = kind
        return inherited

    def _write(self, chain: _Chain, steps: list[Step], is_live: bool) -> None:
        first, op = chain.values[0], chain.combining
        asked = any(loops.asked or loops.way for loops in chain.steps)
        match = MatchOp.make(
            roots := self.roots.of(op.operands[0] if op else first),
            location=first.op.location if isinstance(first, OpResult) else None,
            tensor=self._names[op.results[0] if op else first],
            reducing=op.axes.data if isinstance(op, ft.ReduceOp) else (),
            optional=bool(op) or not is_live or not asked,
        )
        is_product = steps[0].mma and isinstance(first.owner, ft.LibraryOp)
        if steps[0].kind == "input" and not (chain.steps[0].asked or is_product):
            # Only a store uses its loops.
            steps[0].is_placed = len(steps) == 1 and steps[0].axes != list(roots)
        gives = {self._names[value]: self.roots.of(value) for value in chain.values}
        self.roots.writer.write(Chain(match, steps, gives), steps[chain.steps.index(self[first])])

    def scheduled_module(self) -> ModuleOp:
        """The fusion with its schedule. As in nvFuser, outputs are row-major."""
        copies: dict[SSAValue, SSAValue] = {}
        program, inherited, live = self._program.clone(copies), self._inherited(), set[SSAValue]()
        for value, name in self._names.items():
            copies[value].name_hint = name
        for op in program.block.ops:
            if isinstance(op, ft.OutputOp) and op.order is None:
                op.set(order=tuple(range(len(shape_of(op.value)))))
        for op in reversed(self._ops):
            live.update(op.operands if not op.results or live.intersection(op.results) else ())
        for chain in self._chains:
            self._write(
                chain, [t.bound(inherited[t]) for t in chain.steps], chain.values[0] in live
            )
        program.add_region(self.roots.writer.finish())
        return ModuleOp([program])


def _combining_within(value: SSAValue, seen: Iterable[SSAValue]) -> CombiningOp | None:
    """The reduction or scan of which `value` is the result, or just a cast or a quotient of it."""

    def hidden(reached: SSAValue) -> list[SSAValue]:
        operands = op.operands if isinstance(op := reached.owner, ft.MapOp | ft.BroadcastOp) else ()
        return [operand for operand in operands if operand not in seen]

    found = {v.owner for v in reachable([value], hidden) if isinstance(v.owner, CombiningOp)}
    if len(found) != 1:
        return None
    (op,) = found
    keepdim = tuple(ONE if axis in op.axes.data else n for axis, n in enumerate(op.domain))
    return op if shape_of(value) in (op.result_shape(), keepdim) else None
