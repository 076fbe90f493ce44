import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.fuser_opt import ROW_SUM, fuser_opt

from fusermlir.backend_nvptx import emit_program
from fusermlir.catalog import options_of
from fusermlir.dialects.host import programs
from fusermlir.dialects.text import parse_module
from fusermlir.opt import source
from fusermlir.passes.registry import all_passes
from fusermlir.passes.runner import run_passes
from fusermlir.pipeline import default_passes

BIN = Path(sys.executable).parent
TWO_KERNELS = ROW_SUM.replace("f32", "f64").replace(
    "  ftensor.output %total",
    "  %kept = ftensor.cut %total\n  %e = ftensor.map exp(%kept) : f64[m]\n  ftensor.output %e",
)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["-p", "segmnet"], "unknown pass 'segmnet': did you mean segment?"),
        (["-p", "segment{speed=3}"], "bad option for segment"),
        (["-p", "segment{"], "cannot read -p"),
        (["-p", "insert-syncs"], "insert-syncs works on the loop level (floop), but row_sum is at"),
        (["--emit=cuda"], "add -p fuser-pipeline"),
        (["--emit=rust"], "invalid choice"),
        (["--target=sm_20"], "invalid choice"),
        (["--fast"], "unrecognized arguments: --fast"),
        (["--sizes", "k=3"], "no size is called k (there are: m, n)"),
        (["--sizes", "m"], "expected NAME=N"),
        (["--seed", "-1"], "expected a whole number"),
        (["--input", "x.npy"], "--input needs --run"),
        (["-o", "."], "cannot write ."),
    ],
)
def test_refusals_take_one_line(save, arguments, complaint):
    assert complaint in fuser_opt(save(), *arguments).error()


def test_unreadable_files(tmp_path, save, monkeypatch):
    assert "No such file" in fuser_opt(tmp_path / "missing.mlir").error()
    assert "cannot read" in fuser_opt(tmp_path).error()
    assert ":1:1: error: expected a fuser.program, got the end" in fuser_opt(save("")).error()
    assert ":2:4: error: not UTF-8 text" in fuser_opt(save(b"\n// \xe9\n")).error()
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 100)
    assert "larger than the limit" in fuser_opt(save()).error()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(save, encoding, newline):
    def saved(text):
        return save(
            f"// größe 尺寸\n{text}".replace("\n", newline).encode(encoding), "größe 1.mlir"
        )

    assert fuser_opt(saved(ROW_SUM)).output() == fuser_opt(save()).output()
    broken = saved(ROW_SUM.replace("[1]", "[2]"))
    assert fuser_opt(broken).error().startswith(f"{broken}:5:3: error: ftensor.reduce: expected")


@pytest.mark.parametrize("name", [step.name for step in default_passes() if options_of(type(step))])
def test_a_senseless_option_is_the_users_error(save, name):
    for option, default in re.findall(r"([\w-]+)=(\S+)", options_of(all_passes()[name])):
        value = "-1" if default.isdecimal() else "often"
        error = fuser_opt(save(), "-p", f"{name}{{{option}={value}}}").error()
        assert name in error and value in error and "compiler bug" not in error


@pytest.mark.parametrize("character", ["\x1b", "\u200b", "\u2212"])
def test_a_stray_character_is_spelled_out(save, character):
    error = fuser_opt(save(ROW_SUM.replace("[1]", f"[{character}1]").encode())).error()
    assert error.endswith(f":4:47: error: unexpected character {character!a}")


def test_a_non_ascii_path_survives_as_a_location(save):
    printed = fuser_opt(save(name="größe.mlir"), "--print-debuginfo").output()
    assert (
        fuser_opt(save(printed), "--print-debuginfo").output().split("\n")[1:4]
        == (printed.split("\n")[1:4])
    )


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("floop.kernel k {" + "floop.if (m > 0) {" * 5000, "ops nest more than 64 deep"),
        ("%x = fuser.alloc : f32[" + "(" * 5000, "nested too deeply"),
        (f"%x = fuser.alloc : f32[{', '.join(['m'] * 65)}] global", "rank 65 is above the limit"),
        (
            f"%x = fuser.alloc : f32[{'*'.join(f'(a{n} + b{n})' for n in range(60))}] global",
            "more than 4096 terms",
        ),
    ],
    ids=["ops", "parentheses", "rank", "terms"],
)
def test_limits(save, body, complaint):
    assert complaint in fuser_opt(save(f"fuser.program p sizes (m = 1) {{ {body} }}")).error()


def test_an_error_names_its_place_in_the_file_and_not_its_loc(save):
    path = save(ROW_SUM.replace("[1] : f32[m]", '[2] : f32[m] loc("model.py":70:1)'))
    assert fuser_opt(path).error().startswith(f"{path}:4:3: error:")


def test_chunks_keep_their_line_numbers_and_fail_apart(save):
    path = save(
        f"{ROW_SUM.replace('mul', 'mull')}// -----\n{ROW_SUM}// -----\n\n%oops oops\n// -----"
    )
    status, out, err = fuser_opt(path, "--split-input-file")
    assert status == 1 and out.count("fuser.program") == 1
    assert re.findall(r":(\d+):\d+: error", err) == ["3", "16"]


def test_a_failure_leaves_the_output_file_alone(save):
    kept = save("earlier", "out.mlir")
    fuser_opt(save("nonsense"), "-o", kept).error()
    assert kept.read_text() == "earlier"


def test_target_and_sizes_replace_the_files(save):
    out = fuser_opt(save(), "--target", "sm_80", "--sizes", "n=7", "--sizes", "m=1").output()
    assert "sizes (m = 1, n = 7) target sm_80" in out
    assumed = save(ROW_SUM.replace("40)", "40) assume (n mod 4 == 0)"))
    assert "contradict n mod 4 == 0" in fuser_opt(assumed, "--sizes", "n=7").error()


def test_list_passes():
    listed = re.findall(r"(?m)^  ([\w-]+) +[`A-Z]", fuser_opt("--list-passes").output())
    assert sorted(listed) == sorted([*all_passes(), "fuser-pipeline", "convert-linalg-to-ftensor"])


def test_emit(save, tmp_path):
    module = parse_module(TWO_KERNELS)
    run_passes(module, default_passes())
    compile_it = (save(TWO_KERNELS), "-p", "fuser-pipeline")
    assert fuser_opt(*compile_it, "--emit=cuda").output() == emit_program(next(programs(module)))
    assert "#line 3 " in fuser_opt(*compile_it, "--emit=cuda", "--line-info").output()
    ptx = fuser_opt(*compile_it, "--emit=ptx", "--target=sm_80").output()
    assert ".target sm_80" in ptx and ptx.count(".entry row_sum") == 2
    fuser_opt(*compile_it, "--emit=cubin", "-o", tmp_path / "k.cubin").output()
    assert (tmp_path / "k.cubin").read_bytes().startswith(b"\x7fELF")


def test_time_passes_spells_out_the_pipeline(save):
    err = fuser_opt(save(), "-p", "fuser-pipeline", "--time-passes").err
    names = [line.split()[-1] for line in err.splitlines()]
    assert names == [*(step.name for step in default_passes()), "total"]


def test_stock_xdsl_opt_has_our_dialects_and_passes(save):
    command = [BIN / "xdsl-opt", save(), "-p", "fuser-pipeline"]
    assert "fgpu.kernel" in subprocess.run(command, capture_output=True, text=True).stdout


PLUGIN = '''
from xdsl.passes import ModulePass
from xdsl.universe import Universe
from fusermlir.dialects.host import programs

class Rename(ModulePass):
    """Gives every program one name."""
    name = "rename"
    def apply(self, ctx, op):
        for program in programs(op):
            program.set(title="renamed")

UNIVERSE = Universe(all_passes={"rename": lambda: Rename})
'''


def test_a_third_partys_pass_is_found(save, tmp_path):
    (tmp_path / "mine-1.0.dist-info").mkdir()
    save("Name: mine\nVersion: 1.0\n", "mine-1.0.dist-info/METADATA")
    save("[xdsl.universe]\nmine = mine:UNIVERSE\n", "mine-1.0.dist-info/entry_points.txt")
    save(PLUGIN, "mine.py")
    result = subprocess.run(
        [sys.executable, Path(__file__).parents[3] / "tools" / "fuser-opt", "-p", "rename"],
        input=ROW_SUM,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "fuser.program renamed" in result.stdout, result.stderr


def test_kernels_of_one_name_share_a_binary(save):
    chained = TWO_KERNELS.replace(
        "  ftensor.output %e",
        "  %again = ftensor.cut %e\n  %f = ftensor.map exp(%again) : f64[m]\n  ftensor.output %f",
    )
    ptx = fuser_opt(save(chained), "-p", "fuser-pipeline", "--emit=ptx").output()
    assert ".entry row_sum_pointwise(" in ptx and ".entry row_sum_pointwise2(" in ptx
