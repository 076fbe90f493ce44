"""Addresses by enumeration, for the layouts that algebra does not see through, such as swizzles."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusermlir.analysis.loop.memory_sites import Site
from fusermlir.index import ZERO, Expr, Facts, var

_SAMPLE = 4096
_OWNER = 1 << 40  # sets the shared memories of a cluster's blocks apart

Numbers = NDArray[np.int64]


class _Footprint(NamedTuple):
    starts: Numbers
    threads: Numbers  # who touches each, as one number for all the ids that matter
    size: int


def counted_apart(
    a: Site, b: Site, facts: Facts, common: Collection[str], ids: Sequence[str], most: int
) -> bool | None:
    """Whether trying every value of every variable finds no byte that different `ids` share.

    None if there are more than `most`, or if some of those tried cannot occur together.
    """
    ranged = {*facts.extents, *(name for name, _ in a.ranges + b.ranges)}.difference(common)
    alike = set(b.start.terms)
    base, _ = a.start.partition(
        lambda atoms, c: (atoms, c) in alike and not any(x.variables & ranged for x in atoms)
    )
    footprints, exact = [], True
    for site in (a, b):
        site = site._replace(start=site.start - base)
        known = facts.with_ranges(site.ranges)
        needed = site.start.variables | _owner(site, a, b).variables | set(ids)
        exact &= needed <= ranged and not any(known.extents[name].terms for name in needed)
        axes = {}
        for name in sorted(needed):
            low, high = known.bounds(var(name))
            if high - low >= most:
                return None
            axes[name] = int(low), int(high) + 1
        if math.prod(end - start for start, end in axes.values()) > most:
            return None
        values = {name: np.arange(*span) for name, span in axes.items()}
        footprints.append(_footprint(site, _owner(site, a, b), values, {}, ids))
    if not _clash(*footprints):
        return True
    return False if exact else None


def witnessed(a: Site, b: Site, facts: Facts, sizes: Mapping[str, int], ids: Sequence[str]) -> bool:
    """Whether a sample of the threads, at these sizes, shows that different `ids` share a byte.

    The accesses are to global memory.
    """
    footprints = []
    for site in (a, b):
        mentioned = site.start.variables.union(ids, *(c.variables for c in site.guard))
        if mentioned & site.gathered:
            return False
        extents: dict[str, int] = {}
        for name, extent in (*facts.extents.items(), *site.ranges):
            count = extent.evaluate(sizes) if extent.variables <= sizes.keys() else 0
            if count < 1:
                return False
            if name in mentioned:
                extents[name] = count
        footprints.append(_footprint(site, ZERO, _sample(extents, _SAMPLE), sizes, ids))
    return _clash(*footprints)


def _sample(extents: Mapping[str, int], most: int) -> dict[str, Numbers]:
    """The first and the last values of each variable, as many as there is room for."""
    counts = dict(extents)
    while math.prod(counts.values()) > most:
        longest = max(counts, key=counts.__getitem__)
        counts[longest] = (counts[longest] + 1) // 2
    return {name: (np.arange(count) - count // 2) % extents[name] for name, count in counts.items()}


def _owner(site: Site, a: Site, b: Site) -> Expr:
    if site.peer is not None:
        return site.peer
    return var("cx") * int(a.peer is not None or b.peer is not None)


def _footprint(
    site: Site,
    owner: Expr,
    axes: Mapping[str, Numbers],
    fixed: Mapping[str, int],
    ids: Sequence[str],
) -> _Footprint:
    grids = np.meshgrid(*axes.values(), indexing="ij", sparse=True, copy=False)
    values: dict[str, Any] = {**fixed, **dict(zip(axes, grids, strict=True))}
    active = np.ones([len(axis) for axis in axes.values()], bool)
    for condition in site.guard:
        if condition.variables <= values.keys():
            active &= condition.evaluate(values)
    thread = 0
    for name in ids:
        thread = (thread << 16) + values[name]
    start = site.start.evaluate(values) + owner.evaluate(values) * _OWNER
    starts, threads = (np.broadcast_to(x, active.shape)[active] for x in (start, thread))
    return _Footprint(starts, threads, site.size)


def _clash(a: _Footprint, b: _Footprint) -> bool:
    """Whether some byte is in both, for different threads."""
    if not len(a.starts) or not len(b.starts):
        return False
    order = np.argsort(a.starts, kind="stable")
    starts, threads = a.starts[order], a.threads[order]
    first = np.searchsorted(starts, b.starts - a.size, "right")
    last = np.searchsorted(starts, b.starts + b.size, "left") - 1
    met = first <= last
    first, last = first[met], last[met]
    # Those that an access of `b` meets are a run in this order: it must have one thread throughout.
    changes = np.concatenate(([0], np.cumsum(threads[1:] != threads[:-1])))
    return bool(np.any((changes[first] != changes[last]) | (threads[first] != b.threads[met])))
