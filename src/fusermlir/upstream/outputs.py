"""One output of a `linalg` op: how the loops meet it, and reducing a value into its shape."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import BlockArgument, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineMap

from fusermlir.dialects.types import shape_of
from fusermlir.index import ONE, ZERO, equal
from fusermlir.upstream.reading import permuted
from fusermlir.upstream.scope import Scope
from fusermlir.upstream.types import Unsupported


class Output:
    """`carried` is the region's argument for it, and `yielded` what the region gives it."""

    def __init__(
        self,
        scope: Scope,
        initial: SSAValue,
        indexing: AffineMap,
        carried: BlockArgument | None,
        yielded: SSAValue,
    ) -> None:
        self._build, self.loops = scope.build, scope.loops or ()
        self.initial, self.carried, self.yielded = initial, carried, yielded
        self.along: dict[int, int] = {}  # for an axis, its loop
        for axis, index in enumerate(indexing.results):
            if isinstance(index, AffineDimExpr) and index.position not in self.along.values():
                self.along[axis] = index.position
            elif index == AffineConstantExpr(0):
                extent = shape_of(initial)[axis]
                complaint = f"axis {axis} of an output is written only at 0, but has extent {{}}"
                scope.require(equal(extent, 1), complaint, extent)
            else:
                raise Unsupported(f"an output's map may hold only 0 and distinct loops: {indexing}")
        self.kept = sorted(self.along.values())
        self.reduced = [loop for loop in range(len(self.loops)) if loop not in self.kept]

    @property
    def accumulates(self) -> bool:
        """Whether the region may meet one element of it more than once."""
        return any(self.loops[loop] is not ONE for loop in self.reduced)

    def reduce(self, combiner: str, *state: SSAValue) -> Sequence[SSAValue]:
        """Values over all the loops, merged into values over those that are kept."""
        first = self._build.stretch(state[0], self.loops)
        return self._build.reduce(combiner, [first, *state[1:]], self.reduced)

    def spread(self, merged: SSAValue) -> SSAValue:
        """A value over the loops that are kept, as one over all the loops."""
        shape = tuple(n if loop in self.kept else ONE for loop, n in enumerate(self.loops))
        return self._build.broadcast(merged, self.kept, shape)

    def placed(self, merged: SSAValue) -> SSAValue:
        """A value over the loops that are kept, laid out as the output is."""
        build, order = self._build, [self.kept.index(loop) for loop in self.along.values()]
        merged = build.stretch(merged, tuple(self.loops[loop] for loop in self.kept))
        return build.broadcast(permuted(build, merged, order), self.along, shape_of(self.initial))

    def last(self, value: SSAValue) -> SSAValue:
        """A value over all the loops, as their last iteration leaves it in the output."""
        if shape := shape_of(value):
            ends = [n - 1 if loop in self.reduced else ZERO for loop, n in enumerate(shape)]
            thin = tuple(ONE if loop in self.reduced else n for loop, n in enumerate(shape))
            value = value if thin == shape else self._build.slice(value, ends, thin)
            value = self._build.squeeze(value, self.reduced)
        return self.placed(value)
