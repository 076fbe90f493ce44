"""Runs the lit tests, one folder of them at a time."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from fusermlir.passes.registry import all_passes

LIT = Path(__file__).parent / "lit"
FILES = sorted(path for path in LIT.rglob("*.mlir") if "Output" not in path.parts)
FOLDERS = sorted({path.parent.relative_to(LIT).as_posix() for path in FILES})


@pytest.mark.parametrize("folder", FOLDERS)
def test_lit(folder):
    files = [str(path) for path in FILES if path.parent == LIT / folder]
    command = [sys.executable, "-c", "from lit.main import main; main()", "-v", "-j1", *files]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", all_passes())
def test_every_pass_has_a_lit_file_that_checks_its_output(name):
    folder = all_passes()[name].__module__.split(".")[2]
    text = (LIT / "passes" / folder / f"{name.replace('-', '_')}.mlir").read_text(encoding="utf-8")
    assert re.search(rf"// RUN: fuser-opt .*[ ,']{name}\b.*\| filecheck", text)
