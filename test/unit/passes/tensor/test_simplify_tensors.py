import itertools

import numpy as np
import pytest
from support.tensor_programs import operations, program_from, transformed

from fusermlir.dialects import tensor
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.errors import FusionError
from fusermlir.passes.tensor.concretize_broadcasts import ConcretizeBroadcasts
from fusermlir.passes.tensor.relax_precision import RelaxPrecision
from fusermlir.passes.tensor.simplify_tensors import SimplifyTensors
from fusermlir.scalars import numpy_types
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.simulator import evaluate

REAL = [dtype for dtype in DType if dtype.kind is not Kind.COMPLEX]


def awkward_values(dtype):
    if dtype.kind is Kind.FLOAT:
        values = [0.0, -0.0, -1.5, 1 + 2**-30, 257, 2049, 7e4, 3e9, 1e-9, np.inf, np.nan]
        return numpy_types.encode(np.array(values), dtype)
    values = [0, 1, -1, 127, 200, 257, 2049, -40000, 2**24 + 1, 2**31 + 2**23 + 1, 2**53 + 1]
    return np.array(values).astype(numpy_types.storage(dtype))


@pytest.mark.parametrize("source", REAL, ids=str)
def test_no_chain_of_casts_changes(source):
    program = program_from(f"%x = ftensor.input 0 : {source}[11] ftensor.output %x")
    build, x = Builder(program.block.last_op), program.block.first_op.result
    chains = list(itertools.product(REAL, REAL))
    for middle, target in chains:
        build.insert(tensor.OutputOp.make([build.cast(build.cast(x, middle), target)]))
    simplified = transformed(program, SimplifyTensors())
    results = (evaluate(which, [awkward_values(source)]) for which in (simplified, program))
    for (middle, target), *stored in zip([*chains, (source, source)], *results, strict=True):
        got, want = (numpy_types.decode(array, target) for array in stored)
        assert np.array_equal(got, want, equal_nan=True), f"through {middle} to {target}"


@pytest.mark.parametrize("shape", ["3, 1, 1", "3, 5, 1", "3, 5, 4"])
@pytest.mark.parametrize("axes", ["1", "1, 2", "0, 1"])
def test_moments_over_expanded_axes(shape, axes):
    kept = [n for axis, n in enumerate(shape.split(", ")) if str(axis) not in axes]
    result = f"f32[{', '.join(kept)}]"
    program = program_from(f"""
        %v = ftensor.input 0 : f32[3]
        %x = ftensor.broadcast %v axes [0] : f32[{shape}]
        %zero = ftensor.constant 0 : f32[]
        %one = ftensor.constant 1 : f32[]
        %a, %b, %c = ftensor.reduce welford(%x, %zero, %one) axes [{axes}]
            : {result}, {result}, {result}
        ftensor.output %a ftensor.output %b ftensor.output %c""")
    simplified = transformed(program, SimplifyTensors())
    assert ("welford" in operations(simplified)) == ("0" in axes)
    for v in np.array([[1, 2, 6], [1, np.inf, 3]], np.float32):
        for got, want in zip(evaluate(simplified, [v]), evaluate(program, [v]), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6)


def test_a_one_hot_wraps_negative_indices_and_faults_on_bad_ones():
    body = """
        %label = ftensor.input 0 : i64[2, 1]
        %update = ftensor.constant -1 : f32[2, 1]
        %zeros = ftensor.constant 0 : f32[2, 3]
        %y = ftensor.scatter %update into %zeros axes [0, -1] indices (%label) : f32[2, 3]
        ftensor.output %y"""
    program = transformed(program_from(body), SimplifyTensors())
    assert "scatter" not in operations(program)
    assert evaluate(program, [np.array([[1], [-1]])])[0].tolist() == [[0, -1, 0], [0, 0, -1]]
    with pytest.raises(FusionError, match="index 3 is out of range"):
        evaluate(program, [np.array([[1], [3]])])


def test_contractions_keep_their_signs():
    program = program_from("""
        %x = ftensor.input 0 : f32[2]
        %y = ftensor.input 1 : f32[2]
        %three = ftensor.constant 3 : f32[]
        %p = ftensor.map mul(%x, %y) : f32[2]
        %a = ftensor.map sub(%p, %three) : f32[2]
        %q = ftensor.map mul(%three, %a) : f32[2]
        %b = ftensor.map sub(%x, %q) : f32[2]
        %r = ftensor.map mul(%b, %y) : f32[2]
        %c = ftensor.map sub(%x, %r) : f32[2]
        %half = ftensor.map cast(%c) : f16[2]
        ftensor.output %half""")
    relaxed = transformed(program, RelaxPrecision())
    assert operations(relaxed).count("fma") == 3
    arguments = list(np.array([[1, -2], [5, 7]], np.float32))
    np.testing.assert_array_equal(evaluate(relaxed, arguments), evaluate(program, arguments))


def test_a_long_chain_needs_no_recursion():
    program = program_from("%x = ftensor.input 0 : f32[n] ftensor.output %x", "n = 4")
    build, value = Builder(program.block.last_op), program.block.first_op.result
    for _ in range(1500):
        value = build("abs", build("mul", value, build.constant(1, value)))
    program.block.last_op.operands = [value]
    ConcretizeBroadcasts().run(program)
    SimplifyTensors().run(program)
    assert operations(program) == ["input", *["abs"] * 1500, "output"]


@pytest.mark.parametrize(("start", "count"), [(3, 4), (4, 3), (3, 3)])
def test_a_backward_slice_drops_a_pad_only_if_it_misses_the_fill(start, count):
    program = program_from(f"""
        %x = ftensor.input 0 : f32[3]
        %fill = ftensor.constant 9.0 : f32[]
        %padded = ftensor.pad %x before [1] fill %fill : f32[5]
        %y = ftensor.slice %padded start [{start}] step [-1] : f32[{count}]
        ftensor.output %y""")
    simplified = transformed(program, SimplifyTensors())
    assert ("pad" in operations(simplified)) == ((start, count) != (3, 3))
