"""Times families of work over awkward shapes and dtypes, and checks every result."""

import argparse
import dataclasses
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from bench import workloads as w
from bench.measuring import OURS, cell, kernel_summary, measure
from bench.timing import Stopwatch
from bench.workloads import Workload

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_ELEMENTS = 1 << 26

# Odd, prime, even but no multiple of 8, a power of two, and just past one.
_LENGTHS = (7, 33, 96, 257, 1000, 1031, 2050, 4097, 12288, 16385, 32768, 65537, 100003, 262144)
_MANY_ROWS = [(_ELEMENTS // n, n) for n in _LENGTHS]
_FEW_ROWS = [(1, 262144), (4, 50257), (32, 32768), (100, 4096)]
_COLUMNS = [(_ELEMENTS // n, n) for n in (3, 16, 100, 1024, 4099, 65536, 1 << 21)]
_GRADIENTS = [(_ELEMENTS // 2 // n, n) for n in (64, 768, 1000, 2050, 5120, 16384, 32768)]
_IMAGES = [(128, 64, 112, 112), (256, 128, 28, 28), (256, 2048, 7, 7), (8, 96, 150, 150)]
_TRANSPOSES = [(8191, 8193), (4100, 12300), (1 << 20, 48), (1 << 23, 3), (24, 1 << 21)]


def _transposed(m: int, n: int) -> Callable:
    return lambda r: [r(m, n), r(n, m)]


def _channels_last(*shape: int) -> Callable:
    return w.image(*shape, layout=torch.channels_last)


def _rows(matrices: int, vectors: int = 0) -> Callable:
    return lambda m, n: w.rows(m, n, matrices, vectors)


# The function, the maker of its inputs from a shape, and the shapes.
FAMILIES = {
    "pointwise": (w.scale_shift_relu, _rows(1, 2), _MANY_ROWS[::3]),
    "row_sum": (w.row_sum, _rows(1), _MANY_ROWS + _FEW_ROWS),
    "softmax": (w.softmax, _rows(1), _MANY_ROWS + _FEW_ROWS),
    "layer_norm": (w.layer_norm, _rows(1, 2), _MANY_ROWS + _FEW_ROWS),
    "cross_entropy": (w.cross_entropy, w.logits_and_labels, _MANY_ROWS[4::2] + _FEW_ROWS[:2]),
    "column_sum": (w.column_sum, _rows(1), _COLUMNS),
    "outer_softmax": (w.outer_softmax, _rows(1), _COLUMNS[1:]),
    "norm_backward": (w.layer_norm_backward, lambda m, n: w.norm_gradient(m, n, True), _GRADIENTS),
    "batch_norm_nchw": (w.batch_norm_relu, w.image, _IMAGES),
    "batch_norm_nhwc": (w.batch_norm_relu, _channels_last, _IMAGES),
    "group_norm_nchw": (w.group_norm_silu, w.image, _IMAGES),
    "group_norm_nhwc": (w.group_norm_silu, _channels_last, _IMAGES),
    "transpose": (w.transpose_add, _transposed, _TRANSPOSES),
}


def cases(family: str, dtype: str = "bf16") -> Iterator[Workload]:
    function, maker, shapes = FAMILIES[family]
    for shape in shapes:

        def make(randn: w.Randn, shape: tuple[int, ...] = shape) -> list[torch.Tensor]:
            return maker(*shape)(lambda *size, dtype=_DTYPES[dtype]: randn(*size, dtype=dtype))

        yield Workload(f"{family} {dtype} {'x'.join(map(str, shape))}", family, function, make)


# The large cases in bfloat16, for `bench.breadth`.
WORKLOADS = [
    case
    for family, (_, _, shapes) in FAMILIES.items()
    for case, shape in zip(cases(family), shapes, strict=True)
    if math.prod(shape) >= _ELEMENTS // 8
]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    parser.add_argument("families", nargs="*", help=f"of {', '.join(FAMILIES)}; all by default")
    parser.add_argument("--dtypes", default="bf16,f32", help=f"of {', '.join(_DTYPES)}")
    parser.add_argument("--match", default="", help="only cases whose name holds this text")
    parser.add_argument("--dynamic", action="store_true", help="declare every size -1")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    arguments = parser.parse_args()
    arguments.dtypes = arguments.dtypes.split(",")
    for given, choices in ((arguments.families, FAMILIES), (arguments.dtypes, _DTYPES)):
        for name in given:
            if name not in choices:
                parser.error(f"unknown name {name!r}; choose from {', '.join(choices)}")
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU")
    return arguments


def main() -> int:
    arguments = _arguments()
    stopwatch = Stopwatch()
    print(f"{stopwatch.describe()}\n{'case':42}      µs share  registers, scheduler")
    rows = {}
    for family in arguments.families or FAMILIES:
        shares = []
        for case in (case for dtype in arguments.dtypes for case in cases(family, dtype)):
            if arguments.match not in case.name:
                continue
            inputs = case.inputs("cuda")
            found = measure(case, inputs, OURS, stopwatch, dynamic=arguments.dynamic, runs=7)
            rows[case.name] = found
            schedulers = ",".join(kernel["scheduler"] for kernel in found.kernels)
            note = f"{kernel_summary(found.kernels)} {schedulers}"
            print(
                f"{case.name:42}{cell(found.time, '.1f', 8)}{cell(found.share, '.0%', 6)}",
                f" FAILED: {found.error}" if found.error else f" {note}",
                flush=True,
            )
            # A small case measures the launch, not the memory.
            if found.share and inputs[0].numel() >= _ELEMENTS // 8:
                shares.append(found.share)
            if arguments.json:
                arguments.json.write_text(json.dumps(rows, indent=1, default=dataclasses.asdict))
        if shares:
            print(f"{family}: {statistics.geometric_mean(shares):.1%} of copy on the large cases\n")
    return int(any(found.error for found in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
