"""Takes a log-softmax's shifts out of its sinks, so that these need not wait for a second pass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import fx

from fusermlir.graphs import reachable
from fusermlir.torch.rewrite.logits.columns import (
    CASTS,
    MOVES,
    SUMS,
    Logits,
    aten,
    example,
    operand_axes,
    same,
)
from fusermlir.torch.rewrite.logits.writing import Writer


def following(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """These, and all that is computed from them."""
    return set(reachable(nodes, lambda node: node.users))


def shift_of(node: Any, logits: Logits) -> tuple[Any, Any] | None:
    """If it is a wide value less a number for each row, those two."""
    if node.target is not aten.sub.Tensor or node.kwargs:
        return None
    core, shift = node.args
    if operand_axes(node, logits.wide[node]) != {core: logits.wide[node]} or core is shift:
        return None
    if not isinstance(shift, fx.Node) or getattr(example(shift), "ndim", 0) != example(node).ndim:
        return None
    shapes = enumerate(zip(*(example(x).shape for x in (node, core, shift)), strict=True))
    fits = all(same(a, b) and (n == logits.wide[node] or same(a, c)) for n, (a, b, c) in shapes)
    return (core, shift) if fits else None


def _peeled(
    node: Any, logits: Logits, late: set[fx.Node], write: Writer
) -> tuple[Any, list[Any]] | None:
    """A value that is not `late`, and the shifts whose subtraction makes `node` of it."""
    if node not in late:
        return write.widened(node), []
    source, shift = node.args[0], shift_of(node, logits)
    is_cast = node.target in CASTS and node.kwargs.get("device") in (None, example(source).device)
    if not (shift or is_cast or node.target in MOVES) or not example(node).is_floating_point():
        return None
    if not (found := _peeled(source, logits, late, write)):
        return None
    (core, shifts), axis = found, logits.wide[node]
    if shift or is_cast:
        return core, [*shifts, shift[1]] if shift else shifts
    moved = [write.like(node, {source: each}, axis, 1) for each in shifts]
    return write.like(node, {source: core}, axis, None), moved


def take_out_shifts(logits: Logits) -> None:
    late = following(logits.sinks)
    for sink in logits.sinks:
        source: Any = sink.args[0]
        gathers, write = sink.target is aten.gather.default, Writer(sink)
        if not (gathers or sink.target in SUMS) or source not in late:
            continue
        if found := _peeled(source, logits, late, write):
            (core, shifts), axis = found, logits.wide[source]
            if gathers and not _picks_from_each_row(sink, axis):
                continue
            total = write(sink.target, core, *sink.args[1:])
            for shift in shifts:
                if not gathers:
                    sizes = [-1] * example(shift).ndim
                    sizes[axis] = int(logits.classes)
                    spread = write(aten.expand.default, write.widened(shift), sizes)
                    shift = write(sink.target, spread, *sink.args[1:])
                total = write(aten.sub.Tensor, total, shift)
            sink.replace_all_uses_with(write.cast(total, example(sink).dtype))


def _picks_from_each_row(gather: Any, axis: int) -> bool:
    shapes = enumerate(zip(example(gather).shape, example(gather.args[0]).shape, strict=True))
    return all(n == axis or same(a, b) for n, (a, b) in shapes)
