"""How one run's results differ from eager's."""

from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

# Relative and absolute: those of `torch.testing`, but float64 is held to more digits.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-10, 1e-10),
}
_ERROR_RATIO = 4  # ours to eager's, both from a float64 run


class Difference(NamedTuple):
    part: str  # "output", "gradient" or "input"
    kind: str
    detail: str

    def __str__(self):
        return f"{self.part} {self.kind}: {self.detail}"


def _form(x):
    """A stride says nothing where there is no second element."""
    laid_out = x.layout is torch.strided and x.numel()
    axes = zip(x.shape, x.stride(), strict=True) if laid_out else ()
    strides = [stride if size > 1 else None for size, stride in axes]
    return {"dtype": x.dtype, "shape": x.shape, "strides": strides, "flag": x.requires_grad}


def _plain(x):
    x = x.detach().to_dense().cpu().resolve_conj()
    return torch.view_as_real(x) if x.is_complex() else x


def _wrong(found, expected, precise):
    """Where it is neither near eager's value nor about as near to the true one as eager is."""
    if found.dtype not in _TOLERANCES:
        return found != expected
    rtol, atol = _TOLERANCES[found.dtype]
    dtype, found, expected = found.dtype, found.double(), expected.double()
    wrong = ~torch.isclose(found, expected, rtol, atol, equal_nan=True)
    if wrong.any() and (truth := precise()) is not None and truth.shape == found.shape:
        truth = truth.double()
        atol += _ERROR_RATIO * (expected - truth).nan_to_num(0, 0, 0).abs().max().item()
        wrong &= ~torch.isclose(found, truth, rtol, atol, equal_nan=True)
        wrong &= found != truth.to(dtype)
    return wrong


def _of_tensors(found, expected, precise, values):
    for (kind, ours), theirs in zip(_form(found).items(), _form(expected).values(), strict=True):
        if ours != theirs:
            yield kind, f"{ours}, not {theirs}"
            if kind in ("dtype", "shape"):
                return
    if values:
        found, expected = _plain(found), _plain(expected)
        wrong = _wrong(found, expected, precise)
        found, expected = (x if x.dtype.is_signed else x.double() for x in (found, expected))
        signs = (found == 0) & (expected == 0) & (found.signbit() != expected.signbit())
        finite = found.isfinite() & expected.isfinite()
        kinds = {"value": wrong & finite, "non-finite value": wrong & ~finite, "zero's sign": signs}
        for kind, mask in kinds.items():
            if mask.any():
                at = tuple(mask.nonzero()[0].tolist())
                share = f"{int(mask.sum())} of {mask.numel()}"
                yield kind, f"{found[at].item()}, not {expected[at].item()} at {at} ({share})"


def reconciled(found, expected, other):
    """`expected`, with `other`'s zero, infinity or NaN wherever `found` has that very one.

    Eager's kernels for two devices arrange a formula differently, and that shows in these values.
    """

    def choose(ours, theirs, others):
        tensors = ours, theirs, others
        if not all(isinstance(x, torch.Tensor) and x.layout is torch.strided for x in tensors):
            return theirs
        if len({(x.dtype, x.shape) for x in tensors}) > 1 or _plain(ours).dtype not in _TOLERANCES:
            return theirs
        a, b, c = map(_plain, tensors)
        same = ((a == c) & (a.signbit() == c.signbit())) | (a.isnan() & c.isnan())
        open_ = ((a == 0) & (b == 0)) | ~a.isfinite() | ~b.isfinite()
        chosen = torch.where(same & open_, c, b).contiguous()
        return torch.view_as_complex(chosen) if theirs.is_complex() else chosen

    return pytree.tree_map(choose, found, expected, other)


def differences(found, expected, precise, values=True):
    """Each is a dictionary of parts. `precise` gives one from float64, or None."""
    for part, tree in expected.items():
        ours, theirs = pytree.tree_leaves(found[part]), pytree.tree_leaves(tree)
        if len(ours) != len(theirs):
            yield Difference(part, "count", f"{len(ours)}, not {len(theirs)}")
            continue
        for at, (a, b) in enumerate(zip(ours, theirs, strict=True)):

            def truth(part=part, at=at, theirs=theirs):
                leaves = pytree.tree_leaves((precise() or {}).get(part, ()))
                return _plain(leaves[at]) if len(leaves) == len(theirs) else None

            if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
                for kind, detail in _of_tensors(a, b, truth, values):
                    yield Difference(part, kind, f"#{at} {detail}")
            elif type(a) is not type(b) or (values and repr(a) != repr(b)):
                yield Difference(part, "value", f"#{at} {a}, not {b}")
