"""Machines that cannot run a kernel say why, and what to do."""

import copy
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from support import launch_programs as programs
from support.fake_driver import real

from fusermlir import FusionDefinition
from fusermlir.backend_nvptx import driver, nvrtc
from fusermlir.dialects.target import TARGETS
from fusermlir.errors import FusionError
from fusermlir.runtime import load
from fusermlir.runtime.cache import binaries
from fusermlir.runtime.cache.bounded import BoundedCache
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


def row_softmax():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.softmax(fd.define_tensor([-1, -1]), 1))
    return fd


@pytest.mark.parametrize("arch", [87, 88, 101, 103, 107, 110, 121, 130, 1000])
def test_any_architecture_can_be_named_compiled_for_and_run_on(arch, fake):
    x = np.zeros((2, 40_000), np.float32)
    program = row_softmax().compile([x], target=f"sm_{arch}")
    assert program.target.arch == arch and load(program.ir("gpu")).target == program.target
    assert all(kernel.registers for kernel in program.kernels)
    np.testing.assert_allclose(program.execute([x], device="sim")[0], 1 / 40_000, rtol=1e-6)
    fake.figures["COMPUTE_CAPABILITY_MAJOR"], fake.figures["COMPUTE_CAPABILITY_MINOR"] = divmod(
        arch, 10
    )
    assert load(programs.NEGATE, target=f"sm_{arch}").execute([X])[0].tolist() == [-1] * 3


@pytest.mark.parametrize("name", ["sm_75", "sm_90a", "sm_", "90", 90])
def test_a_wrong_target_is_named(name):
    with pytest.raises(FusionError, match=f"sm_80, .* or a later sm_N, got {name!r}"):
        load(programs.NEGATE, target=name)


def test_a_gpu_newer_than_nvrtc_gets_ptx_that_rounds_each_step(fake, nvrtc_runs):
    fake.figures["COMPUTE_CAPABILITY_MAJOR"] = 99
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(x * x - fd.ops.abs(x) * x)
    kernel = fd.compile([X]).kernels[0]
    fake.kernels[kernel.name] = lambda arguments: None
    for _ in range(2):
        binaries._built = BoundedCache(8)  # the second comes from the disk
        copy.deepcopy(fd).execute([X])
    assert (fake.loaded, len(nvrtc_runs)) == ([kernel.ptx.encode() + b"\0"], 1)
    # The driver's compiler would contract a product and a sum that name no rounding.
    assert not kernel.cubin and ".rn.f32" in kernel.ptx
    assert not re.search(r"\b(mul|add|sub)\.f32", kernel.ptx)


@pytest.mark.parametrize(("answer", "used"), [(16, 8), (6, 4), (2, 2), (1, 1)])
def test_clusters_are_no_larger_than_the_device_says(answer, used, fake):
    fake.largest_cluster = answer
    program = row_softmax().compile([np.zeros((2, 100_000), np.float32)])
    assert program.target.cluster == used >= max(kernel.cluster for kernel in program.kernels)
    assert fake.contexts.stack == [0]


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuDevicePrimaryCtxRetain"])
def test_a_device_that_cannot_be_asked_has_portable_clusters(call, fake):
    fake.failing[call] = real.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    assert driver.target_of(0) == TARGETS["sm_90"]


def test_the_kernel_that_asks_about_clusters_is_what_nvrtc_would_write():
    def statements(ptx):
        return re.sub(r"//.*|\.version.*|\s|\0", "", ptx)

    written = nvrtc.compile_cuda('extern "C" __global__ void empty() {}', 90).ptx
    assert statements(driver._EMPTY_KERNEL.decode()) == statements(written)


def test_the_limits_of_a_launch_are_the_devices(fake):
    fake.figures["MAX_BLOCK_DIM_X"] = 64
    with pytest.raises(FusionError, match="needs 128 threads along x, but sm_90 has 64"):
        negated()


@pytest.mark.parametrize(
    ("bindings", "supported", "installed", "chosen"),
    [
        (12, 12, (12, 13), 12),
        (12, 13, (12, 13), 12),
        (13, 12, (12, 13), 12),
        (13, 13, (12, 13), 13),
        (13, 0, (12, 13), 13),
        (12, 13, (13,), 13),
        (13, 13, (12,), 12),
        (13, 12, (13,), "libnvrtc.so.12"),
        (13, 13, (), "libnvrtc.so.13"),
    ],
)
def test_nvrtc_suits_the_driver_and_then_the_bindings(
    bindings, supported, installed, chosen, tmp_path, monkeypatch
):
    files = {major: tmp_path / nvrtc._WHEELS[major] for major in installed}
    for file in files.values():
        file.parent.mkdir(parents=True)
        file.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(driver, "major_versions", lambda: (bindings, supported))
    assert nvrtc.library.__wrapped__() == str(files.get(chosen, chosen))


def test_an_nvrtc_that_is_too_new_for_the_driver_is_refused(monkeypatch):
    major, _ = nvrtc.nvrtc_version()
    monkeypatch.setattr(driver, "major_versions", lambda: (major, major - 1))
    with pytest.raises(FusionError, match=f"supports CUDA {major - 1}, .* pip install nvidia-cuda"):
        nvrtc._load.__wrapped__()


def test_no_requirement_moves_the_cuda_packages_that_torch_pins():
    """`cuda-python` would: each of its releases pins its own `cuda-bindings`."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    cu12 = project["optional-dependencies"]["cu12"]
    for lines, torchs in ((project["dependencies"], ("12.9.4", "13.0.3")), (cu12, ("12.9.4",))):
        needs = [need for need in map(Requirement, lines) if need.name.startswith("cuda")]
        assert {need.name for need in needs} == {"cuda-bindings", "cuda-toolkit"}
        assert all(version in need.specifier for need in needs for version in torchs)
