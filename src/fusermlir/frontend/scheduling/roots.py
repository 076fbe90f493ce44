"""Which axes of a definition's tensors go together, for `transform_like` and its kin.

This only guides a schedule. Indices are still composed op by op, so a poor pairing cannot change
an answer.
"""

from collections.abc import Iterator, Sequence

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.tensor.families import Families
from fusermlir.dialects import tensor as ft
from fusermlir.dialects.iter_domain import UNKNOWN
from fusermlir.dialects.tensor.compute import CombiningOp
from fusermlir.dialects.types import shape_of
from fusermlir.index import ONE, ZERO, Expr, Index
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import ScheduleWriter

_TensorAxis = tuple[SSAValue, int]
_Pair = tuple[_TensorAxis, _TensorAxis]


def _alike(operands: Sequence[SSAValue], whole: SSAValue) -> Iterator[_Pair]:
    for operand in operands:
        yield from (((operand, a), (whole, a)) for a in range(len(shape_of(operand))))


def _coordinates(value: SSAValue) -> Index:
    return tuple(ZERO if n is ONE else ft.coordinate(a) for a, n in enumerate(shape_of(value)))


def _pairs(op: Operation) -> Iterator[_Pair]:
    """An operand's axis, and the one that it runs along."""
    if isinstance(op, ft.MapOp | ft.SliceOp | ft.PadOp | ft.CatOp | ft.CutOp):
        yield from _alike(op.operands, op.results[0])
    elif isinstance(op, ft.BroadcastOp):
        yield from (((op.source, a), (op.result, b)) for a, b in enumerate(op.axes.data))
    elif isinstance(op, ft.PermuteOp):
        yield from (((op.source, a), (op.result, b)) for b, a in enumerate(op.axes.data))
    elif isinstance(op, ft.SqueezeOp | CombiningOp):
        whole, gone = op.operands[0], () if isinstance(op, ft.ScanOp) else op.axes.data
        kept = [a for a in range(len(shape_of(whole))) if a not in gone]
        yield from _alike(op.operands[1:], whole)
        yield from (((whole, a), (r, b)) for r in op.results for b, a in enumerate(kept))
    elif isinstance(op, ft.ReshapeOp):
        own = _coordinates(op.result)
        for a, index in enumerate(op.source_index(own)):
            for b, coordinate in enumerate(own):
                alike = index is coordinate or shape_of(op.source)[a] is shape_of(op.result)[b]
                if alike and index.variables == {coordinate.name}:
                    yield (op.source, a), (op.result, b)
    elif isinstance(op, ft.GatherOp | ft.ScatterOp):
        ends = op.operands[0], op.result
        indexed, domain = (op.result, op.updates) if isinstance(op, ft.ScatterOp) else ends
        yield from _alike(op.indices, domain)
        yield from (((indexed, a), (domain, b)) for a, b in enumerate(op.axes.data) if b >= 0)
        yield from _alike([op.base] if isinstance(op, ft.ScatterOp) else [], op.result)


class Roots:
    """Gives each tensor's axis a root. Those that go together get one root, but never two axes
    of one tensor. Roots that a reshape makes from one another are related."""

    def __init__(self, ops: Sequence[Operation], writer: ScheduleWriter) -> None:
        self.writer = writer
        self._paired = Families[_TensorAxis]()
        self._roots: dict[_TensorAxis, SSAValue] = {}
        self._extents: dict[SSAValue, Expr] = {}
        self._reshaped = Families[SSAValue]()
        tensors: dict[_TensorAxis, set[SSAValue]] = {}
        pairs = [pair for op in ops for pair in _pairs(op)]
        # An axis of extent 1 may stretch to several, so it has the last word.
        for pair in sorted(pairs, key=lambda pair: shape_of(pair[0][0])[pair[0][1]] is ONE):
            leaders = [self._paired.head(axis) for axis in pair]
            small, large = sorted(leaders, key=lambda a: len(tensors.setdefault(a, {a[0]})))
            if tensors[small].isdisjoint(tensors[large]):
                self._paired.link(small, large)
                tensors[large] |= tensors.pop(small)
        for op in ops:
            for result in op.results:
                self.of(result)
            if isinstance(op, ft.ReshapeOp):
                own = _coordinates(op.result)
                for root, index in zip(self.of(op.source), op.source_index(own), strict=True):
                    for other, coordinate in zip(self.of(op.result), own, strict=True):
                        if coordinate.name in index.variables:
                            self._reshaped.link(other, root)

    def of(self, value: SSAValue) -> tuple[SSAValue, ...]:
        leaders = [self._paired.head((value, axis)) for axis in range(len(shape_of(value)))]
        for leader in (leader for leader in leaders if leader not in self._roots):
            self._roots[leader] = self.writer.axes.root(UNKNOWN, f"i{len(self._roots)}")
        roots = tuple(self._roots[leader] for leader in leaders)
        for root, extent in zip(roots, shape_of(value), strict=True):
            if self._extents.get(root, ONE) is ONE:
                self._extents[root] = extent
        return roots

    def extent(self, root: SSAValue) -> Expr:
        """In the first tensor where it is not 1."""
        return self._extents[root]

    def are_related(self, a: SSAValue, b: SSAValue) -> bool:
        return self._reshaped.head(a) == self._reshaped.head(b)
