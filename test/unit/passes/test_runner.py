import gc
import shlex
import tempfile
from dataclasses import dataclass

import pytest
from support.built import compiled, floats
from support.fuser_opt import ROW_SUM, fuser_opt

from fusermlir import catalog
from fusermlir.dialects import tensor
from fusermlir.dialects.text import parse_module
from fusermlir.errors import FusionError
from fusermlir.passes import runner
from fusermlir.passes.base import ProgramPass
from fusermlir.passes.registry import all_passes, find_pass
from fusermlir.passes.runner import CompilerBug, run_passes
from fusermlir.pipeline import default_passes


@dataclass(frozen=True)
class Meddle(ProgramPass):
    """Turns each map into `function`, and crashes on one that is `fatal`."""

    name = "meddle"
    level = "tensor"
    function: str = "add"
    fatal: str = "none"

    def run(self, program):
        assert not gc.isenabled()
        for op in program.block.ops:
            if isinstance(op, tensor.MapOp):
                before = op.function.data
                op.set(function=self.function)
                if before == self.fatal:
                    raise KeyError(before)


def source():
    return parse_module(ROW_SUM)


@pytest.fixture(autouse=True)
def _reproducers_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(catalog, "_foreign_passes", lambda: {"meddle": lambda: Meddle})


def test_a_compile_that_works_rebuilds_nothing():
    timings = []
    run_passes(source(), [Meddle(), Meddle()], timings=timings, rebuild=pytest.fail)
    assert [name for name, _ in timings] == ["meddle", "meddle"] and gc.isenabled()


def test_a_crash_comes_with_a_command_that_reproduces_it():
    with pytest.raises(CompilerBug, match="compiler bug in meddle: KeyError") as caught:
        run_passes(source(), [Meddle("sub"), Meddle(fatal="sub")], rebuild=source)
    assert gc.isenabled() and isinstance(caught.value.__cause__, KeyError)
    assert "ftensor.map sub" in caught.value.reproducer.read_text()
    command = shlex.split(str(caught.value).partition("To reproduce it: fuser-opt")[2])
    assert "compiler bug in meddle: KeyError" in fuser_opt(*command).error()


@pytest.mark.parametrize("verify", [True, False])
def test_the_pass_that_left_invalid_ir_is_blamed(verify):
    passes = [Meddle("nonsense"), Meddle(fatal="nonsense")]
    with pytest.raises(CompilerBug, match=r"left invalid IR: .* unknown function") as caught:
        run_passes(source(), passes, verify=verify, rebuild=source)
    parse_module(caught.value.reproducer.read_text())


@pytest.mark.parametrize("switch", [0, 1])
def test_the_environment_can_have_our_own_passes_verified(monkeypatch, switch):
    verified = []
    monkeypatch.setattr(runner, "verify_module", verified.append)
    monkeypatch.setenv("FUSERMLIR_VERIFY", str(switch))
    program = compiled(lambda ops, x: x * (41 + switch), floats(8))
    assert len(verified) == switch * len(program.passes)


def test_dump(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSERMLIR_DUMP", str(tmp_path / "dump"))
    run_passes(source(), default_passes())
    with pytest.raises(FusionError):
        run_passes(source(), [Meddle(), Meddle(fatal="add")])
    good, bad = (sorted(run.iterdir()) for run in sorted((tmp_path / "dump").iterdir()))
    assert len(good) == len(default_passes()) + 2 and "__global__" in good[-1].read_text()
    for path in good[:-1]:
        parse_module(path.read_text())
    assert [path.name for path in bad] == [
        "00-input.mlir",
        "01-meddle.mlir",
        "02-meddle-failed.mlir",
    ]


def test_an_unwritable_dump_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSERMLIR_DUMP", str(tmp_path / "file"))
    with pytest.raises(FusionError, match="FUSERMLIR_DUMP: cannot write"):
        run_passes(source(), [])


def test_the_registry_has_the_whole_pipeline():
    known = all_passes()
    for step in default_passes():
        assert known[step.name] is find_pass(step.name) is type(step)
    assert find_pass("../base") is None
