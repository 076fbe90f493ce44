"""The launch path, on the simulator, against the fake driver, and on a GPU."""

import gc
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import fake_driver
from support import launch_programs as programs

from fusermlir.dialects.text import parse_module
from fusermlir.errors import FusionError
from fusermlir.runtime import Executor, dispatch, load, prepare_all
from fusermlir.runtime.arrays import dlpack, dlpack_arrays
from fusermlir.runtime.dispatch import Dispatcher


class Runner:
    """Makes float32 arrays of one kind, and runs programs on them in one place."""

    def __init__(self, kind, device):
        self.kind, self.device = kind, device

    def arange(self, count):
        if self.kind == "numpy":
            return np.arange(count, dtype=np.float32)
        return torch.arange(count, dtype=torch.float32, device=self.kind)

    def __call__(self, program, *inputs):
        return program.execute(inputs, device=self.device)


@pytest.fixture(
    params=[
        *("numpy sim", "cpu sim", "numpy fake", "cpu fake", "cpu fake_torch"),
        *(
            pytest.param(pair, marks=pytest.mark.gpu)
            for pair in ("numpy cuda", "cpu cuda", "cuda cuda", "cuda sim")
        ),
    ]
)
def run(request):
    kind, place = request.param.split()
    if place.startswith("fake"):
        request.getfixturevalue(place)
    return Runner(kind, "sim" if place == "sim" else "cuda")


def test_sizes_strides_and_offsets_change_between_calls(run):
    program, x = load(programs.NEGATE), run.arange(700)
    for part in (x[:5], x[:300], x[1:301], x[3::2], x[:0], x[:300], x[4:5]) * 2:
        (y,) = run(program, part)
        assert type(y) is type(x)
        assert y.tolist() == (-part).tolist()


def test_workspaces_early_launches_and_repeated_outputs(run):
    x = run.arange(300)
    first, second = run(load(programs.THRICE), x)
    assert first.tolist() == second.tolist() == (-x).tolist()


def test_views_of_inputs(run):
    x = run.arange(48).reshape(8, 6)[2:6]
    same, transposed, part, paired = run(load(programs.VIEWS), x)
    assert same.tolist() == x.tolist()
    assert transposed.tolist() == x.T.tolist()
    assert part.tolist() == x[:, 2::2].tolist()
    assert paired.tolist() == (x[:, 2::2] + 1j * x[:, 3::2]).tolist()


def test_updates_leave_the_gaps_alone(run):
    program, x = load(programs.ACCUMULATE), run.arange(6)
    for _ in range(2):
        assert run(program, x[::2], x[1::2], 2) == []
    assert x.tolist() == [4, 1, 14, 3, 24, 5]


def test_an_argument_under_an_update_is_read_as_it_came(run):
    program, x = load(programs.ACCUMULATE), run.arange(5)
    run(program, run.arange(5)[1:], x[:4], 1.0)  # leaves a shortcut for such shapes
    run(program, x[1:], x[:4], 1.0)
    assert x.tolist() == [0, 1, 3, 5, 7]


def test_updates_need_writable_distinct_elements():
    program, x = load(programs.ACCUMULATE), np.zeros(3, np.float32)
    frozen = x.copy()
    frozen.flags.writeable = False
    for target, flaw in ((frozen, "read-only"), (torch.zeros(1).expand(3), "share memory")):
        with pytest.raises(FusionError, match=f"input 0 .* updated in place, but .*{flaw}"):
            program.execute([target, x, 1.0], device="sim")


@pytest.mark.parametrize("place", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_negative_strides_and_faults_of_host_arrays(place, request):
    if place == "fake":
        request.getfixturevalue("fake")
    x = np.arange(9, dtype=np.float32)
    assert load(programs.NEGATE).execute([x[::-2]])[0].tolist() == [-8, -6, -4, -2, 0]
    with pytest.raises(FusionError, match=r"^a value is too large \(at model.py:7\)$"):
        load(programs.CHECKED).execute([x])


def test_host_arrays_keep_their_alignment_and_are_freed(fake):
    seen = []
    fake.kernels["negate"] = lambda arguments: seen.append(arguments.address(0) % 16)
    x = torch.zeros(9)
    for start in range(4):
        load(programs.NEGATE).execute([x[start:]], device=1)
    assert seen == [0, 4, 8, 12]
    assert not fake.memory
    assert len(fake.loaded) == 1
    assert {launch.gpu for launch in fake.launches} == {1}
    assert fake.contexts.stack == [0]


def test_a_second_call_takes_the_shortcut_on_the_current_stream(fake_torch, monkeypatch):
    program, x = load(programs.THRICE), torch.nn.Parameter(torch.ones(300))
    program.execute([x])
    monkeypatch.delattr(Dispatcher, "_admit")
    fake_torch.stream = 77
    assert program.execute([x])[0].tolist() == [-1] * 300
    assert [launch[:6] for launch in fake_torch.launches[3:]] == [
        (name, (3, 1, 1), (128, 1, 1), 0, 77, name == "early")
        for name in ("negate", "early", "last")
    ]


def test_the_shortcut_misses_on_all_that_matters(fake_torch):
    program, x = load(programs.NEGATE), torch.tensor([1 + 2j, 3 + 4j])
    for _ in range(3):  # the general path, the key, and the latest hit
        assert program.execute([x.imag])[0].tolist() == [-2, -4]
    assert program.execute([x.conj().imag])[0].tolist() == [2, 4]
    assert program.execute([x.imag[:1]])[0].tolist() == [-2]
    assert program.execute([torch.arange(3.0)[1:]])[0].tolist() == [-1, -2]
    for wrong in ([x.imag.view(torch.int32)], [x.imag, 1], x.imag[None], [x.imag.to("meta")]):
        with pytest.raises(FusionError):
            program.execute(wrong)
    with pytest.raises(FusionError, match="the inputs are on GPU 0, but device is 1"):
        program.execute([x.imag], device=1)


def test_the_shortcut_misses_on_scalars_that_matter(fake_torch):
    program = load("""fuser.program p sizes (m = 1) {
        %x = fuser.input 0 : f32[8] global
        %m = fuser.input 1 equals m : i64[] param
        %small = fuser.input 2 : i8[] param
        %head = fuser.view %x : f32[m] global
        fuser.return (%head)
    }""")
    x = torch.zeros(8)
    for size in (2, 2, 2, 5, 2):
        assert program.execute([x, size, size])[0].shape == (size,)
    for wrong in ([x, 2.0, 2], [x, 2, 128], [x, 2, 2.0]):
        with pytest.raises(FusionError):
            program.execute(wrong)


def test_workspaces_go_after_their_last_use(fake_torch, monkeypatch):
    made, alive, guards = [], [], torch._C._dynamo.guards

    def empty(*arguments):
        made.append(weakref.ref(array := guards._empty_strided_cpu(*arguments)))
        return array

    monkeypatch.setattr(guards, "_empty_strided_cuda", empty)
    fake_torch.kernels["last"] = lambda _: alive.extend(ref() is not None for ref in made)
    load(programs.THRICE).execute([torch.ones(3)])
    assert alive == [False, True, True]


def test_views_and_empty_grids_launch_nothing(fake_torch):
    x = torch.zeros(4, 6, requires_grad=True)
    assert load(programs.VIEWS).execute([x])[1].data_ptr() == x.data_ptr()
    load(programs.NEGATE).execute([torch.zeros(0)])
    assert not fake_torch.launches


def test_a_device_that_is_not_current_is_entered_and_left(fake, monkeypatch):
    fake_driver.pose_cpu_tensors_as_gpu(fake, monkeypatch, gpu=1)
    fake.contexts.stack[:] = [1]
    program = load(programs.NEGATE)
    for _ in range(2):
        program.execute([torch.ones(3)])
    assert [launch.gpu for launch in fake.launches] == [1, 1]
    assert fake.contexts.stack == [1]


def test_threads_without_a_context_have_their_own_arguments(fake_torch):
    program, together = load(programs.NEGATE), threading.Barrier(4, timeout=60)
    program.execute([torch.ones(8)])
    fake_torch.kernels["negate"] = lambda arguments: (together.wait(), programs.negate(arguments))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: program.execute([torch.full((8,), n)]), (1.0, 2.0, 3.0, 4.0))
        assert [y[0].item() for (y,) in results] == [-1, -2, -3, -4]


def test_a_fault_is_raised_once_by_the_next_call_of_any_fusion(fake_torch):
    other, x = load(programs.NEGATE), torch.arange(5.0)
    other.execute([x])
    load(programs.CHECKED).execute([x])
    with pytest.raises(FusionError, match=r"too large \(at model.py:7\), in an earlier call"):
        other.execute([x])
    assert other.execute([x])[0].tolist() == (-x).tolist()


def shaped(launch, shared=4):
    return load(f"""fuser.program p sizes (m = 1) {{
        %n = fuser.input 0 equals m : i64[] param
        fgpu.kernel idle launch ({launch}) arguments (m = m) {{
            %tile = fgpu.alloc at 0 : u8[{shared}] shared
        }}
        fuser.return ()
    }}""")


def test_calls_leak_nothing(fake_torch, monkeypatch):
    monkeypatch.setattr(dispatch, "_SHAPES_REMEMBERED", 8)
    fake_torch.launches = deque(maxlen=1)
    program, x = load(programs.THRICE), torch.ones(2000)

    def blocks_after(counts):
        for count in counts:  # each shape is new, and is then repeated
            program.execute([x[:count]])
            program.execute([x[:count]])
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(range(1, 300))
    assert blocks_after(range(300, 900)) - warm < 500  # under one a shape


def test_launch_limits(fake):
    fake.kernels["idle"] = lambda _: None
    for program, size, message in (
        (shaped("grid.y = m"), 65536, "65536 blocks along y, but sm_90 has 65535"),
        (shaped("grid.x = 1", "m"), 228 << 10, "233472 bytes of shared memory"),
    ):
        with pytest.raises(FusionError, match=f"kernel idle needs {message}"):
            program.execute([size])
    assert not fake.launches
    shaped("grid.x = m, cluster.x = 4", 50_000).execute([3])
    assert fake.launches[0][1:4] == ((12, 1, 1), (1, 1, 1), 50_000)
    assert fake.attributes == [("MAX_DYNAMIC_SHARED_SIZE_BYTES", 227 << 10)]


def test_bound_calls_compile_together_and_check_alignment(fake_torch, lowerings, nvrtc_runs):
    executors = [Executor(parse_module(programs.GENERIC)) for _ in range(3)]
    bound, steps = [e.bind([torch.empty(8, device="meta")]) for e in executors], []
    assert not lowerings
    prepare_all(bound, lambda *step: steps.append(step))
    assert (len(nvrtc_runs), steps[-1]) == (1, (3, 3))
    prepared, x = len(lowerings), torch.arange(9.0)
    assert bound[0](x[:8])[0].tolist() == (-x[:8]).tolist()
    assert len(lowerings) == prepared
    assert bound[0](x[1:])[0].tolist() == (-x[1:]).tolist()
    assert len(lowerings) == prepared + 1


def test_a_bound_call_compiles_on_first_use_and_keeps_no_example(fake_torch, lowerings):
    x = torch.ones(8)
    example, call = weakref.ref(x), Executor(parse_module(programs.GENERIC)).bind([x])
    assert [call(x)[0].tolist() for _ in range(2)] == [[-1] * 8] * 2
    del x
    gc.collect()
    assert example() is None


class Foreign:
    """An array of a library that is known only by DLPack and the array API."""

    def __init__(self, array):
        self.array = array

    def __array_namespace__(self):
        return np

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream, **options):
        return self.array.__dlpack__(**options)


def test_a_dlpack_call_waits_for_its_kernels_and_keeps_no_array(fake, monkeypatch):
    library, export = dlpack_arrays.DLPack(np), dlpack.export

    def on_gpu(array):
        return export(array)._replace(device=0)

    monkeypatch.setattr(dlpack, "export", on_gpu)
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    views = load(programs.VIEWS).execute([library.describe(x)])
    expected = (x, x.T, x[:, 2::2], x.view(np.complex64)[:, 1:])
    assert [view.tolist() for view in views] == [array.tolist() for array in expected]
    program, row = load(programs.THRICE), Foreign(x[0].copy())
    y, _ = program.execute([library.describe(row)])
    assert y.tolist() == (-row.array).tolist() and y.base is None
    assert fake.waits[-1] == (fake.launches[-1].stream, 3)
    held = [weakref.ref(array) for array in (row, row.array, y)]
    del row, y, _
    assert [array() for array in held] == [None] * 3
    with pytest.raises(FusionError, match=r"too large \(at model.py:7\)$"):
        load(programs.CHECKED).execute([library.describe(x[0])])


@pytest.mark.gpu
def test_a_load_ahead_of_the_wait_sees_what_the_kernel_before_last_wrote():
    """All multiprocessors cache the counter, and most run nothing until they read it again."""

    def read(name, target):
        return f"""floop.kernel {name} launch (grid.x = 1024, block.x = 32) {{
            %v = floop.load %count[tx] : f32
            floop.store %v to %{target}[bx*32 + tx]
        }}"""

    def increment(name):
        return f"""floop.kernel add_{name} launch (block.x = 32) {{
            %v = floop.load %{name}[tx] : f32
            %one = fuser.constant 1.0 : f32
            %sum = fuser.apply add(%v, %one) : f32
            floop.store %sum to %{name}[tx]
        }}"""

    program = load(f"""fuser.program p follows {{
        %count = fuser.input 0 : f32[32] global
        %other = fuser.input 1 : f32[32] global
        %old = fuser.alloc : f32[32768] global
        %new = fuser.alloc : f32[32768] global
        {read("before", "old")} {increment("count")} {increment("other")} {read("after", "new")}
        fuser.return (%old, %new)
    }}""")
    inputs = [torch.zeros(32, device="cuda") for _ in range(2)]
    found = [program.execute(inputs)]
    torch.cuda._sleep(50_000_000)  # so that all the launches are queued, and overlap
    found += [program.execute(inputs) for _ in range(199)]
    counts = torch.stack([torch.stack(pair) for pair in found]).cpu()
    assert (counts == torch.arange(200)[:, None, None] + torch.arange(2)[:, None]).all()
