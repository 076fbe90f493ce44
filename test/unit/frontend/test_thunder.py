import importlib.util
import json
import subprocess
import sys

import pytest
from support import thunder_training

pytestmark = [
    pytest.mark.gpu,
    # Importing it to find out would come before `install_as_nvfuser`.
    pytest.mark.skipif(not importlib.util.find_spec("thunder"), reason="needs lightning-thunder"),
]

LIBRARY_CALLS = {"nv_enable_linear": True, "nv_enable_matmul": True, "nv_enable_sdpa": True}


def trained(**settings):
    command = [sys.executable, thunder_training.__file__, json.dumps(settings)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    print(finished.stdout)
    return json.loads(finished.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("settings", "tolerance", "fused"),
    [
        ({"dtype": "float32"}, 1e-3, {"var_mean", "erf"}),
        (
            {"dtype": "float32", "alone": True},
            1e-3,
            {"embedding", "var_mean", "amax", "nv_cross_entropy_fwd", "nv_cross_entropy_bwd"},
        ),
        (
            {"dtype": "bfloat16", "alone": True, **LIBRARY_CALLS},
            5e-2,
            {"linear", "matmul", "nv_sdpfa_fwd", "nv_sdpfa_bwd", "nv_cross_entropy_fwd"},
        ),
    ],
    ids=["default executors", "alone", "with library calls"],
)
def test_thunder_trains_as_eager_does(settings, tolerance, fused):
    result = trained(**settings)
    assert fused <= set(result["fused_ops"])
    assert result["gradient_error"] < tolerance
    assert result["losses"] == pytest.approx(result["eager_losses"], rel=tolerance)
    assert result["losses"][-1] < 0.7 * result["losses"][0]


def test_thunder_trains_with_dropout():
    result = trained(dtype="float32", alone=True, dropout=0.1)
    assert "uniform_philox" in result["fused_ops"]
    assert result["losses"] == pytest.approx(result["eager_losses"], rel=0.1)
    assert result["losses"][-1] < 0.7 * result["losses"][0]
