"""A write to a small part of a large input does not copy the rest."""

import copy

import pytest
import torch
from support.torch_backend import compiled
from torch.testing import assert_close

from fusermlir.torch import reports

# Each of these gives a changed copy of all of its first argument.
_COPYING = {"select_scatter", "slice_scatter", "diagonal_scatter", "index_put", "scatter", "clone"}

_addresses = []


@torch.library.custom_op("test_caches::store_row", mutates_args=["cache"])
def store_row(cache: torch.Tensor, row: torch.Tensor) -> None:
    _addresses.append(cache.data_ptr())
    cache[3] = row


def _assign_in_a_layer(cache, new, at):
    cache[1][:, 5] = new


def _index_copy_in_a_view(cache, new, at):
    cache.view(-1, 64).index_copy_(0, at, new[:1])


def _write_to_both_halves(cache, new, at):
    keys, values = cache.unbind(0)
    keys[:, at] = new[:, None]
    values[:, at] = new[:, None] * 2
    return (keys[:, :8] * values[:, :8]).sum(1)


def _add_through_a_transpose(cache, new, at):
    cache.transpose(0, 2)[7, 1] += new


def _scatter_in_a_layer(cache, new, at):
    cache[0, 1].scatter_(0, at.expand(1, 64), new[:1])


def _return_a_view(cache, new, at):
    cache[0, :, 5] = new
    return cache[0, :, :6]


def _run_beside_eager(write, normal):
    cache = normal(2, 2, 2048, 64)
    ours = cache, normal(2, 64), torch.tensor([5], device=cache.device)
    eagers = copy.deepcopy(ours)
    assert_close((compiled(write, fullgraph=True)(*ours), ours), (write(*eagers), eagers))
    (report,) = reports()
    return {op for region in report.regions for op in region} | {e.op for e in report.unfused}


@pytest.mark.parametrize(
    "write",
    [
        _assign_in_a_layer,
        _index_copy_in_a_view,
        _write_to_both_halves,
        _add_through_a_transpose,
        _scatter_in_a_layer,
        _return_a_view,
    ],
)
def test_a_write_through_a_view(normal, write):
    assert not _COPYING & _run_beside_eager(write, normal)


def test_rows_that_trade_places(normal):
    def swap(cache, new, at):
        first = cache[0, 0, :4].clone()
        cache[0, 0, :4] = cache[0, 0, 2:6] + 1
        cache[0, 0, 2:6] = first
        return first

    assert "copy_" in _run_beside_eager(swap, normal)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[8:]], ids=["whole", "view"])
def test_a_custom_op_gets_the_cache_itself(normal, part):
    cache, row = normal(64, 8), normal(8)
    expected = cache.clone()
    part(expected)[3] = row * 2
    compiled(lambda cache, row: store_row(part(cache), row * 2), fullgraph=True)(cache, row)
    assert_close(cache, expected)
    assert _addresses[-1] == part(cache).data_ptr()


def test_a_read_before_a_custom_op_sees_the_old_value(normal):
    def f(cache, row):
        old = cache[3] + 1
        store_row(cache, row)
        return old * cache[3]

    cache, row = normal(64, 8), normal(8)
    expected = (cache[3] + 1) * row
    assert_close(compiled(f, fullgraph=True)(cache, row), expected)
