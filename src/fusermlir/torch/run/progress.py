"""A line on the terminal while a long compile runs."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 1.0  # seconds


@contextmanager
def progress_line(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives `show(done, count)`. The line is erased at the end."""
    start, shown = time.monotonic(), False

    def show(done: int, count: int) -> None:
        nonlocal shown
        if time.monotonic() - start >= _PATIENCE and sys.stderr and sys.stderr.isatty():
            shown = True
            sys.stderr.write(f"\r\x1b[Kfusermlir: compiling {title}, {done} of {count} fusions")
            sys.stderr.flush()

    try:
        yield show
    finally:
        if shown:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
