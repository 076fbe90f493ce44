"""Sorts and selections are generated, and order what is equal, infinite or NaN as torch does."""

import pytest
import torch
from support.fusions import awkward
from support.torch_backend import assert_like_eager, compiled, torch_device, unfused

from fusermlir.torch import reports

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int8, torch.uint8]


def with_ties(dtype, device, *shape):
    torch.manual_seed(0)
    pool = torch.cat([awkward(dtype), (torch.randn(40) * 30).abs().to(dtype)])
    return pool[torch.randint(len(pool), shape)].to(torch_device(device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_a_stable_sort(dtype, descending, device):
    x = with_ties(dtype, device, 5, 77)
    values, positions = compiled(torch.sort)(x, stable=True, descending=descending)
    y = x.gather(1, positions)
    assert unfused() == []
    assert torch.equal(positions.cpu(), x.cpu().sort(stable=True, descending=descending).indices)
    assert torch.equal(values.signbit() & (values == 0), y.signbit() & (y == 0))
    torch.testing.assert_close(values, y, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(3, 1), (9, 2), (7, 33), (3, 1000), (2, 5000)], ids=str)
def test_rows_of_any_length(shape, normal):
    assert_like_eager(lambda x: (-x).sort().values.cumsum(-1), normal(*shape), tolerance=2e-3)


def test_negated_integers(device):
    assert_like_eager(lambda x: (-x).sort().values, with_ties(torch.int32, device, 4, 64))


def test_an_outer_axis_with_gradients(normal):
    assert_like_eager(lambda x: x.sort(1).values * 2, normal(3, 20, 6, requires_grad=True))


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(("length", "k"), [(8, 2), (64, 1), (130, 8), (100, 40), (20000, 20)])
def test_the_best_few(length, k, largest, normal):
    assert_like_eager(lambda x: x.topk(k, largest=largest), normal(3, length))


@pytest.mark.parametrize("dtype", DTYPES[:4], ids=str)
def test_the_best_of_equals_are_distinct_elements(dtype, device):
    x = with_ties(dtype, device, 6, 200)
    values, positions = compiled(torch.topk)(x, 12)
    for expected in (x.cpu().topk(12).values, x.gather(1, positions).cpu()):
        torch.testing.assert_close(values.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert all(len(set(row)) == 12 for row in positions.tolist())


@pytest.mark.parametrize(
    ("dtype", "length", "k", "largest", "dynamic"),
    [
        (torch.float32, 20011, 50, True, False),
        (torch.bfloat16, 17000, 1024, False, False),
        (torch.float16, 70001, 33, True, True),
        (torch.int32, 8193, 100, False, False),
        (torch.uint8, 4096, 64, True, False),
    ],
    ids=str,
)
def test_many_of_a_long_row_come_in_stable_order(dtype, length, k, largest, dynamic, device):
    x = with_ties(dtype, device, 2, length)
    x[1] = x[1].cpu().float().nan_to_num(0, 0, 0).sort(descending=not largest).values.to(x)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    values, positions = compiled(lambda x: x.topk(k, largest=largest))(x)
    wanted = x.cpu().sort(stable=True, descending=largest)
    assert unfused() == []
    assert torch.equal(positions.cpu(), wanted.indices[:, :k])
    torch.testing.assert_close(values.cpu(), wanted.values[:, :k], rtol=0, atol=0, equal_nan=True)


def test_a_router_is_one_region(normal):
    def route(logits):
        weights, experts = logits.softmax(-1).topk(4)
        return weights / weights.sum(-1, keepdim=True), experts

    assert_like_eager(route, normal(50, 64))
    assert len(reports()[-1].regions) == 1


def test_a_long_sort_stays_with_the_library(normal):
    assert_like_eager(lambda x: (x * 2).sort().values, normal(20000))
    assert [entry.op for entry in reports()[-1].unfused] == ["sort"]


@pytest.mark.parametrize(
    "along", [torch.cumsum, lambda x, dim: x.sort(dim).values], ids=["scan", "sort"]
)
@pytest.mark.parametrize(
    "reorder",
    [lambda x: x.flip(1), lambda x: x.roll(5, 1), lambda x: x.view(-1, 4, 6).mT.flatten(1)],
    ids=["flip", "roll", "transpose"],
)
def test_a_reordered_row_beside_its_reduction(along, reorder, normal):
    assert_like_eager(lambda x: along(reorder(x - x.mean(1, keepdim=True)), 1), normal(5, 24))
