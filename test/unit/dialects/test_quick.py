"""Our subclasses of xDSL's classes behave as those do."""

from itertools import product

import pytest
from xdsl.ir import Block, Operation, Region

from fusermlir.dialects import loop, scalar
from fusermlir.dialects.attributes import Value, Values
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.types import scalar_type
from fusermlir.index import const
from fusermlir.scalars.dtypes import DType


def nest():
    outer = loop.ForOp.make(variable="i", extent=const(4))
    build = Builder(outer.block)
    build.index(const(1))
    branch = build.add(loop.IfOp, guard=())
    for region in branch.regions:
        with (inner := Builder(region.block)).unrolled("k", 2) as k:
            inner.index(k)
        inner.index(const(2))
    build.add(loop.ForOp, variable="empty", extent=const(4))
    build.index(const(3))
    return outer, branch


def in_order(op, reverse, region_first):
    inner = [each for region in op.regions for each in Block.ops.fget(region.block)]
    walks = [in_order(each, reverse, region_first) for each in inner[:: -1 if reverse else 1]]
    found = [each for walk in walks for each in walk]
    return [*found, op] if region_first else [op, *found]


@pytest.mark.parametrize(("reverse", "region_first"), list(product((False, True), repeat=2)))
def test_walks_go_in_the_order_of_xdsl(reverse, region_first):
    outer, branch = nest()
    order = {"reverse": reverse, "region_first": region_first}
    for op in (outer, branch):
        assert list(op.walk(**order)) == in_order(op, **order)
    assert list(outer.block.walk(**order)) == [op for op in outer.walk(**order) if op is not outer]


def test_the_op_just_given_may_be_erased():
    outer, _ = nest()
    for op in outer.walk():
        if isinstance(op, scalar.IndexOp):
            op.parent.erase_op(op)
    assert [op.name for op in outer.walk()] == ["floop.for", "floop.if", *["floop.for"] * 3]


def test_an_op_is_created_as_xdsl_creates_it():
    source = Builder(Block()).index(const(1))
    parts = {"operands": [source, source], "result_types": [scalar_type(DType.F32)]}
    ours = loop.IfOp.create(**parts, regions=[Region(Block())])
    theirs = Operation.create.__func__(loop.IfOp, **parts, regions=[Region(Block())])
    assert ours.is_structurally_equivalent(theirs)
    assert ours.location == theirs.location
    assert [use.index for use in source.uses if use.operation is ours] == [1, 0]
    assert ours.results[0].owner is ours.regions[0].parent is ours
    assert loop.ForOp.create().properties == Operation.create.__func__(loop.ForOp).properties != {}


def test_a_walk_takes_the_blocks_of_a_region_in_turn():
    blocks = [Block(), Block(), Block()]
    inner = [Builder(block).index(const(1)).owner for block in blocks[::2]]
    outer = loop.IfOp.create(regions=[Region(blocks), Region()])
    assert list(outer.walk()) == [outer, *inner]


def test_properties_and_names_can_be_assigned():
    op = loop.AllocOp.create(result_types=[scalar_type(DType.F32)])
    assert op.offset is None
    op.offset = offset = Value(const(16))
    assert op.offset is op.properties["offset"] is offset
    op.offset = None
    assert "offset" not in op.properties
    outer, _ = nest()
    outer.extent = offset
    assert outer.clone().extent is offset
    op.result.name_hint = "row_2"
    assert op.result.name_hint == "row"
    with pytest.raises(ValueError, match="Invalid"):
        op.result.name_hint = "a row"


def test_assigning_to_operands_moves_their_uses():
    build = Builder(Block())
    a, b = build.index(const(1)), build.index(const(2))
    op = build("add", a, a).owner
    before = op.operands
    before[-1] = b
    before[0] = b
    assert (tuple(before), tuple(op.operands)) == ((a, a), (b, b))
    assert (a.uses.get_length(), sorted(use.index for use in b.uses)) == (0, [0, 1])
    op.operands = [a]
    assert (a.get_user_of_unique_use(), b.first_use) == (op, None)
    assert op.inputs.types == (a.type,)


def test_what_xdsl_refuses_is_still_refused():
    outer, branch = nest()
    with pytest.raises(ValueError, match="already attached"):
        outer.block.add_op(branch.then.block.last_op)
    with pytest.raises(ValueError, match="contained in the operation"):
        branch.then.block.add_op(outer)
    build = Builder(outer.block)
    build("neg", used := build.index(const(1)))
    with pytest.raises(ValueError, match="still has uses"):
        outer.block.erase_op(used.owner)


def test_effects_follow_an_ops_operands_and_properties():
    build = Builder(Block())
    a, b = (build.alloc(None, DType.F32, [const(4)], Space.SHARED) for _ in range(2))
    load = build.load(a, (const(0),)).owner

    def place():
        (access,) = load.effects().accesses
        return access.buffer, access.offset.constant

    assert place() == (a, 0)
    load.operands[0] = b
    assert place() == (b, 0)
    load.properties["index"] = Values((const(3),))
    assert place() == (b, 3)
