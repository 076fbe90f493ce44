"""The whole pass order, top to bottom. Each pass is a plain object: list, drop, replace or add."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.dialects.host import programs
from fusermlir.dialects.schedule import PlaceOp
from fusermlir.dialects.upstream import upstream_ops
from fusermlir.errors import FusionError
from fusermlir.passes.base import LEVELS, ProgramPass, level_of
from fusermlir.passes.convert_linalg_to_ftensor import ConvertLinalgToFtensor
from fusermlir.passes.gpu.check_accesses import CheckAccesses
from fusermlir.passes.iter_domain.analyze_vectorization import AnalyzeVectorization
from fusermlir.passes.iter_domain.choose_cache_hints import ChooseCacheHints
from fusermlir.passes.iter_domain.lower_to_loop import LowerToLoop
from fusermlir.passes.iter_domain.max_inline_position import MaxInlinePosition
from fusermlir.passes.iter_domain.overwrite_workspaces import OverwriteWorkspaces
from fusermlir.passes.iter_domain.protect_inputs import ProtectInputs
from fusermlir.passes.iter_domain.schedule_chains import ScheduleChains
from fusermlir.passes.iter_domain.schedule_few_rows import ScheduleFewRows
from fusermlir.passes.iter_domain.schedule_products import ScheduleProducts
from fusermlir.passes.iter_domain.schedulers import MEMORY_BOUND
from fusermlir.passes.loop.confine_guards import ConfineGuards
from fusermlir.passes.loop.expand_collectives import ExpandCollectives
from fusermlir.passes.loop.expand_composites import ExpandComposites
from fusermlir.passes.loop.flatten_indices import FlattenIndices
from fusermlir.passes.loop.fold_counts import FoldCounts
from fusermlir.passes.loop.hoist_indices import HoistIndices
from fusermlir.passes.loop.hoist_loads import HoistLoads
from fusermlir.passes.loop.insert_syncs import InsertSyncs
from fusermlir.passes.loop.lower_to_gpu import LowerToGpu
from fusermlir.passes.loop.mask_thread_extents import MaskThreadExtents
from fusermlir.passes.loop.pack_kernels import PackKernels
from fusermlir.passes.loop.pair_operands import PairOperands
from fusermlir.passes.loop.pipeline_loops import PipelineLoops
from fusermlir.passes.loop.registerize import Registerize
from fusermlir.passes.loop.remove_dead_code import RemoveDeadCode
from fusermlir.passes.loop.remove_redundant_syncs import RemoveRedundantSyncs
from fusermlir.passes.loop.reuse_buffers import ReuseBuffers
from fusermlir.passes.loop.simplify_predicates import SimplifyPredicates
from fusermlir.passes.loop.specialize_warps import SpecializeWarps
from fusermlir.passes.loop.unswitch import Unswitch
from fusermlir.passes.loop.widen_floats import WidenFloats
from fusermlir.passes.loop.widen_gathers import WidenGathers
from fusermlir.passes.tensor.chain_contractions import ChainContractions
from fusermlir.passes.tensor.choose_atoms import ChooseAtoms
from fusermlir.passes.tensor.concretize_broadcasts import ConcretizeBroadcasts
from fusermlir.passes.tensor.find_contractions import FindContractions
from fusermlir.passes.tensor.generate_sorts import GenerateSorts
from fusermlir.passes.tensor.lower_to_iter import LowerToIter
from fusermlir.passes.tensor.nest_reductions import NestReductions
from fusermlir.passes.tensor.online_softmax import OnlineSoftmax
from fusermlir.passes.tensor.relax_precision import RelaxPrecision
from fusermlir.passes.tensor.remove_empty import RemoveEmpty
from fusermlir.passes.tensor.segment import Segment
from fusermlir.passes.tensor.simplify_tensors import SimplifyTensors
from fusermlir.passes.tensor.split_complex import SplitComplex
from fusermlir.passes.tensor.split_scans import SplitScans
from fusermlir.passes.tensor.spread_scatters import SpreadScatters
from fusermlir.passes.tensor.unroll_reductions import UnrollReductions
from fusermlir.passes.tensor.welford_variance import WelfordVariance
from fusermlir.passes.tensor.widen_reductions import WidenReductions

__all__ = ["FuserPipeline", "default_passes", "passes_for", "passes_until"]

_PASSES: tuple[ProgramPass, ...] = (
    # ftensor: what to compute.
    ConcretizeBroadcasts(),
    ChainContractions(),
    FindContractions(),
    ChooseAtoms(),
    RemoveEmpty(),
    SplitComplex(),
    GenerateSorts(),
    SimplifyTensors(),
    SpreadScatters(),
    UnrollReductions(),
    OnlineSoftmax(),
    WelfordVariance(),
    RelaxPrecision(),
    NestReductions(),
    WidenReductions(),
    SplitScans(innermost=False),
    Segment(),
    LowerToIter(),
    # fiter: how to loop. The first scheduler that takes a kernel has it; a cut passes its parts on.
    ScheduleChains(),
    ScheduleProducts(),
    ScheduleFewRows(),
    *MEMORY_BOUND,
    MaxInlinePosition(),
    ProtectInputs(),
    OverwriteWorkspaces(),
    AnalyzeVectorization(),
    ChooseCacheHints(),
    LowerToLoop(),
    # floop: loops, predicates and buffers.
    MaskThreadExtents(),
    ExpandCollectives(),
    FlattenIndices(),
    SimplifyPredicates(),
    WidenGathers(),
    Registerize(),
    ExpandComposites(),
    WidenFloats(),
    PairOperands(),
    FoldCounts(),
    RemoveDeadCode(),
    RemoveRedundantSyncs(),
    HoistLoads(),
    ReuseBuffers(),
    InsertSyncs(),
    PipelineLoops(),
    SpecializeWarps(),
    Unswitch(),
    PackKernels(),
    HoistIndices(),
    ConfineGuards(),
    LowerToGpu(),
)


def _depth(level: str) -> int:
    if level not in LEVELS:
        raise FusionError(f"level must be one of {', '.join(LEVELS)}, got {level!r}")
    return list(LEVELS).index(level)


def default_passes(level: str = "tensor") -> list[ModulePass]:
    """The passes that take IR of `level` the rest of the way."""
    passes: list[ModulePass] = [step for step in _PASSES if _depth(step.level) >= _depth(level)]
    return passes if level == "tensor" else [*passes, CheckAccesses()]


def passes_for(module: ModuleOp) -> list[ModulePass]:
    """The default passes from the level that `module` is at."""
    if upstream_ops(module):
        return [ConvertLinalgToFtensor(), *default_passes()]
    levels = (level_of(program) or "gpu" for program in programs(module))
    return fit_to_schedule(default_passes(min(levels, key=_depth, default="gpu")), module)


def fit_to_schedule(passes: list[ModulePass], module: ModuleOp) -> list[ModulePass]:
    """`passes`, changed so that they follow the hand schedule of `module`, if it has one."""
    scheduled = {program.schedule is not None for program in programs(module)}
    if True not in scheduled:
        return passes
    if False in scheduled:
        raise FusionError("only some of these programs have a schedule: compile them apart")
    from fusermlir.passes.iter_domain.apply_hand_schedule import ApplyHandSchedule
    from fusermlir.passes.tensor.choose_hand_atoms import ChooseHandAtoms

    # Our other tensor passes replace and merge the tensors that a schedule names.
    kept = (ConcretizeBroadcasts, RemoveEmpty, SplitComplex, Segment, LowerToIter)
    dropped = {step.name for step in _PASSES if step.level == "tensor" and type(step) not in kept}
    placed = (op for program in programs(module) for op in program.schedule_ops())
    if any(isinstance(op, PlaceOp) and op.mma.data for op in placed):
        passes = [ChooseHandAtoms() if isinstance(step, ChooseAtoms) else step for step in passes]
    steps = (step for step in passes if step.name not in dropped)
    return [ApplyHandSchedule() if isinstance(step, LowerToIter) else step for step in steps]


def passes_until(level: str, passes: Sequence[ModulePass] | None = None) -> list[ModulePass]:
    """Those of `passes` that lead to the IR of `level`. At "iter" that includes the schedules."""
    passes = default_passes() if passes is None else passes
    for number, step in enumerate(passes):
        reached = isinstance(step, ProgramPass) and _depth(step.level) >= _depth(level)
        if isinstance(step, LowerToLoop) if level == "iter" else reached:
            return list(passes[:number])
    return list(passes)


@dataclass(frozen=True)
class FuserPipeline(ModulePass):
    """Take IR of any level the rest of the way to `fgpu`.

    A program with a `schedule` gets `apply-hand-schedule` in place of `lower-to-iter`, and skips
    the passes that would replace its tensors.
    """

    name = "fuser-pipeline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for step in passes_for(op):
            step.apply(ctx, op)
