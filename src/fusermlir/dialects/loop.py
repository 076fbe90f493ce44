"""`floop`: loops, predicates and buffers. Scalar arithmetic is `fuser`'s."""

from typing import ClassVar

from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, prop_def, var_operand_def

from fusermlir.dialects import statements
from fusermlir.dialects.attributes import Dimensions, Name
from fusermlir.dialects.base import Op
from fusermlir.dialects.effects import Effects, updates
from fusermlir.dialects.hardware import BLOCK, GRID, Binding, Space
from fusermlir.dialects.host import KERNEL_NOTES, program_of
from fusermlir.dialects.scalar import verify_combiner, verify_keys
from fusermlir.dialects.types import BufferType, buffer_of, dtype_of, shape_of


@irdl_op_definition
class KernelOp(statements.LaunchedKernel):
    """A kernel as a loop nest. `mask-thread-extents` turns its hardware loops into a `launch`.

    `private` promises that no element of those buffers is touched by two threads, so that
    `insert-syncs` need not prove it.

    ```mlir
    floop.kernel fill {
      floop.for i < 128 block.x {
        %one = fuser.constant 1.0 : f32
        floop.store %one to %y[i]
      }
    }
    ```
    """

    name = "floop.kernel"
    SYNTAX: ClassVar = f" $title <<launch $launch>> {KERNEL_NOTES} $body <<private ($private)>>"
    private = var_operand_def(BufferType)

    def verify_(self) -> None:
        self.verify_body(list(program_of(self).example()))


@irdl_op_definition
class ForOp(statements.For):
    """Runs its body for `variable` from 0 up to `extent`: in turn, unrolled or on hardware.

    A serial or unrolled loop may have a start, which is not negative, and a positive step.

    ```mlir
    floop.for k < 4 unroll {
    }
    floop.for tile < n from i step 132 serial {
    }
    ```
    """

    name = "floop.for"

    def verify_(self) -> None:
        super().verify_()
        binding, outer = self.binding.data, self.parent_op()
        while binding.is_hardware and outer is not None:
            nested = isinstance(outer, ForOp) and outer.binding.data is binding
            self.expect(not nested, f"is inside another loop bound to {binding}")
            outer = outer.parent_op()


@irdl_op_definition
class IfOp(statements.If):
    """Runs one of its regions. Its results, if it `yields` any, are what that region gives.

    ```mlir
    floop.if (i >= 1, i < n) {
    }
    ```
    """

    name = "floop.if"


@irdl_op_definition
class YieldOp(statements.Yield):
    """Ends a region of a branch, with a value for each of its results.

    ```mlir
    %chosen = floop.if (i < n) yields f32 {
      %inside = floop.load %x[i, 0] : f32
      floop.yield (%inside)
    } else {
      floop.yield (%v)
    }
    ```
    """

    name = "floop.yield"


@irdl_op_definition
class LetOp(statements.Let):
    """Names an index expression.

    ```mlir
    floop.let base = i*4096
    ```
    """

    name = "floop.let"


@irdl_op_definition
class BindOp(statements.Bind):
    """Makes an integer value an index variable. The value must lie from 0 up to `extent`.

    ```mlir
    floop.bind j = %label below n
    ```
    """

    name = "floop.bind"


@irdl_op_definition
class AllocOp(statements.Alloc):
    """Unwritten registers of each thread, or shared memory of each block, `at` a byte offset.

    Shared buffers whose bytes overlap alias.

    ```mlir
    %tile = floop.alloc : f32[32, 32] shared
    ```
    """

    name = "floop.alloc"


@irdl_op_definition
class LoadOp(statements.Load):
    """Reads an element, or gives zero where the guard fails. A narrow float may be read as f32.

    ```mlir
    %v = floop.load %x[i, j] if (j < n) : f32
    ```
    """

    name = "floop.load"


@irdl_op_definition
class StoreOp(statements.Store):
    """Writes an element where the guard holds. An f32 stored as a narrow float is rounded.

    `peer` names another block of the cluster. `accumulate` adds atomically, or merges `by maximum`,
    `minimum` or `mul`; all that meet at an element must agree on which. `overlapping` allows
    several threads to write one element, of which any one wins.

    ```mlir
    floop.store %v to %y[i, j] if (j < n)
    ```
    """

    name = "floop.store"


@irdl_op_definition
class CopyOp(statements.Copy):
    """One wide access: `width` consecutive elements between memory and registers.

    Both offsets are multiples of `width`, and the address is aligned to the bytes moved. Where the
    guard fails, a load fills the registers with zeros. The registers may hold narrow floats as f32.
    Between two register buffers it moves the elements as they lie, packed or not. A packed source
    of twice the width may then be read from any offset. `accumulate`, from sm_90 on, and
    `overlapping` are as for `floop.store`.

    ```mlir
    floop.copy %x[i, j*4] to %lanes[0] width 4 if (j*4 < n)
    ```
    """

    name = "floop.copy"


@irdl_op_definition
class AsyncCopyOp(statements.AsyncCopy):
    """Starts a wide copy from global to shared memory, if the guard holds.

    It takes no registers, and is aligned as a `floop.copy` is. `insert-syncs` waits for it.

    ```mlir
    floop.async_copy %x[i, j*4] to %tile[0, j*4] width 4
    ```
    """

    name = "floop.async_copy"


@irdl_op_definition
class AsyncWaitOp(statements.AsyncWait):
    """Waits for the copies that this thread has started.

    ```mlir
    floop.async_wait
    ```
    """

    name = "floop.async_wait"


@irdl_op_definition
class BarrierOp(statements.Barrier):
    """Waits for all threads of the warp, block, cluster or grid, and orders their accesses.

    ```mlir
    floop.barrier block
    ```
    """

    name = "floop.barrier"


@irdl_op_definition
class ShuffleOp(statements.Shuffle):
    """`source` as another lane of the warp has it. All the warp's threads must take part.

    ```mlir
    %other = floop.shuffle %v xor 16
    ```
    """

    name = "floop.shuffle"


@irdl_op_definition
class FaultOp(statements.Fault):
    """Where `failed` and the guard hold, the call ends in a `FusionError`. The kernel runs on.

    ```mlir
    floop.fault %outside "an index is out of range" if (i < m)
    ```
    """

    name = "floop.fault"


class Collective(Op):
    """Merges register buffers across threads, in place and element by element.

    There is one buffer for each part of the combiner's state. Every thread takes part: one with
    nothing to add holds the identity. Where only blocks are merged, the threads along `alike` hold
    the same state, and share the work.
    """

    SYNTAX: ClassVar = " $combiner($state) over $dimensions <<alike $alike>>"
    combiner = prop_def(Name)
    dimensions = prop_def(Dimensions)
    alike = prop_def(Dimensions, default_value=Dimensions(()))
    state = var_operand_def(BufferType)

    @property
    def joins_the_grid(self) -> bool:
        return any(dimension in GRID for dimension in self.dimensions.data)

    def effects(self) -> Effects:
        return Effects(updates(*self.operands), joins=True)

    def verify_state(self, allowed: tuple[Binding, ...]) -> None:
        verify_combiner(self, self.combiner.data, [dtype_of(part) for part in self.state])
        in_registers = all(buffer_of(part).space is Space.REGISTER for part in self.state)
        self.expect(in_registers, "the state must be in registers")
        self.expect(len(set(map(shape_of, self.state))) == 1, "the state's parts differ in shape")
        for dimension in self.dimensions.data:
            self.expect(dimension in allowed, f"cannot run over {dimension}")
        if self.alike.data:
            only_blocks = set(self.dimensions.data) <= set(GRID)
            threads = set(self.alike.data) <= set(BLOCK)
            self.expect(only_blocks and threads, "only the threads of merged blocks can be alike")


@irdl_op_definition
class ReduceOp(Collective):
    """Leaves every thread with the merge over `dimensions`, the same to the bit in each.

    ```mlir
    floop.reduce sum(%total) over [block.x, cluster.x]
    ```
    """

    name = "floop.reduce"

    def verify_(self) -> None:
        self.verify_state((*BLOCK, Binding.CLUSTER_X, *GRID))


@irdl_op_definition
class ScanOp(Collective):
    """Leaves each thread with the merge of the threads before it along one dimension.

    ```mlir
    floop.scan sum(%total) over [block.x]
    ```
    """

    name = "floop.scan"

    def verify_(self) -> None:
        self.verify_state((*BLOCK, *GRID))
        self.expect(len(self.dimensions.data) <= 1, "scans along one dimension")


@irdl_op_definition
class SortOp(Collective):
    """Puts the elements of all the threads' buffers in rising order, the first thread's first.

    There is a power of two of threads, and of elements in each.

    ```mlir
    floop.sort min(%keys) over [block.x]
    ```
    """

    name = "floop.sort"

    def verify_(self) -> None:
        self.verify_state((Binding.BLOCK_X,))
        verify_keys(self, self.combiner.data, dtype_of(self.state[0]))


FLOOP = Dialect(
    "floop",
    [
        *(KernelOp, ForOp, IfOp, YieldOp, LetOp, BindOp, AllocOp, LoadOp, StoreOp, CopyOp),
        *(AsyncCopyOp, AsyncWaitOp, BarrierOp, ShuffleOp, FaultOp, ReduceOp, ScanOp, SortOp),
    ],
)
