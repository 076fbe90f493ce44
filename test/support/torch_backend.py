"""Runs functions through the torch.compile backend beside eager torch."""

import copy

import torch
from torch.utils import _pytree as pytree

from fusermlir.torch import backend, reports

LIBRARY = "a library does this best"


def torch_device(device):
    """For the `device` fixture's value."""
    return "cpu" if device == "sim" else device


def compiled(function, **options):
    torch.compiler.reset()
    reports(clear=True)
    return torch.compile(function, backend=backend, **options)


def unfused():
    """The ops left to torch since `compiled`, but for matmul, convolution and attention."""
    return sorted({e.op for graph in reports() for e in graph.unfused if e.reason != LIBRARY})


def _run(function, inputs, parameters=()):
    inputs = copy.deepcopy(inputs)
    outputs = pytree.tree_leaves(function(*inputs))
    learned = [x for x in (*inputs, *parameters) if getattr(x, "requires_grad", False)]
    tracked = [y for y in outputs if y.requires_grad]
    seeds = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y) for y in tracked]
    grads = torch.autograd.grad(tracked, learned, seeds) if tracked else ()
    return outputs, grads, inputs


def assert_like_eager(function, *inputs, run=None, left=(), tolerance=None, **options):
    """Results with their strides, gradients, and inputs afterwards; and what stayed with torch."""
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    expected = _run(function, inputs, parameters)
    run = compiled(function, fullgraph=True, **options) if run is None else run
    found = _run(run, inputs, parameters)
    limits = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(found, expected, equal_nan=True, **limits)
    for ours, theirs in zip(found[0], expected[0], strict=True):
        assert ours.requires_grad == theirs.requires_grad
        axes = zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
        alike = all(a == b for size, a, b in axes if size > 1) or not ours.numel()
        assert alike, (ours.stride(), theirs.stride())
    assert unfused() == sorted(left), "\n".join(map(str, reports()))


def relative_error(found, expected):
    """Of two lists of tensors, each taken as one vector."""
    found, expected = (torch.cat([x.float().flatten() for x in xs]) for xs in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def fused():
    """The ops in regions since `compiled`."""
    return {op for graph in reports() for ops in graph.regions for op in ops}
