"""What an `mlir-opt` user types."""

import json
import re
from dataclasses import dataclass

import pytest
from support.fuser_opt import ROW_SUM, fuser_opt
from xdsl.passes import ModulePass

from fusermlir import catalog
from fusermlir.dialects.host import programs
from fusermlir.dialects.tensor import MapOp
from fusermlir.pipeline import default_passes
from fusermlir.runtime import load

NEGATE = ROW_SUM.replace("ftensor.output %total", "ftensor.output %squares")
PLAIN = "concretize-broadcasts,segment,lower-to-iter,schedule-pointwise{threads=64}"
FIRST_THREE = ("--concretize-broadcasts", "--segment", "--lower-to-iter")


@pytest.mark.parametrize(
    "arguments",
    [
        [f"--pass-pipeline=builtin.module({PLAIN})"],
        ["-pass-pipeline", f"builtin.module(func.func({PLAIN}))"],
        [
            "--pass-pipeline=builtin.module(\n  fuser.program(concretize-broadcasts, segment),\n"
            "  lower-to-iter , any(schedule-pointwise{ threads=64 })\n)"
        ],
        [f"-p{PLAIN}"],
        [*FIRST_THREE, "--schedule-pointwise=threads=64"],
        [*FIRST_THREE, "--schedule_pointwise={threads=64}", "--mlir-disable-threading"],
        ["-concretize-broadcasts", "-p", "segment,lower-to-iter", "-schedule-pointwise=threads=64"],
    ],
)
def test_spellings_of_one_pipeline(save, arguments):
    wanted = fuser_opt(save(NEGATE), "-p", PLAIN).output()
    assert fuser_opt(*arguments, save(NEGATE)).output() == wanted
    assert wanted != fuser_opt(save(NEGATE), "-p", PLAIN.replace("64", "32")).output()


@dataclass(frozen=True)
class Tiled(ModulePass):
    name = "tiled"
    tile_sizes: tuple[int, ...] = ()
    fast: bool = False
    note: str = ""

    def apply(self, ctx, op):
        for program in programs(op):
            next(op for op in program.walk() if isinstance(op, MapOp)).set(function=self.note)


@pytest.mark.parametrize(
    "text",
    [
        'tiled{tile_sizes=4,8 fast=true note="a, (b)"}',
        "tiled{tile-sizes={4, 8}  fast note='a, (b)'}",
        'builtin.module(tiled{fast=1 note="a, (b)" tile-sizes=4,8})',
    ],
)
def test_spellings_of_options(monkeypatch, text):
    monkeypatch.setattr(catalog, "_foreign_passes", lambda: {"tiled": lambda: Tiled})
    assert catalog.parse_passes(text) == [Tiled((4, 8), True, "a, (b)")]


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("--max-inline-positon", "did you mean --max-inline-position?"),
        ("--mlir-timming", "did you mean --mlir-timing?"),
        ("--mlir-pass-statistics", "no pass keeps statistics: --remarks"),
        ("--segment=speed=3", "bad option for segment"),
        ("--pass-pipeline=builtin.module(segment", "a ( is not closed"),
        ("--pass-pipeline=segment)", "a ) closes nothing"),
        ("--pass-pipeline=gpu.module(segment)", "not 'gpu.module'"),
        ("--mlir-print-ir-after=segmnet", "did you mean segment?"),
        ("--verify-each=maybe", "takes =true or =false"),
        ("--stop-at=ptx", "expected one of tensor, iter, loop, gpu"),
    ],
)
def test_refusals(save, argument, complaint):
    assert complaint in fuser_opt(save(), argument).error()


def dumps(save, *options, text=ROW_SUM):
    passes = "concretize-broadcasts,remove-empty,segment"
    err = fuser_opt(save(text), "-p", passes, *options).err
    return re.findall(
        r"(?m)^// -----// IR Dump (\w+) \w+( Failed|) \((.*)\) //----- //\nbuiltin", err
    )


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("after-all", "After concretize-broadcasts, After remove-empty, After segment"),
        ("before-all", "Before concretize-broadcasts, Before remove-empty, Before segment"),
        (
            "before=segment after=remove-empty,segment module-scope",
            "After remove-empty, Before segment, After segment",
        ),
        ("after-all after-change", "After concretize-broadcasts, After segment"),
        ("after=remove-empty,segment after-change", "After segment"),
        ("after-failure", ""),
    ],
)
def test_printing_around_passes(save, options, wanted):
    found = dumps(save, *(f"--mlir-print-ir-{option}" for option in options.split()))
    assert ", ".join(f"{when} {name}" for when, _, name in found) == wanted


def test_printing_after_a_failure(save):
    wrong = ROW_SUM.replace("mul(%x, %x) : f32[m, n]", "mul(%x, %x) : f32[m, m]")
    found = dumps(save, "--mlir-print-ir-after-failure", text=wrong)
    assert found == [("After", " Failed", "concretize-broadcasts")]


def test_printing_into_a_folder(save, tmp_path):
    options = ("--mlir-print-ir-after=segment", f"--mlir-print-ir-tree-dir={tmp_path / 'ir'}")
    assert dumps(save, *options) == []
    assert "ftensor.segment" in fuser_opt(tmp_path / "ir" / "00_segment.mlir").output()


def test_printing_options_reach_the_output_and_the_dumps(save):
    options = ("-mlir-print-op-generic", "--mlir-print-debuginfo=true", "--mlir-print-ir-after-all")
    _, out, err = fuser_opt(save(), "--remove-empty", *options)
    assert '"ftensor.map"' in out and 'in.mlir":3:3)' in out and out in err
    assert "loc(" not in fuser_opt(save(), "--mlir-print-debuginfo=false").output()


def test_timing(save):
    options = (save(), "--concretize-broadcasts", "--segment", "--mlir-timing")
    err = fuser_opt(*options).err
    names = re.findall(r"(?m)^ +\d+\.\d{4} \( *[\d.]+%\)  (\S+)$", err)
    assert "... Execution time report ..." in err
    assert names == ["Parser", "concretize-broadcasts", "segment", "Output", "Rest", "Total"]
    rows = json.loads(
        fuser_opt(*options, "--mlir-timing-display=list", "--mlir-output-format=json").err
    )
    assert sorted(row["name"] for row in rows) == sorted(names)


def test_the_dumped_pipeline_can_be_given_back(save):
    _, out, err = fuser_opt(save(), "--fuser-pipeline", "--dump-pass-pipeline")
    title, _, pipeline = err.partition("\n")
    assert title == f"Pass Manager with {len(default_passes())} passes:"
    assert fuser_opt(save(), f"--pass-pipeline={pipeline}").output() == out


def test_show_dialects(plugin):
    names = fuser_opt("--show-dialects").output().removeprefix("Available Dialects: ").split(",")
    assert {"ftensor", "fgpu", "linalg", "mine"} <= set(names)


def test_verify_each_can_be_turned_off(save, monkeypatch):
    monkeypatch.setattr(catalog, "_foreign_passes", lambda: {"tiled": lambda: Tiled})
    assert "left invalid IR" in fuser_opt(save(), "--tiled=note=mull", "--verify-each").error()
    assert "mull" in fuser_opt(save(), "--tiled=note=mull", "--verify-each=false").output()


def test_verify_roundtrip(save, monkeypatch):
    assert fuser_opt(save(), "--fuser-pipeline", "--verify-roundtrip").status == 0
    monkeypatch.setattr(MapOp, "print", lambda op, printer: printer.print_string(" ?"))
    assert "custom form does not parse" in fuser_opt(save(), "--verify-roundtrip").error()


def test_split_markers(save):
    path = save(f"{ROW_SUM}// =====\n{ROW_SUM}")
    out = fuser_opt("--split-input-file=// =====", "--output-split-marker=// +++", path).output()
    assert out.count("builtin.module") == 2 and "\n// +++\n" in out
    assert fuser_opt("-split-input-file", save()).output() == fuser_opt(save()).output()


def test_cse_and_canonicalize(save):
    twice = "%again = ftensor.map mul(%x, %x) : f32[m, n]\n  %total"
    text = ROW_SUM.replace("%total", twice, 1)
    assert fuser_opt(save(text), "--canonicalize").output() == fuser_opt(save()).output()
    used = text.replace("ftensor.output", "ftensor.output %again\n  ftensor.output")
    assert fuser_opt(save(used), "--cse").output().count("mul(") == 1


@pytest.mark.parametrize("level", ["tensor", "iter", "loop", "gpu"])
def test_stop_at_gives_the_ir_of_a_level(save, level):
    wanted = load(ROW_SUM).ir(level)
    assert fuser_opt(save(), f"--stop-at={level}").output() == wanted
    assert fuser_opt(save(), "-p", "fuser-pipeline", "--stop-at", level).output() == wanted
    result = fuser_opt(save(wanted), "--run").output()
    assert fuser_opt(save(wanted), "--cse", "--canonicalize", "--run").output() == result


def test_stop_at_goes_on_after_the_passes_given_and_never_back(save):
    out = fuser_opt(save(NEGATE), "-p", PLAIN, "--stop-at=floop").output()
    assert "floop.kernel" in out and "< 64 block.x" in out
    assert "already at the loop level" in fuser_opt(save(out), "--stop-at=iter").error()
