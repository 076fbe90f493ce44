"""Schedules a product's kernel on the user's tiles, by the code that `schedule-products` uses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import kept_axes
from fusermlir.analysis.iter_domain.structure import Structure
from fusermlir.analysis.products import tilings
from fusermlir.analysis.products.sides import Sides, sides_of
from fusermlir.analysis.products.tilings import PIECE, Tiling
from fusermlir.analysis.sizes import Sizes
from fusermlir.dialects import tensor
from fusermlir.dialects.base import describe
from fusermlir.dialects.hardware import GRID, Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.iter_domain import SplitOp, lineage, roots_of
from fusermlir.dialects.target import WARP, Target
from fusermlir.errors import ScheduleRefused
from fusermlir.index import equal
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Chain
from fusermlir.passes.iter_domain.apply_hand_schedule.loops import Loop, LoopMaker
from fusermlir.passes.iter_domain.apply_hand_schedule.lowering import IndexedTensor
from fusermlir.passes.iter_domain.apply_hand_schedule.product_tiles import Side, Tile
from fusermlir.passes.iter_domain.schedule_products import LONGEST, SUMS_OF_A_WARP, Product
from fusermlir.passes.iter_domain.schedule_products.epilogue import Epilogue
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule
from fusermlir.passes.tensor.lower_to_iter import SegmentLowering


def schedule_product(
    segment: tensor.SegmentOp, program: ProgramOp, chains: Sequence[Chain], sizes: Sizes
) -> None:
    ops = [op for op in segment.block.ops if isinstance(op, tensor.ContractOp)]
    products = [_chain_of(op, chains) for op in ops]
    tile, target = Tile(products[0]), program.target.data
    _check_others(segment, chains, products, tile)
    indexed = _indexed(ops[0], products[0])
    kernel = SegmentLowering(segment, program).replace()
    structure, schedule = Structure(kernel, sizes), Schedule(kernel, sizes)
    maker = LoopMaker(schedule, [indexed])
    product = Product(structure, _sides(tile, maker, Epilogue(structure)))
    tiling = _tiling(tile, product, target)

    def deal(down: SSAValue, across: SSAValue) -> tuple[list[SSAValue], SSAValue | None]:
        known = {tile.rows.tiles: down, tile.columns.tiles: across}
        made = ((n, maker.made_of(tile.step.axes[n], known)) for n in tile.outer)
        loops = [Loop(tile.step, number, axis) for number, axis in made if axis is not None]
        maker.check_launch(loops, target)
        grid = [maker.bound(loop).axis for loop in loops if loop.binding in GRID]
        turn = next((loop for loop in loops if loop.binding not in GRID), None)
        if turn is not None and product.atom.reads_tiles:
            _check_turns(turn, loops, {*lineage(down), *lineage(across)}, schedule)
        return grid, turn and turn.axis

    product.write(schedule, tiling, tiling.stages, deal)
    shape = f"{tiling.rows} x {tiling.columns}, {tiling.stages} stages"
    reason = f"scheduled by hand: {product.atom.name} on tiles of {shape}"
    schedule.finish("hand", reason, tilings.blocks_at_once(tiling, product.atom, target))


def _check_turns(turn: Loop, loops: list[Loop], given: set[SSAValue], schedule: Schedule) -> None:
    """The warp that copies and those that multiply count their turns, and cannot skip one."""
    for op in (axis.op for loop in loops for axis in lineage(loop.axis) if axis not in given):
        if isinstance(op, SplitOp) and op.outer is not turn.axis:
            extent = schedule.extent(op.source)
            if not schedule.sizes.facts.prove(equal(extent % op.factor.data, 0)):
                count = f"{op.factor.data} is not known to divide {extent} tiles"
                complaint = f"with tma only a block's last turns may lack a tile, but {count}"
                raise turn.refusal(f"{complaint}; make this loop the outer half of that split")


def _chain_of(op: tensor.ContractOp, chains: Sequence[Chain]) -> Chain:
    named = (chain for chain in chains if chain.match.tensor.data == op.results[0].name_hint)
    if (chain := next(named, None)) is None or not chain.is_on_tensor_cores:
        complaint = "in a hand schedule, a contraction needs axes that are bound to mma"
        raise ScheduleRefused(describe(op, complaint))
    return chain


def _indexed(op: tensor.ContractOp, chain: Chain) -> IndexedTensor:
    assert op.at is not None
    (roots,) = chain.matched().values()
    at = tuple(index for axis, index in enumerate(op.at.data) if axis not in op.axes.data)
    return IndexedTensor(roots, at, op.result_shape())


def _check_others(
    segment: tensor.SegmentOp, chains: Sequence[Chain], products: list[Chain], tile: Tile
) -> None:
    """Each warp finishes the sums that it holds, so the other tensors have no loops to choose."""
    name, values = tile.step.name, {r for op in segment.block.ops for r in op.results}
    for twin in (Tile(chain).step for chain in products[1:]):
        if (twin.axes, twin.stages) != (tile.step.axes, tile.step.stages):
            raise twin.refusal(None, f"it shares a kernel with {name}, so schedule them alike")
    for chain in chains:
        here = [value for value in chain.values if value in values]
        is_read = all(isinstance(value.owner, tensor.ReadOp) for value in here)
        if not here or (is_read and chain.steps[chain.own].kind != "input"):
            continue
        for step in chain.steps[is_read or chain in products :]:
            plain = step.space is Space.REGISTER and not (step.way or step.stages)
            roots = [*chain.match.roots, *(r for each in chain.gives.values() for r in each)]
            if step.kind == "partial" or not plain or not tile.is_followed_by(step, roots):
                complaint = (
                    f"it is in the kernel of {name}, whose warps each finish the sums that they "
                    f"hold; leave it as it is or like {name}, or cut it off with segment_set"
                )
                raise step.refusal(None, complaint)


def _sides(tile: Tile, maker: LoopMaker, epilogue: Epilogue) -> Sides:
    products, step = epilogue.products, tile.step
    found = sides_of(products, epilogue.last_column)

    def roots(side: Side) -> tuple[SSAValue, ...]:
        if (whole := maker.made_of(side.whole, {})) is None:
            raise step.refusal(side.number, "it is of an axis of extent 1, which makes no tile")
        made = tuple(roots_of(whole))
        if not epilogue.is_local and len({root in epilogue.reduced for root in made}) > 1:
            complaint = "what follows the product reduces only a part of it; do not merge that"
            raise step.refusal(side.number, f"{complaint}, or cut it off with segment_set")
        return made

    rows, columns = roots(tile.rows), roots(tile.columns)
    if not ({*rows} <= {*found.rows} and {*columns} <= {*found.columns}):
        if not ({*rows} <= {*found.columns} and {*columns} <= {*found.rows}):
            complaint = "one mma axis must be of the first operand alone, and one of the second"
            raise step.refusal(None, complaint)
        first, *others = products[0].inputs
        if len(products) > 1 or epilogue.last_column or first.type != others[0].type:
            raise step.refusal(tile.rows.number, "here the rows must be the first operand's")
    if epilogue.last_column not in (None, columns[-1]):
        complaint = "what follows the product runs along its last axis, so that must come last"
        raise step.refusal(tile.columns.number, complaint)
    batch = tuple(root for root in kept_axes(products[0]) if root not in (*rows, *columns))
    return Sides(batch, rows, columns, found.summed)


def _tiling(tile: Tile, product: Product, target: Target) -> Tiling:
    atom, extents, rows, columns = product.atom, product.extents(), tile.rows, tile.columns
    team, warps = "warpgroup" if atom.reads_tiles else "warp", atom.threads // WARP

    def expect(holds: object, side: Side | None, complaint: str) -> None:
        if not holds:
            raise tile.step.refusal(side and side.number, complaint)

    width, teams = columns.length * extents.products, rows.teams * columns.teams
    together = f", with those of {extents.products} products together" * (extents.products > 1)
    sums = rows.each * columns.each * extents.products
    for side, unit, name in ((rows, atom.rows, "rows"), (columns, extents.piece, "columns")):
        complaint = f"a {team} has a multiple of {unit} {name}, got {side.each}"
        because = ": what follows the product needs that many at once" * (unit > PIECE)
        expect(not side.each % unit, side, complaint + because)
    complaint = f"a tile has a multiple of {PIECE} rows, up to {LONGEST}, got {rows.length}"
    expect(not rows.length % PIECE and rows.length <= LONGEST, rows, complaint)
    expect(width <= LONGEST, columns, f"a tile has up to {LONGEST} columns{together}, got {width}")
    most = SUMS_OF_A_WARP * warps
    complaint = f"a {team}'s registers hold {most} sums{together}, got {sums}: use more {team}s"
    expect(sums <= most, None, complaint)
    if atom.reads_tiles:
        expect(columns.teams == 1, columns, "warpgroups share out a tile's rows, not its columns")
        expect(rows.teams <= 2, rows, f"a block has 1 or 2 warpgroups that multiply, got {teams}")
    most = target.threads_per_block // WARP
    expect(teams * warps <= most, None, f"a block has up to {most} warps, got {teams * warps}")

    asked = tile.step.stages
    tiling = Tiling(rows.length, width, teams * warps, across=columns.teams, stages=asked)
    fitting, least = tilings.stages_of(tiling, extents, atom, target), asked or 2
    complaint = f"shared memory has room for {max(fitting, 0)} stages of such tiles, not {least}"
    expect(fitting >= least, None, complaint)
    return replace(tiling, stages=fitting)
