"""The file of one `Program`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fusermlir.runtime.saved.archive import FilePath, reading, writing
from fusermlir.runtime.saved.code import SavedCode, SavedCompilation
from fusermlir.runtime.specialise.compilation import Compilation
from fusermlir.scalars.numpy_types import Array, storage


def save_program(path: FilePath, compilation: Compilation, weights: Sequence[Array] = ()) -> None:
    """`weights` are the last inputs, which the program passes itself."""
    with writing(path, "program") as writer:
        writer.manifest["kernels"] = SavedCode.of(compilation).write(writer, "code")
        writer.manifest["weights"] = len(weights)
        for number, weight in enumerate(weights):
            writer.add(f"weights/{number}", weight.tobytes(), compress=False)


def read_program(path: FilePath) -> tuple[SavedCompilation, list[Array]]:
    with reading(path, "program") as reader:
        compilation = SavedCompilation(SavedCode.read(reader, "code", reader.manifest["kernels"]))
        parameters, count = compilation.signature.parameters, reader.manifest["weights"]
        weights = []
        for number in range(count):
            parameter = parameters[number - count]
            shape = [extent.evaluate(compilation.example) for extent in parameter.shape]
            raw = np.empty(math.prod(shape) * parameter.dtype.itemsize, np.uint8)
            reader.read_into(f"weights/{number}", raw.data)
            weights.append(raw.view(storage(parameter.dtype)).reshape(shape))
        return compilation, weights
