"""`FusionDefinition`: record a fusion, then run it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fusermlir.frontend.nvfuser.caches import FusionCache
from fusermlir.frontend.nvfuser.methods import Fusion, NvFuserDefinition
from fusermlir.settings import Settings

if TYPE_CHECKING:
    from fusermlir.frontend.nvfuser.watching import WatchedExecutor


class FusionDefinition(NvFuserDefinition):
    """Records a fusion in a `with` block, and compiles it for the inputs that it is run on.

        with FusionDefinition() as fd:
            x = fd.define_tensor(shape=[-1, -1], dtype=DataType.Float)
            fd.add_output(fd.ops.sum(fd.ops.exp(x), dims=[1]))
        (totals,) = fd.execute([array])

    Inputs are positional, in the order defined. `name` names the program and its kernels.
    `settings`, such as `passes`, apply to all that is compiled for it. `fusion` and `max_length`
    are there for nvFuser's programs.
    """

    def __init__(
        self,
        fusion: Fusion | None = None,
        max_length: int | None = None,
        *,
        name: str = "fusion",
        **settings: Any,
    ) -> None:
        if not isinstance(fusion, Fusion | None):
            raise TypeError(f"expected a Fusion or nothing, got {fusion!r}")
        super().__init__(name, Settings().updated(settings))
        if fusion is not None:
            fusion._recorded = self

    def _new_executor(self) -> WatchedExecutor:
        if FusionCache.current is None:
            return super()._new_executor()
        return FusionCache.current.cache_compile(self.fusion)._definition._automatic()
