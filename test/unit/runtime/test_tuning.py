"""`tune=True` keeps the candidate that a GPU ran fastest. Here the test says which that is."""

from collections import defaultdict

import numpy as np
import pytest
from support.fuser_opt import fuser_opt

from fusermlir import DataType, FusionDefinition
from fusermlir.runtime.specialise import compilation

X = np.ones((512, 1000), np.float32)


def softmax(**settings):
    with FusionDefinition(**settings) as fd:
        fd.add_output(fd.ops.softmax(fd.define_tensor([512, 1000]), 1))
    return fd


@pytest.fixture
def gpu(fake):
    """Its kernels do nothing, and the smallest blocks take the least time."""
    fake.kernels = defaultdict(lambda: lambda *_: None)
    fake.milliseconds = lambda launch: float(np.prod(launch.block))
    return fake


def test_the_default_times_nothing(gpu):
    softmax().execute([X])
    assert len(gpu.launches) == 1


def test_the_fastest_is_kept_and_remembered(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSERMLIR_CACHE_DIR", str(tmp_path))
    softmax(tune=True).execute([X])
    *timed, kept = (launch.block for launch in gpu.launches)
    assert kept == min(timed, key=np.prod) != timed[0]

    gpu.launches.clear()
    (fd := softmax(tune=True)).execute([X])
    assert [launch.block for launch in gpu.launches] == [kept]
    assert f"block.x = {kept[0]}" in fd.compile([X]).ir("gpu")


def test_no_candidate_is_lowered_twice(gpu, monkeypatch):
    lowered, run_passes = [], compilation.run_passes

    def record(module, passes, **options):
        lowered.append(tuple(passes))
        run_passes(module, lowered[-1], **options)

    monkeypatch.setattr(compilation, "run_passes", record)
    softmax().compile([X], tune=True)
    assert len(set(lowered)) == len(lowered) > 1


def test_without_memory_to_spare_the_model_decides(gpu):
    untuned = softmax().compile([X]).cuda
    gpu.failing["cuMemAlloc"] = gpu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    assert softmax().compile([X], tune=True).cuda == untuned


def test_fuser_opt_tunes_too(gpu, tmp_path):
    (path := tmp_path / "softmax.mlir").write_text(softmax().compile([X]).ir("tensor"))
    plain, tuned = (fuser_opt(path, "--stop-at=iter", *more).output() for more in ([], ["--tune"]))
    fastest = min((launch.block for launch in gpu.launches), key=np.prod)
    assert f"{fastest[0]} threads x" in tuned != plain


@pytest.mark.gpu
def test_tuning_on_a_real_gpu():
    with FusionDefinition(tune=True) as fd:
        x = fd.define_tensor([512, 1000])
        rows = fd.define_tensor([64], dtype=DataType.Int)
        fd.add_output(fd.ops.softmax(fd.ops.index_select(x, rows - 1, 0), 1))
    (y,) = fd.execute([X, np.arange(1, 65)], device="cuda")
    np.testing.assert_allclose(y, 1e-3, rtol=1e-5)
