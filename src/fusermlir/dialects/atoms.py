"""The tensor-core instructions, as a table: dtypes, targets, and which thread holds which element.

An atom multiplies `rows` x `depth` by `columns` x `depth`, and adds that to `rows` x `columns`. The
maps from a thread and a register to a place work on index expressions and on arrays alike.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import Any

from fusermlir.dialects.target import WARP, Target
from fusermlir.scalars.dtypes import DType

WARPGROUP = 4 * WARP
WARP_ROWS = 16  # of the sums, in one warp
WIDEST_ATOM = 256  # columns
WORD = 4  # bytes of a register

_PTX_TYPES = {
    **{DType.BF16: "bf16", DType.F16: "f16", DType.F32: "tf32"},
    **{DType.F8E4M3: "e4m3", DType.F8E5M2: "e5m2", DType.I8: "s8", DType.U8: "u8"},
}
_FP8, _BYTES = (DType.F8E4M3, DType.F8E5M2), (DType.I8, DType.U8)


@dataclass(frozen=True)
class MatrixAtom:
    """A warp's `mma` takes registers and has 8 columns. A warpgroup's `wgmma` reads tiles."""

    instruction: str
    a: DType
    b: DType

    @property
    def types(self) -> tuple[str, str]:
        return _PTX_TYPES[self.a], _PTX_TYPES[self.b]

    @property
    def name(self) -> str:
        return ".".join([self.instruction, *dict.fromkeys(self.types)])

    @property
    def swapped(self) -> MatrixAtom:
        """For operands that have changed places."""
        return MatrixAtom(self.instruction, self.b, self.a)

    @property
    def reads_tiles(self) -> bool:
        return self.instruction == "wgmma"

    @property
    def threads(self) -> int:
        return WARPGROUP if self.reads_tiles else WARP

    @property
    def rows(self) -> int:
        return self.threads // WARP * WARP_ROWS

    @property
    def per_word(self) -> int:
        return WORD // self.a.itemsize

    @property
    def depth(self) -> int:
        return 8 * self.per_word

    @property
    def sums(self) -> DType:
        return DType.I32 if self.a in _BYTES else DType.F32

    @property
    def can_turn(self) -> bool:
        """Whether it takes a tile whose memory runs across the summed axis."""
        return self.a.itemsize == 2

    @property
    def is_rough(self) -> bool:
        """TF32 drops 13 bits of each operand, and a warpgroup keeps about 14 of an FP8 sum."""
        return self.a is DType.F32 or (self.reads_tiles and self.a in _FP8)

    def runs_on(self, target: Target) -> bool:
        if self.reads_tiles:
            return target.has_warpgroups
        return self.a not in _FP8 or target.arch >= 89

    def is_widened(self, target: Target) -> bool:
        """Whether the assembler converts its operands to 16 bits, and so takes two atoms for it."""
        return self.a in _FP8 and not self.reads_tiles and 90 <= target.arch < 120

    def a_place(self, thread: Any, register: Any, element: Any) -> tuple[Any, Any]:
        """The row, and the place along the summed axis."""
        row = thread // WARP * WARP_ROWS + thread % WARP // 4 + register % 2 * 8
        return row, (register // 2 * 4 + thread % 4) * self.per_word + element

    def b_place(self, thread: Any, register: Any, element: Any) -> tuple[Any, Any]:
        """The column, and the place along the summed axis."""
        return thread // 4, (register * 4 + thread % 4) * self.per_word + element

    @staticmethod
    def sum_place(thread: Any, register: Any) -> tuple[Any, Any]:
        """The row and the column."""
        row = thread // WARP * WARP_ROWS + thread % WARP // 4 + register // 2 % 2 * 8
        return row, register // 4 * 8 + thread % 4 * 2 + register % 2


_OPERANDS = (
    *((dtype, dtype) for dtype in (DType.BF16, DType.F16, DType.F32)),
    *product(_FP8, repeat=2),
    *product(_BYTES, repeat=2),
)
# The fastest first.
ATOMS = {
    atom.name: atom
    for instruction in ("wgmma", "mma")
    for atom in (MatrixAtom(instruction, *pair) for pair in _OPERANDS)
}


def best_atom(
    a: DType, b: DType, target: Target, *, rough: bool = False, tiles: bool = True
) -> MatrixAtom | None:
    """Without `tiles`, only one whose operands are in registers."""
    fitting = (
        atom
        for atom in ATOMS.values()
        if (atom.a, atom.b) == (a, b) and atom.runs_on(target)
        if (rough or not atom.is_rough) and (tiles or not atom.reads_tiles)
    )
    return next(fitting, None)
