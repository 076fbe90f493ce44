"""The speed fuzzer's programs repeat, are of the right size, and can be checked."""

import pytest
import torch

from bench import fuzzed
from bench.checking import as_list, check
from bench.listings import workload_of
from bench.measuring import OURS, Measurement
from bench.timing import stored_bytes
from fusermlir.torch import backend, reports


def test_a_name_stands_for_one_program():
    texts = [fuzzed.source(name) for name in fuzzed.names([], 8, seed=3)]
    assert texts == [fuzzed.source(f"fuzz_3_{number}") for number in range(8)]
    assert len({text.partition("\n")[2] for text in texts}) == 8
    assert fuzzed.source("softmax") is None


def test_printed_programs_move_30_to_300_megabytes():
    for name in (f"fuzz_0_{number}" for number in range(40)):
        workload = workload_of(name, "", fuzzed.source(name))
        inputs = workload.inputs("meta")
        outputs = as_list(workload.function(*inputs))
        assert 1 <= len(outputs) <= 3
        assert 30e6 <= sum(map(stored_bytes, [*inputs, *outputs])) <= 300e6, name


@pytest.mark.parametrize("number", range(3))
def test_a_small_program_passes_the_check_only_when_it_is_right(number):
    workload = fuzzed.named(f"fuzz_0_{number}", least_bytes=2000)
    torch.manual_seed(0)
    inputs = workload.inputs("cpu")
    compiled = torch.compile(
        workload.function, backend=backend, dynamic=False, options={"simulate": True}
    )
    reports(clear=True)
    results = check(workload, inputs, lambda inputs: as_list(compiled(*inputs)))
    assert reports()[0].regions
    with pytest.raises(AssertionError, match="elements are wrong"):
        check(workload, inputs, lambda _: [x * 1.2 for x in results])


def test_summary_counts_a_failure_against_us():
    ours = [Measurement(104), Measurement(106), Measurement(250), Measurement(50, error="wrong")]
    rows = {str(n): {OURS: found, "inductor": Measurement(100)} for n, found in enumerate(ours)}
    assert fuzzed.summary(rows) == [
        "within 5% of Inductor or ahead: 1 of 4 (25.0%); twice as slow: 1; failed: 1"
    ]


def test_the_reference_uses_a_result_as_it_is_stored():
    workload = fuzzed.named("fuzz_2_164")
    inputs = [torch.rand(1, *x.shape[-3:]) for x in workload.inputs("meta")]
    scale = workload.replay(None, *inputs)[0]
    assert torch.equal(scale, scale.bfloat16().float())
    assert not torch.equal(scale, workload.function(*inputs)[0])
