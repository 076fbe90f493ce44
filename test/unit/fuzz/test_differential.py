"""Random fusions agree with the evaluator, and stop agreeing when the compiler is broken."""

import signal
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from fusermlir import DataType, FusionDefinition
from fusermlir.dialects import gpu
from fusermlir.dialects.scalar import ApplyOp
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.types import dtype_of
from fusermlir.errors import FusionError
from fusermlir.fuzz import Input, Mismatch, check
from fusermlir.fuzz.campaign import main
from fusermlir.fuzz.trial import Settings, try_seed
from fusermlir.passes.base import ProgramPass
from fusermlir.pipeline import default_passes

SEEDS = 60
GROUP = 10


@pytest.mark.parametrize("first", range(0, SEEDS, GROUP))
def test_random_fusions(first, device):
    settings = Settings(device, budget=100_000, shrink_seconds=5)
    outcomes = [try_seed(seed, settings) for seed in range(first, first + GROUP)]
    failures = [o.script or o.failure.message for o in outcomes if o.failure is not None]
    assert not failures, "\n".join(failures)
    assert sum(o.undecided > o.elements / 10 for o in outcomes) <= 2


def test_random_attention(device):
    settings = Settings(device, budget=20_000, shrink_seconds=5, attention=True)
    outcomes = [try_seed(seed, settings) for seed in range(3 if device == "sim" else 24)]
    assert [o.script or o.failure.message for o in outcomes if o.failure] == []
    assert any(name.startswith("chains") for o in outcomes for name in o.schedulers)
    assert 10 * sum(o.undecided for o in outcomes) <= sum(o.elements for o in outcomes)


def test_random_products(device):
    settings = Settings(device, budget=40_000, shrink_seconds=5, products=True)
    seeds = range(5, 9) if device == "sim" else range(24)
    outcomes = [try_seed(seed, settings) for seed in seeds]
    assert [o.script or o.failure.message for o in outcomes if o.failure] == []
    assert {"products", "few_rows"} <= {name for o in outcomes for name in o.schedulers}


def test_random_candidates(device):
    settings = Settings(device, budget=40_000, shrink_seconds=5, candidates=True)
    outcomes = [try_seed(seed, settings) for seed in range(1000, 1012 if device == "sim" else 1040)]
    assert [o.script or o.failure.message for o in outcomes if o.failure] == []
    assert any(name.endswith("in boxes") for o in outcomes for name in o.schedulers)


def test_random_hand_schedules():
    outcomes = [try_seed(seed, Settings(budget=600, hand=True)) for seed in range(12)]
    assert [o.script for o in outcomes if o.failure] == []
    assert any(outcome.elements for outcome in outcomes)


@dataclass(frozen=True)
class Plant(ProgramPass):
    name = "plant-a-fault"
    level = "gpu"
    damage: Callable

    def run(self, program):
        for op in list(program.walk()):
            self.damage(op)


def drop_guard(op):
    if isinstance(op, MemoryOp | gpu.IfOp):
        op.set(guard=op.guard.data[1:])


def drop_barrier(op):
    if isinstance(op, gpu.BarrierOp):
        op.detach()


def halve_vector_width(op):
    if isinstance(op, gpu.CopyOp) and op.width.data > 2:
        op.set(width=op.width.data // 2)


def double_vector_width(op):
    if isinstance(op, gpu.CopyOp) and op.width.data == 2 and dtype_of(op.source).itemsize < 8:
        op.set(width=4)


def swap_subtraction(op):
    if isinstance(op, ApplyOp) and op.function.data == "sub":
        op.operands = tuple(op.operands)[::-1]


@pytest.mark.parametrize(
    ("damage", "symptoms"),
    [
        (drop_guard, ("out of bounds", "race")),
        (drop_barrier, ("race",)),
        (halve_vector_width, ("unwritten", "never written")),
        (double_vector_width, ("out of bounds", "misaligned")),
        (swap_subtraction, ("wrong values",)),
    ],
)
def test_a_planted_fault_is_found_and_shrunk(damage, symptoms):
    passes = [*default_passes(), Plant(damage)]
    searching = Settings(budget=2000, shrink_seconds=0, passes=passes)
    seed = next(seed for seed in range(SEEDS) if try_seed(seed, searching).failure)
    outcome = try_seed(seed, Settings(budget=2000, shrink_seconds=600, passes=passes))
    assert any(symptom in outcome.failure.message for symptom in symptoms), outcome.script
    assert outcome.script.count(" = ops.") <= 5, outcome.script

    # The script runs, and fails only with the fault.
    exec(outcome.script, {})
    with pytest.raises(FusionError):
        exec(outcome.script.replace("inputs, device", "inputs, passes=passes, device"), locals())


def test_a_write_beside_an_updated_input_is_found(monkeypatch):
    with FusionDefinition() as fd:
        x = fd.define_tensor([4])
        fd.add_output(fd.ops.neg(x), alias_input=x)

    def careless(inputs, device):
        np.lib.stride_tricks.as_strided(inputs[0], (7,), (4,))[...] *= -1
        return []

    inputs = [Input(DataType.Float, (4,), step=2)]
    assert check(fd, inputs).elements == 4
    monkeypatch.setattr(fd, "execute", careless)
    with pytest.raises(Mismatch, match="memory of input 0 changed"):
        check(fd, inputs)


def test_an_endless_pass_is_a_failure_that_says_where():
    class Spin(ProgramPass):
        name = "spin"
        level = "tensor"

        def run(self, program):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)  # so that time runs out nowhere else
            while True:
                pass

    outcome = try_seed(0, Settings(shrink_seconds=0, passes=[Spin()]))
    assert "spin: TimeoutError" in outcome.failure.message


def test_the_command(tmp_path, capsys):
    options = ["--seed", "4", "--count", "3", "--elements", "2000", "--out", str(tmp_path)]
    assert main([*options, "--assemble"]) == 0
    assert "3 fusions on sim: 0 failed" in capsys.readouterr().out
    assert main([*options, "--show"]) == 0
    assert capsys.readouterr().out.count("with FusionDefinition() as fd:") == 3


def test_fusions_too_large_to_run_are_compiled(tmp_path, capsys):
    options = ["--count", "4", "--elements", str(10**9), "--compile-only", "--out", str(tmp_path)]
    assert main(options) == 0
    summary = capsys.readouterr().out
    assert "0 elements compared" in summary and "kernels: none" not in summary
