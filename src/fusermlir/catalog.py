"""The passes that a pipeline string can name: ours, xDSL's, and those of installed plugins."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from difflib import get_close_matches

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, get_pass_option_infos
from xdsl.utils.arg_spec import ArgSpec

from fusermlir.dialects.plugins import plugins
from fusermlir.errors import FusionError
from fusermlir.passes.base import LEVELS
from fusermlir.passes.convert_linalg_to_ftensor import ConvertLinalgToFtensor
from fusermlir.passes.pipeline_text import read_pipeline
from fusermlir.passes.registry import all_passes, find_pass

PIPELINE = "fuser-pipeline"


def whole_pipeline() -> type[ModulePass]:
    from fusermlir.pipeline import FuserPipeline

    return FuserPipeline


def spelled_out(passes: Iterable[ModulePass], module: ModuleOp) -> Iterator[ModulePass]:
    """`fuser-pipeline` as its passes, so that each is timed, verified and checked by itself."""
    for step in passes:
        if step.name == PIPELINE:
            from fusermlir.pipeline import passes_for

            yield from passes_for(module)
        else:
            yield step


def parse_passes(text: str) -> list[ModulePass]:
    """The passes of `a,b{option=1}`, or of `builtin.module(a,b{option=1})`."""
    try:
        specs = read_pipeline(text)
    except ValueError as error:
        raise FusionError(f"cannot read -p {text!r}: {error}") from None
    passes = []
    for spec in specs:
        kind = pass_named(spec.name)
        try:
            passes.append(kind.from_spec(_with_switches(kind, spec)))
        except (ValueError, TypeError) as error:
            raise FusionError(
                f"bad option for {spec.name}: {' '.join(str(error).split())} "
                f"(it takes {options_of(kind) or 'none'})"
            ) from None
    return passes


def _with_switches(kind: type[ModulePass], spec: ArgSpec) -> ArgSpec:
    """As in MLIR, a bool option may also be bare, 1 or 0."""
    options = dict(spec.normalize_parameter_names().parameters)
    for option in fields(kind):
        if isinstance(option.default, bool) and options.get(option.name) in ((), (0,), (1,)):
            options[option.name] = (options[option.name] != (0,),)
    return ArgSpec(spec.name, options)


def _foreign_passes() -> dict[str, Callable[[], type[ModulePass]]]:
    return {name: load for each in plugins().values() for name, load in each.all_passes.items()}


def find(name: str) -> type[ModulePass] | None:
    if name == PIPELINE:
        return whole_pipeline()
    if name == ConvertLinalgToFtensor.name:
        return ConvertLinalgToFtensor
    foreign = _foreign_passes()
    return foreign[name]() if name in foreign else find_pass(name)


def names() -> list[str]:
    return [PIPELINE, ConvertLinalgToFtensor.name, *all_passes(), *_foreign_passes()]


def pass_named(name: str) -> type[ModulePass]:
    if kind := find(name):
        return kind
    close = get_close_matches(name, names(), n=1)
    hint = f"did you mean {close[0]}?" if close else "fuser-opt --list-passes shows them all"
    raise FusionError(f"unknown pass {name!r}: {hint}")


def options_of(kind: type[ModulePass]) -> str:
    return " ".join(
        f"{option.name.replace('_', '-')}={option.default_value or f'<{option.expected_type}>'}"
        for option in get_pass_option_infos(kind)
    )


def list_passes() -> str:
    """Ours by level, then each plugin's. xDSL's own hundreds can be named but are not listed."""
    ours = all_passes().values()
    groups: dict[str, list[type[ModulePass]]] = {"any level": [whole_pipeline()]}
    groups["upstream MLIR"] = [ConvertLinalgToFtensor]
    for level, dialect in LEVELS.items():
        if any(kind.level == level for kind in ours):
            groups[f"{level} level ({dialect})"] = [kind for kind in ours if kind.level == level]
    for name, plugin in plugins().items():
        if name != "xdsl" and plugin.all_passes:
            groups[f"plugin {name}"] = [load() for load in plugin.all_passes.values()]
    lines = []
    for title, kinds in groups.items():
        lines.append(f"{title}:")
        for kind in kinds:
            lines.append(f"  {kind.name:<26}{description_of(kind).partition(chr(10))[0]}".rstrip())
            if options := options_of(kind):
                lines.append(f"  {'':<26}{{{options}}}")
    return "\n".join(lines) + "\n"


def description_of(kind: type[ModulePass]) -> str:
    """The pass's docstring, or else its file's."""
    own = kind.__doc__
    if not own or own.startswith(f"{kind.__name__}("):  # what `dataclass` makes up
        own = getattr(inspect.getmodule(kind), "__doc__", None)
    return inspect.cleandoc(own or "")
