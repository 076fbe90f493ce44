"""An op from outside gets its barriers from what it declares, or from declaring nothing."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, operand_def, prop_def
from xdsl.rewriter import Rewriter

from fusermlir import FusionError
from fusermlir.dialects import loop
from fusermlir.dialects.attributes import Values
from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import Access, Effect, Effects
from fusermlir.dialects.host import programs
from fusermlir.dialects.text import make_context, parse_module, print_module
from fusermlir.dialects.types import BufferType, ScalarType
from fusermlir.passes.base import ProgramPass
from fusermlir.pipeline import default_passes
from fusermlir.runtime import load


class Put(Op):
    SYNTAX: ClassVar = " $value to $buffer$index"
    value = operand_def(ScalarType)
    buffer = operand_def(BufferType)
    index = prop_def(Values)


@irdl_op_definition
class DeclaredOp(Put):
    name = "mine.declared"

    def effects(self):
        return Effects((Access(self.buffer, Effect.WRITE, self.index.data),))


@irdl_op_definition
class SilentOp(Put):
    name = "mine.silent"


@dataclass(frozen=True)
class LowerPut(ProgramPass):
    name = "lower-put"
    level = "loop"

    def run(self, program):
        for op in list(program.walk()):
            if isinstance(op, Put):
                Rewriter.replace_op(
                    op, loop.StoreOp.make(op.operands, index=op.index.data, flat=True)
                )


def through_the_loop_passes(op, read, *last):
    context = make_context()
    context.load_dialect(Dialect("mine", [DeclaredOp, SilentOp]))
    text = f"""
    fuser.program exchange {{
      %x = fuser.input 0 : f32[48] global
      %y = fuser.alloc : f32[64] global
      floop.kernel exchange {{
        %s = floop.alloc : f32[48] shared
        floop.for t < 48 block.x {{
          %v = floop.load %x[t] : f32
          mine.{op} %v to %s[t]
        }}
        floop.for t < 64 block.x {{
          %w = floop.load %s[{read}] if (t < 48) : f32
          floop.store %w to %y[t]
        }}
      }}
      fuser.return (%y)
    }}"""
    module = parse_module(text, context=context)
    passes = default_passes("loop")
    lowering = [step.name for step in passes].index("lower-to-gpu")
    for step in (*passes[:lowering], *last, *passes[lowering:]):
        step.run(next(programs(module)))
    return print_module(module)


@pytest.mark.parametrize(
    ("op", "read", "barriers"),
    [("declared", "47 - t", 1), ("declared", "t", 0), ("silent", "47 - t", 2)],
)
def test_a_memory_op_gets_its_barriers(op, read, barriers):
    text = through_the_loop_passes(op, read, LowerPut())
    assert text.count("fgpu.barrier") == barriers
    x = np.arange(48, dtype=np.float32)
    (y,) = load(text).execute([x], device="sim")
    np.testing.assert_array_equal(y[:48], x if read == "t" else x[::-1])


def test_one_that_nobody_lowers_is_refused_by_name():
    with pytest.raises(FusionError, match=r"lower-to-gpu cannot take mine\.declared"):
        through_the_loop_passes("declared", "t")
