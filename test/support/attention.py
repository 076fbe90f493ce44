"""Small attention of many kinds, and a way to see that its scores are never stored."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import compiled, relative_error, torch_device
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils import _pytree as pytree

from bench import contractions as suite
from fusermlir.catalog import parse_passes
from fusermlir.dialects import gpu, host, tiles
from fusermlir.dialects.types import buffer_of
from fusermlir.passes.base import ProgramPass
from fusermlir.torch import reports

PATHS = {"warpgroups": "", "warps": "chain-contractions{portable=true}"}


class Variant(NamedTuple):
    function: object
    more: object = lambda r, m, n: []  # further inputs
    queries: int = 264
    keys: int = 264
    width: int = 32
    heads: tuple = (1, 1)  # of the queries, and of the keys
    skips: bool = False
    dtype: torch.dtype = torch.bfloat16


def _at(x):
    return torch.arange(x.shape[-2], device=x.device)


def plain(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def window(q, k, v):
    near = (_at(q)[:, None] - _at(k)).abs() <= 40
    return torch.where(near, 20 * torch.tanh(q @ k.mT / 80), -math.inf).softmax(-1) @ v


def alibi(q, k, v, slopes):
    scores = (q @ k.mT * 0.2).float() + slopes.detach()[:, None, None] * (_at(k) - _at(q)[:, None])
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(hidden, -math.inf).softmax(-1).to(v.dtype) @ v


def documents(q, k, v, ids):
    return suite._attend(q @ k.mT * 0.2, v, ids[:, None] == ids)


def padded(q, k, v, lengths):
    """As transformers masks, with the least float. The first row is hidden whole."""
    hidden = (_at(k) >= lengths[:, None]).to(q.dtype) * torch.finfo(torch.bfloat16).min
    return F.softmax(q @ k.mT * 0.2 + hidden, -1, dtype=torch.float32).to(q.dtype) @ v


def least_float(q, k, v, lengths):
    """A mask as transformers builds it. The first row is hidden whole."""
    hidden = torch.where(_at(k) < lengths[:, None] // 4, 0, torch.finfo(torch.bfloat16).min)
    scores = q @ k.mT * 0.2 + hidden.to(q.dtype)[None, None]
    return F.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ v


def sinks(q, k, v, sinks):
    """As gpt-oss has them."""
    scores = torch.cat([q @ k.mT * 0.2, sinks.expand(*q.shape[:-1], -1)], dim=-1)
    scores = scores - scores.max(dim=-1, keepdim=True).values
    return F.softmax(scores, dim=-1, dtype=scores.dtype)[..., :-1] @ v


def sigmoid(q, k, v):
    return torch.sigmoid(q @ k.mT * 0.2 - 3) @ v


def grouped(q, k, v):
    """Heads last in memory, and repeated as models repeat them."""
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    times = q.shape[1] // k.shape[1]
    k, v = (x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2) for x in (k, v))
    return plain(q, k, v).transpose(1, 2).flatten(2)


def called(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def called_with_mask(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def _seen(r, m, n):
    return [(r(m, n) > 0).index_fill(0, r(1).long() * 0 + 3, False)]


def _lengths(r, m, n):
    return [torch.arange(m, device=r(1).device) * 7 % n]


VARIANTS = {
    "plain": Variant(plain, queries=72, keys=256, width=64),
    "causal": Variant(suite.causal_attention, skips=True, width=128),
    "window": Variant(window, queries=300, keys=330, skips=True, dtype=torch.float16),
    "biased": Variant(suite.biased_attention, lambda r, m, n: [r(m, n)], 70, heads=(2, 2)),
    "alibi": Variant(alibi, lambda r, m, n: [r(1).float().abs() / 8], width=80, skips=True),
    "documents": Variant(documents, lambda r, m, n: [_lengths(r, m, n)[0] // 90], width=96),
    "long_documents": Variant(
        documents, lambda r, m, n: [_lengths(r, m, 7 * n)[0] // 1300], 520, 520, 16, (2, 2), True
    ),
    "valid_length": Variant(
        called_with_mask,
        lambda r, m, n: [_lengths(r, n, 7 * n)[0][None] < 2000],
        1,
        520,
        16,
        (70, 70),
        True,
    ),
    "padded": Variant(padded, _lengths, 40, 270),
    "sinks": Variant(sinks, lambda r, m, n: [r(1, 1) + 4], 40),
    "sigmoid": Variant(sigmoid, queries=40),
    "wide": Variant(plain, queries=24, keys=256, width=256),
    "short": Variant(plain, queries=49, keys=49, heads=(3, 3)),
    "grouped": Variant(grouped, queries=66, heads=(4, 2)),
    "decoding": Variant(grouped, queries=1, keys=1031, width=64, heads=(8, 2), skips=True),
    "one_query": Variant(plain, queries=1, keys=600, heads=(2, 2)),
    "called": Variant(called, queries=130, heads=(2, 1), skips=True),
    "called_with_mask": Variant(called_with_mask, _seen, queries=20),
}


LEAST_FLOAT = Variant(least_float, _lengths, 512, 1024, 16, (2, 2))


def flexed(device):
    where = torch_device(device)
    ids = torch.arange(256, device=where) // 100
    mask = create_block_mask(
        lambda b, h, i, j: (i >= j) & (ids[i] == ids[j]), None, None, 256, 256, device=where
    )

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (j - i) * 0.01 * h, mask)

    return Variant(attend, queries=256, keys=256, heads=(2, 2), skips=True)


def on_devices(cases, simulated):
    """Parameters that begin with the device. The simulator is slow, so it gets only some."""
    assert set(simulated) <= set(cases)
    rows = [case if isinstance(case, tuple) else (case,) for case in (*simulated, *cases)]
    on_gpu = (pytest.param("cuda", *row, marks=pytest.mark.gpu) for row in rows[len(simulated) :])
    return [*(("sim", *row) for row in rows[: len(simulated)]), *on_gpu]


def inputs_of(variant, device, *, grad=False):
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape).to(torch_device(device), variant.dtype)

    (own, shared), m, n = variant.heads, variant.queries, variant.keys
    operands = [random(1, h, count, variant.width) for h, count in ((own, m), *[(shared, n)] * 2)]
    return [x.requires_grad_(grad) for x in operands] + variant.more(random, m, n)


class Seen(NamedTuple):
    chains: list  # the reason for the schedule of each
    atoms: set
    buffers: list  # their shapes


def generated(function, spelled="", *, dynamic=False, **options):
    """The compiled function, and what is seen of its kernels."""
    changed = {step.name: step for step in parse_passes(spelled)} if spelled else {}
    seen = Seen([], set(), [])

    class Watcher(ProgramPass):
        name, level = "watcher", "gpu"

        def run(self, program):
            for op in program.walk():
                if isinstance(op, gpu.KernelOp) and op.scheduler.data == "chains":
                    seen.chains.append(op.reason.data)
                elif isinstance(op, tiles.MmaOp):
                    seen.atoms.add(op.atom.data)
                elif isinstance(op, host.AllocOp):
                    shape = buffer_of(op.result).shape
                    seen.buffers.append([n.evaluate(program.example()) for n in shape])

    options = {"attention": "generate"} | options
    options["passes"] = lambda steps: [*(changed.get(s.name, s) for s in steps), Watcher()]
    return compiled(function, fullgraph=True, dynamic=dynamic, options=options), seen


def library_calls():
    return [entry.op for graph in reports() for entry in graph.unfused]


def results(function, inputs):
    outputs = pytree.tree_leaves(function(*inputs))
    learned = [x for x in inputs if x.requires_grad]
    seeds = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y) for y in outputs]
    return [*outputs, *(torch.autograd.grad(outputs, learned, seeds) if learned else ())]


def assert_near_float32(run, function, inputs):
    """No further from the results in float32 than eager's are, nor than a few roundings."""
    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    found = zip(
        results(run, inputs), results(function, inputs), results(function, wide), strict=True
    )
    for ours, its, exact in found:
        assert (ours.shape, ours.dtype) == (its.shape, its.dtype)
        allowed = max(1.1 * relative_error([its], [exact]), torch.finfo(ours.dtype).eps * 0.6)
        assert relative_error([ours], [exact]) <= allowed
