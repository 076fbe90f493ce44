"""The most memory that attention's forward and backward hold, and that at ten times the length."""

import gc
import sys
from collections.abc import Callable

import torch

from bench import attention, contractions
from bench.measuring import OURS, torch_backend

_HEADS, _WIDTH, _LENGTH = 16, 64, 2048
# With the shapes of their parameters, which all learn.
VARIANTS: dict[Callable, list[tuple[int, ...]]] = {
    contractions.causal_attention: [],
    contractions.capped_window_attention: [],
    attention.dropped_attention: [],
    attention.sloped_attention: [(_HEADS, 1, 1)],
    attention.bucketed_attention: [(32, _HEADS)],
    attention.sunk_attention: [(_HEADS, 1, 1)],
}


def peak_bytes(function: Callable, length: int) -> int:
    """With the inputs and the gradients."""
    torch.compiler.reset()
    compiled = torch.compile(function, backend=torch_backend(OURS), dynamic=False)
    shapes = [(1, _HEADS, length, _WIDTH)] * 4 + VARIANTS[function]
    grad, *inputs = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for shape in shapes
    )
    torch.autograd.grad(compiled(*inputs), inputs, grad)  # compiling takes memory of its own
    gc.collect()
    before = torch.cuda.memory_allocated() - sum(x.nbytes for x in (grad, *inputs))
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(compiled(*inputs), inputs, grad)
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU")
    print(torch.cuda.get_device_name(), f"; MB at lengths {_LENGTH} and {10 * _LENGTH}")
    for function in VARIANTS:
        short, long = (peak_bytes(function, _LENGTH * times) / 1e6 for times in (1, 10))
        print(f"{function.__name__:28}{short:8.1f}{long:8.1f}{long / short:6.1f} times")


if __name__ == "__main__":
    main()
