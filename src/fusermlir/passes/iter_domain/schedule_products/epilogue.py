"""Schedules what follows a product. No warp waits for another: each finishes the sums it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from xdsl.ir import SSAValue

from fusermlir.analysis.iter_domain.structure import Roots, Structure
from fusermlir.analysis.products.sides import Sides, contractions, leading_to, summed_by
from fusermlir.analysis.products.tilings import LOCAL_EXTENTS, PIECE
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects.base import named
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.iter_domain import Stage, extent_of, lineage, name_of
from fusermlir.dialects.target import LINE, WARP, WIDEST_ACCESS
from fusermlir.dialects.types import dtype_of
from fusermlir.index import Expr, dense_strides, dot, equal, product
from fusermlir.passes.iter_domain.schedule_products.axes import TileAxes, at
from fusermlir.passes.iter_domain.scheduling.cuts import PartialResults
from fusermlir.passes.iter_domain.scheduling.schedule import Schedule, choose_without_branch
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.effort import instructions_of, merge_instructions

_MOST_LANES = 8
_LEVELS_OF_ROWS = 3  # of shuffles, as eight lanes hold each column
_SHUFFLE = 4  # instructions' time


def _bytes(values: Sequence[SSAValue]) -> int:
    return sum(dtype_of(value).itemsize for value in values)


def _casts(value: SSAValue, dtypes: tuple[DType, ...]) -> list[SSAValue]:
    maps = (use.operation for use in value.uses if isinstance(use.operation, fiter.MapOp))
    return [
        op.result for op in maps if op.function.data == "cast" and dtype_of(op.result) in dtypes
    ]


def _rounded(sums: SSAValue) -> SSAValue:
    """Their cast to 16 bits, if that is their only reader."""
    return next(iter(_casts(sums, (DType.F16, DType.BF16))), sums) if sums.has_one_use() else sums


class Epilogue:
    """What an unscheduled kernel does with its products' results."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self.products = contractions(structure.kernel)
        first = self.products[0]
        summed = set(summed_by(first))
        read = (value for each in self.products for value in each.reads)
        operands = set(leading_to(read, structure.stages)).difference(self.products)
        self.stages = [
            stage
            for stage in structure.stages
            if summed.isdisjoint(stage.axes) and (stage not in operands or self._is_shared(stage))
        ]
        whole = len(structure.roots) - len(summed)
        self.heavy = [
            a for a in structure.accesses if a.stage in self.stages and len(a.strides) == whole
        ]
        self.moves = [stage for stage in self.stages if isinstance(stage, fiter.CopyOp)]
        self.span = first.span.data if first.span else 1
        self.reduced = set(structure.directions[0]) if structure.directions else set()
        inner = [root for root in structure.roots if root not in summed][-1]
        self.is_local = self.reduced == {inner} and extent_of(inner).constant in LOCAL_EXTENTS
        self.is_local &= not any(inner in getattr(v.owner, "axes", ()) for v in first.inputs[:1])
        self.last_column = inner if self.is_local or self.moves else None
        self.piece = max(PIECE, self.span, extent_of(inner).offset * self.is_local)
        self.is_local &= self.piece == extent_of(inner).offset

    @staticmethod
    def _is_shared(stage: Stage) -> bool:
        return any(len(list(result.uses)) > 1 for result in stage.results)

    @cached_property
    def _turns_last(self) -> bool:
        """Whether all is computed where the sums lie, and only what is stored is then turned."""
        stores = [access.stage for access in self.heavy if isinstance(access.stage, fiter.StoreOp)]
        if self.moves or (self.is_local and stores) or len(stores) < len(self.heavy):
            return False
        whole = all(getattr(s.value.owner, "axes", None) == s.axes for s in stores)
        fewer = bool(self.reduced) or _bytes(self._stored) < _bytes(self._sums)
        return whole and fewer and not any(store.lookups for store in stores)

    @property
    def _stored(self) -> list[SSAValue]:
        return list(dict.fromkeys(access.stage.operands[0] for access in self.heavy))

    @property
    def _sums(self) -> list[SSAValue]:
        return [_rounded(sums) for each in self.products for sums in each.results]

    @cached_property
    def turned(self) -> list[SSAValue]:
        """The values that pass from the atom's layout to memory's: as few bytes as can be."""
        return self._stored if self._turns_last else self._sums

    def _along_memory(self, axes: TileAxes, sides: Sides, *, apart: bool) -> list[SSAValue]:
        """As many lanes as the rows' starts allow, and then threads enough for a whole line."""
        widest = max((access.itemsize for access in self.heavy), default=1)
        lanes = min(WIDEST_ACCESS // widest, _MOST_LANES)
        for access in () if apart else self.heavy:
            lanes = math.gcd(lanes, access.aligned, *(n for n in access.strides.values() if n != 1))
        for root in {access.innermost for access in self.heavy if access.innermost}:
            self._structure.sizes.holds(equal(extent_of(root) % lanes, 0))
        stays = apart or self.moves or not self.heavy
        if not stays and all(access.innermost in sides.rows for access in self.heavy):
            return axes.down_rows(lanes)  # two products cannot change sides with their shared one
        across = min(max(LINE // (lanes * widest), WARP // 4), WARP, PIECE // lanes)
        return axes.along_memory(lanes, 4 if apart else across)

    @property
    def plain_loads(self) -> list[fiter.LoadOp]:
        """Of whole tiles."""
        loads = (a.stage for a in self.heavy if isinstance(a.stage, fiter.LoadOp))
        return [load for load in loads if not load.guard.data and not load.lookups]

    def figures(self, rows: Roots) -> tuple[float, float, int, int, int, float]:
        """The last fields of the product's `Extents`."""
        effort, merged = 1.0, 0.0
        for stage in self.stages:
            dtype = dtype_of(stage.results[0]) if stage.results else None
            if isinstance(stage, fiter.MapOp) and dtype and len(stage.axes) > 1:
                effort += instructions_of(stage.function.data, dtype_of(stage.inputs[-1]), dtype)
            elif isinstance(stage, fiter.ReduceOp) and dtype:
                merge = merge_instructions(stage.combiner.data, dtype)
                effort += min(merge, 6) + 1
                if rows[-1] in self.reduced:
                    merged += _LEVELS_OF_ROWS * (merge + _SHUFFLE * len(stage.results))
        moved = sum(access.itemsize for access in self.heavy)
        loaded = _bytes([load.result for load in self.plain_loads])
        return moved, effort, _bytes(self.turned), self.piece, loaded, merged

    def place(self, schedule: Schedule, axes: TileAxes, sides: Sides) -> None:
        turned, reductions = self.turned, self._structure.reductions
        if not turned:
            self._skip_rounding()
        for stage in self.stages:
            choose_without_branch(stage)
        parts = None if self.is_local or not reductions else self._in_parts(schedule, axes, sides)
        stages = [stage for stage in self.stages if stage.parent is not None]
        early = set(leading_to(turned, self.stages))
        if self._turns_last:
            early = set(stages) - {access.stage for access in self.heavy}
        schedule.place([*axes.outer, axes.part, *axes.fragments], (s for s in stages if s in early))
        for each in self.products:  # what is added after them must see where their sums lie
            each.move_to(schedule.nest([*axes.outer, axes.part, *axes.fragments, *sides.summed]))
        inside = axes.fragments
        if turned:
            inside = self._along_memory(axes, sides, apart=not early.issuperset(reductions))
            schedule.place([*axes.outer, axes.part, *inside], (s for s in stages if s not in early))
            for value in turned:
                self._turn(schedule, axes, value, inside, early)
        for reduction in reductions:
            self._reduce(
                schedule, axes, reduction, axes.fragments if reduction in early else inside
            )
        if parts is not None:
            parts[0].store(parts[1], [])

    def _skip_rounding(self) -> None:
        """Sums that are only reduced are never narrow in memory, so no reader could disagree."""
        for sums in (result for each in self.products for result in each.results):
            if (narrow := _rounded(sums)) is not sums:
                for wide in _casts(narrow, (dtype_of(sums),)):
                    wide.replace_all_uses_with(sums)

    def _turn(
        self,
        schedule: Schedule,
        axes: TileAxes,
        value: SSAValue,
        inside: list[SSAValue],
        early: set[Stage],
    ) -> None:
        readers = [s for s in self.stages if value in s.operands and s not in early]
        if not readers:
            return
        outer = [*axes.outer, axes.part]
        placing: dict[str, Any] = {"space": Space.SHARED, "layout": axes.staging()}
        staged = schedule.add(
            fiter.CopyOp, [value], [*outer, *axes.fragments], readers[0], **placing
        )
        fetched = schedule.add(fiter.CopyOp, staged.results, [*outer, *inside], readers[0])
        named(staged.result, "staging")
        for reader in readers:
            moves = isinstance(reader, fiter.CopyOp)
            given = staged.result if moves else named(fetched.result, "turned")
            reader.operands = [given if each is value else each for each in reader.operands]
            if isinstance(reader, fiter.CopyOp):
                ((_, wanted),), span = reader.substitutions.data, self.span
                column = at(axes.column) // span * span + wanted % span
                reader.set(substitutions=((name_of(axes.column), column),))

    def _in_parts(
        self, schedule: Schedule, axes: TileAxes, sides: Sides
    ) -> tuple[PartialResults, Expr]:
        """Each warp leaves its own partial results."""
        digits = [root for root in sides.batch if root in self.reduced]
        digits += axes.along_rows if sides.rows[-1] in self.reduced else []
        digits += axes.along_columns if sides.columns[-1] in self.reduced else []
        extents, structure = [schedule.extent(digit) for digit in digits], self._structure
        order = tuple(sorted(structure.roots, key=lambda root: root not in self.reduced))
        kept = [root for root in order if root not in sides.summed]
        parts = PartialResults(
            schedule, structure, structure.reductions, tuple(kept), product(extents)
        )
        return parts, dot(list(map(at, digits)), dense_strides(extents))

    def _reduce(
        self, schedule: Schedule, axes: TileAxes, stage: fiter.ReduceOp, inside: list[SSAValue]
    ) -> None:
        """Within a part, then over the parts, and last across the warp's lanes."""
        over = [axis for axis in (*inside, axes.slab, axes.piece) if self._is_reduced(axis)]
        over = [axis for axis in over if axis in inside or not self.is_local]
        loops = [axis for axis in over if axis in inside and axis in stage.loops]
        stage.move_to(schedule.nest([*axes.outer, axes.part, *inside]))
        stage.set(over=tuple(name_of(axis) for axis in over if axis in inside))
        if (first := schedule.rfactor(stage, loops)) is not stage:
            schedule.go_over_twice(first)
        if self.is_local:
            return
        parts = {
            axis: schedule.bind(axis, Binding.UNROLL, "parts") for axis in (axes.slab, axes.piece)
        }
        nest = (each for a in stage.axes for each in (parts.values() if a is axes.part else [a]))
        stage.move_to(schedule.nest(nest))
        across = [bound for axis, bound in parts.items() if axis in over]
        stage.set(over=(*stage.over.data, *map(name_of, across)))
        schedule.rfactor(stage, across)

    def _is_reduced(self, axis: SSAValue) -> bool:
        return not self.reduced.isdisjoint(lineage(axis))
