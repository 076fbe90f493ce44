"""Finds passes by name. The pass `foo-bar` lives in a file `foo_bar.py`, in any folder here."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from fusermlir.passes.base import ProgramPass

_ROOT = Path(__file__).parent


def all_passes() -> dict[str, type[ProgramPass]]:
    """Every named pass, in alphabetical order. This imports them all."""
    found = {kind.name: kind for kind in _passes_in("*.py")}
    return dict(sorted(found.items()))


def find_pass(name: str) -> type[ProgramPass] | None:
    """The pass called `name`, importing only its own file where that has the expected name."""
    stem = name.replace("-", "_")
    likely = (f"{stem}.py", f"{stem}/__init__.py") if stem.isidentifier() else ()
    for pattern in (*likely, "*.py"):
        for kind in _passes_in(pattern):
            if kind.name == name:
                return kind
    return None


def _passes_in(pattern: str) -> Iterator[type[ProgramPass]]:
    for path in sorted(_ROOT.rglob(pattern)):
        parts = path.relative_to(_ROOT).with_suffix("").parts
        module = import_module(".".join((__package__, *parts)).removesuffix(".__init__"))
        for value in list(vars(module).values()):
            if isinstance(value, type) and issubclass(value, ProgramPass) and "name" in vars(value):
                yield value
