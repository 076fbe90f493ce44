"""The demo, `tools/fuser-opt`, and what importing the package costs."""

import shutil
import subprocess
import sys
from pathlib import Path


def test_the_demo_needs_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "fusermlir.demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("__global__") == 1 and "1024 matches NumPy" in result.stdout


def test_the_script_falls_back_on_the_checkouts_environment(tmp_path):
    script, installed = tmp_path / "tools" / "fuser-opt", tmp_path / ".venv" / "bin" / "fuser-opt"
    script.parent.mkdir()
    shutil.copy(Path(__file__).parents[1] / "tools" / "fuser-opt", script)

    def run(*flags):
        command = [sys.executable, *flags, script, "--version"]
        return subprocess.run(command, capture_output=True, text=True)

    assert run().stdout.startswith("fuser-opt ")
    bare = run("-I", "-S")  # a Python without the package
    assert bare.returncode == 1 and "run `make demo`" in bare.stderr
    installed.parent.mkdir(parents=True)
    installed.write_text('#!/bin/sh\necho installed "$@"\n')
    installed.chmod(0o755)
    assert run("-I", "-S").stdout == "installed --version\n"


def test_importing_leaves_what_is_slow_for_later():
    script = "import sys, fusermlir; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "fusermlir.frontend.definition" in imported
    assert not imported & {"torch", "ml_dtypes", "cuda.bindings", "fusermlir.pipeline"}
