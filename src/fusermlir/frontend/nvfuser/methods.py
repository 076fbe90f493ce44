"""The methods of nvFuser's definitions that are spelled with ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend.base import Definition, flattened
from fusermlir.frontend.data_types import data_type_of
from fusermlir.frontend.handles import Handle, Scalar, Tensor
from fusermlir.frontend.nvfuser.descriptors import declaration, memory_order
from fusermlir.frontend.nvfuser.values import values_in
from fusermlir.frontend.ops import Operators
from fusermlir.frontend.recording import recorded
from fusermlir.index import const

if TYPE_CHECKING:
    from fusermlir.frontend.nvfuser.heuristics import ForceScheduler, HeuristicParams
    from fusermlir.frontend.nvfuser.watching import WatchedExecutor
    from fusermlir.runtime import Program

# They choose among nvFuser's schedulers and reports, and change no result.
_IGNORED_OPTIONS = (
    *("_enable_options", "_disable_options", "override_user_schedule", "capture_debug_output"),
    "profile",
)
_EXAMPLE_SIZE = 32  # two axes this long still fit one block


class Fusion:
    """What a definition recorded. The earliest API made it first: `FusionDefinition(Fusion())`."""

    def __init__(self, definition: NvFuserDefinition | None = None) -> None:
        self._recorded = definition

    @property
    def _definition(self) -> NvFuserDefinition:
        if self._recorded is None:
            raise FusionError("this Fusion is empty: record it with FusionDefinition(fusion)")
        return self._recorded

    def execute(self, inputs: Sequence[Any], **options: Any) -> list[Any]:
        return self._definition.execute(inputs, **options)

    def vals(self) -> list[Any]:
        """Each tensor and scalar that a call has given."""
        self._definition._defined()
        given = values_in(call.result for call in self._definition._recorder.calls)
        return list({id(value): value for value in given}.values())

    def inputs(self) -> list[Any]:
        first = {getattr(value, "_value", None): value for value in reversed(self.vals())}
        return [first[value] for value in self._definition._graph.inputs]

    def outputs(self) -> list[Any]:
        first = {value._value: value for value in reversed(self.vals()) if value.is_tensor()}
        return [first[value] for value in self._definition._graph.outputs]

    def print_kernel(self) -> str:
        """The CUDA that `manual_execute` last ran, or before that the CUDA for example sizes."""
        from fusermlir.runtime import load

        executor = self._definition._manual()
        if executor._last is not None:
            return executor.last_program().cuda
        program = executor._program.clone()
        program.set(sizes=tuple((name, const(_EXAMPLE_SIZE)) for name in program.example()))
        try:
            return load(ModuleOp([program]), **vars(executor._given)).cuda
        except FusionError as error:
            raise FusionError(
                f"print_kernel took {_EXAMPLE_SIZE} for each size, as nothing has run yet: {error}"
            ) from error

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


class KernelExecutor:
    """Runs a fusion as `manual_execute` does: `fd.ke`."""

    def __init__(self, *ids: int, **named_ids: int) -> None:
        self._compiled: tuple[NvFuserDefinition, WatchedExecutor, Program] | None = None

    def compile(self, fusion: Fusion, args: Sequence[Any] = ()) -> None:
        executor = fusion._definition._manual()
        self._compiled = fusion._definition, executor, executor.compile(flattened(args))

    def is_compiled(self) -> bool:
        return self._compiled is not None

    def _parts(self) -> tuple[NvFuserDefinition, WatchedExecutor, Program]:
        if self._compiled is None:
            raise FusionError("this KernelExecutor has no fusion: call compile first")
        return self._compiled

    def run(self, args: Sequence[Any], *, device: Any = None) -> list[Any]:
        """Other sizes or layouts than those compiled for are compiled when they come."""
        definition, executor, _ = self._parts()
        return definition._run(executor, args, device)

    def is_programmatic_dependent_launch_enabled(self) -> bool:
        """Whether a kernel is set up while the one before it ends."""
        program = self._parts()[2]
        launches = program._compilation.plan.launches
        return program.target.overlaps_launches and any(launch.early for launch in launches)


class NvFuserDefinition(Definition):
    """The getters' flags choose parts of nvFuser's own listings, and are ignored."""

    _repro_script: str | None = None

    def _start(self) -> None:
        super()._start()
        self._heuristics: HeuristicParams | None = None  # from `schedule.schedule`
        self._forced: dict[ForceScheduler, WatchedExecutor] = {}
        self._last_manual: WatchedExecutor | None = None

    def _own_attributes(self) -> dict[str, Any]:
        own = super()._own_attributes()
        return {name: own[name] for name in own if name not in ("_forced", "_last_manual")}

    @property
    def ke(self) -> KernelExecutor:
        if self._last_manual is None:
            raise AttributeError("a definition has no `ke` until `manual_execute` has run")
        ke = KernelExecutor()
        ke._compiled = self, self._last_manual, self._last_manual.last_program()
        return ke

    @property
    def Ops(self) -> Operators:
        return self.ops

    @property
    def fusion(self) -> Fusion:
        return Fusion(self)

    @property
    def fec(self) -> FusionExecutorCache:
        if self._executor is None:
            raise AttributeError("a definition has no `fec` until it is first run or given one")
        return FusionExecutorCache(self.fusion)

    @fec.setter
    def fec(self, cache: FusionExecutorCache) -> None:
        self._use(cache._definition._ready())

    def from_pytorch(self, tensor: Any, static_sizes: bool = False, **naming: str) -> Tensor:
        """The next input, declared like `tensor`. Extents other than 1 become -1 unless static."""
        if not hasattr(tensor, "stride"):
            raise TypeError(f"expected a torch tensor, got a {type(tensor).__name__}")
        return self.define_tensor(
            **declaration(tensor.shape, tensor.stride(), static_sizes),
            dtype=data_type_of(tensor.dtype),
            is_cpu=tensor.is_cpu and tensor.ndim == 0,
            **naming,
        )

    @recorded
    def add_input(self, handle: Handle) -> None:
        """Makes an input the next argument, ahead of those that have not been added."""
        graph, value = self._graph, getattr(handle, "_value", None)
        if value is None or value not in graph.inputs:
            raise FusionError(f"{handle} was not defined as an input of this fusion")
        graph.place_next(value)

    @recorded
    def set_stride_order(self, tensor: Tensor, stride_order: Sequence[int]) -> None:
        """`ops.stride_order` without the copy, also for a tensor that is already an output."""
        x = self.ops._tensor(tensor)
        x._order = memory_order(stride_order, x.ndim)
        for use in x._value.uses:
            if isinstance(use.operation, ft.OutputOp):
                use.operation.set(order=x._order)

    def define_constant(self, *args: Any, **kwargs: Any) -> Scalar:
        return self.define_scalar(*args, **kwargs)

    def execute(self, inputs: Sequence[Any], *, device: Any = None, **options: Any) -> list[Any]:
        """The outputs, as arrays of the inputs' own kind. `options` are nvFuser's.

        `device` is "sim" for the simulator, or the GPU on which host arrays are to run. A hand
        schedule is followed, unless `override_user_schedule` is true.
        """
        if options:
            self._apply_options(inputs, **options)
            if options.get("override_user_schedule"):
                return self._run(self._automatic(), inputs, device)
        return self._execute(inputs, device=device)

    def manual_execute(
        self,
        inputs: Sequence[Any],
        heuristic_params: HeuristicParams | None = None,
        *,
        device: Any = None,
    ) -> list[Any]:
        """Runs the fusion just as it is scheduled. What has no schedule runs in one thread."""
        outputs = self._run(executor := self._manual(heuristic_params), inputs, device)
        self._last_manual = executor
        return outputs

    def _manual(self, params: HeuristicParams | None = None) -> WatchedExecutor:
        if (params := self._heuristics if params is None else params) is None:
            return self._by_hand()
        if self._has_schedule():
            raise FusionError("heuristic_params are for a fusion that is not scheduled by hand")
        return self._by_heuristics(params)

    def _by_heuristics(self, params: HeuristicParams) -> WatchedExecutor:
        from fusermlir.frontend.nvfuser.watching import WatchedExecutor

        if not hasattr(params, "_as_pass"):
            raise FusionError(f"heuristic_params must come from compute_heuristics, got {params!r}")
        if (forced := params._as_pass()) not in self._forced:
            passes = forced.before_others(self._settings.passes_for())
            settings = vars(self._settings) | {"passes": passes}
            self._forced[forced] = WatchedExecutor(self._complete().module(), **settings)
            self._recorder.closed = True
        return self._forced[forced]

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
            self._repro_script = self.repro_script_for(inputs)
        if print_repro:
            print(self.repro_script_for(inputs))

    def validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[Any] | None = None, **options: Any
    ) -> list[Any]:
        """Executes, and raises `FusionError` unless the outputs match, by default, `evaluate`'s."""
        return self._validate(self.execute, inputs, reference_outputs, options)

    def manual_validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[Any] | None = None, **options: Any
    ) -> list[Any]:
        """`validate`, for `manual_execute`."""
        return self._validate(self.manual_execute, inputs, reference_outputs, options)

    def _validate(
        self,
        execute: Callable[..., list[Any]],
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any] | None,
        options: dict[str, Any],
    ) -> list[Any]:
        from fusermlir.frontend.nvfuser import validation

        inputs, graph = flattened(inputs), self._defined()
        tolerances = validation.tolerances(graph.module(), inputs)
        if reference_outputs is not None and len(reference_outputs):
            outputs = execute(inputs, **options)
            validation.compare(outputs, reference_outputs, *tolerances)
            return outputs
        updated = [graph.inputs.index(value) for value in graph.updated]
        copies = [validation.copied(x) if at in updated else x for at, x in enumerate(inputs)]
        with validation.random_state_kept(inputs):
            references = self._automatic().evaluate(copies, device=options.get("device"))
        outputs = execute(inputs, **options)
        found, wanted = ([arrays[at] for at in updated] for arrays in (inputs, copies))
        validation.compare(outputs + found, references + wanted, *tolerances)
        return outputs

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that defines the fusion, and runs it on random inputs laid out like these."""
        from fusermlir.frontend.nvfuser.script import repro_script

        self._defined()
        return repro_script(self._recorder.calls, None if inputs is None else flattened(inputs))

    def __repr__(self) -> str:
        """Python source, whose `nvfuser_fusion(fd)` records this fusion again."""
        from fusermlir.frontend.nvfuser.script import definition_source

        self._defined()
        return definition_source(self._recorder.calls)

    def last_repro_script(self) -> str:
        if self._repro_script is None:
            raise FusionError("no inputs were saved: call execute with save_repro_inputs=True")
        return self._repro_script

    def fusion_ir(self) -> str:
        return f"{self.module()}\n"

    def _program(
        self, inputs: Sequence[Any] | None, override_user_schedule: bool = False
    ) -> Program:
        """For these inputs, or without any the one that ran last."""
        executor = self._automatic() if override_user_schedule else self._ready()
        return executor.last_program() if inputs is None else executor.compile(flattened(inputs))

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
