"""Serves lanes that pick from a few neighbouring elements by wide loads of them all."""

from __future__ import annotations

from functools import cache, partial

from xdsl.ir import SSAValue

from fusermlir.analysis.loop.scopes import scoped
from fusermlir.analysis.loop.storage import written_storages
from fusermlir.analysis.names import bound_names
from fusermlir.dialects import loop
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.host import storage_of
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.types import buffer_of
from fusermlir.index import Expr, Facts, at_least, below, const
from fusermlir.passes.base import LoopPass

_MOST_CHUNKS = 2  # enough for every other element, as in pairs or complex numbers


def _window(load: loop.LoadOp, lanes: loop.ForOp, facts: Facts) -> tuple[Expr, int, int] | None:
    """The aligned start, width and count of the chunks that hold what all the lanes read."""
    buffer, name = buffer_of(load.buffer), lanes.variable.data
    picked, start = load.accesses()[0].offset.split_by({name})
    if picked.variables != {name} or start.variables & bound_names(lanes.block.ops):
        return None
    offsets = [
        picked.evaluate({name: lane}) + start.offset for lane in range(lanes.extent.data.offset)
    ]
    width = min(
        min(buffer.align, WIDEST_ACCESS) // buffer.dtype.itemsize,
        1 << (max(offsets) - min(offsets)).bit_length(),
    )
    if (
        width < 2
        or facts.divisor(start - start.offset) % width
        or facts.divisor(buffer.numel) % width
    ):
        return None
    first, last = min(offsets) // width, max(offsets) // width
    count = last - first + 1
    # Where the lanes simply follow each other, their width was the schedule's to choose.
    straight = offsets == list(range(offsets[0], offsets[0] + len(offsets)))
    if straight or count > _MOST_CHUNKS or count >= len(set(offsets)) or not buffer.is_dense(facts):
        return None
    return start - start.offset + first * width, width, count


def _widen(kernel: loop.KernelOp, facts: Facts) -> None:
    written = cache(partial(written_storages, kernel))
    windows: dict[object, SSAValue] = {}
    for load, known in scoped(kernel, facts):
        lanes = load.parent_op()
        if not (isinstance(load, loop.LoadOp) and isinstance(lanes, loop.ForOp)):
            continue
        source, buffer = load.buffer, buffer_of(load.buffer)
        if lanes.binding.data is not Binding.LANES or buffer.space is not Space.GLOBAL:
            continue
        found = _window(load, lanes, known)
        if found is None or lanes.parent is None or storage_of(source) in written():
            continue
        (start, width, count), inner = found, bound_names([lanes])
        guard = tuple(c for c in load.guard.data if c.variables.isdisjoint(inner))
        key = (lanes.parent, source, *found, guard)
        if key not in windows:
            build = Builder(lanes, load.location)
            window = windows[key] = build.alloc(
                "window", buffer.dtype, [const(width * count)], Space.REGISTER
            )
            for at in range(0, width * count, width):
                inside = (*guard, at_least(start + at, 0), below(start + at, buffer.numel))
                simple = known.simplify_guard(inside)
                inside = inside if simple is None else simple
                build.copy(source, start + at, window, const(at), width=width, guard=inside)
        index = (load.accesses()[0].offset - start,)
        load.operands[0] = windows[key]
        load.set(index=index, flat=True, guard=tuple(c for c in load.guard.data if c not in guard))


class WidenGathers(LoopPass):
    """Load the aligned chunks that a `lanes` loop picks from at once, and pick in registers.

    It serves a stride of two, as in interleaved rotary embeddings, and elements that repeat.
    """

    name = "widen-gathers"

    def run_on(self, kernel: loop.KernelOp, facts: Facts) -> None:
        _widen(kernel, facts)
