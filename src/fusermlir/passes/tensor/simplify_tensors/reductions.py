"""Rules for reductions, scans and scatters."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.tensor.matching import (
    is_unit_view,
    scatters_in_place,
    varying_axes,
)
from fusermlir.dialects.tensor import (
    GatherOp,
    PermuteOp,
    ReduceOp,
    ReshapeOp,
    ScanOp,
    ScatterOp,
    coordinate,
)
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.index import ONE, Expr, at_least, product
from fusermlir.passes.editing.rules import Replacement, Rule, RuleBuilder
from fusermlir.passes.tensor.simplify_tensors.pointwise import project
from fusermlir.scalars.dtypes import DType, Kind

# The components that grow n-fold when a state is merged with itself n times. The rest stay.
_ADDITIVE = {"sum": (0,), "welford": (1, 2), "max": (), "min": (), "argmax": (), "argmin": ()}
_MERGEABLE = ("sum", "prod", "max", "min")


def _alone(combiner: str, state: Sequence[SSAValue], build: Builder) -> Sequence[SSAValue]:
    """The reduction of a single state."""
    if combiner == "sum" and dtype_of(state[0]).kind >= Kind.FLOAT:
        return [build("add", state[0], build.constant(0, state[0]))]  # -0.0 sums to +0.0
    if combiner != "welford":
        return state
    mean, m2, count = state
    return mean, build("add", m2, build("sub", mean, mean)), count  # an infinity has no variance


def _repeated(value: SSAValue, count: Expr, build: Builder) -> SSAValue:
    if count is ONE or dtype_of(value) is DType.BOOL:
        return value
    return build("mul", value, build.cast(build.index(count), dtype_of(value)))


def _keep_unit_axes(op: ReduceOp, build: Builder) -> Replacement:
    """An axis of extent 1 is not reduced but squeezed out of the result."""
    domain, reduced = op.domain, op.axes.data
    axes = [axis for axis in reduced if domain[axis] is not ONE]
    if not axes or len(axes) == len(reduced):
        return None
    surviving = [axis for axis in range(len(domain)) if axis not in axes]
    units = [i for i, axis in enumerate(surviving) if axis in reduced]
    return [build.squeeze(v, units) for v in build.reduce(op.combiner.data, op.operands, axes)]


def _skip_uniform_axes(op: ReduceOp, build: RuleBuilder) -> Replacement:
    """Reduce only along the axes on which the elements differ."""
    combiner, domain, reduced = op.combiner.data, op.domain, op.axes.data
    varying = {axis for value in op.operands for axis in varying_axes(value)}
    if combiner not in _ADDITIVE:
        varying |= {axis for axis in reduced if domain[axis] is not ONE}
    uniform = [axis for axis in range(len(domain)) if axis not in varying]
    if reduced and all(domain[axis] is ONE and axis not in reduced for axis in uniform):
        return None
    count = product(domain[axis] for axis in uniform if axis in reduced)
    if combiner == "softmax" or not build.proves(at_least(count, 1)):
        return None
    kept = sorted(varying)
    state: Sequence[SSAValue] = [project(value, kept, build) for value in op.operands]
    if axes := [i for i, axis in enumerate(kept) if axis in reduced]:
        first = build.stretch(state[0], tuple(domain[axis] for axis in kept))
        state = build.reduce(combiner, [first, *state[1:]], axes)
    else:
        state = _alone(combiner, state, build)
    surviving = [axis for axis in range(len(domain)) if axis not in reduced]
    places = [i for i, axis in enumerate(surviving) if axis in varying]
    results = []
    for i, value in enumerate(state):
        if i in _ADDITIVE.get(combiner, ()):
            value = _repeated(value, count, build)
        results.append(build.broadcast(value, places if shape_of(value) else (), op.result_shape()))
    return results


def _merge_reductions(op: ReduceOp, build: Builder) -> Replacement:
    """A sum of a sum that nothing else reads is one sum."""
    combiner, value = op.combiner.data, op.operands[0]
    if combiner not in _MERGEABLE:
        return None
    # Axes of extent 1 come and go, so the others are known by their rank among themselves.
    outer = [axis for axis, n in enumerate(op.domain) if n is not ONE]
    everything = all(axis in op.axes.data for axis in outer)
    while value.has_one_use() and not isinstance(inner := value.owner, ReduceOp):
        if not is_unit_view(inner) and not (
            everything and isinstance(inner, ReshapeOp | PermuteOp)
        ):
            return None
        assert isinstance(inner, Operation)
        value = inner.operands[0]
    first = value.owner
    if not value.has_one_use() or not isinstance(first, ReduceOp) or first.combiner != op.combiner:
        return None
    left = [a for a, n in enumerate(first.domain) if n is not ONE and a not in first.axes.data]
    if not everything:
        left = [axis for axis, seen in zip(left, outer, strict=True) if seen in op.axes.data]
    (merged,) = build.reduce(combiner, first.operands, [*first.axes.data, *left])
    return build.make(ReshapeOp, [merged], op.result_shape())


def _scan_of_one(op: ScanOp, build: Builder) -> Replacement:
    if op.domain[op.axes.data[0]] is not ONE or op.combiner.data == "softmax":
        return None
    return [build.stretch(v, op.domain) for v in _alone(op.combiner.data, op.operands, build)]


def _one_hot_scatter(op: ScatterOp, build: Builder) -> Replacement:
    """One update to a row, as in the backward pass of a loss, is a choice at each element."""
    shape, domain, axes, indices = op.pairing()
    if len(indices) != 1 or scatters_in_place(op.result):
        return None
    looked_up = axes.index(-1)
    passed = [axis for axis in axes if axis != -1]
    others = [axis for axis in range(len(shape)) if axis != looked_up]
    spare = [axis for axis in range(len(domain)) if axis not in passed]
    if (
        passed != sorted(passed)
        or any(domain[axis] is not ONE for axis in spare)
        or [domain[axis] for axis in passed] != [shape[axis] for axis in others]
    ):
        return None

    def aligned(value: SSAValue) -> SSAValue:
        if not shape_of(value):
            return value
        core = build.squeeze(value, spare)
        extents = shape_of(core)
        return build.broadcast(core, others, (*extents[:looked_up], ONE, *extents[looked_up:]))

    positions = build.index(coordinate(0), (shape[looked_up],))
    # Looking the index up among the positions wraps a negative one, and faults on a bad one.
    index = aligned(indices[0])
    target = build.make(GatherOp, [positions, index], shape_of(index), axes=(-1,))
    line = tuple(n if axis == looked_up else ONE for axis, n in enumerate(shape))
    hit = build("eq", build.index(coordinate(looked_up), line), target)
    update = aligned(op.updates)
    if op.accumulate.data:
        update = build("add" if op.by is None else op.by.data, op.base, update)
    return build("where", hit, update, op.base)


RULES: dict[type[Operation], tuple[Rule, ...]] = {
    ReduceOp: (_keep_unit_axes, _skip_uniform_axes, _merge_reductions),
    ScanOp: (_scan_of_one,),
    ScatterOp: (_one_hot_scatter,),
}
