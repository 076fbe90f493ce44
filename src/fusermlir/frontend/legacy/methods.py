"""The methods of nvFuser's definitions that are another name for one of ours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from fusermlir.errors import FusionError
from fusermlir.frontend.recording import recorded

if TYPE_CHECKING:
    from fusermlir.frontend.definition import FusionDefinition
    from fusermlir.frontend.execution import WatchedExecutor
    from fusermlir.frontend.handles import Handle, Scalar
    from fusermlir.frontend.ops import Operators
    from fusermlir.runtime import Program

# They choose among nvFuser's schedulers and reports, and change no result.
_IGNORED_OPTIONS = (
    *("_enable_options", "_disable_options", "override_user_schedule", "capture_debug_output"),
    "profile",
)


class Fusion:
    """What a definition recorded. The earliest API made it first: `FusionDefinition(Fusion())`."""

    def __init__(self, definition: FusionDefinition | None = None) -> None:
        self._recorded = definition

    @property
    def _definition(self) -> FusionDefinition:
        if self._recorded is None:
            raise FusionError("this Fusion is empty: record it with FusionDefinition(fusion)")
        return self._recorded

    def execute(self, inputs: Sequence[Any], **options: Any) -> list[Any]:
        return self._definition.execute(inputs, **options)

    def print_math(self, from_outputs_only: bool = True) -> str:
        return self._definition.fusion_ir()

    def print_ir(self) -> None:
        print(self.print_math())

    print = print_ir


class FusionExecutorCache:
    """A fusion with its compiled code: `fd.fec`."""

    def __init__(self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True) -> None:
        self._definition = fusion._definition

    def fusion(self) -> Fusion:
        return self._definition.fusion

    def execute(self, inputs: Sequence[Any], **options: Any) -> list[Any]:
        return self._definition.execute(inputs, **options)

    def get_cuda_kernel(self, inputs: Sequence[Any], **options: Any) -> str:
        return self._definition.cuda_code_for(inputs)

    def get_scheduled_ir(self, inputs: Sequence[Any], **options: Any) -> str:
        return self._definition.scheduled_fusion_ir_for(inputs)

    def get_most_recent_scheduled_ir(self, **options: Any) -> str:
        return self._definition.last_scheduled_fusion_ir()


class NvFuserMethods:
    """A base of `FusionDefinition`. The getters' flags choose parts of nvFuser's own listings."""

    _fusion: Fusion
    _executor: WatchedExecutor | None
    _repro_script: str | None = None

    @property
    def _fd(self) -> FusionDefinition:
        return cast("FusionDefinition", self)

    @property
    def Ops(self) -> Operators:
        return self._fd.ops

    @property
    def fusion(self) -> Fusion:
        return Fusion(self._fd)

    @property
    def fec(self) -> FusionExecutorCache:
        if self._executor is None:
            raise AttributeError("a definition has no `fec` until it is first run or given one")
        return FusionExecutorCache(self.fusion)

    @fec.setter
    def fec(self, cache: FusionExecutorCache) -> None:
        self._fd._use(cache._definition._ready())

    def definition(self) -> None:
        """A subclass may record its fusion here instead of in a `with` block."""

    @recorded
    def add_input(self, handle: Handle) -> None:
        """Makes an input the next argument, ahead of those that have not been added."""
        graph, value = self._fd._graph, getattr(handle, "_value", None)
        if value is None or value not in graph.inputs:
            raise FusionError(f"{handle} was not defined as an input of this fusion")
        graph.place_next(value)

    def define_constant(self, *args: Any, **kwargs: Any) -> Scalar:
        return self._fd.define_scalar(*args, **kwargs)

    def _apply_options(
        self,
        inputs: Sequence[Any],
        save_repro_inputs: bool = False,
        print_repro: bool = False,
        **others: Any,
    ) -> None:
        for keyword in others:
            if keyword not in _IGNORED_OPTIONS:
                raise TypeError(f"execute() got an unexpected keyword argument {keyword!r}")
        if save_repro_inputs:
            self._repro_script = self._fd.repro_script_for(inputs)
        if print_repro:
            print(self._fd.repro_script_for(inputs))

    def last_repro_script(self) -> str:
        if self._repro_script is None:
            raise FusionError("no inputs were saved: call execute with save_repro_inputs=True")
        return self._repro_script

    def fusion_ir(self) -> str:
        return f"{self._fd.module()}\n"

    def _program(
        self, inputs: Sequence[Any] | None, override_user_schedule: bool = False
    ) -> Program:
        """For these inputs, or without any the one that ran last."""
        fd = self._fd
        if inputs is not None:
            return (fd._frozen() if override_user_schedule else fd).compile(inputs)
        return (fd._automatic() if override_user_schedule else fd._ready()).last_program()

    def cuda_code_for(
        self, inputs: Sequence[Any], intrinsic_code: bool = False, **options: bool
    ) -> str:
        return self._program(inputs, **options).cuda

    def last_cuda_code(self, intrinsic_code: bool = False, **options: bool) -> str:
        return self._program(None, **options).cuda

    def scheduled_fusion_ir_for(
        self, inputs: Sequence[Any], tensor_transforms: bool = False, **options: bool
    ) -> str:
        return self._program(inputs, **options).ir("iter")

    def last_scheduled_fusion_ir(self, tensor_transforms: bool = False, **options: bool) -> str:
        return self._program(None, **options).ir("iter")
