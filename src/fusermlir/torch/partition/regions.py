"""Cuts a graph into the steps that run it: torch's ops, and regions between them."""

from collections import defaultdict

import torch

from fusermlir.torch.graph import Graph, Node, Role, nodes_in
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.partition.timeline import Timeline

# A value is computed again only from this many tensors, and with this many ops.
_MOST_SOURCES = 8
_MOST_OPS = 48
# These cost more than a load. Rotary embeddings would pay for them in each head of each layer.
_SLOW = ("sin", "cos", "tan", "polar", "atan2", "lgamma", "erfinv")


def partition(graph: Graph) -> list[Node | Region]:
    """Views are in no step: whoever runs the steps makes them as torch needs them."""
    steps = _Partition(graph).steps()
    for step in steps:
        if isinstance(step, Region):  # even the first, which can then share its code with others
            step.follows = len(steps) > 1
    return steps


class _Partition:
    def __init__(self, graph: Graph) -> None:
        self._timeline = Timeline(graph)
        self._order = {node: at for at, node in enumerate((*graph.inputs, *graph.nodes))}
        self._updates = {n.args[0]: n for n in graph.nodes if n.role is Role.UPDATE}
        self._wanted: dict[int, dict[Node, None]] = defaultdict(dict)  # results, by their gap
        for node in nodes_in([graph.outputs, [step.inputs for step in self._timeline.steps]]):
            self._want(node.base)
        for node in graph.nodes:
            if node.is_fused_write:
                self._want(node)
        batches = self._timeline.batches.values()
        self._batched = {node for found in batches for batch in found for node in batch}
        self._repeatable = self._find_repeatable(graph)

    def _want(self, node: Node) -> None:
        if node.is_fused:
            self._wanted[self._timeline.ready(node)][node] = None

    def _is_stored(self, node: Node) -> bool:
        return not node.is_fused or node in self._wanted[self._timeline.ready(node)]

    def _find_repeatable(self, graph: Graph) -> set[Node]:
        """The values whose sources are cheaper to read than they are to write and read back."""
        sources: dict[Node, list[Node]] = {}
        ops: dict[Node, int] = {}
        for node in graph.nodes:
            if node.role is Role.CHEAP and node.op not in _SLOW and not self._is_stored(node):
                bases = [used.base for used in node.inputs]
                found = list(dict.fromkeys(x for base in bases for x in sources.get(base, [base])))
                cost = sum(x.nbytes * (1 if self._is_stored(x) else 2) for x in found)
                count = 1 + sum(ops.get(base, 0) for base in bases)
                if cost < 2 * node.nbytes and len(found) <= _MOST_SOURCES and count <= _MOST_OPS:
                    sources[node], ops[node] = found, count
        return set(sources)

    def steps(self) -> list[Node | Region]:
        """From the last to the first, since a region's outputs are what later steps read."""
        torch_steps, steps = self._timeline.steps, list[Node | Region]()
        due: dict[int, list[Node]] = defaultdict(list)
        for target, update in self._updates.items():
            due[self._timeline.earliest_update(update)].append(target)
        for gap in range(len(torch_steps), -1, -1):
            # An input changes in the last region that reads it, or just after torch has.
            read = [used.base for used in torch_steps[gap - 1].inputs] if gap else []
            updates = [self._updates.pop(x) for x in (*due[gap], *read) if x in self._updates]
            wanted = [node for node in self._wanted[gap] if node not in self._batched]
            steps += self._regions(gap, [*wanted, *updates])
            for batch in self._timeline.batches[gap]:
                steps += self._regions(gap, batch)
            steps += torch_steps[gap - 1 : gap] if gap else []
        return steps[::-1]

    def _regions(self, gap: int, roots: list[Node]) -> list[Region]:
        by_device: dict[torch.device, list[Node]] = defaultdict(list)
        for root in roots:
            by_device[root.tensor.device].append(root)
        return [self._region(gap, device, found) for device, found in by_device.items()]

    def _region(self, gap: int, device: torch.device, roots: list[Node]) -> Region:
        members, inputs, pending = dict.fromkeys(roots), dict[Node, None](), list(roots)
        while pending:
            for node in pending.pop().inputs:
                if node in members or node in inputs:
                    continue
                if self._is_member(node, gap):
                    members[node] = None
                    pending.append(node)
                    continue
                inputs[node] = None
                self._want(node)
                if node in self._updates:
                    pending.append(self._updates.pop(node))
                    members[pending[-1]] = None
        nodes = sorted(members, key=self._order.__getitem__)
        # In order of use, which is the same in each layer of a model.
        ordered = dict.fromkeys(used for node in nodes for used in node.inputs if used in inputs)
        outputs = [node for node in nodes if node in self._wanted[gap]]
        return Region(device, list(ordered), nodes, outputs)

    def _is_member(self, node: Node, gap: int) -> bool:
        if node in self._batched:
            return False
        if node.role is Role.VIEW or (node.is_fused and self._timeline.ready(node) == gap):
            return True
        return node in self._repeatable and self._timeline.may_repeat(node, gap)
