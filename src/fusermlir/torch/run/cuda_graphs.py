"""Replays a graph's steps as a CUDA graph, through torch's trees of them.

The trees let the forward and the backward pass share one memory pool, and copy only the inputs
whose addresses change.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusermlir.torch.graph import Graph, Node, Role, op_name
from fusermlir.torch.lower.conversion import IN_PLACE, LIBRARY
from fusermlir.torch.report import Recorder

Run = Callable[[list[Any]], list[Any]]

_ASKS_THE_HOST = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
# Solvers wait for the GPU where torch does not see it. The rest keep state or decide on the host.
_UNCAPTURED = re.compile(
    r"_?linalg_(?!vector_norm|cross).*|cholesky.*|geqrf|ormqr|lu_unpack|triangular_solve"
    r"|_fused_moving_avg_obs_fq_helper.*|run_(and_save|with)_rng_state|cond|while_loop.*"
)
_WAITED = "called a synchronizing CUDA operation"  # torch's warning
_TRIALS = 2  # an op may wait only the first time, to tune itself


class CudaGraph:
    """Runs a graph as a CUDA graph if nothing stands in the way, and tells its report which.

    `static` are the inputs whose addresses stay the same. A backward pass names its `forward`.
    """

    def __init__(
        self,
        run: Run,
        graph: Graph,
        module: fx.GraphModule,
        static: Sequence[int],
        recorder: Recorder,
        forward: CudaGraph | None,
    ) -> None:
        self._run, self._static, self._recorder, self._forward = run, static, recorder, forward
        self._replay: Any = None
        self._obstacle: str | None = None
        self._trials = _TRIALS if recorder.has_refusals or any(map(_may_wait, graph.nodes)) else 0
        self._is_in_trees = False  # whether the latest call was
        if forward and forward._obstacle:
            self._give_up("the forward graph is not")
        elif reason := _obstacle(graph, static):
            self._give_up(reason)
        else:
            self._options = _tree_options(graph, module, recorder.kind)
            recorder.note("run as a CUDA graph")

    def __call__(self, inputs: list[Any]) -> list[Any]:
        forward = self._forward
        follows = forward is None or forward._is_in_trees
        self._is_in_trees = follows and not self._obstacle and not self._trials
        if self._is_in_trees:
            return self._captured(inputs)
        if forward and forward._is_in_trees:
            _announce_backward(forward._options["device_index"])
        if forward and forward._obstacle and not self._obstacle:
            self._give_up("the forward graph is not")
        return self._run(inputs) if self._obstacle or not self._trials else self._trial(inputs)

    def _give_up(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self._recorder.note(f"not run as a CUDA graph: {obstacle}")

    def _trial(self, inputs: list[Any]) -> list[Any]:
        """A wait for the GPU inside a capture is an error that later calls suffer from too."""
        outputs, waited = _watched(self._run, inputs)
        self._trials = self._trials - 1 if waited else 0
        if waited and not self._trials:
            self._give_up("one of torch's ops waits for the GPU")
        return outputs

    def _captured(self, inputs: list[Any]) -> list[Any]:
        if self._replay is None:  # the trees tell integers from tensors by looking at real inputs
            from torch._inductor.cudagraph_trees import cudagraphify_impl

            self._replay = cudagraphify_impl(self._run, inputs, self._static, **self._options)
        return self._replay(inputs)  # type: ignore[no-any-return]


def _obstacle(graph: Graph, static: Sequence[int]) -> str | None:
    for node in graph.nodes:
        if node.role is Role.TORCH and (name := _needs_the_host(node)):
            return f"{name} needs the host"
    if not _updated(graph) & set(graph.inputs) <= {graph.inputs[position] for position in static}:
        return "it changes an input that is no parameter or buffer"
    devices = _devices(graph)
    if len(devices) != 1 or devices.pop().type != "cuda":
        return "not all of its tensors are on one GPU"
    return None


def _needs_the_host(node: Node) -> str | None:
    """The op that does: this one, or one that a higher-order op wraps."""
    if node.measures:
        return node.op
    wrapped = [op for op in node.args if isinstance(op, torch._ops.OpOverload)]
    for op in (node.target, *wrapped):
        name, tags = op_name(op), getattr(op, "tags", ())
        if "index_put" in name or name in ("index", "_unsafe_index"):
            indices = (x.layout for x in node.args[1] if isinstance(x, Node))
            asks = any(not x or x.dtype in (torch.bool, torch.uint8) for x in indices)
        else:
            asks = any(tag in tags for tag in _ASKS_THE_HOST) and node.layout is None
        if asks or torch.Tag.cudagraph_unsafe in tags or _UNCAPTURED.fullmatch(name):
            return name
    # What gives no tensor of a known size is there for a number or for an effect.
    gives_none = node.reason and (node.is_number or not node.layouts) and not node.mutates
    return node.op if gives_none else None


def _may_wait(node: Node) -> bool:
    """Whether only a trial can tell if the op waits for the GPU."""
    return node.role is Role.TORCH and node.reason not in (None, LIBRARY, IN_PLACE)


def _watched(run: Run, inputs: list[Any]) -> tuple[list[Any], bool]:
    """The outputs, and whether torch waited for the GPU on the way."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode(mode or "warn")
        del caught[:]  # that the mode is a prototype
        try:
            outputs = run(inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    others = [warning for warning in caught if _WAITED not in str(warning.message)]
    for warning in others:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return outputs, len(others) < len(caught)


def _updated(graph: Graph) -> set[Node]:
    return {target.owner for node in graph.nodes for target in node.written}


def _devices(graph: Graph) -> set[torch.device]:
    tensors = (node for node in (*graph.inputs, *graph.nodes) if not node.is_number)
    return {layout.device for node in tensors for layout in node.layouts}


def _tree_options(graph: Graph, module: fx.GraphModule, kind: str) -> dict[str, Any]:
    from torch._inductor.cudagraph_utils import get_placeholder_info

    updated = _updated(graph)
    constants = (node.target for node in graph.nodes if node.role is Role.INPUT)
    return {
        "device_index": _devices(graph).pop().index,
        "is_backward": kind == "backward",
        "is_inference": kind == "inference",
        "stack_traces": [None] * len(graph.outputs),
        "constants": tuple(x for x in constants if isinstance(x, torch.Tensor)),
        "placeholders": tuple(get_placeholder_info(module.graph)),
        "mutated_input_idxs": tuple(at for at, x in enumerate(graph.inputs) if x in updated),
    }


def _announce_backward(device: int) -> None:
    """The trees keep the forward pass's outputs until they hear that a backward pass has run."""
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(device, create_if_none_exists=False)
    if manager is not None:
        manager.set_to_running_backward()
