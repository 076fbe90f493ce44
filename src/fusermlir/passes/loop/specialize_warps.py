"""Gives the copying of tiles to a warp of its own, which runs ahead of those that multiply.

Each slot of the rings has two signals. `full` ends a phase when the slot's bytes have landed, and
`empty` when every warp has read them. Slots are used round and round, from one tile to the next.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusermlir.analysis.loop.storage import bytes_spanned, memory_accesses
from fusermlir.analysis.names import Names, names_in_use
from fusermlir.dialects import loop, tiles
from fusermlir.dialects.atoms import WARPGROUP
from fusermlir.dialects.base import describe, named
from fusermlir.dialects.hardware import HARDWARE_IDS, Binding, Scope, Space
from fusermlir.dialects.host import ProgramOp, program_of
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.scalar import TestOp
from fusermlir.dialects.statements import MemoryOp
from fusermlir.dialects.target import LINE, WARP, WIDEST_ACCESS
from fusermlir.dialects.types import buffer_type, dtype_of
from fusermlir.errors import FusionError
from fusermlir.index import (
    ONE,
    ZERO,
    Condition,
    Expr,
    Facts,
    Guard,
    at_least,
    below,
    ceil_div,
    const,
    equal,
    maximum,
    minimum,
    var,
)
from fusermlir.passes.base import ProgramPass, kernels
from fusermlir.passes.editing.rings import (
    LANE,
    WARP_ID,
    TiledLoop,
    keep_barriers_in_warps,
    tiled_loops,
)
from fusermlir.passes.loop.simplify_predicates import set_guard
from fusermlir.passes.remarks import remark
from fusermlir.scalars.dtypes import DType

_GROUP = WARPGROUP // WARP  # warps
_RANK = var(HARDWARE_IDS[Binding.CLUSTER_X])
_FEWEST_REGISTERS, _MOST_REGISTERS = 24, 232  # of a producer, and of a consumer


class _Roles:
    def __init__(self, kernel: loop.KernelOp, tiled: TiledLoop, facts: Facts) -> None:
        self._kernel, self._tiled = kernel, tiled
        self._facts = facts.with_ranges(kernel.hardware_ranges())
        self._names = Names(names_in_use(kernel))
        self._warps = kernel.extent(Binding.BLOCK_Z).offset
        self._cluster = kernel.extent(Binding.CLUSTER_X).offset
        # Warpgroups that copy other tiles than each other are teams, which take turns.
        apart = any(WARP_ID.name in copy.variables() for copy in tiled.copies)
        self._teams = self._warps // _GROUP if apart else 1
        outer = tiled.op.parent_op()
        self._turns = outer if isinstance(outer, loop.ForOp) else None
        self._turn = var(self._turns.variable.data) if self._turns else ZERO
        self._build = Builder(Block(), tiled.op.location)

    def run(self) -> None:
        kernel, build = self._kernel, self._build
        shared = [op for op in kernel.body.walk() if isinstance(op, loop.AllocOp) and op.offset]
        for ring in dict.fromkeys(
            c.ring.owner for c in (*self._tiled.resident, *self._tiled.copies)
        ):
            assert isinstance(ring, loop.AllocOp) and ring.parent is not None
            build.block.add_op(ring.parent.detach_op(ring))
        ends = (
            op.offset.data + bytes_spanned(op.result, self._facts) for op in shared if op.offset
        )
        self._make_signals(self._facts.simplify(reduce(maximum, ends)))
        everyone = Scope.CLUSTER if self._cluster > 1 else Scope.BLOCK
        build.add(loop.BarrierOp, scope=everyone)

        self._share_indices()
        top, roles = build.block, build.add(loop.IfOp, guard=(at_least(WARP_ID, self._warps),))
        self._share_registers(roles.then.block, roles.otherwise.block)
        build.block = roles.then.block
        self._produce()
        self._consume()
        for op in list(kernel.block.ops):
            roles.otherwise.block.add_op(kernel.block.detach_op(op))
        build.block = top
        if self._cluster > 1:  # a peer may still signal this block
            build.add(loop.BarrierOp, scope=everyone)
        kernel.block.add_ops([top.detach_op(op) for op in list(top.ops)])
        launch = dict(kernel.launch.data) | {Binding.BLOCK_Z: const(self._warps + _GROUP)}
        kernel.set(launch=tuple(launch.items()))

    def _share_indices(self) -> None:
        """Both roles need the indices that bound the loop, also those that are read from memory."""
        block, named_there = self._kernel.block, self._tiled.op.variables()
        binds = (op for op in block.ops if isinstance(op, loop.BindOp))
        ops: set[object] = {op for op in binds if op.variable.data in named_there}
        for op in reversed(block.ops):
            ops.update(operand.owner for operand in op.operands if op in ops)
        self._build.block.add_ops([block.detach_op(op) for op in list(block.ops) if op in ops])

    def _make_signals(self, start: Expr) -> None:
        build, stages, readers = self._build, self._tiled.stages, self._warps // self._teams
        kinds = {"full": (stages, 1), "empty": (stages, readers * self._cluster)}
        kinds |= {"order": (self._teams, readers)} if self._teams > 1 else {}
        kinds |= {"resident": (1, 1)} if self._tiled.resident else {}
        self._signals: dict[str, SSAValue] = {}
        for name, (count, _) in kinds.items():
            start = ceil_div(start, WIDEST_ACCESS) * WIDEST_ACCESS
            kind = buffer_type(DType.U64, [const(count)], Space.SHARED)
            self._signals[name] = named(
                build.add(loop.AllocOp, (), [kind], offset=start).result, name
            )
            start += count * DType.U64.itemsize
        top, index = build.block, self._names.fresh("signal")
        build.block = build.add(loop.IfOp, guard=(equal(WARP_ID, 0), equal(LANE, 0))).then.block
        for name, (count, arrivals) in kinds.items():
            with build.unrolled(index, count) as at:
                build.add(tiles.SignalInitOp, [self._signals[name]], index=at, count=arrivals)
        build.block = top

    def _share_registers(self, producer: Block, consumers: Block) -> None:
        """All start with equal shares of what the kernel's occupancy leaves a block."""
        kernel, groups = self._kernel, self._warps // _GROUP
        blocks = kernel.occupancy.data if kernel.occupancy else 1
        kernel.set(occupancy=blocks)
        each = program_of(kernel).target.data.registers_per_sm // (
            blocks * (groups + 1) * WARPGROUP
        )
        self._registers = each  # of a consumer
        if each < _MOST_REGISTERS:
            total = each // 8 * 8 * (groups + 1)
            taken = min((total - _FEWEST_REGISTERS) // groups // 8 * 8, _MOST_REGISTERS)
            self._registers = taken
            for block, count in ((producer, total - taken * groups), (consumers, taken)):
                more = block is consumers
                Builder(block, kernel.location).add(tiles.KeepRegistersOp, count=count, more=more)

    def _use(self, team: Expr, step: Expr) -> Expr:
        """How many steps, of any team, come before this one."""
        return (self._turn * self._teams + team) * self._tiled.steps + step

    def _await(self, name: str, use: Expr, lead: int = 0) -> None:
        stages = self._tiled.stages
        parity = (use // stages + lead) % 2
        self._build.add(
            tiles.AwaitSignalOp, [self._signals[name]], index=use % stages, parity=parity
        )

    def _branch(self, guard: Guard) -> None:
        if guard:
            self._build.block = self._build.add(loop.IfOp, guard=guard).then.block

    def _produce(self) -> None:
        build, tiled, teams = self._build, self._tiled, self._teams

        def enter(name: str, extent: Expr) -> None:
            build.block = build.add(loop.ForOp, variable=name, extent=extent).block

        self._branch((equal(WARP_ID, self._warps), equal(LANE, 0)))
        self._copy(tiled.resident, "resident", ZERO, {}, self._facts)
        if self._turns is not None:
            enter(str(self._turn), self._turns.extent.data)
        team = var(self._names.fresh("team")) if teams > 1 else ZERO
        if teams > 1:
            enter(str(team), const(teams))
        facts = self._facts.with_range(str(team), teams) if teams > 1 else self._facts
        own = {str(WARP_ID): team * _GROUP}
        self._branch(
            tuple(
                c.with_expr(facts.simplify(c.expr.substitute(own)))
                for c in tiled.copies[0].guard.data
            )
        )
        enter(str(tiled.step), tiled.steps)
        use = self._use(team, tiled.step)
        self._await("empty", use, lead=1)
        self._copy(tiled.copies, "full", use % tiled.stages, own, facts)

    def _copy(
        self,
        copies: list[tiles.TileCopyOp],
        name: str,
        slot: Expr,
        own: dict[str, Expr],
        facts: Facts,
    ) -> None:
        if not copies:
            return
        build, full = self._build, self._signals[name]
        build.add(
            tiles.SignalOp, [full], index=slot, expects=sum(c.rows.data for c in copies) * LINE
        )
        for copy in copies:
            *batch, row, column = (facts.simplify(i.substitute(own)) for i in copy.origin.data)
            rows, offset = copy.rows.data, copy.place.data[1]
            # Each block fetches its share of what all need.
            alike = _RANK.name not in copy.variables()
            if multicast := self._cluster > 1 and alike and not rows % (8 * self._cluster):
                rows //= self._cluster
                row, offset = (
                    row + _RANK * rows,
                    offset + _RANK * rows * tiles.row_length(dtype_of(copy.ring)),
                )
            build.add(
                tiles.TileCopyOp,
                [copy.source, copy.ring, full],
                origin=(*batch, row, column),
                place=(slot, offset),
                rows=rows,
                signal=slot,
                multicast=multicast,
            )

    def _release(self, use: Expr, *guard: Condition) -> None:
        peer = LANE if self._cluster > 1 else None
        first = (below(LANE, self._cluster), *guard)
        self._build.add(
            tiles.SignalOp,
            [self._signals["empty"]],
            index=use % self._tiled.stages,
            peer=peer,
            guard=first,
        )

    def _consume(self) -> None:
        tiled, step = self._tiled, self._tiled.step
        build = self._build = Builder(Block(), tiled.op.location)
        team = WARP_ID // _GROUP if self._teams > 1 else ZERO
        self._end_turns_early(tiled.copies[0].guard.data)
        if self._teams > 1:  # parities tell only neighbouring phases apart, so none may run ahead
            parity = (self._turn + team + 1) % 2
            build.add(tiles.AwaitSignalOp, [self._signals["order"]], index=team, parity=parity)
            build.insert_before(tiled.op)
        use = self._use(team, step)
        self._await("full", use)
        build.insert_before(tiled.copies[0])
        if tiled.resident:
            build.add(tiles.AwaitSignalOp, [self._signals["resident"]], index=ZERO, parity=ZERO)
            build.insert_before(tiled.op)
        for copy in (*tiled.resident, *tiled.copies):
            Rewriter.erase_op(copy)
        tiled.use_slot(use % tiled.stages)
        waits = [op for op in tiled.op.block.ops if isinstance(op, tiles.MmaWaitOp)]
        if waits[1:] or _is_read_in_its_step(waits[0]):
            self._end_step(waits, use)
        else:
            self._run_on(waits[0], team)

    def _end_step(self, waits: list[tiles.MmaWaitOp], use: Expr) -> None:
        build, tiled, first, last = self._build, self._tiled, waits[0], waits[-1]
        if not self._can_straddle(waits):
            _merge(waits)
            self._release(use)
            _insert_after(build, last)
            return
        sums = list(last.operands)
        first.operands, last.operands = [*first.operands, *sums], []
        last.set(leaving=1)
        self._release(use + tiled.stages - 1, at_least(tiled.step, 1))
        _insert_after(build, first)
        build.add(tiles.MmaWaitOp, sums, leaving=0)
        _insert_after(build, tiled.op)

    def _can_straddle(self, waits: list[tiles.MmaWaitOp]) -> bool:
        """Whether a step's second product can run on until the next step's first has ended.

        That takes a slot more, and the registers of both. Those leave no room for early loads.
        """
        ops, sums = list(self._tiled.op.block.ops), set(waits[-1].operands)
        between = (*ops[ops.index(waits[-1]) + 1 :], *ops[: ops.index(waits[0])])
        for op in (each for statement in between for each in statement.walk()):
            loads = any(access.space is Space.GLOBAL for access in memory_accesses(op))
            if loads or not sums.isdisjoint(op.operands):
                return False
        has_room = self._tiled.stages > 2 and self._registers >= _MOST_REGISTERS
        return len(waits) == 2 and has_room and self._turns is None

    def _run_on(self, wait: tiles.MmaWaitOp, team: Expr) -> None:
        """A step's atoms run on while the next are issued, so its slot is freed a step late."""
        tiled, build, step = self._tiled, self._build, self._tiled.step
        use = self._use(team, step)
        sums = list(wait.operands)
        wait.operands = []
        wait.set(leaving=1)
        self._release(use + tiled.stages - 1, at_least(step, 1))
        _insert_after(build, wait)
        if self._teams > 1:
            build.add(
                tiles.SignalOp, [self._signals["order"]], index=1 - team, guard=(equal(LANE, 0),)
            )
        build.add(tiles.MmaWaitOp, sums, leaving=0)
        self._release(self._use(team, tiled.steps - 1))
        _insert_after(build, tiled.op)

    def _end_turns_early(self, guard: Guard) -> None:
        """The last turn may have no tile for this team, and the producer then copies nothing."""
        for op in list(self._kernel.body.walk()):
            if isinstance(op, MemoryOp | TestOp | loop.IfOp) and set(op.guard.data) & set(guard):
                set_guard(op, tuple(c for c in op.guard.data if c not in guard))
        for condition in guard:
            if self._turns is None:
                branch = loop.IfOp.make(location=self._kernel.location, guard=(condition,))
                branch.then.block.add_ops(
                    [self._kernel.block.detach_op(op) for op in list(self._kernel.block.ops)]
                )
                self._kernel.block.add_op(branch)
                continue
            varying, room = condition.expr.split_by({str(self._turn)})
            stride = -varying.substitute({str(self._turn): ONE})
            if stride is ZERO or varying is not -stride * self._turn:
                raise FusionError(describe(self._turns, "only the last turns may lack a tile"))
            turns = minimum(self._turns.extent.data, (room + stride) // stride)
            self._turns.set(extent=self._facts.simplify(turns))


def _is_read_in_its_step(wait: tiles.MmaWaitOp) -> bool:
    assert wait.parent is not None
    ops, sums = list(wait.parent.ops), set(wait.operands)
    later = (each for op in ops[ops.index(wait) + 1 :] for each in op.walk())
    return any(not sums.isdisjoint(op.operands) for op in later)


def _merge(waits: list[tiles.MmaWaitOp]) -> None:
    """Atoms whose sums nothing needs before the next wait run on until then."""
    for wait, later in pairwise(waits):
        op, sums = wait.next_op, set(wait.operands)
        while op is not later and op and all(sums.isdisjoint(x.operands) for x in op.walk()):
            op = op.next_op
        if op is later:
            later.operands = [*wait.operands, *later.operands]
            Rewriter.erase_op(wait)


def _insert_after(build: Builder, anchor: Operation) -> None:
    assert anchor.parent is not None
    anchor.parent.insert_ops_after(
        [build.block.detach_op(op) for op in list(build.block.ops)], anchor
    )


@dataclass(frozen=True)
class SpecializeWarps(ProgramPass):
    """Move the tile copies that warpgroups read to a producer warp, which drives the copy engine.

    Signals hand each slot to and fro. A tile that all blocks of a cluster need is multicast, and
    the producer's registers go to the consumers.
    """

    name = "specialize-warps"
    level = "loop"

    def run(self, program: ProgramOp) -> None:
        for kernel in kernels(program, loop.KernelOp):
            found = [tiled for tiled in tiled_loops(kernel) if tiled.by_warpgroups]
            if not found:
                continue
            if len(found) > 1 or not keep_barriers_in_warps(kernel, program.facts()):
                complaint = (
                    "roles need one loop over tiles, and warps that never wait for each other"
                )
                raise FusionError(describe(kernel, f"{self.name}: {complaint}"))
            _Roles(kernel, found[0], program.facts()).run()
            remark(kernel, f"a producer warp keeps {found[0].stages} steps of tiles under way")
