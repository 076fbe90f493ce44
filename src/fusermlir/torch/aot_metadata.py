"""What AOTAutograd does around a graph, read from its descriptions of the inputs and outputs."""

from itertools import chain, starmap
from typing import Any

from torch import fx, strided
from torch._functorch._aot_autograd.descriptors import (
    InputMutationAOTOutput,
    IntermediateBaseAOTOutput,
    PlainAOTOutput,
    SubclassGetAttrAOTInput,
    SubclassGetAttrAOTOutput,
)
from torch._functorch._aot_autograd.schemas import OutputType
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


def has_overlapping_outputs(dynamo_graph: fx.Graph) -> bool:
    """As windows are. Torch would copy their gradients to the same strides, if those are fixed."""
    outputs = dynamo_graph.output_node().all_input_nodes
    examples: Any = (node.meta.get("example_value") for node in outputs)
    tracked = (x for x in examples if getattr(x, "requires_grad", False))
    layouts = ((x.shape, x.stride()) for x in tracked if x.layout is strided and not x.is_nested)
    fixed = (each for each in layouts if all(type(n) is int for n in chain(*each)))
    return any(starmap(may_overlap, fixed))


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


def has_plain_gradients(metadata: Any, graph: Graph) -> bool:
    """Whether there are several gradients, each one tensor whose shape is known beforehand."""
    described = (*metadata.subclass_inp_meta, *metadata.subclass_tangent_meta)
    return (
        len(metadata.subclass_tangent_meta) > 1
        and not any(hasattr(meta, "original_subclass_type") for meta in described)
        and not graph.guessed
        and all(x.layout for x in graph.outputs if isinstance(x, Node))
    )
