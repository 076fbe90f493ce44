import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.fusions import placed, rebuilt, sample

from fusermlir import DataType, FusionDefinition, FusionError, compute_tensor_descriptor
from fusermlir.dialects.base import source_line
from fusermlir.frontend import recording
from fusermlir.frontend.ops import Operators


def test_ops_carry_the_line_of_the_users_call():
    with FusionDefinition() as fd:
        x = fd.from_pytorch(torch.ones(2, 3))
        line = inspect.currentframe().f_lineno
        y = fd.ops.softmax(x)
        fd.add_output(y + 1)
    lines = [source_line(op) for op in fd.module().walk() if op.dialect_name() == "ftensor"]
    assert list(dict.fromkeys(lines)) == [f"{__file__}:{line + n}" for n in (-1, 1, 2)]


def test_names_reach_the_ir_as_plain_words():
    with FusionDefinition(name="my */ norm") as fd:
        x = fd.define_tensor([4], name="hidden state")
        fd.add_output(fd.ops.exp(x, name='1"); drop\n'))
    text = str(fd.module())
    assert "program my_norm" in text and "%v1_drop = ftensor.map exp(%hidden_state)" in text
    assert "%v1_drop" in str(rebuilt(fd).module())


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (
            lambda fd, x: x + fd.define_tensor([4]),
            r"add: shapes \[2, 3\] and \[4\] do not broadcast",
        ),
        (lambda fd, x: fd.ops.reshape(x, [4, 2]), r"reshape: .*\[2, 3\] \(6 .*\[4, 2\] \(8 "),
        (lambda fd, x: fd.ops.reshape(x, [-1, -1]), "only one extent may be -1"),
        (lambda fd, x: fd.ops.reshape(x, [-1, 4]), "cannot reshape"),
        (lambda fd, x: fd.ops.reshape(x, [-2, 3]), "-1 or more, got -2"),
        (lambda fd, x: fd.ops.pad(x, [-2, -2]), "pad: .*extent 3 leaves the negative extent -1"),
        (lambda fd, x: fd.ops.pad(x, [1]), "pairs of widths"),
        (lambda fd, x: fd.ops.pad(x > 0, [1, 1], 0.5), "cannot fill Bool with a Double"),
        (lambda fd, x: fd.ops.cat([x, fd.define_tensor([2, 4])]), "piece 1 has extent 4 on axis 1"),
        (lambda fd, x: fd.ops.cat([x, x > 0]), "one dtype and rank"),
        (lambda fd, x: fd.ops.cat([]), "at least one tensor"),
        (
            lambda fd, x: fd.ops.cat([x.pad([0, 1]), x.pad([3, 0])], 1, True),
            "padded piece 0 has extent 4, not 6",
        ),
        (
            lambda fd, x: fd.ops.cat([x.pad([3, 0]), x.pad([0, 3])], 1, True),
            "piece 0 starts at 3 on axis 1, not 0",
        ),
        (
            lambda fd, x: fd.ops.index_select(x, x.cast(DataType.Int), 1),
            "must be broadcast on axis 0, got extent 2",
        ),
        (lambda fd, x: fd.ops.at(x.shape(), 2), "index 2 is out of range for a vector of 2"),
        (lambda fd, x: fd.ops.var(x, [0], float("nan")), "correction cannot be"),
        (lambda fd, x: fd.ops.uniform(0, 1j, [2]), "maxval must be .* got ComplexDouble"),
        (lambda fd, x: fd.define_tensor(-2), "rank must be from 0 to 32"),
        (lambda fd, x: fd.ops.slice(x, [0, -1], [2, 3]), "constant start cannot be negative"),
        (lambda fd, x: fd.ops.slice(x, [0, 2], [2, 1]), "lie before the starts"),
        (lambda fd, x: fd.ops.slice(x, [0], [2]), "rank 2 needs as many"),
        (lambda fd, x: fd.ops.slice(x, [0, 0], [2, 3], [1, 0]), "stride must be positive"),
        (lambda fd, x: fd.ops.slice(x, [0, 0], [2, 9], None, True), "outside axis 1"),
        (lambda fd, x: fd.ops.squeeze(x, [0]), "axis 0 has extent 2, not 1"),
        (lambda fd, x: fd.ops.squeeze(x, [0], True), "axis 0 has extent 2, not 1"),
        (lambda fd, x: fd.ops.permute(x, [0, 0]), "distinct"),
        (lambda fd, x: fd.ops.expand(x, [4, 3]), "cannot stretch 2 to 4"),
        (lambda fd, x: fd.ops.broadcast(x, [True, False]), "as many Falses"),
        (lambda fd, x: fd.ops.sum(x, [2]), "dim 2 is out of range for a tensor of rank 2"),
        (lambda fd, x: fd.ops.sum(x, []), "dims is empty"),
        (lambda fd, x: fd.ops.max(x, DataType.Double), "takes no dtype"),
        (lambda fd, x: fd.ops.var(x, [0], -1), "correction cannot be negative"),
        (lambda fd, x: fd.ops.var_mean(x.cast(DataType.Half), [0]), "does not take Half"),
        (lambda fd, x: fd.ops.argmax(fd.define_tensor([0])), "0 elements to choose from"),
        (lambda fd, x: fd.ops.gather(x, x, 0), "index must be of integer type"),
        (lambda fd, x: fd.ops.select(x, 3, 1), "index 3 is out of range for extent 3"),
        (lambda fd, x: fd.ops.full([-3], 0, DataType.Int), "extent -3"),
        (lambda fd, x: fd.ops.iota(4, 0, 0), "step cannot be 0"),
        (lambda fd, x: fd.ops.iota(4, 0.5), "start is Double, but the dtype Int"),
        (lambda fd, x: fd.ops.iota(4, 0.0, 1, DataType.Float), "step is Int, but the dtype Float"),
        (lambda fd, x: fd.ops.take_along_axis(x, x, 0), "index must be of integer type"),
        (lambda fd, x: fd.ops.uniform(0, 1, [2], rng_seed=1), "both rng_seed and rng_offset"),
        (lambda fd, x: fd.ops.rand_like(x > 0), "float type, got Bool"),
        (lambda fd, x: fd.ops.dropout(x, 1.5), "between 0 and 1"),
        (lambda fd, x: fd.ops.layer_norm(x, [2]), "normalized_shape has extent 2, not 3"),
        (lambda fd, x: fd.ops.matmul(x, x), "inner extents 3 and 2 differ"),
        (lambda fd, x: fd.ops.linear(x > 0, x > 0), "matrices of Bool"),
        (
            lambda fd, x: fd.ops.scaled_mm(x, x.permute([1, 0]), x.sum(), x.sum(), alpha=x),
            "alpha has extent 3, which does not broadcast to 2",
        ),
        (lambda fd, x: fd.ops.topk(x, 4), "cannot take 4 of 3"),
        (lambda fd, x: fd.ops.nv_block_quantize(x), "not supported"),
        (lambda fd, x: x.cast(DataType.Float4_e2m1fn), "not supported"),
        (lambda fd, x: x + 2**64, "does not fit in 64 bits"),
        (lambda fd, x: x + FusionDefinition().define_tensor([3]), "belongs to another fusion"),
        (lambda fd, x: fd.define_tensor([-2]), "-1 or more"),
        (lambda fd, x: fd.define_tensor([2, 2], [True]), "needs 2 contiguity flags"),
        (lambda fd, x: fd.define_tensor([2, 2], stride_order=[0, 0]), "permutation"),
        (lambda fd, x: fd.define_tensor([2], is_cpu=True), "only a 0-d tensor"),
        (lambda fd, x: fd.define_tensor([1] * 33), "rank 33 is past the limit of 32"),
        (lambda fd, x: fd.define_vector(10**9), "at most 2048 inputs"),
        (lambda fd, x: fd.add_output(x.size(0)), "only a Tensor"),
        (lambda fd, x: fd.add_output(x, -x), "only an input tensor"),
        (lambda fd, x: [fd.add_output(-x, x) for _ in range(2)], "already updated"),
    ],
)
def test_a_certain_mistake_is_refused_where_it_is_made(mistake, complaint):
    with FusionDefinition() as fd, pytest.raises(FusionError, match=complaint) as caught:
        mistake(fd, fd.define_tensor([2, 3]))
    assert str(caught.value).endswith(f"(at {__file__}:{mistake.__code__.co_firstlineno})")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda fd, x: fd.ops.sum(2.0, [0]),
        lambda fd, x: fd.ops.add(x, "1"),
        lambda fd, x: fd.ops.add(x, torch.ones(1)),
        lambda fd, x: fd.ops.cast(x, torch.half),
        lambda fd, x: fd.ops.clamp(x, x, x),
        lambda fd, x: fd.ops.embedding_fwd(x.cast(DataType.Int), x, "0"),
        lambda fd, x: fd.ops.sum(x, dims=[0], axes=[1]),
        lambda fd, x: fd.execute([], unheard_of=True),
    ],
)
def test_an_unmatched_signature_is_a_type_error(mistake):
    with FusionDefinition() as fd, pytest.raises(TypeError):
        mistake(fd, fd.define_tensor([2, 3]))


def test_a_refused_op_leaves_nothing_behind():
    def defined(with_mistakes):
        with FusionDefinition() as fd:
            x, stats = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
            if with_mistakes:
                with pytest.raises(TypeError):
                    fd.ops.layer_norm(x, [3], weight=1.0)
                with pytest.raises(FusionError, match="already updated"):
                    fd.ops.batch_norm(x, None, None, stats, stats, 0.1, 1e-5, True)
            fd.add_output(stats * 0.1, alias_input=stats)
        return str(fd.module())

    assert defined(True) == defined(False)


def test_lists_may_come_as_iterators_and_arrays():
    with FusionDefinition() as fd:
        x = fd.ops.reshape(fd.define_tensor([8]), map(int, "222"))
        fd.add_output(fd.ops.sum(x, dims=np.array([0, 2])))
    assert "new_shape=[2, 2, 2]" in repr(fd) and "dims=[0, 2]" in repr(fd)
    assert fd.evaluate([np.arange(8, dtype=np.float32)])[0].tolist() == [10, 18]


def test_the_number_of_ops_is_limited(monkeypatch):
    monkeypatch.setattr(recording, "MAX_OPS", 5)
    with FusionDefinition() as fd, pytest.raises(FusionError, match="at most 5 ops"):
        x = fd.define_tensor([2])
        for _ in range(5):
            x = -x


def test_a_definition_is_complete_after_its_block():
    with FusionDefinition() as fd:
        x = fd.define_tensor([2])
    with pytest.raises(FusionError, match="definition is complete"):
        fd.ops.neg(x)
    with pytest.raises(NotImplementedError, match="no outputs"):
        fd.execute([np.ones(2, np.float32)])


def test_handles_can_be_looked_up_in_lists_and_dicts():
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([2]), fd.define_tensor([2])
        assert a in [None, b, a] and a not in [b] and {a: 1, b: 2}[b] == 2


def test_vectors_come_flat_or_nested(device):
    with FusionDefinition() as fd:
        x, shape = fd.define_tensor([-1]), fd.define_vector(2)
        assert shape.size == 2
        fd.add_output(fd.ops.reshape(-x, shape))
    x = np.arange(6, dtype=np.float32)
    for inputs, shape in [([x, 2, 3], (2, 3)), ([x, [3, 2]], (3, 2)), ((x, (1, 6)), (1, 6))]:
        np.testing.assert_array_equal(fd.execute(inputs, device=device)[0], -x.reshape(shape))


@pytest.mark.gpu
def test_an_output_of_host_scalars_alone_is_refused_beside_gpu_tensors():
    inputs = [torch.tensor(2.0), torch.ones(3, device="cuda")]
    with FusionDefinition() as fd:
        scalar, x = map(fd.from_pytorch, inputs)
        fd.add_output(x * scalar)
        fd.add_output(scalar + 1)
    with pytest.raises(FusionError, match="output 1 is computed only from CPU scalar tensors"):
        fd.execute(inputs)


def test_validate(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.sum(x, [1]))
        fd.add_output(fd.ops.argmax(x, [1]))
    (x,) = placed([sample(torch.float32, 3, 500)], device)
    right = [x.double().sum(1), x.argmax(1)]
    assert fd.validate([x], right, device=device)[1].equal(right[1])
    for wrong, complaint in [
        ([right[0] + 0.01, right[1]], "output 0 differs .* 3 of 3"),
        ([right[0], right[1] + 1], "output 1 differs"),
        ([right[0][:2], right[1]], r"shape \[3\], expected \[2\]"),
        (right[:1], "2 outputs, expected 1"),
    ]:
        with pytest.raises(FusionError, match=complaint):
            fd.validate([x], wrong, device=device)


def test_a_coarse_output_loosens_no_other():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(x.cast(DataType.BFloat16))
        fd.add_output(x * 2)
    x = torch.ones(4)
    fd.validate([x], [x * 1.005, x * 2], device="sim")
    with pytest.raises(FusionError, match="output 1 differs"):
        fd.validate([x], [x, x * 2.01], device="sim")


def test_validate_without_references_updates_once_and_draws_alike(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(x + fd.ops.rand_like(x))
        fd.add_output(x + 1, alias_input=x)
    (x,) = placed([torch.zeros(40)], device)
    fd.validate([x], device=device)
    assert x.eq(1).all()


def test_validate_draws_alike_without_any_input(device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.normal(0.0, 1.0, [40]))
    assert fd.validate([], device=device)[0].std() > 0


def test_a_cast_of_an_input_stands_for_it_as_an_alias(device):
    with FusionDefinition() as fd:
        wide = fd.ops.cast(fd.define_tensor([-1], dtype=DataType.Half), DataType.Float)
        fd.add_output(wide + 1, alias_input=wide)
    (x,) = placed([torch.ones(5).half()], device)
    assert fd.execute([x], device=device) == [] and x.eq(2).all()


def test_repr_is_what_a_person_would_write():
    with FusionDefinition() as fd:
        x = fd.define_tensor(symbolic_sizes=[-1, 4], contiguous=[True, True])
        dims = [1]
        var, _ = fd.ops.var_mean(x * fd.define_scalar(float("-inf")), dims, correction=0)
        dims.append(0)
        fd.add_output(var + fd.define_scalar(2, DataType.Half))
    assert repr(fd).splitlines() == [
        "def nvfuser_fusion(fd : FusionDefinition) -> None :",
        "    tv0 = fd.define_tensor(shape=[-1, 4], contiguity=[True, True])",
        '    tv1 = fd.ops.mul(tv0, float("-inf"))',
        "    tv2, tv3 = fd.ops.var_mean(tv1, dims=[1], correction=0)",
        "    c4 = fd.define_scalar(value=2, dtype=DataType.Half)",
        "    tv5 = fd.ops.add(tv2, c4)",
        "    fd.add_output(tv5)",
    ]


@pytest.mark.filterwarnings("ignore:.*simulator")
def test_a_repro_script_runs_on_inputs_laid_out_alike(device):
    inputs = [
        *placed([torch.ones(3, 4), torch.ones(4, 3).T.half(), torch.ones(4).long()], device),
        2.5,
    ]
    with FusionDefinition() as fd:
        a, b, c = map(fd.from_pytorch, inputs[:3])
        fd.add_output(a + b + c * fd.define_scalar())
    with pytest.raises(FusionError, match="save_repro_inputs"):
        fd.last_repro_script()
    fd.execute(inputs, device=device, save_repro_inputs=True)
    scope = {}
    exec(fd.last_repro_script(), scope)
    assert scope["inputs"][3] == 2.5 and repr(scope["fd"]) == repr(fd)
    for made, given in zip(scope["inputs"][:3], inputs, strict=False):
        assert (made.shape, made.stride(), made.dtype) == (given.shape, given.stride(), given.dtype)


@pytest.mark.filterwarnings("ignore:.*simulator")
@pytest.mark.parametrize(
    "x",
    [
        torch.ones(9).as_strided((3, 3), (2, 2)),
        torch.ones(10)[1:].view(3, 3),
        torch.ones(3).expand(2, 3),
        torch.ones(3, dtype=torch.bool),
        torch.ones(3).to(torch.float8_e5m2),
        torch.ones(3).to(torch.uint64),
    ],
    ids=["overlapping", "misaligned", "expanded", "bool", "fp8", "uint64"],
)
def test_a_repro_script_keeps_an_awkward_input(x):
    with FusionDefinition() as fd:
        fd.add_output(fd.from_pytorch(x))
    scope = {}
    exec(fd.repro_script_for([x]), scope)
    (made,) = scope["inputs"]
    assert (made.shape, made.stride(), made.dtype) == (x.shape, x.stride(), x.dtype)
    assert made.data_ptr() % 16 == x.data_ptr() % 16


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "stride_order"),
    [
        ([2, 3, 4, 5], [60, 1, 15, 3], [True] * 4, [3, 0, 2, 1]),
        ([2, 1, 3], [8, 3, 1], [False, None, True], [2, 1, 0]),
        ([4, 5, 6], [1, 0, 4], [True, None, True], [0, 1, 2]),
        ([], [], [], []),
    ],
)
def test_compute_tensor_descriptor(sizes, strides, contiguity, stride_order):
    assert compute_tensor_descriptor(sizes, strides) == (contiguity, stride_order)


def test_the_reference_lists_every_op():
    text = (Path(__file__).parents[3] / "docs" / "ops.md").read_text()
    listed = set(re.findall(r"`(\w+)[`(]", text))
    assert [op for op in dir(Operators) if op[0] != "_" and op not in listed] == []


def test_importing_loads_neither_torch_nor_cuda():
    code = "import sys, fusermlir; sys.exit(bool({'torch', 'cuda.bindings'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)
