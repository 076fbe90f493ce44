"""Ways to run a program in eager torch that show how far its results can be trusted."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusermlir.index.layout import may_overlap
from fusermlir.torch.graph import op_name

_LARGEST = 1000  # so that casts and 16-bit floats do not overflow
# These only choose among their operands, or make constants.
_EXACT = frozenset(
    """
    abs amax amin cat clamp clone constant_pad_nd copy embedding empty empty_like empty_strided fill
    flip full full_like gather index index_copy index_fill index_select lift_fresh masked_fill max
    max_pool2d_with_indices maximum min minimum neg new_empty new_empty_strided new_zeros ones_like
    randn relu repeat roll scalar_tensor select_backward sgn sign slice_backward stack
    threshold_backward tril triu where zero zeros zeros_like _efficientzerotensor _unsafe_view
    """.split()  # noqa: SIM905
)


class Undefined(Exception):
    """Torch promises nothing about what the program does."""


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def _shares(x: Tensor, y: Tensor) -> bool:
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()


def _overlaps_unnoticed(x: Tensor) -> bool:
    """Torch knows an overlap only by a stride of zero."""
    return may_overlap(x.shape, x.stride()) and all(x.stride())


def _has_residues(x: Tensor) -> bool:
    """Elements that may be all that is left of terms that cancel. No noise makes those zero."""
    if not x.is_floating_point() or not x.numel():
        return False
    return bool(((x != 0) & (x.abs() <= 4 * torch.finfo(x.dtype).eps * x.abs().max())).any())


def _flaw_on_host(name: str, args: Any) -> str | None:
    """Where eager's kernels for the CPU are no reference."""
    if "batch_norm" in name and any(x.stride() == (0,) for x in _tensors(args)):
        return "reads past an expanded weight in its gradient"
    if name == "pixel_unshuffle" and not args[0].numel():
        return "gives an empty tensor its operand's shape"
    if name == "native_group_norm":
        x, *parameters = _tensors(args)
        channels, positions, groups = args[4:7]
        if channels * positions == groups:
            return "rounds away its bias's last digits where a group has one element"
        learns_only_parameters = not x.requires_grad and any(p.requires_grad for p in parameters)
        if learns_only_parameters and not x.is_contiguous():
            return "crashes in the gradient of its parameters alone, with channels last"
    return None


class Defined(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Refuses writes whose result depends on their order, and values that are out of bounds."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._with_scratch: list[Tensor] = []  # a loss's sum keeps the memory of its terms

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op_name(op) == "as_strided" and any(_shares(args[0], x) for x in self._with_scratch):
            raise Undefined(f"{op} could read what an op left in its result's memory")
        if flaw := _flaw_on_host(op_name(op), args):
            raise Undefined(f"on the host, {op} {flaw}")
        if (kwargs or {}).get("dtype") is torch.bool and any(map(_has_residues, _tensors(args))):
            raise Undefined(f"{op} asks whether a rounding error is zero")
        if op_name(op).endswith("_scatter") and _overlaps_unnoticed(args[0]):
            raise Undefined(f"{op} writes to a copy whose memory overlaps as its base's does")
        if op._schema.is_mutable:
            target, *others = _tensors((args, kwargs))
            if any(_shares(target, x) for x in others) or may_overlap(
                target.shape, target.stride()
            ):
                raise Undefined(f"{op} writes to memory that overlaps")
        result = op(*args, **(kwargs or {}))
        if "loss" in op_name(op):
            self._with_scratch += _tensors(result)
        if not op.is_view and "empty" not in op_name(op) and "pool" not in op_name(op):
            for x in _tensors(result):
                if x.is_floating_point() and op_name(op) in ("masked_fill", "_to_copy"):
                    x = x.masked_fill(x.isneginf(), 0)  # attention's mask
                if x.dtype is not torch.bool and not (x.abs() <= _LARGEST).all():
                    raise Undefined(f"{op} gives a value that is too large")
        return result


class Rounding(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Moves each inexact result at random, by as much as another way to compute it might."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = [x for x in _tensors(args) if x.is_floating_point() and x.numel()]
        if op.is_view or op_name(op).rstrip("_") in _EXACT:
            return op(*args, **(kwargs or {}))
        # A result that cancels keeps the error of its terms.
        largest = max((float(x.abs().nan_to_num(0, 0, 0).max()) for x in read), default=0)
        unit = max((torch.finfo(x.dtype).eps for x in read), default=0)
        if "norm" in op_name(op):  # it magnifies the rounding of a row whose elements are alike
            most = max(x.numel() for x in read)
            rows = {id(x): x + self._noise(x) * unit * x for x in read if x.numel() == most}
            args = [rows.get(id(x), x) for x in args]
        result = op(*args, **(kwargs or {}))
        for y in _tensors(result):
            if (
                y.is_floating_point()
                and not y._is_zerotensor()
                and not may_overlap(y.shape, y.stride())
            ):
                error = max(unit, torch.finfo(y.dtype).eps) * (y.abs() + largest)
                y.copy_(y + self._noise(y) * error)
        return result

    def _noise(self, x: Tensor) -> Tensor:
        return (torch.rand(x.shape, generator=self._generator) * 2 - 1).to(x)
