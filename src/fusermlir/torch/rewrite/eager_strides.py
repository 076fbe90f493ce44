"""Gives each op that we fuse or take apart the strides that eager torch gives its result.

A trace has them from a decomposition or a meta function, and neither always agrees with the kernel.
So the kernel is asked, on blank tensors laid out like its operands. That happens during the trace,
because what `reshape` and `contiguous` become, and what `as_strided` sees, depends on the answer.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import no_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch.fx.traceback import get_current_meta
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.torch.dynamo_graph import all_nodes, works_in_place
from fusermlir.torch.graph import KEEP_GAPS, Layout, op_name
from fusermlir.torch.lower.products import PRODUCTS
from fusermlir.torch.lower.table import lowered_overloads
from fusermlir.torch.partition.symbols import UnknownSize, hint

Decomposition = Callable[..., Any]

_IN_PLACE = "fusermlir_in_place"  # marks a node of Dynamo's
_LARGEST_TRIAL = 1 << 30  # bytes of one tensor


class Order(NamedTuple):
    """How a kernel lays out a dense result."""

    axes: tuple[int, ...]  # from outermost to innermost
    idle: tuple[int, ...] = ()  # those of extent 1 and stride 0, which later kernels do not weigh


_orders: BoundedCache[Hashable, tuple[Order | None, ...]] = BoundedCache(1 << 12)
_within_op: ContextVar[bool] = ContextVar("within_op", default=False)


def mark_in_place_ops(module: fx.GraphModule) -> None:
    """A trace puts an op's namesake in its place, which may choose other strides."""
    for node in all_nodes(module):
        if works_in_place(node):
            node.meta[_IN_PLACE] = True


def with_eager_strides(decompositions: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    """`decompositions`, with an entry also for each op that has a lowering."""
    ops = filter(_chooses_strides, {*decompositions, *lowered_overloads()})
    traced = {op: partial(_trace, op, decompositions.get(op)) for op in ops}
    return {**decompositions, **traced, torch.ops.aten.view.default: _view}


@cache
def _chooses_strides(op: Any) -> bool:
    # The decompositions of convolutions and `_foreach` ops only pass on to ops that do.
    passes_on = op_name(op).startswith(("convolution", "_foreach"))
    has_memory = not (op.is_view or op._schema.is_mutable or op_name(op) == "_unsafe_view")
    return op.namespace == "aten" and has_memory and not passes_on and op_name(op) not in KEEP_GAPS


def _trace(op: Any, decompose: Decomposition | None, *args: Any, **kwargs: Any) -> Any:
    """NotImplemented has torch record the op as it is."""
    if _within_op.get():
        return decompose(*args, **kwargs) if decompose else NotImplemented
    operands = [x for x in pytree.arg_tree_leaves(*args, **kwargs) if isinstance(x, Tensor)]
    row_major = all(_is_row_major(x) and not _idle_axes(_layout(x)) for x in operands)
    if row_major and not decompose:
        return NotImplemented
    token = _within_op.set(True)
    try:
        results, tree = pytree.tree_flatten(op(*args, **kwargs))
        if decompose:
            results = [_apart_from(operands, x) for x in results]
        if not any(map(_has_a_choice, results)):
            return pytree.tree_unflatten(results, tree)
        if not (row_major and all(map(_is_row_major, results))):
            orders = _eager_orders(op, args, kwargs, results)
            results = [_laid_out(*pair) for pair in zip(results, orders, strict=True)]
        return pytree.tree_unflatten(results, tree)
    finally:
        _within_op.reset(token)


def _view(x: Tensor, shape: Sequence[Any]) -> Any:
    """A trace keeps the stride of an axis of extent 1, where eager takes it from the next axis.

    That decides whether a batch of one image counts as channels last.
    """
    source = _layout(x)
    if _within_op.get() or len(shape) < 4 or source is None or _is_row_major(x):
        return NotImplemented
    token = _within_op.set(True)
    try:
        result = torch.ops.aten.view.default(x, shape)
        if not (layout := _layout(result)) or 1 not in layout.sizes:
            return result
        with _disable_current_modes(), no_python_dispatcher():
            blank = torch.empty_strided(source.sizes, source.strides, device="meta")
            eager = layout._replace(strides=blank.view(layout.sizes).stride())
        if _format_of(eager) is not _format_of(layout):
            units = [axis for axis, size in enumerate(layout.sizes) if size == 1]
            result = reduce(torch.unsqueeze, units, result.squeeze(units))
        return result
    finally:
        _within_op.reset(token)


def _apart_from(operands: Sequence[Tensor], result: Any) -> Any:
    """A decomposition may come down to a view, as a shuffle that moves nothing does."""
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    shares = _layout(result) and any(_layout(x) and is_alias(result, x) for x in operands)
    return result.clone() if shares else result


def _layout(x: Any) -> Layout | None:
    """Of the call being compiled, without its symbolic shape."""
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
        return None
    try:
        return Layout(x.dtype, x.device, (), *(tuple(map(hint, n)) for n in (x.shape, x.stride())))
    except UnknownSize:
        return None


def _is_row_major(x: Any) -> bool:
    layout = _layout(x)
    return layout is None or all(a >= b for a, b in pairwise(filter(None, layout.strides)))


def _has_a_choice(x: Any) -> bool:
    """One pixel has none for its own elements, but later kernels follow its format."""
    if (layout := _layout(x)) is None or not layout.numel:
        return False
    flipped = (torch.channels_last, torch.channels_last_3d)
    return sum(n > 1 for n in layout.sizes) > 1 or _format_of(layout) in flipped


def _dense_order(x: Any) -> Order | None:
    layout = _layout(x)
    return Order(layout.order, _idle_axes(layout)) if layout and layout.is_dense else None


def _idle_axes(layout: Layout | None) -> tuple[int, ...]:
    """Some kernels copy the strides of a dense operand, these too."""
    if not layout or 0 not in layout.strides or layout.numel < 2 or not layout.is_dense:
        return ()
    return tuple(axis for axis, stride in enumerate(layout.strides) if not stride)


def _format_of(layout: Layout) -> torch.memory_format:
    """What later kernels take it for. The strides of axes of extent 1 have a say in that."""
    if len(layout.sizes) < 4 or 1 not in layout.sizes:
        return torch.preserve_format
    with _disable_current_modes():
        return suggest_memory_format(
            torch.empty_strided(layout.sizes, layout.strides, device="meta")
        )


def _laid_out(x: Any, order: Order | None) -> Any:
    """By ops that a region absorbs, and that the backward pass may repeat."""
    layout = _layout(x)
    if not layout or order is None or len(order.axes) != x.ndim:
        return x
    wanted = layout.dense_in(order.axes)
    if not layout.is_like(wanted) or not (order.idle or _format_of(layout) is _format_of(wanted)):
        inverse = [order.axes.index(axis) for axis in range(x.ndim)]
        x = x.permute(order.axes).clone(memory_format=torch.contiguous_format).permute(inverse)
    for axis in sorted({*order.idle} - {*_idle_axes(_layout(x))}):
        x = x.expand([2 if at == axis else -1 for at in range(x.ndim)]).narrow(axis, 0, 1)
    return x


def _eager_orders(
    op: Any, args: Any, kwargs: Any, results: Sequence[Any]
) -> Sequence[Order | None]:
    """None where nothing better than the trace is known."""
    unknown = (None,) * len(results)
    leaves, tree = pytree.tree_flatten((args, kwargs))
    try:
        leaves = [_described(leaf) for leaf in leaves]
    except UnknownSize:
        return unknown
    operands = [leaf for leaf in leaves if isinstance(leaf, Layout)]
    traced = list(filter(None, map(_layout, results)))
    if not operands or not operands[0].numel:  # no index into it would be valid
        return unknown
    if get_current_meta().get(_IN_PLACE) and [x.sizes for x in traced] == [operands[0].sizes]:
        return [Order(operands[0].order, _idle_axes(operands[0]))] * len(results)
    if op_name(op) in PRODUCTS:  # a trial would start cuBLAS, and make a whole result
        return [Order(tuple(range(len(x.sizes)))) for x in traced]
    # Other kernels may go by the extents too, as a roll by the whole of one does.
    if torch.Tag.pointwise in op.tags and not any(map(_has_ties, operands)):
        leaves = [_miniature(x) if isinstance(x, Layout) else x for x in leaves]
    elif max(x.numel * x.dtype.itemsize for x in (*operands, *traced)) > _LARGEST_TRIAL:
        return unknown
    key = (op, repr(leaves))
    orders = _orders.get(key) or _orders.put(key, _ask_kernel(op, leaves, tree))
    return orders if len(orders) == len(results) else unknown


def _described(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if layout := _layout(leaf):
            return layout
        raise UnknownSize
    return hint(leaf) if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) else leaf


def _has_ties(layout: Layout) -> bool:
    """Between the axes of overlapping windows. A kernel then goes by their extents."""
    steps = [step for step, n in zip(layout.strides, layout.sizes, strict=True) if step and n > 1]
    return len(set(steps)) < len(steps)


def _miniature(layout: Layout) -> Layout:
    """With extents of at most 2, and all that a kernel's choice depends on: the order of the
    strides, their ties and zeros, and where there are gaps."""
    sizes = tuple(min(size, 2) for size in layout.sizes)
    small, reach, small_reach = {0: 0}, 1, 1
    for axis in reversed(layout.order):
        stride = layout.strides[axis]
        if stride not in small:
            small[stride] = max(small_reach + (stride != reach), max(small.values()) + 1)
        if stride and sizes[axis] > 1:
            reach, small_reach = stride * layout.sizes[axis], small[stride] * 2
    return layout._replace(sizes=sizes, strides=tuple(small[stride] for stride in layout.strides))


def _ask_kernel(op: Any, leaves: Sequence[Any], tree: Any) -> tuple[Order | None, ...]:
    # Any index may be zero, and any divisor one.
    fill = int(torch.Tag.pointwise in op.tags)

    def blank(x: Layout) -> Tensor:
        span = 1 + sum((n - 1) * step for n, step in zip(x.sizes, x.strides, strict=True))
        memory = torch.full([max(span, 0)], fill, dtype=x.dtype, device=x.device)
        return memory.as_strided(x.sizes, x.strides)

    with ExitStack() as eager:
        eager.enter_context(_disable_current_modes())
        eager.enter_context(no_python_dispatcher())
        eager.enter_context(torch._C.DisableTorchFunction())
        eager.enter_context(torch._C._DisableAutocast())
        try:
            real = [blank(leaf) if isinstance(leaf, Layout) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(real, tree)
            return tuple(map(_dense_order, pytree.tree_leaves(op(*args, **kwargs))))
        except (RuntimeError, IndexError, ValueError, TypeError):
            return (None,)  # there is no such kernel, or no memory to spare
