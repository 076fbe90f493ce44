"""The key of one of Dynamo's graphs: all that decides what a trace finds, and how we cut that.

What happens to a region afterwards has the runtime's keys.
"""

from __future__ import annotations

import enum
import marshal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_node_safe
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext

from fusermlir.runtime.cache import disk, versions
from fusermlir.torch.dynamo_graph import example_of, is_opaque, memory_of, user_line
from fusermlir.torch.graph import op_name
from fusermlir.torch.lower.table import REGISTERED
from fusermlir.torch.options import Options

_C: Any = torch._C
_SPELLED_BY_REPR = (
    *(bool, int, float, complex, str, bytes, type(None), type(...), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(torch.SymInt, torch.SymFloat, torch.SymBool),
)
_TORCHS_MODULES = ("torch", "builtins", "operator", "_operator", "math")
_TORCHS_OPS = ("aten", "prims", "_c10d_functional", "_c10d_functional_autograd")
# Torch's switches that choose between kernels while it traces.
_SWITCHES = (
    *(name for name in dir(_C) if name.startswith("_get_") and "sdp" in name),
    *("_get_cudnn_enabled", "_get_cudnn_deterministic", "_get_mkldnn_enabled"),
    "is_anomaly_enabled",
)


class Uncacheable(Exception):
    """Python that we cannot see into has a say in the trace, or the result cannot be stored."""


def key_of(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> str:
    # A user's passes run again, on regions that do not depend on them.
    options = replace(options, settings=replace(options.settings, passes=None), report=False)
    return disk.digest(
        "graph",
        list(_inputs(module, examples)),
        _graph(module),
        list(_torchs_state()),
        options,
        sorted((str(op), _code_of(lowering.build)) for op, lowering in REGISTERED.items()),
        versions.compiler(),
    )


def _plain(value: Any) -> Any:
    """With a `repr` that is the same in each process, and tells it from any other value."""
    if isinstance(value, fx.Node):
        return [fx.Node.__name__, value.name]
    if isinstance(value, _SPELLED_BY_REPR):
        return repr(value)
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return ["op", str(value)]
    if isinstance(value, slice):
        return [slice.__name__, *map(_plain, (value.start, value.stop, value.step))]
    if isinstance(value, dict):
        return [dict.__name__, *map(_plain, value.items())]
    if isinstance(value, set | frozenset):
        return [set.__name__, *sorted(map(_plain, value), key=repr)]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(_plain, value)]
    raise Uncacheable(f"it depends on a {type(value).__name__}")


def _tensor(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return _plain(x)
    if type(x) is not FakeTensor or x.layout is not torch.strided:
        raise Uncacheable("it has a tensor of a subclass, or one that is not strided")
    flags = (x.requires_grad, x.is_leaf, x._is_view(), x.is_inference(), x.is_conj(), x.is_neg())
    return _plain((x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), flags))


def _inputs(module: fx.GraphModule, examples: Sequence[Any]) -> Iterator[Any]:
    storages: dict[object, int] = {}
    for node, given in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        if example_of(node) is None or isinstance(given, list | tuple):
            raise Uncacheable("it is no graph of Dynamo's own")
        yield _tensor(example_of(node)), storages.setdefault(memory_of(node), len(storages))
        yield node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        if isinstance(given, torch.Tensor):
            yield type(given).__name__, given.requires_grad, given.is_leaf


def _graph(module: fx.GraphModule) -> list[Any]:
    if "_checkpoint_context_fn" in module.meta or hasattr(module, "saved_tensors_hooks_pack_0"):
        raise Uncacheable("a function of the user's chooses what it saves")
    return [
        (
            node.name,
            node.op,
            _target(module, node),
            _plain((node.args, node.kwargs, node.meta.get("custom"))),
            user_line(node),
        )
        for node in module.graph.nodes
    ]


def _target(module: fx.GraphModule, node: fx.Node) -> Any:
    target: Any = node.target
    if node.op in ("get_attr", "call_module"):
        part = getattr(module, target, None)
        if not isinstance(part, fx.GraphModule):
            raise Uncacheable(f"it holds a {type(part).__name__} of the user's")
        return _graph(part)
    if node.op != "call_function":
        return target
    if is_opaque(node) and not isinstance(target, torch._ops.HigherOrderOperator):
        return _op(node)
    home = str(getattr(target, "__module__", None))
    try:
        check_node_safe(node)
        name, path = op_name(target), getattr(target, "__qualname__", "")
        # Closures share a path, as torch's pools do. Their own name must lead to them.
        is_named = "<" not in path or getattr(sys.modules.get(home), name, None) is target
        if is_named and home.partition(".")[0] in _TORCHS_MODULES:
            return home, path, name
    except (BypassAOTAutogradCache, AttributeError):
        pass
    raise Uncacheable(f"a trace runs the Python of {op_name(target)}")


def _op(node: fx.Node) -> Any:
    """A user's op is cached while a trace asks only for its results' shapes, which we have here."""
    op: Any = node.target
    overloads = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, n) for n in op]
    if overloads[0].namespace in _TORCHS_OPS:
        return str(op)
    results = pytree.tree_leaves(example_of(node))
    if any(getattr(x, "requires_grad", False) for x in results):
        raise Uncacheable(f"a trace runs the Python of {op}'s gradient")
    if any(each._can_decompose() or each.py_kernels or each.python_key_table for each in overloads):
        raise Uncacheable(f"a trace runs the Python of {op}")
    return [(str(each._schema), str(each.tags)) for each in overloads], list(map(_tensor, results))


def _torchs_state() -> Iterator[Any]:
    context = TracingContext.get()
    if context.fakify_first_call:
        raise Uncacheable("DistributedDataParallel has split it")
    for mode in torch.overrides._get_current_function_mode_stack():  # type: ignore[no-untyped-call]
        if not isinstance(mode, DeviceContext):
            raise Uncacheable(f"it is traced under {type(mode).__name__}")
        yield mode.device
    yield sys.version, torch.__version__, torch.version.git_version
    yield _C._dynamo.guards.GlobalStateGuard().__getstate__()  # gradients, autocast, TF32 and more
    yield torch.is_inference_mode_enabled(), [getattr(_C, name)() for name in _SWITCHES]
    yield _plain([aot_config.get_config_copy(), shape_config.get_config_copy()])  # type: ignore[attr-defined]
    yield context.fake_mode.shape_env.settings  # type: ignore[union-attr]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        yield torch.cuda.get_device_name(), torch.backends.cudnn.version()  # type: ignore[no-untyped-call]


def _code_of(lowering: Any) -> bytes:
    """It decides here only whether its op is fused. It runs again to build each region."""
    code = getattr(lowering.function, "__code__", None)
    return marshal.dumps(code, 2) if code else b""  # later versions depend on reference counts
