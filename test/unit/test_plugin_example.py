"""The package in examples/plugin installs, and each of its five parts takes effect."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
PROGRAM = """fuser.program bounded {
  %x = ftensor.input 0 : f32[8]
  %y = softbound.bound %x by 2.0
  ftensor.output %y
}"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python with the package installed. Its names must not stay in this process."""
    folder = tmp_path_factory.mktemp("plugin")
    path = os.pathsep.join([str(folder / "site"), *sys.path])

    def run(*arguments, **variables):
        environment = {**os.environ, "PYTHONPATH": path, **variables}
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout

    source = shutil.copytree(EXAMPLE, folder / "source")  # a build writes beside its source
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    run("-m", "pip", "install", *offline, "--target", folder / "site", source)
    return run


@pytest.fixture(scope="module")
def training(python, tmp_path_factory):
    """What it printed, and the dump of the region that has the op."""
    dump = tmp_path_factory.mktemp("dump")
    printed = python(EXAMPLE / "train.py", FUSERMLIR_DUMP=str(dump))
    (region,) = dump.glob("*bound*")
    return printed, region


def dumped(region, pattern):
    return next(region.glob(pattern)).read_text(encoding="utf-8")


def test_the_loss_falls_as_in_eager_torch(training):
    first, last = re.search(r"from (\S+) to (\S+), as in eager", training[0]).groups()
    assert float(last) < float(first) / 2


def test_the_lowering_puts_the_op_in_one_region_with_its_neighbour(training):
    printed, region = training
    assert re.search(r"softbound.bound %\w+ by 2.0", dumped(region, "00-input.mlir"))
    assert "relu" in region.name
    assert set(re.findall(r"(?m)^  torch .*: (.*?) \(", printed)) == {"a library does this best"}


def test_the_pass_writes_the_op_with_the_function(training):
    expanded = dumped(training[1], "01-expand-bounds.mlir")
    assert "ftensor.map softsign" in expanded and "softbound.bound" not in expanded


def test_the_kernel_has_the_scheduler_and_the_function(training):
    cuda = dumped(training[1], "*.cu")
    assert re.search(r"\w+_grid_stride\(", cuda) and "(1 + fabsf(" in cuda


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_fuser_opt_finds_the_op_and_the_pass(python, dtype, tmp_path):
    main = "import sys; from fusermlir.opt.driver import main; sys.exit(main())"
    (source := tmp_path / "in.mlir").write_text(PROGRAM.replace("f32", dtype), encoding="utf-8")
    assert "softsign" in python("-c", main, source, "-p", "expand-bounds")


@pytest.mark.parametrize("part", ["dialect", "expansion", "scheduler", "function", "torch_op"])
def test_each_part_is_short(part):
    text = (EXAMPLE / "softbound" / f"{part}.py").read_text(encoding="utf-8")
    assert len(text.splitlines()) < 40
