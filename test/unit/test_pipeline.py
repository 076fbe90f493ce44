"""The pipeline as a whole: every level resumes, the named passes matter, and users can edit it."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from support.fuser_opt import ROW_SUM, fuser_opt
from xdsl.passes import PassPipeline

from fusermlir import DataType, FusionDefinition, FusionError
from fusermlir.dialects.scalar import ApplyOp
from fusermlir.dialects.text import make_context, parse_module, print_module
from fusermlir.passes.base import LEVELS, ProgramPass
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise
from fusermlir.passes.registry import all_passes
from fusermlir.pipeline import default_passes
from fusermlir.runtime import load


def bias_gelu(ops, x, bias):
    return [ops.gelu(x + bias)]


def layer_norm(ops, x):
    variance, mean = ops.var_mean(x, dims=[1], correction=0, keepdim=True)
    return [(x - mean) * ops.rsqrt(variance + 1e-5)]


def softmax(ops, x):
    e = ops.exp(x - ops.max(x, dims=[1], keepdim=True))
    return [e / ops.sum(e, dims=[1], keepdim=True)]


def row_sum(ops, x):
    return [ops.sum(x, dims=[1])]


def column_sum(ops, x):
    return [ops.sum(x, dims=[0])]


def total(ops, x):
    return [ops.sum(x * x, dims=[0, 1])]


def both_directions(ops, x):
    centred = x - ops.sum(x, dims=[1], keepdim=True)
    return [centred, ops.sum(centred * x, dims=[0])]


def transposed_add(ops, x, y):
    return [x + ops.permute(y, [1, 0])]


def row_scan(ops, x):
    return [ops.cumsum(x, 1)]


def column_scan(ops, x):
    return [ops.cumsum(x, 0)]


def nested_norms(ops, x):
    shares = x / ops.sum(x, dims=[1, 2], keepdim=True)
    return [shares / ops.max(shares, dims=[2], keepdim=True)]


def unrelated(ops, *tensors):
    return [ops.exp(x) for x in tensors]


def around_a_matmul(ops, a, b):
    return [ops.relu(ops.matmul(ops.exp(a), b))]


def linear_relu(ops, x, weight):
    return [ops.relu(ops.linear(*(ops.cast(each, DataType.Half) for each in (x, weight))))]


def attention(ops, *tensors):
    q, k, v = (ops.cast(each, DataType.Half) for each in tensors)
    scores = ops.cast(ops.matmul(q, ops.permute(k, [0, 2, 1])), DataType.Float)
    return [ops.matmul(ops.cast(ops.softmax(scores), DataType.Half), v)]


# The scheduler that each must reach, and the shapes that take it there.
FUSIONS = [
    ("pointwise", bias_gelu, [(4096, 1000), (1000,)]),
    ("pointwise", bias_gelu, [(512, 4099), (4099,)]),
    ("pointwise", around_a_matmul, [(64, 32), (32, 48)]),
    ("pointwise", unrelated, [(1000,), (2000,), (300, 12)]),
    ("persistent", layer_norm, [(4096, 768)]),
    ("persistent", softmax, [(256, 50257)]),
    ("odd_rows", softmax, [(65536, 49)]),
    ("reduction", softmax, [(4, 1 << 25)]),
    ("reduction", row_sum, [(4096, 4096)]),
    ("reduction", column_sum, [(16384, 1024)]),
    ("reduction", total, [(4096, 4096)]),
    ("inner_outer", both_directions, [(8192, 1024)]),
    ("transpose", transposed_add, [(1024, 520), (520, 1024)]),
    ("scan", row_scan, [(512, 3000)]),
    ("scan", column_scan, [(64, 1 << 16)]),
    ("tiles", nested_norms, [(256, 16, 128)]),
    ("products", linear_relu, [(8192, 256), (2048, 256)]),
    ("few_rows", linear_relu, [(8, 4096), (4096, 4096)]),
    ("chains", attention, [(32, 1024, 64)] * 3),
]


def define(build, shapes, static=True):
    with FusionDefinition() as fd:
        declared = [shape if static else [-1] * len(shape) for shape in shapes]
        for output in build(fd.ops, *(fd.define_tensor(s, dtype=DataType.Float) for s in declared)):
            fd.add_output(output)
    return fd


def blank(shapes):
    return [np.empty(shape, np.float32) for shape in shapes]


def randn(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def without(name):
    passes = [step for step in default_passes() if step.name != name]
    assert len(passes) < len(default_passes())
    return passes


def compiled(build, shapes, passes=None):
    return define(build, shapes).compile(blank(shapes), target="sm_90", passes=passes)


@pytest.mark.parametrize("static", [True, False], ids=["static", "symbolic"])
@pytest.mark.parametrize(
    ("scheduler", "build", "shapes"), FUSIONS, ids=[f"{s}-{b.__name__}" for s, b, _ in FUSIONS]
)
def test_every_level_compiles_on_to_the_same_cuda(tmp_path, scheduler, build, shapes, static):
    program = define(build, shapes, static).compile(blank(shapes), target="sm_90")
    assert scheduler in [kernel.scheduler for kernel in program.kernels]
    assert all(kernel.cuda.partition("extern")[2] in program.cuda for kernel in program.kernels)
    for level, dialect in LEVELS.items():
        path, text = tmp_path / f"{level}.mlir", program.ir(level)
        assert set(re.findall(r"\b(ftensor|fiter|floop|fgpu)\.", text)) == {dialect}
        path.write_text(text)
        assert fuser_opt(path, "-p", "fuser-pipeline", "--emit=cuda").output() == program.cuda


@pytest.mark.parametrize(("build", "shape"), [(softmax, (256, 50257)), (column_sum, (16384, 1024))])
def test_each_pass_does_the_same_to_ir_that_was_printed_and_parsed(build, shape):
    module = compiled(build, [shape]).source
    for step in default_passes():
        parsed = parse_module(print_module(module))
        for each in (module, parsed):
            step.apply(make_context(), each)
        assert print_module(parsed) == print_module(module), step.name


def test_the_list_above_reaches_every_scheduler():
    names = {name for name in all_passes() if name.startswith("schedule-")}
    automatic = names & {step.name for step in default_passes()} - {
        "schedule-plain"
    }  # a last resort
    assert automatic == {f"schedule-{scheduler.replace('_', '-')}" for scheduler, _, _ in FUSIONS}


def test_the_cuda_does_not_depend_on_the_hash_seed(tmp_path):
    chosen = [row for row in FUSIONS if row[1] in (softmax, both_directions, transposed_add)]
    programs = [
        define(b, shapes, False).compile(blank(shapes), target="sm_90") for _, b, shapes in chosen
    ]
    path = tmp_path / "all.mlir"
    path.write_text("// -----\n".join(program.ir("tensor") for program in programs))
    command = [sys.executable, "-m", "fusermlir.opt", path, "-p", "fuser-pipeline", "--emit=cuda"]
    for seed in ("1", "2"):
        printed = subprocess.check_output(
            [*command, "--split-input-file", "--disable-verify"],
            env={**os.environ, "PYTHONHASHSEED": seed},
            text=True,
        )
        assert printed == "// -----\n".join(program.cuda for program in programs)


def test_without_insert_syncs_the_simulator_reports_a_race():
    x = randn(2, 8192)
    (found,) = compiled(row_sum, [x.shape]).execute([x], device="sim")
    np.testing.assert_allclose(found, x.sum(1, dtype=np.float64), atol=1e-4)
    with pytest.raises(FusionError, match="race"):
        compiled(row_sum, [x.shape], without("insert-syncs")).execute([x], device="sim")


def test_without_analyze_vectorization_the_wide_accesses_are_gone():
    x = randn(64, 1024)
    wide = compiled(layer_norm, [x.shape])
    narrow = compiled(layer_norm, [x.shape], without("analyze-vectorization"))
    for access in (r"ld\.global\S*\.v4\.[ufb]32", r"st\.global\S*\.v4\.[ufb]32"):
        assert re.search(access, wide.kernels[0].ptx)
        assert not re.search(access, narrow.kernels[0].ptx)
    np.testing.assert_array_equal(*(p.execute([x], device="sim")[0] for p in (wide, narrow)))


def test_without_max_inline_position_buffers_grow():
    def registers(program):
        extents = re.findall(r"floop\.alloc : \w+\[(.*)\] register", program.ir("loop"))
        return sum(np.prod([int(n) for n in re.findall(r"\d+", shape)]) for shape in extents)

    x = randn(8, 1024)
    inlined = compiled(softmax, [x.shape])
    stored = compiled(softmax, [x.shape], without("max-inline-position"))
    assert 0 < registers(inlined) < registers(stored)
    np.testing.assert_array_equal(*(p.execute([x], device="sim")[0] for p in (inlined, stored)))


def test_without_concretize_broadcasts_a_size_of_one_is_refused():
    x, row = randn(6, 40), randn(1, 40)
    fd = define(lambda ops, a, b: [a + b], [x.shape, row.shape], static=False)
    np.testing.assert_array_equal(fd.execute([x, row], device="sim")[0], x + row)
    with pytest.raises(FusionError, match="concretize-broadcasts"):
        fd.compile([x, row], passes=without("concretize-broadcasts")).execute(
            [x, row], device="sim"
        )


def test_a_program_lists_its_passes():
    assert compiled(row_sum, [(6, 40)]).passes == default_passes() != default_passes("loop")
    assert default_passes() is not default_passes()


def test_a_dropped_scheduler_leaves_the_kernel_to_the_plain_one(device):
    x = randn(33, 100)
    program = define(layer_norm, [x.shape]).compile(
        [x], passes=[s for s in without("schedule-persistent") if s.name != "cut-reductions"]
    )
    assert [kernel.scheduler for kernel in program.kernels] == ["plain"]
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(program.execute([x], device=device)[0], expected, atol=1e-5)


def test_a_replaced_pass_has_its_own_options(device):
    x = randn(3000)
    passes = [
        SchedulePointwise(threads=96) if isinstance(step, SchedulePointwise) else step
        for step in default_passes()
    ]
    program = define(lambda ops, a: [-a], [x.shape]).compile([x], passes=passes)
    assert program.kernels[0].block == (96, 1, 1)
    np.testing.assert_array_equal(program.execute([x], device=device)[0], -x)


@dataclass(frozen=True)
class SineToCosine(ProgramPass):
    name = "sine-to-cosine"
    level = "loop"

    def run(self, program):
        for op in program.walk():
            if isinstance(op, ApplyOp) and op.function.data == "sin":
                op.set(function="cos")


def test_an_added_pass_changes_that_program_alone(device):
    x = randn(100)
    fd, passes = define(lambda ops, a: [ops.sin(a)], [x.shape]), default_passes()
    passes.insert([step.name for step in passes].index("lower-to-loop") + 1, SineToCosine())
    for _ in range(2):  # the second time, from the caches
        changed = fd.compile([x], passes=passes).execute([x], device=device)
        np.testing.assert_allclose(changed[0], np.cos(x), atol=1e-6)
        np.testing.assert_allclose(fd.execute([x], device=device)[0], np.sin(x), atol=1e-6)


def test_a_pass_at_the_wrong_level_is_refused():
    with pytest.raises(FusionError, match="sine-to-cosine works on the loop level"):
        compiled(row_sum, [(6, 40)], [SineToCosine(), *default_passes()])


def test_a_pipeline_that_stops_short_is_refused():
    with pytest.raises(FusionError, match="gpu level"):
        compiled(row_sum, [(6, 40)], default_passes()[:-1])


def test_the_passes_run_in_a_stock_pass_pipeline():
    x, reference = randn(6, 40), load(ROW_SUM)
    module = reference.source
    PassPipeline(tuple(default_passes())).apply(make_context(), module)
    assert print_module(module) == reference.ir("gpu")
    (found,) = load(module).execute([x], device="sim")
    np.testing.assert_allclose(found, (x * x).sum(1), rtol=1e-6)
