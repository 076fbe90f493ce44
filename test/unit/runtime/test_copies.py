"""Fusions are copied, deep-copied and pickled, before and after they have run."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import launch_programs as programs
from support.launch_programs import LowerGeneric

from fusermlir import DataType, FusionDefinition, FusionError, LRUCache, ParallelType
from fusermlir.dialects.text import parse_module
from fusermlir.runtime import Executor, load


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


def in_turn(thing):
    return pickled(copy.copy(copy.deepcopy(copy.copy(thing))))


@pytest.fixture(params=[copy.copy, copy.deepcopy, pickled, in_turn])
def copied(request):
    return request.param


def rows(device, *shape):
    place = "cpu" if device == "sim" else device
    return torch.arange(np.prod(shape), dtype=torch.float32, device=place).reshape(shape)


def row_sums(**settings):
    with FusionDefinition(name="sums", **settings) as fd:
        x = fd.define_tensor([-1, -1])
        padded = fd.ops.pad(x, [x.size(0), 1], name="padded")
        fd.add_output(fd.ops.sum(padded, axes=[1]))
    return fd


class RowSums(FusionDefinition):
    def __init__(self, threads):
        super().__init__()
        self.threads = threads

    def definition(self):
        self.total = self.ops.sum(self.define_tensor([-1, -1]), [1])
        self.add_output(self.total)

    def schedule(self):
        self.sched.split(self.total, 1, self.threads)
        self.partial = self.sched.rfactor(self.total, [1])
        self.total.axis(0).parallelize(ParallelType.grid_x)
        self.total.axis(1).parallelize(ParallelType.block_x)
        self.sched.parallelize_like(self.total, selected_tensors=[self.partial])


def scheduled_in_its_block():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        total = fd.ops.sum(x, [1])
        fd.add_output(total)
        x.cache_after()
        fd.sched.tensors()[-1].axis(0).parallelize(ParallelType.block_x)
        fd.sched.parallelize_like(total)
        fd.sched.inline_most()
    return fd


FUSIONS = {
    "definition": row_sums,
    "with_passes": lambda: row_sums(passes=lambda ps: [p for p in ps if p.name != "unswitch"]),
    "subclass": lambda: RowSums(32),
    "by_hand": scheduled_in_its_block,
    "executor": lambda: Executor(row_sums().module()),
}


@pytest.mark.parametrize("runs", [0, 3])
@pytest.mark.parametrize("kind", FUSIONS)
def test_a_copy_computes_the_same_with_the_same_code(kind, runs, copied, device):
    fusion, x = FUSIONS[kind](), rows(device, 3, 50)
    for _ in range(runs):
        fusion.execute([x], device=device)
    twin = copied(fusion)
    assert type(twin) is type(fusion)
    for each in (twin, fusion):
        for given in (x, x, x[:2, :7]):
            assert torch.equal(each.execute([given], device=device)[0], given.sum(1))
    ours, theirs = twin.compile([x]), fusion.compile([x])
    assert (ours.ir("loop"), ours.passes) == (theirs.ir("loop"), theirs.passes)


@pytest.mark.parametrize("kind", ["definition", "subclass", "loaded"])
def test_a_program_is_copied_with_its_kernels(kind, copied, device):
    x = rows(device, 3, 50)
    program = FUSIONS.get(kind, row_sums)().compile([x])
    if kind == "loaded":
        program = load(program.ir("gpu"))
    for _ in range(2):
        program.execute([x], device=device)
    twin = copied(program)
    assert torch.equal(twin.execute([x], device=device)[0], x.sum(1))
    assert twin.kernels[0].cubin == program.kernels[0].cubin
    assert twin.ir("gpu") == program.ir("gpu")


def test_what_was_launched_is_copied(fake_torch, copied):
    x = torch.ones(8)
    for fusion in (
        load(programs.THRICE),
        Executor(parse_module(programs.GENERIC), [LowerGeneric([])]),
    ):
        for _ in range(3):
            fusion.execute([x])
        assert copied(fusion).execute([x])[0].tolist() == [-1] * 8


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((4,), 2.0))
        with FusionDefinition() as fd:
            self.product = fd.define_tensor([-1]) * fd.define_tensor([-1])
            fd.add_output(self.product)
        self.cache, self.ops, self.fd = LRUCache(), fd.ops, fd
        fd.fec = self.cache.cache_compile(fd.fusion)

    def forward(self, x):
        return self.fd.execute([x, self.weight], device="sim")[0]


@pytest.mark.parametrize("copied", [copy.deepcopy, pickled])
def test_a_module_keeps_its_handles_tied_to_its_own_fusion(copied):
    layer, x = Layer(), torch.ones(4)
    layer(x)
    twin = copied(layer)
    assert twin.ops is twin.fd.ops is not layer.ops and twin.cache.num_fusions() == 1
    twin.product.axis(0).parallelize(ParallelType.grid_x)
    twin.weight.data += 1
    assert (twin(x).tolist(), layer(x).tolist()) == ([3] * 4, [2] * 4)
    assert [each.fd.compile([x, x]).kernels[0].grid[0] for each in (twin, layer)] == [4, 1]


def test_a_copy_made_inside_the_block_is_recorded_on_by_itself():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        twin, y = copy.deepcopy((fd, x))
        fd.add_output(x + 1)
    twin.add_output(y * 5)
    ones = np.ones(1, np.float32)
    assert [each.evaluate([ones])[0] for each in (fd, twin)] == [2, 5]


def test_a_handle_outlives_its_recording():
    with FusionDefinition() as fd:
        old = fd.define_tensor([7])
    with fd:
        fd.add_output(fd.define_tensor([2]) + 1)
    twin, kept = pickled((fd, old))
    assert (repr(twin), repr(kept)) == (repr(fd), repr(old))


def test_a_schedule_that_failed_is_not_copied():
    fd, x = RowSums(32), rows("sim", 2, 64)
    fd.sched.rfactor = None
    with pytest.raises(TypeError):
        fd.execute([x], device="sim")
    assert pickled(fd).compile([x]).kernels[0].block == (32, 1, 1)


def test_errors_of_a_copy_cite_the_original_line():
    with FusionDefinition() as fd:
        x, at = fd.define_tensor([-1]), fd.define_tensor([-1], dtype=DataType.Int)
        fd.add_output(fd.ops.index_select(x, at, 0))
    messages = set()
    for each in (fd, pickled(fd), pickled(Executor(fd.module()))):
        with pytest.raises(FusionError, match=r"test_copies\.py") as caught:
            each.execute([np.ones(2, np.float32), np.array([5])], device="sim")
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_a_long_fusion_is_copied_without_recursion():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        for _ in range(3000):
            x = x + 1
        fd.add_output(x)
    for fusion in (fd, Executor(fd.module())):
        assert pickled(copy.deepcopy(fusion)).evaluate([np.zeros(1, np.float32)])[0] == 3000


def test_a_copy_keeps_the_axes_of_an_array_that_changed_afterwards(copied):
    with FusionDefinition() as fd:
        x, axes = fd.define_tensor([-1, -1]), np.array([0, 1])
        fd.add_output(fd.ops.permute(x, axes))
        axes[:] = 1, 0
    x = rows("sim", 2, 3)
    assert torch.equal(copied(fd).execute([x], device="sim")[0], x)


def test_a_copy_has_the_ops_that_a_generator_made(copied):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.cat(x * factor for factor in (2, 3)))
    x = rows("sim", 2, 3)
    assert torch.equal(copied(fd).execute([x], device="sim")[0], torch.cat([x * 2, x * 3]))
