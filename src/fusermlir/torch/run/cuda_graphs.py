"""Replays a graph's steps as CUDA graphs, cut around what cannot be captured.

Torch's trees of CUDA graphs let all of them, forward and backward, share one memory pool. They copy
only the inputs whose addresses change.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from fusermlir.torch.graph import Graph, Node, Role
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.report import Recorder
from fusermlir.torch.run.capturing import changed_by, divide, may_wait
from fusermlir.torch.run.pieces import write_in_pieces
from fusermlir.torch.run.sequence import Launch, Run, Step, write_sequence

_WAITED = "called a synchronizing CUDA operation"  # torch's warning
_TRIALS = 2  # an op may wait only the first time, to tune itself


class CudaGraphs:
    """Runs what it can of a graph as CUDA graphs, and tells its report what.

    `static` are the inputs whose addresses stay the same. A backward pass names its `forward`.
    """

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        launches: Mapping[Region, Launch],
        detached: Collection[Node],
        static: Sequence[int],
        recorder: Recorder,
        forward: CudaGraphs | None,
    ) -> None:
        self._graph, self._steps, self._launches, self._detached = graph, steps, launches, detached
        self._static = {graph.inputs[position] for position in static}
        self._recorder, self._forward = recorder, forward
        self._plain = write_sequence(graph, steps, launches, detached)
        self._replay: Run | None = None
        self._is_in_trees = False  # whether the latest call was
        self._divide(waiting=())
        pieces = (group for group in self._division.groups if isinstance(group, list))
        self._suspects = {s for piece in pieces for s in piece if may_wait(s, recorder.refused)}
        self._trials = _TRIALS if self._suspects else 0

    def __call__(self, inputs: list[Any]) -> list[Any]:
        forward = self._forward
        follows = forward is None or forward._is_in_trees
        self._is_in_trees = follows and self._replay is not None and not self._trials
        if self._replay and self._is_in_trees:
            return self._replay(inputs)
        if forward and forward._is_in_trees:
            _announce_backward(forward._device_index)
        if forward and not forward._replay and self._replay:
            self._divide(waiting=())
        return self._trial(inputs) if self._trials and self._replay else self._plain(inputs)

    @property
    def _device_index(self) -> int:
        assert self._division.device is not None
        return self._division.device.index

    def _divide(self, waiting: Collection[Step]) -> None:
        self._division = division = divide(self._graph, self._steps, self._static, waiting)
        count = sum(isinstance(group, list) for group in division.groups)
        obstacles = division.obstacles or ([] if count else ["it launches nothing"])
        if self._forward and not self._forward._replay:
            count, obstacles = 0, ["the forward graph is not"]
        self._replay = self._in_pieces(division.groups, self._captured) if count else None
        if not count:
            self._recorder.note(f"not run as a CUDA graph: {obstacles[0]}")
        elif obstacles:
            pieces = f"{count} CUDA graph{'s' * (count > 1)}"
            self._recorder.note(f"run as {pieces}, and in part without: {'; '.join(obstacles)}")
        else:
            self._recorder.note("run as a CUDA graph")

    def _in_pieces(self, groups: Sequence[Step | list[Step]], wrap: Any) -> Run:
        everywhere = self._division.everywhere
        return write_in_pieces(
            self._graph, groups, self._launches, self._detached, wrap, everywhere
        )

    def _trial(self, inputs: list[Any]) -> list[Any]:
        """A wait for the GPU inside a capture is an error that later calls suffer from too."""
        waiting: set[Step] = set()

        def watching(run: Run, _: object, __: object, steps: list[Step]) -> Run:
            def watched(inputs: list[Any]) -> list[Any]:
                outputs, waited = _watched(run, inputs)
                waiting.update(steps if waited else ())
                return outputs

            return watched

        groups = self._division.groups
        steps = (s for group in groups for s in (group if isinstance(group, list) else [group]))
        apart = [[step] if step in self._suspects else step for step in steps]
        outputs = self._in_pieces(apart, watching)(inputs)
        self._trials = self._trials - 1 if waiting else 0
        if waiting and not self._trials:
            self._divide(waiting)
        return outputs

    def _captured(
        self, run: Run, inputs: list[Node], outputs: list[Node], steps: list[Step]
    ) -> Run:
        changed = {node for step in steps for node in changed_by(step)}
        constants = (node.target for node in self._graph.nodes if node.role is Role.INPUT)
        static = [at for at, x in enumerate(inputs) if x.owner in self._static]
        options = {
            "device_index": self._device_index,
            "is_backward": self._recorder.kind == "backward",
            "is_inference": self._recorder.kind == "inference",
            "stack_traces": [None] * len(outputs),
            "constants": tuple(x for x in constants if isinstance(x, torch.Tensor)),
            "mutated_input_idxs": tuple(at for at, x in enumerate(inputs) if x.owner in changed),
        }
        replay = None

        def captured(arguments: list[Any]) -> list[Any]:
            nonlocal replay
            if replay is None:  # the trees tell integers from tensors by looking at real inputs
                replay = _in_trees(run, arguments, static, options)
            return replay(arguments)

        return captured


def _in_trees(run: Run, arguments: list[Any], static: list[int], options: dict[str, Any]) -> Run:
    from torch._inductor.cudagraph_trees import cudagraphify_impl
    from torch._inductor.cudagraph_utils import PlaceholderInfo

    names = tuple(PlaceholderInfo(f"input {at}", None, [], None) for at in range(len(arguments)))
    replay: Any = cudagraphify_impl(run, arguments, static, placeholders=names, **options)
    return replay  # type: ignore[no-any-return]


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


def _announce_backward(device: int) -> None:
    """The trees keep the forward pass's outputs until they hear that a backward pass has run."""
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(device, create_if_none_exists=False)
    if manager is not None:
        manager.set_to_running_backward()
