"""Questions about one of Dynamo's graphs, in which ops still change tensors in place."""

import operator
import os
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef

from fusermlir.graphs import reachable
from fusermlir.torch.graph import op_name

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__)
_OPAQUE = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_IN_PLACE = re.compile(r"(__)?setitem(__)?|(?!(and|or|not|is)_$).*[^_]_")


def example_of(node: Any) -> Any:
    return node.meta.get("example_value")


def wants_gradient(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and getattr(example_of(argument), "requires_grad", False)


def all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """With those in the bodies of higher-order ops."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from part.graph.nodes


def memory_of(node: fx.Node) -> StorageWeakRef | None:
    """Equal for tensors that share a storage. None for anything but a plain tensor."""
    x = example_of(node)
    plain = isinstance(x, FakeTensor) and x.layout is torch.strided
    return StorageWeakRef(x.untyped_storage()) if plain else None  # type: ignore[no-untyped-call]


def is_opaque(node: fx.Node) -> bool:
    """Whether the op is called by its schema, as a user's own is."""
    return isinstance(node.target, _OPAQUE)


def has_effects(node: fx.Node) -> bool:
    """Whether an opaque op's schema says that it changes an argument."""
    schema = getattr(getattr(node.target, "default", node.target), "_schema", None)
    return schema is not None and bool(schema.is_mutable)


def works_in_place(node: fx.Node) -> bool:
    """Whether the op's result is its first argument itself."""
    first = node.args[0] if node.args else None
    if node.op == "output" or not isinstance(first, fx.Node):
        return False
    return node.target is operator.setitem or example_of(node) is example_of(first)


def may_change(node: fx.Node) -> list[fx.Node]:
    """The version counter alone will not do: Dynamo does not run assignments or a user's kernels,
    and neither `_foreach` ops nor running statistics count as changes."""
    name, x = op_name(node.target), example_of(node)
    is_atens = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    is_suspect = has_effects(node) if is_atens else is_opaque(node)
    if is_suspect or "batch_norm" in name or "instance_norm" in name:
        return node.all_input_nodes
    changed = [node] if isinstance(x, FakeTensor) and (x.is_inference() or x._version) else []
    if _IN_PLACE.fullmatch(name):
        fx.node.map_arg(node.args[:1], changed.append)
    fx.node.map_arg(node.kwargs.get("out"), changed.append)
    return changed


def stay_unchanged(tensors: Collection[fx.Node], first: fx.Node, last: fx.Node) -> bool:
    """Whether no other op changes them between those two."""
    watched, node = set(map(memory_of, tensors)) - {None}, first
    while (node := node.next) is not last:
        if node not in tensors and not watched.isdisjoint(map(memory_of, may_change(node))):
            return False
    return True


def is_written_through(view: fx.Node) -> bool:
    """Whether an op assigns to this view, or to a view of it."""
    shared = {memory_of(view)} - {None}
    views = reachable([view], lambda x: [y for y in x.users if memory_of(y) in shared])
    return any(
        user.kwargs.get("out") is each or (user.args and user.args[0] is each and _assigns(user))
        for each in views
        for user in each.users
    )


def _assigns(node: fx.Node) -> bool:
    name = op_name(node.target)
    is_augmented = getattr(operator, name, None) is node.target and works_in_place(node)
    return is_augmented or bool(_IN_PLACE.fullmatch(name) or node.kwargs.get("inplace"))


def user_line(node: fx.Node) -> tuple[str, int] | None:
    """The file and line that Dynamo noted for a node, or for the one that it was traced from."""
    return _last_frame(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=4096)
def _last_frame(stack_trace: str) -> tuple[str, int] | None:
    frames = [frame for frame in _FRAME.findall(stack_trace) if not frame[0].startswith(_TORCH)]
    return (frames[-1][0], int(frames[-1][1])) if frames else None
