"""Runs of a graph's steps as functions of their own, which the graph's function then calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from fusermlir.torch.graph import Graph, Node, Role, nodes_in
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.run.sequence import Launch, Piece, Run, Step, write_sequence


def made_by(step: Step) -> list[Node]:
    return step.outputs if isinstance(step, Region) else [step]


def sources(nodes: Iterable[Node]) -> list[Node]:
    """The values that these are views of, with any number that a view takes."""
    found, pending = dict[Node, None](), list(nodes)[::-1]
    while pending:
        node = pending.pop()
        if node.role is Role.VIEW:
            pending += node.inputs
        else:
            found[node] = None
    return list(found)


def write_in_pieces(
    graph: Graph,
    groups: Sequence[Step | list[Step]],
    launches: Mapping[Region, Launch],
    detached: Collection[Node],
    wrap: Callable[[Run, list[Node], list[Node], list[Step]], Run],
    everywhere: Sequence[Node],
) -> Run:
    """Each list in `groups` becomes `wrap(its function, inputs, outputs, the list)`.

    That function takes whole tensors, of which it makes its own views, and then the graph's sizes.
    The steps `everywhere` depend on those sizes alone, and each function repeats them.
    """
    given = set(graph.inputs)
    symbols = [name for name in graph.symbols if name not in graph.guessed]
    needed, steps = set(sources(nodes_in(graph.outputs))), list[Step | Piece]()
    for group in reversed(groups):
        members = group if isinstance(group, list) else [group]
        read = sources(node for step in members for node in step.inputs)
        if isinstance(group, list):
            made = [node for step in group for node in made_by(step)]
            own = {*made, *everywhere}
            # A constant is there for any function to name.
            inputs = [x for x in read if x in given or not (x in own or x.role is Role.INPUT)]
            outputs = [node for node in made if node in needed]
            part = Graph(
                [*inputs, *(Node(name, Role.INPUT) for name in symbols)],
                [],
                outputs,
                len(outputs),
                {name: (at, None) for at, name in enumerate(symbols, len(inputs))},
                graph.example,
            )
            run = write_sequence(part, [*everywhere, *group], launches)
            steps.append(Piece(wrap(run, inputs, outputs, group), inputs, symbols, outputs))
        else:
            steps.append(group)
        needed.update(read)
    return write_sequence(graph, [*everywhere, *steps[::-1]], launches, detached)
