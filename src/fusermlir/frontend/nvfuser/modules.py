"""Answering to nvFuser's module names, for clients that import it themselves."""

import importlib
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from fusermlir.errors import FusionError

_NAMES = ("nvfuser", "nvfuser_direct")


def _numbers(text: object) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", str(text).partition("+")[0])]


class _Version(str):
    """Orders by number, so 0.2.36 is later than 0.2.4."""

    def __lt__(self, other: object) -> bool:
        return _numbers(self) < _numbers(other)

    def __le__(self, other: object) -> bool:
        return _numbers(self) <= _numbers(other)

    def __gt__(self, other: object) -> bool:
        return _numbers(self) > _numbers(other)

    def __ge__(self, other: object) -> bool:
        return _numbers(self) >= _numbers(other)


def version() -> str:
    """The release of nvFuser whose API this follows."""
    return _Version("0.2.36")


def _single_gpu_only(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise FusionError(f"{name} is not supported: use torch.distributed around fusions")

    return refuse


def _module(name: str, **members: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None, origin="fusermlir"))
    return module


def install_as_nvfuser() -> None:
    """Makes `import nvfuser` and `import nvfuser_direct` give fusermlir, in this process."""
    for name in _NAMES:
        origin = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None)
        if name in sys.modules and origin != "fusermlir":
            raise FusionError(f"{name} is already imported: call install_as_nvfuser before it is")
    ours = importlib.import_module("fusermlir")
    for name in _NAMES:
        if name not in sys.modules:
            sys.modules[f"{name}.pytorch_utils"] = ours.pytorch_utils
            sys.modules[f"{name}.schedule"] = ours.schedule
            _module(
                name,
                **{member: getattr(ours, member) for member in (*ours.__all__, "schedule")},
                __path__=[],
                __version__=version(),
                multidevice=_module(f"{name}.multidevice", __getattr__=_single_gpu_only),
                execute_with_dtensors=_single_gpu_only("execute_with_dtensors"),
            )
