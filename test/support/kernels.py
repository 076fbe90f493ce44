"""Hand-written programs for the simulator and the evaluator."""

import numpy as np

from fusermlir.dialects.host import programs
from fusermlir.dialects.text import parse_module
from fusermlir.simulator import simulate


def program(text):
    module = parse_module(text)
    module.verify()
    return next(programs(module))


def kernel(body, *, launch="block.x = 64", x="f32[64] global", y="f32[64] global", header=""):
    """A program with one kernel, which has the input `%x` and the result `%y`."""
    return program(f"""
        fuser.program test {{
          %x = fuser.input 0 : {x}
          %y = fuser.alloc : {y}
          fgpu.kernel k launch ({launch}) {header} {{
            {body}
          }}
          fuser.return (%y)
        }}""")


def run(body, argument=None, **types):
    argument = np.arange(64, dtype=np.float32) if argument is None else argument
    return simulate(kernel(body, **types), [argument])[0]
