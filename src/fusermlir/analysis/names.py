"""The names of index variables: those that a kernel uses, and fresh ones."""

from collections.abc import Iterable

from xdsl.ir import Operation

from fusermlir.dialects.hardware import HARDWARE_IDS
from fusermlir.dialects.host import kernel_of, program_of
from fusermlir.dialects.loop import BindOp, ForOp, KernelOp, LetOp
from fusermlir.index.functions import FUNCTIONS


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*taken, *HARDWARE_IDS.values(), *FUNCTIONS}
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        """`stem`, numbered if need be. Not `stem_2`: xDSL drops such a suffix from an SSA name."""
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}{self._counts[stem]}"
        self._taken.add(name)
        return name


def bound_names(ops: Iterable[Operation]) -> set[str]:
    """The index variables that `ops` bind, at any depth."""
    binders = (inner for op in ops for inner in op.walk())
    return {op.variable.data for op in binders if isinstance(op, ForOp | LetOp | BindOp)}


def names_in_use(op: Operation) -> set[str]:
    """Every index variable of the kernel around `op`, and the sizes."""
    kernel = kernel_of(op)
    assert isinstance(kernel, KernelOp)
    ids = [name for name, _ in kernel.hardware_ranges()]
    return {*bound_names([kernel]), *ids, *program_of(kernel).example()}
