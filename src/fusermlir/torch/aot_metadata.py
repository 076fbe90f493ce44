"""What AOTAutograd does around a graph, read from its descriptions of the inputs and outputs."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch import Tensor, fx, ops, strided
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import (
    InputMutationAOTOutput,
    IntermediateBaseAOTOutput,
    PlainAOTOutput,
    SubclassGetAttrAOTInput,
    SubclassGetAttrAOTOutput,
)
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, OutputType, ViewAndMutationMeta
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusermlir.index.layout import may_overlap
from fusermlir.torch.graph import Graph, Node


def _whole(description: Any) -> Any:
    """A graph takes and gives the inner tensors of a subclass."""
    while isinstance(description, SubclassGetAttrAOTInput | SubclassGetAttrAOTOutput):
        description = description.base
    return description


def _outputs(graph: fx.Graph) -> list[Any]:
    """Torch loses the descriptions of a forward graph that has random ops in a checkpoint."""
    return list(map(_whole, graph.output_node().meta.get("desc", ())))


def updated_afterwards(joint: fx.Graph) -> set[str]:
    """The names of the inputs whose new values the forward graph returns, for torch to copy in."""
    updated = [x.mutated_input for x in _outputs(joint) if isinstance(x, InputMutationAOTOutput)]
    inputs = joint.find_nodes(op="placeholder")
    return {node.name for node in inputs if _whole(node.meta.get("desc")) in updated}


class MistakenViews(Exception):
    """Torch finds which outputs are views before it traces, and by strides that are not eager's."""


def check_shared_bases(joint: fx.Graph) -> None:
    """What several outputs view must be shaped like the gradient that torch expects for it."""
    outputs: Any = joint.output_node().args[0]
    pairs = zip(_outputs(joint), outputs, strict=False)
    bases = {what: node for what, node in pairs if isinstance(what, IntermediateBaseAOTOutput)}
    for tangent in joint.find_nodes(op="placeholder") if bases else ():
        base = bases.get(getattr(tangent.meta.get("desc"), "output", None))  # type: ignore[arg-type]
        if base and not statically_known_true(
            sym_eq(*(n.meta["val"].shape for n in (base, tangent)))
        ):
            raise MistakenViews("torch takes a reshape of its outputs for a view, but it copies")


def gradients_without_overlap() -> AbstractContextManager[Any]:
    """Torch copies an output's gradient to that output's strides, even where those overlap, as
    windows do. Its own switch for that would change the layouts of all the other gradients too."""
    torchs = MemoryFormatMeta.from_tensor

    def expected(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_fixed = x.layout is strided and not x.is_nested
        is_fixed = is_fixed and all(type(n) is int for n in (*x.shape, *x.stride()))
        if is_fixed and may_overlap(x.shape, x.stride()):
            return MemoryFormatMeta(memory_format=suggest_memory_format(x))
        return torchs(x, *args, **kwargs)

    return patch.object(MemoryFormatMeta, "from_tensor", staticmethod(expected))


def outputs_with_their_versions() -> AbstractContextManager[Any]:
    """Torch hides from autograd that an output is a view, and so gives it a version of its own.
    A change to it would then go unnoticed in what is saved. We detach such outputs, which hides
    as much and keeps the version."""
    torchs = ViewAndMutationMeta.__post_init__

    def hiding_none(metadata: Any) -> None:
        torchs(metadata)
        metadata.unsafe_view_out_indices, metadata.num_unsafe_view_outputs = [], 0

    return patch.object(ViewAndMutationMeta, "__post_init__", hiding_none)


def views_of_inputs(graph: fx.Graph, metadata: Any) -> set[int]:
    """The positions of the outputs that torch discards, and makes again from the inputs."""
    remade = (OutputType.alias_of_input, OutputType.is_input)
    return {
        position
        for position, output in enumerate(_outputs(graph))
        if isinstance(output, PlainAOTOutput)
        and output.idx < len(metadata.output_info)
        and metadata.output_info[output.idx].output_type in remade
    }


def measured_views(graph: fx.Graph, metadata: Any) -> dict[int, fx.Node]:
    """Of `views_of_inputs`, those that torch places by the strides and offset of what the graph
    returns, each with its input. It repeats the ops of a view only if they take no dynamic size."""
    inputs = graph.find_nodes(op="placeholder")[len(metadata.tokens) :]
    outputs, found = _outputs(graph), {}
    for position in views_of_inputs(graph, metadata):
        info = metadata.output_info[outputs[position].idx]
        steps = aot_config.view_replay_for_aliased_outputs and info.view_meta_sequence
        repeats = steps and not any(step.has_symbolic_inputs for step in steps.sequence)
        if info.output_type is OutputType.alias_of_input and not repeats:
            found[position] = inputs[info.base_idx]
    return found


def new_values(graph: fx.Graph, changed: fx.Node) -> list[Any]:
    """What is copied into an input at the end, by the graph or by torch after it."""
    copies = (user for user in changed.users if user.target is ops.aten.copy_.default)
    outputs: Any = graph.output_node().args[0]
    return [copy.args[1] for copy in copies if copy.args[0] is changed] + [
        node
        for what, node in zip(_outputs(graph), outputs, strict=False)
        if isinstance(what, InputMutationAOTOutput)
        and what.mutated_input == changed.meta.get("desc")
    ]


def has_plain_gradients(metadata: Any, graph: Graph) -> bool:
    """Whether there are several gradients, each one tensor whose shape is known beforehand."""
    described = (*metadata.subclass_inp_meta, *metadata.subclass_tangent_meta)
    return (
        len(metadata.subclass_tangent_meta) > 1
        and not any(hasattr(meta, "original_subclass_type") for meta in described)
        and not graph.guessed
        and all(x.layout for x in graph.outputs if isinstance(x, Node))
    )
