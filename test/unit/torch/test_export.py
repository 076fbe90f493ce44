"""An exported model gives eager's results with no compiler, and refuses what it cannot run."""

import collections
import copy
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.saving import forbid_compiling, rewritten, with_manifest
from support.torch_backend import fused, unfused
from torch.export import Dim
from torch.testing import assert_close

import fusermlir
from fusermlir import FusionError
from fusermlir.torch import export, load, reports
from fusermlir.torch.lower.conversion import Region
from fusermlir.torch.partition.symbols import symbol_hint
from fusermlir.torch.saved import rehearsals

KEPT = Path(__file__).parent / "saved" / "tagger-1.fuser"
Pair = collections.namedtuple("Pair", "first second")


class Tagger(torch.nn.Module):
    """The kept file holds it, with `ids` of shape [up to 4, 2 * n]."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(8, 4)
        self.head = torch.nn.Linear(4, 8, bias=False)
        self.head.weight = self.table.weight
        self.table.weight.data = torch.arange(32.0).cos().view(8, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, scale):
        self.calls += 1
        scores = self.head(self.table(ids) * scale)
        return {"best": scores.amax(-1), "more": [self.calls * 2, None]}


TAGGER_SHAPES = {0: Dim("batch", max=4), 1: 2 * Dim("pairs", max=4)}, None


@pytest.fixture
def path(tmp_path):
    reports(clear=True)
    return tmp_path / "model.fuser"


def test_all_sizes_run_with_no_compiler(normal, path, monkeypatch):
    device = normal(1).device
    model = Tagger().to(device)
    export(model, (torch.zeros(3, 4, dtype=int, device=device), 0.5), path, TAGGER_SHAPES)
    assert {"embedding", "amax"} <= fused() and not unfused()
    forbid_compiling(monkeypatch)
    run = load(path)
    for shape in [(3, 4), (1, 2), (4, 8), (2, 6), (1, 8)]:
        ids = torch.randint(8, shape, device=device)
        assert_close(run(ids, 0.5), model(ids, 0.5))
    assert_close(run(ids.mT.contiguous().mT, 0.5), model(ids, 0.5))


def test_the_kept_file_opens_without_dynamo_or_a_pass():
    script = f"""
import sys, torch
from fusermlir.torch import load
print(load({str(KEPT)!r})(torch.arange(6).view(1, 6), 0.5)["best"].tolist())
assert not {{"torch._dynamo", "fusermlir.pipeline"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = Tagger()(torch.arange(6).view(1, 6), 0.5)["best"]
    assert_close(torch.tensor(eval(result.stdout)), expected)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda f, ids: f(ids), "args must have 2 items, got 1"),
        (lambda f, ids: f(ids, 0.5, fast=True), r"kwargs must have the keys \[\], got \['fast'\]"),
        (lambda f, ids: f(ids, 0.25), r"args\[1\] must be 0.5"),
        (lambda f, ids: f(ids.numpy(), 0.5), "must be a dense tensor, got a ndarray"),
        (lambda f, ids: f(ids.int(), 0.5), "must have dtype torch.int64, got torch.int32"),
        (lambda f, ids: f(ids.to("meta"), 0.5), "must be on cpu, got meta"),
        (lambda f, ids: f(ids[0], 0.5), "must have rank 2, got 1"),
        (lambda f, ids: f(ids[:, :3], 0.5), r"args\[0\].size\(1\) must be .*2.*, got 3"),
        (lambda f, ids: f(ids.repeat(3, 1), 0.5), r"needs .* = 6 by args\[0\].size\(0\)"),
    ],
)
def test_inputs_that_break_a_guard(call, complaint):
    with pytest.raises(FusionError, match=complaint):
        call(load(KEPT), torch.zeros(2, 4, dtype=int))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-40]), "is cut short"),
        (lambda p: p.write_bytes(p.read_bytes().replace(b"\0\0\x80\x3f", b"1234")), "is damaged"),
        (lambda p: rewritten(p, "weights/0", lambda data: data[:8]), "is damaged"),
        (lambda p: with_manifest(p, calls=[]), "is damaged"),
        (lambda p: with_manifest(p, calls=[{"op": "print", "args": []}]), "is damaged"),
        (lambda p: with_manifest(p, calls=[{"op": "no.such.op"}]), "needs the op no.such.op"),
        (lambda p: with_manifest(p, version=2), "is too new"),
        (lambda p: with_manifest(p, kind="program"), "open it with fusermlir.load"),
    ],
)
def test_a_bad_file(path, spoil, complaint):
    path.write_bytes(KEPT.read_bytes())
    spoil(path)
    with pytest.raises(FusionError, match=complaint):
        load(path)


def test_a_model_is_no_program_and_needs_its_device(path, monkeypatch):
    with pytest.raises(FusionError, match=r"open it with fusermlir\.torch\.load"):
        fusermlir.load(KEPT)
    path.write_bytes(KEPT.read_bytes())
    rewritten(path, "fusermlir.json", lambda text: text.replace(b'"cpu"', b'"cuda"'))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(FusionError, match="exported on a GPU"):
        load(path)


@torch.library.custom_op("test_export::store_row", mutates_args=["cache"])
def store_row(cache: torch.Tensor, row: torch.Tensor) -> None:
    cache[1] = row


def _odd_arguments(x, y):
    half = torch.tensor([0.5, 1.5, 2.5, 3.5], device=x.device)
    z = (x @ y).masked_fill(x > 0, -math.inf).softmax(0).nan_to_num() * half * torch.tensor(2.0)
    return Pair(torch.fft.fft(z * 1j), x.T[1:]), x.shape[0]


def _sizes_from_data(x, y):
    return (x[x > 0] * 2).sum() + y * x.argmax().item()


def _changes_inputs(x, y):
    store_row(x, y[0] * 2)
    y += 1
    return x @ y


def _attends(x, y):
    causal = torch.ones(4, 4, dtype=torch.bool, device=x.device).tril()
    with torch.autocast(x.device.type, torch.bfloat16):
        product = x.round() @ y.round()
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=causal), product


@pytest.mark.parametrize("function", [_odd_arguments, _sizes_from_data, _changes_inputs, _attends])
def test_a_function(normal, path, function):
    export(function, {"x": normal(4, 4), "y": normal(4, 4)}, path)
    ours = {"y": normal(4, 4), "x": normal(4, 4)}
    eagers = copy.deepcopy(ours)
    assert_close((load(path)(**ours), ours), (function(**eagers), eagers))


def test_an_input_that_is_changed_must_be_its_own(normal, path):
    x = normal(4, 4)
    export(lambda x, y: x.add_(1) * y, (x, x), path)
    for inputs, complaint in (((x, x), "overlaps args"), ((x.T, x + 1), "must be laid out as")):
        with pytest.raises(FusionError, match=complaint):
            load(path)(*inputs)


def test_what_the_trace_assumed_is_checked(normal, path):
    def f(x, n):
        return x * n if x.shape[0] % 3 else x

    with pytest.warns(UserWarning, match="takes only sizes with"):
        export(f, (normal(4), 5), path, ({0: Dim.AUTO}, Dim.AUTO))
    for x in (normal(7), normal(4000)):  # the second is far from the example
        assert_close(load(path)(x, 9), x * 9)
    with pytest.raises(FusionError, match=r"the model needs .*3.* = 6 by args\[0\]"):
        load(path)(normal(6), 9)


def test_a_region_that_is_refused_goes_to_torch(normal, path, monkeypatch):
    def refuse(region):
        raise FusionError("no")

    x = normal(4, 4)
    monkeypatch.setattr(Region, "convert", refuse)
    export(lambda x: (x.T + 1).amax(0) @ x, (x,), path)
    assert unfused() == ["add", "amax"]
    assert_close(load(path)(x), (x.T + 1).amax(0) @ x)


def test_a_failed_export_leaves_the_older_file(path):
    def branches(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    path.write_bytes(b"older")
    with pytest.raises(FusionError, match="cannot hold a higher-order op"):
        export(branches, (torch.ones(2),), path)
    with pytest.raises(FusionError, match="must be a tuple of arguments"):
        export(torch.sin, torch.ones(2), path)
    assert [(x.name, x.read_bytes()) for x in path.parent.iterdir()] == [(path.name, b"older")]


@pytest.mark.parametrize("function", [lambda x: x.squeeze().softmax(0), lambda x: x[-2:] * 2])
def test_a_size_of_1_is_refused_where_the_trace_is_wrong_for_it(normal, path, function):
    with pytest.warns(UserWarning, match="takes only sizes"):
        export(function, (normal(5, 3),), path, [{0: Dim.AUTO(max=6)}])
    assert_close(load(path)(x := normal(2, 3)), function(x))
    with pytest.raises(FusionError, match="the model needs"):
        load(path)(normal(1, 3))


def test_an_input_that_is_read_by_its_strides_must_start_its_storage(normal, path):
    export(lambda x: x.as_strided((2,), (1,), 1) * 2, (x := normal(6),), path)
    assert_close(load(path)(x), x[1:3] * 2)
    with pytest.raises(FusionError, match="read by its strides"):
        load(path)(normal(9)[3:])


def test_a_size_that_is_scaled_by_a_float(normal, path):
    def function(x):
        return F.interpolate(F.max_pool2d(x, 2), scale_factor=2.0)

    export(function, (normal(1, 2, 8, 8),), path, [{2: Dim.AUTO(min=8, max=10)}])
    assert_close(load(path)(x := normal(1, 2, 10, 8)), function(x))


def test_an_op_that_gives_the_default_dtype_needs_that_of_the_export(normal, path, monkeypatch):
    export(lambda x: torch.special.i0(x) * 2, (x := normal(3).long(),), path)
    monkeypatch.setattr(torch, "get_default_dtype", lambda: torch.float64)
    with pytest.raises(FusionError, match=r"default dtype, which must be torch\.float32"):
        load(path)(x)


def test_the_backends_options(normal, path):
    a, b = normal(40, 16).half(), normal(16, 64).half()
    export(lambda a, b: a @ b, (a, b), path, options={"products": "generate"})
    assert reports()[-1].products == ('mm is generated: products="generate"',)
    assert_close(load(path)(a, b), a @ b)
    with pytest.raises(FusionError, match="no-such-pass"):
        export(lambda a, b: a @ b, (a, b), path, options={"passes": "no-such-pass"})


def test_a_size_of_0_is_refused_where_eager_could_not_take_it(normal, path):
    export(lambda x: x.view(x.size(0), -1).sum(1), (normal(3, 2, 2),), path, [{0: Dim("n", max=4)}])
    assert_close(load(path)(x := normal(1, 2, 2)), x.sum((1, 2)))
    with pytest.raises(FusionError, match="the model needs"):
        load(path)(normal(0, 2, 2))


@pytest.mark.filterwarnings("error:.*CUDA context")
def test_each_distinct_library_call_is_rehearsed_once(normal, path, monkeypatch):
    def f(x, w, kernel):
        return F.conv1d((x @ w @ w)[None], kernel)

    def watched(calls):
        outputs.extend(call() for call in calls)

    inputs, outputs = (normal(4, 6), normal(6, 6), normal(3, 4, 2)), []
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(rehearsals, "_SLOW_TO_START", inputs[0].device.type)
    monkeypatch.setattr(rehearsals, "_run", watched)
    export(f, inputs, path)
    run = load(path)
    assert sorted(x.shape for x in outputs) == [(1, 3, 5), (4, 6)]
    assert_close(run(*inputs), f(*inputs))


@pytest.mark.parametrize("table", ["var_to_val", "backed_var_to_val"])
def test_a_symbols_example_is_found_under_either_of_torchs_names(table):
    assert symbol_hint(SimpleNamespace(**{table: {"s0": 7}}), "s0") == 7
