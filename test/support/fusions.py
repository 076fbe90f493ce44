"""Defines a fusion from a function, runs it, and compares it with PyTorch."""

import math

import torch

from fusermlir import DataType, FusionDefinition

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, torch.uint64, *FP8, *FLOATS, *COMPLEX]

# One unit in the last place for narrow floats, and a few for the others.
_TOLERANCES = {
    torch.float8_e4m3fn: 2**-3,
    torch.float8_e5m2: 2**-2,
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 2e-6,
    torch.complex64: 4e-6,
    torch.float64: 1e-13,
    torch.complex128: 1e-13,
}


def widened(x):
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def as_numbers(function):
    """PyTorch lacks most ops for its rarer dtypes, and moving data needs none of its own."""

    def reference(x, *rest):
        stand_in = x.view(torch.int64) if x.dtype is torch.uint64 else widened(x)
        result = function(stand_in, *rest)
        return result.view(x.dtype) if x.dtype is torch.uint64 else result.to(x.dtype)

    return reference


def awkward_grid(dtype, *shape, first=0):
    """`awkward`'s values, over and over."""
    values = awkward(dtype)
    picked = [values[(first + i) % len(values)] for i in range(math.prod(shape))]
    return torch.stack(picked).reshape(shape)


def awkward(dtype):
    """Zeros of both signs, extremes, infinities, NaN, and some ordinary values."""
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        return torch.tensor(
            [0.5 + 0.25j, -1.5 + 2j, 0.75 - 3j, -0.25 - 0.5j, 2j, 0.375], dtype=dtype
        )
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 12, high - 1, high]
        return torch.tensor(sorted({v for v in values if v >= low}), dtype=dtype)
    values = [0.0, -0.0, 0.25, -0.75, 0.5, 1.0, -1.0, 1.5, 2.5, -3.5, 20.0]
    return positive_nans(torch.tensor([*values, math.inf, -math.inf, math.nan]).to(dtype))


def positive_nans(x):
    """Rounding may give a NaN a sign, which fusions do not keep and PyTorch's GPU sort heeds."""
    nan = torch.tensor(math.nan).to(x.dtype)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    return torch.where(widened(x).isnan(), nan.view(bits), x.view(bits)).view(x.dtype)


def sample(dtype, *shape, seed=0):
    """Small ordinary values."""
    generator = torch.Generator().manual_seed(seed)
    if dtype is torch.bool or not (dtype.is_floating_point or dtype.is_complex):
        low = -3 if dtype.is_signed else 0
        return torch.randint(low, 2 if dtype is torch.bool else 4, shape, generator=generator).to(
            dtype
        )
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = torch.randn(shape, generator=generator, dtype=wide)
    return (values.abs() + 0.25 if dtype is torch.float8_e8m0fnu else values).to(dtype)


def define(build, inputs, static=False):
    """`build(ops, *handles)` gives a dict of outputs. Numbers among `inputs` are scalar inputs."""
    kinds = {bool: DataType.Bool, int: DataType.Int, float: DataType.Double}
    with FusionDefinition() as fd:
        handles = [
            fd.from_pytorch(x, static)
            if isinstance(x, torch.Tensor)
            else fd.define_scalar(dtype=kinds.get(type(x), DataType.ComplexDouble))
            for x in inputs
        ]
        outputs = build(fd.ops, *handles)
        for output in outputs.values():
            fd.add_output(output)
    fd.module().verify()
    assert str(rebuilt(fd).module()) == str(fd.module())
    return fd, list(outputs)


def rebuilt(fd):
    """The fusion that `repr(fd)` describes."""
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), scope)
    with FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    return again


def placed(inputs, device):
    """0-d tensors stay where they are, since `from_pytorch` made them host scalars."""
    moves = device == "cuda"
    return [x.cuda() if moves and isinstance(x, torch.Tensor) and x.ndim else x for x in inputs]


def run(fd, inputs, device):
    """The outputs, on the host. Without a GPU, NVRTC must still accept every kernel."""
    outputs = fd.execute(placed(inputs, device), device=device)
    if device == "sim":
        assert all(kernel.cubin for kernel in fd.compile(inputs, target="sm_90").kernels)
    return [output.cpu() for output in outputs]


def assert_matches(name, found, wanted, slack=0, signed_zeros=False):
    """`slack` is the size of the terms that cancel, where a result is a sum."""
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
    if signed_zeros and wanted.is_floating_point():
        zeros = (widened(found) == 0) & (widened(wanted) == 0)
        differ = zeros & (widened(found).signbit() != widened(wanted).signbit())
        assert not differ.any(), f"{name}: zeros of the wrong sign at {differ.nonzero().tolist()}"
    tolerance = _TOLERANCES.get(wanted.dtype)
    if wanted.dtype is torch.uint64:
        assert found.tolist() == wanted.tolist(), name
        return
    torch.testing.assert_close(
        widened(found),
        widened(wanted),
        rtol=tolerance or 0,
        atol=(tolerance or 0) * slack,
        equal_nan=True,
        msg=lambda complaint: f"{name}: {complaint}\nfound {found}\nwanted {wanted}",
    )


def check(device, build, reference, *calls, static=False, slack=0, signed_zeros=()):
    """Each call is a list of inputs; `reference(*inputs)` gives a dict like `build`'s.

    `signed_zeros` names the outputs whose zeros must have the right sign.
    """
    fd, names = define(build, calls[0], static)
    for inputs in calls:
        wanted = reference(*inputs)
        assert list(wanted) == names
        for name, found in zip(names, run(fd, inputs, device), strict=True):
            assert_matches(name, found, wanted[name], slack, name in signed_zeros)


def check_table(device, table, *calls, **options):
    """`table` maps a name to a pair: `build(ops, *handles)` and `reference(*inputs)`."""
    check(
        device,
        lambda ops, *handles: {name: row[0](ops, *handles) for name, row in table.items()},
        lambda *inputs: {name: row[1](*inputs) for name, row in table.items()},
        *calls,
        **options,
    )
