"""Other packages' dialects and passes, found through their `xdsl.universe` entry points."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from xdsl.context import Context
from xdsl.ir import Attribute, Dialect, Operation, TypeAttribute

from fusermlir.errors import FusionError

if TYPE_CHECKING:
    from xdsl.universe import Universe


@cache
def plugins() -> dict[str, Universe]:
    """xDSL's own is among them. Ours would import every pass, so it is left out."""
    from importlib.metadata import entry_points

    found = {}
    for entry in sorted(entry_points(group="xdsl.universe"), key=lambda entry: entry.name):
        if entry.module.partition(".")[0] != "fusermlir":
            try:
                found[entry.name] = entry.load()
            except Exception as error:
                raise FusionError(f"the plugin {entry.name} does not load: {error!r}") from error
    return found


class PluginContext(Context):
    """Looks for plugins only when it meets a dialect that it lacks, since that search is slow."""

    def register_plugins(self) -> None:
        for plugin in plugins().values():
            for name, load in plugin.all_dialects.items():
                if name not in self._registered_dialects:
                    self.register_dialect(name, load)

    def _meet(self, name: str) -> None:
        dialect, dot, _ = name.partition(".")
        if dot and dialect not in self._registered_dialects:
            self.register_plugins()

    def get_optional_op(
        self, name: str, *, dialect_stack: Sequence[str] = ()
    ) -> type[Operation] | None:
        self._meet(name)
        return super().get_optional_op(name, dialect_stack=dialect_stack)

    def get_optional_type(self, name: str) -> type[TypeAttribute] | None:
        self._meet(name)
        return super().get_optional_type(name)

    def get_optional_attr(self, name: str) -> type[Attribute] | None:
        self._meet(name)
        return super().get_optional_attr(name)

    def get_optional_dialect(self, name: str) -> Dialect | None:
        self._meet(f"{name}.")
        return super().get_optional_dialect(name)
