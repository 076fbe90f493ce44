"""Decides when each fused op runs, and so which ops share a region.

Torch's ops keep their order. Gap `g` is the time just before the `g`-th of them, and all fused ops
in one gap are one region, so regions can form no cycle. An op first goes as late as it can, where
it meets its users. It then moves to an earlier gap if that gap already touches its large inputs:
a bias gradient joins the kernel that makes the gradient, which then need not be kept.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from fusermlir.torch.graph import Graph, Node, Role, nodes_in
from fusermlir.torch.partition.batches import Movable, batches

_LARGEST_CONE = 64  # ops that move together; it bounds the work for each op
_NEAR = 4  # gaps by which a result's life may grow, to save reading its inputs twice
_SMALL = 1 << 20  # bytes that are worth less than a launch
_COUNTER = 8  # bytes
_LONGEST_SUM = 8  # large terms that may wait for one kernel to add them all


def _whole(node: Node) -> Node:
    """The op that makes the memory of `node`."""
    node = node.base
    return node.args[0] if node.role is Role.PART else node


def _is_product(node: Node) -> bool:
    return node.verdict is not None


class Timeline:
    def __init__(self, graph: Graph) -> None:
        self.steps = [node for node in graph.nodes if node.role is Role.TORCH]
        self.gaps: dict[Node, int] = {}
        self._fused = [n for n in graph.nodes if n.role in (Role.CHEAP, Role.COSTLY)]
        self._times = {node: time for time, node in enumerate(self.steps)}
        self._reads: dict[Node, list[Node]] = {}
        self._users: dict[Node, list[Node]] = defaultdict(list)
        self._kept = {_whole(node) for node in nodes_in(graph.outputs)}
        self._new_values = {_whole(n.args[1]) for n in graph.nodes if n.role is Role.UPDATE}
        self._kept |= self._new_values
        for node in graph.nodes:
            if node.role not in (Role.UPDATE, Role.VIEW, Role.PART):
                self._reads[node] = list(dict.fromkeys(map(_whole, node.inputs)))
                for used in self._reads[node]:
                    self._users[used].append(node)
        # No op crosses one of torch's that changes a tensor in place.
        self._floors: dict[Node, int] = {}
        self._ceilings: dict[Node, int] = {}
        self._find_barriers(graph)
        self._place_late({})
        if teams := self._gaps_of_teams():
            self._place_late(teams)
        self._busy = Counter(self.gaps.values())
        self._place_early()
        # Each is a region of its own, which runs first in its gap.
        self.batches: dict[int, list[list[Node]]] = defaultdict(list)
        self._gather_lone_ops(graph)

    def _find_barriers(self, graph: Graph) -> None:
        floor, since = 0, list[Node]()
        for node in graph.nodes:
            if node.mutates:
                self._ceilings.update(dict.fromkeys(since, self._times[node]))
                floor, since = self._times[node] + 1, []
            elif node.measures:  # any later op may use those sizes
                floor = self._times[node] + 1
            elif node.is_fused:
                self._floors[node] = floor
                since.append(node)

    def may_repeat(self, node: Node, gap: int) -> bool:
        return gap <= self._ceilings.get(node, gap)

    def earliest_update(self, update: Node) -> int:
        return max(self.ready(update.args[1]), self._floors[update])

    def ready(self, node: Node) -> int:
        """The first gap in which `node` can be read."""
        node = _whole(node)
        return self._times[node] + 1 if node in self._times else self.gaps.get(node, 0)

    def _place_late(self, latest: dict[Node, int]) -> None:
        """Leaves out the ops that no op of torch's waits for."""
        for node in reversed(self._fused):
            due = [self._times.get(user, self.gaps.get(user)) for user in self._users[node]]
            known = [
                gap for gap in (*due, self._ceilings.get(node), latest.get(node)) if gap is not None
            ]
            if known:
                self.gaps[node] = min(known)

    def _gaps_of_teams(self) -> dict[Node, int]:
        """A team runs when the first of its results is due, if its inputs are there by then."""
        teams: dict[str, list[Node]] = defaultdict(list)
        earliest = {node: time + 1 for node, time in self._times.items()}
        for node in self._fused:
            earliest[node] = max(
                self._floors[node], *(earliest.get(x, 0) for x in self._reads[node]), 0
            )
            if node.team:
                teams[node.team].append(node)
        found = {}
        for members in teams.values():
            gap = min(self.gaps.get(node, len(self.steps)) for node in members)
            found.update({node: gap for node in members if earliest[node] <= gap})
        return found

    def _place_early(self) -> None:
        terms: dict[Node, int] = {}
        for node in self._fused:
            users = self._users[node]
            terms[node] = sum(
                terms.get(used, used in self._times and used.nbytes >= max(node.nbytes, _SMALL))
                for used in self._reads[node]
                if len(self._users[used]) == 1
            )
            overdue = node.op == "add" and terms[node] >= _LONGEST_SUM
            stored = node in self._kept or any(user in self._times for user in users)
            if stored or overdue or not users or self._shrinks(node):
                self._move(node, at_once=overdue)
                terms[node] = 0

    def _shrinks(self, node: Node) -> bool:
        return node.role is Role.COSTLY and any(x.nbytes >= 4 * node.nbytes for x in node.inputs)

    def _cone(self, root: Node) -> tuple[list[Node], list[Node]]:
        """The ops that would move with `root`, and what they read."""
        gap, cone, leaves = self.gaps.get(root), {root: None}, dict[Node, None]()
        pending = [root]
        while pending:
            for used in self._reads[pending.pop()]:
                follows = used.is_fused and self.gaps.get(used) == gap
                if not follows or (gap is not None and len(cone) >= _LARGEST_CONE):
                    leaves[used] = None
                elif used not in cone:
                    cone[used] = None
                    pending.append(used)
        return list(cone), [leaf for leaf in leaves if leaf not in cone]

    def _move(self, root: Node, at_once: bool) -> None:
        cone, leaves = self._cone(root)
        now, members = self.gaps.get(root), set(cone)
        if now is not None and any(map(_is_product, cone)) and self._leaves_users(members):
            return  # a product is generated only for the sake of what follows it
        ready = max(self._floors[root], *map(self.ready, leaves), 0)
        shared, freed = Counter[int](), 0
        for leaf in leaves:
            others = [user for user in self._users[leaf][:_LARGEST_CONE] if user not in members]
            touching = {self.gaps[node] for node in (leaf, *others) if node in self.gaps}
            shared.update({gap: leaf.nbytes for gap in touching if gap >= ready})
            freed += leaf.nbytes if not others and leaf not in self._kept else 0
        if now is not None:
            grows = root.nbytes > freed and not self._shrinks(root)
            least = max(shared[now], root.nbytes, 1)
            shared = Counter(
                {
                    gap: size
                    for gap, size in shared.items()
                    if gap < now and size >= least and not (grows and now - gap > _NEAR)
                }
            )
        largest = max((leaf.nbytes for leaf in leaves), default=0)
        best = min(shared, key=lambda gap: (-shared[gap], gap), default=None)
        # A counter changes in place only after its readers, and all of a model's share a launch.
        counts = root in self._new_values and largest <= _COUNTER
        if at_once:
            best = ready
        elif now is None and (best is None or 2 * shared[best] < largest or counts):
            best = self._spare_gap(ready, leaves, largest)
        if best is not None:
            self.gaps.update(dict.fromkeys(cone, best))
            self._busy[best] += 1

    def _gather_lone_ops(self, graph: Graph) -> None:
        for batch in batches(self._lone_ops(graph)):
            members = [op.node for op in batch]
            if any(self._users[node] for node in members):
                gap = min(op.due for op in batch)
            else:
                gap = max(op.ready for op in batch)
            self.gaps.update(dict.fromkeys(members, gap))
            self.batches[gap].append(members)

    def _lone_ops(self, graph: Graph) -> Iterator[Movable]:
        """Those that have a kernel to themselves: they alone read a tensor, and are stored."""
        writes = (n for n in graph.nodes if n.role is Role.UPDATE or n.is_fused_write)
        changing = {node.args[0].owner for node in writes} | self._new_values
        for node in self._fused:
            if node.role is not Role.CHEAP or not node.layout or len(self._reads[node]) != 1:
                continue
            (source,), users = self._reads[node], self._users[node]
            stored = node in self._kept or any(user in self._times for user in users)
            alone = not source.is_fused and self._users[source] == [node]
            if not (stored and alone and source.layout) or changing & {source.owner, node}:
                continue
            end = self._ceilings.get(node, len(self.steps))
            due = min([end, *(self._times.get(user, self.gaps.get(user, end)) for user in users)])
            ready = max(self._floors[node], self.ready(source))
            held = node.nbytes if users else source.nbytes
            kind = (node.target, node.layout, source.layout)
            yield Movable(node, kind, self.gaps[node], ready, due, held)

    def _leaves_users(self, cone: set[Node]) -> bool:
        gap = self.gaps[next(iter(cone))]
        users = (user for node in cone for user in self._users[node] if user not in cone)
        return any(self.gaps.get(user) == gap for user in users)

    def _spare_gap(self, ready: int, leaves: list[Node], largest: int) -> int:
        """For work that shares nothing: at once if that frees memory, else with other work."""
        end = len(self.steps)
        if all(leaf.role is Role.INPUT for leaf in leaves):
            return end
        if largest >= _SMALL:
            return ready
        return next((gap for gap in range(ready, end) if self._busy[gap]), end)
