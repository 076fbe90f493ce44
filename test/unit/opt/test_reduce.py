"""`--reduce` at each level."""

import shlex

import pytest
from support.fuser_opt import fuser_opt

from fusermlir.dialects.text import parse_module
from fusermlir.opt.reduce import command

FUSION = """
fuser.program mixed sizes (m = 24) {
  %x = ftensor.input 0 : f32[m, 64]
  %w = ftensor.input 1 : f32[64]
  %rows = ftensor.broadcast %w axes [1] : f32[m, 64]
  %scaled = ftensor.map mul(%x, %rows) : f32[m, 64]
  %soft = ftensor.map tanh(%scaled) : f32[m, 64]
  %wave = ftensor.map sin(%soft) : f32[m, 64]
  %total = ftensor.reduce sum(%wave) axes [1] : f32[m]
  %root = ftensor.map sqrt(%total) : f32[m]
  ftensor.output %root
  ftensor.output %scaled
}"""


@pytest.mark.parametrize("level", ["tensor", "iter", "loop", "gpu"])
def test_only_what_the_command_looks_for_is_left(save, tmp_path, level):
    seen = tmp_path / "seen.mlir"
    record = f"(cat {{}}; echo // -----) >> {shlex.quote(str(seen))}"
    path = save(fuser_opt(save(FUSION), f"--stop-at={level}").output())
    status, out, err = fuser_opt(path, f"--reduce={record}; grep -q tanh {{}}")
    assert status == 0 and "reduced" in err
    assert "tanh" in out and not any(word in out for word in ("sin(", "sqrt(", "mul(", "sum("))
    assert sum(1 for _ in parse_module(out).walk()) <= 7
    assert fuser_opt(seen, "--split-input-file").status == 0


def test_the_file_is_the_last_argument_and_sizes_shrink(save):
    out = fuser_opt(save(FUSION), "--reduce", "grep -q 'sum(.*: f32.m'").output()
    assert "sizes (m = 2)" in out and "ftensor.input 0 : f32[m, 2]" in out and "map" not in out


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("grep -q cosh", "the input is not interesting"),
        ("no-such-command-here", "exits 127"),
        (" ", "needs a command"),
    ],
)
def test_refusals(save, text, complaint):
    kept = save("earlier", "out.mlir")
    assert complaint in fuser_opt(save(FUSION), f"--reduce={text}", "-o", kept).error()
    assert kept.read_text() == "earlier"


def test_a_command_that_hangs_is_not_interested(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_LEAST_SECONDS", 0.1)
    judge = command.Command("grep -q quick {} || sleep 600", tmp_path / "candidate.mlir")
    judge.insist("quick")
    assert not judge.accepts("slow")


def test_an_interrupt_keeps_the_smallest_so_far(save, monkeypatch):
    def accepts(judge, text):
        judge.runs += 1
        if judge.runs > 6:
            raise KeyboardInterrupt
        return "sqrt" in text

    monkeypatch.setattr(command.Command, "accepts", accepts)
    status, out, err = fuser_opt(save(FUSION), "--reduce=true")
    assert (
        status == 0 and "interrupted" in err and "sqrt" in out and out.count("ftensor.output") < 2
    )
