"""Interpolation as one op of ours, with a gradient that is one op too.

A trace takes torch's apart into indexing before autograd sees them, and the gradient of that is a
scatter with atomics. These definitions also run the ops where they cannot be fused.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

# Torch's kernels, by mode and number of resized axes.
KERNELS = {
    **{("nearest", dims): f"upsample_nearest{dims}d" for dims in (1, 2, 3)},
    **{("nearest-exact", dims): f"_upsample_nearest_exact{dims}d" for dims in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("trilinear", 3): "upsample_trilinear3d",
    ("bicubic", 2): "upsample_bicubic2d",
}
_SCHEMA = "(Tensor x, SymInt[] shape, str mode, bool corners, float[]? scales) -> Tensor"


def _settings(mode: str, corners: bool, scales: Sequence[float] | None) -> list[Any]:
    return [*([] if mode.startswith("nearest") else [corners]), *(scales or ())]


def _gradient_format(grad: Tensor, mode: str) -> torch.memory_format:
    """As eager's kernels choose it."""
    follows = grad.ndim == 4 and mode != "bicubic"
    return suggest_memory_format(grad) if follows else torch.contiguous_format


@torch.library.custom_op("fusermlir::interpolate", mutates_args=(), schema=_SCHEMA)
def resized(
    x: Tensor, shape: Sequence[int], mode: str, corners: bool, scales: Sequence[float] | None
) -> Tensor:
    kernel = getattr(torch.ops.aten, KERNELS[mode, x.ndim - 2]).default
    result: Tensor = kernel(x, shape[2:], *_settings(mode, corners, scales))
    return result.contiguous(memory_format=suggest_memory_format(x))


@torch.library.custom_op("fusermlir::interpolate_backward", mutates_args=(), schema=_SCHEMA)
def _gradient(
    x: Tensor, shape: Sequence[int], mode: str, corners: bool, scales: Sequence[float] | None
) -> Tensor:
    kernel = getattr(torch.ops.aten, f"{KERNELS[mode, x.ndim - 2]}_backward").default
    result: Tensor = kernel(x, x.shape[2:], shape, *_settings(mode, corners, scales))
    return result.contiguous(memory_format=_gradient_format(x, mode))


@resized.register_fake
def _blank(x: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    layout = suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


@_gradient.register_fake
def _blank_gradient(grad: Tensor, shape: Sequence[int], mode: str, *_: Any) -> Tensor:
    layout = _gradient_format(grad, mode)
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.arguments = inputs[0].shape, *inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(grad, *ctx.arguments), None, None, None, None


def _backward_of_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return resized(grad, *ctx.arguments), None, None, None, None


resized.register_autograd(_backward, setup_context=_remember)
_gradient.register_autograd(_backward_of_gradient, setup_context=_remember)


class Transformable(torch.autograd.Function):
    """Either op with its derivatives, for `torch.func`, which refuses those of a custom op."""

    @staticmethod
    def forward(x: Tensor, forwards: bool, shape: Sequence[int], *settings: Any) -> Any:
        return (resized if forwards else _gradient)(x, shape, *settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.shape, ctx.arguments = inputs[0].shape, inputs[1:]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        forwards, _, *settings = ctx.arguments
        found = transformable(*grads, not forwards, ctx.shape, *settings)
        return found, *[None] * len(ctx.arguments)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        return transformable(tangents[0], *ctx.arguments)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
        x, forwards, shape, *settings = arguments
        images = x.movedim(in_dims[0], 0).flatten(0, 1)
        found = transformable(images, forwards, [images.shape[0], *shape[1:]], *settings)
        return found.unflatten(0, (info.batch_size, shape[0])), 0


transformable: Any = Transformable.apply
