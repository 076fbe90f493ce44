"""Random torch programs agree with eager, and stop agreeing when the backend is broken."""

import random

import pytest
import torch

from fusermlir.fuzz import Mismatch
from fusermlir.fuzz.torch_programs import Operand, check
from fusermlir.fuzz.torch_programs.campaign import main, try_seed
from fusermlir.fuzz.torch_programs.generator import _Blanks, _Draft, generate, is_valid
from fusermlir.fuzz.torch_programs.program import Program
from fusermlir.fuzz.torch_programs.shrinker import shrink
from fusermlir.torch import compiler
from fusermlir.torch.rewrite.decompositions import decomposition_table

SEEDS = 24
GROUP = 8


@pytest.mark.parametrize("first", range(0, SEEDS, GROUP))
def test_random_programs(first, device):
    outcomes = [try_seed(seed, device, shrink_seconds=5) for seed in range(first, first + GROUP)]
    assert [outcome.script for outcome in outcomes if outcome.blame == "us"] == []
    assert sum(outcome.blame == "nobody" for outcome in outcomes) >= GROUP - 2


def test_random_products(device):
    seeds = range(2 if device == "sim" else 12)
    outcomes = [try_seed(seed, device, shrink_seconds=5, products=True) for seed in seeds]
    assert [outcome.script for outcome in outcomes if outcome.blame == "us"] == []
    assert any(outcome.blame == "nobody" for outcome in outcomes)


def test_random_attention(device):
    seeds = range(1 if device == "sim" else 12)
    outcomes = [try_seed(seed, device, shrink_seconds=5, attention=True) for seed in seeds]
    assert [outcome.script for outcome in outcomes if outcome.blame == "us"] == []
    assert any(outcome.blame == "nobody" for outcome in outcomes)


def test_programs_follow_their_seeds_and_cover_the_ground():
    programs = [generate(seed) for seed in range(SEEDS)]
    assert generate(3) == programs[3]
    operands = [x for program in programs for call in program.calls for x in call]
    assert {x.kind for x in operands} == {"plain", "learned", "computed", "buffer", "parameter"}
    assert any(x.order for x in operands) and any(x.offset for x in operands)
    assert any(len(program.calls) > 1 for program in programs)
    assert any(len(program.values) < len(program.lines) for program in programs)


def test_a_mask_is_drawn_for_a_value_whose_rank_differs_between_calls():
    draft = _Draft(random.Random(0), [])
    draft.values = {"v0": [torch.zeros(3, 4), torch.zeros(3, 2, 4)]}
    name = _Blanks(draft)["mask"]
    masks = dict(draft.program.inputs)[name]
    for mask, value in zip(masks, draft.values["v0"], strict=True):
        assert torch.broadcast_shapes(mask.shape, value.shape) == value.shape


@pytest.mark.parametrize(
    ("wrong_tanh", "complaint"),
    [
        (lambda x: x.sinh() / x.cosh() * 1.001, "output 0 has .* differ"),
        (lambda x: x.sinh().double() / x.cosh(), "float64"),
    ],
)
def test_a_wrong_result_is_found(monkeypatch, wrong_tanh, complaint):
    table = decomposition_table() | {torch.ops.aten.tanh.default: wrong_tanh}
    monkeypatch.setattr(compiler, "decomposition_table", lambda: table)
    with pytest.raises(Mismatch, match=complaint):
        check(lambda x: [x.tanh()], [[Operand(0, (3, 4))]])


def test_wrong_strides_are_found(monkeypatch):
    monkeypatch.setattr(compiler, "with_eager_strides", dict)
    image = Operand(0, (2, 4, 3, 5), order=(0, 2, 3, 1))
    with pytest.raises(Mismatch, match="output 0 has strides"):
        check(lambda x: [torch.channel_shuffle(x, 2)], [[image]])


def test_a_gradient_from_an_updated_buffer_is_found(monkeypatch):
    def program(x, gain):
        y = x * gain.clone()
        gain.add_(1)
        return [y]

    monkeypatch.setattr(compiler, "save_old_values", lambda *_: None)
    with pytest.raises(Mismatch, match=r"gradient 0|inplace"):
        check(program, [[Operand(0, (4,), kind="learned"), Operand(1, (4,), kind="buffer")]])


def test_shrinking_keeps_only_what_fails():
    inputs = (("x0", (Operand(0, (3, 4), order=(1, 0), offset=2),)), ("x1", (Operand(1, (4,)),)))
    lines = ("v0 = x0 + x1", "x1.mul_(2)", "v2 = v0.tanh()", "v3 = v2.sum(0)")
    program = Program(inputs, lines, ("v3", "x1"), dynamic=True)
    small = shrink(program, lambda candidate: "tanh" in "".join(candidate.lines))
    assert is_valid(small)
    assert (small.lines, small.dynamic) == (("v2 = x0.tanh()",), None)
    assert small.calls == [[Operand(0, (3, 4))]]


@pytest.mark.parametrize(
    ("shape", "order", "kind", "is_drawn"),
    [
        ((3, 4), None, "plain", False),
        ((3, 4, 2, 2), (0, 2, 3, 1), "plain", False),
        ((3, 4, 2, 2), (0, 2, 3, 1), "learned", True),
        ((3, 4, 2, 2), None, "plain", True),
    ],
)
def test_a_group_norm_is_drawn_only_where_eager_is_sound(shape, order, kind, is_drawn):
    x, weight = Operand(0, shape, kind=kind, order=order), Operand(1, (4,), kind="learned")
    lines = ("v0 = F.group_norm(x0, 4, x1, x1)",)
    assert is_valid(Program((("x0", (x,)), ("x1", (weight,))), lines, ("v0",))) == is_drawn


@pytest.mark.parametrize(("least", "is_drawn"), [(0.0, True), (1e-7, False), (1e-3, True)])
def test_no_rounding_error_is_cast_to_bool(least, is_drawn):
    lines = (f"v0 = torch.where(x0 > 0, 1.0, {least}).bool()",)
    assert is_valid(Program((("x0", (Operand(0, (3, 4)),)),), lines, ("v0",))) == is_drawn


@pytest.mark.parametrize(("step", "is_drawn"), [(1, False), (2, True)])
def test_no_scatter_is_drawn_into_windows_that_overlap(step, is_drawn):
    lines = (f"v0 = x0.unfold(0, 2, {step}).select_scatter(x0[:2] * 2, 0, 0)",)
    assert is_valid(Program((("x0", (Operand(0, (6,)),)),), lines, ("v0",))) == is_drawn


def test_a_shown_program_is_a_script_that_runs(capsys):
    assert main(["--show", "--seed", "2", "--count", "1"]) == 0
    scope = {}
    exec(capsys.readouterr().out, scope)
    assert scope["calls"] == generate(2).calls
