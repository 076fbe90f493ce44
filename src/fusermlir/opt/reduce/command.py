"""The shell command that says whether a file is interesting."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

from fusermlir.errors import FusionError

# A candidate may hang where the original did not. It gets this long, and the original's time over.
_LEAST_SECONDS, _SLOWDOWN = 10, 10


class Command:
    """The file's path replaces `{}`, or else is the last argument."""

    def __init__(self, text: str, path: Path) -> None:
        if not text.strip():
            raise FusionError("--reduce needs a command")
        quoted = shlex.quote(str(path))
        line, count = re.subn(r"(?<![\w=])\{\}", lambda _: quoted, text)
        self._line = line if count else f"{text.rstrip()} {quoted}"
        self._path = path
        self._patience: float | None = None
        self.runs = 0

    def insist(self, original: str) -> None:
        start = time.perf_counter()
        status, said = self._run(original)
        self._patience = _LEAST_SECONDS + _SLOWDOWN * (time.perf_counter() - start)
        if status != 0:
            last = "".join(f": {line}" for line in said.strip().splitlines()[-1:])
            raise FusionError(
                "--reduce: the input is not interesting, as printed without its comments: "
                f"the command must exit 0 on it, but exits {status}{last}"
            )

    def accepts(self, text: str) -> bool:
        return self._run(text)[0] == 0

    def _run(self, text: str) -> tuple[int | None, str]:
        """The exit status, if it came in time, and what the command wrote."""
        self.runs += 1
        self._path.write_text(text, encoding="utf-8")
        log = self._path.with_suffix(".log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                self._line,
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that its children can be ended with it
            )
        try:
            status = process.wait(self._patience)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
                process.wait()
        return status, log.read_text(encoding="utf-8", errors="replace")
