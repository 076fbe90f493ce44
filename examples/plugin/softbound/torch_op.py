"""A torch op of our own, and the lowering by which it fuses with its neighbours."""

import torch

import fusermlir.torch
from softbound.dialect import BoundOp


@torch.library.custom_op("softbound::bound", mutates_args=())
def bound(x: torch.Tensor, limit: float) -> torch.Tensor:
    return x / (1 + x.abs() / limit)


def _save(ctx, inputs, output):
    x, ctx.limit = inputs
    ctx.save_for_backward(x)


def _gradient(ctx, grad):
    """In torch's own ops, so it fuses as it is."""
    (x,) = ctx.saved_tensors
    return grad / (1 + x.abs() / ctx.limit).square(), None


bound.register_fake(lambda x, limit: torch.empty_like(x))
bound.register_autograd(_gradient, setup_context=_save)


@fusermlir.torch.register_lowering(bound)
def _lower(fd, x, limit):
    if not isinstance(limit, float):  # it changes between calls, and a property is a constant
        return NotImplemented
    return fd.ops.emit(BoundOp, [x], limit=limit)
