"""The `torch.compile` backend: `torch.compile(model, backend="fusermlir")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fusermlir.torch.ahead_of_time import AheadOfTime, is_ahead_of_time
from fusermlir.torch.compiler import compile_graph
from fusermlir.torch.lower.registered import register_lowering
from fusermlir.torch.options import Options, forget_warnings
from fusermlir.torch.report import GraphReport, Unfused, reports

__all__ = ["GraphReport", "Unfused", "backend", "register_lowering", "reports"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `mode` and `options` are `torch.compile`'s."""
    compile_one = AheadOfTime.of if is_ahead_of_time() else compile_graph
    return compile_one(module, example_inputs, Options.of(mode, options))


backend.reset = forget_warnings  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it
