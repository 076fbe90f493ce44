"""The stage that tensor cores compute."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, var_operand_def, var_result_def

from fusermlir.dialects.attributes import Conditions, Flag, Int, Name, Names, Values
from fusermlir.dialects.iter_domain.axes import name_of
from fusermlir.dialects.iter_domain.stages import PLACEMENT, LookupOp, Stage
from fusermlir.dialects.tiles import verify_atom
from fusermlir.dialects.types import ScalarType, dtype_of


@irdl_op_definition
class ContractOp(Stage):
    """Sums `over` some axes the products of its first operand with each of the others.

    Once scheduled, its threads and last loops hold the sums as the `atom` does. Its operands are
    loads of whole tiles, and `within` is a point's row and column in those. The first may instead
    lie as another's sums do. Or it is `streamed`: they are registers that hold the atom's rows and
    columns, in any one order of the summed axes.

    If it `decays`, each step first multiplies the sums by its next operand. A step where the guard
    fails adds nothing, so its whole loop skips it. The lookups that the guard uses come last.
    `span` is how far along its columns a reader may move.

    ```mlir
    %sum = fiter.contract mma.tf32(%v, %e) over [col] in %all : f32
    ```
    """

    name = "fiter.contract"
    SYNTAX: ClassVar = (
        " $atom($inputs) over $over <<streamed $streamed>> <<decays $decays>> <<within $within>>"
        f" <<span $span>> <<if $guard>> {PLACEMENT} : $types"
    )
    atom = prop_def(Name)
    over = prop_def(Names)
    streamed = prop_def(Flag, default_value=Flag(False))
    decays = prop_def(Flag, default_value=Flag(False))
    guard = prop_def(Conditions, default_value=Conditions(()))
    within = opt_prop_def(Values)
    span = opt_prop_def(Int)
    inputs = var_operand_def(ScalarType)
    outputs = var_result_def(ScalarType)

    @property
    def lookups(self) -> Sequence[SSAValue]:
        return [value for value in self.inputs if isinstance(value.owner, LookupOp)]

    @property
    def factors(self) -> Sequence[SSAValue]:
        return self.inputs[: len(self.inputs) - len(self.lookups) - self.decays.data]

    @property
    def decay(self) -> SSAValue | None:
        return self.inputs[len(self.factors)] if self.decays.data else None

    def verify_(self) -> None:
        super().verify_()
        atom, count = verify_atom(self, self.atom.data), len(self.outputs)
        dtypes = [dtype_of(value) for value in self.factors]
        taken = dtypes in ([a, *[atom.b] * count] for a in (atom.a, atom.a.widened))
        self.expect(count and taken, f"takes one {atom.a}, and one {atom.b} for each result")
        self.expect(
            {dtype_of(value) for value in self.outputs} == {atom.sums}, f"gives {atom.sums}"
        )
        for name in self.over.data:
            self.expect(name in map(name_of, self.axes), f"{name} is not in its nest")
        self.expect(self.within is None or len(self.within.data) == 2, "lies at a row and a column")
