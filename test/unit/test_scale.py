"""Large fusions work, and cost about what their length does. Work is counted in calls, not time."""

import cProfile
import pstats
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from support.built import fuse

from fusermlir import FusionDefinition, FusionError
from fusermlir.frontend.graph import MAX_INPUTS, MAX_RANK

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def chain(ops, x, count):
    for step in range(count // 2):
        x = ops.neg(x) + float(step % 7)
    return x


def stencils(ops, x, count):
    for _ in range(count):
        x = x + ops.pad(x, [1, -1])
    return x


def norms(ops, x, count):
    for step in range(count):
        x = ops.softmax(x, step % 2)
    return x


def outputs(ops, x, count):
    return [x + float(step) for step in range(count)]


def appends(ops, x, count):
    rows = x
    for step in range(count):
        rows = ops.cat([rows, x + float(step)], 0)
    return rows


def compile_it(shape, count):
    return fuse(lambda ops, x: shape(ops, x, count), [X], static=False).compile([X]).cuda


def calls(shape, count):
    with cProfile.Profile() as profile:
        compile_it(shape, count)
    return pstats.Stats(profile).total_calls


# The smaller stencil is long enough to be cut, as the larger is.
@pytest.mark.parametrize(
    ("shape", "count"), [(chain, 100), (stencils, 15), (norms, 2), (outputs, 15), (appends, 10)]
)
def test_ten_times_the_ops_take_at_most_twelve_times_the_work(shape, count):
    compile_it(shape, 2)  # imports, and whatever else happens once
    assert calls(shape, 10 * count) <= 12 * calls(shape, count)


def test_ten_times_the_ops_take_at_most_twelve_times_the_memory():
    def peak(count):
        tracemalloc.start()
        try:
            compile_it(chain, count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    compile_it(chain, 2)
    assert peak(700) <= 12 * peak(70)


def test_a_chain_of_ten_thousand_ops(device):
    (got,) = fuse(lambda ops, x: chain(ops, x, 10_000), [X]).execute([X], device=device)
    np.testing.assert_array_equal(got, chain(SimpleNamespace(neg=np.negative), X, 10_000))


def test_five_hundred_inputs(device):
    given = [X + n for n in range(500)]
    fd = fuse(lambda ops, *xs: (sum(xs[1:], xs[0]), ops.cat(xs, 0)), given)
    total, joined = fd.execute(given, device=device)
    np.testing.assert_array_equal(total, sum(given))
    np.testing.assert_array_equal(joined, np.concatenate(given))


def test_a_chain_of_gathers_needs_no_deep_stack(device):
    def fusion(ops, x, at):
        for _ in range(250):
            x = ops.gather(x, at, 0)
        return x

    given = [np.arange(7.0), np.roll(np.arange(7), -1)]
    (got,) = fuse(fusion, given).execute(given, device=device)
    np.testing.assert_array_equal(got, np.roll(given[0], -250))


def test_the_highest_rank(device):
    x = X.reshape(2, *[1] * (MAX_RANK - 3), 3, 4)
    fd = fuse(lambda ops, x: ops.sum(ops.permute(x, list(range(MAX_RANK))[::-1]), [0]), [x], False)
    np.testing.assert_array_equal(fd.execute([x], device=device)[0], x.T.sum(0))


def test_the_limit_on_inputs_is_met_while_defining():
    with FusionDefinition() as fd:
        for _ in range(MAX_INPUTS):
            fd.define_tensor([4])
        with pytest.raises(FusionError, match=f"at most {MAX_INPUTS} inputs"):
            fd.define_tensor([4])
