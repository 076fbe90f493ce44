"""`ftensor`: what to compute, as whole-tensor ops with static or symbolic extents."""

from xdsl.ir import Dialect

from fusermlir.dialects.tensor.base import Requirement as Requirement
from fusermlir.dialects.tensor.base import TensorOp as TensorOp
from fusermlir.dialects.tensor.boundary import CutOp as CutOp
from fusermlir.dialects.tensor.boundary import InputOp as InputOp
from fusermlir.dialects.tensor.boundary import LibraryOp as LibraryOp
from fusermlir.dialects.tensor.boundary import OutputOp as OutputOp
from fusermlir.dialects.tensor.boundary import ReadOp as ReadOp
from fusermlir.dialects.tensor.boundary import ReinterpretOp as ReinterpretOp
from fusermlir.dialects.tensor.boundary import RequireOp as RequireOp
from fusermlir.dialects.tensor.boundary import SegmentOp as SegmentOp
from fusermlir.dialects.tensor.boundary import SizeOp as SizeOp
from fusermlir.dialects.tensor.boundary import UpdateOp as UpdateOp
from fusermlir.dialects.tensor.boundary import WriteOp as WriteOp
from fusermlir.dialects.tensor.compute import ConstantOp as ConstantOp
from fusermlir.dialects.tensor.compute import GatherOp as GatherOp
from fusermlir.dialects.tensor.compute import IndexOp as IndexOp
from fusermlir.dialects.tensor.compute import MapOp as MapOp
from fusermlir.dialects.tensor.compute import ReduceOp as ReduceOp
from fusermlir.dialects.tensor.compute import ScanOp as ScanOp
from fusermlir.dialects.tensor.compute import ScatterOp as ScatterOp
from fusermlir.dialects.tensor.compute import SortOp as SortOp
from fusermlir.dialects.tensor.compute import coordinate as coordinate
from fusermlir.dialects.tensor.contraction import ChainOp as ChainOp
from fusermlir.dialects.tensor.contraction import ContractOp as ContractOp
from fusermlir.dialects.tensor.contraction import DotOp as DotOp
from fusermlir.dialects.tensor.movement import BroadcastOp as BroadcastOp
from fusermlir.dialects.tensor.movement import CatOp as CatOp
from fusermlir.dialects.tensor.movement import PadOp as PadOp
from fusermlir.dialects.tensor.movement import PermuteOp as PermuteOp
from fusermlir.dialects.tensor.movement import RemapOp as RemapOp
from fusermlir.dialects.tensor.movement import ReshapeOp as ReshapeOp
from fusermlir.dialects.tensor.movement import SliceOp as SliceOp
from fusermlir.dialects.tensor.movement import SqueezeOp as SqueezeOp
from fusermlir.dialects.tensor.movement import ViewOp as ViewOp
from fusermlir.dialects.types import TensorType

FTENSOR = Dialect(
    "ftensor",
    [
        *(InputOp, OutputOp, UpdateOp, RequireOp, SizeOp, LibraryOp, ReinterpretOp, CutOp),
        *(ConstantOp, IndexOp, MapOp, ReduceOp, ScanOp, SortOp, GatherOp, ScatterOp),
        *(ContractOp, DotOp, ChainOp),
        *(BroadcastOp, SqueezeOp, ReshapeOp, PermuteOp, SliceOp, RemapOp, PadOp, CatOp),
        *(SegmentOp, ReadOp, WriteOp),
    ],
    [TensorType],
)
