"""The demo, the generated pages, and the examples of docs/fuser-opt.md."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.fuser_opt import fuser_opt

ROOT = Path(__file__).parents[1]


def test_the_demo_needs_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "fusermlir.demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("__global__") == 1 and "1024 matches NumPy" in result.stdout


def test_the_generated_docs_are_current():
    command = [sys.executable, ROOT / "tools" / "generate-docs", "--check"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_manual_of_fuser_opt(tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "fuser-opt.md").read_text(encoding="utf-8")
    row_sum, wrong = re.findall(r"```mlir\n(.*?)```", manual, re.DOTALL)
    (commands,) = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("row_sum.mlir").write_text(row_sum)
    Path("wrong.mlir").write_text(wrong)
    for command in [*commands.splitlines(), "fuser-opt wrong.mlir --verify-diagnostics"]:
        fuser_opt(*shlex.split(command)[1:]).output()
    assert Path("row_sum.html").exists()
