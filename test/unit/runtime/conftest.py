import pytest
from support import fake_driver, launch_programs

from fusermlir import settings
from fusermlir.runtime.cache import binaries
from fusermlir.runtime.cache.bounded import BoundedCache


@pytest.fixture
def fake(monkeypatch):
    with fake_driver.installed(monkeypatch) as installed:
        installed.kernels |= launch_programs.KERNELS
        yield installed


@pytest.fixture
def fake_torch(fake, monkeypatch):
    fake_driver.pose_cpu_tensors_as_gpu(fake, monkeypatch)
    return fake


@pytest.fixture
def lowerings(monkeypatch):
    """The sizes of each run of the pipeline, which is replaced by one for `GENERIC`."""
    log = []
    passes = [launch_programs.LowerGeneric(log)]
    monkeypatch.setattr(settings, "_default_passes", lambda module: passes)
    return log


@pytest.fixture
def nvrtc_runs(monkeypatch, tmp_path):
    """The sources that reach NVRTC, starting from empty caches."""
    log, compile_cuda = [], binaries.compile_cuda

    def logged(text, *arguments, **options):
        log.append(text)
        return compile_cuda(text, *arguments, **options)

    monkeypatch.setenv("FUSERMLIR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(binaries, "compile_cuda", logged)
    monkeypatch.setattr(binaries, "_built", BoundedCache(8))
    return log
