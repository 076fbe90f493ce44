"""The arguments of `--run`: random or from `.npy` files, laid out as the input types say."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusermlir.dialects import host, iter_domain, statements, tensor
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.target import WIDEST_ACCESS
from fusermlir.dialects.tensor.compute import IndexingOp
from fusermlir.dialects.types import Buffer, buffer_of
from fusermlir.errors import FusionError
from fusermlir.index import Expr, var
from fusermlir.index.floats import from_index, to_index
from fusermlir.scalars.dtypes import DType, Kind
from fusermlir.scalars.numpy_types import Array, encode, storage

MAX_INPUT_BYTES = 4 << 30


class Parameter(NamedTuple):
    buffer: Buffer
    equals: Expr | None


def parameters(program: host.ProgramOp) -> dict[int, Parameter]:
    found = {}
    for op in program.block.ops:
        if isinstance(op, tensor.InputOp | host.InputOp):
            buffer = buffer_of(op.result) if isinstance(op, host.InputOp) else op.buffer_type().data
            found[op.position.data] = Parameter(buffer, op.equals.data if op.equals else None)
    return dict(sorted(found.items()))


def load_files(specs: Sequence[str]) -> dict[int, Array]:
    """Each `--input [N=]FILE` by position."""
    arrays: dict[int, Array] = {}
    position = -1
    for spec in specs:
        number, equals, path = spec.partition("=")
        position, path = (
            (int(number), path) if equals and number.isdecimal() else (position + 1, spec)
        )
        if position in arrays:
            raise FusionError(f"--input: input {position} is given twice")
        try:
            arrays[position] = np.lib.format.open_memmap(path, "r")
        except OSError as error:
            raise FusionError(f"cannot read {path}: {error.strerror}") from None
        except Exception:
            raise FusionError(f"{path} is not a whole .npy file of numbers") from None
    return arrays


def sizes_of(program: host.ProgramOp, files: Mapping[int, Array]) -> dict[str, int]:
    """The sizes that the files fix: those that are an extent, or a scalar, of one of them."""
    names = {var(name): name for name in program.example()}
    sizes: dict[str, int] = {}
    for position, (buffer, equals) in parameters(program).items():
        if (array := files.get(position)) is None:
            continue
        pairs = list(zip(buffer.shape, array.shape, strict=False))
        if equals is not None and array.ndim == 0 and array.dtype.kind in "biuf":
            pairs.append((equals, to_index(array, buffer.dtype)))
        for extent, value in pairs:
            if extent in names:
                sizes.setdefault(names[extent], value)
    return sizes


def make_arguments(program: host.ProgramOp, seed: int, files: Mapping[int, Array]) -> list[Any]:
    """Fresh memory each time, with the same values for the same seed."""
    declared, sizes = parameters(program), program.example()
    if unknown := [position for position in files if position not in declared]:
        raise FusionError(f"--input: {program.title.data} has no input {unknown[0]}")
    # Integers that may be indices must be in range. Others avoid 0, since they may be divisors.
    limits = [e.evaluate(sizes) for e in _indexed_extents(program) if e.variables <= sizes.keys()]
    integers = (0, max(min(*limits, 128), 1)) if limits else (1, 10)
    arguments: list[Any] = [0] * (max(declared, default=-1) + 1)
    for position, (buffer, equals) in declared.items():
        array = _allocate(position, buffer, sizes)
        if position in files:
            array[...] = _checked(position, files[position], buffer.dtype, array.shape)
        elif equals is not None:
            array[...] = encode(from_index(equals.evaluate(sizes), buffer.dtype), buffer.dtype)
        else:
            random = np.random.default_rng([seed, position])
            array[...] = _random(random, buffer.dtype, array.shape, integers)
        arguments[position] = array.item() if buffer.space is Space.PARAM else array
    return arguments


def _indexed_extents(program: host.ProgramOp) -> Iterator[Expr]:
    for op in program.walk():
        if isinstance(op, IndexingOp):
            shape, _, axes, _ = op.pairing()
            yield from (extent for extent, axis in zip(shape, axes, strict=True) if axis == -1)
        elif isinstance(op, iter_domain.LookupOp | statements.Bind):
            yield op.extent.data


def _allocate(position: int, buffer: Buffer, sizes: Mapping[str, int]) -> Array:
    """With the type's strides, and no better aligned than it promises."""
    shape, strides = ([int(e.evaluate(sizes)) for e in part] for part in buffer[1:3])
    if min(shape, default=0) < 0:
        raise FusionError(f"input {position} would have the shape {shape}")
    item = buffer.dtype.itemsize
    reach = [max(n - 1, 0) * stride * item for n, stride in zip(shape, strides, strict=True)]
    below, span = -sum(r for r in reach if r < 0), sum(map(abs, reach)) + item
    if max(span, int(buffer.numel.evaluate(sizes)) * item) > MAX_INPUT_BYTES:
        raise FusionError(
            f"input {position} is larger than the limit of {MAX_INPUT_BYTES >> 30} GiB for --run: "
            "give smaller --sizes"
        )
    align = min(max(buffer.align, item), WIDEST_ACCESS)
    memory = np.zeros(span + 2 * align, np.uint8)
    first = below + (align - memory.ctypes.data - below) % (2 * align)
    element = memory[first : first + item].view(storage(buffer.dtype))
    return as_strided(element, shape, [stride * item for stride in strides])


def _random(
    random: np.random.Generator, dtype: DType, shape: tuple[int, ...], integers: tuple[int, int]
) -> Array:
    if dtype.kind is Kind.BOOL:
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind is Kind.INTEGER:
        return np.asarray(random.integers(*integers, shape))
    if dtype.kind is Kind.COMPLEX:
        return np.asarray(random.standard_normal(shape) + 1j * random.standard_normal(shape))
    return encode(np.asarray(random.standard_normal(shape)), dtype)


def _checked(position: int, array: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    """A file holds the input's own dtype. NumPy lacks most narrow floats, so those are rounded."""
    if array.shape != shape:
        raise FusionError(
            f"input {position}: expected shape {list(shape)}, got {list(array.shape)}"
        )
    if dtype.is_narrow and array.dtype.kind == "f":
        return encode(np.asarray(array, np.float64), dtype)
    if array.dtype.newbyteorder("=") != storage(dtype):
        raise FusionError(f"input {position}: expected {dtype}, got {array.dtype}")
    return array
