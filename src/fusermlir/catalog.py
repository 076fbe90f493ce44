"""The passes that a pipeline string can name: ours, xDSL's, and those of installed plugins."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, get_pass_option_infos
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from fusermlir.dialects.plugins import plugins
from fusermlir.errors import FusionError
from fusermlir.passes.base import LEVELS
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
    """The passes of `-p a,b{option=1}`."""
    try:
        specs = list(parse_pipeline(text))
    except ArgSpecParseError as error:
        raise FusionError(f"cannot read -p {text!r}: {_last_line(error)}") from None
    passes = []
    for spec in specs:
        kind = _pass_named(spec.name)
        try:
            passes.append(kind.from_spec(spec))
        except (ValueError, TypeError) as error:
            raise FusionError(
                f"bad option for {spec.name}: {' '.join(str(error).split())} "
                f"(it takes {options_of(kind) or 'none'})"
            ) from None
    return passes


def _last_line(error: BaseException) -> str:
    return str(error).strip().splitlines()[-1].strip()


def _foreign_passes() -> dict[str, Callable[[], type[ModulePass]]]:
    return {name: load for each in plugins().values() for name, load in each.all_passes.items()}


def _pass_named(name: str) -> type[ModulePass]:
    if name == PIPELINE:
        return whole_pipeline()
    foreign = _foreign_passes()
    if name in foreign:
        return foreign[name]()
    if kind := find_pass(name):
        return kind
    close = get_close_matches(name, [PIPELINE, *all_passes(), *foreign], n=1)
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
