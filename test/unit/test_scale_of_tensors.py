"""Tensors past 32-bit indices and past a grid's limits, large updates, and bits that repeat.

Each test also runs on the simulator, with small tensors, which keeps the test itself honest.
"""

import pytest
import torch
from support.built import fuse, part, rotated

from fusermlir import DataType

PERIOD = 251  # a prime, so that an index which wraps at a power of two finds another value


class Machine:
    def __init__(self, device):
        self.device, self.home = device, "cuda" if device == "cuda" else "cpu"

    def size(self, on_a_gpu, simulated):
        return on_a_gpu if self.device == "cuda" else simulated

    def pattern(self, rows, *shape):
        """Bytes that count up to `PERIOD` again and again; `rows` of them, times `shape`."""
        count = rows * torch.Size(shape).numel()
        cycle = torch.arange(PERIOD, dtype=torch.uint8, device=self.home)
        return cycle.repeat(count // PERIOD + 1)[:count].view(rows, *shape)

    def normal(self, *shape):
        generator = torch.Generator(self.home).manual_seed(0)
        return torch.randn(shape, device=self.home, generator=generator)

    def run(self, function, *inputs, into=None):
        return fuse(function, inputs, False, into).execute(list(inputs), device=self.device)


@pytest.fixture
def machine(device):
    yield Machine(device)
    if device == "cuda":
        torch.cuda.empty_cache()


def assert_equal(got, expected):
    """In pieces, since comparing takes several times the memory."""
    assert got.shape == expected.shape
    step = max((1 << 28) * len(got) // got.numel(), 1)
    assert all(map(torch.equal, got.split(step), expected.split(step)))


past_32_bits = pytest.mark.parametrize("bits", [31, 32])


@past_32_bits
def test_a_pointwise_op_and_a_shift_of_very_many_elements(bits, machine):
    x = machine.pattern(machine.size(2**bits, 1024) + 77)
    (got,) = machine.run(lambda ops, x: ops.bitwise_xor(x, ops.pad(x, [3, -3])), x)
    assert_equal(got[:3], x[:3])
    assert_equal(got[3:], x[3:] ^ x[:-3])


@past_32_bits
def test_reductions_of_very_many_elements(bits, machine):
    rows, width = machine.size(2 ** (bits - 12), 16) + 3, 4096
    x = machine.pattern(rows, width)
    x[-1, -5] = 255
    pieces = x.split(1 << 15)
    along = torch.cat([piece.sum(1) for piece in pieces])
    assert_equal(machine.run(lambda ops, x: ops.sum(x, [1]), x)[0], along)
    assert_equal(machine.run(lambda ops, x: ops.sum(x, [0]), x)[0], sum(p.sum(0) for p in pieces))
    total, place = machine.run(lambda ops, x: (ops.sum(x), ops.argmax(x, 0)), x.view(-1))
    assert (total.item(), place.item()) == (along.sum().item(), rows * width - 5)


@past_32_bits
def test_a_norm_and_a_transpose_of_very_many_elements(bits, machine):
    x = machine.pattern(machine.size(2 ** (bits - 7), 64) + 16, 128)
    (got,) = machine.run(lambda ops, x: ops.max(x, [1], keepdim=True) - x, x)
    assert_equal(got, x.amax(1, keepdim=True) - x)
    (got,) = machine.run(lambda ops, x: ops.stride_order(ops.permute(x, [1, 0]), [1, 0]), x)
    assert got.is_contiguous()
    assert_equal(got.T, x)


@past_32_bits
def test_a_few_elements_that_lie_very_far_apart(bits, machine):
    stride = machine.size(2 ** (bits - 2), 64) + 16
    x = machine.pattern(5, stride)[:, :48]
    at = torch.tensor([4, 0, -1], device=machine.home)
    inverted, picked = machine.run(
        lambda ops, x, at: (ops.bitwise_not(x), ops.index_select(x, at, 0)), x, at
    )
    assert_equal(inverted, ~x)
    assert_equal(picked, x[at])


@pytest.mark.parametrize("axis", range(3))
def test_an_axis_longer_than_a_grid_allows_along_y_or_z(axis, machine):
    shape = [2, 3, 4]
    shape[axis] = machine.size(128 * 65536 + 5, 37)
    x = machine.pattern(*shape)
    for summed in range(3):
        (got,) = machine.run(lambda ops, x: ops.sum(x, [summed]), x)  # noqa: B023
        assert_equal(got, x.sum(summed))
    (got,) = machine.run(lambda ops, x: ops.stride_order(ops.permute(x, [2, 1, 0]), [2, 1, 0]), x)
    assert_equal(got, x.permute(2, 1, 0))


UPDATES = {
    "own element": (lambda ops, x: x * 2.0, lambda x: x * 2),
    "transposed": (lambda ops, x: x + ops.permute(x, [1, 0]), lambda x: x + x.T),
    "first row": (lambda ops, x: x - part(ops, x, 0, 0, 1), lambda x: x - x[:1]),
    "rotated": (rotated, lambda x: torch.cat([-x.chunk(2, 1)[1], x.chunk(2, 1)[0]], 1)),
    "rows": (lambda ops, x: x - ops.max(x, [1], keepdim=True), lambda x: x - x.amax(1, True)),
    "columns": (lambda ops, x: x - ops.max(x, [0], keepdim=True), lambda x: x - x.amax(0, True)),
    "whole": (lambda ops, x: x - ops.max(x), lambda x: x - x.max()),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_in_place_of_tens_of_millions_of_elements(name, machine):
    fusion, reference = UPDATES[name]
    x = machine.normal(*[machine.size(7000, 24)] * 2)
    expected = reference(x)
    assert machine.run(fusion, x, into=0) == []
    assert_equal(x, expected)


def norm_backward(ops, x):
    return x - ops.mean(x * x, [1], keepdim=True), ops.sum(x * x, [0])


REPEATED = {
    "whole sum": (lambda ops, x: ops.sum(x), (4096, 4096)),
    "column variance": (lambda ops, x: ops.var_mean(x, [0]), (65536, 256)),
    "softmax in clusters": (lambda ops, x: ops.softmax(x), (128, 131072)),
    "both directions": (norm_backward, (16384, 1024)),
    "scan": (lambda ops, x: ops.cumsum(x, 1), (256, 65536)),
    "narrowed": (lambda ops, x: ops.cast(ops.layer_norm(x), DataType.Half), (16384, 768)),
}


@pytest.mark.parametrize("name", REPEATED)
def test_the_same_bits_on_every_run(name, machine):
    fusion, shape = REPEATED[name]
    x = machine.normal(*machine.size(shape, (6, 40)))
    fd = fuse(fusion, [x])
    first = fd.execute([x], device=machine.device)
    assert all(result.isfinite().all() for result in first)
    for _ in range(machine.size(100, 1)):
        assert all(map(torch.equal, fd.execute([x], device=machine.device), first))
