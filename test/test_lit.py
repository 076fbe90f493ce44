"""Runs the lit tests, one folder of them at a time."""

import subprocess
import sys
from pathlib import Path

import pytest

LIT = Path(__file__).parent / "lit"
FILES = sorted(path for path in LIT.rglob("*.mlir") if "Output" not in path.parts)
FOLDERS = sorted({path.parent.relative_to(LIT).as_posix() for path in FILES})


@pytest.mark.parametrize("folder", FOLDERS)
def test_lit(folder):
    files = [str(path) for path in FILES if path.parent == LIT / folder]
    command = [sys.executable, "-c", "from lit.main import main; main()", "-v", "-j1", *files]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
