"""A linear layer and a cross entropy, without the whole logits in memory."""

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import (
    assert_like_eager,
    compiled,
    fused,
    relative_error,
    torch_device,
    unfused,
)
from torch import fx
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

from fusermlir import FusionError
from fusermlir.analysis.products.tilings import Extents
from fusermlir.dialects import host
from fusermlir.dialects.target import DEFAULT_TARGET
from fusermlir.dialects.types import buffer_of
from fusermlir.passes.base import ProgramPass
from fusermlir.scalars.dtypes import DType
from fusermlir.torch import reports
from fusermlir.torch.options import Options
from fusermlir.torch.rewrite.decompositions import decomposition_table
from fusermlir.torch.rewrite.joint import rewrite_joint_graph
from fusermlir.torch.rewrite.logits import cut_logits, mark_logits
from fusermlir.torch.rewrite.logits.gain import prices
from fusermlir.torch.rewrite.logits.shifts import following
from fusermlir.torch.rewrite.logits.slabs import bounds_of

BATCH, LENGTH, HIDDEN, CLASSES = 2, 20, 16, 192
IN_SLABS = {"store_logits": False}


def _inputs(device, dtype=torch.float32, classes=CLASSES, length=LENGTH):
    torch.manual_seed(0)
    shapes = (BATCH, length, HIDDEN), (classes, HIDDEN), (classes,)
    learned = [torch.randn(shape).to(torch_device(device), dtype) / 2 for shape in shapes]
    labels = torch.randint(0, classes, (BATCH, length))
    labels[0, :3] = torch.tensor([-100, 0, classes - 1])
    return [*(x.requires_grad_() for x in learned), labels.to(torch_device(device))]


def plain(x, weight, bias, labels, **options):
    logits = F.linear(x, weight, bias).float()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def capped_and_shifted(x, weight, bias, labels):
    logits = (F.linear(x, weight, bias) / 3).tanh() * 3
    logits = logits.float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.flatten(0, 1), labels[..., 1:].flatten(), label_smoothing=0.1)


def weighted_classes_second(x, weight, bias, labels):
    logits, shares = F.linear(x, weight).transpose(1, 2), bias.detach().exp()
    return F.cross_entropy(logits, labels, shares, reduction="none") + bias.sum()


def by_hand_with_accuracy(x, weight, bias, labels):
    logits = x @ weight.t() * bias[0].exp()
    total = logits.logsumexp(-1)
    picked = logits.gather(-1, torch.stack([labels.abs(), labels.abs() // 2], -1)).sum(-1)
    return (total - picked + 1e-2 * total.square()).sum(), logits.argmax(-1)


def masked_with_entropy(x, weight, bias, labels):
    hidden = torch.arange(weight.shape[0], device=x.device) < 70  # a whole slab, and more
    logs = F.linear(x, weight, bias).masked_fill(hidden, -torch.inf).log_softmax(-1)
    entropy = (logs.exp() * logs.masked_fill(hidden, 0)).sum(-1).mean()
    return F.nll_loss(logs.flatten(0, 1), labels.flatten().clamp(min=70)) + entropy


def checkpointed(*inputs):
    return checkpoint(plain, *inputs, use_reentrant=False, reduction="sum")


LOSSES = [
    capped_and_shifted,
    weighted_classes_second,
    by_hand_with_accuracy,
    masked_with_entropy,
    checkpointed,
]


def _step(function, inputs):
    loss = function(*inputs)
    loss, *others = loss if isinstance(loss, tuple | list) else [loss]
    return loss, *others, *torch.autograd.grad(loss.sum(), inputs[:3])


def _rewritten(function, sizes):
    """Torch runs the rewritten graphs, op by op. `sizes` gets those of what follows a product."""

    class Measuring(fx.Interpreter):
        def run_node(self, node):
            made, products = super().run_node(node), (n for n in self.graph.nodes if "mm" in n.name)
            if isinstance(made, torch.Tensor) and node in following(list(products)):
                sizes.append(made.untyped_storage().nbytes() // made.itemsize)
            return made

    def partition(joint, inputs, **options):
        rewrite_joint_graph(joint.graph)
        mark_logits(joint.graph, Options(store_logits=False))
        return min_cut_rematerialization_partition(joint, inputs, **options)

    def compiler(module, _):
        cut_logits(module.graph)
        return make_boxed_func(Measuring(module).run)

    table = decomposition_table()
    return aot_function(function, compiler, partition_fn=partition, decompositions=table)


class _Buffers(ProgramPass):
    """Notes the bytes of each buffer of each region: inputs, outputs and workspaces."""

    name = "buffers"
    level = "gpu"
    sizes = None

    def run(self, program):
        ops = (op for op in program.block.ops if isinstance(op, host.AllocOp | host.InputOp))
        for buffer in (buffer_of(op.result) for op in ops):
            self.sizes.append(buffer.numel.evaluate(program.example()) * buffer.dtype.itemsize)


def _assert_as_near_as_eager(function, run, inputs):
    wide = [*(x.detach().float().requires_grad_() for x in inputs[:3]), inputs[3]]
    results = zip(_step(run, inputs), _step(function, inputs), _step(function, wide), strict=True)
    for ours, eager, exact in results:
        allowed = max(relative_error([eager], [exact]), torch.finfo(inputs[0].dtype).eps / 2)
        assert ours.dtype is eager.dtype
        assert relative_error([ours], [exact]) <= 1.1 * allowed
    assert not unfused()


@pytest.mark.parametrize("loss", LOSSES)
def test_the_rewritten_graphs_make_eagers_gradients_and_nothing_as_large_as_the_logits(loss):
    inputs, sizes = _inputs("sim", classes=325), []
    found = _step(_rewritten(loss, sizes), inputs)
    torch.testing.assert_close(found, _step(loss, inputs), rtol=2e-5, atol=2e-5)
    assert max(sizes) < BATCH * LENGTH * 325 // 2


def _watched(function, dynamic=False, **options):
    watcher = type("Buffers", (_Buffers,), {"sizes": []})()
    options |= {"passes": lambda steps: [*steps, watcher], **IN_SLABS}
    return compiled(function, fullgraph=True, dynamic=dynamic, options=options), watcher.sizes


def test_generated_slabs_have_no_buffer_as_large_as_the_logits(device):
    run, sizes = _watched(plain, products="generate")
    _assert_as_near_as_eager(plain, run, _inputs(device, torch.bfloat16))
    assert max(sizes) < BATCH * LENGTH * CLASSES * torch.bfloat16.itemsize
    assert "addmm" in fused()


@pytest.mark.gpu
@pytest.mark.parametrize("loss", [plain, *LOSSES])
def test_a_step_needs_less_memory_than_the_logits_would(loss):
    length, classes = 2048, 8197
    inputs = _inputs("cuda", torch.bfloat16, classes, length)
    run = compiled(loss, fullgraph=True, options=IN_SLABS)
    if loss in (plain, capped_and_shifted):
        _assert_as_near_as_eager(loss, run, inputs)
    _step(run, inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _step(run, inputs)
    logits = BATCH * length * classes * torch.bfloat16.itemsize
    assert torch.cuda.max_memory_allocated() - before < logits * 3 // 4


@pytest.mark.gpu
@pytest.mark.parametrize(("options", "in_slabs"), [({}, True), ({"store_logits": True}, False)])
def test_a_narrow_hidden_size_has_slabs_unless_they_are_refused(options, in_slabs):
    inputs = _inputs("cuda", torch.bfloat16, classes=32768, length=8192)
    _assert_as_near_as_eager(plain, compiled(plain, options=options), inputs)
    assert (len(reports()[-1].products) > 2) == in_slabs


@pytest.mark.gpu
@pytest.mark.parametrize("loss", LOSSES)
def test_float32_on_a_gpu(loss):
    assert_like_eager(loss, *_inputs("cuda"), tolerance=2e-5, options=IN_SLABS)


@pytest.mark.parametrize(("options", "slabs"), [({}, 1), (IN_SLABS, 8)])
def test_each_pass_computes_a_slab_once_and_equal_slabs_are_compiled_once(options, slabs):
    compiled(plain, options=options)(*_inputs("sim", classes=512, length=4)).backward()
    forward, backward = reports()
    again = ["addmm"] * bool(options)
    assert [entry.op for entry in forward.unfused] == ["addmm"] * slabs
    assert [entry.op for entry in backward.unfused] == [*again, "mm", "mm"] * slabs
    assert max(forward.distinct, backward.distinct) <= 6


def test_the_number_of_tokens_may_vary(device):
    run, sizes = _watched(capped_and_shifted, dynamic=True)
    for length in (20, 9):
        inputs = _inputs(device, classes=128, length=length)
        assert_like_eager(capped_and_shifted, *inputs, run=run, tolerance=2e-5)
    assert len(reports()) == 2
    assert max(sizes) <= BATCH * 20 * 128 * torch.float32.itemsize // 2


def test_inference_has_slabs_too_and_checks_its_labels():
    *inputs, labels = _inputs("sim")
    run = compiled(plain, options=IN_SLABS)
    with torch.no_grad():
        torch.testing.assert_close(run(*inputs, labels), plain(*inputs, labels))
        assert [entry.op for entry in reports()[0].unfused] == ["addmm"] * 3
        for wrong in (CLASSES, -1):
            with pytest.raises((FusionError, IndexError), match="out of range"):
                run(*inputs, labels.index_fill(1, torch.tensor([5]), wrong))


@pytest.mark.parametrize(
    ("more", "why"), [(torch.clone, "they are an output"), (lambda z: z.cumsum(1)[:, 5], "cumsum")]
)
def test_logits_that_are_needed_whole_are_stored_with_a_warning(more, why):
    def function(x, weight):
        logits = F.linear(x[0], weight)
        return logits.logsumexp(1), more(logits)

    with pytest.warns(UserWarning, match=f"stores the logits of .*test_logits.py.* whole: {why}"):
        assert_like_eager(function, *_inputs("sim")[:2], tolerance=1e-4, options=IN_SLABS)


@pytest.mark.parametrize("classes", [9, 128, 129, 197, 32000, 50257])
def test_all_slabs_but_a_thin_last_one_have_aligned_rows(classes):
    *starts, end = bounds = bounds_of(classes, 8)
    assert (starts[0], end, bounds) == (0, classes, sorted(set(bounds)))
    assert not any(start % 64 for start in starts)
    assert not classes % 8 or end - starts[-1] < 128


@pytest.mark.parametrize(("hidden", "pays"), [(64, True), (2048, False)])
def test_a_fourth_product_pays_only_for_a_narrow_hidden_size(hidden, pays):
    stored, in_slabs = prices(Extents(1, 16384, 65536, hidden), 8, DType.BF16, DEFAULT_TARGET)
    assert (in_slabs < stored) == pays


def test_logits_whose_maximum_has_a_gradient_are_stored(normal):
    def loss(x, weight, labels):
        logits = x @ weight.t()
        return F.cross_entropy(logits, labels) + logits.amax(-1).square().mean()

    x, weight = normal(6, 4, requires_grad=True), normal(101, 4, requires_grad=True)
    labels, options = torch.arange(6, device=x.device), {"store_logits": False}
    with pytest.warns(UserWarning, match="for the gradient of their maximum"):
        assert_like_eager(loss, x, weight, labels, options=options)
