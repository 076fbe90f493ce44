"""What a user may choose about a compile. Every entry point takes these as keywords."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.analysis.products import MAKERS
from fusermlir.errors import FusionError, SettingError
from fusermlir.forking import collector_paused

# What `passes=` takes.
Passes: TypeAlias = Iterable[ModulePass] | str | Callable[[list[ModulePass]], list[ModulePass]]

_OPTIONS = ("products", "attention")


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Equal only to itself, since a user's pass may hold state that its `==` does not compare."""

    steps: tuple[ModulePass, ...]


def _one_of(default: object, *others: object) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class Settings:
    """Part of the key of every cache of compiled code. `vars(settings)` spells it as keywords."""

    passes: Pipeline | None = None  # None: the default passes
    tune: bool = _one_of(False, True)
    products: str = _one_of(*MAKERS)
    attention: str = _one_of(*MAKERS)

    def updated(self, given: Mapping[str, Any], module: ModuleOp | None = None) -> Settings:
        """With the user's keywords, checked. `None` keeps a setting as it is.

        A function for `passes` is called here, once, on the default passes for `module`.
        """
        known = {each.name: each.metadata.get("choices") for each in fields(self)}
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if name not in known:
                raise TypeError(f"unknown setting {name!r}; choose from {', '.join(known)}")
            if value is not None:
                choices = known[name]
                changes[name] = _choice(name, value, choices) if choices else _passes(value, module)
        return replace(self, **changes) if changes else self

    def passes_for(self, module: ModuleOp | None = None) -> list[ModulePass]:
        """The passes to run on `module`, by default on one of the tensor level."""
        from fusermlir.pipeline import fit_to_schedule

        if self.passes is None:
            return self.told(_default_passes(module))
        steps = self.told(self.passes.steps)
        return steps if module is None else fit_to_schedule(steps, module)

    def told(self, steps: Iterable[ModulePass]) -> list[ModulePass]:
        """With the settings that were changed, for our passes that have options of those names."""
        from fusermlir.passes.base import is_ours

        changed = {name: value for name in _OPTIONS if (value := getattr(self, name)) != "auto"}
        own = ((step, {n: v for n, v in changed.items() if hasattr(step, n)}) for step in steps)
        return [replace(step, **told) if told and is_ours(step) else step for step, told in own]


def _default_passes(module: ModuleOp | None) -> list[ModulePass]:
    with collector_paused():  # importing makes no garbage, and yet sets off a full collection
        from fusermlir.pipeline import default_passes, passes_for

    return default_passes() if module is None else passes_for(module)


def _choice(name: str, value: Any, choices: tuple[object, ...]) -> Any:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise SettingError(f"{name} must be {' or '.join(map(repr, choices))}, got {_shown(value)}")
    return value


def _passes(given: Any, module: ModuleOp | None) -> Pipeline:
    if isinstance(given, Pipeline):
        return given
    if isinstance(given, str):
        from fusermlir.catalog import parse_passes

        try:
            return Pipeline(tuple(parse_passes(given)))
        except FusionError as error:
            raise SettingError(f"passes: {error}") from None
    if isinstance(given, type) or not callable(given):
        return _listed(given, "passes must be a list of passes, a pipeline string or a function")
    function = f"the function {getattr(given, '__qualname__', given)} given as passes"
    try:
        returned = given(_default_passes(module))
    except Exception as error:
        raise SettingError(f"{function} failed on the default passes: {error!r}") from error
    return _listed(returned, f"{function} must return a list of passes")


def _listed(given: Any, demand: str) -> Pipeline:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | Set | Mapping):
        raise SettingError(f"{demand}, got {_shown(given)}")
    steps = tuple(given)
    for number, step in enumerate(steps):
        if not isinstance(step, ModulePass):
            raise SettingError(f"{demand}, but item {number} is {_shown(step)}")
    return Pipeline(steps)


def _shown(value: object) -> str:
    if isinstance(value, type):
        hint = f": write {value.__name__}() in a list" if issubclass(value, ModulePass) else ""
        return f"the class {value.__name__}{hint}"
    text = repr(value) if isinstance(value, str) else reprlib.repr(value)
    return f"the {type(value).__name__} {text}"


def is_switched_on(variable: str) -> bool:
    """In the environment."""
    return os.environ.get(variable, "0") not in ("", "0")
