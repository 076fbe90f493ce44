"""Outputs and gradients have eager's strides, and `as_strided` counts from the storage."""

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager, compiled
from torch._functorch import config as aot_config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fusermlir.fuzz.torch_programs import Operand, check
from fusermlir.runtime.cache.bounded import BoundedCache
from fusermlir.torch import reports
from fusermlir.torch.rewrite import eager_strides

_LAYOUTS = {"channels last": (0, 2, 3, 1), "reversed": (3, 2, 1, 0), "mixed": (1, 0, 3, 2)}


def shuffled(x):
    """On a GPU eager has no kernel of its own: it takes only some layouts, and may give a view."""
    return [] if x.is_cuda else [F.channel_shuffle(x, 2)]


@pytest.mark.parametrize("layout", _LAYOUTS)
def test_outputs_of_ops_that_are_taken_apart(device, layout):
    def f(x):
        return [
            *shuffled(x),
            x.roll(1, 2),
            F.logsigmoid(x),
            F.pixel_shuffle(x, 2),
            F.glu(x, 1),
            F.group_norm(x, 2),
            F.layer_norm(x, (5,)),
            F.pad(x, (1, 1, 0, 1), mode="reflect"),
            F.interpolate(x, scale_factor=2.0),
            x.softmax(1),
            x.cumsum(2),
            x.flip(1),
            x.tril(),
            torch.stack([x, x], 1),
        ]

    check(f, [[Operand(0, (2, 4, 3, 5), order=_LAYOUTS[layout])]], device=device)


@pytest.mark.parametrize("kind", ["plain", "learned"])
def test_an_op_that_moves_nothing_gives_memory_of_its_own(device, kind):
    def f(x):
        return [
            *shuffled(x),
            F.pixel_shuffle(x, 1),
            F.pixel_unshuffle(x, 1),
            x.roll(0, 1),
            x.rot90(0),
            torch.stack([x]),
            F.pad(x, (0, 0, 0, 0), mode="replicate"),
            F.interpolate(x, scale_factor=1.0),
        ]

    check(f, [[Operand(0, (2, 2, 1, 2), kind=kind)]], device=device)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.max_pool2d(x, 8, 1),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, 2),
        lambda x: x[:, 1:].log_softmax(1),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
    ids=["wide max pool", "max pool", "average pool", "slice", "batch norm"],
)
def test_gradients_of_channels_last_images(device, op):
    image = Operand(0, (2, 3, 9, 9), kind="learned", order=_LAYOUTS["channels last"])
    check(lambda x: [op(x)], [[image]], device=device)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_of_a_transposed_input(normal, training):
    x = normal(2, 5, 3).transpose(1, 2)
    norm = torch.nn.BatchNorm1d(3, device=x.device).train(training)
    assert compiled(norm)(x).stride() == norm(x).stride()


@pytest.mark.parametrize("kind", ["plain", "learned"])
def test_one_image_that_is_a_view_of_tokens(device, kind):
    tokens = Operand(0, (1, 4, 6), kind=kind, order=(0, 2, 1))
    check(lambda x: [F.max_pool2d(x.unflatten(2, (2, -1)), 3, 1, 1)], [[tokens]], device=device)


def test_operands_whose_layouts_disagree(normal):
    def f(x, y):
        return x.copysign(y), y.copysign(x), x.xlogy(y.abs()), torch.where(y > 0, x, y), 2**x - y

    assert_like_eager(f, normal(5, 3).t(), normal(3, 5))


def test_an_indexed_write_into_an_expanded_tensor(normal):
    def f(x, rows):
        return x.mT.expand(3, 4, 5).index_fill(0, rows, 2.0)

    x = normal(1, 5, 4)
    assert_like_eager(f, x, torch.tensor([2, 0], device=x.device))


@pytest.mark.parametrize("offset", [None, 0, 3])
@pytest.mark.parametrize("kind", ["plain", "learned"])
def test_as_strided_of_an_input_whose_offset_changes(device, offset, kind):
    def f(x):
        return [x.as_strided((2, 2), (1, 2), offset) + 1]

    check(f, [[Operand(0, (8,), kind=kind, offset=start)] for start in (0, 2, 3)], device=device)


def test_as_strided_that_takes_as_many_elements_as_its_input(normal):
    def f(x):
        return x.as_strided((2, 3), (3, 1), 0) + 1

    run, storage = compiled(f, fullgraph=True), normal(16)
    for start in (0, 2, 7):
        assert_close(run(storage[start : start + 6]), f(storage[start : start + 6]))


def test_as_strided_after_a_write_to_an_input_with_an_offset(device):
    def f(x):
        x[1:3] = -1
        return [x.as_strided((2, 2), (1, 2), 5) * 2]

    check(f, [[Operand(0, (8,), offset=4)]], device=device)


def test_as_strided_of_an_input_beside_a_checkpoint(device):
    def f(x, w):
        return [x.as_strided((2, 2), (1, 2)) * 2, checkpoint(torch.sin, w, use_reentrant=False)]

    check(f, [[Operand(0, (8,)), Operand(1, (3,), kind="learned")]], device=device)


def test_as_strided_of_a_result_sees_eagers_layout(device):
    def f(x):
        return [y.as_strided((3, 2), (5, 2), 1) * 2 for y in (x.roll(1, 0), x.sin()[1:], x + 1)]

    check(f, [[Operand(0, (4, 5), order=(1, 0))]], device=device)


_SCATTERS = {
    "select": lambda x: x.select_scatter(x[0] * 2, 0, -1),
    "slice": lambda x: x.slice_scatter(x[:, :2] + 1, 1, 1, 3),
    "diagonal": lambda x: x.diagonal_scatter(x[0, :3] * 3),
    "update": lambda x: (y := x.slice_scatter(x[:1] - 1, 0, 2), y[:-1].mul_(2))[0],
}


@pytest.mark.parametrize("second", _SCATTERS)
@pytest.mark.parametrize("first", _SCATTERS)
@pytest.mark.parametrize("place", [{"gap": 1}, {"offset": 2}], ids=["gap", "offset"])
def test_scatters_in_a_row_keep_the_storage_around_their_base(device, first, second, place):
    def f(x):
        y = _SCATTERS[second](_SCATTERS[first](x))
        return [y, y.as_strided((2, 3), (1, 3), 0) + 1]

    check(f, [[Operand(0, (3, 4), **place)]], device=device)


def test_overlapping_inputs_that_move_in_their_storage(device):
    def f(x, y):
        x.mul_(2)
        return [y + 1]

    calls = [[Operand(0, (6,), offset=a), Operand(0, (6,), offset=b)] for a, b in ((0, 2), (1, 4))]
    check(f, calls, device=device)


def _piece_of_a_changed_piece(x):
    piece = x.chunk(2, 1)[1]
    piece[:, 1] = piece.sum(1)
    return [piece[::2]]


def _rows_after_a_change_to_all(x):
    x.t().cumsum_(0)
    return [x[x.shape[0] // 2 :], x.sin()]


@pytest.mark.parametrize(
    ("function", "kind", "gap"),
    [
        (_piece_of_a_changed_piece, "plain", 0),
        (_rows_after_a_change_to_all, "plain", 1),
        (_rows_after_a_change_to_all, "computed", 0),
    ],
)
def test_a_view_of_a_changed_input_at_dynamic_sizes(device, function, kind, gap):
    calls = [[Operand(0, (4, 6), kind=kind, offset=start, gap=gap)] for start in (2, 3)]
    check(function, calls, device=device, dynamic=True)


def test_an_update_is_fused_though_a_view_of_it_is_returned(normal):
    compiled(_rows_after_a_change_to_all, dynamic=True)(normal(4, 6))
    assert not reports()[-1].unfused


def _beside_a_view_of_an_input(x, y):
    return [x * y, y.expand(2, 4, 3)]


def _beside_its_own_windows(x, y):
    product = x * y
    return [product.unfold(0, 2, 1), product]


def _beside_other_windows(x, y):
    return [x.sin(), y.sin().unfold(0, 2, 1)]


@pytest.mark.parametrize(
    "function", [_beside_a_view_of_an_input, _beside_its_own_windows, _beside_other_windows]
)
@aot_config.patch(guess_tangent_strides_as_outputs=True)  # torch 2.11 has it off
def test_an_output_that_overlaps_leaves_the_other_gradients_their_strides(device, function):
    x, y = Operand(0, (4, 3), kind="learned", order=(1, 0)), Operand(1, (4, 3), kind="learned")
    check(function, [[x, y]], device=device)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_saved_reshape_of_an_image_that_stays_channels_last(device, dynamic):
    def program(x, weight):
        pooled = F.avg_pool2d(F.conv2d(x, weight), 2, 1)
        return [pooled @ pooled.mT]

    x, weight = (
        Operand(0, (4, 5, 4, 3), order=(0, 2, 3, 1)),
        Operand(1, (2, 5, 2, 2), kind="learned"),
    )
    check(program, [[x, weight]], device=device, dynamic=dynamic)


def test_one_pixel_passes_on_the_format_that_eager_gives_it(device):
    def program(x):
        pixel = F.pixel_unshuffle(x, 2)
        return [F.pixel_shuffle(pixel + pixel.flatten().view(1, -1, 1, 1), 2)]

    check(program, [[Operand(0, (1, 6, 2, 2), order=(0, 2, 3, 1))]], device=device)


def test_outputs_that_share_a_reshape_which_only_eagers_strides_make_a_copy(device):
    def program(x, scale):
        x.cumsum_(3).mul_(scale)
        rows = (F.pad(x, (1, 0, 1, 1), mode="replicate") * 2).reshape(-1, 3)
        return [rows.view(-1, 3), rows]

    last = Operand(0, (3, 3, 4, 3), kind="buffer", order=_LAYOUTS["channels last"])
    check(program, [[last, Operand(1, (3,), kind="computed")]], device=device)


def test_an_axis_of_one_channel_steers_later_kernels_as_in_eager(device):
    last = Operand(0, (3, 4, 1, 4), kind="parameter", order=_LAYOUTS["channels last"])
    check(lambda x: [F.pixel_shuffle(x, 2).cos()], [[last]], device=device)


@pytest.mark.parametrize("products", ["library", "generate"])
def test_products_are_row_major_and_get_no_trial(normal, monkeypatch, products):
    def f(a, b, c):
        plain = [a[0] @ b[0], torch.addmm(c[0], a[0], b[0]), a @ b]
        return [*plain, torch.baddbmm(c, a, b), c.clone().baddbmm_(a, b)]

    asked, ask = set(), eager_strides._ask_kernel
    monkeypatch.setattr(eager_strides, "_orders", BoundedCache(64))
    monkeypatch.setattr(eager_strides, "_ask_kernel", lambda *a: asked.add(str(a[0])) or ask(*a))
    inputs = (normal(*shape).permute(2, 1, 0) for shape in ((4, 3, 2), (5, 4, 2), (5, 3, 2)))
    assert_like_eager(f, *inputs, options={"products": products})
    assert not any("mm" in op for op in asked)


def _added(x):
    x.unfold(0, 2, 3).add_(1)
    return x + 0


def _assigned(x):
    y = x.sin()
    y.unfold(1, 2, 2)[::2] = 7
    return y


def _augmented(x):
    y = x.sin()
    windows = y.unfold(1, 1, 3)[..., 0]
    windows *= 2
    return y


@pytest.mark.parametrize("function", [_added, _assigned, _augmented])
def test_a_write_through_windows_keeps_what_lies_between_them(function, normal):
    ours, theirs = (x := normal(7, 5)).clone(), x.clone()
    found = compiled(function)(ours)
    assert_close((found, ours), (function(theirs), theirs), check_stride=True)


def test_windows_of_what_was_changed_before_are_fused(normal):
    assert_like_eager(lambda x: (x * 2).relu_().unfold(1, 2, 3).sum(-1), normal(7, 5))


def test_sizes_that_torch_spells_at_length_are_taken(normal):
    def marked(x):
        rows = x.reshape(-1, x.shape[2])
        diagonal = rows.diagonal(1, 0, 1)
        rows[:, 0] = rows.sum(1)
        return x < diagonal

    x = normal(4, 3, 4, 3)
    assert torch.equal(compiled(marked, dynamic=True)(x.clone()), marked(x.clone()))


def test_a_condition_on_sizes_that_turns_out_constant_is_dropped(device):
    def shuffled(x, divisor, other):
        y = F.pixel_shuffle(x, 2)
        y.diagonal(0, 2, 0).fill_(0.25)
        rows = torch.arange(x.shape[0] - 1, -1, -2, device=x.device)
        return [y / (divisor.abs() + 1), (x**2).index_copy(0, rows, other.index_select(0, rows))]

    learned = Operand(0, (4, 2, 6), kind="learned", order=(1, 2, 0))
    calls = [[learned, Operand(1, (4, 12)), Operand(2, (4, 2, 6), gap=3)]]
    check(shuffled, calls, device=device, dynamic=True)


@pytest.mark.parametrize("window", [2, 3, 5])
def test_the_extents_of_overlapping_windows_decide_their_order(normal, window):
    def f(x):
        windows = x.unfold(2, window, 1)
        return windows.cos(), windows.mT.cos(), windows.mT * 2 + windows.mT, windows.mT.double()

    assert_like_eager(f, normal(3, 6, 4).mT)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "copy",
    [lambda x: torch.full_like(x, 0.5), lambda x: x.double(), lambda x: x.clone().add_(1)],
    ids=["full_like", "cast", "update"],
)
def test_a_copied_stride_of_zero_settles_a_later_tie(normal, copy, dynamic):
    def f(x, y):
        return copy(x), copy(x) * y, x.sin()

    x = normal(4, 2, 3).as_strided((4, 1, 2, 3), (6, 0, 3, 1))
    y = normal(4, 1, 3, 1).permute(0, 3, 1, 2)
    assert_like_eager(f, x.requires_grad_(), y.requires_grad_(), dynamic=dynamic)


def test_a_repeated_diagonal_is_not_taken_for_dense_memory(normal):
    x = normal(4)
    assert_like_eager(lambda y: y.to(torch.bool), x.as_strided((2, 2), (0, 3)))


def test_a_row_is_covered_though_choosing_its_tiling_pins_a_size(device):
    def program(x, mean, variance, weight):
        rows, lower = x.flatten(1), x.tril(1)
        logs, shuffled = rows.log_softmax(1), F.pixel_unshuffle(lower, 2)
        part = lower.detach()[0, 1:]
        return [logs, shuffled, F.batch_norm(part, mean, variance.abs(), weight, weight), part]

    kinds = enumerate(("buffer", "buffer", "parameter"), 1)
    others = (Operand(seed, (4,), kind=kind) for seed, kind in kinds)
    operands = [Operand(0, (6, 6, 4), kind="computed"), *others]
    check(program, [operands], device=device, dynamic=True)


def test_a_roll_by_a_whole_axis_does_not_speak_for_other_extents(normal):
    """On the CPU that one is a contiguous copy, and any other keeps the format."""
    for rows in (2, 3):
        assert_like_eager(lambda x: x.roll(2, 0), normal(rows, 2, 5, 4).permute(0, 3, 1, 2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_globally_pooled_image_stays_channels_last(normal, dynamic):
    def pool(x):
        return F.adaptive_avg_pool2d(x, 1)

    x = normal(4, 5, 3, 3).contiguous(memory_format=torch.channels_last)
    assert compiled(pool, dynamic=dynamic)(x).stride() == pool(x).stride() == (5, 1, 5, 5)
