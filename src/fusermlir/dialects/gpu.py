"""`fgpu`: one thread's program, about one CUDA statement to an op.

Against `floop`: no loop is bound to hardware and no collective is left, indices are flat offsets,
no value is a narrow float, and no function is a composite. Expressions mention only what the kernel
binds, and are computed in its `index_bits`.
"""

from typing import ClassVar

from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, prop_def

from fusermlir.dialects import statements
from fusermlir.dialects.attributes import Assignments, Int
from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import effects_of
from fusermlir.dialects.hardware import Space
from fusermlir.dialects.host import KERNEL_NOTES
from fusermlir.dialects.types import ScalarType, buffer_of
from fusermlir.index import ZERO, Expr, maximum


@irdl_op_definition
class KernelOp(statements.LaunchedKernel):
    """A kernel ready to print. The host computes `launch` and `arguments` from the sizes.

    The kernel receives the buffers it uses, then its `arguments`. With clusters, the hardware's
    grid along x is `grid.x` times `cluster.x` blocks. A launch with an extent of 0 is skipped.

    ```mlir
    fgpu.kernel fill launch (grid.x = (m + 127) div 128, block.x = 128) arguments (m = m) {
      %one = fuser.constant 1.0 : f32
      fgpu.store %one to %y[bx*128 + tx] if (bx*128 + tx < m)
    }
    ```
    """

    name = "fgpu.kernel"
    SYNTAX: ClassVar = (
        f" $title <<launch $launch>> <<arguments $arguments>> <<index_bits $index_bits>>"
        f" {KERNEL_NOTES} $body"
    )
    arguments = prop_def(Assignments, default_value=Assignments(()))
    index_bits = prop_def(Int, default_value=Int(32))

    @property
    def starts_early(self) -> bool:
        return any(isinstance(op, AwaitPreviousOp) for op in self.block.ops)

    def shared_bytes(self) -> Expr:
        """The shared memory that a block needs, in terms of the program's sizes."""
        end = ZERO
        for op in self.body.walk():
            if isinstance(op, AllocOp) and op.offset is not None:
                buffer = buffer_of(op.result)
                end = maximum(end, op.offset.data + buffer.numel * buffer.dtype.itemsize)
        return end.substitute(dict(self.arguments.data))

    def verify_(self) -> None:
        self.expect(self.index_bits.data in (32, 64), "index_bits is 32 or 64")
        self.verify_body([name for name, _ in self.arguments.data])
        for op in self.body.walk():
            for result in op.results:
                narrow = isinstance(result.type, ScalarType) and result.type.data.is_narrow
                self.expect(not narrow, f"{op.name} gives a narrow float: run widen-floats first")


@irdl_op_definition
class ForOp(statements.For):
    """A serial or unrolled loop.

    ```mlir
    fgpu.for k < 4 unroll {
    }
    ```
    """

    name = "fgpu.for"

    def verify_(self) -> None:
        super().verify_()
        self.expect(not self.binding.data.is_hardware, "one thread's loop is not bound to hardware")


@irdl_op_definition
class IfOp(statements.If):
    """As `floop.if`.

    ```mlir
    fgpu.if (tx == 0) {
    }
    ```
    """

    name = "fgpu.if"


@irdl_op_definition
class YieldOp(statements.Yield):
    """As `floop.yield`.

    ```mlir
    %chosen = fgpu.if (tx == 0) yields f32 {
      fgpu.yield (%v)
    } else {
      %zero = fuser.constant 0.0 : f32
      fgpu.yield (%zero)
    }
    ```
    """

    name = "fgpu.yield"


@irdl_op_definition
class LetOp(statements.Let):
    """As `floop.let`.

    ```mlir
    fgpu.let base = bx*4096
    ```
    """

    name = "fgpu.let"


@irdl_op_definition
class BindOp(statements.Bind):
    """As `floop.bind`.

    ```mlir
    fgpu.bind j = %label below 50257
    ```
    """

    name = "fgpu.bind"


@irdl_op_definition
class AllocOp(statements.Alloc):
    """Registers, or shared memory at a byte offset that is a multiple of 16.

    ```mlir
    %tile = fgpu.alloc at 0 : f32[32, 32] shared
    ```
    """

    name = "fgpu.alloc"

    def verify_(self) -> None:
        super().verify_()
        placed = buffer_of(self.result).space is not Space.SHARED or self.offset is not None
        self.expect(placed, "shared memory needs an offset")


@irdl_op_definition
class LoadOp(statements.Load):
    """As `floop.load`, at a flat offset.

    ```mlir
    %v = fgpu.load %x[tx] if (tx < 100) : f32
    ```
    """

    name = "fgpu.load"
    ALWAYS_FLAT: ClassVar = True


@irdl_op_definition
class StoreOp(statements.Store):
    """As `floop.store`, at a flat offset.

    ```mlir
    fgpu.store %v to %y[tx] if (tx < 100)
    ```
    """

    name = "fgpu.store"
    ALWAYS_FLAT: ClassVar = True


@irdl_op_definition
class CopyOp(statements.Copy):
    """As `floop.copy`, at flat offsets.

    ```mlir
    fgpu.copy %x[tx*4] to %lanes[0] width 4 hint stream
    ```
    """

    name = "fgpu.copy"
    ALWAYS_FLAT: ClassVar = True


@irdl_op_definition
class AsyncCopyOp(statements.AsyncCopy):
    """As `floop.async_copy`, at flat offsets.

    ```mlir
    fgpu.async_copy %x[tx*4] to %tile[tx*4] width 4
    ```
    """

    name = "fgpu.async_copy"
    ALWAYS_FLAT: ClassVar = True


@irdl_op_definition
class AsyncWaitOp(statements.AsyncWait):
    """As `floop.async_wait`.

    ```mlir
    fgpu.async_wait
    ```
    """

    name = "fgpu.async_wait"


@irdl_op_definition
class BarrierOp(statements.Barrier):
    """As `floop.barrier`.

    ```mlir
    fgpu.barrier block
    ```
    """

    name = "fgpu.barrier"


@irdl_op_definition
class ShuffleOp(statements.Shuffle):
    """As `floop.shuffle`.

    ```mlir
    %other = fgpu.shuffle %v xor 16
    ```
    """

    name = "fgpu.shuffle"


@irdl_op_definition
class FaultOp(statements.Fault):
    """As `floop.fault`. It sets a flag in host memory, which the runtime reads without a sync.

    ```mlir
    fgpu.fault %outside "an index is out of range"
    ```
    """

    name = "fgpu.fault"


@irdl_op_definition
class ClusterArriveOp(Op):
    """Tells the cluster that this block runs. It orders no memory, and does not wait.

    ```mlir
    fgpu.cluster_arrive
    ```
    """

    name = "fgpu.cluster_arrive"
    SYNTAX: ClassVar = ""


@irdl_op_definition
class ClusterWaitOp(Op):
    """Waits until all blocks of the cluster have arrived. Before that, a peer may not exist.

    ```mlir
    fgpu.cluster_wait
    ```
    """

    name = "fgpu.cluster_wait"
    SYNTAX: ClassVar = ""


@irdl_op_definition
class AwaitPreviousOp(Op):
    """Waits for the kernel before this one. A kernel that has this op is launched while that ends.

    Until then it may read only what that kernel does not write. The kernel after it may then be
    launched in turn.

    ```mlir
    fgpu.await_previous
    ```
    """

    name = "fgpu.await_previous"
    SYNTAX: ClassVar = ""

    def verify_(self) -> None:
        self.expect(isinstance(self.parent_op(), KernelOp), "must be in no loop or branch")
        earlier = self.prev_op
        while earlier is not None:
            accesses = (access for op in earlier.walk() for access in effects_of(op).accesses)
            stores = any(access.writes and access.space is Space.GLOBAL for access in accesses)
            self.expect(not stores, "must come before every write to global memory")
            earlier = earlier.prev_op


FGPU = Dialect(
    "fgpu",
    [
        *(KernelOp, ForOp, IfOp, YieldOp, LetOp, BindOp, AllocOp, LoadOp, StoreOp, CopyOp),
        *(AsyncCopyOp, AsyncWaitOp, BarrierOp, ShuffleOp, FaultOp),
        *(ClusterArriveOp, ClusterWaitOp, AwaitPreviousOp),
    ],
)
