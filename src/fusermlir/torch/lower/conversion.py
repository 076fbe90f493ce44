"""Converts a region of torch ops to an `ftensor` module."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import torch
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr

from fusermlir.dialects import tensor as ft
from fusermlir.dialects.host import programs
from fusermlir.errors import FusionError
from fusermlir.frontend.graph import Graph as Builder
from fusermlir.index import Expr, const, var
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.scalars.dtypes import DType
from fusermlir.torch.graph import Layout, Node, Role, map_leaves
from fusermlir.torch.lower import Lowering, lowering_of
from fusermlir.torch.lower.complex_numbers import for_complex_tensors
from fusermlir.torch.lower.registered import LoweringError, UsersLowering
from fusermlir.torch.lower.values import Result, Value, element_type

IN_PLACE = "it changes a part of a tensor in place"
LIBRARY = "a library does this best"

# Whole words of an op's name: `igamma` and `digamma` are no matrix products.
_MATRIX_WORK = re.compile(
    r"(^|[_.])((add|badd|addb|b)?mm|(add)?mv|v?dot|convolution|conv([123]d)?|attention)($|_)"
)
_refusals: BoundedCache[Hashable, str] = BoundedCache(1 << 14)


@dataclass(eq=False)
class Region:
    """Ops that become one fusion. Its arguments are `inputs`, and then the values of `symbols`."""

    device: torch.device
    inputs: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    follows: bool = False  # it is one of several steps, and so is launched while another ends

    def is_scalar(self, node: Node) -> bool:
        """Whether an input is passed by value."""
        return node.is_number or node.tensor.device != self.device

    @property
    def results(self) -> list[Node]:
        """The outputs that the fusion returns. The others are inputs, which it has changed."""
        return [node for node in self.outputs if not node.is_fused_write]

    @cached_property
    def _sizes(self) -> list[Expr]:
        found: list[Expr] = []
        for node in self.nodes:
            map_leaves((node.args, node.kwargs), Expr, found.append)
        layouts = (layout for node in (*self.inputs, *self.nodes) for layout in node.layouts)
        return found + [extent for layout in layouts for extent in layout.shape]

    @cached_property
    def variables(self) -> list[str]:
        return sorted({name for size in self._sizes for name in size.variables})

    @cached_property
    def symbols(self) -> list[str]:
        """The variables that no input's extent gives."""
        given = {extent.name for node in self.inputs for extent in node.tensor.shape}
        return [name for name in self.variables if name not in given]

    def key(self) -> Hashable:
        """Equal for regions that convert to the same module, source lines aside."""
        numbers = {node: at for at, node in enumerate((*self.inputs, *self.nodes))}
        return (
            self.device.type,
            self.follows,
            torch.get_default_dtype(),
            tuple((_kind(node), self.is_scalar(node), node.is_number) for node in self.inputs),
            tuple(
                (*_meaning(node), frozen((node.args, node.kwargs), numbers), _kind(node))
                for node in self.nodes
            ),
            tuple((numbers[node], node.tensor.order) for node in self.outputs),
        )

    def convert(self) -> ModuleOp:
        builder = Builder(self._title())
        values = {
            node: _declare(builder, node, at, self.is_scalar(node))
            for at, node in enumerate(self.inputs)
        }
        for at, name in enumerate(self.symbols, len(self.inputs)):
            builder.make(ft.InputOp, (), (), DType.I64, position=at, scalar=True, equals=var(name))
        # What leaves the region is used as it is stored, so every user sees one value.
        stored = set(self.outputs)
        for node in self.nodes:
            builder.location = _location(node.line)
            if node.role is Role.UPDATE:
                target, source = (values[used] for used in node.args[:2])
                builder.update(target.ssa, source.rounded().expand(target.shape).ssa)
                continue
            if node.is_fused_write:
                value = _write(builder, node, values)
            elif node.role is Role.PART:
                value = values[node.args[0]][node.args[1]]
            else:
                value = _lower(builder, node, values)
            values[node] = value.rounded() if node in stored else value
        for node in self.results:
            builder.location = _location(node.line)
            # Each has memory of its own in eager torch, even if it equals an input or another.
            own = builder.make(ft.MapOp, (values[node].ssa,), node.tensor.shape, function="cast")
            builder.emit(ft.OutputOp, (own,), order=node.tensor.order)
        module = builder.module()
        sizes = tuple((name, const(2)) for name in self.variables)
        next(programs(module)).set(sizes=sizes, follows=self.follows)
        return module

    def _title(self) -> str:
        """Kernels are named after it, so it says what a profile's reader wants to know."""
        ops = [node for node in self.nodes if node.role in (Role.CHEAP, Role.COSTLY)]
        ops.sort(key=lambda node: node.role is not Role.COSTLY)
        names = dict.fromkeys(node.op.rpartition(".")[2].strip("_") for node in ops)
        names.pop("to_copy", None)
        return "_".join(["fused", *list(names)[:4]])


def refusal(node: Node) -> str | None:
    """Why an op cannot be fused, found by trying. Ops that are alike are tried once."""
    if lowering_of(node.target) is None:
        if _MATRIX_WORK.search(node.op):
            return LIBRARY
        if node.op.startswith(("_c10d", "c10d", "_dtensor")):
            return "it is a collective"
        return (
            IN_PLACE
            if node.op in ("index_put_", "scatter_", "scatter_add_")
            else "it has no lowering"
        )
    known = node.layout is not None or (node.parts and all(node.parts))
    if not known or not all(used.layout for used in node.inputs):
        return "a size or a number is known only once it runs"
    arguments = frozen((node.args, node.kwargs), {used: _kind(used) for used in node.inputs})
    dense = all(layout.is_dense for layout in node.layouts)
    deterministic = torch.are_deterministic_algorithms_enabled()
    key = (*_meaning(node), arguments, _kind(node), dense, deterministic)
    reason = _refusals.get(key, None)
    if reason is None:
        reason = _try(node, dense)
        _refusals.put(key, reason)
    return reason or None


def _try(node: Node, dense: bool) -> str:
    lowering, builder = lowering_of(node.target), Builder("trial")
    assert lowering is not None
    if not dense and lowering.role is not Role.VIEW:
        return "torch expects gaps in its result"
    if lowering.random:
        state = Node("state", Role.INPUT, layout=random_state_layout(node.layouts[0].device))
        node = replace(node, kwargs=node.kwargs | {"state": state})
    try:
        inspect.signature(lowering.build).bind(None, *node.args, **node.kwargs)
    except TypeError:
        return "this overload has no lowering"
    try:
        inputs = {used: _declare(builder, used, at, False) for at, used in enumerate(node.inputs)}
        _lower(builder, node, inputs)
    except LoweringError:
        raise
    except FusionError as error:
        return str(error)
    return ""


def random_state_layout(device: torch.device) -> Layout:
    return Layout(torch.int64, device, (const(2),), (2,), (1,))


def _declare(builder: Builder, node: Node, position: int, scalar: bool) -> Any:
    """Not by `Builder.input`, whose limit an optimizer's step for a large model would pass."""
    dtype, shape = element_type(node.tensor.dtype), node.tensor.shape
    value = builder.make(ft.InputOp, (), shape, dtype, position=position, scalar=scalar)
    value.name_hint = f"in{position}"
    return Value(builder, value, dtype, on_host=scalar, is_number=node.is_number)


def _lower(builder: Builder, node: Node, values: dict[Node, Any]) -> Any:
    lowering = lowering_of(node.target)
    assert lowering is not None
    args, kwargs = map_leaves((node.args, node.kwargs), Node, values.__getitem__)
    results = [
        Result(builder, element_type(x.dtype), x.shape, x.device.type == "cuda")
        for x in node.layouts
    ]
    told = results if isinstance(lowering.build, UsersLowering) else results[0]
    built = _build_of(node, lowering)(told, *args, **kwargs)
    if not node.parts:
        return _conform(built, results[0])
    return [_conform(*pair) for pair in zip(built, results, strict=True)]


def _write(builder: Builder, node: Node, values: dict[Node, Any]) -> Any:
    x, _, new, *_ = node.args
    functional = replace(node, target=torch.ops.aten.index_put.default)
    changed = _lower(builder, functional, values | {new: values[new].rounded()}).rounded()
    builder.update(values[x].ssa, changed.ssa)
    return changed


def _build_of(node: Node, lowering: Lowering) -> Callable[..., Any]:
    numbers: list[complex] = []
    map_leaves((node.args, node.kwargs), complex, numbers.append)
    tensors = (layout for used in (node, *node.inputs) for layout in used.layouts)
    is_complex = numbers or any(layout.dtype.is_complex for layout in tensors)
    if is_complex and not isinstance(lowering.build, UsersLowering):
        return for_complex_tensors(node.op, lowering)
    return lowering.build


def _conform(value: Value, result: Result) -> Value:
    if value.dtype is not result.dtype.widened:
        value = value.to(result.dtype)
    return replace(value.expand(result.shape), nominal=result.dtype)


def _meaning(node: Node) -> tuple[Hashable, Hashable]:
    """A user may register a lowering after the op was first compiled."""
    return node.target, lowering_of(node.target)


def _kind(node: Node) -> Hashable:
    return tuple((layout.dtype, layout.shape) for layout in node.layouts)


def frozen(value: Any, nodes: dict[Node, Any]) -> Hashable:
    if isinstance(value, Node):
        return Node, nodes[value]
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return tuple(frozen(item, nodes) for item in value)
    # 1, 1.0 and True are equal, as are 0.0 and -0.0.
    return repr(value) if isinstance(value, int | float | complex) else value


@cache
def _location(line: Sequence[Any] | None) -> FileLineColLoc | None:
    return FileLineColLoc(StringAttr(line[0]), IntAttr(line[1]), IntAttr(0)) if line else None
