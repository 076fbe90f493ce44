"""Small programs for the runtime's tests, each with what its kernels do for the fake driver."""

import ctypes
from dataclasses import dataclass

from xdsl.passes import ModulePass

from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import tensor
from fusermlir.dialects.text import parse_module
from fusermlir.index import var
from fusermlir.runtime.specialise.layouts import only_program

_EACH = "launch (grid.x = (m + 127) div 128, block.x = 128)"
_I = "bx*128 + tx"


def negation(name, source, target, stride="1", first=""):
    return f"""fgpu.kernel {name} {_EACH} arguments (m = m, s = {stride}) {{
        {first}
        %v = fgpu.load %{source}[({_I})*s] if ({_I} < m) : f32
        %w = fuser.apply neg(%v) : f32
        fgpu.store %w to %{target}[{_I}] if ({_I} < m)
    }}"""


def negate(arguments):
    count = arguments.value(2)
    arguments.array(1, count)[:] = -arguments.array(0, count, arguments.value(3))


NEGATE = f"""fuser.program p sizes (m = 5, s = 1) {{
    %x = fuser.input 0 : f32[m] global strides [s] align 4
    %y = fuser.alloc : f32[m] global
    {negation("negate", "x", "y", "s")}
    fuser.return (%y)
}}"""

THRICE = f"""fuser.program p sizes (m = 5) {{
    %x = fuser.input 0 : f32[m] global
    %a = fuser.alloc : f32[m] global
    {negation("negate", "x", "a")}
    %b = fuser.alloc : f32[m] global
    {negation("early", "a", "b", first="fgpu.await_previous")}
    %y = fuser.alloc : f32[m] global
    {negation("last", "b", "y")}
    fuser.return (%y, %y)
}}"""

VIEWS = """fuser.program p sizes (m = 4) {
    %x = fuser.input 0 : f32[m, 6] global
    %t = fuser.view %x : f32[6, m] global strides [1, 6]
    %part = fuser.view %x offset 2 : f32[m, 2] global strides [6, 2] align 8
    %z = fuser.view %x offset 1 : c64[m, 2] global strides [3, 1] align 8
    fuser.return (%x, %t, %part, %z)
}"""

# x += a*y
ACCUMULATE = f"""fuser.program p sizes (m = 5, s = 1, t = 1) {{
    %x = fuser.input 0 : f32[m] global strides [s] align 4
    %y = fuser.input 1 : f32[m] global strides [t] align 4
    %a = fuser.input 2 : f32[] param
    fgpu.kernel accumulate {_EACH} arguments (m = m, s = s, t = t) {{
        %u = fgpu.load %x[({_I})*s] if ({_I} < m) : f32
        %v = fgpu.load %y[({_I})*t] if ({_I} < m) : f32
        %b = fgpu.load %a[0] : f32
        %w = fuser.apply fma(%b, %v, %u) : f32
        fgpu.store %w to %x[({_I})*s] if ({_I} < m)
    }}
    fuser.return ()
}}"""


def accumulate(arguments):
    count = arguments.value(3)
    x, y = (arguments.array(n, count, arguments.value(4 + n)) for n in (0, 1))
    for i in range(count):  # in order, so that an overlap shows
        x[i] += arguments.value(2, ctypes.c_float) * y[i]


CHECKED = f"""fuser.program p sizes (m = 5) {{
    %x = fuser.input 0 : f32[m] global
    fgpu.kernel checked {_EACH} arguments (m = m) {{
        %v = fgpu.load %x[{_I}] if ({_I} < m) : f32
        %nan = fuser.apply isnan(%v) : bool
        fgpu.fault %nan "a value is NaN" if ({_I} < m)
        %one = fuser.constant 1.0 : f32
        %big = fuser.apply gt(%v, %one) : bool
        fgpu.fault %big "a value is too large" if ({_I} < m) loc("model.py":7:1)
    }}
    fuser.return ()
}}"""


def checked(arguments):
    if (arguments.array(0, arguments.value(1)) > 1).any():
        arguments.array(2, 1, ctype=ctypes.c_int32)[0] = 2


KERNELS = {"accumulate": accumulate, "checked": checked}
KERNELS |= dict.fromkeys(("negate", "early", "last"), negate)

GENERIC = """fuser.program p sizes (m = 2) {
    %x = ftensor.input 0 : f32[m]
    %y = ftensor.map neg(%x) : f32[m]
    ftensor.output %y
}"""


@dataclass(frozen=True)
class LowerGeneric(ModulePass):
    """A whole pipeline for `GENERIC`. It asks one thing of the sizes, and logs its runs."""

    name = "lower-generic"
    log: list

    def apply(self, ctx, op):
        program = only_program(op)
        self.log.append(program.example())
        Sizes(program).at_least(var("m"), 1000)
        given = program.block.first_op
        assert isinstance(given, tensor.InputOp)
        buffer = given.buffer_type()
        lowered = f"""fuser.program p {{
            %x = fuser.input 0 : {buffer.text()}
            %y = fuser.alloc : f32[m] global
            {negation("negate", "x", "y", buffer.data.strides[0])}
            fuser.return (%y)
        }}"""
        program.body.detach_block(0)
        only_program(parse_module(lowered, verify=False)).body.move_blocks(program.body)
