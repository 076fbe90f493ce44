"""The demo, and what importing the package costs."""

import subprocess
import sys


def test_the_demo_needs_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "fusermlir.demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("__global__") == 1 and "1024 matches NumPy" in result.stdout


def test_importing_leaves_what_is_slow_for_later():
    script = "import sys, fusermlir; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "fusermlir.frontend.definition" in imported
    assert not imported & {"torch", "ml_dtypes", "cuda.bindings", "fusermlir.pipeline"}
