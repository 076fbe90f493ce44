"""Generated products through `FusionDefinition`, IR files and `fuser-opt`."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.fuser_opt import fuser_opt

import fusermlir
from fusermlir import DataType, FusionDefinition, FusionError
from fusermlir.catalog import parse_passes
from fusermlir.dialects.atoms import WARP_ROWS
from fusermlir.fuzz import Input, check
from fusermlir.runtime import load

X, W = np.random.default_rng(0).integers(-4, 5, (2, 40, 16)).astype(np.float16)


def definition(function, *shapes, **settings):
    with FusionDefinition(**settings) as fd:
        results = function(fd.ops, *(fd.define_tensor(s, dtype=DataType.Half) for s in shapes))
        for result in results if isinstance(results, list) else [results]:
            fd.add_output(result)
    return fd


def linear(**settings):
    return definition(lambda ops, x, w: ops.linear(x, w), X.shape, W.shape, **settings)


def schedulers(program):
    return [kernel.scheduler for kernel in program.kernels]


ENTRIES = {
    "definition": lambda **given: linear(**given).compile([X, W]),
    "compile": lambda **given: linear().compile([X, W], **given),
    "load": lambda **given: load(linear().module(), **given),
    "own passes": lambda **given: linear(passes="fuser-pipeline", **given).compile([X, W]),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_the_setting_reaches_the_passes(entry):
    for products in ("generate", "library", "auto"):
        wanted = ["products"] * (products == "generate")
        assert schedulers(ENTRIES[entry](products=products)) == wanted
    with pytest.raises(FusionError, match="products must be 'auto' or 'generate' or 'library'"):
        ENTRIES[entry](products=True)


def test_a_saved_product_runs(device, tmp_path):
    linear(products="generate").compile([X, W]).save(tmp_path / "linear.fuser")
    program = fusermlir.load(tmp_path / "linear.fuser")
    assert schedulers(program) == ["products"]
    assert_array_equal(program.execute([X, W], device=device)[0], X @ W.T)


@pytest.mark.parametrize("products", ["generate", "library"])
def test_the_flag_reaches_a_run_and_a_report(products, tmp_path):
    (path := tmp_path / "linear.mlir").write_text(str(linear().module()))
    page = tmp_path / "linear.html"
    run = fuser_opt(path, f"--products={products}", "--run", "--remarks")
    assert "matches the tensor evaluator" in run.output()
    fuser_opt(path, f"--products={products}", "--report", page).output()
    for text in (run.err, page.read_text(encoding="utf-8")):
        assert ("wgmma.f16" in text) == (products == "generate")


def large(function, *shapes, **settings):
    inputs = [np.empty(shape, np.float16) for shape in shapes]
    return definition(function, *shapes, **settings).compile(inputs)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_result_that_is_only_reduced_is_never_stored(axis):
    program = large(lambda ops, x, w: ops.max(ops.linear(x, w), [axis]), (8192, 128), (8192, 128))
    assert schedulers(program)[0] == "products"
    shapes = re.findall(r"fuser.alloc : \w+\[(.*?)\]", program.ir("gpu"))
    allocated = sum(np.prod([int(n) for n in shape.split(",")]) for shape in shapes)
    assert 0 < allocated <= 8192 * (8192 // WARP_ROWS + 1)  # a part from each warp, and the result


def test_small_products_keep_a_launch_each():
    """Other kernels that are independent share one."""
    shapes = [(40, 16)] * 6
    fd = definition(lambda ops, *x: list(map(ops.linear, x[:3], x[3:])), *shapes)
    assert schedulers(fd.compile([X] * 6, products="generate")) == ["products"] * 3


def test_blocks_take_a_run_time_number_of_tiles_in_turn(device):
    fd = definition(lambda ops, x, w: ops.linear(x, w), [-1] * 3, [-1] * 2, products="generate")
    inputs = [Input(DataType.Half, shape, coarse=True) for shape in ((3, 24, 48), (128, 48))]
    assert check(fd, inputs, device=device, sms=8).kernels[0].scheduler == "products"


def test_widened_halves_go_to_the_tensor_cores(device):
    """That is how `linalg.matmul` spells a product of 16-bit floats with a float32 result."""

    def product(ops, x, w):
        x, w = (ops.cast(factor, DataType.Float) for factor in (x, w))
        return ops.matmul(x, ops.permute(w, [1, 0]))

    fd = definition(product, X.shape, W.shape)
    assert schedulers(fd.compile([X, W])) == ["products"]
    assert_array_equal(fd.execute([X, W], device=device)[0], X.astype(np.float32) @ W.T)


@pytest.mark.parametrize(("rows", "name"), [(40, "schedule-products"), (4, "schedule-few-rows")])
def test_a_missing_scheduler_is_named(rows, name):
    def without(passes):
        return [step for step in passes if step.name != name]

    fd = definition(lambda ops, x, w: ops.linear(x, w), (rows, 16), W.shape, products="generate")
    with pytest.raises(FusionError, match=f"no schedule for its atom: run {name} first"):
        fd.compile([X[:rows], W], passes=without)


def test_costly_weights_for_few_rows_are_not_stored_first():
    def product(ops, x, w):
        return ops.linear(x, ops.cast(ops.sin(w), DataType.Half))

    assert schedulers(large(product, (16, 4096), (4096, 4096), products="generate")) == ["few_rows"]


@pytest.mark.parametrize("portable", ["false", "true"])
def test_tiles_far_from_an_edge_skip_their_guards(device, portable):
    tiling = "schedule-products{rows=128 columns=128 warps=8 teams=1 cluster=1 across=1}"
    own = {p.name: p for p in parse_passes(f"choose-atoms{{portable={portable}}},{tiling}")}
    inputs = [np.resize(X, (128, 16)), np.resize(W, (2101, 16))]

    def without(name):
        return definition(
            lambda ops, x, w: [y := ops.linear(x, w), ops.max(y, 1)],
            *(x.shape for x in inputs),
            products="generate",
            passes=lambda steps: [own.get(p.name, p) for p in steps if p.name != name],
        )

    both, guarded = (without(name).compile(inputs).kernels[0].cuda for name in ("", "unswitch"))
    assert both.count("out0[") == 2 * guarded.count("out0[")
    product, greatest = without("").execute(inputs, device=device)
    assert_array_equal(product, inputs[0] @ inputs[1].T)
    assert_array_equal(greatest, product.max(1))
