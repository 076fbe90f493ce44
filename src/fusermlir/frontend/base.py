"""The core of a definition: it records a fusion, and then compiles and runs it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import ModuleOp

from fusermlir.dialects import tensor as ft
from fusermlir.errors import FusionError
from fusermlir.frontend import copying
from fusermlir.frontend.data_types import (
    DataType,
    element_type,
    optional_element_type,
)
from fusermlir.frontend.graph import Graph
from fusermlir.frontend.handles import Extent, Scalar, Tensor, Vector
from fusermlir.frontend.nvfuser.descriptors import memory_order
from fusermlir.frontend.ops import Operators
from fusermlir.frontend.recording import identifier, recorded
from fusermlir.frontend.scheduling.calls import SchedulingCalls, SchedulingRecorder
from fusermlir.index import const
from fusermlir.scalars.dtypes import DType, Kind, Number
from fusermlir.settings import Passes, Settings

if TYPE_CHECKING:
    from fusermlir.dialects.target import Target
    from fusermlir.frontend.nvfuser.watching import WatchedExecutor
    from fusermlir.runtime import Program


class _Incomplete(FusionError, NotImplementedError):
    """nvFuser raises the second."""


def flattened(inputs: Sequence[Any]) -> Sequence[Any]:
    """A vector's elements may come as one list."""
    if not isinstance(inputs, list | tuple) or not any(isinstance(x, list | tuple) for x in inputs):
        return inputs
    return [item for x in inputs for item in (x if isinstance(x, list | tuple) else (x,))]


class Definition:
    """What `FusionDefinition` is without nvFuser's other methods."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings = identifier(name), settings
        self._start()

    def _start(self) -> None:
        self._graph = Graph(self._name)
        self._recorder = SchedulingRecorder(self._graph, self)
        self._executor: WatchedExecutor | None = None
        self._execute: Callable[..., list[Any]] = self._execute_with_checks
        self._takes_lists = False
        self.ops = Operators(self._recorder)
        self.sched = self._recorder.sched = SchedulingCalls(self.ops, self._graph, self._reschedule)
        self._hand_executor: WatchedExecutor | None = None
        self._is_scheduled: bool | None = None  # None until `schedule` has run

    def __enter__(self) -> Self:
        if self._recorder.closed:
            self._recorder.definition = self._twin()  # its handles may outlive it
            self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.closed = True

    def _twin(self) -> Self:
        """It shares this recording, and keeps it if this definition is recorded afresh."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _execute=twin._execute_with_checks)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy makes the same calls again, and compiles when it is first run."""
        if (original := self._recorder.definition) is not self:  # whose handles a twin has
            return Definition._twin, (original,), self._own_attributes()
        recording = (type(self), self._name, self._settings, copying.detached(self._recorder))
        return _recorded_again, recording, self._own_attributes()

    def __copy__(self) -> Definition:
        recording = copying.detached(self._recorder)
        copy = _recorded_again(type(self), self._name, self._settings, recording)
        vars(copy).update(copying.moved(self._own_attributes(), self._recorder, copy))
        return copy

    def _own_attributes(self) -> dict[str, Any]:
        rebuilt = ("_graph", "_recorder", "ops", "sched", "_executor", "_hand_executor", "_execute")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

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

    @recorded
    def define_scalar(self, value: Number | None = None, dtype: DataType | None = None) -> Scalar:
        """A constant, or without `value` the next input: a number, by default a Double."""
        element = optional_element_type(dtype)
        if value is None:
            return self._scalar_input(element or DType.F64)
        return self.ops._convert_number(value, element)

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

    def definition(self) -> None:
        """A subclass may record its fusion here instead of in a `with` block."""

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
            with self._recorder.forgotten_on_error():
                self.sched._all_or_none(self.schedule)
            self._is_scheduled = bool(self.sched._changes)
        return self._is_scheduled

    def _by_hand(self) -> WatchedExecutor:
        from fusermlir.frontend.nvfuser.watching import WatchedExecutor

        self._has_schedule()
        if self._hand_executor is None:
            module = self.sched._tensors().scheduled_module()
            self._hand_executor = WatchedExecutor(module, **vars(self._settings))
            self._recorder.closed = True
        return self._hand_executor

    def _ready(self) -> WatchedExecutor:
        return self._by_hand() if self._has_schedule() else self._automatic()

    def _automatic(self) -> WatchedExecutor:
        if self._executor is None:
            self._use(self._new_executor())
        assert self._executor is not None
        return self._executor

    def _new_executor(self) -> WatchedExecutor:
        from fusermlir.frontend.nvfuser.watching import WatchedExecutor

        return WatchedExecutor(self._complete().module(), **vars(self._settings))

    def _run(self, executor: WatchedExecutor, inputs: Sequence[Any], device: Any) -> list[Any]:
        flat = flattened(inputs)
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
        passes: Passes | None = None,
        **settings: Any,
    ) -> Program:
        """The program for inputs like these. It needs no GPU, and reads no tensor's data.

        `passes` and the other `settings` replace the definition's own, for this program.
        """
        return self._ready().compile(flattened(inputs), target=target, passes=passes, **settings)

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs by the tensor evaluator, which runs no pass: the reference for `execute`."""
        return self._automatic().evaluate(flattened(inputs))


def _recorded_again(
    kind: type[Definition], name: str, settings: Settings, recording: copying.Recording
) -> Definition:
    definition = object.__new__(kind)
    Definition.__init__(definition, name, settings)
    copying.replay(recording, definition._recorder)
    return definition
