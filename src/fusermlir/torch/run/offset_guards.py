"""Has Dynamo compile again when an input moves in its storage, where a trace depends on that.

Torch describes a changed view by `as_strided` if it overlaps another input or goes to a custom op,
and does not guard the offset that it then builds in.
"""

from collections import defaultdict
from itertools import pairwise

from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.multiprocessing.reductions import StorageWeakRef

from fusermlir.torch.dynamo_graph import (
    all_nodes,
    example_of,
    has_effects,
    is_opaque,
    may_change,
    memory_of,
)
from fusermlir.torch.partition.symbols import hint


def guard_offsets(module: fx.GraphModule) -> None:
    inputs: dict[StorageWeakRef | None, list[fx.Node]] = defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        if memory := memory_of(node):
            inputs[memory].append(node)
    shared = {memory for memory, nodes in inputs.items() if _overlap(nodes)}
    fixed: set[StorageWeakRef | None] = set()
    for node in all_nodes(module):
        if shared:
            fixed |= shared & set(map(memory_of, may_change(node)))
        if is_opaque(node):
            written = (x for x in node.all_input_nodes if x.op != "placeholder")
            fixed |= set(map(memory_of, written)) if has_effects(node) else set()
    for node in (node for memory in fixed for node in inputs[memory]):
        if source := getattr(node.meta.get("grapharg"), "source", None):
            offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def _overlap(nodes: list[fx.Node]) -> bool:
    """Whether the ranges of addresses of any two meet."""
    spans = sorted(map(_span, nodes)) if len(nodes) > 1 else []
    return any(later[0] < earlier[1] for earlier, later in pairwise(spans))


def _span(node: fx.Node) -> tuple[int, int]:
    x = example_of(node)
    first = hint(x.storage_offset())
    last = first + sum((hint(n) - 1) * hint(s) for n, s in zip(x.shape, x.stride(), strict=True))
    return first * x.dtype.itemsize, (last + 1) * x.dtype.itemsize
