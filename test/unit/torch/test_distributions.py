"""Random ops draw other numbers than eager's, so their distributions are compared."""

import pytest
import torch
from support.torch_backend import compiled, unfused

from fusermlir import FusionError

_COUNT = 20_000
# Of two samples of one distribution, the shares below a value differ by more once in 10**5.
_LARGEST_GAP = 2.5 * (2 / _COUNT) ** 0.5

_DRAWS = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "uniform": lambda x: x.clone().uniform_(-2, 3),
    "normal": lambda x: x.clone().normal_(1, 3),
    "normal of tensors": lambda x: torch.normal(x, x.abs()),
    "normal of a mean": lambda x: torch.normal(x * 3, 0.5),
    "normal of numbers": lambda x: torch.normal(2.0, 0.5, x.shape, dtype=x.dtype, device=x.device),
    "log_normal": lambda x: x.clone().log_normal_(0.5, 0.7),
    "exponential": lambda x: x.clone().exponential_(2.5),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "geometric integers": lambda x: x.int().geometric_(0.05),
    "bernoulli": lambda x: x.sigmoid().bernoulli(),
    "randint": lambda x: torch.randint(-3, 4, x.shape, device=x.device),
    "wide randint": lambda x: torch.randint(3 << 40, x.shape, device=x.device),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "bytes": lambda x: torch.randint_like(x, 250, 256, dtype=torch.uint8),
}


def _gap(a, b):
    points = torch.cat([a, b])
    below = (torch.searchsorted(x.sort().values, points, right=True) for x in (a, b))
    return torch.sub(*below).abs().max().item() / _COUNT


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_distributions_are_eagers(randn, dtype):
    def f(x):
        return {name: draw(x) for name, draw in _DRAWS.items()}

    x = randn(_COUNT, dtype=dtype)
    found, expected = compiled(f, fullgraph=True)(x), f(x)
    assert unfused() == []
    for name, ours in found.items():
        assert ours.dtype == expected[name].dtype, name
        assert _gap(ours.double(), expected[name].double()) < _LARGEST_GAP, name
        if not ours.is_floating_point() and name in ("randint", "bytes"):
            assert torch.equal(ours.unique(), expected[name].unique()), name


def test_rounding_never_reaches_an_open_end(randn):
    run = compiled(lambda x: (x.clone().uniform_(1, 2), x.clone().exponential_()))
    uniform, exponential = run(randn(_COUNT, dtype=torch.bfloat16))
    assert uniform.min() == 1 and uniform.max() < 2
    assert exponential.min() > 0 and exponential.isfinite().all()


def test_doubles_have_all_their_digits(randn):
    drawn = compiled(torch.rand_like)(randn(100, dtype=torch.float64))
    assert ((drawn * 2**52).frac() != 0).any()


def test_bounds_that_are_sizes(randn):
    run = compiled(lambda x: torch.randint(4, len(x), (500,), device=x.device), dynamic=True)
    for size in (7, 11):
        assert run(randn(size)).unique().tolist() == list(range(4, size))
    assert unfused() == []
    with pytest.raises((FusionError, RuntimeError), match="random"):
        run(randn(3))


def test_a_parameter_out_of_range_is_torchs_error(randn):
    with pytest.raises(RuntimeError, match="lambda"):
        compiled(lambda x: x.clone().exponential_(-1.0))(randn(3))
