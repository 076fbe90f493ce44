"""Which of a graph's steps a CUDA graph can hold."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from fusermlir.index import Expr
from fusermlir.torch.graph import Graph, Node, Role, is_part, map_leaves, op_name
from fusermlir.torch.lower import built_in_lowering
from fusermlir.torch.lower.conversion import IN_PLACE, LIBRARY, Region
from fusermlir.torch.run.pieces import made_by, sources
from fusermlir.torch.run.sequence import Step

_GPU = "cuda"
_ASKS_THE_HOST = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
# Solvers wait for the GPU where torch does not see it. The rest keep state or decide on the host.
_UNCAPTURED = re.compile(
    r"_?linalg_(?!vector_norm|cross).*|cholesky.*|geqrf|ormqr|lu_unpack|triangular_solve"
    r"|_fused_moving_avg_obs_fq_helper.*|run_(and_save|with)_rng_state|cond|while_loop.*"
)
_FEWEST_LAUNCHES = 2  # between two cuts; to replay one costs more than to launch it
_OFF_THE_GPU = "not all of its tensors are on one GPU"


class Division(NamedTuple):
    groups: list[Step | list[Step]]  # a list is captured
    everywhere: list[Node]  # the host's arithmetic on sizes
    obstacles: list[str]
    device: torch.device | None


def divide(
    graph: Graph, steps: Sequence[Step], static: Collection[Node], waiting: Collection[Step]
) -> Division:
    """`static` are inputs whose addresses stay the same, and `waiting` was seen to wait."""
    layouts = (layout for node in (*graph.inputs, *graph.nodes) for layout in node.layouts)
    device = next((x.device for x in layouts if x.device.type == _GPU), None)
    judge = _Judge(graph, static, device)
    everywhere = [step for step in steps if isinstance(step, Node) and judge.takes_up(step)]
    obstacles: dict[Step, str | None] = {}
    for step in _parts_beside_wholes([step for step in steps if step not in judge.arithmetic]):
        if isinstance(step, Node) and is_part(step) and step.args[0] in obstacles:
            obstacles[step] = obstacles[step.args[0]]
        elif step in waiting:
            obstacles[step] = f"{_name(step)} waits for the GPU"
        else:
            obstacles[step] = judge.obstacle(step)
        if obstacles[step]:
            judge.varying.update(node for node in made_by(step) if not _is_tensor(node))
    found = list(dict.fromkeys(filter(None, obstacles.values())))
    found.sort(key=_OFF_THE_GPU.__eq__)  # the least telling
    groups = list[Step | list[Step]]()
    for is_free, run in groupby(obstacles, lambda step: obstacles[step] is None):
        members = list(run)
        pays = sum(map(_launches, members)) >= (_FEWEST_LAUNCHES if found else 1)
        groups += [members] if is_free and pays else members
    return Division(groups, everywhere, found, device)


def may_wait(step: Step, refused: Mapping[Region, str]) -> bool:
    """Whether only a trial can tell if the step waits for the GPU."""
    if isinstance(step, Region):
        return step in refused
    return step.reason not in (None, LIBRARY, IN_PLACE)


def changed_by(step: Step) -> list[Node]:
    nodes = step.nodes if isinstance(step, Region) else [step]
    return [target.owner for node in nodes for target in node.written]


class _Judge:
    def __init__(self, graph: Graph, static: Collection[Node], device: torch.device | None):
        self._guessed, self._device = graph.guessed, device
        self.arithmetic: set[Node] = set()
        # Numbers that a replay would not read again.
        self.varying = {x for x in graph.inputs if not x.layout}
        # A replay works on a copy of these, and the change would be lost.
        self._changed = {x for node in graph.nodes for x in changed_by(node)}
        self._moving = self._changed.intersection(graph.inputs).difference(static)

    def takes_up(self, node: Node) -> bool:
        """Adds it to `arithmetic`, if that is what it is."""
        plain = node.reason is None and (node.is_number or not node.layouts)
        plain = plain or self._is_host_scalar(node)
        if plain and self.arithmetic.issuperset(node.inputs) and not self._is_guessed(node):
            self.arithmetic.add(node)
        return node in self.arithmetic

    def _is_host_scalar(self, node: Node) -> bool:
        """Torch turns Python's floats into these, as in `x * x.shape[0] ** -0.5`."""
        layout, lowering = node.layout, built_in_lowering(node.target)
        if not layout or layout.sizes or layout.device == self._device or node in self._changed:
            return False
        return layout.device.type == "cpu" and lowering is not None and not lowering.random

    def obstacle(self, step: Step) -> str | None:
        if isinstance(step, Node) and (name := _needs_the_host(step)):
            return f"{name} needs the host"
        read = [x for x in sources(step.inputs) if x not in self.arithmetic]
        takes_generator = isinstance(step, Node) and step.op.startswith("graphsafe_")
        if self._is_guessed(step) or not (takes_generator or self.varying.isdisjoint(read)):
            return "a size or a number depends on data"
        if any(x.owner in self._moving for x in read):
            return "it changes an input that is no parameter or buffer"
        if isinstance(step, Node):  # only a region is sure to take a host scalar by value
            read += filter(_is_tensor, sources(step.inputs))
        if any(x.device != self._device for node in (*read, *made_by(step)) for x in node.layouts):
            return _OFF_THE_GPU
        return None

    def _is_guessed(self, step: Step) -> bool:
        if not self._guessed:
            return False
        sizes: list[Expr] = []
        nodes, pending = list[Node](), [*step.inputs]
        while pending:
            nodes.append(node := pending.pop())
            pending += node.inputs if node.role is Role.VIEW else []
        own = step.nodes if isinstance(step, Region) else [step]
        for node in (*own, *(x for x in nodes if x.role is Role.VIEW)):
            map_leaves((node.args, node.kwargs), Expr, sizes.append)
        sizes += (size for node in (*own, *nodes) for x in node.layouts for size in x.shape)
        return any(size.variables & self._guessed for size in sizes)


def _is_tensor(node: Node) -> bool:
    return node.layout is not None and not node.is_number


def _launches(step: Step) -> bool:
    return isinstance(step, Region) or step.reason is not None


def _name(step: Step) -> str:
    return step.op if isinstance(step, Node) else "a region that torch runs"


def _parts_beside_wholes(steps: Sequence[Step]) -> list[Step]:
    """Only tensors can pass from one CUDA graph to the next, and no tuple of them."""
    parts: dict[Any, list[Step]] = {step: [step] for step in steps}
    for step in reversed(steps):
        if isinstance(step, Node) and is_part(step) and step.args[0] in parts:
            parts[step.args[0]] += parts.pop(step)
    return [step for family in parts.values() for step in family]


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
