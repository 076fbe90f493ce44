"""The `torch.compile` backend, `torch.compile(model, backend="fusermlir")`, and models as files.

What needs Dynamo is imported when it is first called, as that takes seconds and `load` needs none.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

from torch import fx

from fusermlir.torch.lower.registered import register_lowering
from fusermlir.torch.report import GraphReport, Unfused, reports
from fusermlir.torch.saved.loading import load

__all__ = ["GraphReport", "Unfused", "backend", "export", "load", "register_lowering", "reports"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `mode` and `options` are `torch.compile`'s."""
    from fusermlir.torch.ahead_of_time import AheadOfTime, is_ahead_of_time
    from fusermlir.torch.compiler import compile_graph
    from fusermlir.torch.options import Options

    compile_one = AheadOfTime.of if is_ahead_of_time() else compile_graph
    return compile_one(module, example_inputs, Options.of(mode, options))


def _reset() -> None:
    from fusermlir.torch.options import forget_warnings

    forget_warnings()


backend.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it


def export(
    model: Callable[..., Any],
    example_inputs: Sequence[Any] | Mapping[str, Any],
    path: str | PathLike[str],
    dynamic_shapes: Any = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Compiles a module or a function for inference, and writes it and its weights for `load`.

    `example_inputs` are its arguments, or a dict of its keywords. `dynamic_shapes` is
    `torch.export`'s, and `options` are the backend's.
    """
    from fusermlir.torch.saved.exporting import export_model

    export_model(model, example_inputs, path, dynamic_shapes, options)
