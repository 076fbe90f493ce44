"""Whatever the algebra claims must hold at every point that its facts allow."""

import os

import numpy as np
import pytest
from support.worlds import World
from xdsl.context import Context
from xdsl.parser import Parser

from fusermlir.dialects.expression_parser import parse_condition, parse_expr
from fusermlir.index import (
    ZERO,
    Facts,
    at_least,
    call,
    conjoin,
    delinearize,
    dense_strides,
    dot,
    equal,
    product,
    var,
    within,
)

# Set FUSERMLIR_INDEX_WORLDS to search for longer.
WORLDS = int(os.environ.get("FUSERMLIR_INDEX_WORLDS", "25"))


def simplify_keeps_the_value(world):
    expr = world.small_expr()
    simpler = world.facts.simplify(expr)
    assert (world.values(simpler) == world.values(expr)).all(), f"{expr} is not {simpler}"


def bounds_enclose(world):
    expr = world.small_expr()
    (low, high), values = world.facts.bounds(expr), world.values(expr)
    assert low <= values.min() <= values.max() <= high, f"{expr} leaves [{low}, {high}]"


def extremes_enclose_and_mention_only_sizes(world):
    expr = world.small_expr(2)
    for upper, encloses in ((True, np.greater_equal), (False, np.less_equal)):
        if (end := world.facts.extreme(expr, upper=upper)) is not None:
            assert world.facts.is_size(end), f"{expr} is bounded by {end}"
            assert encloses(world.values(end), world.values(expr)).all(), f"{expr} passes {end}"


def the_divisor_divides(world):
    expr = world.small_expr()
    divisor, values = world.facts.divisor(expr), world.values(expr)
    assert not (values % divisor if divisor else values).any(), f"{divisor} divides {expr}"


def verdicts_are_right(world):
    condition = world.condition()
    verdict = world.facts.decide(condition)
    assert verdict is None or (world.values(condition) == verdict).all(), f"{condition}: {verdict}"
    assert world.facts.prove(condition) == bool(verdict)
    assert (world.values(condition.negated()) != world.values(condition)).all(), condition


def guards_keep_their_meaning(world):
    guard = [world.condition() for _ in range(world.pick(1, 1, 2))]
    guard.append(guard[0].with_expr(guard[0].expr + world.pick(-1, 0, 3)))
    truth = world.holds(guard)
    assert (world.holds(conjoin(guard)) == truth).all(), guard
    assert conjoin(guard) == conjoin(reversed(guard))
    simpler = world.facts.simplify_guard(guard)
    assert (truth == (simpler is not None and world.holds(simpler))).all(), f"{guard}: {simpler}"


def substitution_commutes_with_evaluation(world):
    expr, inner = world.small_expr(2), world.small_expr(1)
    expected = expr.evaluate(world.points | {"i": world.values(inner)})
    assert (world.values(expr.substitute({"i": inner})) == expected).all(), f"{expr}, i = {inner}"


def text_parses_back(world):
    expr, condition = world.small_expr(), world.condition()
    assert parse_expr(Parser(Context(), str(expr))) is expr
    parsed = parse_condition(Parser(Context(), str(condition)))
    assert parsed == condition or not condition.variables, f"{condition} reads as {parsed}"
    assert (world.values(parsed) == world.values(condition)).all()


PROPERTIES = (
    simplify_keeps_the_value,
    bounds_enclose,
    extremes_enclose_and_mention_only_sizes,
    the_divisor_divides,
    verdicts_are_right,
    guards_keep_their_meaning,
    substitution_commutes_with_evaluation,
    text_parses_back,
)


@pytest.mark.parametrize("check", PROPERTIES)
def test_against_enumeration(check):
    for seed in range(WORLDS):
        world = World(seed * len(PROPERTIES) + PROPERTIES.index(check))
        try:
            for _ in range(12):
                check(world)
        except AssertionError as error:
            error.add_note(f"where {world}")
            raise


m, n, i, j, k = map(var, "mnijk")


@pytest.mark.parametrize("shape", [(m, n, 8), (3, n, m), (5, 4, 6), (m, 2, n * 4)], ids=str)
def test_linearising_is_undone(shape):
    """Soundness alone would be met by proving nothing."""
    shape = tuple(ZERO + extent for extent in shape)
    sizes = Facts().assume(at_least(m, 1), at_least(n, 1))
    facts = sizes.with_ranges(zip("ijk", shape, strict=True))
    offset = dot((i, j, k), dense_strides(shape))
    assert tuple(map(facts.simplify, delinearize(offset, shape))) == (i, j, k)
    assert facts.prove(*within(offset, product(shape)))
    flat = sizes.with_range("i", product(shape))
    assert flat.simplify(dot(delinearize(i, shape), dense_strides(shape))) is i


def test_a_common_factor_leaves_the_divisors_constant_too():
    assert Facts().assume(at_least(m, 1)).simplify(n * 6 // (m * 3 + 6)) is n * 2 // (m + 2)


def test_a_split_that_divides_needs_no_guard():
    ranges = [("i", (n + 7) // 8), ("j", ZERO + 8)]
    facts = Facts().assume(at_least(n, 1))
    assert facts.with_ranges(ranges).simplify_guard(within(i * 8 + j, n)) != ()
    whole = facts.assume(equal(n % 8, 0)).with_ranges(ranges)
    assert whole.simplify_guard(within(i * 8 + j, n)) == ()


def test_a_remainder_that_was_simplified_still_meets_its_quotient():
    facts = Facts().with_ranges([("i", ZERO + 6272), ("j", ZERO + 8)])
    run = i % 98 * 8 + j
    digits = map(facts.simplify, (i // 98, run // 28, run % 28))
    assert facts.simplify(dot(tuple(digits), (ZERO + 784, ZERO + 28, ZERO + 1))) is i * 8 + j


def test_an_example_changes_no_answer():
    for seed in range(WORLDS):
        world = World(seed)
        example = {name: int(world.points[name][0]) for name in "mns"}
        witnessed = Facts(example)
        for step, *arguments in world.steps:
            witnessed = getattr(witnessed, step)(*arguments)
        for condition in (world.condition() for _ in range(8)):
            assert witnessed.decide(condition) == world.facts.decide(condition), (condition, world)


def test_division_by_multiplying_and_shifting():
    random = np.random.default_rng(0)
    near_powers = [2**bit + step for bit in range(2, 31) for step in (-1, 0, 1)]
    top = 2**31 - 1
    quotient = call("mulshift", i, call("magic", n), call("shift", n))
    for d in [*range(1, 300), *near_powers, top, *random.integers(1, top, 300).tolist()]:
        assert call("magic", d).offset < 2**32
        multiples = np.append(random.integers(0, top // d + 1, 50), top // d) * d
        x = np.clip(np.concatenate([multiples - 1, multiples, [top]]), 0, top)
        assert (quotient.evaluate({"i": x, "n": d}) == x // d).all(), d
