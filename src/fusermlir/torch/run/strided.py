"""A chain of views as one. Each of torch's costs the host over a microsecond."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fusermlir.index import Expr
from fusermlir.torch.graph import Node, Role, map_leaves

# It skips the dispatcher, so autograd knows nothing of its result. The offset is relative.
reinterpret: Any = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


class Chain(NamedTuple):
    """Views that come down to `geometry`, if `base` has the strides that its node says."""

    base: Node
    steps: Sequence[tuple[Any, tuple[Any, ...], dict[str, Any]]]
    geometry: tuple[tuple[int, ...], tuple[int, ...], int] = ((), (), 0)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        for op, args, kwargs in self.steps:
            x = op(x, *args, **kwargs)
        return x


def chain_of(view: Node) -> Chain | None:
    """None if a size is dynamic, or if the views do more than choose elements."""
    steps, node, unknown = [], view, list[Any]()
    while node.role is Role.VIEW:
        map_leaves((node.args[1:], node.kwargs), Node | Expr, unknown.append)
        op = torch.Tensor.reshape if node.op in ("view", "_unsafe_view") else node.target
        steps.append((op, node.args[1:], node.kwargs))
        node = node.args[0]
    layout = node.layout
    if not steps or unknown or not layout or not layout.numel or node.is_negated:
        return None
    if any(extent.terms for extent in layout.shape) or not view.layout:
        return None
    if view.is_negated or view.layout.dtype is not layout.dtype:
        return None
    chain = Chain(node, steps[::-1])
    with _disable_current_modes():
        blank = torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device="meta")
        try:
            seen = chain(blank)
        except RuntimeError:  # a change of dtype on the way needs other strides
            return None
    if not torch._C._is_alias_of(seen, blank):  # type: ignore[attr-defined]
        return None
    return chain._replace(geometry=(tuple(seen.shape), seen.stride(), int(seen.storage_offset())))
