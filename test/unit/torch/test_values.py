"""Lowerings and rewrites give eager's values on the same device, to the last bit."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, compiled, torch_device, unfused

from fusermlir import FusionError

NARROW = [torch.float16, torch.bfloat16]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 41.0, math.inf, -math.inf, math.nan]


@pytest.fixture
def place(device):
    torch.manual_seed(0)
    return lambda values, dtype=None: torch.as_tensor(values).to(torch_device(device), dtype)


@pytest.fixture
def default_dtype():
    yield torch.set_default_dtype
    torch.set_default_dtype(torch.float32)


def differences(found, expected):
    """Of two dictionaries of tensors."""
    listed = []
    for name, want in expected.items():
        got = found[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        wrong = ((got != want) | (got.signbit() != want.signbit())) & ~(got.isnan() & want.isnan())
        if wrong.any():
            listed.append(f"{name}: {got[wrong][:3].tolist()}, not {want[wrong][:3].tolist()}")
    return listed


def assert_same_bits(function, *calls, **options):
    run = compiled(function, fullgraph=True, **options)
    for inputs in calls:
        assert differences(run(*inputs), function(*inputs)) == []
    assert unfused() == []


def pairs(place, values, dtype=torch.float32):
    return [place(x, dtype) for x in torch.cartesian_prod(*[torch.tensor(values)] * 2).t().clone()]


def test_zeros_keep_their_signs_in_sums(place):
    def f(x, y):
        zeros, first = torch.zeros_like(x), torch.zeros_like(x[:, None], dtype=torch.int64)
        return {
            "zeros + x": zeros + x,
            "-zeros + x": torch.full_like(x, -0.0) + x,
            "0 + x": 0 + x,
            "0 - x": 0 - x,
            "x - 0": x - 0,
            "x * 0": x * 0,
            "alpha of 0": torch.add(x, y, alpha=0),
            "negative alpha": torch.sub(x, y, alpha=-2),
            "sum of one": x[:, None].sum(1),
            "sum of a scalar": x[1].sum(),
            "sum of repeats": x.expand(2, -1).sum(0),
            "mean of one": x[:, None].mean(1),
            "scatter_add": torch.stack([x, x], 1).scatter_add(1, first, y[:, None]),
            "into zeros": x.new_zeros(len(x), 2).scatter_add(1, first, y[:, None]),
            "scattered sum": x.new_zeros(len(x), 2).scatter(1, first, y[:, None]).sum(1, True),
            "slice_scatter": torch.full_like(x, -0.0).slice_scatter(y[:3], 0, 1, 4),
            "avg_pool": F.avg_pool1d(x[None], 1),
        }

    assert_same_bits(f, pairs(place, SPECIAL))


def test_a_zero_at_a_bound_has_eagers_sign(place):
    def f(x):
        return {"relu": x.relu(), "clamp": x.clamp(0, 1), "relu6": F.relu6(x)}

    assert_same_bits(f, [place(SPECIAL * 8)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *NARROW], ids=str)
def test_quotients_of_special_values(place, dtype):
    def f(x, y):
        return {
            "floor": x // y,
            "trunc": x.div(y, rounding_mode="trunc"),
            "remainder": x % y,
            "fmod": x.fmod(y),
            "floor by a number": x // -4,
            "by zero": x / 0,
            "by negative zero": x / -0.0,
            "floor by zero": x // 0.0,
            "by infinity": x / math.inf,
        }

    assert_same_bits(f, pairs(place, SPECIAL, dtype))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("kind", ["number", "host tensor", "device tensor"])
def test_a_scalar_is_rounded_to_16_bits_just_where_eager_rounds_it(place, dtype, kind):
    def f(x, c):
        return {
            "add": x + c,
            "sub": x - c,
            "rsub": c - x,
            "mul": x * c,
            "rmul": c * x,
            "remainder": x % c,
            "fmod": x.fmod(c),
            "floor": x // c,
            "trunc": x.div(c, rounding_mode="trunc"),
            "eq": x == c,
            "lt": x < c,
        }

    c = {"number": 0.1003, "host tensor": torch.tensor(0.1003), "device tensor": place(0.1003)}
    x = place(torch.cat([torch.randn(500), torch.arange(12) * 0.1003]), dtype)
    assert_same_bits(f, [x, c[kind]])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_thresholds_between_two_16_bit_values(place, dtype):
    def f(x):
        results = {}
        for limit in (0.1003, -0.1003):
            results[f"threshold {limit}"] = F.threshold(x, limit, 5.0)
            results[f"gradient {limit}"] = torch.ops.aten.threshold_backward(x, x, limit)
            results[f"clamp {limit}"] = x.clamp(min=limit) - x
        return results

    assert_same_bits(f, [place([0.1003, -0.1003, 0.125, -0.125] * 16, dtype)])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_promotion_rounds_as_a_cast_does(place, dtype):
    def f(x, wide, counts):
        third = x * 0.33
        return {
            "up": third + wide,
            "where": torch.where(wide > 0, third, wide),
            "cat": torch.cat([third, wide]),
            "integers": counts + x,
        }

    x, wide = torch.randn(2, 256)
    assert_same_bits(f, [place(x, dtype), place(wide), place(torch.arange(2000, 2256))])


def test_quotients_that_are_whole_truncate_as_eagers_do(place):
    def f(x, rows, step):
        return {
            "by a number": (x / 41).long(),
            "by a size": (x / rows.shape[-1]).long(),
            "by a host tensor": (x / step).long(),
            "trunc": x.div(41, rounding_mode="trunc"),
            "mean": rows.mean(-1).long(),
            "average": F.avg_pool1d(rows, 41).long(),
            "adaptive": F.adaptive_avg_pool1d(rows.repeat(1, 2), 2).long(),
            "sum of quotients": (rows / rows.flip(-1)).sum(-1).long(),
        }

    levels = torch.arange(1.0, 65)
    inputs = place(levels * 41), place(levels[:, None].repeat(1, 41)), torch.tensor(41.0)
    assert_same_bits(f, inputs)


def test_a_changing_size_divides_as_a_fixed_one_does(place):
    def f(x):
        return {"div": (x / x.shape[1]).long(), "mean": x.mean(1).long()}

    calls = ([place(torch.arange(1.0, 9)[:, None].repeat(1, n) * n)] for n in (41, 47, 55))
    assert_same_bits(f, *calls, dynamic=True)


def test_scaled_sums_round_once(place):
    def f(x, y):
        return {"add": x.add(y, alpha=0.3), "sub": x.sub(y, alpha=0.3), "lerp": x.lerp(y, 0.3)}

    assert_same_bits(f, place(torch.randn(2, 256)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lerp_to_either_end_has_eagers_zero(place, dtype):
    def f(x, y):
        ones = torch.ones_like(x)
        return {"0": x.lerp(y, 0.0), "1": x.lerp(y, 1.0), "ones": x.lerp(y, ones)}

    # 64 dense pairs, as the CPU's scalar loop has the GPU's zero, and its vector loop the other.
    assert_same_bits(f, [x.contiguous() for x in pairs(place, SPECIAL[:8], dtype)])


@pytest.mark.parametrize("eps", [None, 0.25, -0.5])
def test_the_slope_of_logit_is_nan_at_nan(place, eps):
    def slope(x):
        return torch.ops.aten.logit_backward(torch.ones_like(x), x, eps)

    x = place([*SPECIAL[2:], 0.0, 0.25, 0.75, -0.25])
    one_by_one = torch.cat([slope(each) for each in x.split(1)])  # the CPU's vector loop gives 0
    assert one_by_one[x.isnan()].isnan().all()
    assert differences({"x": compiled(slope)(x)}, {"x": one_by_one}) == []
    assert unfused() == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [2, 8])
def test_a_layer_norm_without_a_bias_has_eagers_zero(place, width, dtype):
    def f(x, weight):
        return {"y": F.layer_norm(x, [width], weight)}

    assert_same_bits(f, [place([[-1, 1] * (width // 2)], dtype), place([0] * width, dtype)])


def test_progressions_truncate_as_eagers_do(place):
    def f(x):
        return {
            "linspace": torch.linspace(0.1, 7.3, 101, device=x.device),
            "integers": torch.linspace(-3.7, 50, 43, dtype=torch.int32, device=x.device),
            "one": torch.linspace(2, 5, 1, device=x.device),
            "arange": (torch.arange(0, 0.7, 0.1, device=x.device) * 10).long(),
        }

    assert_same_bits(f, [place([0.0])])


@pytest.mark.parametrize("sizes", [(3,), (300,), (2, 70000), (0,)])
def test_an_identity_of_any_size(place, sizes):
    assert_like_eager(lambda x: torch.eye(*sizes, device=x.device) * x, place([2.0]))


def test_powers_of_special_values(place):
    def f(x, batch):
        exponents = {"root": 0.5, "inverse root": -0.5, "zero": 0, "changing": len(batch) / 10}
        return {name: x**exponent for name, exponent in exponents.items()}

    x = place([0.0, -0.0, 1.0, math.inf, -math.inf, math.nan] * 8)
    assert_same_bits(f, [x, place(torch.zeros(5))], [x, place(torch.zeros(20))], dynamic=True)


def test_equal_products_cancel_before_a_root_or_a_comparison(normal):
    functions = {
        "summed": lambda x, y: (x * x - y * y).sum(-1).sqrt(),
        "negated": lambda x, y: (-(x * x) + y * y).sum(-1).sqrt(),
        "greatest": lambda x, y: ((x * x).amax(-1, keepdim=True) - y * y).bfloat16().sqrt() == 0,
        "three terms": lambda x, y: (x * x - 2 * x * y + y * y).sum(-1).sqrt(),
        "absolute": lambda x, y: (x * x - y * y).abs().sum(-1).sqrt(),
        "squared": lambda x, y: ((x * x - y * y) ** 2).bfloat16() == 0,
        "ranked": lambda x, y: (x * x - y * y).bfloat16().argmax(-1),
        "narrowed": lambda x, y: (x * x - y * y).bfloat16().sqrt(),
        "compared": lambda x, y: (x * x + -y * y).bfloat16() == 0,
    }
    x = normal(6, 8)
    for name, function in functions.items():
        assert torch.equal(compiled(function)(x, x.clone()), function(x, x)), name


@pytest.mark.parametrize(
    "scale",
    [
        lambda spread: spread.sqrt(),
        lambda spread: spread[:, None].bool().float(),
        lambda spread: spread[:, None] ** 0,
    ],
    ids=["by columns", "as a truth", "to the power of 0"],
)
def test_deviations_from_an_infinite_mean_that_no_nan_scales(normal, scale):
    def f(x):
        deviations = x - x.mean(-1, keepdim=True)
        return deviations / scale((deviations * deviations).mean(-1))

    x = normal(8, 8)
    x[1, 2] = math.inf
    assert_like_eager(f, x)


def test_the_norm_of_one_element_does_not_overflow(place):
    assert_same_bits(lambda x: {"norm": x.norm(dim=1)}, [place([[1e30], [-1e-30], [-0.0]])])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *NARROW], ids=str)
def test_integers_meet_a_float_in_the_default_dtype(place, default_dtype, dtype):
    """The cases share compiled code if the default dtype is not in its key."""

    def f(n, small):
        return {
            "gt": n > 2**24 + 0.5,
            "eq": small == 2049.0,
            "le": small <= 257.5,
            "add": small + 0.25,
            "div": small / (small - 255),
        }

    default_dtype(dtype)
    small = place([256, 257, 258, 259, 2048, 2049, 2050, 2051])
    assert_same_bits(f, [place([2**24, 2**24 + 1, 2**24 + 2]), small])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_changing_float_is_a_number_and_no_float64_tensor(place, dtype, shape):
    def f(score, batch):
        share = len(batch) / 10
        return {"gt": score > share, "eq": score == share, "mul": score * share}

    calls = ([place(n / 10, dtype).reshape(shape), place(torch.zeros(n))] for n in (3, 6, 7, 10))
    assert_same_bits(f, *calls, dynamic=True)


def constant_rows(place, width, dtype):
    return place((torch.linspace(1e4, 6e4, 16) + 0.7)[:, None].repeat(1, width), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [7, 768, 1001])
def test_a_constant_row_has_no_variance_and_normalises_to_zero(place, width, dtype):
    x = constant_rows(place, width, dtype)
    norm, variance, mean = compiled(lambda x: (F.layer_norm(x, (width,)), *torch.var_mean(x, 1)))(x)
    assert not norm.any() and not variance.any()
    assert torch.equal(mean, x[:, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_constant_channel_normalises_to_its_bias(place, dtype):
    """Eager's own kernels scale before they subtract the mean, and so miss it."""

    def f(x, weight, bias):
        x = x * 0.33
        by_batch = F.batch_norm(x, None, None, weight, bias, training=True)
        return (
            by_batch,
            F.group_norm(x, 16, weight, bias),
            F.instance_norm(x, None, None, weight, bias),
        )

    x = constant_rows(place, 41, dtype).repeat(3, 1, 1)
    weight, bias = place(torch.randn(2, 16), dtype)
    for result in compiled(f)(x, weight, bias):
        assert torch.equal(result, bias[:, None].expand_as(x))


def test_a_group_of_one_element_gives_its_bias(place):
    x, (weight, bias) = place(torch.randn(3, 2)), place(torch.randn(2, 2))
    assert torch.equal(compiled(F.group_norm)(x, 2, weight, bias), bias.expand_as(x))


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-50, 0.5])
@pytest.mark.parametrize("additive", [False, True])
def test_a_causal_mask_hides_keys_at_any_scale(place, scale, additive):
    def f(q, k, v):
        mask = torch.ones(5, 5, dtype=torch.bool, device=q.device).tril()
        if additive:
            mask = torch.zeros(5, 5, device=q.device).masked_fill(~mask, -math.inf)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)

    inputs = place(torch.randn(3, 1, 2, 5, 8))
    torch.testing.assert_close(compiled(f)(*inputs), f(*inputs), equal_nan=True)


_WRITES = {
    "index_add": lambda x, rows: x.index_add(0, rows, x[:2]),
    "index_copy": lambda x, rows: x.index_copy(0, rows, x[:2]),
    "index_add_": lambda x, rows: (x * 2).index_add_(0, rows, x[:2]),
    "scatter": lambda x, rows: x.scatter(0, rows[None], 1.0),
    "scatter_add": lambda x, rows: x.scatter_add(0, rows[None], x[:1]),
}


@pytest.mark.parametrize("bad", [-2, 5])
@pytest.mark.parametrize("write", _WRITES)
def test_an_index_that_eager_refuses_is_refused(write, bad):
    """On the host, where the error comes at once."""
    run, x = compiled(_WRITES[write]), torch.randn(5, 2)
    torch.testing.assert_close(
        run(x, torch.tensor([1, 4])), _WRITES[write](x, torch.tensor([1, 4]))
    )
    with pytest.raises(FusionError, match="out of range"):
        run(x, torch.tensor([1, bad]))


def test_index_fill_counts_a_negative_index_from_the_end(place):
    assert_like_eager(
        lambda x, at: x.index_fill(1, at, 2.0), place(torch.randn(2, 5)), place([-1, 0])
    )


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm], ids=["layer", "rms"])
def test_a_norm_without_a_batch_still_sums_its_weights_gradient(place, norm):
    def gradient(function):
        x, weight = place([0.0, 0.0]), place([1.0, 2.0]).requires_grad_()
        y = function(x, (2,), weight)
        return {"weight": torch.autograd.grad(y, weight, place([-1.0, 1.0]))[0]}

    assert differences(gradient(compiled(lambda *args: norm(*args))), gradient(norm)) == []


def test_complex_quotients_by_a_count_keep_eagers_infinities(place):
    def f(z):
        results = {"mean": z.mean(1), "div": z / 4, "by a size": z / z.shape[1]}
        return {name: torch.view_as_real(result) for name, result in results.items()}

    z = torch.complex(*pairs(place, [1.0, -2.0, math.inf, -math.inf]))
    assert_same_bits(f, [torch.stack([z, torch.ones_like(z)], 1)])


@pytest.mark.parametrize("name", ["sin", "cos", "tan", "tanh", "expm1", "pow"])
def test_complex_functions_at_their_edges(place, name):
    """At values on which eager's kernels for both devices agree."""
    inf, nan = math.inf, math.nan
    parts = {
        "sin": [(0.0, nan), (-0.0, nan), (0.0, -nan)],
        "cos": [(0.0, nan), (-0.0, nan)],
        "tan": [(-inf, inf), (-inf, -inf), (inf, inf)],
        "tanh": [(inf, -inf), (-inf, -inf), (inf, inf)],
        "expm1": [(inf, 0.0), (nan, -0.0)],
        "pow": [(0.0, 0.0), (nan, 1.0)],
    }

    def f(z):
        result = z ** torch.zeros_like(z) if name == "pow" else getattr(z, name)()
        return {name: torch.view_as_real(result)}

    assert_same_bits(f, [torch.view_as_complex(place(parts[name]))])


def test_complex_functions_have_every_sign_that_c_settles():
    """The op database excuses the signs of these as a whole, for the few that C leaves open."""
    z = torch.complex(*pairs(lambda x, dtype: x, SPECIAL))
    names = ["sin", "cos", "sinh", "cosh", "exp"]
    results = compiled(lambda z: [getattr(z, name)() for name in names])(z)
    for name, result in zip(names, results, strict=True):
        expected = getattr(z, name)()
        is_open = expected.isnan() | (z.real.isneginf() & ~z.imag.isfinite() & (name == "exp"))
        found, expected = (
            torch.where(is_open[:, None], x.abs(), x)
            for x in map(torch.view_as_real, (result, expected))
        )
        torch.testing.assert_close(found, expected, equal_nan=True)
        assert torch.equal(found.signbit(), expected.signbit()), name
    assert unfused() == []


def test_complex_log1p_returns_a_zero_as_it_is(place):
    z = torch.complex(*pairs(place, [0.0, -0.0]))
    assert_same_bits(lambda z: {"log1p": torch.view_as_real(z.log1p())}, [z])


def test_a_confident_prediction_keeps_its_small_slope(place):
    x, target = place([12.0, 20.0, -40.0]).requires_grad_(), place([1.0, 1.0, -1.0])
    found, expected = (
        torch.autograd.grad(f(x, target), x)
        for f in (compiled(lambda *args: F.soft_margin_loss(*args)), F.soft_margin_loss)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


def test_a_factor_of_rank_0_is_not_rounded_where_others_are_not(place):
    def f(x, y):
        return x / 3 - y * (x / 3)

    assert not compiled(f)(place(1.0, torch.bfloat16), place(1.0, torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gelu_of_every_16_bit_float(normal, dtype):
    def gelu_and_slope(x):
        return F.gelu(x), torch.ops.aten.gelu_backward(torch.ones_like(x), x)

    x = torch.arange(1 << 16, device=normal(1).device).short().view(dtype)
    x = x[~(x.abs() > 1e19) | x.isinf()]  # beyond that the slope's square overflows float32
    for found, exact in zip(compiled(gelu_and_slope)(x), gelu_and_slope(x.double()), strict=True):
        half_a_step = torch.finfo(dtype).eps * 0.51
        torch.testing.assert_close(
            found.double(), exact, rtol=half_a_step, atol=1e-6, equal_nan=True
        )


def test_a_sum_starts_from_plus_zero_though_each_thread_has_one_term(normal):
    x = -torch.zeros_like(normal(1, 8, 4, 3))
    assert not compiled(F.adaptive_avg_pool2d, dynamic=True)(x, 5).signbit().any()


def test_the_slope_of_a_certain_wrong_prediction_in_float64(normal):
    x = torch.tensor([0.0, 1.0, 0.25], dtype=torch.float64, device=normal(1).device)
    assert_like_eager(
        F.binary_cross_entropy, x.requires_grad_(), x.detach().flip(0), tolerance=1e-14
    )


def test_the_zero_slope_of_a_reflected_and_clipped_place(normal):
    def slope(image, grid):
        sampled = F.grid_sample(image, grid, padding_mode="reflection", align_corners=False)
        return torch.ops.aten.grid_sampler_3d_backward(
            sampled, image, grid, 0, 2, False, [True] * 2
        )[1]

    image, grid = normal(1, 2, 4, 4, 4), 1 + normal(1, 3, 3, 3, 3) / 8
    assert torch.equal(compiled(slope)(image, grid).signbit(), slope(image, grid).signbit())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_nan_becomes_the_integer_that_eager_makes_of_it(place, dtype):
    def f(x):
        kinds = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
        copied = torch.empty_like(x, dtype=torch.int64).copy_(x)
        return {"copied": copied, **{str(kind): x.to(kind) for kind in kinds}}

    assert_same_bits(f, [place([math.nan, 2.5, 0.0, 41.0], dtype)])


@pytest.mark.parametrize("kind", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_becomes_that_integer_in_ops_that_convert_on_the_way(place, dtype, kind):
    def f(x):
        zeros = torch.zeros(4, 2, dtype=kind, device=x.device)
        return {
            "sum": x.sum(1, dtype=kind),
            "prod": x.prod(1, dtype=kind),
            "cumsum": x.cumsum(1, dtype=kind),
            "cumprod": x.cumprod(1, dtype=kind),
            "fill": zeros.clone().fill_(x[0, 0]),
            "slice_scatter": zeros.slice_scatter(x[:2], 0, 1, 3),
            "select_scatter": zeros.select_scatter(x[0], 0, 2),
        }

    assert_same_bits(f, [place([[math.nan, 1.0], [2.5, 3.0], [0.0, 1.0], [41.0, 2.0]], dtype)])
