"""A schedule that is illegal or inexpressible is refused with the tensor, the axis and why."""

from types import SimpleNamespace

import numpy as np
import pytest

from fusermlir import (
    DataType,
    FusionCache,
    FusionDefinition,
    FusionError,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
)

P = ParallelType
X = np.random.default_rng(0).integers(-9, 10, (6, 40)).astype(np.float32)


def centred(shape=(6, 40)):
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape, name="x")
        held = fd.ops.neg(x, name="held")
        total = fd.ops.sum(held, [1], keepdim=True, name="total")
        y = fd.ops.sub(held, total, name="y")
        fd.add_output(y)
    return SimpleNamespace(fd=fd, sched=fd.sched, x=x, held=held, total=total, y=y)


def bind(tensor, *kinds):
    for axis, kind in enumerate(kinds):
        tensor.axis(axis).parallelize(kind)


AT_ONCE = {
    "split: y, axis 2: it has 2 loop axes": lambda t: t.y.split(2, 4),
    "y, axis 0: the factor must be from 1": lambda t: t.y.split(0, 0),
    "y, axis 2: it has 2 loop axes": lambda t: t.y.merge(1),
    "y, axis 1: it cannot be merged with itself": lambda t: t.y.merge(1, -1),
    "total, axis 0: only one of it and axis 1 is reduced": lambda t: t.total.merge(0),
    "y: .* names an axis or a place twice": lambda t: t.y.reorder({0: 1, 1: 1}),
    "y, axis 0: it is already grid_x": lambda t: (bind(t.y, P.grid_x), t.y.split(0, 2)),
    "y, axis 1: axis 0 is already block_x": lambda t: bind(t.y, P.block_x, P.block_x),
    "y, axis 0: ParallelType.stream is not supported": lambda t: bind(t.y, P.stream),
    "total, axis 0: it is not reduced": lambda t: t.total.rfactor([0]),
    "total: .* leave at least one": lambda t: t.total.rfactor([1]),
    "x: this kernel does not compute it": lambda t: t.x.cache_before(),
    "y: it is an output": lambda t: t.y.cache_after(),
    "y: tma only loads": lambda t: t.y.cache_before(LoadStoreOpType.tma),
    "y: inputs and outputs are in global": lambda t: t.y.set_memory_type(MemoryType.shared),
    "held: MemoryType.tensor is not": lambda t: t.held.set_memory_type(MemoryType.tensor),
    "total, axis 0: like y, it would mix": lambda t: (t.y.merge(0), t.sched.transform_like(t.y)),
    "y: position 3 is not among": lambda t: t.sched.inline_at(t.y, 3),
}


@pytest.mark.parametrize("complaint", AT_ONCE)
def test_refused_at_the_call(complaint):
    t = centred()
    with pytest.raises(FusionError, match=complaint):
        AT_ONCE[complaint](t)


def test_a_refused_call_changes_nothing_and_names_its_line():
    t = centred()
    t.y.merge(0)
    with pytest.raises(FusionError, match=r"\(at .*test_refusals\.py:\d+\)"):
        t.sched.transform_like(t.y)
    assert t.sched.to_string(t.held) == "held[i0, i1]"
    np.testing.assert_array_equal(t.fd.manual_execute([X], device="sim")[0], X.sum(1)[:, None] - X)


def everywhere(t, *kinds):
    bind(t.y, *kinds)
    t.sched.parallelize_like(t.y)


def partial_across_blocks(t):
    t.total.split(1, 4)
    bind(t.total.rfactor([1]), P.serial, P.grid_x)


def oversized_block(t):
    t.y.split(1, 512)
    bind(t.y, P.block_y, P.serial, P.block_x)


def oversized_tile(t):
    t.held.split(1, 100_000)
    t.held.set_memory_type(MemoryType.shared)


def two_tiles(t):
    for tensor in (t.x.cache_after(), t.held):
        tensor.split(1, 6000)
        tensor.set_memory_type(MemoryType.shared)


def different_threads(t):
    bind(t.held, P.block_x)
    bind(t.y, P.serial, P.block_x)


WHEN_COMPILED = {
    "held: .* along axis block_x.*only its own registers": different_threads,
    "held: .* along axis grid_x, but blocks cannot exchange": lambda t: bind(t.held, P.grid_x),
    "held: its loop col .* depends on block_x": lambda t: bind(t.y, P.serial, P.block_x),
    "held: shared memory cannot hold 600000 .* axis col_inner": oversized_tile,
    "needs 288000 bytes of shared memory, .* largest buffer is %x_cache": two_tiles,
    "total, axis 1: blocks cannot wait": lambda t: everywhere(t, P.serial, P.grid_x),
    "total_partial, axis 1: only the last step": partial_across_blocks,
    "y, axis 2: a block of 512 x 6 x 1 has more": oversized_block,
    "y, axis 0: only the innermost loop": lambda t: bind(t.y, P.vectorize),
    "held, axis 1: cannot inline: .* need all of it": lambda t: t.sched.inline_at(t.y, 2),
}


@pytest.mark.parametrize("complaint", WHEN_COMPILED)
def test_refused_when_compiled(complaint):
    t = centred()
    WHEN_COMPILED[complaint](t)
    with pytest.raises(FusionError, match=complaint):
        t.fd.compile([X])


def test_best_effort_settles_for_less():
    t = centred()
    t.sched.inline_at(t.y, 2, best_effort=True)
    t.fd.manual_validate([X], device="sim")


def test_sizes_that_vary():
    t = centred((-1, -1))
    t.sched.inline_most()
    with pytest.raises(FusionError, match=r"held, axis 1: registers cannot hold .* n1, varies"):
        t.fd.compile([X])
    everywhere(t, P.grid_x, P.unroll)
    with pytest.raises(FusionError, match=r"axis 1: its extent is n1, but to unroll"):
        t.fd.compile([X])
    everywhere(t, P.grid_x, P.block_x)
    t.fd.manual_validate([X], device="sim")
    with pytest.raises(FusionError, match=r"axis 1: its extent is 1025, but block.x ends at 1024"):
        t.fd.manual_execute([np.ones((2, 1025), np.float32)], device="sim")
    everywhere(t, P.grid_x, P.serial)
    t.held.set_memory_type(MemoryType.shared)
    for columns in (40, 9, 70):
        t.fd.manual_validate([np.resize(X, (3, columns))], device="sim")


@pytest.mark.parametrize(
    ("complaint", "change"),
    [
        ("axis 1: a scan by hand runs in one thread", lambda y: bind(y, P.serial, P.block_x)),
        ("axis 1: a scan must meet its elements in", lambda y: (y.split(1, 4), y.reorder({1: 2}))),
        ("axis 0: it mixes the axis that is scanned", lambda y: y.merge(0)),
    ],
)
def test_scans(complaint, change):
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.cumsum(fd.define_tensor([6, 40]), 1, name="y"))
        change(y)
    with pytest.raises(FusionError, match=f"y, {complaint}"):
        fd.compile([X])


def test_blocks_past_the_end_would_leave_no_partial_result():
    with FusionDefinition() as fd:
        fd.add_output(total := fd.ops.sum(fd.define_tensor([6, 40]), [1], name="total"))
        total.split(1, 16)
        total.merge(1)
        bind(total, P.serial, P.grid_x)
    with pytest.raises(FusionError, match=r"total, axis 1: .* both halves of a split"):
        fd.compile([X])


def test_complex_numbers():
    with FusionDefinition() as fd:
        fd.add_output(y := -fd.define_tensor([4], dtype=DataType.ComplexFloat))
    with pytest.raises(FusionError, match="complex numbers cannot be scheduled by hand"):
        y.split(0, 2)


def test_wrong_arguments():
    t = centred()
    with pytest.raises(FusionError, match="belongs to another fusion"):
        t.sched.transform_like(centred().y)
    with pytest.raises(TypeError, match="expected a ParallelType"):
        t.y.axis(0).parallelize("grid_x")
    with pytest.raises(TypeError, match="constant integer"):
        t.y.split(0, 2.0)
    with pytest.raises(FusionError, match="heuristic_params"):
        t.fd.manual_execute([X], object())


def test_a_cache_of_fusions_does_not_pass_a_schedule_on(monkeypatch):
    monkeypatch.setattr(FusionCache, "current", FusionCache())
    scheduled, plain = centred(), centred()
    everywhere(scheduled, P.grid_x)
    scheduled.fd.evaluate([X])
    assert scheduled.fd.compile([X]).kernels[0].scheduler == "hand"
    assert plain.fd.compile([X]).kernels[0].scheduler != "hand"
