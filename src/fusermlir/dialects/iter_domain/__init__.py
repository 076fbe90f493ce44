"""`fiter`: how to loop. Axes are SSA values, and a stage computes one value over a nest of them."""

from xdsl.ir import Dialect

from fusermlir.dialects.iter_domain.axes import UNKNOWN as UNKNOWN
from fusermlir.dialects.iter_domain.axes import AxisOp as AxisOp
from fusermlir.dialects.iter_domain.axes import AxisType as AxisType
from fusermlir.dialects.iter_domain.axes import MergeOp as MergeOp
from fusermlir.dialects.iter_domain.axes import NestOp as NestOp
from fusermlir.dialects.iter_domain.axes import NestType as NestType
from fusermlir.dialects.iter_domain.axes import ParallelizeOp as ParallelizeOp
from fusermlir.dialects.iter_domain.axes import ResizeOp as ResizeOp
from fusermlir.dialects.iter_domain.axes import ReverseOp as ReverseOp
from fusermlir.dialects.iter_domain.axes import SplitOp as SplitOp
from fusermlir.dialects.iter_domain.axes import SwizzleOp as SwizzleOp
from fusermlir.dialects.iter_domain.axes import Transform as Transform
from fusermlir.dialects.iter_domain.axes import binding_of as binding_of
from fusermlir.dialects.iter_domain.axes import extent_of as extent_of
from fusermlir.dialects.iter_domain.axes import lineage as lineage
from fusermlir.dialects.iter_domain.axes import name_of as name_of
from fusermlir.dialects.iter_domain.axes import roots_of as roots_of
from fusermlir.dialects.iter_domain.contraction import ContractOp as ContractOp
from fusermlir.dialects.iter_domain.stages import AccessStage as AccessStage
from fusermlir.dialects.iter_domain.stages import AlongStage as AlongStage
from fusermlir.dialects.iter_domain.stages import CombiningStage as CombiningStage
from fusermlir.dialects.iter_domain.stages import ConstantOp as ConstantOp
from fusermlir.dialects.iter_domain.stages import CopyOp as CopyOp
from fusermlir.dialects.iter_domain.stages import IndexOp as IndexOp
from fusermlir.dialects.iter_domain.stages import KernelOp as KernelOp
from fusermlir.dialects.iter_domain.stages import LoadOp as LoadOp
from fusermlir.dialects.iter_domain.stages import LookupOp as LookupOp
from fusermlir.dialects.iter_domain.stages import MapOp as MapOp
from fusermlir.dialects.iter_domain.stages import ReduceOp as ReduceOp
from fusermlir.dialects.iter_domain.stages import ScanOp as ScanOp
from fusermlir.dialects.iter_domain.stages import SortOp as SortOp
from fusermlir.dialects.iter_domain.stages import Stage as Stage
from fusermlir.dialects.iter_domain.stages import StoreOp as StoreOp
from fusermlir.dialects.iter_domain.stages import TestOp as TestOp

FITER = Dialect(
    "fiter",
    [
        *(
            KernelOp,
            AxisOp,
            SplitOp,
            MergeOp,
            ResizeOp,
            ReverseOp,
            SwizzleOp,
            ParallelizeOp,
            NestOp,
        ),
        *(ConstantOp, IndexOp, TestOp, LookupOp, LoadOp, MapOp, CopyOp, StoreOp),
        *(ReduceOp, ScanOp, SortOp, ContractOp),
    ],
    [AxisType, NestType],
)
