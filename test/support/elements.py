"""Awkward values of each dtype, and how to compare what is computed from them."""

import numpy as np
import torch

from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.numpy_types import decode, encode, storage

_TORCH_NAMES = {
    DType.BF16: "bfloat16",
    DType.F8E4M3: "float8_e4m3fn",
    DType.F8E5M2: "float8_e5m2",
    DType.F8E8M0: "float8_e8m0fnu",
}
_SIZES = [0.0, 1e-40, 1e-7, 0.003, 0.3, 0.5, 0.999, 1, 1.00390625, 1.5, 2, 2.5, 7.25, 90, 3e9, 3e38]
_INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 8, 12, 18, 31, 32, 63, 64, 100, -100]


def torch_dtype(dtype):
    return getattr(torch, _TORCH_NAMES.get(dtype) or storage(dtype).name)


def to_torch(values, dtype):
    raw = np.ascontiguousarray(encode(values, dtype))
    return torch.from_numpy(raw.view(np.uint8).copy()).view(torch_dtype(dtype))


def from_torch(tensor, dtype):
    assert tensor.dtype is torch_dtype(dtype)
    raw = tensor.cpu().resolve_conj().contiguous().view(torch.uint8).numpy()
    return decode(raw.view(storage(dtype)), dtype)


def samples(dtype):
    """Values: both zeros, infinities and NaN, subnormals, ties and the integers' extremes."""
    if dtype.kind is Kind.BOOL:
        return np.array([False, True])
    if dtype.kind is Kind.INTEGER:
        low, high = dtype.limits
        values = [low, low + 1, high - 1, high, *(i for i in _INTEGERS if i >= low)]
        return np.array(values, storage(dtype))
    if dtype.kind is Kind.COMPLEX:
        return np.array([0.3 + 0.4j, -1.5 + 2j, 2.5 - 0.7j, -0.2 - 1.1j, 0.6], storage(dtype))
    sizes = np.array([*_SIZES, np.inf])
    return decode(encode(np.concatenate([sizes, -sizes, [np.nan]]), dtype), dtype)


def combinations(dtypes):
    """A column of values for each dtype. The first two meet in every pair; others are drawn."""
    columns = [grid.ravel() for grid in np.meshgrid(*map(samples, dtypes[:2]))]
    random = np.random.default_rng(0)
    return columns + [random.choice(samples(t), len(columns[0])) for t in dtypes[2:]]


def assert_close(actual, expected, *, ulps=0, floor=0.0, label=""):
    """Within `ulps` of the larger of `expected` and `floor`. With none, zeros' signs agree too."""
    assert actual.dtype == expected.dtype, label
    if ulps and actual.dtype.kind in "fc":
        info = np.finfo(actual.dtype)
        rtol = ulps * float(info.eps)
        atol = max(rtol * floor, ulps * float(info.smallest_subnormal))
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=label)
        return
    np.testing.assert_array_equal(actual, expected, err_msg=label)
    if actual.dtype.kind == "f":
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]), label)
