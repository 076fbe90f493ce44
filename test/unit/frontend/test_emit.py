"""`fd.ops.emit` puts a plugin's op in a definition."""

import copy
from typing import ClassVar

import numpy as np
import pytest
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def
from xdsl.rewriter import Rewriter

from fusermlir import FusionDefinition, FusionError
from fusermlir.dialects.attributes import Literal
from fusermlir.dialects.tensor import CutOp, TensorOp
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.types import TensorType
from fusermlir.passes.base import ProgramPass

X = np.arange(6, dtype=np.float32)


@irdl_op_definition
class AroundOp(TensorOp):
    name = "mine.around"
    SYNTAX: ClassVar = " $source by $gap"
    source = operand_def(TensorType)
    gap = prop_def(Literal)
    below, above = result_def(TensorType), result_def(TensorType)

    @classmethod
    def implied_types(cls, operands):
        return [operands[0].type] * 2

    def verify_(self):
        self.expect(self.gap.data > 0, "the gap must be positive")


class LowerAround(ProgramPass):
    name = "lower-around"
    level = "tensor"

    def run(self, program):
        for op in [op for op in program.block.ops if isinstance(op, AroundOp)]:
            build = Builder(op)
            gap = build.constant(op.gap.data, op.source)
            Rewriter.replace_op(op, [], [build(f, op.source, gap) for f in ("sub", "add")])


def lowering(passes):
    return [LowerAround(), *passes]


def define(gap=1.0, **settings):
    with FusionDefinition(**settings) as fd:
        below, above = fd.ops.emit(AroundOp, [fd.define_tensor([-1])], gap=gap)
        fd.add_output(below * above)
    return fd


def test_it_fuses_once_it_is_lowered(device):
    for gap in (1.0, 2.0):
        fd = copy.deepcopy(define(gap, passes=lowering))
        np.testing.assert_array_equal(fd.execute([X], device=device)[0], X * X - gap * gap)
        assert len(fd.compile([X]).kernels) == 1


@pytest.mark.parametrize("use", ["execute", "evaluate"])
def test_until_then_it_is_refused_by_name(use):
    with pytest.raises(FusionError, match=r"mine\.around"):
        getattr(define(), use)([X])


def test_the_printed_definition_and_its_script_name_the_class():
    assert f"fd.ops.emit(op={__name__}.AroundOp, operands=[tv0], gap=1.0)" in repr(define())
    assert f"\nimport {__name__}\n" in define().repro_script_for()


@pytest.mark.parametrize(
    ("op", "count", "properties", "complaint"),
    [
        ("mine.around", 1, {}, "expected a subclass of TensorOp"),
        (CutOp, 1, {}, "no plugin's op"),
        (AroundOp, 1, {"gape": 1}, "no property 'gape'"),
        (AroundOp, 1, {}, "gap"),
        (AroundOp, 1, {"gap": 0}, "must be positive"),
        (AroundOp, 2, {"gap": 1}, "operand"),
    ],
)
def test_a_wrong_call_is_refused_and_leaves_no_op(op, count, properties, complaint):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        with pytest.raises((FusionError, TypeError), match=complaint):
            fd.ops.emit(op, [x] * count, **properties)
        fd.add_output(-x)
    np.testing.assert_array_equal(fd.execute([X], device="sim")[0], -X)
