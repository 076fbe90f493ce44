"""Lowers loads, stores and copies: wide, ragged, lane by lane or a step ahead."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.geometry import lanes_of, refuse
from fusermlir.analysis.iter_domain.vector_widths import may_overread
from fusermlir.analysis.iter_domain.windows import Window, windows_of
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import loop
from fusermlir.dialects.atoms import WORD
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.iter_domain import binding_of, name_of
from fusermlir.dialects.types import buffer_of, dtype_of, shape_of
from fusermlir.index import ONE, ZERO, Expr, Guard, Index, below, conjoin, const, var
from fusermlir.passes.iter_domain.lower_to_loop.chunk_loads import (
    any_lane,
    load_chunks,
    load_window,
)
from fusermlir.passes.iter_domain.lower_to_loop.stage_values import StageValues


class _Place(NamedTuple):
    buffer: SSAValue
    at: Index

    def moved(self, values: Mapping[str, Expr]) -> _Place:
        return _Place(self.buffer, tuple(i.substitute(values) for i in self.at))


def _moved(guard: Guard, values: Mapping[str, Expr]) -> Guard:
    return tuple(condition.substitute(values) for condition in guard)


def _manner(stage: fiter.AccessStage) -> dict[str, Any]:
    """How a store meets those of other threads."""
    if not isinstance(stage, fiter.StoreOp):
        return {}
    adds = stage.accumulate.data
    by = {} if stage.by is None else {"by": stage.by.data}
    return by | {"accumulate": adds, "overlapping": bool(stage.lookups) and not adds}


class AccessLowering:
    def __init__(self, values: StageValues, stages: list[fiter.Stage]) -> None:
        loads = (s for s in stages if isinstance(s, fiter.LoadOp) and s.windowed.data)
        found = windows_of(loads, values.geometry)
        self._windows = {load: window for window in found for load in window.picks}
        self._values, self._geometry = values, values.geometry
        self._stack, self._build = values.stack, values.stack.build

    def emit(self, stage: fiter.AccessStage) -> None:
        wide = stage.width.data > 1
        if wide and (lanes_of(stage) is None or self._stack.depth == len(stage.loops)):
            raise refuse(stage, "a wide access needs a `lanes` loop of its own, innermost")
        if isinstance(stage, fiter.LoadOp) and stage.prefetch is not None:
            self._prefetch(stage, stage.prefetch.data)
            return
        if isinstance(stage, fiter.LoadOp) and stage in self._windows:
            self._pick(stage, self._windows[stage])
            return
        self._values.open(stage, stage.loops[:-1] if wide else stage.loops)
        self._values.bind_lookups(stage)
        if isinstance(stage, fiter.LoadOp) and stage.asynchronous.data:
            self._start(stage)
        else:
            (self._wide if wide else self._scalar)(stage)

    def _start(self, load: fiter.LoadOp) -> None:
        if (size := load.width.data * dtype_of(load.result).itemsize) < WORD:
            complaint = (
                f"cp_async moves 4, 8 or 16 aligned bytes, and only {size} are known to be that: "
                "vectorize an axis along which its source and its buffer are contiguous and aligned"
            )
            raise refuse(load, complaint)
        (buffer,), slot = self._values.buffers(load)
        ends = self._memory(load), _Place(buffer, slot), self._values.guard(load, Space.SHARED)
        (self._transfer if load.width.data > 1 else self._copy)(load, *ends)

    def _pick(self, load: fiter.LoadOp, window: Window) -> None:
        """It has no buffer of its own: its readers read the window."""
        position = load.position.data
        self._values.open(load, load.loops[:position])
        if (held := self._stack.find(window)) is None:
            with self._stack.ahead_of(position):
                held = self._stack.levels[-1].known[window] = load_window(self._values, window)
        self._values.keep_in(load.result, held, window.picks[load])

    def _memory(self, stage: fiter.LoadOp | fiter.StoreOp) -> _Place:
        frame = self._geometry.frame(stage)
        return _Place(stage.buffer, tuple(frame.resolve(i, stage) for i in stage.index.data))

    def _scalar(self, stage: fiter.AccessStage) -> None:
        values = self._values
        if isinstance(stage, fiter.LoadOp):
            values.write(stage, self._build.load(*self._memory(stage), values.guard(stage)))
        elif isinstance(stage, fiter.StoreOp):
            value, guard = values.read(stage.value, stage), values.guard(stage, Space.GLOBAL)
            self._build.store(value, *self._memory(stage), guard, **_manner(stage))
        else:
            values.write(stage, values.read(stage.operands[0], stage))

    def _wide(self, stage: fiter.AccessStage) -> None:
        values = self._values
        if isinstance(stage, fiter.StoreOp):
            source = self._in_registers(stage.value, stage)
            self._transfer(stage, source, self._memory(stage), values.guard(stage, Space.GLOBAL))
            return
        if isinstance(stage, fiter.LoadOp):
            source = self._memory(stage)
        elif stage.space.data is not Space.REGISTER:
            source = self._in_registers(stage.operands[0], stage)
        else:
            held = values.held(stage.operands[0], stage)
            if held is None:
                raise refuse(stage, "a wide copy goes between registers and memory")
            source = _Place(*held[:2])
        (buffer,), slot = values.buffers(stage)
        self._transfer(stage, source, _Place(buffer, slot), values.guard(stage, stage.space.data))

    def _in_registers(self, value: SSAValue, stage: fiter.AccessStage) -> _Place:
        """Registers that hold `value` lane after lane: its own if they do, else new ones."""
        lanes = stage.loops[-1]
        name, count, _ = lanes_loop = self._values.loop_of(lanes)
        held = self._values.held(value, stage)
        if held is not None and buffer_of(held[0]).space is Space.REGISTER:
            buffer, slot, guard = held
            if not guard and slot[-1:] == (var(name),) and shape_of(buffer)[-1] is count:
                return _Place(buffer, slot)
        gathered = self._values.allocate("lanes", dtype_of(value), [lanes])
        with self._stack.loops([lanes_loop]):
            self._build.store(self._values.read(value, stage), gathered, (var(name),))
        return _Place(gathered, (var(name),))

    def _transfer(
        self, stage: fiter.AccessStage, source: _Place, target: _Place, guard: Guard
    ) -> None:
        """Move all the stage's lanes, `width` at a time."""
        name, count, _ = self._values.loop_of(stage.loops[-1])
        width, facts = stage.width.data, self._geometry.facts
        chunk, chunks = f"{name}_chunk", count // width
        start = ZERO if chunks is ONE else var(chunk) * width
        first, last = {name: start}, {name: start + width - 1}
        with self._stack.loops([] if chunks is ONE else [(chunk, chunks, Binding.UNROLL)]):
            if isinstance(stage, fiter.LoadOp) and (stage.ragged.data or stage.skewed.data):
                if not stage.asynchronous.data and may_overread(stage, self._geometry):
                    somewhere = any_lane(guard, first, last)
                    load_chunks(
                        self._values, stage, source.moved(first).at, *target.moved(first), somewhere
                    )
                    return
                if stage.skewed.data:
                    raise refuse(
                        stage,
                        "only a dense buffer that the kernel does not write can be read skewed",
                    )
            if not stage.ragged.data:
                self._copy(stage, source.moved(first), target.moved(first), _moved(guard, first))
                return
            # What holds for all lanes alike stays a predicate, so that most branches can fold.
            alike = tuple(condition for condition in guard if name not in condition.variables)
            varying = tuple(condition for condition in guard if condition not in alike)
            whole = facts.simplify_guard(conjoin(_moved(varying, first), _moved(varying, last)))
            branch = self._build.add(
                loop.IfOp, guard=whole if whole is not None else (below(0, 0),)
            )
            with self._stack.within(branch.then.block):
                self._copy(stage, source.moved(first), target.moved(first), alike)
            each = {name: start + var(name)}
            with (
                self._stack.within(branch.otherwise.block),
                self._stack.loops([(name, const(width), Binding.UNROLL)]),
            ):
                self._element(
                    source.moved(each), target.moved(each), _moved(guard, each), **_manner(stage)
                )

    def _copy(self, stage: fiter.AccessStage, source: _Place, target: _Place, guard: Guard) -> None:
        starts = isinstance(stage, fiter.LoadOp) and stage.asynchronous.data
        self._build.add(
            loop.AsyncCopyOp if starts else loop.CopyOp,
            [source.buffer, target.buffer],
            source_index=source.at,
            target_index=target.at,
            width=stage.width.data,
            guard=guard,
            **({} if starts else {"hint": stage.hint.data, **_manner(stage)}),
        )

    def _element(self, source: _Place, target: _Place, guard: Guard, **manner: Any) -> None:
        loads = buffer_of(target.buffer).space is Space.REGISTER
        in_memory = buffer_of(source.buffer).space is not Space.REGISTER
        value = self._build.load(*source, guard if loads or in_memory else ())
        self._build.store(value, *target, () if loads else guard, **manner)

    def _prefetch(self, stage: fiter.LoadOp, step: str) -> None:
        """Load once ahead of the loop. Each step takes that over, and loads for the next step.

        In a cooperative grid the last step loads for the next turn of a serial loop around it, so
        that memory is busy while the blocks wait.
        """
        depth = [name_of(axis) for axis in stage.loops].index(step)
        if stage.position.data != depth + 1 or stage.space.data is not Space.REGISTER:
            raise refuse(
                stage, f"to prefetch along {step} it must be in registers, at position {depth + 1}"
            )
        values, wide = self._values, stage.width.data > 1
        values.open(stage, stage.loops[: depth + 1])
        (current,), slot = values.buffers(stage)
        inner = [values.loop_of(axis) for axis in stage.loops[depth + 1 :]]
        extents, top = self._geometry.extents, depth
        following = {step: var(step) + 1}
        around = [axis for axis in stage.loops[:depth] if not binding_of(axis).is_hardware]
        kernel, turns = stage.parent_op(), around and binding_of(around[-1]) is Binding.SERIAL
        assert isinstance(kernel, fiter.KernelOp)
        if kernel.cooperative.data and turns and extents[step].constant:
            turn, top = name_of(around[-1]), stage.loops.index(around[-1])
            later, steps = var(step) + 1, extents[step]
            following = {turn: var(turn) + later // steps, step: later % steps}

        def fetch(ahead: _Place, at: dict[str, Expr]) -> None:
            source = self._memory(stage).moved(at)
            inside = (below(index, extents[name]) for name, index in at.items())
            guard = (*_moved(values.guard(stage), at), *inside)
            with self._stack.loops(inner[:-1] if wide else inner):
                if wide:
                    self._transfer(stage, source, ahead, guard)
                else:
                    self._element(source, ahead, guard)

        with self._stack.ahead_of(top):
            name = f"{stage.result.name_hint or 'held'}_next"
            ahead = _Place(
                values.allocate(name, dtype_of(current), self._geometry.buffer_axes(stage)), slot
            )
            with self._stack.loops(list(map(values.loop_of, stage.loops[top + 1 : depth]))):
                fetch(ahead, dict.fromkeys(following, ZERO))
        with self._stack.loops(inner[:-1] if wide else inner):
            if wide:
                self._hand_over(stage, ahead, _Place(current, slot))
            else:
                self._element(ahead, _Place(current, slot), ())
        fetch(ahead, following)

    def _hand_over(self, stage: fiter.LoadOp, source: _Place, target: _Place) -> None:
        """Between registers, whole words at a time, so that narrow floats stay packed."""
        name, count, _ = self._values.loop_of(stage.loops[-1])
        first = {name: var(name) * stage.width.data}
        with self._stack.loops([(name, count // stage.width.data, Binding.UNROLL)]):
            self._copy(stage, source.moved(first), target.moved(first), ())
