"""Bit fields become an atom's operand two at a time, with the values that one at a time gives."""

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import compiled, torch_device

from fusermlir.dialects.scalar import ApplyOp
from fusermlir.passes.base import ProgramPass
from fusermlir.torch import reports

ROWS, DEPTH = 16, 256


def _joined(*fields):
    return torch.stack(fields, -1).flatten(1)


def _nibbles(p):
    return _joined(p & 15, p >> 4)


def _of_words(p):
    return (p[..., None] >> torch.arange(0, 32, 4, device=p.device, dtype=p.dtype) & 15).flatten(1)


# The stored dtype, the fields in each, whether pairs apply, and the weights from (stored, s, z).
FORMS = {
    "offset": (torch.uint8, 2, True, lambda p, s, z: (_nibbles(p).to(s) - 8) * s),
    "signed": (torch.int8, 2, True, lambda p, s, z: _joined(p << 4 >> 4, p >> 4).to(s) * s),
    "words": (torch.int32, 8, True, lambda p, s, z: (_of_words(p) - z).to(s) * s),
    "two bits, highest first": (
        *(torch.uint8, 4, True),
        lambda p, s, z: _joined(*(p >> n & 3 for n in (6, 4, 2, 0))).to(s) * s + z.to(s),
    ),
    "bytes": (torch.int8, 1, True, lambda p, s, z: p.to(s) * s),
    "wrapping": (torch.uint8, 2, False, lambda p, s, z: (_nibbles(p) - 8).to(s) * s),
    "inexact zero point": (torch.uint8, 2, False, lambda p, s, z: (_nibbles(p).to(s) - s) * s),
    "mask with a gap": (torch.uint8, 2, False, lambda p, s, z: _joined(p & 13, p >> 4).to(s) * s),
}


def _weights(form, inputs, *, in_pairs):
    """As the atoms get them, which rows of the identity pick out, and the functions used."""
    functions = set()

    class Watcher(ProgramPass):
        name, level = "watcher", "gpu"

        def run(self, program):
            functions.update(op.function.data for op in program.walk() if isinstance(op, ApplyOp))

    def passes(steps):
        return [*(step for step in steps if in_pairs or step.name != "pair-operands"), Watcher()]

    def product(x, stored, *groups):
        return F.linear(x, form(stored, *(g.repeat_interleave(64, 1) for g in groups)))

    options = {"products": "generate", "passes": passes}
    run, (_, scale, _) = compiled(product, options=options), inputs
    rows = torch.eye(scale.shape[1] * 64).to(scale)[torch.arange(32) * 37 % (scale.shape[1] * 64)]
    return run(rows, *inputs), functions


@pytest.mark.parametrize("number", range(len(FORMS)), ids=list(FORMS))
def test_pairs_keep_the_values(device, number):
    stored, each, applies, form = list(FORMS.values())[number]
    dtype = torch.float16 if stored is torch.int8 else torch.bfloat16
    depth, limits = DEPTH + 64 * (number % 3 == 1), torch.iinfo(stored)
    torch.manual_seed(number)
    scale = torch.randn(ROWS, depth // 64).to(dtype)
    packed = torch.randint(limits.min, limits.max + 1, (ROWS, depth // each), dtype=stored)
    zero = torch.randint(16, scale.shape, dtype=torch.uint8)
    inputs = [x.to(torch_device(device)) for x in (packed, scale, zero)]
    found, functions = _weights(form, inputs, in_pairs=True)
    assert ("permute_bytes" in functions) == applies
    if applies:
        assert torch.equal(found, _weights(form, inputs, in_pairs=False)[0])


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: _joined(a >> 4, b >> 4),
        lambda a, _: _joined(a.view(torch.int8) << 4 >> 4, a.view(torch.int8) >> 4),
    ],
    ids=["two tensors", "two views"],
)
def test_fields_of_two_sources_take_turns(device, join):
    def product(x, a, b):
        return F.linear(x, join(a, b).to(x))

    torch.manual_seed(0)
    stored = torch.randint(256, (2, 32, DEPTH // 2), dtype=torch.uint8)
    inputs = [
        x.to(torch_device(device)) for x in (torch.randint(-1, 2, (4, DEPTH)).half(), *stored)
    ]
    found = compiled(product, options={"products": "generate"})(*inputs)
    assert torch.equal(found, product(*inputs)) and not reports()[-1].unfused


def _down_columns(p):
    shifts = torch.arange(0, 32, 4, device=p.device, dtype=p.dtype)[:, None]
    return (p[:, None] >> shifts & 15).flatten(0, 1)


# From words [K / 8, N], bytes [K, N], scales [groups, N], and indices below 4 along K and N.
LOOKED_UP = {
    "reordered groups": lambda p, b, s, k, n: (_down_columns(p) - 8).to(s) * s[k],
    "packed zeros": lambda p, b, s, k, n: (
        (_down_columns(p) - _of_words(p[:4, : len(n) // 8])[k]).to(s) * s[k]
    ),
    "padded": lambda p, b, s, k, n: F.pad((_down_columns(p) - 8).to(s) * s[k], (0, 8)),
    "scales of bytes": lambda p, b, s, k, n: b.to(s) * s[k],
    "computed index": lambda p, b, s, k, n: b.to(s) * s[3 - k] + (k[:, None] - 1).to(s),
    "index of an index": lambda p, b, s, k, n: b[k[k] * 7].to(s),
    "along both axes": lambda p, b, s, k, n: b.to(s) * s[k[:, None], n],
    "table of values": lambda p, b, s, k, n: s[0][_down_columns(p)] * s[k],
}


@pytest.mark.parametrize("form", LOOKED_UP)
def test_weights_that_run_across_memory_may_be_looked_up(device, form):
    def product(x, *stored):
        return x @ LOOKED_UP[form](*stored)

    torch.manual_seed(0)
    words = torch.randint(-(2**31), 2**31, (DEPTH // 8, 64), dtype=torch.int32)
    small = torch.randint(-3, 4, (DEPTH, 64), dtype=torch.int8)
    x, scales = (torch.randint(-1, 2, shape).half() for shape in ((4, DEPTH), (4, 64)))
    inputs = x, words, small, scales, torch.randint(4, (DEPTH,)), torch.randint(4, (64,))
    inputs = [each.to(torch_device(device)) for each in inputs]
    found = compiled(product, options={"products": "generate"})(*inputs)
    assert torch.equal(found, product(*inputs)) and not reports()[-1].unfused
