"""nvFuser's ways to walk a definition's values and axes."""

import copy
import pickle

import numpy as np
import pytest

from fusermlir import (
    DataType,
    FusionDefinition,
    FusionError,
    MemoryType,
    Merge,
    ParallelType,
    Split,
)
from fusermlir.runtime import load


def extents(axes):
    return [axis.extent() for axis in axes]


def test_values_lead_to_their_ops_and_back():
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1, 8]), fd.define_scalar(dtype=DataType.Float)
        two = fd.define_scalar(2.0)
        y = fd.ops.mul(x, scale)
        variance, mean = fd.ops.var_mean(y, [1])
        z = fd.ops.cat([y, x], 0)
        for output in (z, mean, fd.ops.pow(variance, two)):
            fd.add_output(output)
        before = repr(fd)
        assert [x.is_tensor(), scale.is_tensor()] == [True, False]
        assert [x.is_symbolic(), scale.is_symbolic(), two.is_symbolic()] == [True, True, False]
        assert x.definition() is None and two.definition() is None and z.uses() == []
        assert y.definition().input(0) is x and y.definition().input(1) is scale
        assert x.uses() == [y.definition(), z.definition()]
        assert mean.definition() == variance.definition() and mean.definition().output(1) is mean
        assert list(map(id, fd.fusion.inputs())) == [id(x), id(scale)]
        assert list(map(id, fd.fusion.outputs()[:2])) == [id(z), id(mean)]
        assert [value.is_tensor() for value in fd.fusion.vals()].count(True) == 6
        assert repr(fd) == before


def test_loop_axes_know_the_splits_and_merges_that_made_them():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 6, 50])
        total = fd.ops.sum(x, [2])
        fd.add_output(total)
        rows, columns, reduced = logical = total.get_logical_domain()
        assert total.get_loop_domain() == total.get_root_domain() == logical
        assert not total.has_root() and rows.definition() is None
        assert [axis.is_reduction() for axis in logical] == [False, False, True]
        assert rows.extent().is_symbolic() and extents(logical) == [x.size(0), 6, 50]
        assert rows != x.axis(0) and rows.extent() == x.axis(0).extent()
        total.split(2, 16)
        total.merge(0)
    merged, outer, inner = total.get_loop_domain()
    assert total.get_logical_domain() == logical
    assert isinstance(merge := merged.definition(), Merge)
    assert (merge.outer(), merge.inner(), merge.output(0)) == (rows, columns, merged)
    assert isinstance(split := outer.definition(), Split) and split == inner.definition()
    assert (split.input(0), split.outer(), split.inner()) == (reduced, outer, inner)
    assert extents([outer, inner]) == [4, 16] and int(inner.extent()) == 16
    with pytest.raises(FusionError, match="only when the fusion runs"):
        int(merged.extent())
    partial = total.rfactor([1])
    assert [axis.is_reduction() for axis in partial.get_logical_domain()] == [False, True, False]
    assert [axis.is_reduction() for axis in total.get_logical_domain()] == [False, True]
    assert extents(total.cache_before().get_logical_domain())[1:] == [16]
    assert len(total.get_logical_domain()) == 1


def test_an_axis_is_bound_wherever_it_has_moved_to():
    with FusionDefinition() as fd:
        y = -fd.define_tensor([-1, 32])
        rows, columns = y.get_loop_domain()
        fd.add_output(y)
    y.split(0, 2, inner_split=False)
    columns.parallelize(ParallelType.block_x)
    assert fd.sched.to_string(y).endswith("i1 block_x]") and y.axis(0).extent() == 2
    with pytest.raises(FusionError, match="not among the loop axes"):
        rows.parallelize(ParallelType.grid_x)


@pytest.mark.parametrize(
    ("before", "after", "made_by"),
    [
        ([4, 8], [32], [Merge]),
        ([3, 32], [3, 4, 8], [None, Split, Split]),
        ([4, 6, 5], [8, 3, 1, 5], [Split, Split, None, None]),
        ([1, 6], [6], [Merge]),
        ([-1, 8], [-1, 2], [Split, Split]),
        ([], [1], [None]),
    ],
)
def test_a_reshape_has_its_sources_axes_as_root(before, after, made_by):
    with FusionDefinition() as fd:
        x = fd.define_tensor(before)
        y = fd.ops.reshape(x, after)
        assert y.has_root() and not x.has_root()
        assert extents(y.get_root_domain()) == extents(x.get_logical_domain())
        logical = y.get_logical_domain()
        assert extents(logical) == list(y.shape()) and logical == y.get_loop_domain()
    assert [axis.definition() and type(axis.definition()) for axis in logical] == made_by
    if made_by == [Merge]:
        merge = logical[0].definition()
        assert [merge.outer(), merge.inner()] == y.get_root_domain()


def test_a_bounded_transform_stops_at_its_bounds_and_its_position(device):
    with FusionDefinition() as fd:
        a = fd.ops.sin(fd.define_tensor([4, 64]))
        b = fd.ops.cos(a)
        c = fd.ops.exp(b)
        fd.add_output(d := -c)
    c.split(1, 8)
    c.split(0, 2)
    c.axis(0).parallelize(ParallelType.unroll)
    fd.sched.bounded_transform_backward(c, 2, [a])
    assert [extents(t.get_loop_domain()) for t in (a, b, d)] == [[4, 64], [2, 2, 64], [4, 64]]
    assert "unroll" not in fd.sched.to_string(b)
    fd.sched.bounded_transform_backward(c, -1, [a], propagate_parallel_type=True)
    assert extents(b.get_loop_domain()) == [2, 2, 8, 8] and "unroll" in fd.sched.to_string(b)
    fd.manual_validate([np.linspace(0, 3, 256, dtype=np.float32).reshape(4, 64)], device=device)


def tiled_transpose(change):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], name="x")
        fd.add_output(y := fd.ops.permute(x, [1, 0]))
        tile = x.cache_after()
        tile.set_memory_type(MemoryType.shared)
        y.split(1, 32)
        y.split(0, 32)
        y.reorder({1: 2})
        y.merge(0)
        fd.sched.transform_like(y)
        tile.reorder({1: 2})
        change(tile)
        for tensor in (tile, y):
            tensor.merge(1)
            tensor.split(1, 96)  # which leaves a tail
            tensor.axis(0).parallelize(ParallelType.grid_x)
            tensor.axis(2).parallelize(ParallelType.block_x)
    return fd


def swizzled_columns(tile):
    tile.swizzle(2, 1)
    tile.set_allocation_domain([tile.axis(n) for n in (0, 2, 1)], True)


LAYOUTS = {
    "rows": lambda tile: tile.set_allocation_domain(tile.get_loop_domain(), True),
    "columns": lambda tile: tile.set_allocation_domain([tile.axis(n) for n in (0, 2, 1)], True),
    "logical": lambda tile: tile.set_allocation_domain(tile.get_logical_domain(), True),
    "swizzled": lambda tile: tile.swizzle(1, 2),
    "swizzled columns": swizzled_columns,
}
X = np.arange(70 * 45, dtype=np.float32).reshape(70, 45)


def test_each_layout_of_a_tile_gives_other_code_and_the_same_answer(device):
    sources = set()
    for name, change in LAYOUTS.items():
        fd = tiled_transpose(change)
        program = fd.compile([X])
        np.testing.assert_array_equal(fd.manual_execute([X], device=device)[0], X.T)
        assert ("fiter.swizzle" in program.ir("iter")) == ("swizzled" in name)
        assert program.kernels[0].shared_bytes <= 96 * 11 * 4
        assert load(program.ir("tensor")).cuda == program.cuda
        for duplicate in (copy.copy(fd), pickle.loads(pickle.dumps(fd))):
            assert duplicate.compile([X]).ir("iter") == program.ir("iter")
        sources.add(program.cuda)
    assert len(sources) == len(LAYOUTS) - 1  # within a tile, the logical order is that of rows


@pytest.mark.parametrize("memory", [MemoryType.shared, MemoryType.global_])
@pytest.mark.parametrize("order", [(2, 1, 0), (1, 0, 2)])
@pytest.mark.parametrize("shared_loops", [0, 1, 2])
def test_a_layout_holds_whatever_is_not_inlined(memory, order, shared_loops, device):
    with FusionDefinition() as fd:
        y = fd.ops.sum(fd.define_tensor([5, 3, 6, 4]), [3])
        fd.add_output(z := -y)
    y.set_allocation_domain([y.axis(n) for n in order], True)
    y.set_memory_type(memory)
    z.split(0, 2)
    z.split(3, 4)
    fd.sched.transform_like(z)
    fd.sched.inline_at(z, shared_loops)
    x = np.arange(360, dtype=np.float32).reshape(5, 3, 6, 4)
    assert "fschedule.layout" in fd.compile([x]).ir("tensor")
    np.testing.assert_array_equal(fd.manual_execute([x], device=device)[0], -x.sum(3))


def test_a_wrong_layout_is_refused():
    with pytest.raises(FusionError, match="do not meet each of its elements once"):
        tiled_transpose(lambda tile: tile.set_allocation_domain(tile.get_loop_domain()[1:], True))
    with pytest.raises(FusionError, match="needs another axis"):
        tiled_transpose(lambda tile: tile.swizzle(1, 1))
    with pytest.raises(FusionError, match="shares a part of an axis that is swizzled"):
        tiled_transpose(lambda tile: tile.swizzle(1, 0)).compile([X])
    with FusionDefinition() as fd:
        x = fd.define_tensor([6, 6])
        fd.add_output(z := -(y := fd.ops.sin(x)))
    for tensor in (x, z):
        with pytest.raises(FusionError, match="cache it first"):
            tensor.swizzle(0, 1)
    with pytest.raises(FusionError, match="is none of its axes"):
        y.set_allocation_domain(x.get_loop_domain(), True)
    y.set_memory_type(MemoryType.shared)
    y.swizzle(0, 1)
    with pytest.raises(FusionError, match="power of two, got 6"):
        fd.compile([X[:6, :6]])


@pytest.mark.parametrize("is_output_first", [False, True])
def test_an_outputs_allocation_domain_gives_its_strides_and_is_no_schedule(is_output_first, device):
    with FusionDefinition() as fd:
        y = fd.ops.sum(fd.define_tensor([-1] * 4), [1])
        if is_output_first:
            fd.add_output(y)
        a, reduced, b, c = y.get_logical_domain()
        y.set_allocation_domain([b, c, reduced, a], True)
        if not is_output_first:
            fd.add_output(y)
    scope = {"FusionDefinition": FusionDefinition}
    exec(repr(fd), scope)
    with FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    x = np.ones((2, 3, 4, 5), np.float32)
    for definition in (fd, again, copy.deepcopy(fd)):
        (result,) = definition.execute([x], device=device)
        assert result.strides == (4, 40, 8) and (result == 3).all()
    assert fd.compile([x]).kernels[0].scheduler != "hand"
