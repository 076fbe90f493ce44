"""The calls to try: an op's samples in several dtypes, layouts and values, all from a seed."""

import copy
import functools
import importlib.util
import itertools
import math
import random
import sys
import types
import unittest
from dataclasses import dataclass, replace

import torch
from torch.utils import _pytree as pytree

# In the order in which an op's cases take them. Float32 matters most.
_DTYPES = """
    float32 bfloat16 int64 float16 complex64 float32 float64 bool uint8 float32 int32 int8 int16
    complex128
"""
_SPECIAL = [0.0, -0.0, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.0, math.inf, -math.inf, math.nan]
_NUMBERS = [0, 1, -1, 2, 3, True, 0.0, -0.0, 0.5, 0.1, -2.5, math.inf]
_MOST_ELEMENTS = 20_000
_MOST_SAMPLES = 400


@functools.cache
def database():
    """By name. It takes seconds, and on a machine with a GPU it starts CUDA."""
    if importlib.util.find_spec("expecttest") is None:  # only the base of a class that we never use
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal import common_methods_invocations as invocations

    # Dynamo cannot trace the seeding, and random results are not compared anyway.
    invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in invocations.op_db}


def map_leaves(kind, change, tree):
    return pytree.tree_map_only(kind, change, tree, is_leaf=_is_size)


def map_tensors(change, tree):
    return map_leaves(torch.Tensor, change, tree)


def _is_size(x):
    return isinstance(x, torch.Size)


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


@dataclass(frozen=True)
class Case:
    op: str
    dtype: torch.dtype
    variant: str
    function: object
    arguments: tuple  # positional and by keyword; `requires_grad` marks the leaves

    def fresh(self, gradients=True, change=lambda x: x):
        """The arguments in memory of their own, with the same strides and offsets."""
        wanted = iter([gradients and x.requires_grad for x in tensors_in(self.arguments)])
        copies = iter(copy.deepcopy([x.detach() for x in tensors_in(self.arguments)]))
        return map_tensors(
            lambda _: change(next(copies)).requires_grad_(next(wanted)), self.arguments
        )

    def __str__(self):
        def brief(x):
            layout = "" if x.is_contiguous() else str(list(x.stride()))
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{layout}"

        args, kwargs = map_tensors(brief, self.arguments)
        listed = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
        return f"{self.op}({', '.join(listed)}) {self.variant}".replace("'", "")


def _changed(case, change):
    def keeping_flag(x):
        return change(x.detach()).requires_grad_(x.requires_grad)

    return replace(case, arguments=map_tensors(keeping_flag, case.arguments))


def _with_gaps(case, draw):
    return _changed(case, lambda x: torch.stack([x, x], -1)[..., 1])


def _permuted(case, draw):
    def permute(x):
        order = draw.sample(range(x.ndim), x.ndim)
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)

    return _changed(case, permute)


def _special(case, draw):
    def sprinkle(x):
        if x.is_complex():
            return torch.complex(sprinkle(x.real), sprinkle(x.imag))
        if not x.is_floating_point():
            return x
        # Often without the values that would turn a whole reduction into NaN.
        pool, share = _SPECIAL[: draw.choice([4, 9, 11, 12, 12])], draw.choice([0.1, 0.5, 1])
        values = [draw.choice(pool) if draw.random() < share else v for v in x.flatten().tolist()]
        return torch.tensor(values, dtype=x.dtype, device=x.device).view(x.shape)

    special = _changed(case, sprinkle)
    if "grid_sample" not in case.op:
        return special
    # Eager's kernels disagree with one another on a coordinate that is not finite.
    (image, grid, *rest), options = special.arguments
    grid = grid.detach().nan_to_num(0, 0, 0).requires_grad_(grid.requires_grad)
    return replace(special, arguments=((image, grid, *rest), options))


def _mixed(case, draw):
    """The right operand of a binary op as a number, a scalar tensor, or in another dtype."""
    (x, y, *rest), kwargs = (
        _special(case, draw).arguments if draw.random() < 0.5 else case.arguments
    )
    dtype = getattr(torch, draw.choice(_DTYPES.split()))
    others = [draw.choice(_NUMBERS), torch.tensor(draw.choice([3, 0.7]), device=x.device).to(dtype)]
    if isinstance(y, torch.Tensor):
        others.append(y.detach().double().nan_to_num(1, 1, 1).abs().to(dtype))
    return replace(case, arguments=((x, draw.choice(others), *rest), kwargs))


def _in_place(case, draw):
    function = database()[case.op].inplace_variant
    return replace(case, function=function, arguments=case.fresh(gradients=False))


_VARIANTS = {
    "plain": lambda case, draw: case,
    "gaps": _with_gaps,
    "permuted": _permuted,
    "special": _special,
    "mixed": _mixed,
    "in place": _in_place,
}


def _is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def _variants(op, dtype, all_ours):
    """Special values test our arithmetic. They only hang or crash torch's linear algebra."""
    names = ["plain", "gaps", "permuted"]
    names += ["special"] * 3 * (all_ours and _is_inexact(dtype))
    names += ["mixed"] * 3 * (all_ours and type(op).__name__ == "BinaryUfuncInfo")
    return names + ["in place"] * (op.inplace_variant is not None)


def _samples(op, device, dtype):
    learns = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    made = op.sample_inputs(device, dtype, requires_grad=learns and _is_inexact(dtype))
    calls = (((s.input, *s.args), s.kwargs) for s in itertools.islice(made, _MOST_SAMPLES))
    return [
        call
        for call in calls
        if all(x.layout is torch.strided and x.numel() <= _MOST_ELEMENTS for x in tensors_in(call))
    ]


def cases_of(name, numbers, device, seed, all_ours):
    """Cases `numbers` of an op. `all_ours` says that its forward pass leaves nothing to torch."""
    op = database()[name]
    supported = op.supported_dtypes(device)
    dtypes = [dtype for text in _DTYPES.split() if (dtype := getattr(torch, text)) in supported]
    samples = functools.cache(functools.partial(_samples, op, device))
    for number in numbers if dtypes else ():
        dtype, draw = dtypes[number % len(dtypes)], random.Random(f"{seed} {name} {number}")
        if samples(dtype):
            variant = draw.choice(_variants(op, dtype, all_ours)) if number else "plain"
            case = Case(name, dtype, variant, op.op, draw.choice(samples(dtype)))
            yield _VARIANTS[variant](case, draw)
