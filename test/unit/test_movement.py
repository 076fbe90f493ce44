"""Data movement is only an index map: it costs no kernel, no extra read and no narrower access."""

import itertools
from collections import Counter

import numpy as np
import pytest
from support.built import (
    accesses,
    arrays,
    checked,
    compiled,
    floats,
    fuse,
    halves,
    part,
    rotated,
    stores,
)

from fusermlir import DataType, FusionDefinition, FusionError
from fusermlir.fuzz import Input, check
from fusermlir.simulator.memories import Global, Shared

both_ways = pytest.mark.parametrize("static", [True, False], ids=["static", "run-time"])


def widths(program):
    return {access.width for access in (*accesses(program), *stores(program))}


@both_ways
def test_movement_before_between_and_after_reductions(static, device):
    def fusion(ops, x):
        before = ops.pad(part(ops, x, 1, 1, 40, 3), [2, -1], 0.5)
        centred = before - ops.mean(before, [1], keepdim=True)
        between = centred + ops.pad(centred, [1, -1]) + ops.iota(centred.size(1))
        scaled = between / ops.max(ops.abs(between), [1], keepdim=True)
        after = ops.permute(ops.reshape(scaled, [x.size(0), 2, 7]), [0, 2, 1])
        return after + ops.full([7, 2], 3.0, DataType.Float)

    assert len(checked(fusion, floats(9, 41), static=static, device=device).kernels) == 1


def test_offsets_and_widths_that_change_between_calls(device):
    def fusion(ops, x, start, width, rows):
        padded = ops.pad(part(ops, x, 0, start, x.size(0), 2), [width, -1], 7.0)
        return ops.reshape(ops.cat([padded, padded], 0), [rows, -1])

    x = np.arange(40, dtype=np.float32)
    fd = fuse(fusion, [x, 0, 0, 0], static=False)
    for start, width in [(0, 1), (3, 8), (8, -2), (37, 0), (40, 2)]:
        piece = np.pad(x[start::2], (8, 0), constant_values=7)[8 - width : -1]
        (got,) = fd.execute([x, start, width, 2], device=device)
        np.testing.assert_array_equal(got, [piece, piece])


def test_an_axis_that_turns_out_to_be_one_or_zero(device):
    def fusion(ops, x, y, end):
        cut = part(ops, x, 0, 2, end)
        return ops.pad(cut, [1, 1], 9.0), ops.sum(cut, [0]), y + ops.pad(cut, [0, 3 - end], 5.0)

    x, y = np.arange(6, dtype=np.float32), np.zeros(4, np.float32)
    fd = fuse(fusion, [x, y, 0], static=False)
    for end, expected in [(2, ([9, 9], 0, [5] * 4)), (3, ([9, 2, 9], 2, [2] * 4))]:
        assert tuple(got.tolist() for got in fd.execute([x, y, end], device=device)) == expected


def test_an_expanded_input_binds_its_logical_extents(device):
    x = np.broadcast_to(np.float32([[1], [2]]), (2, 5))
    fd = fuse(lambda ops, x: ops.pad(ops.reshape(x, [-1]), [1, 0]) * x.size(1), [x], static=False)
    assert fd.execute([x], device=device)[0].tolist() == [0] + [5] * 5 + [10] * 5


@both_ways
def test_an_odd_offset_narrows_only_its_own_load(static, device):
    def fusion(ops, x):
        return part(ops, x, 1, 8, 264) - part(ops, x, 1, 3, 259)

    program = checked(fusion, floats(30, 264), static=static, device=device)
    assert {load.index: load.width for load in accesses(program)} == {
        "[row, col + 8]": 4,
        "[row, col + 3]": 1,
    }
    assert [store.width for store in stores(program)] == [4]


def test_a_run_time_offset_is_as_wide_as_its_alignment(device):
    fd = fuse(lambda ops, x, at: -part(ops, x, 0, at, at + 256), [floats(512), 0])
    for start, width in [(8, 4), (3, 1), (6, 2), (16, 4)]:
        check(fd, [floats(512), start], device=device)
        assert accesses(fd.compile(arrays([floats(512), start])))[0].width == width


@both_ways
def test_thin_pieces_on_an_outer_axis_keep_their_16_bytes(static, device):
    def fusion(ops, *pieces):
        packed = ops.permute(ops.cat(pieces, 1), [2, 0, 1, 3])
        return ops.reshape(packed, [packed.size(0), -1])

    pieces = [halves(2, n, 37, 16) for n in (3, 1, 1)]
    program = checked(fusion, *pieces, static=static, device=device)
    assert (len(program.kernels), widths(program)) == (1, {8})


@both_ways
def test_axes_that_are_wide_only_together(static):
    program = compiled(lambda ops, x: ops.sum(x, [0, 2, 3]), halves(64, 256, 28, 28), static=static)
    assert accesses(program)[0].width == 8


@both_ways
def test_a_cat_reads_only_the_piece_that_it_needs(static, monkeypatch):
    read, inspect = Counter(), Global._inspect

    def counting(memory, site, places, *rest):
        read[memory.name] += places.elements.size
        inspect(memory, site, places, *rest)

    monkeypatch.setattr(Global, "_inspect", counting)
    pieces = [floats(6, n) for n in (8, 24, 16)]
    checked(lambda ops, *xs: ops.cat([ops.exp(x) for x in xs], 1), *pieces, static=static)
    assert sorted(read.values()) == [6 * 8, 6 * 16, 6 * 24, 6 * 48]


@both_ways
def test_slices_that_are_put_together_again_cancel(static, device):
    def again(ops, x):
        ends = (0, 3, 8, x.size(1))
        return ops.cat([part(ops, x, 1, *pair) for pair in itertools.pairwise(ends)], 1)

    assert checked(again, floats(5, 16), static=static, device=device).kernels == []
    program = checked(lambda ops, x: again(ops, -x), floats(5, 16), static=static, device=device)
    assert [load[:3] for load in accesses(program)] == [("in0", "[row, col]", 4)]


def test_a_slice_of_a_run_time_length_keeps_its_wide_loads():
    def fusion(ops, x, first, second, length):
        return part(ops, x, 1, first, first + length) - part(ops, x, 1, second, second + length)

    program = checked(fusion, floats(6, 264), 8, 3, 256, static=False)
    assert sorted(load.width for load in accesses(program)) == [1, 4]


def test_a_transpose_that_is_flattened_is_wide_on_both_sides():
    def fusion(ops, x):
        return ops.reshape(ops.permute(x, [1, 0]), [-1])

    assert widths(compiled(fusion, floats(96, 128), static=False)) == {4}


@both_ways
def test_a_pad_that_is_cut_off_again_cancels(static):
    def fusion(ops, x):
        padded = ops.pad(x, [3, 2], 1.0)
        return ops.pad(padded, [-3, -2]), part(ops, padded, 1, 4, x.size(1) + 3, 2)

    assert checked(fusion, floats(4, 16), static=static).kernels == []
    for start, end in (2, 19), (3, 20):  # one element of the fill is left
        checked(
            lambda ops, x, a=start, b=end: part(ops, ops.pad(x, [3, 2]), 1, a, b), floats(4, 16)
        )


@both_ways
def test_views_of_an_input_launch_nothing(static, device):
    def fusion(ops, x, unused):
        stepped = ops.permute(part(ops, x, 2, 1, 8, 2), [2, 0, 1])
        wide = ops.broadcast_in_dim(x, [5, *x.shape()], [1, 2, 3])
        return x, x, stepped, ops.reshape(x, [-1, 4]), wide, ops.pad(x, [-1, -2])

    assert checked(fusion, floats(2, 3, 8), floats(4), static=static, device=device).kernels == []


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[1:], ids=str)
@pytest.mark.parametrize("shape", [(40, 24, 72), (67, 3, 35), (2, 130, 5)], ids=str)
def test_any_permutation_with_work_on_both_sides(order, shape, device):
    def fusion(ops, x, y):
        return ops.stride_order(ops.relu(y + ops.permute(-x, list(order))), [2, 1, 0])

    other = floats(*(shape[axis] for axis in order))
    program = checked(fusion, floats(*shape), other, device=device)
    assert len(program.kernels) == 1
    if shape == (40, 24, 72):
        assert widths(program) == {4}
        assert (program.kernels[0].scheduler == "transpose") == (order[-1] != 2)


@both_ways
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)], ids=str)
def test_outputs_follow_the_layout_of_the_inputs(order, static, device):
    def fusion(ops, x, bias):
        groups = ops.rms_norm(ops.reshape(x, [x.size(0), 2, -1]))
        asked = ops.stride_order(x * 2.0, [3, 2, 1, 0])
        return bias + x, ops.reshape(groups, x.shape()) + bias, ops.cat([x, x], 1), asked

    inputs = arrays([floats(3, 8, 5, 6, order=order), floats(8, 1, 1)])
    *following, asked = fuse(fusion, inputs, static).execute(inputs, device=device)
    assert [tuple(np.argsort(y.strides)[::-1]) for y in following] == [order] * 3
    assert asked.flags.c_contiguous


@both_ways
def test_outputs_of_different_shapes_share_a_kernel(static, device):
    def fusion(ops, x, bias):
        y = ops.tanh(x)
        return y, ops.reshape(-y, [-1]), part(ops, y, 1, 4, 12) * 2.0, ops.sum(y, [1]), bias + y

    program = checked(fusion, floats(12, 32), floats(32), static=static, device=device)
    assert len(program.kernels) == 1
    assert [load.buffer for load in accesses(program)].count("in0") == 1


@both_ways
@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
def test_a_row_norm_and_a_rotary_embedding_are_one_kernel(norm, static, device):
    def fusion(ops, x, weight, cos, sin):
        y = getattr(ops, norm)(ops.cast(x, DataType.Float), weight=weight)
        return ops.cast(y * cos + rotated(ops, y) * sin, DataType.Half)

    inputs = halves(3, 10, 64), halves(64), halves(10, 64), halves(10, 64, coarse=True)
    program = checked(fusion, *inputs, static=static, device=device)
    assert (len(program.kernels), widths(program)) == (1, {8})


SHIFTS = {
    "pad": lambda ops, x: ops.pad(x, [1, -1]),
    "roll": lambda ops, x: ops.cat([part(ops, x, 0, 1, x.size(0)), part(ops, x, 0, 0, 1)], 0),
}


@both_ways
@pytest.mark.parametrize("shift", SHIFTS)
def test_thirty_rounds_of_a_stencil_do_not_double_each_time(shift, static, device):
    def fusion(ops, x):
        for _ in range(30):
            x = x + SHIFTS[shift](ops, x)
        return x

    program = checked(fusion, Input(DataType.Int, (100,)), static=static, device=device)
    assert len(program.kernels) <= 6
    assert program.ir("iter").count("\n") < 30 * 60


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda ops, x, y: ops.reshape(x, [5, 5]), r"reshape.*\[4, 6\].*24.*\[5, 5\].*25"),
        (lambda ops, x, y: ops.pad(x, [-4, -3]), r"pad.*extent 6.*extent -1"),
        (lambda ops, x, y: ops.pad(x, [2**62, 0]), r"pad.*\[4, 4611686018427387910\].*too many"),
        (lambda ops, x, y: ops.cat([x, y], 1), r"cat.*(4.*3|3.*4)"),
    ],
)
@both_ways
def test_an_impossible_size_names_the_op_the_sizes_and_the_line(build, complaint, static):
    inputs = arrays([floats(4, 6), floats(3, 6)])
    with pytest.raises(FusionError, match=complaint) as raised:
        fuse(build, inputs, static).execute(inputs, device="sim")
    assert f"test_movement.py:{build.__code__.co_firstlineno}" in str(raised.value)


SOURCES = {
    "a constant": lambda ops, x: ops.full([4], 2.0, DataType.Float),
    "an expanded axis": lambda ops, x: ops.expand(x, [4]),
    "one element": lambda ops, x: x,
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_bad_index_faults_though_the_value_ignores_it(source):
    inputs = [np.float32([2]), np.array([0, -1, 0])]
    fd = fuse(lambda ops, x, at: ops.gather(SOURCES[source](ops, x), at, 0), inputs)
    assert fd.execute(inputs, device="sim")[0].tolist() == [2, 2, 2]
    with pytest.raises(FusionError, match="out of range"):
        fd.execute([inputs[0], np.array([0, 4, 0])], device="sim")


@both_ways
@pytest.mark.parametrize("axis", [0, 1])
def test_a_cat_of_many_pieces(axis, static, device):
    pieces = [floats(*[3, 1 + n % 4][:: 1 if axis else -1]) for n in range(35 if static else 13)]
    checked(lambda ops, *xs: -ops.cat(xs, axis), *pieces, static=static, device=device)


def test_outputs_that_were_computed_apart_do_not_share_memory():
    with FusionDefinition() as fd:
        x = fd.define_tensor([8, 8])
        for _ in range(2):
            fd.add_output(x + 1.0)
            fd.add_output(fd.ops.full([4], 0.0, DataType.Float))
        fd.add_output(x * 1.0)
    (given,) = arrays([floats(8, 8)])
    for a, b in itertools.combinations([given, *fd.execute([given], device="sim")], 2):
        assert not np.shares_memory(a, b)


@pytest.mark.parametrize(
    ("dtype", "shape", "ways"),
    [
        (DataType.Half, (128, 256), 1),
        (DataType.Float, (131, 67), 1),
        (DataType.Float, (128, 256), 1),
        (DataType.Double, (128, 256), 1),
        (DataType.Int8, (131, 67), 2),
    ],
)
def test_how_often_a_transpose_meets_one_bank(dtype, shape, ways, monkeypatch):
    locate, most = Shared._locate, [0]

    def watched(self, site, *rest):
        places = locate(self, site, *rest)
        size, count = self.dtype.itemsize, places.lanes.size // site.width
        together = min(32, 128 // (size * site.width))  # the threads that are served at once
        words = set(zip(places.lanes[:count] // together, places.offsets * size // 4, strict=False))
        most.extend(Counter((group, word % 32) for group, word in words).values())
        return places

    monkeypatch.setattr(Shared, "_locate", watched)
    checked(lambda ops, x: ops.stride_order(ops.permute(x, [1, 0]), [1, 0]), Input(dtype, shape))
    assert 1 <= max(most) <= ways
