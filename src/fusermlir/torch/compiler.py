"""The backend from top to bottom: AOTAutograd traces and cuts, and `_compile` does each graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._functorch import config as aot_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fusermlir.torch import aot_metadata
from fusermlir.torch.graph import Graph, Layout, Node, Role
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.options import Options
from fusermlir.torch.partition.reading import read_graph
from fusermlir.torch.partition.regions import partition
from fusermlir.torch.partition.whole_graphs import why_untraced
from fusermlir.torch.report import Recorder, record_untraced
from fusermlir.torch.rewrite.attention_masks import drop_known_masks
from fusermlir.torch.rewrite.calls import replace_calls
from fusermlir.torch.rewrite.channels_last import choose_layouts
from fusermlir.torch.rewrite.decompositions import decomposition_table
from fusermlir.torch.rewrite.eager_strides import mark_in_place_ops, with_eager_strides
from fusermlir.torch.rewrite.in_place import write_in_place
from fusermlir.torch.rewrite.index_fill import respell_index_fills
from fusermlir.torch.rewrite.joint import rewrite_joint_graph
from fusermlir.torch.rewrite.old_values import save_old_values, updated_inputs
from fusermlir.torch.rewrite.padding import pad_products
from fusermlir.torch.rewrite.random_state import draw_random_states
from fusermlir.torch.rewrite.simplify import simplify
from fusermlir.torch.rewrite.strided_views import rewrite_strided_views
from fusermlir.torch.run.cuda_graphs import CudaGraph, Run
from fusermlir.torch.run.launches import compile_regions
from fusermlir.torch.run.offset_guards import guard_offsets
from fusermlir.torch.run.sequence import write_sequence


class Compiler:
    """For one graph of Dynamo's, which becomes an inference graph or a forward and a backward."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._visible: int | None = None
        self._saved: dict[str, Layout] = {}  # of the activations that the forward graph keeps
        # AOTAutograd's, if the backward graph can take missing gradients.
        self._metadata: Any = None
        self._forward_capture: CudaGraph | None = None

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        if reason := why_untraced(module, examples, self._options.simulate):
            record_untraced(module, reason, self._options.report)
            return module.forward
        guard_offsets(module)
        # A checkpoint around this call would count the tensors that a trial of an op saves.
        with _disable_saved_tensors_hooks_during_tracing():
            drop_known_masks(module)
        respell_index_fills(module)
        mark_in_place_ops(module)
        replace_calls(module)
        try:
            with _backward_outside_autocast():
                compiled = aot_autograd(
                    fw_compiler=lambda graph, _: self._forward(graph, "forward"),
                    inference_compiler=lambda graph, _: self._forward(graph, "inference"),
                    bw_compiler=lambda graph, _: self._backward(graph),
                    partition_fn=self._cut,
                    decompositions=with_eager_strides(decomposition_table()),
                    keep_inference_input_mutations=True,
                )(module, examples)
        except aot_metadata.MistakenViews as mistake:
            record_untraced(module, str(mistake), self._options.report)
            return module.forward
        if self._metadata is None:
            return compiled
        return _without_zero_gradients(compiled, self._metadata)

    def _cut(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        self._visible = visible = options["num_fwd_outputs"]
        aot_metadata.check_shared_bases(joint.graph)
        rewrite_joint_graph(joint.graph)
        late = aot_metadata.updated_afterwards(joint.graph)
        # Torch takes parameters and buffers to cost nothing to save, but these need a copy.
        changed, names = updated_inputs(joint.graph) | late, [n.name for n in joint.graph.nodes]
        lasting = options.pop("static_lifetime_input_indices", None) or ()
        lasting = [position for position in lasting if names[position] not in changed]
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, static_lifetime_input_indices=lasting, **options
        )
        save_old_values(forward.graph, backward.graph, visible, late)
        return forward, backward

    def _forward(self, module: fx.GraphModule, kind: str) -> Run:
        metadata: Any = TracingContext.get().fw_metadata
        rewrite_strided_views(module.graph)
        write_in_place(module.graph, aot_metadata.views_of_inputs(module.graph, metadata))
        run, graph = self._compile(module, kind, metadata.static_input_indices)
        traced: Any = module.graph.output_node().args[0]
        for before, after in list(zip(traced, graph.outputs, strict=True))[graph.visible :]:
            if isinstance(after, Node) and after.layout:
                self._saved[before.name] = after.layout
        if isinstance(run, CudaGraph):
            self._forward_capture = run
        elif kind == "forward" and aot_metadata.has_plain_gradients(metadata, graph):
            self._metadata = metadata
        return _boxed(run)

    def _backward(self, module: fx.GraphModule) -> Run:
        rewrite_strided_views(module.graph)
        write_in_place(module.graph, ())
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        tangents = [at for at, name in enumerate(names) if name.startswith("tangents_")]
        saved = range(tangents[0] if tangents else len(names))
        variants: dict[tuple[int, ...], Run] = {}

        def run(inputs: list[Any]) -> list[Any]:
            zeros = tuple(at for at in tangents if inputs[at] is None)
            for at in tangents:
                inputs[at] = _in_memory(inputs[at])
            if zeros not in variants:
                variants[zeros], _ = self._compile(module, "backward", saved, zeros)
            # The trace has all its casts. Torch sees to this only if the forward was in autocast.
            with torch._C._DisableAutocast():
                return variants[zeros](inputs)

        return _boxed(run)

    def _compile(
        self, module: fx.GraphModule, kind: str, static: Sequence[int], zeros: Collection[int] = ()
    ) -> tuple[Run, Graph]:
        """`static` are the inputs whose addresses stay the same."""
        graph = read_graph(module, None if kind == "backward" else self._visible, zeros)
        self._rewrite(graph, self._arrived(graph) if kind == "backward" else {})
        steps = partition(graph)
        regions = [step for step in steps if isinstance(step, Region)]
        recorder = Recorder(kind, steps, self._options.report)
        with unset_fake_temporarily():
            title = f"the {kind} graph"
            launches, distinct = compile_regions(
                graph, regions, title, recorder.refuse, self._options.settings
            )
        run: Run = write_sequence(graph, steps, launches, _views_to_detach(graph, kind))
        if self._options.cuda_graphs:
            run = CudaGraph(run, graph, module, static, recorder, self._forward_capture)
        recorder.publish(distinct)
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


def _backward_outside_autocast() -> Any:
    """As eager's is. Torch would trace it inside, and narrow what the model kept in float32."""
    chosen = aot_config.backward_pass_autocast
    patch: Any = aot_config.patch
    return patch(backward_pass_autocast="off" if chosen == "same_as_forward" else chosen)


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


def _boxed(run: Run) -> Run:
    def boxed(inputs: list[Any]) -> list[Any]:
        return run(inputs)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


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
