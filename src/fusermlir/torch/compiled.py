"""From traced graphs to functions. Nothing here needs the trace, so it can start from a cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fusermlir.runtime.saved.code import SavedCode
from fusermlir.torch.graph import Graph, Layout, Node, Role
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.options import Options
from fusermlir.torch.partition.reading import with_zeros
from fusermlir.torch.partition.regions import partition
from fusermlir.torch.report import Recorder
from fusermlir.torch.rewrite.attention import choose_attention
from fusermlir.torch.rewrite.channels_last import choose_layouts
from fusermlir.torch.rewrite.fused_writes import fuse_writes
from fusermlir.torch.rewrite.padding import pad_products
from fusermlir.torch.rewrite.products import choose_products
from fusermlir.torch.rewrite.random_state import draw_random_states
from fusermlir.torch.rewrite.repeats import merge_repeats
from fusermlir.torch.rewrite.simplify import simplify
from fusermlir.torch.run.cuda_graphs import CudaGraphs
from fusermlir.torch.run.launches import compile_regions
from fusermlir.torch.run.sequence import Run, write_sequence

Zeros = tuple[int, ...]  # the positions of the gradients that autograd leaves out


@dataclass
class Cut:
    """A graph after our rewrites, and the steps that run it."""

    kind: str  # "inference", "forward" or "backward"
    graph: Graph
    steps: list[Node | Region]
    static: Sequence[int]  # the inputs whose addresses stay the same
    code: Mapping[Region, Sequence[SavedCode]] = field(default_factory=dict)  # made ahead of time

    @staticmethod
    def of(
        kind: str,
        graph: Graph,
        static: Sequence[int],
        options: Options,
        arrived: Mapping[Node, Layout] | None = None,
    ) -> Cut:
        """`arrived` are inputs that come in another layout than torch traced."""
        if kind == "inference":
            fuse_writes(graph)
        simplify(graph)
        if kind == "inference":
            merge_repeats(graph)
        choose_attention(graph, options.settings.attention)
        choose_products(graph, options.settings.products)
        if options.channels_last:
            choose_layouts(graph, arrived or {})
        if options.pad_matmuls:
            pad_products(graph)
        draw_random_states(graph)
        return Cut(kind, graph, partition(graph), list(static))

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]


@dataclass
class Traced:
    """All that we keep of one of Dynamo's graphs."""

    forward: Cut
    saved_as: list[str | None]  # for each output that is saved, the backward graph's name for it
    takes_missing_gradients: bool
    backward: Graph | None = None  # as it was read
    backward_cuts: dict[Zeros, Cut] = field(default_factory=dict)

    def cut_backward(self, zeros: Zeros, options: Options) -> Cut:
        assert self.backward is not None
        graph, forward = with_zeros(self.backward, zeros), self.forward.graph
        saved = dict(zip(self.saved_as, forward.outputs[forward.visible :], strict=True))
        lasting = {forward.inputs[position] for position in self.forward.static}
        arrived, static = {}, []
        for position, x in enumerate(graph.inputs):
            if isinstance(made := saved.get(x.name), Node) and made.layout and x.layout:
                static += [position] if made.owner in lasting else []
                if not made.layout.is_like(x.layout):
                    arrived[x] = x.layout.dense_in(made.layout.order)
        cut = self.backward_cuts[zeros] = Cut.of("backward", graph, static, options, arrived)
        return cut


class Compiled:
    """The passes, each `f(inputs) -> outputs`. They can be handed out before `start`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._backwards: dict[Zeros, Run] = {}
        self._capture: CudaGraphs | None = None
        self.passes = self._run_forward, self._run_backward

    def start(self, traced: Traced, cache: str | None, changed: Callable[[], None] | None) -> None:
        """Compiles the forward pass. `cache` is for reports, and `changed` hears of new cuts."""
        self._traced, self._cache, self._changed = traced, cache, changed
        self._forward = self._compile(traced.forward, cache)
        if isinstance(self._forward, CudaGraphs):
            self._capture = self._forward

    def _run_forward(self, inputs: list[Any]) -> list[Any]:
        return self._forward(inputs)

    def _run_backward(self, inputs: list[Any]) -> list[Any]:
        tangents = self._tangents
        zeros = tuple(at for at in tangents if inputs[at] is None)
        for at in tangents:
            inputs[at] = _in_memory(inputs[at])
        if zeros not in self._backwards:
            known = self._traced.backward_cuts.get(zeros)
            cut = known or self._traced.cut_backward(zeros, self._options)
            if self._changed and not known:
                self._changed()
            self._backwards[zeros] = self._compile(cut, self._cache if known else None)
        # The trace has all its casts. Torch sees to this only if the forward was in autocast.
        with torch._C._DisableAutocast():
            return self._backwards[zeros](inputs)

    @cached_property
    def _tangents(self) -> list[int]:
        assert self._traced.backward is not None
        inputs = enumerate(self._traced.backward.inputs)
        return [at for at, x in inputs if x.name.startswith("tangents_")]

    def _compile(self, cut: Cut, cache: str | None) -> Run:
        graph, options = cut.graph, self._options
        recorder = Recorder(cut.kind, cut.steps, options.report, cache)
        with unset_fake_temporarily():
            title = f"the {cut.kind} graph"
            launches, distinct = compile_regions(
                graph, cut.regions, title, recorder.refuse, options.settings, cut.code
            )
        detached = _views_to_detach(graph, cut.kind)
        if options.cuda_graphs:
            run: Run = CudaGraphs(
                graph, cut.steps, launches, detached, cut.static, recorder, self._capture
            )
        else:
            run = write_sequence(graph, cut.steps, launches, detached)
        recorder.publish(distinct, {region: x.plan for region, x in launches.items() if x.plan})
        return run


def _in_memory(gradient: Any) -> Any:
    """A kernel sees none of the flags that negate a tensor, conjugate it or make it zero."""
    flagged = isinstance(gradient, torch.Tensor) and (
        gradient.is_neg() or gradient.is_conj() or gradient._is_zerotensor()
    )
    return gradient.clone() if flagged else gradient


def _views_to_detach(graph: Graph, kind: str) -> set[Node]:
    """Autograd would forbid changing these outputs in place, and ask their base for a gradient.

    Where the caller can tell that outputs are views of one another, torch makes them again after a
    forward graph, but not after an inference graph.
    """
    outputs = [x for x in graph.outputs[: graph.visible] if isinstance(x, Node) and x.layout]
    owners = [x.owner for x in outputs]
    return {
        x
        for x, owner in zip(outputs, owners, strict=True)
        if owner is not x and owner.role is not Role.INPUT
        if kind == "forward" or (kind == "inference" and owners.count(owner) == 1)
    }
