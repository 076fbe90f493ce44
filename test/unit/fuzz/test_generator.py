from collections import Counter
from dataclasses import replace

import numpy as np

from fusermlir import DataType
from fusermlir.fuzz import Input
from fusermlir.fuzz.generator import generate
from fusermlir.fuzz.shrinker import shrink


def test_an_input_has_the_layout_that_it_describes():
    spec = Input(DataType.Float, (2, 3, 4), order=(2, 0, 1), gap=1, flipped=(0,), offset=3)
    memory = spec.memory()
    assert spec.view(memory).strides == (-16, 4, 32)
    assert memory.ctypes.data % 64 == 0
    assert spec.view(memory)[1].ctypes.data - memory.ctypes.data == 12
    assert replace(spec, order=(), overlapping=True, expanded=(0,)).strides() == [0, 1, 1]
    assert eval(repr(spec)) == spec
    assert np.array_equal(spec.memory(), memory)


def test_a_seed_always_gives_one_case():
    assert generate(7) == generate(7) != generate(8)


def test_cases_are_varied():
    cases = [generate(seed) for seed in range(300)]
    scripts = "".join(case.script("sim") for case in cases)
    words = """
        ops.sum ops.var_mean ops.softmax ops.layer_norm ops.cumsum ops.argmax ops.slice ops.pad
        ops.cat ops.reshape ops.permute ops.broadcast_in_dim ops.gather ops.scatter ops.complex
        ops.index_put_accumulate ops.uniform alias_input stride_order define_scalar BFloat16
        Float8_e4m3fn UInt8 expanded= overlapping= flipped= offset= nans= ops.matmul
        ops.batch_norm ops.embedding_fwd ops.dropout ops.select ops.expand sms="""
    assert [word for word in words.split() if word not in scripts] == []
    shapes = [value.shape for case in cases for value in case.values if value.arguments]
    extents = Counter(n for shape in shapes for axis in shape for n in axis)
    assert extents[0] and extents[1] and max(extents) > 100_000
    assert any(len(set(axis)) > 1 for shape in shapes for axis in shape)


def test_shrinking_keeps_only_what_a_failure_needs():
    def fails(case):
        return any("ops.pad" in value.code for value in case.pruned().values)

    large = next(c for c in map(generate, range(300)) if fails(c) and len(c.values) > 10)
    small = shrink(large, fails)
    assert fails(small)
    assert (small.calls, len(small.outputs)) == (1, 1)
    assert sum(bool(value.code) for value in small.values) == 1
