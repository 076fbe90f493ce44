"""`expand-collectives` is right for any block shape, cluster and combiner."""

import math
import random

import numpy as np
import pytest

from fusermlir.runtime import load
from fusermlir.scalars.combiners import COMBINERS

DIMENSIONS = {"cluster.x": "cx", "block.z": "tz", "block.y": "ty", "block.x": "tx"}
STEPS, ELEMENTS = 3, 2


def state_of(combiner, shape, numbers):
    """Values whose merge is the same in any order, as far as the combiner allows."""
    values = numbers.integers(-9, 10, shape).astype(np.float32)
    if combiner in ("prod", "complex_prod"):
        signs = np.where(values < 0, -1, 1).astype(np.float32)
        real = numbers.integers(0, 2, shape).astype(np.float32)
        return [signs] if combiner == "prod" else [signs * real, signs * (1 - real)]
    if combiner.startswith("top"):
        keys = numbers.integers(-999, 999, (int(combiner[3:]), *shape))
        return list(-np.sort(-keys, 0))
    others = {
        "welford": [np.zeros_like(values), np.ones_like(values)],
        "softmax": [np.ones_like(values)],
        "argmax": [numbers.permutation(values.size).reshape(shape)],
    }
    return [values, *others.get(combiner.replace("argmin", "argmax"), [])]


def merged(combiner, state, axes):
    """By NumPy, and not by the combiner's own merge."""
    x, over = state[0].astype(np.float64), {"axis": axes, "keepdims": True}
    if combiner == "complex_prod":
        product = np.prod(x + 1j * state[1], **over)
        return [product.real, product.imag]
    if combiner == "welford":
        count = np.sum(state[2], **over)
        return [x.mean(**over), x.var(**over) * count, count]
    if combiner == "softmax":
        return [x.max(**over), np.exp(x - x.max(**over)).sum(**over)]
    if combiner == "logsumexp":
        return [np.log(np.exp(x).sum(**over))]
    if combiner.startswith("top"):
        first = range(len(axes) + 1)
        keys = np.moveaxis(np.stack(state), [0, *(axis + 1 for axis in axes)], first)
        falling = -np.sort(-keys.reshape(-1, *keys.shape[len(first) :]), 0)
        return [np.expand_dims(key, axes) for key in falling[: len(state)]]
    best = getattr(np, combiner.removeprefix("arg").removeprefix("last_"))(x, **over)
    if combiner.startswith("arg"):
        return [best, np.where(x == best, state[1], x.size).min(**over)]
    return [best]


def run(collective, combiner, extents, state, device, symbolic=False):
    """Each thread has its own state at each step of a loop, so the shared slots are used again."""
    spelled = [*extents[:-1], "n" if symbolic else extents[-1]]
    shape = ", ".join(map(str, [STEPS, *spelled, ELEMENTS]))
    at = ", ".join(
        [
            "step",
            *(i if n > 1 else "0" for i, n in zip(DIMENSIONS.values(), extents, strict=True)),
            "e",
        ]
    )
    launch = ", ".join(f"{d} = {n}" for d, n in zip(DIMENSIONS, spelled, strict=True) if n != 1)
    types = ["f32" if part.dtype == np.float32 else "i64" for part in state]

    def each(line, separator="\n"):
        return separator.join(line.format(k=k, type=type_) for k, type_ in enumerate(types))

    text = f"""
    fuser.program collective {f"sizes (n = {extents[-1]}) assume (n >= 1, n < 1025)" * symbolic} {{
      {each(f"%in{{k}} = fuser.input {{k}} : {{type}}[{shape}] global")}
      {each(f"%out{{k}} = fuser.alloc : {{type}}[{shape}] global")}
      floop.kernel collective launch ({launch}) {{
        floop.for step < {STEPS} serial {{
          {each(f"%part{{k}} = floop.alloc : {{type}}[{ELEMENTS}] register")}
          floop.for e < {ELEMENTS} unroll {{
            {each(f"%v{{k}} = floop.load %in{{k}}[{at}] : {{type}}")}
            {each("floop.store %v{k} to %part{k}[e]")}
          }}
          {collective.format(f"{combiner}({each('%part{k}', ', ')})")}
          floop.for e < {ELEMENTS} unroll {{
            {each("%r{k} = floop.load %part{k}[e] : {type}")}
            {each(f"floop.store %r{{k}} to %out{{k}}[{at}]")}
          }}
        }}
      }}
      fuser.return ({each("%out{k}", ", ")})
    }}"""
    return load(text).execute(state, device=device)


def random_extents(draw):
    while True:
        x = draw.choice([1, 2, 3, 8, 12, 16, 24, 32, 32, 33, 48, 64, 96, 160, 1024])
        y, z = draw.choice([1, 1, 2, 3, 4, 5, 8, 32]), draw.choice([1, 1, 1, 2, 3, 4])
        if 1 < x * y * z <= 1024:
            return draw.choice([1, 1, 2, 3, 8]), z, y, x


def check_reduction(combiner, seed, device):
    draw = random.Random(f"{combiner}{seed}")
    extents = random_extents(draw)
    axes = sorted(draw.sample(range(4), draw.randint(1, 4)))
    over = [list(DIMENSIONS)[axis] for axis in axes]
    state = state_of(combiner, (STEPS, *extents, ELEMENTS), np.random.default_rng(seed))
    symbolic = extents[-1] > 1 and draw.random() < 0.15
    collective = f"floop.reduce {{}} over [{', '.join(over)}]"
    results = run(collective, combiner, extents, state, device, symbolic)
    axes, context = tuple(axis + 1 for axis in axes), f"{extents} over {over}"
    for result, expected in zip(results, merged(combiner, state, axes), strict=True):
        wanted = np.broadcast_to(expected, result.shape)
        rounding = 1e-5 * (combiner in ("welford", "softmax", "logsumexp"))
        np.testing.assert_allclose(result, wanted, rounding, rounding, err_msg=context)
        assert (result == result.max(axes, keepdims=True)).all(), f"threads differ: {context}"


def check_scan(combiner, seed, device):
    extents = random_extents(random.Random(f"scan{combiner}{seed}"))
    (x,) = state_of(combiner, (STEPS, *extents, ELEMENTS), np.random.default_rng(seed))
    (result,) = run("floop.scan {} over [block.x]", combiner, extents, [x], device)
    merge, identity = {
        "sum": (np.add, 0),
        "prod": (np.multiply, 1),
        "max": (np.maximum, -math.inf),
        "min": (np.minimum, math.inf),
    }[combiner]
    shifted = np.concatenate([np.full_like(x[..., :1, :], identity), x[..., :-1, :]], -2)
    np.testing.assert_array_equal(result, merge.accumulate(shifted, -2), str(extents))


@pytest.mark.parametrize(
    "combiner", sorted(COMBINERS.keys() - {"sample", "decaying", "top16", "top32"})
)
def test_reductions(combiner, device):
    for seed in range(16 if combiner == "sum" else 4):
        check_reduction(combiner, seed, device)


def test_all_threads_get_one_sample_that_has_weight(device):
    extents = [1, 1, 3, 64]
    values = np.arange(STEPS * 3 * 64 * ELEMENTS, dtype=np.float32)
    values = values.reshape(STEPS, *extents, ELEMENTS)
    state = [values, (values % 7 == 3).astype(np.float32)]
    sample, weight = run("floop.reduce {} over [block.x]", "sample", extents, state, device)
    assert (sample == sample[..., :1, :]).all()
    assert (sample == values).any(-2).all()
    assert (sample % 7 == 3).all() and (weight == 1).all()


@pytest.mark.parametrize("combiner", ["sum", "prod", "max", "min"])
def test_scans(combiner, device):
    for seed in range(3):
        check_scan(combiner, seed, device)
