"""A definition's tensors as a schedule sees them, and the plan that they add up to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue

from fusermlir.analysis.names import Names
from fusermlir.dialects import tensor as ft
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import programs
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.errors import ScheduleRefused
from fusermlir.frontend.scheduling.enums import ParallelType
from fusermlir.frontend.scheduling.loops import Loops
from fusermlir.frontend.scheduling.roots import DisjointSets, Roots
from fusermlir.index import ONE
from fusermlir.passes.iter_domain.apply_hand_schedule.plan import Axis, Chain, Named, Plan, Root
from fusermlir.scalars.dtypes import Kind

# What these read and make is in global memory.
_BOUNDARIES = (ft.InputOp, ft.OutputOp, ft.UpdateOp, ft.LibraryOp, ft.CutOp, ft.ScatterOp)


@dataclass(eq=False)
class _Chain:
    values: list[SSAValue]  # several for the results of one reduction, which share a schedule
    combining: CombiningOp | None
    steps: list[Loops] = field(default_factory=list)


def _is_all_of(value: SSAValue, op: CombiningOp) -> bool:
    keepdim = tuple(ONE if axis in op.axes.data else n for axis, n in enumerate(op.domain))
    return shape_of(value) in (op.result_shape(), keepdim)


class Tensors:
    """The tensors that the user was `given`, and the reductions and scans inside their ops."""

    def __init__(self, module: ModuleOp, given: Sequence[SSAValue]) -> None:
        self._module = module
        self._ops = ops = list(next(iter(programs(module))).block.ops)
        values = [result for op in ops for result in op.results]
        for result in values:
            if dtype_of(result).kind is Kind.COMPLEX:
                complaint = "complex numbers cannot be scheduled by hand"
                raise ScheduleRefused(describe(result.op, complaint))
        stored = (v for op in ops if isinstance(op, _BOUNDARIES) for v in op.operands)
        seen = dict.fromkeys((*given, *stored))
        self._fresh = Names().fresh
        self._names = {v: self._fresh(v.name_hint or f"tv{n}") for n, v in enumerate(seen)}
        self._names |= {
            v: self._fresh(v.name_hint) for v in values if v.name_hint and v not in seen
        }
        self.roots = Roots(ops)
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
            loops = self._unscheduled(chain)
            self._insert(chain, 0, loops, chain.values[0])
            self._keys.update(dict.fromkeys(chain.values, loops))

    def _unscheduled(self, chain: _Chain) -> Loops:
        value, op = chain.values[0], chain.combining
        roots: list[Axis] = list(map(Root, self.roots.of(op.operands[0] if op else value)))
        loops = Loops(self._names[value], "compute", roots, [*roots])
        if isinstance(op, ft.ReduceOp):
            loops.reduces, loops.closed = frozenset(roots[axis] for axis in op.axes.data), True
        elif isinstance(value.owner, _BOUNDARIES):
            loops.kind, loops.space = "input", Space.GLOBAL
        return loops

    def _insert(self, chain: _Chain, place: int, loops: Loops, key: object) -> None:
        chain.steps.insert(place, loops)
        self._owners[loops], self._keys[key] = chain, loops

    def __getitem__(self, key: object) -> Loops:
        """`key` is a value of the graph, or what was given when a tensor was added."""
        return self._keys[key]

    def __iter__(self) -> Iterator[Loops]:
        return (loops for chain in self._chains for loops in chain.steps)

    def key_of(self, loops: Loops) -> object:
        return next(key for key, found in self._keys.items() if found is loops)

    def is_output(self, loops: Loops) -> bool:
        return any(isinstance(op, ft.OutputOp) for op in self._readers(loops))

    def is_only_returned(self, loops: Loops) -> bool:
        return {type(op) for op in self._readers(loops)} == {ft.OutputOp}

    def _readers(self, loops: Loops) -> list[Operation]:
        chain = self._owners[loops]
        values = chain.values if loops is chain.steps[-1] else []
        return [use.operation for value in values for use in value.uses]

    def rfactor(self, loops: Loops, axes: Sequence[int], key: object) -> None:
        partial, chain = (
            loops.rfactor(axes, self._fresh(f"{loops.name}_partial")),
            self._owners[loops],
        )
        self._insert(chain, chain.steps.index(loops), partial, key)

    def cache_before(self, loops: Loops, key: object) -> None:
        if loops.kind == "input":
            raise loops.refusal(None, "this kernel does not compute it; use cache_after")
        cache, chain = self._cache(loops), self._owners[loops]
        loops.become_copy()
        self._insert(chain, chain.steps.index(loops), cache, key)

    def cache_after(self, loops: Loops, key: object) -> None:
        if self.is_output(loops):
            raise loops.refusal(None, "it is an output; use cache_before")
        cache, chain = self._cache(loops), self._owners[loops]
        cache.become_copy()
        self._insert(chain, chain.steps.index(loops) + 1, cache, key)

    def _cache(self, loops: Loops) -> Loops:
        cache = loops.twin(self._fresh(f"{loops.name}_cache"))
        cache.space, cache.inline = Space.REGISTER, 0
        return cache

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

    def _inherited(self) -> dict[Loops, dict[Axis, ParallelType]]:
        """A loop that tensors share has one binding, so it is enough to give it to one of them."""
        shared: DisjointSets[tuple[Loops, Axis]] = DisjointSets()
        for producer, reader in self._reads():
            theirs = iter(reader.leaves)
            for axis in producer.leaves[: producer.inline]:
                if producer.is_reduced(axis) or axis not in theirs:
                    break
                shared.join((producer, axis), (reader, axis))
        given: dict[tuple[Loops, Axis], set[ParallelType]] = {}
        for loops in self:
            for axis, kind in loops.bindings.items():
                given.setdefault(shared.find((loops, axis)), set()).add(kind)
        inherited: dict[Loops, dict[Axis, ParallelType]] = {loops: {} for loops in self}
        for loops, own in inherited.items():
            for axis in loops.leaves:
                kind, *others = given.get(shared.find((loops, axis)), [ParallelType.vectorize])
                repeats = kind is not ParallelType.unroll and kind in own.values()
                free = loops.bound_to(kind) is None and not repeats
                if free and not others and kind is not ParallelType.vectorize:
                    own[axis] = kind
        return inherited

    def plan(self) -> Plan:
        inherited = self._inherited()

        def named(value: SSAValue, like: SSAValue) -> Named:
            return Named(self._names[value], self.roots.of(like))

        return tuple(
            Chain(
                tuple(named(value, value) for value in chain.values),
                named(op.results[0], op.operands[0]) if (op := chain.combining) else None,
                tuple(loops.step(inherited[loops]) for loops in chain.steps),
            )
            for chain in self._chains
        )

    def named_module(self) -> ModuleOp:
        """The fusion, with the names that the plan uses. As in nvFuser, outputs are row-major."""
        copies: dict[SSAValue, SSAValue] = {}
        module = self._module.clone(copies)
        for value, name in self._names.items():
            copies[value].name_hint = name
        for op in module.walk():
            if isinstance(op, ft.OutputOp) and op.order is None:
                op.set(order=tuple(range(len(shape_of(op.value)))))
        return module


def _combining_within(value: SSAValue, seen: Iterable[SSAValue]) -> CombiningOp | None:
    """The reduction or scan of which `value` is the result, or just a cast or a quotient of it."""
    found: set[Operation] = set()
    waiting, visited = [value], {value}
    while waiting:
        reached = waiting.pop()
        assert isinstance(reached, OpResult)
        if isinstance(reached.op, CombiningOp):
            found.add(reached.op)
        elif isinstance(reached.op, ft.MapOp | ft.BroadcastOp):
            hidden = {v for v in reached.op.operands if v not in seen} - visited
            visited |= hidden
            waiting += hidden
    op = found.pop() if len(found) == 1 else None
    return op if isinstance(op, CombiningOp) and _is_all_of(value, op) else None
