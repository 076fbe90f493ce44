"""Fusions inside a CUDA graph that CuPy captures: against a stand-in, and on a GPU."""

import contextlib
import gc
import time

import numpy as np
import pytest
from support import fake_cupy
from support import launch_programs as programs

from fusermlir import DataType, FusionDefinition
from fusermlir.errors import FusionError
from fusermlir.runtime import load

SEED = """fuser.program p {
    %x = fuser.input 0 : f32[4] global
    %state = fuser.call rng_state() : i64[2] global
    fuser.return (%state)
}"""


@pytest.fixture
def posing(fake):
    with fake_cupy.installed(fake) as cupy:
        yield cupy


def fusion(build):
    with FusionDefinition() as fd:
        fd.add_output(build(fd.ops, fd.define_tensor([-1, -1])))
    return fd


REFUSED = {
    "matmul": lambda ops, x: ops.matmul(x, x),
    # No key holds a float64 and its position.
    "argsort": lambda ops, x: ops.argsort(ops.cast(x, DataType.Double), 1),
    "topk": lambda ops, x: ops.topk(ops.cast(x, DataType.Double), 2)[1],
}


def test_what_a_captured_call_allocates_is_kept_until_the_graph_is_gone(posing):
    program, x = load(programs.THRICE), posing.asarray(np.ones(8, np.float32))
    assert program.execute([x])[0].get().tolist() == [-1] * 8
    assert len(posing.in_use) == 1
    with posing.capture() as graph:
        program.execute([x])  # two workspaces, and an output that is dropped
        load(programs.ACCUMULATE).execute([x[1:], x[:7], 1.0])  # a copy, as the two overlap
    program.execute([x])
    assert len(posing.in_use) == 5
    graph.destroy()
    program.execute([x])
    assert len(posing.in_use) == 1


def test_each_replay_counts_to_a_new_seed(posing):
    program, x = load(SEED), posing.asarray(np.ones(4, np.float32))
    with posing.capture(), pytest.raises(FusionError, match="call the fusion once before"):
        program.execute([x])
    seen = {tuple(program.execute([x])[0].get())}
    with posing.capture() as graph:
        first, second = (program.execute([x])[0] for _ in range(2))
    counters = len(posing.in_use)
    seen.add(tuple(program.execute([x])[0].get()))
    assert len(posing.in_use) == counters + 1  # the graph has kept the one that it counts in
    for _ in range(3):
        graph.replay()
        seen |= {tuple(first.get()), tuple(second.get())}
    assert len(seen) == 8
    graph.destroy()


@pytest.mark.parametrize("name", REFUSED)
def test_a_library_call_is_refused_in_a_capture(name, posing, fake):
    fake.kernels["fusion_pointwise"] = lambda arguments: None
    x = posing.asarray(np.ones((4, 4), np.float32))
    with (
        posing.capture() as graph,
        pytest.raises(FusionError, match=f"{name} .* cannot be captured"),
    ):
        fusion(REFUSED[name]).execute([x])
    graph.destroy()


def test_a_host_array_is_refused_in_a_capture(posing):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * fd.define_tensor([]))
    inputs = [posing.asarray(np.ones(4, np.float32)), np.ones((), np.float32)]
    with posing.capture() as graph, pytest.raises(FusionError, match="pass a CuPy array"):
        fd.execute(inputs)
    graph.destroy()


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        yield cupy


@contextlib.contextmanager
def captured(cupy):
    """Gives a list, which gains the graph."""
    stream, graphs = cupy.cuda.get_current_stream(), []
    stream.synchronize()
    stream.begin_capture()
    try:
        yield graphs
    finally:
        graphs.append(stream.end_capture())


@pytest.mark.gpu
def test_a_replay_leaves_later_arrays_alone_and_its_memory_goes_with_it(cupy):
    program, x = load(programs.THRICE), cupy.arange(100_000, dtype="float32")
    pool = cupy.get_default_memory_pool()
    program.execute([x])
    gc.collect()
    before = pool.used_bytes()
    with captured(cupy) as graphs:
        y = program.execute(program.execute([x])[:1])[0]
    bystanders = [cupy.full(x.shape, 7, "float32") for _ in range(8)]
    for _ in range(2):
        x += 1
        graphs[0].launch()
        assert bool((y == x).all())
    assert all(bool((each == 7).all()) for each in bystanders)
    del y, bystanders
    graphs.clear()
    for _ in range(200):  # the driver tells of the graph's end from another thread
        cupy.cuda.Device().synchronize()
        program.execute([x])
        if pool.used_bytes() <= before:
            break
        time.sleep(0.05)
    assert pool.used_bytes() <= before


@pytest.mark.gpu
def test_each_replay_draws_afresh_and_a_seed_repeats_them(cupy):
    fd, x = fusion(lambda ops, x: ops.dropout(x, 0.5)), cupy.ones((64, 64), "float32")

    def masks():
        cupy.random.seed(1)
        drawn = [fd.execute([x])[0].get()]
        with captured(cupy) as graphs:
            (y,) = fd.execute([x])
        for _ in range(3):
            graphs[0].launch()
            drawn.append(y.get())
        assert all(0.9 < each.mean() < 1.1 for each in drawn)
        return [each.tobytes() for each in drawn]

    first = masks()
    assert len(set(first)) == 4 and masks() == first


@pytest.mark.gpu
@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_leaves_the_capture_whole(name, cupy):
    fd, x = fusion(REFUSED[name]), cupy.ones((4, 4), "float32")
    negation = fusion(lambda ops, x: -x)
    negation.execute([x])
    with captured(cupy) as graphs:
        with pytest.raises(FusionError, match=f"{name} .* cannot be captured"):
            fd.execute([x])
        (y,) = negation.execute([x])
    graphs[0].launch()
    assert y.tolist() == [[-1] * 4] * 4
