"""Calls a function, and notes all that its caller could tell."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusermlir.fuzz.torch_programs.operands import Operand, make_arguments


class Observation(NamedTuple):
    tensors: dict[str, Tensor]  # outputs, inputs afterwards and gradients, by a name for people
    places: dict[str, tuple[str, int]]  # the first to have each output's storage, and the offset


class Model(torch.nn.Module):
    """A function that takes some of its arguments from a module, as parameters and buffers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.names: list[str | None] = []  # of each argument that is held here

    def hold(self, operands: Sequence[Operand], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Gives the arguments that are left to pass."""
        held = ("buffer", "parameter")
        self.names = [f"held{at}" if x.kind in held else None for at, x in enumerate(operands)]
        for name, tensor in zip(self.names, tensors, strict=True):
            if name and isinstance(tensor, torch.nn.Parameter):
                self.register_parameter(name, tensor)
            elif name:
                self.register_buffer(name, tensor)
        return [tensor for name, tensor in zip(self.names, tensors, strict=True) if not name]

    def forward(self, *passed: Tensor) -> Any:
        rest = iter(passed)
        return self.function(*[getattr(self, name) if name else next(rest) for name in self.names])


def observe(
    model: Model, run: Callable[..., Any], operands: Sequence[Operand], device: str
) -> Observation:
    """`run` is the model, or the model compiled."""
    arguments = make_arguments(operands, device)
    returned = run(*model.hold(operands, arguments.tensors))
    outputs = {f"output {at}": y for at, y in enumerate(returned)}
    storages = {f"storage {at}": x for at, x in enumerate(arguments.storages)}
    tensors = outputs | {name: x.detach() for name, x in storages.items()}
    owners: dict[int, str] = {}
    for name, x in (storages | outputs).items():
        owners.setdefault(x.untyped_storage().data_ptr(), name)
    places = {
        name: (owner, int(y.storage_offset()) if owner in storages else 0)
        for name, y in outputs.items()
        if y.numel() and (owner := owners[y.untyped_storage().data_ptr()])
    }
    changed = [x for x in arguments.tensors if x.grad_fn]
    ends = [y for y in (*outputs.values(), *changed) if y.requires_grad]
    if ends and arguments.leaves:
        seeds = list(map(_gradient_like, ends))
        gradients = torch.autograd.grad(ends, arguments.leaves, seeds, allow_unused=True)
        tensors |= {f"gradient {at}": x for at, x in enumerate(gradients) if x is not None}
    return Observation(tensors, places)


def _gradient_like(y: Tensor) -> Tensor:
    """Laid out like the output, since a compiled backward pass would make it so."""
    values = torch.randn(y.shape, generator=torch.Generator().manual_seed(y.numel()))
    return torch.empty_like(y).copy_(values)
