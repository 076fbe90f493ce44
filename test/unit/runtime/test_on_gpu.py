"""What only a real GPU shows: graphs, streams, other array libraries and faults in flight."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import launch_programs as programs

from fusermlir.dialects.text import parse_module
from fusermlir.errors import FusionError
from fusermlir.runtime import Executor, load, prepare_all
from fusermlir.runtime.cache import binaries
from fusermlir.runtime.cache.bounded import BoundedCache

pytestmark = pytest.mark.gpu


def test_a_cuda_graph_replays_after_one_warm_up():
    program, x = load(programs.THRICE), torch.randn(100_000, device="cuda")
    program.execute([x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, _ = program.execute([x])
    del program
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, -x)


def test_threads_and_streams_share_a_program():
    program = load(programs.THRICE)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((1_000_000 + number,), float(number), device="cuda")
            for _ in range(100):
                x = program.execute([x])[0] - 1
            return torch.equal(x, torch.full_like(x, number))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_autograds_thread_can_launch():
    program = load(programs.NEGATE)

    class Negate(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: program.execute([x])[0])

    x = torch.ones(8, device="cuda", requires_grad=True)
    Negate.apply(x).backward(torch.ones_like(x))
    assert x.grad.tolist() == [-1] * 8


def test_a_thread_with_no_context_can_launch():
    program, x = load(programs.NEGATE), torch.ones(8, device="cuda")
    program.execute([x])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(program.execute, [x]).result()[0].tolist() == [-1] * 8


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    (y,) = load(programs.NEGATE).execute([torch.ones(8, device="cuda:1")])
    assert (y.device.index, torch.cuda.current_device(), y.tolist()) == (1, 0, [-1] * 8)


def test_a_fault_reaches_the_next_call_and_spares_the_context():
    other, x = load(programs.NEGATE), torch.arange(5.0, device="cuda")
    load(programs.CHECKED).execute([x])
    torch.cuda.synchronize()
    with pytest.raises(FusionError, match=r"too large \(at model.py:7\)"):
        other.execute([x])
    assert torch.equal(other.execute([x])[0], -x)


def test_a_host_scalar_tensor_is_passed_by_value():
    x = torch.ones(4, device="cuda")
    load(programs.ACCUMULATE).execute([x, x, torch.tensor(2.0)])
    assert x.tolist() == [3] * 4


def test_binding_fake_tensors_and_the_disk_cache(lowerings, nvrtc_runs):
    with torch._subclasses.FakeTensorMode():
        example = torch.empty(8, device="cuda")
    x = torch.randn(8, device="cuda")
    for _ in range(2):
        binaries._built = BoundedCache(8)
        call = Executor(parse_module(programs.GENERIC)).bind([example])
        prepare_all([call])
        assert len(lowerings) == len(nvrtc_runs) == 1
        assert torch.equal(call(x)[0], -x)


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.arange(24, dtype="float32")
        y, _ = load(programs.THRICE).execute([x])
        assert isinstance(y, cupy.ndarray)
        assert y.tolist() == (-x).tolist()
        assert load(programs.NEGATE).execute([x[::-2]])[0].tolist() == (-x[::-2]).tolist()
        grid = x.reshape(4, 6)
        assert load(programs.VIEWS).execute([grid])[2].tolist() == grid[:, 2::2].tolist()
        load(programs.ACCUMULATE).execute([x[1:5], x[:4], 1.0])
        assert x[:5].tolist() == [0, 1, 3, 5, 7]


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    program, x = load(programs.THRICE), jax.numpy.zeros(4_000_000, "float32")
    for _ in range(21):  # a missing wait on either side would lose a step
        x = program.execute([x + 1])[0]
    assert isinstance(x, jax.Array)
    assert float(x.min()) == float(x.max()) == -1
    grid = jax.numpy.arange(24.0).reshape(4, 6)
    _, transposed, part, _ = load(programs.VIEWS).execute([grid])
    assert (transposed.tolist(), part.tolist()) == (grid.T.tolist(), grid[:, 2::2].tolist())
    with pytest.raises(FusionError, match="JAX arrays are immutable"):
        load(programs.ACCUMULATE).execute([x, x, 1.0])
