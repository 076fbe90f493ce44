"""A library's first call of each shape is slow, so those are made while a file is parsed."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from fusermlir.index import Expr
from fusermlir.torch.graph import Node, map_leaves
from fusermlir.torch.lower.conversion import LIBRARY
from fusermlir.torch.run.sequence import Step
from fusermlir.torch.saved.values import (
    constant_named,
    decoded,
    device_of_type,
    encoded,
    name_of_op,
    op_of_name,
)

_SLOW_TO_START = "cuda"


def rehearsals_of(steps: Sequence[Step], sizes: Mapping[str, int]) -> list[dict[str, Any]]:
    """The distinct library calls, at the example's sizes."""
    entries = (_entry(step, sizes) for step in steps if isinstance(step, Node) and _is_safe(step))
    return list({json.dumps(entry): entry for entry in entries}.values())


def _is_safe(call: Node) -> bool:
    """Whether any data will do, which is not so for indices, and nothing is drawn at random."""
    if call.reason != LIBRARY or getattr(call.target, "namespace", None) != "aten":
        return False
    given = dict(zip((x.name for x in call.target._schema.arguments), call.args, strict=False))
    return not (given | call.kwargs).get("dropout_p") and all(
        x.layout and x.layout.dtype.is_floating_point and x.layout.device.type == _SLOW_TO_START
        for x in call.inputs
    )


def _entry(call: Node, sizes: Mapping[str, int]) -> dict[str, Any]:
    args, kwargs = map_leaves((call.args, call.kwargs), Expr, lambda size: size.evaluate(sizes))
    return {
        "op": name_of_op(call.target),
        "args": encoded(args, call.inputs.index),
        "kwargs": {key: encoded(value, call.inputs.index) for key, value in kwargs.items()},
        "tensors": [
            [str(x.tensor.dtype).removeprefix("torch."), x.tensor.sizes, x.tensor.strides]
            for x in call.inputs
        ],
    }


def prepare_rehearsals(entries: Sequence[Mapping[str, Any]]) -> Callable[[Executor], None]:
    """Gives what runs them. A call that fails is left for the model's own to report."""
    products, others = list[Callable[[], object]](), list[Callable[[], object]]()
    with suppress(RuntimeError):  # such as for want of memory
        for entry, tensors in zip(entries, _operands(entries), strict=True):
            kwargs = {key: decoded(x, tensors) for key, x in entry["kwargs"].items()}
            call = partial(op_of_name(entry["op"]), *decoded(entry["args"], tensors), **kwargs)
            (products if "mm." in entry["op"] else others).append(call)
    stream = torch.cuda.current_stream() if products and torch.cuda.is_available() else None

    def rehearse(pool: Executor) -> None:
        pool.submit(_run_on, stream, products)
        _run(others)  # cuDNN keeps its plans for each thread

    return rehearse


def _operands(entries: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
    """All are views of one buffer, whose contents do not matter."""
    metas = [
        [
            torch.empty_strided(shape, strides, dtype=constant_named(dtype), device="meta")
            for dtype, shape, strides in entry["tensors"]
        ]
        for entry in entries
    ]
    if not (sizes := [x.untyped_storage().nbytes() for xs in metas for x in xs]):
        return metas
    words = torch.empty(
        -(-max(sizes) // 8), dtype=torch.int64, device=device_of_type(_SLOW_TO_START)
    )
    return [[words.view(x.dtype).as_strided(x.shape, x.stride()) for x in xs] for xs in metas]


def _run_on(stream: Any, calls: Sequence[Callable[[], object]]) -> None:
    with torch.cuda.stream(stream):
        if stream is not None:
            stream.query()  # which gives this thread the context
        _run(calls)


def _run(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        with suppress(RuntimeError), torch._C._DisableAutocast():
            call()
