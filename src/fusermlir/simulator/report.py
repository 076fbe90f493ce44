"""How the simulator says what it found."""

from xdsl.ir import Operation

from fusermlir.dialects.base import source_line
from fusermlir.errors import FusionError


class SimulationError(FusionError):
    """A kernel did something whose outcome a GPU leaves undefined, or cannot be launched."""


class Violation(Exception):
    """A failed check on its way to the op that was running. `lane` is a thread of the batch."""

    def __init__(self, complaint: str, lane: int | None = None) -> None:
        self.complaint = complaint
        self.lane = lane
        self.op: Operation | None = None


def cite(op: Operation) -> str:
    """The op's text without its body, and the user's line where it is known."""
    text = str(op).partition("\n")[0].removesuffix(" {")
    line = source_line(op)
    return f"`{text}` (at {line})" if line else f"`{text}`"
