"""`nested_compile_region`: a repeated block is traced and compiled once, and is fused."""

import pytest
import torch
from support.torch_backend import assert_like_eager, compiled, unfused
from torch import nn
from torch.testing import assert_close

from fusermlir.torch import reports


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + self.linear(x.softmax(-1)).tanh()


def _stack(layers, x):
    return nn.Sequential(*(Block() for _ in range(layers))).to(x.device)


def test_more_layers_compile_nothing_more(normal):
    x, distinct = normal(4, 8, requires_grad=True), []
    for layers in (3, 5):
        assert_like_eager(_stack(layers, x), x, tolerance=1e-4)
        distinct.append([report.distinct for report in reports()])
        assert sum(entry.op == "addmm" for entry in reports()[0].unfused) == layers
    assert distinct[0] == distinct[1]


@pytest.mark.parametrize("trains", [False, True])
def test_with_dynamic_sizes_and_from_the_cache(normal, trains, graph_cache):
    model = _stack(2, normal(1))
    for remark in (None, "read from the disk cache"):
        run = compiled(model, fullgraph=True)
        for x in (normal(4, 8), normal(6, 8)):
            torch._dynamo.mark_dynamic(x, 0)
            if trains:
                assert_like_eager(model, x, run=run, tolerance=1e-4)
            else:
                with torch.no_grad():
                    assert_close(run(x), model(x))
        assert [report.cache for report in reports()] == [remark] * (1 + trains)
        assert not unfused()


def test_a_block_that_writes_to_a_cache(normal):
    @torch.compiler.nested_compile_region
    def store(x, cache):
        cache[1] = x * 2
        return cache.sum(0).tanh()

    def f(x, first, second):
        return store(store(x, first), second)

    with torch.no_grad():
        assert_like_eager(f, normal(8), normal(4, 8), normal(4, 8))
