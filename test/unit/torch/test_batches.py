"""Small ops of many layers share a launch."""

import torch
from support.torch_backend import assert_like_eager

from fusermlir.torch import reports
from fusermlir.torch.partition import batches


def _layers(x, *weights):
    for weight in weights:
        x = torch.mm(x, weight.double()).tanh()
    return x


def _casts(kind):
    """How many each region has, of those with nothing else."""
    (graph,) = (graph for graph in reports() if graph.kind == kind)
    return [len(ops) for ops in graph.regions if set(ops) == {"_to_copy"}]


def test_the_casts_of_weights_and_of_their_gradients_are_batched(randn):
    weights = [randn(8, 8, grad=True) for _ in range(4)]
    assert_like_eager(_layers, randn(4, 8).double(), *weights)
    assert _casts("forward") == _casts("backward") == [4]


def test_a_batch_holds_a_bounded_amount_of_memory(randn, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_HELD", 3 * 8 * 8 * 8)
    assert_like_eager(_layers, randn(4, 8).double(), *(randn(8, 8) for _ in range(6)))
    assert _casts("inference") == [3, 3]


def test_a_batch_reads_no_weight_before_or_after_its_change(randn):
    def f(x, *weights):
        for at, weight in enumerate(weights):
            weight.mul_(2) if at % 2 else None
            x = _layers(x, weight)
            weight.add_(1) if at % 3 else None
        return x

    assert_like_eager(f, randn(4, 8).double(), *(randn(8, 8) for _ in range(7)))
