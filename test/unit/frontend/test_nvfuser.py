import importlib
import importlib.util
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from support.fusions import placed, rebuilt, run

import fusermlir
from fusermlir import DataType, Fusion, FusionCache, FusionDefinition, FusionError, LRUCache


def ir_of(build):
    with FusionDefinition() as fd:
        fd.add_output(build(fd, fd.define_tensor([2, 1, 3])))
    return str(fd.module())


def attention(fd, x, *args, **kwargs):
    q = fd.ops.reshape(x, [1, 1, 2, 3])
    return fd.ops.sdpfa_fwd(q, q, q, *args, **kwargs)[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda fd, x: fd.Ops.sum(x, axes=[0]), lambda fd, x: fd.ops.sum(x, [0])),
        (lambda fd, x: x.max(axis=2), lambda fd, x: fd.ops.max(x, [2])),
        (lambda fd, x: fd.ops.reshape(x, [2, 1, 3], [6]), lambda fd, x: fd.ops.reshape(x, [6])),
        (
            lambda fd, x: fd.ops.squeeze(x, original_shape=[2, 1, 3], dims=[1]),
            lambda fd, x: fd.ops.squeeze(x, [1], False),
        ),
        (lambda fd, x: fd.ops.squeeze(x, [2, 1, 3], [1]), lambda fd, x: fd.ops.squeeze(x, [1])),
        (
            lambda fd, x: fd.ops.broadcast_in_dim(
                x, output_shape=[2, 4, 3], broadcast_dims=[0, 1, 2]
            ),
            lambda fd, x: fd.ops.expand(x, fd.define_vector([2, 4, x.shape().at(2)])),
        ),
        (
            lambda fd, x: fd.ops.full(size=fd.ops.tensor_sizes(x), arg=1, dtype=DataType.Int),
            lambda fd, x: fd.ops.full([2, 1, 3], 1, DataType.Int),
        ),
        (lambda fd, x: x + fd.define_constant(val=2), lambda fd, x: x + 2),
        (lambda fd, x: fd.Ops.cast(DataType.Half, x), lambda fd, x: x.cast(dtype=DataType.Half)),
        (lambda fd, x: x * x.size(0).sqrt(), lambda fd, x: x * fd.ops.sqrt(2)),
        (lambda fd, x: fd.ops.triu(input=x), lambda fd, x: fd.ops.triu(x)),
        (lambda fd, x: fd.define_tensor(2), lambda fd, x: fd.define_tensor([-1, -1])),
        (
            lambda fd, x: fd.define_tensor(1, DataType.Int),
            lambda fd, x: fd.define_tensor([-1], dtype=DataType.Int),
        ),
        (
            lambda fd, x: fd.define_tensor(1, contiguous=[True], stride_order=None),
            lambda fd, x: fd.define_tensor(sizes=[-1], strides=[1]),
        ),
        (
            lambda fd, x: fd.define_tensor([], [], DataType.Half, True, False),
            lambda fd, x: fd.define_tensor([], dtype=DataType.Half),
        ),
        (
            lambda fd, x: fd.define_tensor([3, 1], [1, 1], DataType.Half),
            lambda fd, x: fd.define_tensor([-1, 1], [True, None], DataType.Half),
        ),
        (
            lambda fd, x: fd.define_tensor(sizes=[3, 2], strides=[1, 3], static_sizes=True),
            lambda fd, x: fd.define_tensor([3, 2]),
        ),
        (
            lambda fd, x: attention(fd, x, 0.5, True, None),
            lambda fd, x: attention(fd, x, dropout_p=0.5, is_causal=True),
        ),
        (
            lambda fd, x: attention(fd, x, None, None, 0.5),
            lambda fd, x: attention(fd, x, None, None, None, None, 0.5),
        ),
    ],
)
def test_older_spellings_build_the_same_ir(old, new):
    assert ir_of(old) == ir_of(new)


def test_the_earliest_api(device, capsys):
    fusion = Fusion()
    with FusionDefinition(fusion) as fd:
        x, scale = fd.define_tensor(2), fd.define_scalar()
        fd.add_input(x)
        fd.add_input(scale)
        y = fd.Ops.mul(x, scale)
        with pytest.raises(FusionError, match="not defined as an input"):
            fd.add_input(y)
        fd.add_output(y)
    fusion.print_ir()
    assert "ftensor.map mul" in capsys.readouterr().out
    assert fusion.execute([np.ones((2, 2), np.float32), 3.0], device=device)[0].sum() == 12


def test_add_input_orders_the_arguments(device):
    with FusionDefinition() as fd:
        a, b, n = fd.define_tensor(1), fd.define_tensor(1), fd.define_scalar(DataType.Int)
        fd.add_input(n)
        fd.add_input(b)
        with pytest.raises(FusionError, match="already input 1"):
            fd.add_input(b)
        fd.add_output(fd.ops.pad(a - b, [n, 0]))
    for each in (fd, rebuilt(fd)):
        (found,) = run(each, [1, torch.ones(2), torch.full((2,), 5.0)], device)
        assert found.tolist() == [0, 4, 4]


def test_a_subclass_supplies_its_definition(device):
    class Doubling(FusionDefinition):
        def definition(self):
            self.add_output(self.define_tensor([-1]) * 2)

    fd = Doubling()
    for _ in range(2):
        assert fd.execute([np.ones(3, np.float32)], device=device)[0].tolist() == [2, 2, 2]


def scaling(factor):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * factor)
    return fd


def test_getters_follow_the_last_call(device):
    fd = scaling(2)
    with pytest.raises(FusionError, match="not been executed"):
        fd.last_cuda_code()
    (x,) = placed([torch.ones(4096)], device)
    assert fd.cuda_code_for([x]) != fd.cuda_code_for([x[::2]])
    for inputs in ([x], [x[::2]], [x], [x[::2]]):
        fd.execute(inputs, device=device)
        assert fd.last_cuda_code() == fd.fec.get_cuda_kernel(inputs)
    assert "__global__" in fd.last_cuda_code()
    assert "fiter." in fd.last_scheduled_fusion_ir() == fd.fec.get_scheduled_ir([x[::2]])
    assert "ftensor.map mul" in fd.fusion_ir() == fd.fusion.print_math()


def test_getters_may_override_a_hand_schedule():
    class InOneThread(FusionDefinition):
        def definition(self):
            self.doubled = self.define_tensor([-1]) * 2
            self.add_output(self.doubled)

        def schedule(self):
            self.sched.split(self.doubled, 0, 3)

    fd, inputs, automatic = InOneThread(), [torch.ones(64)], {"override_user_schedule": True}
    wanted = scaling(2).cuda_code_for(inputs)
    assert fd.cuda_code_for(inputs, **automatic) == wanted != fd.cuda_code_for(inputs)
    fd.execute(inputs, device="sim", **automatic)
    fd.execute(inputs, device="sim")
    assert fd.last_scheduled_fusion_ir(**automatic) != fd.last_scheduled_fusion_ir()


def test_a_vector_refuses_a_position_it_lacks():
    with FusionDefinition() as fd, pytest.raises(FusionError, match="out of range"):
        fd.define_vector(2).at(-3)


def test_lru_cache_shares_code_and_forgets_the_least_recent():
    cache, first, twin = LRUCache(2), scaling(2), scaling(2)
    assert not hasattr(first, "fec")
    for fd in (first, scaling(3), twin, scaling(4)):
        fd.fec = cache.cache_compile(fd.fusion)
    assert cache.num_fusions() == 2 and twin._executor is first._executor
    with first:
        first.add_output(first.define_tensor([-1]) * 9)
    x = np.ones(1, np.float32)
    assert first.evaluate([x])[0] == 9
    assert cache.cache_compile(scaling(2).fusion).execute([x], device="sim")[0] == 2
    assert "Cache Lookups: 5\nCache Hits: 2" in cache.stats()


def test_fusion_cache_counts_distinct_fusions(monkeypatch):
    monkeypatch.setattr(FusionCache, "current", None)
    cache = FusionCache.get()
    for factor in (2, 3, 2):
        assert scaling(factor).evaluate([np.ones(1, np.float32)])[0] == factor
    assert cache.num_fusions() == 2
    FusionCache.reset()
    assert FusionCache.get().num_fusions() == 0


@pytest.fixture
def forget_nvfuser():
    yield
    for name in [name for name in sys.modules if name.startswith("nvfuser")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["nvfuser", "nvfuser_direct"])
def test_install_as_nvfuser(name, forget_nvfuser):
    fusermlir.install_as_nvfuser()
    fusermlir.install_as_nvfuser()
    module = importlib.import_module(name)
    assert importlib.util.find_spec(name) and module.FusionDefinition is FusionDefinition
    assert module.version() >= "0.2.34" and "0.2.4" < module.version() < "0.10"
    convert = importlib.import_module(f"{name}.pytorch_utils").torch_dtype_to_nvfuser_dtype
    assert [convert(torch.bfloat16), convert(float)] == [DataType.BFloat16, DataType.Double]
    assert importlib.import_module(f"{name}.schedule") is module.schedule is fusermlir.schedule
    for refused in (module.execute_with_dtensors, module.multidevice.DeviceMesh):
        with pytest.raises(FusionError, match="not supported"):
            refused([0, 1])


def test_a_real_nvfuser_is_not_displaced(forget_nvfuser):
    sys.modules["nvfuser"] = ModuleType("nvfuser")
    with pytest.raises(FusionError, match="already imported"):
        fusermlir.install_as_nvfuser()
