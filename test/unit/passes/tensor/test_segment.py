"""Common layers take no more kernels, and no more passes over their data, than they must."""

import re
from dataclasses import replace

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
    passes_over,
    rotated,
)

from fusermlir import DataType
from fusermlir.fuzz import Input
from fusermlir.passes.tensor.segment import segmenter
from fusermlir.pipeline import default_passes

both_ways = pytest.mark.parametrize("static", [True, False], ids=["static", "run-time"])


def norm_backward(ops, grad, x, weight):
    scaled = grad * weight
    dx = scaled - x * ops.mean(scaled * x, [2], keepdim=True) - ops.mean(scaled, [2], keepdim=True)
    flat = ops.reshape(dx, [-1, x.size(2)])
    return flat, ops.sum(grad * x, [0, 1]), ops.sum(grad, [0, 1]), ops.sum(flat, [0])


def softmax_backward(ops, grad, y):
    return y * (grad - ops.sum(grad * y, [-1], keepdim=True))


def rotary_backward(ops, grad, cos, sin):
    return grad * cos - rotated(ops, grad * sin)


def group_norm(ops, x, weight):
    groups = ops.reshape(x, [x.size(0), 4, -1])
    variance, mean = ops.var_mean(groups, [2], 0, True)
    scale = ops.rsqrt(variance + 1e-5)
    return ops.reshape((groups - mean) * scale, x.shape()) * weight, mean, scale


def norm_with_its_largest(ops, x):
    y = ops.rms_norm(x)
    return y, ops.max(ops.abs(y))


def product_of_norms(ops, x, y):
    return ops.rms_norm(x) * ops.rms_norm(y)


def cross_entropy(ops, logits, labels):
    counted = ops.ne(labels, 0)
    picked = ops.where(counted, ops.gather(ops.log_softmax(logits), labels, 1), 0.0)
    return -ops.sum(picked) / ops.sum(counted)


def cross_entropy_backward(ops, logits, labels):
    hot = ops.scatter(ops.full(logits.shape(), 0.0, DataType.Float), labels, -1.0, 1)
    return hot - ops.softmax(logits) * ops.sum(hot, [1], keepdim=True)


def split_heads(ops, x, bias):
    thirds = (part(ops, x + bias, 1, 64 * n, 64 * n + 64) for n in range(3))
    return [ops.permute(ops.reshape(y, [x.size(0), 4, 16]), [1, 0, 2]) * 0.5 for y in thirds]


LABELS = Input(DataType.Int, (24, 1), below=256)
# The inputs, of which the first is read once, and the most kernels.
LAYERS = {
    norm_backward: ([floats(3, 24, 256), floats(3, 24, 256, coarse=True), floats(256)], 2),
    softmax_backward: ([floats(24, 256), floats(24, 256, coarse=True)], 1),
    rotary_backward: ([floats(24, 4, 64), floats(4, 64), floats(4, 64, coarse=True)], 1),
    group_norm: ([floats(24, 16, 6, 4), floats(16, 1, 1)], 1),
    norm_with_its_largest: ([floats(24, 256)], 2),
    product_of_norms: ([floats(24, 256), floats(24, 256, coarse=True)], 1),
    cross_entropy: ([floats(24, 256), LABELS], 2),
    cross_entropy_backward: ([floats(24, 256), LABELS], 1),
    split_heads: ([floats(24, 192), floats(192)], 1),
}


@both_ways
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)
def test_a_layer_reads_its_input_once(layer, static, device):
    inputs, most = LAYERS[layer]
    large = [replace(x, shape=tuple(24_000 if n == 24 else n for n in x.shape)) for x in inputs]
    small = checked(layer, *inputs, static=static, device=device)
    for program in (small, compiled(layer, *large, static=static)):
        assert len(program.kernels) <= most
        assert passes_over(program, "in0") == 1


@both_ways
def test_a_group_norm_keeps_wide_loads_with_channels_last(static, device):
    x = floats(2, 16, 6, 4, order=(0, 2, 3, 1))
    program = checked(group_norm, x, floats(16, 1, 1), static=static, device=device)
    assert [load.width for load in accesses(program) if load.buffer == "in0"] == [4]


@pytest.mark.parametrize(("batch", "kernels"), [(2, 1), (64, 2)])
def test_a_costly_table_gets_a_kernel_if_it_is_used_often(batch, kernels):
    def fusion(ops, x, angle):
        return x * ops.cos(angle) + rotated(ops, x) * ops.sin(angle)

    program = compiled(fusion, floats(batch, 1024, 64), floats(1024, 64))
    assert len(program.kernels) == kernels
    assert passes_over(program, "in1") == 1


def test_a_gathered_table_is_laid_out_for_its_reader():
    def fusion(ops, x, table, places):
        bias = ops.reshape(ops.index_select(table, places, 0), [64, 64, 8])
        return ops.softmax(x + ops.permute(bias, [2, 0, 1]), -1)

    program = compiled(fusion, floats(64, 8, 64, 64), floats(99, 8), Input(DataType.Int, (4096,)))
    last = [load for load in accesses(program) if load.kernel == accesses(program)[-1].kernel]
    assert len(program.kernels) == 2
    assert [load.width for load in last] == [4, 4]


def test_rows_that_are_shuffled_and_summed_stay_with_their_norm():
    def fusion(ops, x):
        y = ops.reshape(ops.rms_norm(x), [64, 8, 7, 8, 7, 96])
        windows = ops.reshape(ops.permute(y, [0, 1, 3, 2, 4, 5]), [-1, 96])
        return windows, ops.sum(windows, [0])

    assert passes_over(compiled(fusion, floats(64, 3136, 96)), "in0") == 1


@both_ways
@pytest.mark.parametrize("widths", [[0, 0, 1, 2], [0, 8]], ids=str)
def test_a_padded_norm_reads_once(widths, static):
    def fusion(ops, x):
        return ops.pad(y := ops.rms_norm(x), widths), y

    assert len(compiled(fusion, floats(64, 60, 96), static=static).kernels) == 1


def test_a_shared_scalar_places_no_tensor_in_the_kernel_of_another():
    shapes = [(5000, 768), (768, 2304), (2304,), (3072, 768), (768,)]
    given = [floats(), *(floats(*shape) for shape in shapes)]
    program = compiled(lambda ops, scale, *xs: [x * scale for x in xs], *given)
    assert len({load.kernel for load in accesses(program)}) == len(shapes)


@both_ways
def test_queries_and_fewer_keys_share_their_rotary_tables(static):
    def fusion(ops, query, key, cos):
        return [x * cos + rotated(ops, x) for x in (query, key)]

    given = floats(8, 32, 512, 64), floats(8, 8, 512, 64), floats(512, 64)
    assert len(compiled(fusion, *given, static=static).kernels) == 1


@pytest.mark.parametrize(
    ("length", "schedulers"), [(1024, ["tiles"]), (16384, ["reduction", "reduction"])]
)
def test_a_transposing_write_joins_a_reduction(length, schedulers):
    def fusion(ops, x):
        return ops.stride_order(ops.permute(x, [1, 0]), [1, 0]), ops.sum(x, [1])

    program = compiled(fusion, floats(2048, length))
    assert [kernel.scheduler for kernel in program.kernels] == schedulers


@pytest.mark.parametrize(("count", "passed"), [(1, ""), (8, "f16")])
def test_what_passes_between_kernels_is_narrow_or_nothing(count, passed):
    def fusion(ops, *xs):
        y = ops.cast(ops.cast(sum(xs[1:], xs[0]), DataType.Half), DataType.Float)
        return ops.sum(y, [1]), ops.pad(y, [0, 8])

    program = compiled(fusion, *[halves(512, 1024)] * count, *[floats(512, 1)] * 7)
    assert "".join(re.findall(r"%temp\w* = fuser.alloc : (\w+)", program.ir("iter"))) == passed


def test_a_pooled_result_keeps_out_of_the_kernel_of_its_statistics():
    def fusion(ops, x):
        return part(ops, x - ops.mean(x, [0], keepdim=True), 0, 0, x.size(0), 4)

    assert compiled(fusion, floats(65536, 64)).kernels[-1].grid[0] * 128 * 4 <= 16384 * 64


UNREAD = {
    "an input": lambda ops, y: y,
    "a reduction": lambda ops, y: ops.sum(y, [1], keepdim=True),
    "a product": lambda ops, y: ops.matmul(y, y),
}


@pytest.mark.parametrize("name", UNREAD)
@pytest.mark.parametrize("dtype", [DataType.Float, DataType.Bool], ids=str)
def test_a_piece_that_no_point_asks_for_is_left_out(name, dtype):
    def fusion(ops, x, y):
        pieces = [ops.cast(piece, dtype) for piece in (x, UNREAD[name](ops, y))]
        return part(ops, ops.logical_not(ops.cat(pieces, 1)), 1, 0, 3)

    given = floats(4, 6), floats(4, 4)
    assert {load.buffer for load in accesses(checked(fusion, *given))} == {"in0"}
    fuse(fusion, given).compile(arrays(given), passes=default_passes())  # this verifies the IR


def test_every_later_kernel_says_why_it_is_apart():
    def fusion(ops, x, y):
        return ops.sum(y, [0]), ops.relu(ops.matmul(-x, x))

    program = compiled(fusion, floats(8, 8), floats(5, 7))
    assert [kernel.cut for kernel in program.kernels] == [
        None,
        "it shares no data with the kernels before",
        "it reads the result of matmul",
    ]


@pytest.mark.parametrize(
    "x", [floats(2, 2), floats(5, 4), floats(12, 40), floats(12, 40, order=(1, 0))], ids=str
)
@both_ways
def test_reductions_across_the_result_of_one_along(x, static, device):
    def fusion(ops, x):
        centred = x - ops.sum(x, [0], keepdim=True)
        return ops.sum(ops.softmax(centred, 0), [1]), ops.softmax(centred, 1)

    checked(fusion, x, static=static, device=device)


@pytest.mark.parametrize("name", ["sum", "max", "argmin", "var"])
def test_a_whole_reduction_shares_the_pass_of_one_over_rows(name, device):
    def fusion(ops, x):
        return ops.sum(x, [2]), getattr(ops, name)(x, [0, 2])

    assert passes_over(checked(fusion, floats(5, 3, 40), device=device), "in0") == 1


COPIES = {
    "into another layout": (lambda ops, z, w: ops.stride_order(w, [0, 1]), None),
    "for a second output": (lambda ops, z, w: (z * w, z * w, z * 1.0), None),
    "of a result in place": (lambda ops, z, w: (z * w, z), 0),
    "of an input in place": (lambda ops, z, w: (w, ops.abs(z)), 0),
    "transposed in place": (lambda ops, z, w: ops.permute(z, [1, 0]), 0),
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("dtype", [DataType.ComplexFloat, DataType.ComplexDouble], ids=str)
def test_complex_numbers_are_copied_by_their_parts(name, dtype, device):
    fusion, into = COPIES[name]
    given = Input(dtype, (6, 6), gap=1), Input(dtype, (6, 6), seed=1)
    assert "__global__" in checked(fusion, *given, into=into, device=device).cuda


JOINS = {
    "beside": (lambda ops, rows, y: ops.cat([rows, part(ops, y, 1, 0, 3)], 1), 2),
    "below": (lambda ops, rows, y: ops.cat([y, rows], 0), 1),
    "rolled": (
        lambda ops, rows, y: ops.cat([part(ops, rows, 0, 3, 20), part(ops, rows, 0, 0, 3)], 0),
        1,
    ),
}


@pytest.mark.parametrize("name", JOINS)
def test_normalised_rows_are_written_straight_into_a_cat(name, device, monkeypatch):
    monkeypatch.setattr(segmenter, "SMALL_BYTES", 0)
    join, kernels = JOINS[name]
    inputs = floats(20, 64), floats(20, 64, coarse=True)
    program = checked(lambda ops, x, y: join(ops, ops.softmax(x), y), *inputs, device=device)
    assert passes_over(program, "in0") == 1
    assert len(program.kernels) == kernels


def test_a_small_reduction_runs_ahead_of_the_large_one_that_it_meets(device):
    def fusion(ops, x, row):
        grad = ops.expand(row, x.shape())
        return x * ops.sum(grad * x, [1], keepdim=True) + ops.sum(grad, [1], keepdim=True)

    program = checked(fusion, floats(6, 240), floats(1, 240), device=device)
    assert (len(program.kernels), passes_over(program, "in0")) == (2, 1)


def test_a_row_norm_of_centred_columns(device):
    checked(
        lambda ops, x: ops.layer_norm(x - ops.sum(x, [0], keepdim=True)),
        floats(3, 20),
        device=device,
    )
