import ctypes
import os
from functools import cache

import pytest


@cache
def _has_gpu() -> bool:
    """Asks the driver itself, so that a fault in our bindings fails tests and skips none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    working = driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    return working and count.value > 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="session")
def _test_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSERMLIR_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("cache")))
        # Where there is a GPU, torch.compile would leave host tensors to torch.
        patch.setenv("FUSERMLIR_SIMULATE", "1")
        yield
