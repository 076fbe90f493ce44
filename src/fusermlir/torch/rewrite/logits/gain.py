"""Whether a fourth product costs less than storing the logits and reading them back."""

from __future__ import annotations

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fusermlir.analysis.cost import floor, streamed
from fusermlir.analysis.products.tilings import FEW_ROWS, Extents, least_price
from fusermlir.backend_nvptx import driver
from fusermlir.dialects.atoms import best_atom
from fusermlir.dialects.target import WIDEST_ACCESS, Target
from fusermlir.scalars.dtypes import DType
from fusermlir.torch.lower.values import element_type
from fusermlir.torch.partition.symbols import hint
from fusermlir.torch.rewrite.logits.columns import (
    CASTS,
    RESHAPES,
    Logits,
    aten,
    example,
)

# The ops of a plain cross entropy and its gradient, which are known to join a product's kernel.
_PLAIN = (
    *(*CASTS, *RESHAPES, aten.t.default, aten.detach.default),
    *(aten.sub.Tensor, aten.exp.default, aten.mul.Tensor),
)
_INSTRUCTIONS = 12  # for each logit, in either pass
_LAUNCHES = 4  # for each slab, beyond its products
_RESOLUTION = 1.15  # the model tells no closer


def prices(extents: Extents, count: int, dtype: DType, target: Target) -> tuple[float, float]:
    """In microseconds, of the logits and their gradient: stored, and in `count` slabs."""
    atom, (_, rows, classes, depth, *_) = best_atom(dtype, dtype, target), extents
    assert atom is not None
    size, slab = dtype.itemsize, Extents(1, rows, classes // count, depth)

    def product(extents: Extents, moved: int) -> float:
        finished = extents._replace(moved=moved, turned=moved, instructions=_INSTRUCTIONS)
        return least_price(finished, atom, target)

    def one_pass(moved: int) -> float:
        return streamed(extents.results * moved, extents.results * _INSTRUCTIONS, target)

    bare = least_price(extents, atom, target) * target.library_share
    stored = min(product(extents, size), bare + one_pass(size)) + one_pass(2 * size)
    between = floor(16 * rows * depth, target) + _LAUNCHES * floor(0, target)
    in_slabs = count * (product(slab, 0) + product(slab, size) + between)
    in_slabs += floor(2 * size * classes * depth, target)
    return stored, in_slabs


def is_faster_in_slabs(logits: Logits, count: int, products: str) -> bool:
    made = example(logits.product)
    trains = any(sink.target is aten.mm.default for sink in logits.sinks)
    plain = all(node.target in _PLAIN for node in logits.wide if node is not logits.product)
    if not (made.is_cuda and made.itemsize == 2 and trains and plain) or products == "library":
        return False
    # Slabs of a size that varies would have it compiled again for each.
    if not isinstance(logits.classes, int) or count == 1 or logits.axis != 1:
        return False
    if free_unbacked_symbols(made):
        return False
    weight = example(logits.product.args[-1])
    rows, depth = hint(made.shape[0]), hint(logits.depth)
    if rows <= FEW_ROWS or max(map(hint, weight.stride())) * made.itemsize % WIDEST_ACCESS:
        return False
    extents, target = Extents(1, rows, logits.classes, depth), driver.target_of(made.device.index)
    stored, in_slabs = prices(extents, count, element_type(made.dtype), target)
    return in_slabs * _RESOLUTION < stored
