"""The schedulers of memory-bound kernels, in the order in which they are offered each."""

from fusermlir.passes.iter_domain.cut_directions import CutDirections
from fusermlir.passes.iter_domain.cut_reductions import CutReductions
from fusermlir.passes.iter_domain.schedule_inner_outer import ScheduleInnerOuter
from fusermlir.passes.iter_domain.schedule_odd_rows import ScheduleOddRows
from fusermlir.passes.iter_domain.schedule_persistent import SchedulePersistent
from fusermlir.passes.iter_domain.schedule_plain import SchedulePlain
from fusermlir.passes.iter_domain.schedule_pointwise import SchedulePointwise
from fusermlir.passes.iter_domain.schedule_reduction import ScheduleReduction
from fusermlir.passes.iter_domain.schedule_scan import ScheduleScan
from fusermlir.passes.iter_domain.schedule_tiles import ScheduleTiles
from fusermlir.passes.iter_domain.schedule_transpose import ScheduleTranspose

MEMORY_BOUND = (
    ScheduleScan(),
    ScheduleInnerOuter(),
    ScheduleTiles(),
    CutDirections(),
    ScheduleOddRows(),
    SchedulePersistent(),
    CutReductions(),
    ScheduleReduction(),
    ScheduleTranspose(),
    SchedulePointwise(),
    SchedulePlain(),
)
