"""Has a kernel before a chain pack a bias or a mask that many heads share, for wide loads.

A thread's scores lie in pairs, 8 keys apart. Where it lies, a bias takes a narrow load for each
pair, and each such load of a warp touches 8 cache lines.
"""

from __future__ import annotations

from typing import cast

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.dialects import host
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Binding
from fusermlir.dialects.iter_domain import extent_of, name_of
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import buffer_of, buffer_type, dtype_of
from fusermlir.index import at_least, below, ceil_div, const, total
from fusermlir.passes.iter_domain.schedule_chains.links import Chain
from fusermlir.passes.iter_domain.schedule_products.axes import at
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, prune
from fusermlir.passes.remarks import remark

_QUAD, _PAIR, _ATOM = 4, 2, 8  # an atom's keys are a pair for each thread of a quad
_FEWEST_USES = 8  # of each element
_FEWEST_SCORES = 1 << 25  # with fewer, a launch takes longer than what it saves


def _unbound(leaf: SSAValue) -> SSAValue:
    return cast(Operation, leaf.owner).operands[0]


def biases_of(structure: Structure, chain: Chain) -> list[Bias]:
    if chain.across or len(chain.rows) != 1 or len(chain.keys) != 1:
        return []
    sides = {*chain.rows, *chain.keys}
    return [
        Bias(access.stage, structure, chain)
        for access in structure.accesses
        if isinstance(access.stage, fiter.LoadOp)
        and sides <= {*access.stage.axes} <= {*sides, *chain.batch}
        and not access.stage.lookups
        and access.itemsize * _PAIR < WIDEST_ACCESS
    ]


class Bias:
    """A load with an element for each row and key.

    Its copy has a *piece* of the keys for all rows, and in each row a vector for each thread.
    """

    def __init__(self, load: fiter.LoadOp, structure: Structure, chain: Chain) -> None:
        self._load, self._structure, self._chain = load, structure, chain
        self._batch = [root for root in chain.batch if root in load.axes]
        (self._row,), (self._key,) = chain.rows, chain.keys
        self._atoms = WIDEST_ACCESS // dtype_of(load.result).itemsize // _PAIR  # of a piece
        self._span = self._atoms * _ATOM

    def pays(self) -> bool:
        """A copy is never larger than the operands, so that memory stays linear in the length."""
        structure, sizes, sides = self._structure, self._structure.sizes, {self._row, self._key}
        uses = structure.extent(root for root in self._chain.batch if root not in self._batch)
        elements = structure.extent(self._load.axes)
        loads = (a.stage for a in structure.accesses if a.loads and not sides <= {*a.stage.axes})
        operands = map(buffer_of, dict.fromkeys(load.buffer for load in loads))
        room = total(each.numel * each.dtype.itemsize for each in operands)
        return (
            sizes.at_least(uses, _FEWEST_USES)
            and sizes.at_least(elements * uses, _FEWEST_SCORES)
            and sizes.holds(at_least(room, elements * dtype_of(self._load.result).itemsize))
        )

    def pack(self) -> None:
        """While the chain's kernel is still unscheduled."""
        kernel, load, copies = self._structure.kernel, self._load, dict[SSAValue, SSAValue]()
        packing = kernel.clone(copies).put_before(kernel)
        schedule, keys = Schedule(packing, self._structure.sizes), extent_of(self._key)
        piece = schedule.root(schedule.sizes.facts.simplify(ceil_div(keys, self._span)), "piece")
        inner = {"quad": _QUAD, "atom": self._atoms, "pair": _PAIR}
        quad, atom, pair = (schedule.root(const(n), name) for name, n in inner.items())
        outer = [*(copies[root] for root in self._batch), piece, copies[self._row]]
        axes = [*outer, quad, atom, pair]
        kind = buffer_type(dtype_of(load.result), [*map(extent_of, outer), const(self._span)])
        self._packed = named(host.AllocOp.make((), [kind]).put_before(packing).result, "packed")

        stores = [stage for stage in packing.stages() if isinstance(stage, fiter.StoreOp)]
        guard = (*load.guard.data, below(at(self._key), keys))
        read = schedule.add(
            fiter.LoadOp, [load.buffer], axes, stores[0], index=load.index.data, guard=guard
        )
        key = at(piece) * self._span + at(atom) * _ATOM + at(quad) * _PAIR + at(pair)
        read.substitute({name_of(self._key): key})
        facts = schedule.sizes.facts.with_ranges((name_of(a), extent_of(a)) for a in axes)
        read.set(guard=tuple(c for c in read.guard.data if not facts.prove(c)))
        index = (*map(at, outer), (at(quad) * self._atoms + at(atom)) * _PAIR + at(pair))
        schedule.add(fiter.StoreOp, [read.result, self._packed], axes, stores[0], index=index)
        for store in stores:
            Rewriter.erase_op(store)
        prune(packing)
        kernel.set(cut="a bias or mask that many heads share is packed first")
        remark(load, "packed first, in the order in which threads read it")

    def read_packed(self, schedule: Schedule, scores: list[SSAValue]) -> None:
        """`scores` are the leaves of a step's scores."""
        *outer, quad, atoms, half, pair = scores
        pieces, inside = schedule.split(_unbound(atoms), self._atoms, ("pieces", "in_piece"))
        piece = schedule.bind(pieces, Binding.UNROLL, "piece")
        vector = schedule.join([inside, _unbound(pair)], "vector")
        lane = schedule.bind(vector, Binding.LANES, "lane")
        place = at(quad) * self._atoms * _PAIR + at(lane)
        index = (*map(at, self._batch), at(self._key) // self._span, at(self._row), place)
        self._load.operands[0] = self._packed
        self._load.set(index=index, guard=())
        self._load.move_to(schedule.nest([*self._batch, self._row, self._key]))
        schedule.place([*outer, quad, piece, half, lane], [self._load])
