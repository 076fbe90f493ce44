"""From a seed to a random fusion and its calls."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace

from fusermlir.fuzz import arithmetic, layers, matrices, movement
from fusermlir.fuzz.case import VALUE_NAME, Case, Value
from fusermlir.fuzz.draft import Draft
from fusermlir.scalars.dtypes import Kind

# Enough for a row that no block can hold, and for a reduction split over blocks.
DEFAULT_BUDGET = 300_000

_MOVES: dict[Callable[[Draft, Value], None], int] = {
    **arithmetic.MOVES,
    **movement.MOVES,
    **layers.MOVES,
}


def generate(
    seed: int, budget: int = DEFAULT_BUDGET, *, products: bool = False, attention: bool = False
) -> Case:
    """Without torch, inputs and outputs have only the dtypes that NumPy has.

    With `products` it begins with a matrix product, and all its products are to be generated.
    With `attention` it begins with that.
    """
    draft = Draft(seed, budget, has_torch=importlib.util.find_spec("torch") is not None)
    if attention:
        matrices.attend(draft)
    elif products:
        matrices.begin(draft)
    else:
        draft.input(draft.any_shape())
    weights = _MOVES | matrices.MOVES if products else _MOVES
    # Leaving moves out makes the others meet more often than they would in an even mix.
    moves = [move for move in weights if draft.chance(0.6)] or list(weights)
    length = draft.pick(1, 2, 2, 3, 3, 4, 5, 6, 8, 12, 20)
    for move in draft.random.choices(moves, [weights[move] for move in moves], k=length):
        if draft.chance(0.03):
            draft.input(draft.any_shape())
        move(draft, draft.recent(draft.real_tensors()))
    outputs = _outputs(draft)
    # A GPU of few multiprocessors is filled by small tensors, and so gets the schedules of large.
    sms = draft.pick(None, None, 8)
    case = Case(tuple(draft.values), tuple(outputs), draft.calls, draft.torch, sms)
    # Each way to the tensor cores, and the least shared memory.
    arch = draft.pick(None, None, 80, 89) if products or attention else None
    return replace(case, products=products, arch=arch)


def _can_replace(value: Value, target: Value) -> bool:
    alike = (value.dtype.kind is Kind.COMPLEX) == (target.dtype.kind is Kind.COMPLEX)
    return alike and value.shape == target.shape


def _outputs(draft: Draft) -> list[str]:
    used = {name for value in draft.values for name in VALUE_NAME.findall(value.code)}
    tensors = draft.tensors()
    chosen = [value for value in tensors if value.code and value.name not in used] or tensors[-1:]
    while draft.chance(0.2):
        chosen.append(draft.pick(*tensors))
    outputs = []
    updatable = [value for value in tensors if value.arguments and value.name not in draft.updated]
    in_place = draft.pick(0.1, 0.1, 0.9)
    for value in chosen:
        targets = [target for target in updatable if _can_replace(value, target)]
        if targets and draft.chance(in_place):
            target = draft.pick(*targets)
            updatable.remove(target)
            draft.update(target)
            outputs.append(f"{draft.cast(value, target.dtype)}, alias_input={target}")
            if draft.chance(0.7):
                continue
        value = draft.cast(value, draft.passable(value.dtype))
        ordered = value.rank > 1 and draft.chance(0.1)
        outputs.append(value.name + f", stride_order={draft.shuffled(value.rank)}" * ordered)
    return outputs
