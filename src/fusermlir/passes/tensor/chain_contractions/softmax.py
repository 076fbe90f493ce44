"""Takes a product's operand apart: `exp(scores - max)`, weights, and factors of whole rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from fusermlir.analysis.tensor.matching import arguments_of, behind, constant_of, without_unit_views
from fusermlir.dialects import tensor
from fusermlir.dialects.tensor.movement import regroup
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.index import ONE, ZERO, Facts, Index, product, var
from fusermlir.passes.tensor.chain_contractions.scores import (
    Place,
    Unchained,
    is_pointwise,
    own_index,
)
from fusermlir.scalars.dtypes import DType, Kind

ROWS_PICKED = "the rows of the softmax are picked before the second product"
_KEEP_ORDER = (tensor.ReshapeOp, tensor.BroadcastOp, tensor.SqueezeOp)


def is_normalised(value: SSAValue) -> bool:
    """Whether it follows from a statistic of a product. A chain can sum what follows from two."""
    for op in behind(value, is_pointwise):
        if isinstance(op, tensor.ReduceOp):
            earlier = behind(op.operands[0], is_pointwise)
            products = sum(isinstance(x, tensor.ContractOp | tensor.LibraryOp) for x in earlier)
            if products and (products == 1 or op.combiner.data != "sum"):
                return True
    return False


def _is_zero(value: SSAValue) -> bool:
    sources = arguments_of(value, "cast")
    return _is_zero(sources[0]) if sources else constant_of(value) == 0


@dataclass
class Softmax:
    """Weights and factors come last first, each with the function that applies it.

    `keys` is the summed axis. `masked_factors` are those that a mask of the keys follows.
    """

    facts: Facts
    keys: str
    weights: list[tuple[str, Place]] = field(default_factory=list)
    factors: list[tuple[str, Place]] = field(default_factory=list)
    masked_factors: list[tuple[str, Place]] = field(default_factory=list)
    views: list[tensor.ViewOp] = field(default_factory=list)  # after the exponential, last first
    is_guarded: bool = False  # nothing is subtracted from a row of -inf
    scores: Place = field(init=False)
    maximum: tensor.ReduceOp = field(init=False)
    totals: list[tensor.ReduceOp] = field(init=False)

    def _varies(self, place: Place) -> bool:
        return any(source.has(self.keys) for source in place.sources(self.facts))

    def _carries(self, place: Place) -> bool:
        return is_normalised(place.value) and self._varies(place)

    def take_apart(self, place: Place) -> None:
        while not arguments_of(place.value, "exp"):
            op, operands = place.value.owner, place.operands(self.facts)
            function = op.function.data if isinstance(op, tensor.MapOp) else "view"
            carriers = [n for n, operand in enumerate(operands) if self._carries(operand)]
            if len(carriers) != 1 or dtype_of(place.value).kind is not Kind.FLOAT:
                raise Unchained("more than a factor follows the softmax")
            if dtype_of(place.value).itemsize == 1:
                raise Unchained("the softmax is quantised")
            place = operands.pop(carriers[0])
            if function == "mul" or (function == "div" and carriers == [0]):
                self._note(function, operands[0])
            elif function == "where" and carriers != [0] and _is_zero(operands[1].value):
                self._note("if" if carriers == [1] else "unless", operands[0])
            elif isinstance(op, tensor.ViewOp):
                self.views.append(op)
            elif function not in ("cast", "round_to_bf16", "round_to_f16"):
                raise Unchained(f"{function} follows the softmax")
        self._match_exponential(place)

    def start_of_row(self) -> Index:
        """In the product's operand, in terms of the coordinates of the softmax's statistics."""
        peak, kept = self.maximum, iter(own_index(shape_of(self.maximum.results[0])))
        index = tuple(ZERO if a in peak.axes.data else next(kept) for a in range(len(peak.domain)))
        for view in reversed(self.views):
            old, new = shape_of(view.source), shape_of(view.result)
            if isinstance(view, tensor.PermuteOp):
                index = tuple(index[axis] for axis in view.axes.data)
            elif isinstance(view, _KEEP_ORDER) and product(old) is product(new):
                index = regroup(index, old, new)
            else:
                raise Unchained(ROWS_PICKED)
        return index

    def _note(self, function: str, factor: Place) -> None:
        is_masked = any(each in ("if", "unless") for each, _ in self.weights)
        of_rows = self.masked_factors if is_masked else self.factors
        (self.weights if self._varies(factor) else of_rows).append((function, factor))

    def _match_exponential(self, powers: Place) -> None:
        (difference,) = powers.operands(self.facts)
        if not arguments_of(difference.value, "sub") or dtype_of(powers.value) is not DType.F32:
            raise Unchained("the softmax is not an exponential of a difference, in float32")
        self.scores, shift = difference.operands(self.facts)
        peak = self._peak(shift)
        op = peak.value.owner
        if not isinstance(op, tensor.ReduceOp) or op.combiner.data != "max":
            raise Unchained("the softmax subtracts something else than its maximum")
        along = [axis for axis in op.axes.data if op.domain[axis] is not ONE]
        rows = tuple(i for axis, i in enumerate(self.scores.at) if axis not in op.axes.data)
        same = op.operands[0] is self.scores.value and peak.at == rows and not peak.has(self.keys)
        if not same or [self.scores.at[axis] for axis in along] != [var(self.keys)]:
            raise Unchained("the softmax runs along another axis than the second product sums")
        readers = (use.operation for use in powers.value.uses)
        sums = (each for each in readers if isinstance(each, tensor.ReduceOp))
        self.maximum = op
        self.totals = [each for each in sums if (each.combiner.data, each.axes) == ("sum", op.axes)]

    def _peak(self, shift: Place) -> Place:
        while isinstance(shift.value.owner, tensor.ViewOp):
            (shift,) = shift.operands(self.facts)
        match arguments_of(shift.value, "where"):
            case (test, zero, peak) if constant_of(zero) == 0 and shape_of(peak):
                sides = arguments_of(without_unit_views(test), "eq")
                if sides and sides[0] is peak and constant_of(sides[1]) == -math.inf:
                    self.is_guarded = True
                    return self._peak(shift.operands(self.facts)[2])
        return shift
