"""The backend from top to bottom: a graph comes from the cache, or else from AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor import config as inductor_config

from fusermlir.torch import aot_metadata
from fusermlir.torch.cache.entries import Code, Entry, accounts
from fusermlir.torch.cache.keys import Uncacheable, key_of
from fusermlir.torch.cache.stored import StoredGraphs
from fusermlir.torch.compiled import Compiled, Cut, Traced
from fusermlir.torch.graph import Graph
from fusermlir.torch.options import Options
from fusermlir.torch.partition.reading import read_graph
from fusermlir.torch.partition.whole_graphs import why_untraced
from fusermlir.torch.report import record_untraced
from fusermlir.torch.rewrite.attention_biases import sum_rows_first
from fusermlir.torch.rewrite.attention_calls import write_out_attention
from fusermlir.torch.rewrite.attention_distances import compute_by_distance
from fusermlir.torch.rewrite.attention_dropout import redraw_dropout
from fusermlir.torch.rewrite.attention_gradients import recompute_scores
from fusermlir.torch.rewrite.attention_masks import drop_known_masks
from fusermlir.torch.rewrite.attention_updates import respell_updates
from fusermlir.torch.rewrite.calls import replace_calls
from fusermlir.torch.rewrite.compared_values import round_shifted_values, save_compared_values
from fusermlir.torch.rewrite.decompositions import decomposition_table
from fusermlir.torch.rewrite.eager_random import draw_in_place
from fusermlir.torch.rewrite.eager_strides import mark_in_place_ops, with_eager_strides
from fusermlir.torch.rewrite.gradient_layouts import keep_gradient_layouts
from fusermlir.torch.rewrite.in_place import write_in_place
from fusermlir.torch.rewrite.index_fill import respell_index_fills
from fusermlir.torch.rewrite.joint import rewrite_joint_graph
from fusermlir.torch.rewrite.large_masks import harden_masks
from fusermlir.torch.rewrite.logits import cut_logits, mark_logits
from fusermlir.torch.rewrite.nested_regions import inline_nested_regions, inline_regions_that_write
from fusermlir.torch.rewrite.old_values import save_old_values, updated_inputs
from fusermlir.torch.rewrite.returned_views import return_views_of_inputs
from fusermlir.torch.rewrite.running_products import linear_cumprod_gradient
from fusermlir.torch.rewrite.shared_heads import share_heads
from fusermlir.torch.rewrite.softmax_spellings import respell_softmaxes
from fusermlir.torch.rewrite.strided_views import rewrite_strided_views
from fusermlir.torch.run.offset_guards import guard_offsets

Function = Callable[..., Any]


def compile_graph(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> Function:
    """For one graph of Dynamo's, which becomes an inference graph or a forward and a backward."""
    if reason := why_untraced(module, examples, options.simulate):
        record_untraced(module, reason, options.report)
        return module.forward
    guard_offsets(module)
    stored, remark = None, None
    try:
        stored = StoredGraphs(key_of(module, examples, options), module) if options.cache else None
    except Uncacheable as why:
        remark = f"not cached: {why}"
    if stored and (found := stored.find()):
        return restored(found.entry, options, "read from the disk cache", found.write)
    tracer = Tracer(options)
    try:
        tracer.trace(module, examples, describes=stored is not None)
    except aot_metadata.MistakenViews as mistake:
        record_untraced(module, str(mistake), options.report)
        return module.forward
    write = None
    try:
        write = stored.add(tracer.entry()).write if stored else None
    except Uncacheable as why:
        remark = f"not cached: {why}"
    return tracer.start(remark, write)


def restored(
    entry: Entry, options: Options, remark: str, changed: Callable[[], None] | None = None
) -> Function:
    compiled = Compiled(options)
    function, metadata = entry.wrap(compiled)
    compiled.start(entry.traced, remark, changed)
    missing = entry.traced.takes_missing_gradients
    return _without_zero_gradients(function, metadata) if missing else function


class Tracer:
    """Has AOTAutograd trace a graph and cut it in two, and keeps what comes of that."""

    traced: Traced
    metadata: Any  # AOTAutograd's

    def __init__(self, options: Options) -> None:
        self._options, self._compiled = options, Compiled(options)
        self._visible: int | None = None

    def trace(self, module: fx.GraphModule, examples: Sequence[Any], *, describes: bool) -> None:
        """Only one that `describes` has an `entry` afterwards."""
        inline_regions_that_write(module)
        # A checkpoint around this call would count the tensors that a trial of an op saves.
        with _disable_saved_tensors_hooks_during_tracing():
            keep_gradient_layouts(module)
            drop_known_masks(module)
        respell_index_fills(module)
        mark_in_place_ops(module)
        write_out_attention(module, self._options.settings.attention)
        if self._options.settings.attention != "library":
            respell_softmaxes(module)
        share_heads(module)
        replace_calls(module)

        def forward(graph: fx.GraphModule, _: object) -> Code:
            return self._forward(graph, "forward")

        with (
            _backward_outside_autocast(),
            aot_metadata.gradients_without_overlap(),
            aot_metadata.outputs_with_their_versions(),
            linear_cumprod_gradient(),
            # By this torch keeps a draw that nothing uses, and checkpoints with eager's generator.
            inductor_config.patch(fallback_random=self._options.fallback_random),
            accounts(describes) as self._accounts,
        ):
            self._function: Function = aot_autograd(
                # Torch gives an account only for a compiler of this class.
                fw_compiler=SerializableAOTDispatchCompiler(Code, forward)
                if describes
                else forward,
                inference_compiler=lambda graph, _: self._forward(graph, "inference"),
                bw_compiler=lambda graph, _: self._backward(graph),
                partition_fn=self._cut,
                decompositions=with_eager_strides(decomposition_table()),
                keep_inference_input_mutations=True,
            )(module, examples)

    def entry(self) -> Entry:
        if not self._accounts:
            raise Uncacheable("torch gave no account of it")
        return Entry.of(self._accounts[-1], self.traced)

    def start(self, remark: str | None, changed: Callable[[], None] | None = None) -> Function:
        self._compiled.start(self.traced, remark, changed)
        if self.traced.takes_missing_gradients:
            return _without_zero_gradients(self._function, self.metadata)
        return self._function

    def _cut(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        """It is called for the body of each nested region too, and for the whole graph last."""
        self._visible = visible = options["num_fwd_outputs"]
        aot_metadata.check_shared_bases(joint.graph)
        rewrite_joint_graph(joint.graph)
        if self._options.settings.attention != "library":
            self._prepare_attention(joint.graph)
            recompute_scores(joint.graph)
            compute_by_distance(joint.graph)
            sum_rows_first(joint.graph)
        save_compared_values(joint.graph)
        round_shifted_values(joint.graph)
        mark_logits(joint.graph, self._options)
        late = aot_metadata.updated_afterwards(joint.graph)
        # Torch takes parameters and buffers to cost nothing to save, but these need a copy.
        changed, names = updated_inputs(joint.graph) | late, [n.name for n in joint.graph.nodes]
        lasting = options.pop("static_lifetime_input_indices", None) or ()
        lasting = [position for position in lasting if names[position] not in changed]
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, static_lifetime_input_indices=lasting, **options
        )
        inline_nested_regions(forward)
        inline_nested_regions(backward)
        save_old_values(forward.graph, backward.graph, visible, late)
        return forward, backward

    def _prepare_attention(self, graph: fx.Graph) -> None:
        respell_updates(graph)
        if not self._options.fallback_random:
            redraw_dropout(graph)
        harden_masks(graph)

    def _forward(self, module: fx.GraphModule, kind: str) -> Code:
        metadata = self.metadata = cast(Any, TracingContext.get().fw_metadata)
        inline_nested_regions(module)
        if kind == "inference" and self._options.settings.attention != "library":
            self._prepare_attention(module.graph)
            compute_by_distance(module.graph)
        remade = aot_metadata.views_of_inputs(module.graph, metadata)
        graph = self._read(module, kind, remade)
        outputs: Any = module.graph.output_node().args[0]
        saved_as = [getattr(node, "name", None) for node in outputs[graph.visible :]]
        cut = Cut.of(kind, graph, metadata.static_input_indices, self._options)
        missing = kind == "forward" and aot_metadata.has_plain_gradients(metadata, graph)
        self.traced = Traced(cut, saved_as, missing)
        return Code(self._compiled.passes[0])

    def _backward(self, module: fx.GraphModule) -> Code:
        # We overwrite no saved tensor, so there may be a second backward pass.
        self.metadata.bw_donated_idxs = []
        self.traced.backward = self._read(module, "backward", ())
        return Code(self._compiled.passes[1])

    def _read(self, module: fx.GraphModule, kind: str, remade: Collection[int]) -> Graph:
        if kind == "inference":
            mark_logits(module.graph, self._options)
        cut_logits(module.graph)
        rewrite_strided_views(module.graph)
        write_in_place(module.graph, remade, infers=kind == "inference")
        if remade:
            return_views_of_inputs(module.graph, self.metadata)
        if self._options.fallback_random:
            draw_in_place(module.graph)
        visible = self._visible if kind == "forward" else None
        return read_graph(module, visible, eager_random=self._options.fallback_random)


def _backward_outside_autocast() -> Any:
    """As eager's is. Torch would trace it inside, and narrow what the model kept in float32."""
    chosen = aot_config.backward_pass_autocast
    patch: Any = aot_config.patch
    return patch(backward_pass_autocast="off" if chosen == "same_as_forward" else chosen)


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
