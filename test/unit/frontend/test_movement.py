import itertools

import pytest
import torch
import torch.nn.functional as F
from support.fusions import (
    DTYPES,
    FLOATS,
    FP8,
    INTEGERS,
    as_numbers,
    awkward_grid,
    check,
    check_table,
    define,
    placed,
    run,
    sample,
    widened,
)

from fusermlir import DataType, FusionDefinition, FusionError


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_moves_unchanged(dtype, device):
    def columns(ops, i):
        return ops.broadcast_in_dim(i, [-1, 4], [0])

    rows = {
        "pad": (
            lambda ops, x, i: ops.pad(x, [1, -1], True),
            lambda x, i: F.pad(x, [1, -1], value=1),
        ),
        "cat": (
            lambda ops, x, i: ops.cat([ops.slice(x, [0, 1], [4, 4], [1, 2])] * 2, -1),
            lambda x, i: torch.cat([x[:, 1::2]] * 2, 1),
        ),
        "index_select": (lambda ops, x, i: ops.index_select(x, i, 0), lambda x, i: x[i]),
        "triu": (lambda ops, x, i: ops.triu(x, 1), lambda x, i: x.triu(1)),
        "turned": (
            lambda ops, x, i: ops.triu(ops.permute(x, [1, 0]), -9),
            lambda x, i: x.T,
        ),
        "views": (
            lambda ops, x, i: ops.segment_set(
                ops.squeeze(ops.expand(ops.reshape(x, [-1, 1, 2]), [3, -1, 1, 2]), [2])
            ),
            lambda x, i: x.reshape(len(x) * 2, 2).expand(3, -1, 2),
        ),
        "select": (
            lambda ops, x, i: ops.stride_order(ops.select(x, -3, 1), [0]),
            lambda x, i: x[:, -3],
        ),
        "embedding_fwd": (lambda ops, x, i: ops.embedding_fwd(i, x), lambda x, i: x[i]),
        "gather": (lambda ops, x, i: ops.gather(x, columns(ops, i), 0), lambda x, i: x[i]),
        "take_along_axis": (
            lambda ops, x, i: ops.take_along_axis(x, ops.broadcast(i, [False, True]), 0),
            lambda x, i: x[i],
        ),
        "scatter": (
            lambda ops, x, i: ops.scatter(x, columns(ops, i), x, 0),
            lambda x, i: x.index_put([i], x[: len(i)]),
        ),
        "full": (
            lambda ops, x, i: ops.full(x.shape(), 2, x.dtype()),
            lambda x, i: torch.full_like(x, 2),
        ),
    }
    table = {name: (build, as_numbers(reference)) for name, (build, reference) in rows.items()}
    x, i = awkward_grid(dtype, 4, 4), torch.tensor([3, -4, 1, 2])
    check_table(device, table, [x, i], [x[:0], i[:0]], signed_zeros=table)


@pytest.mark.parametrize("static", [False, True])
def test_views(static, device):
    table = {
        "broadcast": (
            lambda ops, x: ops.broadcast(x, [True, False, False, True, False]),
            lambda x: x[None, :, :, None],
        ),
        "broadcast_in_dim": (
            lambda ops, x: ops.broadcast_in_dim(x, [x.size(0), 2, 3, -1], [0, 2, 3]),
            lambda x: x[:, None].expand(-1, 2, 3, -1),
        ),
        "expand": (lambda ops, x: ops.expand(x, [2, -1, 5, -1]), lambda x: x.expand(2, -1, 5, -1)),
        "squeeze": (lambda ops, x: ops.squeeze(x, [-2]), lambda x: x[:, 0]),
        "squeeze expanded": (
            lambda ops, x: ops.squeeze(-ops.expand(x, [-1, 3, -1]), [1], True),
            lambda x: -x[:, 0],
        ),
        "squeeze expanded later": (
            lambda ops, x: ops.squeeze(
                ops.max(ops.slice(ops.expand(x, [-1, 3, -1]), [0, 1, 0], [9, 3, 4]), 2), [1], True
            ),
            lambda x: x[:, 0, :4].amax(1),
        ),
        "reshape": (lambda ops, x: ops.reshape(x, [-1, 3]), lambda x: x.reshape(-1, 3)),
        "reshape by sizes": (
            lambda ops, x: ops.reshape(x, [x.size(2) / 2, ops.at(x.shape(), 0) * 2]),
            lambda x: x.reshape(3, len(x) * 2),
        ),
        "select": (lambda ops, x: ops.select(x, -2, 2), lambda x: x[:, :, -2]),
        "segment_set": (lambda ops, x: -ops.segment_set(x + 1), lambda x: -(x + 1)),
    }
    calls = [[sample(torch.float32, rows, 1, 6)] for rows in ((4,) if static else (4, 0))]
    check_table(device, table, *calls, static=static)


def test_run_time_slice_bounds_behave_as_in_python(device):
    x = torch.arange(7.0)
    bounds = [(1, 5, 1), (-3, 99, 1), (-99, -2, 2), (5, 2, 1), (9, 12, 3), (2, 3, 1)]
    table = {
        "slice": (
            lambda ops, x, start, end, step: ops.slice(x, [start], [end], [step]) + 1,
            lambda x, start, end, step: x[start:end:step] + 1,
        )
    }
    check_table(device, table, *([x, *triple] for triple in bounds))


def test_a_run_time_extent_may_be_the_inferred_one(device):
    table = {
        "reshape": (
            lambda ops, x, a, b: ops.sum(ops.reshape(x, [a, b]), 1),
            lambda x, a, b: x.reshape(a, b).sum(1),
        )
    }
    x = torch.arange(12)
    check_table(device, table, [x, 3, 4], [x, -1, 6], [x, 4, -1], [x, 12, 1])
    fd, _ = define(lambda ops, x, n: {"y": ops.reshape(x, [n - 1, 4])}, [x, 0])
    assert fd.evaluate([x, 0])[0].shape == fd.evaluate([x, 4])[0].shape == (3, 4)


def test_a_run_time_minus_one_keeps_an_extent(device):
    table = {
        "expand": (lambda ops, x, a, b: -ops.expand(x, [a, b]), lambda x, a, b: -x.expand(a, b)),
    }
    x = torch.arange(4.0)[None]
    check_table(device, table, [x, 3, -1], [x, -1, 4], [x, 0, 4])
    with pytest.raises(FusionError, match="-1 or more, got -2"):
        define(lambda ops, x, a: {"y": ops.expand(x, [a, 4])}, [x, 0])[0].evaluate([x, -2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_set_and_stride_order_copy(dtype, device):
    def build(ops, x):
        y = -x
        copies = ops.set(x), ops.permute(ops.set(x), [1, 0]), ops.stride_order(x, [1, 0])
        return dict(enumerate([*copies, y, ops.set(y)]))

    (x,) = placed([sample(dtype, 2, 3)], device)
    outputs = define(build, [x])[0].execute([x], device=device)
    assert all(map(torch.equal, outputs, [x, x.T, x, -x, -x]))
    assert len({tensor.data_ptr() for tensor in (x, *outputs)}) == 6


def test_arithmetic_on_sizes_agrees_with_arithmetic_on_values():
    names = ("add", "sub", "mul", "div", "mod", "remainder", "minimum", "maximum")
    names += ("eq", "ne", "lt", "le", "gt", "ge")

    def build(ops, a, b):
        results = {name: getattr(ops, name)(a, b) for name in names}
        results |= {"sign": ops.sign(a), "signbit": ops.signbit(a)}
        for name in ("eq", "ne", "bitwise_xor"):
            results[f"{name} of truths"] = getattr(ops, name)(a < 0, b < 0)
        return {name: ops.full([n + 20], n, DataType.Int) for name, n in results.items()}

    fd, outputs = define(build, [0, 0])
    for a, b in itertools.product((-7, -4, 0, 2, 7), (-2, 2)):
        for name, output in zip(outputs, fd.evaluate([a, b]), strict=True):
            assert len(output) - 20 == output[0], (name, a, b)


def test_sizes_may_be_compared_chosen_and_shifted(device):
    def build(ops, x, at):
        start = ops.where((at < 0) & (at != -1), at + x.size(0), ops.relu(at))
        return ops.slice(x, [start], [(x.size(0) >> 1 << 1) ** 2 / 6], None, True)

    def reference(x, at):
        return x[at + len(x) if at < -1 else max(at, 0) : 6]

    x = torch.arange(7.0)
    check_table(device, {"tail": (build, reference)}, [x, -3], [x, -1], [x, 2])


def test_sizes_stay_short_over_many_shifts():
    def build(ops, x):
        for _ in range(30):
            inner = ops.slice(x, [1], [x.size(0) - 2])
            x = x + ops.pad(inner, [2, 1])
        return {"x": x}

    x = torch.ones(40, dtype=torch.int64)
    fd, _ = define(build, [x])
    assert len(str(fd.module())) < 500_000
    (found,) = fd.evaluate([x])
    for _ in range(30):
        x = x + F.pad(x[1:-2], [2, 1])
    assert found.equal(x)


def test_cat_of_padded_pieces(device):
    table = {
        "cat": (
            lambda ops, a, b: ops.cat([ops.pad(a, [0, 3]), ops.pad(b, [2, 0])], 0, True),
            lambda a, b: torch.cat([a, b]),
        )
    }
    check_table(device, table, [torch.tensor([-0.0, 1.0]), torch.tensor([2.0, 3.0, 4.0])])


def test_stride_order(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1, -1, -1])
        fd.add_output(fd.ops.stride_order(x, [3, 0, 2, 1]))
        fd.add_output(-x, [0, 1, -1, 2])
    x = sample(torch.float32, 2, 3, 4, 5)
    last, other = run(fd, [x], device)
    assert last.equal(x) and last.stride() == (60, 1, 15, 3)
    assert other.equal(-x) and other.stride() == (1, 2, 30, 6)


def test_factories(device):
    table = {
        "full": (
            lambda ops, n, v: ops.full([n, 2], v, DataType.Half),
            lambda n, v: torch.full([n, 2], v, dtype=torch.half),
        ),
        "constant": (
            lambda ops, n, v: ops.full([], 2.5, DataType.Int32),
            lambda n, v: torch.tensor(2, dtype=torch.int32),
        ),
        "iota": (lambda ops, n, v: ops.iota(n), lambda n, v: torch.arange(n)),
        "falling": (
            lambda ops, n, v: ops.iota(n, n, -2, DataType.Int32),
            lambda n, v: (n - 2 * torch.arange(n)).int(),
        ),
        "floats": (
            lambda ops, n, v: ops.iota(n, v, 0.25, DataType.Double),
            lambda n, v: v + torch.arange(n).double() / 4,
        ),
    }
    for inputs in ([5, 1.5], [0, -2.0]):
        check_table(device, table, inputs)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_gathers(index_dtype, device):
    rows = {
        "gather": (lambda ops, x, i: ops.gather(x, i, 1), lambda x, i: x.gather(1, i % 5)),
        "take_along_axis": (
            lambda ops, x, i: ops.take_along_axis(x, ops.slice(i, [0, 0], [1, 3]), -1),
            lambda x, i: x[:, i[0]],
        ),
        "index_select": (
            lambda ops, x, i: ops.index_select(x, ops.select(i, 1, 0), 1),
            lambda x, i: x[:, i[1]],
        ),
        "broadcast index": (
            lambda ops, x, i: ops.index_select(x, ops.expand(ops.select(i, 1, 0), [4, 3]), 1),
            lambda x, i: x[:, i[1]],
        ),
        "0-d index": (
            lambda ops, x, i: ops.index_select(x, ops.max(i), 0),
            lambda x, i: x[i.max()][None],
        ),
        "embedding": (lambda ops, x, i: ops.embedding_fwd(i, x, 0), lambda x, i: x[i]),
        "max_norm": (
            lambda ops, x, i: ops.embedding_fwd(i, x, None, 3.0, 1.0),
            lambda x, i: F.embedding(i % 4, x.clone(), None, 3.0, 1.0),
        ),
    }
    table = {k: (build, lambda x, i, f=f: f(x, i.long())) for k, (build, f) in rows.items()}
    index = torch.tensor([[0, -1, 2], [3, 3, -4]], dtype=index_dtype)
    check_table(device, table, [sample(torch.float32, 4, 5), index])


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int64, torch.bfloat16, torch.float32, torch.complex64], ids=str
)
def test_scatters(dtype, device):
    def build(ops, x, at, src, rows):
        return {
            "tensor": ops.scatter(x, at, src, 1),
            "scalar": ops.scatter(x, at, 2, -1),
            "accumulate": ops.index_put_accumulate(x, rows, src),
        }

    def reference(x, at, src, rows):
        added = widened(x).index_put([rows], widened(src), accumulate=True).to(dtype)
        tensor, scalar = x.scatter(1, at % 4, src), x.scatter(1, at % 4, 2)
        return {"tensor": tensor, "scalar": scalar, "accumulate": added}

    x, src = sample(dtype, 3, 4), sample(dtype, 5, 4, seed=1)
    at, rows = torch.tensor([[0, 3], [-2, 1]]), torch.tensor([2, 0, -1, 2, 0])
    check(device, build, reference, [x, at, src, rows], [x, at[:0], src[:0], rows[:0]], slack=4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_accumulates(dtype, device):
    table = {
        "rows": (
            lambda ops, x, i: ops.index_put_accumulate(x, i, x),
            as_numbers(lambda x, i: x.index_put([i], x, accumulate=True)),
        )
    }
    x, i = awkward_grid(dtype, 4, 4), torch.tensor([2, -4, 0, 3])
    if dtype is torch.float8_e8m0fnu:  # its least value is subnormal, which atomic adds flush
        x = x.float().clamp(min=2.0**-126).to(dtype)
    check_table(device, table, [x, i], [x[:0], i[:0]])


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.uint64, *FP8, *FLOATS], ids=str)
def test_iota_of_every_dtype(dtype, device):
    start, step = (0.5, 1.5) if dtype.is_floating_point else (1, 3)
    table = {
        "iota": (
            lambda ops, x: ops.iota(x.size(0), start, step, x.dtype()),
            lambda x: (start + step * torch.arange(len(x))).to(dtype),
        )
    }
    check_table(device, table, [torch.ones(7).to(dtype)])


def test_labels_that_a_float_zero_promoted_are_still_indices(device):
    def build(ops, x, labels):
        valid = ops.where(labels >= 0, labels, 0.0)
        return ops.take_along_axis(x, ops.broadcast(valid, [False, True]), 1)

    table = {"picked": (build, lambda x, labels: x.gather(1, labels.clamp(0)[:, None]))}
    check_table(device, table, [sample(torch.float32, 3, 5), torch.tensor([4, -100, 2])])


@pytest.mark.parametrize(
    "source",
    [
        lambda ops, x: x,
        lambda ops, x: ops.slice(x, [0], [1]),
        lambda ops, x: ops.expand(ops.sum(x, 0, True), [4]),
        lambda ops, x: ops.full([4], 1.0, DataType.Float),
    ],
    ids=["stride 0", "extent 1", "stretched", "constant"],
)
def test_an_index_out_of_range_is_an_error_even_if_every_element_is_alike(source, device):
    inputs = [torch.ones(1).expand(4), torch.tensor([0, 4])]
    fd, _ = define(lambda ops, x, i: {"y": ops.index_select(source(ops, x), i, 0)}, inputs)
    with pytest.raises(FusionError, match="range"):
        fd.execute(inputs, device=device)


@pytest.mark.parametrize("op", ["index_select", "scatter", "select"])
def test_an_index_out_of_range_is_an_error_and_the_next_call_works(op, device):
    with FusionDefinition() as fd:
        x, at, n = (
            fd.define_tensor([4]),
            fd.define_tensor([2], dtype=DataType.Int),
            fd.define_scalar(DataType.Int),
        )
        operands = {"index_select": (at,), "scatter": (at, 1.0), "select": (n,)}[op]
        fd.add_output(getattr(fd.ops, op)(x, *operands, 0))
    x = torch.ones(4)
    for bad in (4, -5):
        with pytest.raises(FusionError, match=r"range.*test_movement\.py"):
            fd.execute([x, torch.tensor([0, bad]), bad], device=device)
    assert fd.execute([x, torch.tensor([0, 3]), 3], device=device)[0].eq(1).all()


def test_a_run_time_one_stretches_to_an_extent_that_took_much_arithmetic():
    with FusionDefinition() as fd:
        x, y, scale = (fd.define_tensor([-1] * rank) for rank in (3, 3, 2))
        start, ops = fd.define_scalar(DataType.Int), fd.ops
        both = x + y
        part = ops.permute(ops.slice(both, [0, start, 0], both.shape()), [2, 0, 1])
        groups = ops.reshape(part, [part.size(0), 32, -1])
        fd.add_output(ops.reshape(ops.rms_norm(groups, eps=0.125), part.shape()) * scale)
    x, y, scale = torch.randn(80, 2, 2), torch.randn(80, 2, 2), torch.randn(80, 1)
    (found,) = fd.execute([x, y, scale, 0], device="sim")
    wanted = F.rms_norm((x + y).permute(2, 0, 1).reshape(2, 32, 5), [5], eps=0.125)
    torch.testing.assert_close(found, wanted.reshape(2, 80, 2) * scale)
