"""Finds the tensors that a schedule names, and refuses a schedule that does not fit them."""

from collections.abc import Iterable
from dataclasses import replace

from xdsl.ir import SSAValue

from fusermlir.dialects import tensor
from fusermlir.dialects.host import ProgramOp
from fusermlir.dialects.iter_domain import lineage, roots_of
from fusermlir.dialects.types import shape_of
from fusermlir.passes.iter_domain.apply_hand_schedule.chains import Chain
from fusermlir.passes.iter_domain.apply_hand_schedule.loops import covers

_MOST_AXES = 130  # what the Python calls allow, and far below the limit of recursion


def match_tensors(chains: Iterable[Chain], program: ProgramOp) -> None:
    """Fills in each chain's `values`. A tensor that kernels only read becomes an input."""
    values: dict[str | None, list[SSAValue]] = {}
    for op in program.walk():
        for value in op.results if isinstance(op, tensor.TensorOp) else ():
            values.setdefault(value.name_hint, []).append(value)
    matched: dict[SSAValue, Chain] = {}
    for chain in chains:
        _check_axes(chain)
        own, required = chain.steps[chain.own], not chain.match.optional.data
        refusal, found = replace(own, op=chain.match).refusal, chain.values
        for name in (chain.match.tensor.data, *chain.gives) if required else ():
            if name not in values:
                raise refusal(None, f"no generated kernel computes or reads a tensor named {name}")
        for name, roots in (chain.gives or chain.matched()).items():
            fitting = {v: roots for v in values.get(name, ()) if len(shape_of(v)) == len(roots)}
            found.update(fitting)
            if required and not fitting:
                rank = len(shape_of(values[name][0]))
                raise refusal(
                    None, f"{name} has rank {rank}, but its roots give it rank {len(roots)}"
                )
        if any(matched.setdefault(value, chain) is not chain for value in found):
            raise refusal(None, "its tensor is matched twice")
        if found and all(isinstance(value.owner, tensor.ReadOp) for value in found):
            # Its own loops serve only a kernel that stores it as it is.
            stored = any(isinstance(u.operation, tensor.WriteOp) for v in found for u in v.uses)
            ignored = own.is_placed and not (stored and own is chain.steps[-1])
            if required and ignored:
                raise refusal(None, "no generated kernel computes it: schedule what reads it")
            own.kind = "input"


def _check_axes(chain: Chain) -> None:
    """A kernel recomputes a tensor that its axes do not describe, so it would hide these faults."""
    (own,), reduces = chain.matched().values(), chain.gives or chain.match.reducing.data
    for number, step in enumerate(chain.steps):
        if (step.reducing or step.kind == "partial") and (step.kind == "copy" or not reduces):
            raise step.refusal(min(step.reducing, default=None), "it is no reduction")
        if any(len(list(lineage(axis))) > _MOST_AXES for axis in step.axes):
            raise step.refusal(None, f"an axis is made from more than {_MOST_AXES} others")
        roots = {root for axis in step.kept() for root in roots_of(axis)}
        lacks = roots < set(own) and not chain.gives  # across a reshape, others stand for its own
        if number >= chain.own and (lacks or not covers(step.kept(), roots)):
            raise step.not_covered()
