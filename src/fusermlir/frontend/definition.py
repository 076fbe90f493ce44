"""`FusionDefinition`: record a fusion, then run it."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import (
    DataType,
    data_type_of,
    element_type,
    optional_element_type,
)
from fusermlir.frontend.descriptors import declaration, memory_order
from fusermlir.frontend.graph import Graph
from fusermlir.frontend.handles import Extent, Scalar, Tensor, Vector
from fusermlir.frontend.legacy.caches import FusionCache
from fusermlir.frontend.legacy.methods import Fusion, NvFuserMethods
from fusermlir.frontend.ops import Operators
from fusermlir.frontend.recording import identifier, recorded
from fusermlir.frontend.scheduling.calls import SchedulingCalls, SchedulingRecorder
from fusermlir.index import const
from fusermlir.scalars.dtypes import DType, Kind, Number

if TYPE_CHECKING:
    from fusermlir.dialects.target import Target
    from fusermlir.frontend.execution import WatchedExecutor
    from fusermlir.runtime import Program


class _Incomplete(FusionError, NotImplementedError):
    """nvFuser raises the second."""


def _flattened(inputs: Sequence[Any]) -> Sequence[Any]:
    """A vector's elements may come as one list."""
    if not isinstance(inputs, list | tuple) or not any(isinstance(x, list | tuple) for x in inputs):
        return inputs
    return [item for x in inputs for item in (x if isinstance(x, list | tuple) else (x,))]


class FusionDefinition(NvFuserMethods):
    """Records a fusion in a `with` block, and compiles it for the inputs that it is run on.

        with FusionDefinition() as fd:
            x = fd.define_tensor(shape=[-1, -1], dtype=DataType.Float)
            fd.add_output(fd.ops.sum(fd.ops.exp(x), dims=[1]))
        (totals,) = fd.execute([array])

    Inputs are positional, in the order defined. `name` names the program and its kernels.
    `fusion` and `max_length` are there for nvFuser's programs.
    """

    def __init__(
        self, fusion: Fusion | None = None, max_length: int | None = None, *, name: str = "fusion"
    ) -> None:
        if not isinstance(fusion, Fusion | None):
            raise TypeError(f"expected a Fusion or nothing, got {fusion!r}")
        self._name = identifier(name)
        self._fusion = fusion or Fusion()
        self._fusion._recorded = self
        self._start()

    def _start(self) -> None:
        self._graph = Graph(self._name)
        self._recorder = SchedulingRecorder(self._graph)
        self._executor: WatchedExecutor | None = None
        self._execute: Callable[..., list[Any]] = self._execute_with_checks
        self._takes_lists = False
        self.ops = Operators(self._recorder)
        self.sched = self._recorder.sched = SchedulingCalls(self.ops, self._graph, self._reschedule)
        self._hand_executor: WatchedExecutor | None = None
        self._is_scheduled: bool | None = None  # None until `schedule` has run

    def __enter__(self) -> Self:
        if self._recorder.closed:
            self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.closed = True

    @recorded
    def define_tensor(
        self,
        shape: Sequence[int],
        contiguity: Sequence[bool | None] | bool = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> Tensor:
        """The next input. An extent of -1 is bound on each call.

        Code is compiled for the strides that really arrive, so `contiguity` and `stride_order` are
        never relied on. With `is_cpu` the input is a 0-d host tensor, passed by value.
        """
        graph, sizes = self._graph, [operator.index(size) for size in shape]
        rank = len(sizes)
        if any(size < -1 for size in sizes):
            raise FusionError(f"an extent must be -1 or more, got {sizes}")
        if is_cpu and sizes:
            raise FusionError(f"only a 0-d tensor may be is_cpu, got shape {sizes}")
        order = memory_order(stride_order, rank) if len(stride_order) else range(rank)
        flags = [contiguity] * rank if isinstance(contiguity, bool) else list(contiguity)
        if any(flag not in (True, False, None) for flag in flags):
            raise TypeError(f"a contiguity flag must be True, False or None, got {flags}")
        if len(flags) != rank:
            raise FusionError(f"shape {sizes} needs {rank} contiguity flags, got {flags}")
        element = element_type(dtype)
        extents = tuple(graph.symbol() if size == -1 else const(size) for size in sizes)
        value = graph.input(element, extents, scalar=True if is_cpu else None)
        graph.host_tensors += [value] * is_cpu
        graph.expanded_axes[value] = [a for a, f in zip(order, flags, strict=True) if f is None]
        return Tensor(self.ops, value)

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
    def define_scalar(self, value: Number | None = None, dtype: DataType | None = None) -> Scalar:
        """A constant, or without `value` the next input: a number, by default a Double."""
        element = optional_element_type(dtype)
        if value is None:
            return self._scalar_input(element or DType.F64)
        given = self.ops._scalar(value)
        if given._constant is None:
            raise TypeError(f"expected a number, got {value!r}")
        return self.ops._constant(given._constant, element or given._dtype)

    def _scalar_input(self, dtype: DType) -> Scalar:
        expr = self._graph.symbol(signed=True) if dtype.kind is Kind.INTEGER else None
        value = self._graph.input(dtype, (), scalar=True, equals=expr)
        return Scalar(self.ops, dtype, value=value, expr=expr)

    @recorded
    def define_vector(self, size: int | Sequence[Extent], dtype: DataType = DataType.Int) -> Vector:
        """The next `size` inputs, all integers; or a vector of the given integers."""
        if element_type(dtype) is not DType.I64:
            raise FusionError(f"a vector holds Int, not {dtype}")
        if isinstance(size, Sequence):
            return Vector(map(self.ops._size, self.ops._exprs(size)))
        if size < 0:
            raise FusionError(f"a vector cannot have size {size}")
        self._takes_lists = True
        return Vector(self._scalar_input(DType.I64) for _ in range(size))

    @recorded
    def add_output(
        self,
        output: Tensor,
        alias_input: Tensor | None = None,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Returns `output`; or, with `alias_input`, writes it into that input instead."""
        if isinstance(output, Scalar):
            raise FusionError(f"only a Tensor can be an output, got {output}; use ops.full")
        x = self.ops._tensor(output)
        if alias_input is not None:
            if stride_order is not None:
                raise FusionError("an output that replaces an input keeps that input's layout")
            self._graph.update(self.ops._tensor(alias_input)._value, x._value)
            return
        order = memory_order(stride_order, x.ndim) if stride_order else x._order
        self._graph.emit(ft.OutputOp, (x._value,), order=order)
        self._graph.outputs.append(x._value)

    def _defined(self) -> Graph:
        if not self._recorder.calls and not self._recorder.closed:
            try:
                self.definition()
            except BaseException:
                self._start()  # or the next call would run the half that was recorded
                raise
        return self._graph

    def module(self) -> ModuleOp:
        """The fusion in the tensor dialect, before anything is known of its arguments."""
        return self._defined().module()

    def _complete(self) -> Graph:
        graph = self._defined()
        if not graph.outputs and not graph.updated:
            raise _Incomplete("the fusion has no outputs: call add_output in its definition")
        return graph

    def _frozen(self) -> FusionDefinition:
        """A twin with an executor, which stays as it is if this definition is recorded afresh."""
        from fusermlir.frontend.execution import WatchedExecutor

        graph, twin = self._complete(), copy.copy(self)
        twin._is_scheduled = False  # others may share it, and they have not this schedule
        twin._use(self._executor or WatchedExecutor(graph.module()))
        return twin

    def _use(self, executor: WatchedExecutor) -> None:
        self._recorder.closed = True
        self._executor = executor
        self._execute = self._execute_with_checks

    def schedule(self) -> None:
        """A subclass may schedule its fusion here, by calls on `self.sched`."""

    def _reschedule(self) -> None:
        self._hand_executor, self._execute = None, self._execute_with_checks
        if self._is_scheduled is not None:
            self._is_scheduled = True

    def _has_schedule(self) -> bool:
        if self._is_scheduled is None:
            self._complete()
            self.sched._all_or_none(self.schedule)
            self._is_scheduled = bool(self.sched._changes)
        return self._is_scheduled

    def _by_hand(self) -> WatchedExecutor:
        from fusermlir.frontend.scheduling.executor import HandExecutor

        self._has_schedule()
        if self._hand_executor is None:
            self._hand_executor = HandExecutor(self.sched._tensors())
            self._recorder.closed = True
        return self._hand_executor

    def _ready(self) -> WatchedExecutor:
        return self._by_hand() if self._has_schedule() else self._automatic()

    def _automatic(self) -> WatchedExecutor:
        if self._executor is None:
            cache = FusionCache.current
            twin = cache.cache_compile(self.fusion)._definition if cache else self._frozen()
            self._use(twin._automatic())
        assert self._executor is not None
        return self._executor

    def execute(self, inputs: Sequence[Any], *, device: Any = None, **options: Any) -> list[Any]:
        """The outputs, as arrays of the inputs' own kind. `options` are nvFuser's.

        `device` is "sim" for the simulator, or the GPU on which host arrays are to run. A hand
        schedule is followed, unless `override_user_schedule` is true.
        """
        if options:
            self._apply_options(_flattened(inputs), **options)
            if options.get("override_user_schedule"):
                return self._run(self._automatic(), inputs, device)
        return self._execute(inputs, device=device)

    def manual_execute(
        self, inputs: Sequence[Any], heuristic_params: None = None, *, device: Any = None
    ) -> list[Any]:
        """Runs the fusion just as it is scheduled. What has no schedule runs in one thread."""
        if heuristic_params is not None:
            raise FusionError("heuristic_params is not supported: the schedule gives the launch")
        return self._run(self._by_hand(), inputs, device)

    def _run(self, executor: WatchedExecutor, inputs: Sequence[Any], device: Any) -> list[Any]:
        flat = _flattened(inputs)
        self._takes_lists |= flat is not inputs
        if isinstance(flat, list | tuple) and any(getattr(x, "is_cuda", False) for x in flat):
            self._graph.refuse_host_outputs()
        return executor.execute(flat, device=device)

    def _execute_with_checks(self, inputs: Sequence[Any], *, device: Any) -> list[Any]:
        """The first call's way. Later ones go straight to the executor, if they can."""
        executor = self._ready()
        outputs = self._run(executor, inputs, device)
        if not self._takes_lists:
            self._execute = executor.execute
        return outputs

    def compile(
        self,
        inputs: Sequence[Any],
        *,
        target: str | Target | None = None,
        passes: Sequence[ModulePass] | None = None,
    ) -> Program:
        """The program for inputs like these. It needs no GPU, and reads no tensor's data."""
        return self._ready().compile(_flattened(inputs), target=target, passes=passes)

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs by the tensor evaluator, which runs no pass: the reference for `execute`."""
        return self._automatic().evaluate(_flattened(inputs))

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
        from fusermlir.frontend import validation

        inputs, graph = _flattened(inputs), self._defined()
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
        from fusermlir.frontend.script import repro_script

        self._defined()
        return repro_script(self._recorder.calls, None if inputs is None else _flattened(inputs))

    def __repr__(self) -> str:
        """Python source, whose `nvfuser_fusion(fd)` records this fusion again."""
        from fusermlir.frontend.script import definition_source

        self._defined()
        return definition_source(self._recorder.calls)
