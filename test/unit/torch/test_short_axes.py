"""Stacks, small matrices and results that share their loads: each stays within few threads."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.torch_backend import assert_like_eager

from fusermlir.passes.iter_domain.scheduling.choosing import Chooser
from fusermlir.passes.remarks import listening
from fusermlir.passes.tensor.segment import narrow_cats


def reasons(function, *inputs, tolerance=1e-4, **steps):
    """Of the schedules, once the results are found right. `steps` are options of named passes."""

    def told(step):
        options = steps.get(step.name.removeprefix("schedule-").replace("-", "_"), {})
        return dataclasses.replace(step, **options) if isinstance(step, Chooser) else step

    said, options = [], {"passes": lambda passes: list(map(told, passes))}
    with listening(lambda op, text: said.append(text)):
        assert_like_eager(function, *inputs, tolerance=tolerance, options=options)
    return "\n".join(text for text in said if "µs" not in text)


def encoded(x):
    return torch.cat([x] + [f(x * 2**k) for k in range(3) for f in (torch.sin, torch.cos)], -1)


def rotation(q):
    x, y, z = q.unbind(-1)
    return torch.stack([1 - y * y, x * y - z, x * z + y, x * y + z, 1 - x * x], -1)


def framed(x):
    return encoded(x)[1:] * 2, x.exp()


@pytest.mark.parametrize("function", [encoded, rotation, framed])
@pytest.mark.parametrize("box", [1, 2])
def test_a_thread_takes_a_whole_stack(function, box, normal, monkeypatch):
    monkeypatch.setattr(narrow_cats, "SMALL_BYTES", 1)
    said = reasons(function, normal(7, 201, 3), pointwise={"box": box})
    assert "a thread takes a whole stack" in said


def test_a_stack_of_two_layouts_is_turned_in_boxes(normal):
    def interleaved(a, b):
        return torch.stack([F.pixel_shuffle(a.sigmoid(), 2), b], -1) + 1

    inputs = normal(2, 5, 3, 256).permute(0, 3, 1, 2), normal(2, 10, 6, 64).permute(0, 3, 1, 2)
    assert "boxes of" in reasons(interleaved, *inputs, pointwise={"box": 1})


def test_a_piece_is_read_only_where_its_stack_exists(normal):
    def padded(a, b):
        return F.pad(torch.stack([a, b[1:]], -1), (1, 2, 3, 0), value=5)

    assert_like_eager(padded, normal(50), normal(51))


def balanced(x):
    for axis in (-1, -2, -1):
        x = x - x.logsumexp(axis, keepdim=True)
    return x


@pytest.mark.parametrize("shape", [(301, 4, 4), (2, 70, 3, 3), (130, 8, 8), (99, 5, 16)])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_small_matrices_share_a_block(shape, rank, normal):
    said = reasons(balanced, normal(*shape), tiles={"rank": rank})
    assert rank or "to a block" in said


def pulls(points, masses):
    gaps = points[None] - points[:, None]
    return (gaps * (masses * (gaps.square().sum(-1) + 1) ** -1.5)[..., None]).sum(1)


def nearest_gaps(points, masses):
    return (points[:70, None] - points * masses[:, None]).abs().amin(0)


def taps(points, masses):
    return (masses.unfold(0, 3, 1) * points[2:].t()[..., None]).sum(1)


@pytest.mark.parametrize("function", [pulls, nearest_gaps, taps])
def test_a_thread_takes_several_results(function, normal):
    inputs = normal(161, 3), normal(161)
    for results in (1, 2, 3, 6, 99):
        assert "results to a thread" in reasons(function, *inputs, reduction={"results": results})


def test_the_softmax_of_a_short_sum_is_written_out_with_it(normal):
    def blended(logits, values):
        return (logits.softmax(1) * values).sum(1)

    said = reasons(blended, normal(1, 9, 104, 72), normal(2, 9, 1, 72))
    assert said.count("nothing is reduced") == 1 and "reduction:" not in said


def modulated(x, scale):
    centred = x - x.mean(-1, keepdim=True)
    return centred * scale[:, None], (centred * x).mean(1), centred.amax(1)


def shared_by_the_batch(x, scale):
    y = x * scale[:, None] - x.mean(-1, keepdim=True)
    return y, y.mean(0)


@pytest.mark.parametrize("function", [modulated, shared_by_the_batch])
@pytest.mark.parametrize("walkers", [0, 3])
def test_rows_and_columns_of_a_batch_take_one_pass(function, walkers, normal):
    inputs = normal(131, 11, 72), normal(131, 72)
    options = ({"rank": rank, "walkers": walkers, "rows": 8} for rank in (0, 2, 3, 4))
    said = "".join(reasons(function, *inputs, inner_outer=each) for each in options)
    assert said.count("reduced in one pass") >= 2 and "matrices abreast" in said


def test_a_batch_of_matrices_too_large_for_tiles_is_read_once(normal):
    said = reasons(modulated, normal(2, 1300, 264), normal(2, 264))
    assert "reduced in one pass" in said


@pytest.mark.parametrize("axis", [0, 1])
def test_one_thread_scans_a_short_line_whose_merges_are_dear(axis, normal):
    x = normal(68000, 12).movedim(1, axis).contiguous()
    assert "1 threads x" in reasons(lambda x: x.logcumsumexp(axis), x)


@pytest.mark.parametrize("geometry", [(1, 4, 1), (0, 3, 2), (-1, 2, 5), (1, 21, 1), (0, 0, 2)])
def test_windows_of_a_computed_tensor_are_a_view(geometry, normal):
    def windows(x):
        y = F.pad(x.sin(), (3, 0)).unfold(*geometry)
        return y, (y * 2).sum(-1)

    assert_like_eager(
        windows, normal(9, 18).requires_grad_(), left=["unfold_backward"][: not geometry[1]]
    )


def test_a_transpose_computes_on_the_side_with_more_tensors(normal):
    def mixed(a, b, c, table):
        return (a * b + c * table).transpose(1, 2).contiguous()

    said = []
    with listening(lambda op, text: said.append(op)):
        assert_like_eager(mixed, *(normal(2, 70, 72) for _ in "abc"), normal(70, 72))
    tiles = {op for op in said if op.name == "fiter.copy" and op.layout is not None}
    assert len(tiles) == 1
