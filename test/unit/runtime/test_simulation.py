"""The simulator runs under the launchers that a GPU runs, and so finds their faults."""

import numpy as np
import pytest
import torch
from support import launch_programs as programs

from fusermlir import DataType, FusionDefinition
from fusermlir.dialects.text import parse_module
from fusermlir.errors import FusionError
from fusermlir.runtime import Executor, load, prepare_all
from fusermlir.runtime.dispatch import Dispatcher
from fusermlir.runtime.launch import launcher
from fusermlir.runtime.python_source import PythonSource
from fusermlir.simulator import SimulationError


def test_a_second_call_takes_the_shortcut(monkeypatch):
    program, x = load(programs.THRICE), torch.arange(300.0)
    program.execute([x], device="sim")
    monkeypatch.delattr(Dispatcher, "_admit")
    for given in (x + 1, x + 2):
        assert torch.equal(program.execute([given], device="sim")[0], -given)


def test_a_bound_call_needs_no_nvrtc_and_guards_alignment_and_scalars(nvrtc_runs):
    with FusionDefinition() as fd:
        x, width = fd.define_tensor([-1]), fd.define_scalar(dtype=DataType.Int)
        fd.add_output(fd.ops.pad(x, [width, 0]) * fd.define_scalar(dtype=DataType.Float))
    x = torch.arange(65.0)
    call = Executor(fd.module()).bind([x[:64], 4, False], device="sim")
    prepare_all([call])
    for given, width, scale in ((x[:64], 4, 2.0), (x[1:], 4, 3.0), (x[:64], 1, 0.5)):
        wanted = torch.nn.functional.pad(given, [width, 0]) * scale
        assert torch.equal(call(given, width, scale)[0], wanted)
    assert nvrtc_runs == []


def test_a_bound_call_checks_the_range_of_an_integer():
    text = """fuser.program p {
        %x = ftensor.input 0 : i8[4]
        %n = ftensor.input 1 scalar : i8[]
        %y = ftensor.map add(%x, %n) : i8[4]
        ftensor.output %y
    }"""
    x = torch.ones(4, dtype=torch.int8)
    call = Executor(parse_module(text)).bind([x, 1], device="sim")
    assert call(x, 100)[0].tolist() == [101] * 4
    with pytest.raises(FusionError, match="must fit in int8, got 128"):
        call(x, 128)


def test_host_arrays_of_two_libraries_may_mix():
    x = torch.ones(3)
    for _ in range(2):
        load(programs.ACCUMULATE).execute([x, np.full(3, 2, np.float32), 2.0], device="sim")
    assert x.tolist() == [9] * 3


@pytest.mark.parametrize("kind", [np, torch])
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("pack_", "pack_", None),
        ("address1 = address(array1)", "address1 = address(array1) + 4", "for address 1"),
        (") % 2**64", " + 1) % 2**64", "301 for m, but the IR says 300"),
        ("(128, 1, 1, )", "(64, 1, 1, )", "for its grid, block and shared memory"),
        ("address1 = address(array1)", "address1 = address(array1); array1 = 0", "1 is freed"),
        ("*4, )", "*2, )", "does not fit the memory that it was given"),
        ("status = launch", "status = 0 and launch", "made a buffer that the IR does not have"),
    ],
)
def test_a_fault_of_the_launcher_is_found(right, wrong, complaint, kind, monkeypatch):
    class Faulty(PythonSource):
        def define(self, parameters, body, **names):
            assert any(right in line for line in (*self.prologue, *body))
            self.prologue = [line.replace(right, wrong) for line in self.prologue]
            return super().define(parameters, [x.replace(right, wrong) for x in body], **names)

    monkeypatch.setattr(launcher, "PythonSource", Faulty)
    program, x = load(programs.THRICE), kind.ones(300, dtype=kind.float32)
    if complaint is None:
        assert program.execute([x], device="sim")[0].tolist() == [-1] * 300
        return
    with pytest.raises(SimulationError, match=complaint):
        program.execute([x], device="sim")


def test_scalars_reach_a_kernel_as_the_launcher_encodes_them(monkeypatch):
    monkeypatch.setattr(launcher, "scalar_encoder", lambda _: lambda _: np.float32(7).tobytes())
    x = np.ones(2, np.float32)
    load(programs.ACCUMULATE).execute([x, x.copy(), 1.0], device="sim")
    assert x.tolist() == [8, 8]
