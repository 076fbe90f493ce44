"""Where a call runs, and in what kind of array and on which device its results are."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from fusermlir.backend_nvptx import driver
from fusermlir.dialects.target import DEFAULT_TARGET, Target
from fusermlir.errors import FusionError
from fusermlir.runtime import arrays
from fusermlir.runtime.arrays.base import HOST, Argument, Library
from fusermlir.runtime.arrays.host_memory import on_host
from fusermlir.runtime.specialise.signature import Signature

SIMULATOR = "sim"


class Site(NamedTuple):
    library: Library
    home: int  # the device of the arguments and the results
    gpu: int | None  # None: the simulator


def _requested(device: Any) -> int | None:
    """The GPU that `device` names, `HOST` for the simulator, or None to let the inputs decide."""
    if device is None:
        return None
    if type(device) is int and device >= 0:
        return device
    if str(device) == SIMULATOR:
        return HOST
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", str(device)):
        return None if match[1] is None else int(match[1])
    raise FusionError(f'device must be "sim", "cuda", "cuda:N" or an index, got {device!r}')


def _home(signature: Signature, arguments: list[Any]) -> tuple[Library, int] | None:
    """Moves host arrays of rank 0 to the others' GPU, as torch lets them mix."""
    found = {position: a for position, a in enumerate(arguments) if isinstance(a, Argument)}
    if not found:
        return None
    first = min(found, key=lambda p: (found[p].device == HOST, found[p].library.name == "numpy"))
    library, device = found[first].library, found[first].device
    for position, argument in found.items():
        parameter = signature.parameters[position]
        if not argument.has_data:
            raise parameter.error("has no data: a meta or fake tensor can only be compiled for")
        if argument.device == HOST != device and not argument.layout.shape:
            moved = library.from_host(on_host(argument), argument.layout.dtype, device)
            arguments[position] = library.describe(moved)._replace(original=argument.value)
        elif argument.device != device:
            where = "the host" if argument.device == HOST else f"GPU {argument.device}"
            raise parameter.error(f"is on {where}, but input {first} is on GPU {device}")
        elif argument.library is not library and device != HOST:
            raise parameter.error(
                f"is a {argument.library.name} array, but input {first} is a {library.name} array:"
                " convert one with from_dlpack"
            )
    return library, device


def place(signature: Signature, arguments: list[Any], device: Any) -> Site:
    library, home = _home(signature, arguments) or arrays.default_home(_requested(device))
    return Site(library, home, gpu_for(home, device))


def gpu_for(home: int, device: Any) -> int | None:
    """The GPU on which arrays at `home` run, given the caller's `device`. None: the simulator."""
    requested = _requested(device)
    if requested == HOST:
        return None
    if home != HOST:
        if requested not in (None, home):
            raise FusionError(f"the inputs are on GPU {home}, but device is {device!r}")
        return home
    if device is None and not driver.device_count():
        _announce_simulator()
        return None
    return driver.current_index() if requested is None else requested


@cache
def _announce_simulator() -> None:
    print(
        "fusermlir: no GPU was found, so fusions run on the simulator, which is slow."
        ' Pass device="sim" to ask for it.',
        file=sys.stderr,
    )


def target_for(arguments: Sequence[Any]) -> Target:
    """That of the GPU on which such arguments would run, if there is one."""
    try:
        if driver.device_count():
            gpus = (a.device for a in arguments if isinstance(a, Argument) and a.device != HOST)
            return driver.target_of(next(gpus, driver.current_index()))
    except FusionError:
        pass  # compiling needs no GPU, so it needs no usable one
    return DEFAULT_TARGET
