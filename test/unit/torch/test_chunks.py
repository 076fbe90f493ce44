"""Products that are read in chunks, and cats that are written in pieces."""

import pytest
import torch
import torch.nn.functional as F
from support.products import Case, assert_near_float32, generated, inputs_of
from support.torch_backend import assert_like_eager

from fusermlir.passes.tensor.segment import heavy_cats


def _gate(x, weight, bias=None):
    gate, up = F.linear(x, weight, bias).chunk(2, -1)
    return F.silu(gate) * up


def _gate_and_its_input(x, weight, bias):
    return (y := F.linear(x, weight, bias)), F.glu(y)


def _unbound(x, weight):
    gate, up = (x @ weight).unflatten(-1, (2, -1)).unbind(-2)
    return up * F.gelu(gate)


def _interleaved(x, weight, bias):
    y = F.linear(x, weight, bias)
    return y[..., ::2].sigmoid() * (y[..., 1::2] + 1)


def _interleaved_and_kept(x, weight):
    return (y := F.linear(x, weight)), y[..., ::2] * y[..., 1::2]


def _normed_heads(x, weight, scale):
    q, k, v = F.linear(x, weight).view(2, -1, 3, 2, 64).permute(2, 0, 3, 1, 4)
    return [y.contiguous() for y in (F.rms_norm(q, (64,), scale), F.rms_norm(k, (64,), scale), v)]


def _three_gates(x, weight):
    a, b, c = F.linear(x, weight).chunk(3, 1)
    return a.sigmoid() * b + c


def _side_by_side(x, first, second):
    return torch.cat([F.linear(x, first).relu(), F.linear(x * 2, second)], 1)


# With whether each of their kernels multiplies.
PRODUCTS = {
    "halves": Case(_gate, lambda r: [r(2, 36, 64), r(272, 64), r(272)], [True]),
    "few_rows": Case(_gate, lambda r: [r(3, 128), r(160, 128)], [True]),
    "stored_too": Case(_gate_and_its_input, lambda r: [r(2, 36, 64), r(272, 64), r(272)], [True]),
    "unbound_batches": Case(_unbound, lambda r: [r(2, 40, 32), r(2, 32, 144)], [True]),
    "interleaved": Case(_interleaved, lambda r: [r(2, 36, 64), r(144, 64), r(144)], [True]),
    "interleaved_and_kept": Case(
        _interleaved_and_kept, lambda r: [r(40, 32), r(144, 32)], [True, False]
    ),
    "three_gates": Case(_three_gates, lambda r: [r(40, 32), r(408, 32)], [True, False]),
    "cat": Case(_side_by_side, lambda r: [r(40, 32), r(72, 32), r(24, 32)], [True, True]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_chunks_of_a_product(device, name):
    case = PRODUCTS[name]
    run, kernels = generated(case.function)
    assert_near_float32(run, case.function, inputs_of(case, device))
    assert sorted(map(bool, kernels)) == sorted(case.kernels)


def test_packed_heads_get_a_product_each(device, monkeypatch):
    monkeypatch.setattr("fusermlir.passes.tensor.choose_atoms.chunks._PASSED_ON", 1 << 12)
    run, kernels = generated(_normed_heads)
    case = Case(_normed_heads, lambda r: [r(72, 64), r(384, 64), r(64)])
    assert_near_float32(run, _normed_heads, inputs_of(case, device))
    assert list(map(bool, kernels)) == [True] * 3


def test_a_packed_gate_trains_at_run_time_sizes(randn):
    def layer(x, weight, bias, down):
        gate, up = F.linear(x, weight, bias).chunk(2, -1)
        return F.linear(gate.relu() * up, down)

    run, _ = generated(layer, dynamic=True)
    for rows in (20, 28):
        shapes = (2, rows, 16), (144, 16), (144,), (24, 72)
        inputs = [(randn(*shape).round() / 4).half().requires_grad_() for shape in shapes]
        assert_like_eager(layer, *inputs, run=run, tolerance=4e-3)


def _cell(gates, bias, state):
    enter, forget, new, leave = (gates + bias).chunk(4, -1)
    state = forget.sigmoid() * state + enter.sigmoid() * new.tanh()
    return state, leave.sigmoid() * state.tanh()


def _features(gates, bias, state):
    joined = torch.cat([gates.sin(), state.exp(), (gates + bias).erf()], -1)
    return joined.flatten(0, 1), joined.double(), joined.flatten(0, 1).sum(0)


def _stacked(gates, bias, state):
    return torch.stack([gates.sin(), gates.cos(), gates.tanh() * bias]).transpose(0, 1), state * 2


@pytest.mark.parametrize("function", [_cell, _features, _stacked])
def test_costly_pieces_are_written_one_by_one(function, normal, monkeypatch):
    monkeypatch.setattr(heavy_cats, "SMALL_BYTES", 1)
    monkeypatch.setattr(heavy_cats, "_NOTICEABLE", 0)
    inputs, said = [normal(3, 5, 128), normal(128), normal(3, 5, 32)], []
    # A GPU's backward is compiled on another thread, whose remarks no listener here would get.
    monkeypatch.setattr(heavy_cats, "remark", lambda op, text: said.append(text))
    assert_like_eager(function, *(x.requires_grad_() for x in inputs), tolerance=1e-5)
    assert "its pieces are written one by one" in said
