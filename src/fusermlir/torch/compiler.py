"""The backend from top to bottom: AOTAutograd traces and cuts, and `_compile` does each graph."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fusermlir.torch import report
from fusermlir.torch.graph import Graph, Layout, Node
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.options import Options
from fusermlir.torch.partition.reading import read_graph
from fusermlir.torch.partition.regions import partition
from fusermlir.torch.rewrite.attention_masks import drop_known_masks
from fusermlir.torch.rewrite.channels_last import choose_layouts
from fusermlir.torch.rewrite.decompositions import decomposition_table
from fusermlir.torch.rewrite.joint import rewrite_joint_graph
from fusermlir.torch.rewrite.padding import pad_products
from fusermlir.torch.rewrite.random_state import draw_random_states
from fusermlir.torch.rewrite.simplify import simplify
from fusermlir.torch.run import cuda_graphs
from fusermlir.torch.run.cuda_graphs import Run
from fusermlir.torch.run.launches import Uncompiled, compile_regions
from fusermlir.torch.run.sequence import write_sequence


class Compiler:
    """For one graph of Dynamo's, which becomes an inference graph or a forward and a backward."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._visible: int | None = None
        self._saved: dict[str, Layout] = {}  # of the activations that the forward graph keeps
        # AOTAutograd's, if the backward graph can take missing gradients.
        self._metadata: Any = None
        self._captured_on: int | None = None

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        drop_known_masks(module)
        compiled = aot_autograd(
            fw_compiler=lambda graph, _: self._forward(graph, "forward"),
            inference_compiler=lambda graph, _: self._forward(graph, "inference"),
            bw_compiler=lambda graph, _: self._backward(graph),
            partition_fn=self._cut,
            decompositions=dict(decomposition_table()),
            keep_inference_input_mutations=True,
        )(module, examples)
        if self._metadata is None:
            return compiled
        return _without_zero_gradients(compiled, self._metadata)

    def _cut(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        self._visible = options["num_fwd_outputs"]
        rewrite_joint_graph(joint.graph)
        return min_cut_rematerialization_partition(joint, inputs, **options)

    def _forward(self, module: fx.GraphModule, kind: str) -> Run:
        metadata: Any = TracingContext.get().fw_metadata
        run, graph = self._compile(module, kind, metadata.static_input_indices)
        traced: Any = module.graph.output_node().args[0]
        for before, after in list(zip(traced, graph.outputs, strict=True))[graph.visible :]:
            if isinstance(after, Node) and after.layout:
                self._saved[before.name] = after.layout
        if kind == "forward" and not self._options.cuda_graphs and _is_plain(metadata, graph):
            self._metadata = metadata
        return _boxed(run)

    def _backward(self, module: fx.GraphModule) -> Run:
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        tangents = [at for at, name in enumerate(names) if name.startswith("tangents_")]
        variants: dict[tuple[int, ...], Run] = {}

        def run(inputs: list[Any]) -> list[Any]:
            zeros = tuple(at for at in tangents if inputs[at] is None)
            if zeros not in variants:
                in_place = range(tangents[0] if tangents else len(names))
                static = in_place if self._captured_on is not None else None
                variants[zeros], _ = self._compile(module, "backward", static, zeros)
            return variants[zeros](inputs)

        return _boxed(run)

    def _compile(
        self,
        module: fx.GraphModule,
        kind: str,
        static: Sequence[int] | None,
        zeros: Sequence[int] = (),
    ) -> tuple[Run, Graph]:
        """`static` are the inputs whose addresses stay the same, if a CUDA graph may be used."""
        barred: set[str] = set()
        while True:
            graph = read_graph(module, None if kind == "backward" else self._visible, zeros, barred)
            self._rewrite(graph, self._arrived(graph) if kind == "backward" else {})
            steps = partition(graph)
            regions = [step for step in steps if isinstance(step, Region)]
            try:
                with unset_fake_temporarily():
                    launches, distinct = compile_regions(graph, regions, f"the {kind} graph")
                break
            except Uncompiled as failure:
                barred |= _given_up(failure, barred)
        run, notes = write_sequence(graph, steps, launches), list[str]()
        if self._options.cuda_graphs:
            run, notes = self._capture(run, graph, module, kind, static)
        recorded = report.record(kind, steps, distinct, notes)
        if self._options.report:
            print(recorded, file=sys.stderr)
        return run, graph

    def _arrived(self, graph: Graph) -> dict[Node, Layout]:
        """The inputs that the forward graph saved in another layout than torch traced."""
        saved = ((x, self._saved.get(x.name)) for x in graph.inputs if x.layout)
        return {
            x: x.tensor.dense_in(layout.order)
            for x, layout in saved
            if layout and not layout.is_like(x.tensor)
        }

    def _rewrite(self, graph: Graph, arrived: Mapping[Node, Layout]) -> None:
        simplify(graph)
        if self._options.channels_last:
            choose_layouts(graph, arrived)
        if self._options.pad_matmuls:
            pad_products(graph)
        draw_random_states(graph)

    def _capture(
        self,
        run: Run,
        graph: Graph,
        module: fx.GraphModule,
        kind: str,
        static: Sequence[int] | None,
    ) -> tuple[Run, list[str]]:
        if static is None:
            return run, ["not run as a CUDA graph: the forward graph is not"]
        obstacle, device = cuda_graphs.obstacle(graph, static), self._captured_on
        if obstacle is None:
            self._captured_on = cuda_graphs.device_of(graph)
            return cuda_graphs.capture(run, graph, module, kind, static), ["run as a CUDA graph"]
        if device is not None:
            run = cuda_graphs.uncaptured_backward(run, device)
        return run, [f"not run as a CUDA graph: {obstacle}"]


def _given_up(failure: Uncompiled, barred: set[str]) -> set[str]:
    """Warns of each bug, and names the nodes that torch is to run instead."""
    names = {node.name for region in failure.bugs for node in region.nodes if node.is_fused}
    if names <= barred:  # they are nodes of our own making
        raise next(iter(failure.bugs.values())) from None
    for bug in dict.fromkeys(failure.bugs.values()):
        warnings.warn(f"fusermlir leaves a region to torch, because of a {bug}", stacklevel=1)
    return names


def _is_plain(metadata: Any, graph: Graph) -> bool:
    """Whether there are several gradients, each one tensor whose shape is known beforehand."""
    described = (*metadata.subclass_inp_meta, *metadata.subclass_tangent_meta)
    return (
        len(metadata.subclass_tangent_meta) > 1
        and not any(hasattr(meta, "original_subclass_type") for meta in described)
        and all(x.layout for x in graph.outputs if isinstance(x, Node))
    )


def _boxed(run: Run) -> Run:
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _without_zero_gradients(compiled: Callable[..., Any], metadata: Any) -> Callable[..., Any]:
    """Has autograd pass None for an unused output's gradient, and not a tensor full of zeros."""

    def run(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        for output in outputs:
            node = getattr(output, "grad_fn", None)
            # An input that is passed through has the node of whatever made it.
            if getattr(getattr(node, "_forward_cls", None), "metadata", None) is metadata:
                node.set_materialize_grads(False)  # type: ignore[union-attr]
                break
        return outputs

    return torch.compiler.disable(run)  # type: ignore[no-any-return, no-untyped-call]
