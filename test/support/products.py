"""Small products of many kinds, and a way to run them on each path to the tensor cores."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from support.torch_backend import compiled, relative_error, torch_device, unfused
from torch.utils import _pytree as pytree

from bench import contractions as suite
from bench import fresh_contractions as fresh
from fusermlir.catalog import parse_passes
from fusermlir.dialects import gpu, tiles
from fusermlir.passes.base import ProgramPass

PATHS = {
    "warpgroups": "",
    "warps": "choose-atoms{portable=true}",
    "cluster": "schedule-products{rows=128 columns=256 warps=8 teams=1 cluster=2}",
    "teams": "schedule-products{rows=64 warps=4 teams=2 cluster=1 stages=3}",
}


class Case(NamedTuple):
    function: object
    make: object  # of a maker of random tensors, the inputs
    kernels: int = 1


def _whole(r, low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, device=r(1).device, dtype=dtype)


def _head_norm(x, weight, scale):
    return F.rms_norm(F.linear(x, weight).view(x.shape[0], -1, 64), (64,), scale, 1e-6)


def _heads_first(x, weight, bias):
    return F.linear(x, weight, bias).view(2, -1, 2, 64).transpose(1, 2).contiguous()


def _logits_and_loss(x, weight, bias):
    logits = F.linear(x, weight, bias)
    return logits, logits.float().logsumexp(1)


def _logits_and_labels(x, weight, labels):
    logits = F.linear(x, weight)
    return logits, F.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="none")


def _mirrored(x, weight):
    return (y := F.linear(x, weight)) + y.flip(1)


def _three(x, *weights):
    first, second, third = (F.linear(x, weight) for weight in weights)
    return first * second + third


def _beside_a_plain_sum(grad, x, weight):
    return grad.t() @ x, grad @ weight


def _of_a_table(x, packed, table):
    return F.linear(x, table[torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()])


def _of_thirds(x, packed):
    return x @ torch.stack([packed & 3, packed >> 2 & 3, packed >> 4], 1).flatten(0, 1).to(x.dtype)


def _words(r, *shape):
    return _whole(r, -(2**31), 2**31 - 1, *shape, dtype=torch.int32)


def _scaled(a, b, rows, columns):
    if a.dtype is torch.float32:
        return a @ b * rows * columns
    return torch._scaled_mm(a, b, rows, columns, out_dtype=torch.bfloat16, use_fast_accum=True)


def _fp8(r):
    a, b = (r(n, 160).to(torch.float8_e4m3fn) for n in (80, 48))
    return [a, b.t(), r(80, 1).float(), r(1, 48).float()]


def _bytes(r, *shape):
    return _whole(r, -128, 128, *shape, dtype=torch.int8)


TILED = {
    "rows_by_rows": Case(torch.mm, lambda r: [r(192, 136), r(264, 136).t()]),
    "rows_by_columns": Case(torch.mm, lambda r: [r(136, 200), r(200, 72)]),
    "columns_by_columns": Case(torch.mm, lambda r: [r(200, 136).t(), r(200, 72)]),
    "odd_sizes": Case(torch.mm, lambda r: [r(67, 75), r(75, 41)], 3),
    "sliced": Case(lambda a, b: a[8:, 16:] @ b[:, :40], lambda r: [r(72, 88), r(72, 64)]),
    "batches": Case(torch.bmm, lambda r: [r(3, 70, 64), r(3, 40, 64).mT]),
    "few_tiles": Case(torch.mm, lambda r: [r(64, 4096), r(64, 4096).t()], 2),
    "float16": Case(torch.mm, lambda r: [r(72, 64).half(), r(64, 48).half()]),
    "int8": Case(torch._int_mm, lambda r: [_bytes(r, 72, 160), _bytes(r, 48, 160).t()]),
    "fp8": Case(_scaled, _fp8),
    "gelu": Case(suite.linear_gelu, lambda r: [r(136, 96), r(136, 96), r(136)]),
    "gated": Case(suite.gated_up, lambda r: [r(72, 64), r(136, 64), r(136, 64)]),
    "gated_backward": Case(
        suite.gated_backward, lambda r: [r(72, 64), r(64, 136), r(72, 136), r(72, 136)]
    ),
    "bias_gradient": Case(
        suite.gelu_backward_with_bias, lambda r: [r(200, 64), r(64, 136), r(200, 136)], 2
    ),
    "rotation": Case(
        suite.project_rope, lambda r: [r(72, 64), r(256, 64), r(72, 1, 128), r(72, 1, 128)]
    ),
    "head_norm": Case(_head_norm, lambda r: [r(72, 64), r(192, 64), r(64)]),
    "gated_and_turned": Case(
        fresh.gated_channels_first, lambda r: [r(72, 64), r(72, 64), r(72, 64)]
    ),
    "rotated_head_norm": Case(
        fresh.rotated_head_norm, lambda r: [r(72, 64), r(256, 64), r(128), *r(2, 72, 1, 128)]
    ),
    "gated_and_ragged": Case(
        fresh.gated_channels_first, lambda r: [r(77, 64), r(40, 64), r(40, 64)]
    ),
    "heads_first": Case(_heads_first, lambda r: [r(144, 64), r(128, 64), r(128)]),
    "cross_entropy": Case(
        suite.linear_cross_entropy, lambda r: [r(72, 64), r(600, 64), _whole(r, 0, 600, 72)], 2
    ),
    "odd_logits": Case(_logits_and_loss, lambda r: [r(72, 64), r(333, 64), r(333)], 2),
    "stored_logits": Case(
        _logits_and_labels, lambda r: [r(2, 36, 64), r(328, 64), _whole(r, 0, 328, 72)], 3
    ),
    "nearest": Case(suite.nearest_code, lambda r: [r(72, 64), r(328, 64)], 3),
    "mirrored": Case(_mirrored, lambda r: [r(40, 32), r(64, 32)]),
    "three": Case(_three, lambda r: [r(40, 32), *(r(72, 32) for _ in range(3))], 2),
    "beside_a_sum": Case(_beside_a_plain_sum, lambda r: [r(4, 40), r(4, 64), r(40, 64)], 2),
}
STREAMED = {
    "gated": Case(suite.decode_gated_up, lambda r: [r(2, 256), r(256), r(40, 256), r(40, 256)], 2),
    "residual": Case(suite.decode_residual, lambda r: [r(19, 328), r(50, 328), r(19, 50)]),
    "int8": Case(suite.decode_int8, lambda r: [r(16, 512), _bytes(r, 48, 512), r(48)]),
    "int4": Case(
        suite.decode_int4,
        lambda r: [r(1, 512), _whole(r, 0, 256, 48, 256, dtype=torch.uint8), r(48, 4)],
    ),
    "table": Case(
        _of_a_table, lambda r: [r(8, 272), _whole(r, 0, 256, 40, 136, dtype=torch.uint8), r(16)]
    ),
    "gguf": Case(fresh.of_blocks, lambda r: [r(5, 288), _bytes(r, 40, 9, 16).byte(), r(40, 9)]),
    "gptq": Case(
        fresh.of_words(0), lambda r: [r(3, 256), _words(r, 32, 40), _words(r, 2, 5), r(2, 40)]
    ),
    "awq": Case(
        fresh.of_words(1), lambda r: [r(19, 96), _words(r, 96, 18), _words(r, 3, 18), r(3, 144)]
    ),
    "bytes_across": Case(lambda x, w: x @ w.to(x.dtype), lambda r: [r(9, 77), _bytes(r, 77, 37)]),
    "thirds_across": Case(_of_thirds, lambda r: [r(5, 108), _bytes(r, 36, 32)]),
    "stored_across": Case(lambda x, w: x @ w.cumsum(0), lambda r: [r(5, 64), r(64, 48)], 2),
    "experts": Case(
        fresh.chosen_experts,
        lambda r: [r(3, 1, 64), r(4, 64, 48), _whole(r, 0, 4, 3)],
    ),
}


class Watcher(ProgramPass):
    """Notes the atoms of each kernel that is compiled."""

    name = "watcher"
    level = "gpu"
    kernels = None

    def run(self, program):
        for kernel in (op for op in program.walk() if isinstance(op, gpu.KernelOp)):
            self.kernels.append(
                {op.atom.data for op in kernel.walk() if isinstance(op, tiles.MmaOp)}
            )


def generated(function, spelled="", *, dynamic=False, **options):
    """The compiled function, and a list that gets the atoms of each of its kernels."""
    changed = {step.name: step for step in parse_passes(spelled)} if spelled else {}
    watcher = type("Watcher", (Watcher,), {"kernels": []})()

    def passes(steps):
        return [*(changed.get(step.name, step) for step in steps), watcher]

    options = {"products": "generate", "attention": None, "passes": passes} | options
    options = {name: value for name, value in options.items() if value}
    return compiled(function, fullgraph=True, dynamic=dynamic, options=options), watcher.kernels


def inputs_of(case, device):
    torch.manual_seed(0)
    where = torch_device(device)
    return case.make(lambda *shape: (torch.randn(shape) / 2).to(where, torch.bfloat16))


def assert_near_float32(run, function, inputs):
    """No further from the result in float32 than eager's is, nor than a rounding."""
    found = pytree.tree_leaves(run(*inputs))
    eager = [x.cpu() for x in pytree.tree_leaves(function(*inputs))]
    wide = [x.cpu().float() if x.is_floating_point() else x.cpu() for x in inputs]
    for ours, its, exact in zip(found, eager, pytree.tree_leaves(function(*wide)), strict=True):
        assert (ours.shape, ours.dtype, ours.stride()) == (its.shape, its.dtype, its.stride())
        if ours.is_floating_point():
            allowed = 1.1 * max(relative_error([its], [exact]), torch.finfo(ours.dtype).eps / 2)
            assert relative_error([ours.cpu()], [exact]) <= allowed
        else:
            assert torch.equal(ours.cpu(), exact)
    assert not unfused()
