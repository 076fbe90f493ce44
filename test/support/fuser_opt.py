"""Runs `fuser-opt` in the test's own process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from fusermlir.opt.driver import main

ROW_SUM = """\
fuser.program row_sum sizes (m = 6, n = 40) {
  %x = ftensor.input 0 : f32[m, n]
  %squares = ftensor.map mul(%x, %x) : f32[m, n]
  %total = ftensor.reduce sum(%squares) axes [1] : f32[m]
  ftensor.output %total
}
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def error(self) -> str:
        """The one line of a refusal."""
        assert self.status == 1, self
        assert self.err.count("\n") == 1 and "internal error" not in self.err, self.err
        return self.err.strip()

    def output(self) -> str:
        assert self.status == 0, self.err
        return self.out


def fuser_opt(*arguments: object) -> Outcome:
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    out.seek(0)
    return Outcome(status, out.read(), err.getvalue())
