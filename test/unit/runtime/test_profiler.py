"""`PythonProfiler`, on the simulator, against the stand-in driver and on a GPU."""

import numpy as np
import pytest

from fusermlir import FusionDefinition, FusionError, PythonProfiler

X = np.ones((8, 64), np.float32)


def two_kernels():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.sum(fd.ops.segment_set(x * fd.define_scalar()), [1]))
    return fd


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_profile_describes_the_latest_call(library, device):
    x = X if library == "numpy" else pytest.importorskip("torch").tensor(X)
    fd, x = two_kernels(), x.cuda() if (library, device) == ("torch", "cuda") else x
    with PythonProfiler() as profiler:
        with pytest.raises(FusionError, match="no fusion has been executed"):
            profiler.profile  # noqa: B018
        fd.execute([x, 1.0], device=device)
        first = profiler.profile
        assert fd.execute([x, 2.0], device=device)[0].tolist() == [128] * 8
    profile = profiler.profile
    fd.execute([x[:4], 1.0], device=device)
    assert profiler.profile is profile is not first
    assert first.compile_time_ms > 0 and profile.host_time_ms > 0
    assert (profile.segments, profile.input_bytes, profile.output_bytes) == (2, X.nbytes, 32)
    for found, kernel in zip(profile.kernel_profiles, fd.compile([x, 1.0]).kernels, strict=True):
        assert (found.name, found.scheduler) == (kernel.name, kernel.scheduler)
        assert (found.grid_str, found.block_str) == (str([*kernel.grid]), str([*kernel.block]))
        assert found.registers == kernel.registers and found.time_ms > 0


def test_kernels_are_timed_by_the_drivers_events(fake):
    fd = two_kernels()
    for kernel in fd.compile([X, 1.0]).kernels:
        fake.kernels[kernel.name] = lambda arguments: None
    with PythonProfiler() as profiler:
        fd.execute([X, 1.0])
    profile = profiler.profile
    assert [kernel.time_ms for kernel in profile.kernel_profiles] == [0.25, 0.25]
    assert profile.effective_bandwidth_gbs == pytest.approx((X.nbytes + 32) / 0.5e6)
