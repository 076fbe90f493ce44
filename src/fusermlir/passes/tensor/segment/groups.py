"""Groups anchors into kernels.

An anchor is what a kernel must do: a reduction, a scan or a write. All other ops are recomputed
wherever they are needed. Each anchor joins the kernel with which it shares the most bytes, if it
can be placed there, or else one that has its shape, or else starts one. It is walked only as far as
what that kernel already has, so the cost is near linear.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress

from xdsl.ir import Operation, SSAValue

from fusermlir.analysis.names import Names
from fusermlir.analysis.sizes import Sizes
from fusermlir.analysis.tensor.families import Families
from fusermlir.analysis.tensor.index_walk import IndexWalk, Request, stretch
from fusermlir.analysis.tensor.layouts import Layouts, too_long
from fusermlir.analysis.tensor.matching import arguments_of
from fusermlir.dialects import tensor
from fusermlir.dialects.target import Target
from fusermlir.dialects.tensor.compute import AlongOp, CombiningOp
from fusermlir.dialects.types import dtype_of, shape_of
from fusermlir.index import ONE, ZERO, Expr, Index, product, var, within
from fusermlir.passes.editing.rules import view_base
from fusermlir.passes.tensor.segment.anchors import Anchor, Direction, Group, Refused
from fusermlir.passes.tensor.segment.chains import admit_to_chain, comes_last
from fusermlir.passes.tensor.segment.directions import Directions, parts_of
from fusermlir.passes.tensor.segment.epilogues import Epilogues, is_local
from fusermlir.passes.tensor.segment.narrow_cats import LONGEST_ROW
from fusermlir.passes.tensor.segment.origins import (
    MOST_RECOMPUTED_SOURCES,
    SMALL_BYTES,
    Origin,
    Origins,
)
from fusermlir.passes.tensor.segment.placement import Embedding, Placer, mentioned
from fusermlir.passes.tensor.segment.roots import cuts

# NVRTC's time grows faster than a kernel's length.
MOST_STAGES = 600
MOST_TWINS = 16
_MOST_MASKED = 512  # points of a kernel, for each element of a write that most of them skip
# A table of costly values, as of rotary angles, is worth a kernel of its own if it is used this
# often, by a kernel of this many points.
_TABLE_USES = 8
_TABLE_POINTS = 1 << 21
_WORKED_OUT = (tensor.MapOp, tensor.GatherOp)


class _AtAnotherIndex(Refused):
    """Splitting a root may mend this one."""


def _parameters(read: SSAValue) -> int:
    """What a tensor's strides count as in stages, so that a full kernel passes under 32 KB."""
    return len(shape_of(read)) // 8


def _following(roots: list[str], at: Index) -> list[int]:
    """The order of axes in which a reader at `at` finds memory to run as its `roots` do."""
    last = [max((n for n, root in enumerate(roots) if root in i.variables), default=-1) for i in at]
    return sorted(range(len(at)), key=last.__getitem__)


def _is_free(value: SSAValue) -> bool:
    """Whether it is a view or a widening, so that its source is the better one to pass on."""
    if sources := arguments_of(value, "cast"):
        return dtype_of(sources[0]).itemsize < dtype_of(value).itemsize
    return isinstance(value.owner, tensor.ViewOp)


def _is_perfect(placement: Embedding, group: Group) -> bool:
    """Whether it is the kernel's own iteration space, axis for axis."""
    names = [i.name for i in placement.at if i is not ZERO]
    return not placement.guard and names == list(group.roots)


class Grouper:
    def __init__(
        self,
        order: Mapping[Operation, int],
        sizes: Sizes,
        layouts: Layouts,
        origins: Origins,
        target: Target,
    ) -> None:
        self._directions = Directions(sizes, layouts, origins, target)
        self._epilogues = Epilogues(self._directions, origins, lambda g: self._walk(g.roots))
        self._order, self._sizes, self._layouts = order, sizes, layouts
        # Values whose paths meet further on.
        self._families = Families(
            (result, operand)
            for op in order
            for result in op.results
            for operand in op.operands
            if shape_of(operand)
            and not isinstance(operand.owner, tensor.InputOp | tensor.ConstantOp)
        )
        self._twins: dict[Index, list[tuple[Group, Anchor]]] = {}  # by their shape
        self._names = Names(sizes.symbols)
        self._origins = origins
        self._holders: dict[SSAValue, list[Group]] = {}
        self._first_open = 0
        self.groups: list[Group] = []
        self.in_memory: set[SSAValue] = set()  # before any open kernel runs
        self.writers: dict[SSAValue, Group] = {}
        self.wanted: dict[SSAValue, Anchor] = {}  # writes that are due in any case
        self.orders: dict[SSAValue, list[int]] = {}  # in memory, of the tables
        self._forced: set[SSAValue] = set()
        self._assigned: set[Anchor] = set()

    def group(self, anchors: list[Anchor]) -> list[Group]:
        """The kernels for these anchors. Library calls may follow, so nothing joins them later."""
        count = self._origins.count
        largest = max((count(anchor.value) for anchor in anchors if anchor.combines), default=0)

        # What an epilogue may need goes before the products.
        waits = self._origins.from_products([a.combines for a in anchors if a.combines])

        def rank(anchor: Anchor) -> tuple[int, int]:
            # Reductions fix an iteration space, so they go first; then writes, the largest first.
            if not anchor.combines:
                return 2, -count(anchor.value)
            if waits:
                return int(anchor.combines in waits), int(comes_last(anchor.combines))
            return int(not self._runs_ahead(anchor.combines, largest)), 0

        tables = self._tables_of_epilogues(anchors, waits)
        for anchor in sorted(anchors, key=rank):
            while tables and anchor.combines in waits:
                self._forced.add(table := tables.pop())
                self._assign(self.wanted.get(table) or Anchor(table))
            self._assign(anchor)
        done, self._first_open = self.groups[self._first_open :], len(self.groups)
        return done

    def _tables_of_epilogues(self, anchors: list[Anchor], waits: set[Operation]) -> list[SSAValue]:
        """Costly values that many of a product's results share. Their kernels must come first."""
        origins, found = self._origins, dict[SSAValue, None]()
        for anchor in (each for each in anchors if each.value.owner in waits):
            points, seen = origins.count(anchor.value), [anchor.value]
            for value in seen if points >= _TABLE_POINTS else ():
                op, origin = value.owner, origins[value]
                if not origin.costly or origin.is_scores or value in self.in_memory:
                    continue
                is_small = op not in waits and _TABLE_USES * origins.count(value) <= points
                if is_small and isinstance(op, _WORKED_OUT) and not _is_free(value):
                    found[value] = None
                    self.orders.setdefault(value, list(range(len(shape_of(value)))))
                elif isinstance(op, Operation):
                    seen += [operand for operand in op.operands if operand not in seen]
        return [value for value in found if value not in self.writers]

    def _runs_ahead(self, op: CombiningOp, largest: int) -> bool:
        """Whether a small reduction can go first, so that the largest's kernel has its result."""
        count = self._origins.count
        if count(op.operands[0]) == largest or any(self._origins[v].reduction for v in op.operands):
            return False
        return self._directions.meets_again(op, largest)

    def _assign(self, first: Anchor) -> None:
        waiting = [first]
        while waiting:
            anchor = waiting[-1]
            try:
                if anchor not in self._assigned:
                    self._join_or_start(anchor)
                waiting.pop()
            except Refused as refusal:
                assert refusal.value is not None and refusal.value not in self._forced
                self._forced.add(refusal.value)
                if refusal.value not in self.writers:
                    waiting.append(self.wanted.get(refusal.value) or Anchor(refusal.value))

    def _join_or_start(self, anchor: Anchor) -> None:
        reason = None
        contacts = self._contacts(anchor)
        shared: dict[Group, int] = {}
        for contact in contacts:
            holders, size = self._holders[contact.value], self._origins.bytes_of(contact.value)
            for group in dict.fromkeys([holders[0], *holders[-2:]]):
                # Beside the kernel that computes a value, it may not have to be passed on at all.
                computes = contact.value not in group.reads
                shared[group] = shared.get(group, 0) + size * (1 + computes)
        for group in sorted(shared, key=lambda group: (-shared[group], -group.number))[:4]:
            try:
                return self._join_through(contacts, anchor, group)
            except Refused as refusal:
                reason = reason or refusal.reason
        shape = shape_of(anchor.value)
        for group, twin in reversed(self._twins.get(shape, [])[-2:]):
            if self._suits(anchor, twin, group, group in shared):
                with suppress(Refused):
                    return self._join(anchor, twin.placement, group)
        names = Names(self._sizes.symbols)
        at = tuple(ZERO if n is ONE else var(names.fresh(f"i{a}")) for a, n in enumerate(shape))
        roots = {i.name: n for i, n in zip(at, shape, strict=True) if i.name}
        group = Group(roots, len(self.groups))
        self._join(anchor, Embedding(at), group)
        if self.groups:
            group.cut = reason or self._why_apart(group)
        self.groups.append(group)
        return None

    def _why_apart(self, group: Group) -> str:
        for value in group.reads:
            op = view_base(value).owner
            if isinstance(op, tensor.LibraryOp):
                return f"it reads the result of {op.function.data}"
            if isinstance(op, tensor.CutOp | tensor.ScatterOp | tensor.CatOp):
                return f"it reads the result of a {op.name.removeprefix('ftensor.')}"
        return "it shares no data with the kernels before"

    def _suits(self, anchor: Anchor, twin: Anchor, group: Group, touches: bool) -> bool:
        """Whether `anchor` should run point by point beside `twin`, which has the same shape.

        That saves no bytes by itself, but a launch, or a later kernel's second read.
        """
        mine, theirs = anchor.combines, twin.combines
        if group.chains and group.number >= self._first_open:
            return isinstance(mine, tensor.ChainOp)
        if group.number < self._first_open or len(group.anchors) >= MOST_TWINS or group.products:
            return False
        if mine is not None and (theirs is None or mine.axes != theirs.axes):
            return False
        if isinstance(anchor.op, tensor.UpdateOp) and group is not self.groups[-1]:
            return False  # a kernel in between may need the old value
        if self._origins.bytes_of(anchor.value) <= SMALL_BYTES:
            return True
        if self._layouts.order(anchor.value) != self._layouts.order(twin.value):
            return False
        if mine is None or theirs is None:
            return touches and not group.combining
        related = self._families.head(mine.results[0]) is self._families.head(theirs.results[0])
        return related and len(group.reads) < MOST_RECOMPUTED_SOURCES

    def _own_coordinates(self, anchor: Anchor) -> Index:
        shape = shape_of(anchor.value)
        return tuple(ZERO if n is ONE else var(f"own.{a}") for a, n in enumerate(shape))

    def _walk(self, ranges: Mapping[str, Expr]) -> IndexWalk:
        return IndexWalk(self._sizes.facts.with_ranges(ranges.items()), self._order, self._names)

    def _contacts(self, anchor: Anchor) -> list[Request]:
        """Where the anchor first meets values that kernels have, the largest first."""
        if not self.groups:
            return []
        own = self._own_coordinates(anchor)
        walk = self._walk(
            {i.name: n for i, n in zip(own, shape_of(anchor.value), strict=True) if i.name}
        )
        found: list[Request] = []
        budget = MOST_STAGES

        def enter(value: SSAValue, requests: list[Request]) -> list[Request]:
            nonlocal budget
            budget -= len(requests)
            if value in self._holders:
                if isinstance(value.owner, tensor.ContractOp):  # a guarded read is a moved one
                    requests = sorted(requests, key=lambda request: bool(request.guard))
                found.extend(requests[:2])
                if not isinstance(value.owner, tensor.ViewOp):  # other kernels may have its source
                    return []
            if value not in self.in_memory and budget > 0 and not too_long(requests[0].at):
                return [operand for request in requests for operand in walk.operands(request)]
            return []

        walk.run(anchor.sinks(Embedding(own)), enter)
        return sorted(found, key=lambda contact: -self._origins.weight(contact.value))

    def _join_through(self, contacts: list[Request], anchor: Anchor, group: Group) -> None:
        if group.number < self._first_open:
            raise Refused("a library call, scatter or forced cut comes between")
        placer, tried = Placer(group.roots, self._sizes), []
        own, shape = self._own_coordinates(anchor), shape_of(anchor.value)
        refusal = Refused("its shape does not fit the iteration space of the kernel before")
        for value, mine, _ in [c for c in contacts if c.value in group.has][:6]:
            for theirs in list(group.has[value])[:3]:
                placement = placer.through(own, shape, shape_of(value), mine, theirs)
                if placement is None or placement in tried:
                    continue
                if self._pays(anchor, placement, group, Request(value, mine)):
                    tried.append(placement)
                    try:
                        return self._join_split(anchor, placement, group)
                    except Refused as error:
                        refusal = error
        raise refusal

    def _join_split(self, anchor: Anchor, placement: Embedding, group: Group) -> None:
        """A reduction over part of a root, as over the blocks of a row, splits that root first."""
        op = anchor.combines
        straddled = frozenset.intersection(*parts_of(op, placement, group)) if op else ()
        found = [cut for i in placement.at for cut in cuts(i, group.roots, self._sizes)]
        cut = next((cut for cut in found if cut[0] in straddled), None)
        if cut is None:
            try:
                return self._join(anchor, placement, group)
            except _AtAnotherIndex:
                if not found:
                    raise
            cut = found[0]  # in a root's digits, an index that was shuffled and back simplifies
        with group.split(*cut, self._sizes.facts) as moved:
            return self._join_split(anchor, moved(placement), group)

    def _pays(self, anchor: Anchor, placement: Embedding, group: Group, shared: Request) -> bool:
        """Whether sharing a value is worth the place that it gives the anchor.

        A small one saves next to nothing. It must not leave the innermost axis to a guess, nor
        make a reduction carry work of another size.
        """
        if group.products or group.chains:
            return True
        own = self._own_coordinates(anchor)
        varying = [own[axis] for axis in self._layouts.order(anchor.value) if own[axis] is not ZERO]
        if varying and not shape_of(shared.value) and len(group.anchors) >= MOST_TWINS:
            return False  # more would spill, as in clipping a model's gradients
        if not varying or _is_perfect(placement, group):
            return True
        masked = bool(placement.guard and group.combining)
        if masked and self._points(group) > _MOST_MASKED * self._origins.count(anchor.value):
            return False  # as the best few of a long row, which need not stay on chip for them
        if self._origins.bytes_of(anchor.value) <= max(
            SMALL_BYTES, 16 * self._origins.weight(shared.value)
        ):
            return any(i is not ZERO for i in shared.at)
        innermost = any(varying[-1].variables <= i.variables for i in shared.at)
        return innermost and not (
            masked and self._points(group) > 2 * self._origins.count(anchor.value)
        )

    def _join(self, anchor: Anchor, placement: Embedding, group: Group) -> None:
        if group.chains or isinstance(anchor.op, tensor.ChainOp):
            tiled, span = False, 1
            admit_to_chain(anchor, placement, group, self._walk(group.roots), self._origins)
        elif group.anchors and any(
            self._origins[each.value].is_scores for each in (anchor, group.anchors[0])
        ):
            raise Refused("scores that no chain writes have a kernel to themselves")
        elif group.products or isinstance(anchor.op, tensor.ContractOp):
            tiled, span = False, self._epilogues.admit(anchor, placement, group)
        else:
            tiled, span = self._directions.admit(anchor, placement, group), 1
        steps, reads = self._explore(anchor, placement, group)
        new: dict[tuple[SSAValue, Index], frozenset[Direction]] = {}

        def behind(requests: list[Request]) -> frozenset[Direction]:
            known = (new[r[:2]] if r[:2] in new else group.has[r.value][r.at] for r in requests)
            return frozenset().union(*known)

        for request, operands in reversed(steps):
            moved = request.value.owner in group.products
            new[request[:2]] = (
                next(iter(group.has[request.value].values())) if moved else behind(operands)
            )
        depends = behind(anchor.sinks(placement))
        used = set(mentioned(placement.at, group.roots))
        reused = group.reused | {d for d in depends if d & used}
        if len(reused) > 1 and not tiled:
            raise Refused("it needs the results of reductions in two directions")

        if group.products and not all(is_local(direction, group) for direction in reused):
            raise Refused("it needs a reduction over more than a product's tile holds")

        anchor.placement, group.reused, group.tiled, group.span = placement, reused, tiled, span
        group.anchors.append(anchor)
        group.stages += len(steps) + sum(map(_parameters, reads))
        group.reads.update(dict.fromkeys(reads))
        self._assigned.add(anchor)
        twins = self._twins.setdefault(shape_of(anchor.value), [])
        if not twins or twins[-1][0] is not group:
            twins.append((group, anchor))
        if (op := anchor.combines) is not None:
            group.directions.add(direction := parts_of(op, placement, group)[0])
            kept = [i for a, i in enumerate(placement.at) if a not in op.axes.data]
            at = placement.at if isinstance(op, AlongOp) else tuple(kept)
            places = (stretch(Request(result, at), result)[:2] for result in op.results)
            new.update(dict.fromkeys(places, depends | {direction}))
        elif anchor.op is None or self.wanted.get(anchor.value) is anchor:
            self.writers[anchor.value] = group
        for (value, at), directions in new.items():
            if value not in group.has and self._origins[value].sources != ():
                self._holders.setdefault(value, []).append(group)
            group.has.setdefault(value, {})[at] = directions

    def _explore(
        self, anchor: Anchor, placement: Embedding, group: Group
    ) -> tuple[list[tuple[Request, list[Request]]], list[SSAValue]]:
        """What the anchor adds to the kernel, consumers first, and what of that is read."""
        walk = self._walk(group.roots)
        steps: list[tuple[Request, list[Request]]] = []
        reads: list[SSAValue] = []
        had_stages = group.stages
        along = (placement.at[axis] for axis in self._layouts.order(anchor.value))
        roots = [root for index in along for root in mentioned([index], group.roots)]

        def enter(value: SSAValue, requests: list[Request]) -> list[Request]:
            nonlocal had_stages
            had = group.has.get(value, {})
            requests = [request for request in requests if request.at not in had]
            if value in group.reads or (not had and self._is_read(value, group, anchor)):
                reads.append(value)
                had_stages += _parameters(value)
                steps.extend((request, []) for request in requests)
                return []
            if requests and value.owner not in group.products:
                self._check_budget(value, requests, group, had_stages + len(steps))
                if (
                    not had
                    and value is not anchor.value
                    and not isinstance(anchor.op, tensor.ContractOp)  # all rows share a weight
                    and self._is_table(requests[0], group, roots)
                ):
                    self.orders.setdefault(value, _following(roots, requests[0].at))
                    raise Refused("it reads a table that is costly to compute", value)
            needs = [(request, walk.operands(request)) for request in requests]
            steps.extend(needs)
            return [operand for _, operands in needs for operand in operands]

        walk.run(anchor.sinks(placement), enter)
        return steps, reads

    def _check_budget(
        self, value: SSAValue, requests: list[Request], group: Group, stages: int
    ) -> None:
        if isinstance(value.owner, CombiningOp):
            raise _AtAnotherIndex("it reads a reduction's result at another index than its own")
        if not value.owner.operands:  # type: ignore[union-attr]
            return
        if any(too_long(request.at) for request in requests):
            raise Refused("an index would grow too long", value)
        if not isinstance(value.owner, tensor.ViewOp):
            if stages > MOST_STAGES:
                raise Refused("the kernel would grow too long", value)
            copies = len(group.has.get(value, ())) + len(requests)
            if self._origins.is_better_stored(value, copies, self._points(group)):
                raise Refused("a value would be recomputed too often", value)

    def _is_table(self, request: Request, group: Group, roots: list[str]) -> bool:
        """Whether a kernel would work out each element many times, and once for each point."""
        value, origin = request.value, self._origins[request.value]
        if not origin.costly or origin.reduction or not isinstance(value.owner, _WORKED_OUT):
            return False
        if group.products or group.chains or origin.is_scores:  # they have been found before
            return False
        if self._points(group) < max(_TABLE_POINTS, _TABLE_USES * self._origins.count(value)):
            return False
        along = bool(roots) and roots[-1] in mentioned(request.at, group.roots)
        return along and not self._is_stacked(request, group, roots)

    def _is_stacked(self, request: Request, group: Group, roots: list[str]) -> bool:
        """Whether it is a piece of a stack in a short row. One thread has all its neighbours."""
        choosing = mentioned([condition.expr for condition in request.guard], group.roots)
        fixed = not group.combining and product(group.roots.values()).constant
        if not (choosing and fixed and set(choosing) <= set(roots)):
            return False
        row = product(group.roots[r] for r in roots[min(map(roots.index, choosing)) :]).constant
        facts = self._sizes.facts.with_ranges(group.roots.items())
        pairs = zip(request.at, shape_of(request.value), strict=True)
        return (row or math.inf) <= LONGEST_ROW and all(facts.prove(*within(*p)) for p in pairs)

    def _points(self, group: Group) -> int:
        if group.products:
            return self._origins.count(group.products[0].results[0])
        return self._sizes.peek(product(group.roots.values()))

    def _is_read(self, value: SSAValue, group: Group, anchor: Anchor) -> bool:
        """Whether `group` takes `value` from memory. That may add a write to an earlier kernel."""
        if value in self.in_memory:
            return True
        origin, writer = self._origins[value], self.writers.get(value)
        if origin.is_scores:
            return False
        must = isinstance(value.owner, CombiningOp) or value in self._forced
        if writer is None and (must or not _is_free(value)):
            if (
                value is anchor.value
                and anchor.combines is None
                and not isinstance(value.owner, CombiningOp)
            ):
                return False
            source = self._better_source(value, origin, group)
            if source is not None and source is not group and source.number < group.number:
                writer = self._write_in(source, value)
        if writer is not None and writer.number < group.number:
            return must or origin.reduction is not None or self._origins.costs_more(value, 1)
        if must and isinstance(value.owner, CombiningOp):
            raise Refused("it needs a reduction that a later kernel computes")
        return False

    def _better_source(self, value: SSAValue, origin: Origin, group: Group) -> Group | None:
        """The kernel that should write `value` for others, if one should."""
        if origin.reduction is not None:
            result = origin.reduction.results[0]
            if self._origins.outgrows_its_product(value) or self._origins.follows_a_better_one(
                value
            ):
                return None
            if self._origins.count(value) <= self._origins.count(result):
                # A reduction's epilogue is computed once, beside it, and not by every reader.
                return self._holders[result][0]
            # So is a norm that is stored anyway, and whose rows are read but once there.
            norm = self._holders[result][0]
            due = value in self.wanted and self._directions.keeps_rows(norm)
            if due and value not in self._holders and self._origins.costs_more(value, 1):
                return norm
        if value in self._holders and self._origins.costs_more(value, 2 - (value in self.wanted)):
            return self._holders[value][0]
        return None

    def _write_in(self, group: Group, value: SSAValue) -> Group | None:
        anchor = self.wanted.get(value) or Anchor(value)
        try:
            if isinstance(value.owner, CombiningOp):
                # Even a closed kernel has not been built yet.
                self._join(anchor, Embedding(next(iter(group.has[value]))), group)
            else:
                self._join_through(self._contacts(anchor), anchor, group)
        except Refused:
            return None
        return group
