"""Data movement is only an index map: it costs no kernel, no extra read and no narrower access."""

import numpy as np
import pytest
from support.built import (
    accesses,
    checked,
    compiled,
    floats,
    fuse,
    part,
    stores,
)

from fusermlir import DataType
from fusermlir.fuzz import Input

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
    def fusion(ops, x, y):
        return part(ops, x, 1, 8, 264) - part(ops, y, 1, 3, 259)

    program = checked(fusion, floats(30, 264), floats(30, 264), static=static, device=device)
    assert {load.index: load.width for load in accesses(program)} == {
        "[row, col + 8]": 4,
        "[row, col + 3]": 1,
    }


@pytest.mark.parametrize(("low", "high", "checks"), [(0, 9, False), (-1, 9, True), (0, 10, True)])
def test_an_index_that_is_clamped_into_range_is_not_checked(low, high, checks):
    def fusion(ops, x, index):
        return ops.index_select(x, ops.minimum(ops.maximum(index, low), high), 0)

    program = compiled(fusion, floats(10, 4), Input(DataType.Int, (50,)))
    assert ("fgpu.fault" in program.ir("gpu")) == checks
