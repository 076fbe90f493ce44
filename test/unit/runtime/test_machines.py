"""Machines that cannot run a kernel say why, and what to do."""

import sys

import numpy as np
import pytest
from support import launch_programs as programs
from support.fake_driver import real

from fusermlir.backend_nvptx import driver, nvrtc
from fusermlir.dialects.target import TARGETS
from fusermlir.errors import FusionError
from fusermlir.runtime import load
from fusermlir.runtime.specialise import placement

X = np.ones(3, np.float32)


def negated(**options):
    return load(programs.NEGATE).execute([X], **options)[0].tolist()


def test_a_target_comes_from_the_device(fake):
    assert driver.target_of(0) == TARGETS["sm_90"]
    fake.figures["MULTIPROCESSOR_COUNT"] = 114
    assert driver.target_of(1).sms == 114


@pytest.mark.parametrize("missing", ["driver", "device"])
def test_with_no_gpu_the_simulator_says_so_once(missing, fake, capsys):
    def no_library(flags):
        raise RuntimeError("libcuda.so.1 not found")

    fake.failing["cuInit"] = real.CUresult.CUDA_ERROR_NO_DEVICE
    if missing == "driver":
        fake.cuInit = no_library
    placement._announce_simulator.cache_clear()
    assert negated(device="sim") == [-1] * 3
    assert not capsys.readouterr().err
    assert negated() == negated() == [-1] * 3
    assert capsys.readouterr().err.count("simulator") == 1
    with pytest.raises(FusionError, match=f'no GPU can be used: .*{missing}.*device="sim"'):
        negated(device="cuda")


@pytest.mark.parametrize(
    ("call", "status", "remedy"),
    [
        ("cuInit", "NOT_INITIALIZED", "forked .* 'spawn'"),
        ("cuDeviceGetCount", "NOT_INITIALIZED", "forked .* 'spawn'"),
        ("cuMemAlloc", "OUT_OF_MEMORY", "allocating .* bytes .* free other arrays"),
        ("cuLaunchKernel", "ILLEGAL_ADDRESS", "launching negate failed"),
    ],
)
def test_failures_name_a_remedy_and_pass(call, status, remedy, fake):
    fake.failing[call] = getattr(real.CUresult, f"CUDA_ERROR_{status}")
    with pytest.raises(FusionError, match=remedy):
        negated()
    fake.failing.clear()
    assert negated() == [-1] * 3
    assert fake.contexts.stack == [0]


def test_without_nvrtc_the_remedy_is_named(fake, nvrtc_runs):
    nvrtc._load.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
        with pytest.raises(FusionError, match=r"NVRTC.*could not be loaded.*pip install"):
            negated()
        assert negated(device="sim") == [-1] * 3
    assert negated() == [-1] * 3


def test_an_old_driver(fake):
    fake.version = 11040
    with pytest.raises(FusionError, match=r"supports CUDA 11\.4, .* Update the NVIDIA driver"):
        negated()


@pytest.mark.parametrize(
    ("major", "device", "message"),
    [
        (7, 0, "GPU 0 is sm_70, but kernels need sm_80"),
        (8, 0, 'compiled for sm_90, but GPU 0 is sm_80: pass target="sm_80"'),
        (9, "cuda:2", "there is no GPU 2: this process sees 2"),
    ],
)
def test_the_wrong_gpu(major, device, message, fake):
    fake.figures["COMPUTE_CAPABILITY_MAJOR"] = major
    with pytest.raises(FusionError, match=message):
        negated(device=device)
