"""Gives each product that a hand schedule binds to `mma` the atom that its caches ask for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import Rewriter

from fusermlir.analysis.tensor.matching import arguments_of
from fusermlir.dialects import iter_domain as fiter
from fusermlir.dialects import schedule as fschedule
from fusermlir.dialects import tensor
from fusermlir.dialects.atoms import MatrixAtom, best_atom
from fusermlir.dialects.hardware import Binding, Space
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.iter_domain import binding_of
from fusermlir.dialects.target import Target
from fusermlir.dialects.tensor.builder import Builder
from fusermlir.dialects.tiles import row_length
from fusermlir.dialects.types import dtype_of
from fusermlir.index import ONE, ZERO
from fusermlir.passes.editing.rules import ShareRepeated, TensorPass, erase_unused
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Chain, Step, read_chains
from fusermlir.passes.iter_domain.apply_hand_schedule.product_tiles import (
    Tile,
    constant_extent,
    unbound,
)
from fusermlir.passes.remarks import remark
from fusermlir.passes.tensor.choose_atoms import in_memory
from fusermlir.passes.tensor.find_contractions import contracted, generated, narrow_factors

_PATHS = (["tma"], ["cp_async"], ["cp_async", "load_matrix"])


def _factors(op: Operation) -> Sequence[SSAValue]:
    """If it is spelled as a product."""
    if isinstance(op, tensor.LibraryOp) and op.function.data in ("matmul", "linear", "scaled_mm"):
        return op.operands[:2]
    if isinstance(op, tensor.ReduceOp) and (found := narrow_factors(op)):
        first, second = (set(axes) for _, axes in found)
        return arguments_of(op.operands[0], "mul") if first - second and second - first else ()
    return ()


def _on_the_way(factor: SSAValue, widened: bool) -> Iterator[SSAValue]:
    """The tensors that only stand for an operand, and last the one that is in memory."""
    yield factor
    widens = widened and not dtype_of(factor).is_narrow and arguments_of(factor, "cast")
    if isinstance(factor.owner, tensor.ViewOp) or widens:
        yield from _on_the_way(factor.owner.operands[0], widened)  # type: ignore[union-attr]


class _Product:
    def __init__(self, op: Operation, chain: Chain, chains: dict[str | None, Chain]) -> None:
        self._op, self._tile, self._step = op, Tile(chain), chain.steps[chain.own]
        is_sum = isinstance(op, tensor.ReduceOp)
        ways = [list(_on_the_way(factor, is_sum)) for factor in _factors(op)]
        between = [*op.operands[:is_sum], *(value for way in ways for value in way[:-1])]
        self.between = [chains[v.name_hint] for v in between if v.name_hint in chains]
        self._operands = [[chains[v.name_hint] for v in w if v.name_hint in chains] for w in ways]
        self.caches = [
            [step for each in reversed(way) for step in each.steps[each.own + 1 :]]
            for way in self._operands
        ]

    def rewrite(self, target: Target) -> None:
        op, step, build = self._op, self._step, Builder(self._op)
        is_sum = isinstance(op, tensor.ReduceOp)
        result = contracted(op, build) if is_sum else generated(op, build)  # type: ignore[arg-type]
        if result is None:
            raise step.refusal(None, "tensor cores take one scale for a tensor, a row or a column")
        (made,) = (each for each in build.built if isinstance(each, tensor.ContractOp))
        if ZERO in made.domain or all(made.domain[axis] is ONE for axis in made.axes.data):
            raise step.refusal(None, "tensor cores need rows, columns, and 2 terms or more to sum")
        atom = self._atom(made, target)
        self._check(atom)
        made.operands = [in_memory(operand, Builder(made)) for operand in made.operands]
        made.set(atom=atom.name)
        remark(made, f"by {atom.name}, as its hand schedule says")
        old, sources = op.results[0], [value.owner for value in op.operands]
        made.results[0].name_hint = old.name_hint
        old.replace_all_uses_with(result)
        Rewriter.erase_op(op)
        erase_unused([*sources, *build.built])

    def _atom(self, op: tensor.ContractOp, target: Target) -> MatrixAtom:
        for caches in filter(None, self.caches):
            if [cache.way for cache in caches] not in _PATHS:
                complaint = "an operand's caches are tma, or cp_async and then perhaps load_matrix"
                raise caches[-1].refusal(None, complaint)
        if len(ways := {caches[0].way for caches in self.caches if caches}) > 1:
            raise self._step.refusal(None, "its operands travel alike: by tma, or by cp_async")
        (a, b), tiles = map(dtype_of, op.operands), ways == {"tma"}
        if tiles and not target.has_warpgroups:
            complaint = f"tma feeds warpgroups, which sm_90 has and {target.name} has not"
            raise self._step.refusal(None, f"{complaint}: use cp_async")
        if (atom := best_atom(a, b, target, tiles=tiles)) is None:
            complaint = f"no tensor core of {target.name} multiplies {a} exactly"
            raise self._step.refusal(None, f"{complaint}: cast the operands to Half or BFloat16")
        if atom.reads_tiles != tiles:
            raise self._step.refusal(None, f"a warpgroup's sums of {a} lose bits: use cp_async")
        return atom

    def _check(self, atom: MatrixAtom) -> None:
        tile, name, depth = self._tile, self._step.name, row_length(atom.a)
        tile.check_depth(depth, atom.depth)
        for chain in self.between:
            step = chain.steps[0]
            if chain.own or not tile.is_followed_by(step, chain.match.roots) or _is_stored(step):
                complaint = f"the atoms of {name} stand for it; leave it as it is, or like {name}"
                raise step.refusal(None, complaint)
        lengths = tile.rows.length, tile.columns.length
        for chain in (each for way in self._operands for each in way):
            for cache in chain.steps[chain.own + 1 :]:
                if cache.layout:
                    raise cache.refusal(None, "tiles are laid out and swizzled as atoms read them")
                if cache.tma and cache.way != "tma":
                    raise cache.refusal(cache.tma[0], "only a cache that tma fills is bound to it")
                own = chain.steps[chain.own]
                inherits = own.is_placed and [*map(unbound, cache.axes)] == [
                    *map(unbound, own.kept())
                ]
                if not tile.is_followed_by(cache, chain.match.roots) and (
                    (cache.tma or not inherits) and not _is_box(cache, lengths, depth)
                ):
                    complaint = (
                        f"it holds tiles of {name}, {' or '.join(map(str, dict.fromkeys(lengths)))}"
                        f" by {depth}; leave its loops as they are, or split off just that"
                    )
                    raise cache.refusal(None, complaint)

    def stages(self) -> int:
        """0 for as many as fit."""
        steps = [self._step, *(cache for caches in self.caches for cache in caches)]
        if len(asked := {step.stages for step in steps} - {0}) > 1:
            complaint = f"its operands have one number of stages, got {sorted(asked)}"
            raise self._step.refusal(None, complaint)
        specialized = any(step.specialized for step in steps)
        if specialized and not any(step.way == "tma" for step in steps):
            raise self._step.refusal(None, "warps that only copy need operands that travel by tma")
        return max(asked, default=0)


def _is_stored(step: Step) -> bool:
    return bool(step.layout or step.stages or step.space is not Space.REGISTER)


def _is_box(cache: Step, lengths: Sequence[int], depth: int) -> bool:
    """Whether it ends in the two axes of a tile, and has no other change."""
    inner = [constant_extent(axis) or 0 for axis in cache.axes[-2:]]
    splits = [axis.owner for axis in cache.axes[-2:] if isinstance(axis.owner, fiter.SplitOp)]
    outer = {split.outer for split in splits if isinstance(split.source.owner, fiter.AxisOp)}
    rest = {axis for axis in cache.axes[:-2] if not isinstance(axis.owner, fiter.AxisOp)}
    count, serial = len(cache.axes), all(binding_of(a) is Binding.SERIAL for a in cache.axes)
    bound = cache.tma in ((), (count - 2, count - 1)) and not cache.mma and serial
    fits = any(sorted(inner) == sorted([length, depth]) for length in lengths)
    return bound and fits and len(outer) == 2 and rest == outer


def _forget(handle: SSAValue | None) -> None:
    assert handle is not None and isinstance(handle.owner, Operation)
    for user in [use.operation for use in handle.uses]:
        _forget(user.results[0]) if user.results else Rewriter.erase_op(user)
    Rewriter.erase_op(handle.owner)


class ChooseHandAtoms(TensorPass):
    """Turn each product whose axes a hand schedule binds to `mma` into an `ftensor.contract`.

    It takes the place of `choose-atoms`. Operands whose caches travel by `tma` get a warpgroup's
    atom, and others a warp's. Those caches leave the schedule, and their ring goes to the product.
    """

    name = "choose-hand-atoms"

    def run_on(self, program: ProgramOp) -> None:
        chains: dict[str | None, Chain] = {
            chain.match.tensor.data: chain for chain in read_chains(program.schedule_ops())
        }
        chains |= {name: chain for chain in chains.values() for name in chain.gives}
        products = {
            chain: _Product(op, chain, chains)
            for op in program.block.ops
            if op.results and (chain := chains.get(op.results[0].name_hint))
            if chain.is_on_tensor_cores and _factors(op)
        }
        alike = defaultdict[tuple[object, ...], ShareRepeated](ShareRepeated)
        for chain, product in products.items():
            stages = product.stages()
            step, before = chain.steps[chain.own], set(program.block.ops)
            product.rewrite(program.target.data)
            # Products can share a kernel if they share an operand, so only those that are alike do.
            sharing = alike[(*step.axes, stages)]
            for op in [op for op in program.block.ops if op not in before]:
                if isinstance(op, tensor.ViewOp | tensor.CutOp):
                    sharing.match_and_rewrite(op, PatternRewriter(op))
            if stages and not step.stages and step.handle is not None:
                assert program.schedule is not None
                program.schedule.block.add_op(fschedule.RingOp.make([step.handle], stages=stages))
        for product in products.values():
            for chain in product.between:
                chain.match.set(optional=True)
            for cache in (cache for caches in product.caches for cache in caches):
                if cache.handle is not None and cache.handle.owner.parent is not None:
                    _forget(cache.handle)
