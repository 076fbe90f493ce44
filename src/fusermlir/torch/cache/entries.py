"""A traced graph as bytes: our cuts of it, and AOTAutograd's account of what it does around them.

That account is made of torch's own objects, so this is a pickle, as it is in torch's caches.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from fusermlir.torch.cache.keys import Uncacheable
from fusermlir.torch.compiled import Compiled, Traced
from fusermlir.torch.graph import op_named

_SWITCHES = ("bundled_autograd_cache", "force_non_lazy_backward_lowering")


class Code(OutputCode):
    """A forward or backward pass, in the form in which AOTAutograd will describe its own part."""

    def __init__(self, run: Callable[[list[Any]], list[Any]]) -> None:
        self._run, self._boxed_call = run, True

    def __call__(self, inputs: Any) -> list[Any]:
        return self._run(inputs)

    def post_compile(self, *_: Any) -> None:
        pass


@contextmanager
def accounts(wanted: bool) -> Iterator[list[Any]]:
    """The list gains what AOTAutograd would put in torch's cache, which is never read or written.

    That cache has no checksums and no bound on its size, and its key lacks our state. Dynamo lets
    one thread compile at a time.
    """
    found: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(aot_config.patch(dict.fromkeys(_SWITCHES, wanted)))
        for owner, name, stand_in in (
            (aot_autograd, "should_use_local_autograd_cache", lambda: wanted),
            (autograd_cache, "autograd_cache_key", lambda *_, **__: ("", [])),
            (autograd_cache.AOTAutogradCache, "_lookup", lambda *_, **__: None),
            (autograd_cache.AOTAutogradCache, "save", lambda _, entry, **__: found.append(entry)),
        ):
            stack.enter_context(patch.object(owner, name, stand_in))
        yield found


class Entry(NamedTuple):
    account: bytes
    traced: Traced

    @staticmethod
    def of(account: Any, traced: Traced) -> Entry:
        if account.runtime_metadata.tokens:  # torch would not pass them after a load
            raise Uncacheable("it has an op with ordered effects")
        backward = account.serialized_bw_module
        bare = replace(
            _with_code(account, None, None),
            aot_joint_graph_str=None,
            aot_forward_graph_str=None,
            aot_backward_graph_str=None,
            serialized_bw_module=backward and _Unread(pickled(backward, pickle.Pickler)),
            guards_expr=None,
        )
        return Entry(pickled(bare), traced)

    def wrap(self, compiled: Compiled) -> tuple[Callable[..., Any], Any]:
        """The function that AOTAutograd made around these passes, and its metadata."""
        account = _with_code(unpickled(self.account), *map(Code, compiled.passes))
        boxed = account.wrap_post_compile([], account.sanitized_aot_config, {})
        function = torch.compiler.disable(lambda *inputs: boxed(list(inputs)))  # type: ignore[no-untyped-call]
        return function, account.runtime_metadata


def _with_code(account: Any, forward: Code | None, backward: Code | None) -> Any:
    return replace(
        account,
        compiled_fw=replace(account.compiled_fw, result=forward),
        compiled_bw=account.compiled_bw and replace(account.compiled_bw, result=backward),
    )


class _Unread(NamedTuple):
    """The backward graph as torch has it, which only compiled autograd asks for."""

    payload: bytes

    def deserialize(self) -> Any:
        return unpickled(self.payload).deserialize()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return op_named, (str(value),)
        if isinstance(value, HigherOrderOperator):
            return op_named, (f"higher_order.{value}",)
        if isinstance(value, fx.GraphModule):  # which would come back by another trace
            raise Uncacheable("it has a higher-order op with a graph inside")
        return NotImplemented


def pickled(value: Any, pickler: type[pickle.Pickler] = _Pickler) -> bytes:
    stream = io.BytesIO()
    try:
        with _disable_current_modes():
            pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
        raise Uncacheable(f"a part of it cannot be stored: {error}") from error
    return stream.getvalue()


def unpickled(payload: bytes) -> Any:
    with _disable_current_modes():
        return pickle.loads(payload)
