"""`register_lowering`: users' lowerings, which are written with the public ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._library.custom_ops import CustomOpDef

from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DataType, data_type_of, label, optional_element_type
from fusermlir.frontend.graph import Graph as Builder
from fusermlir.frontend.handles import Scalar, Tensor
from fusermlir.frontend.ops import Operators
from fusermlir.frontend.recording import Recorder
from fusermlir.index import Expr, equal
from fusermlir.scalars.defined import is_same_code
from fusermlir.scalars.dtypes import Kind, Number
from fusermlir.torch.graph import Role, map_leaves
from fusermlir.torch.lower.table import REGISTERED, Lowering, built_in_lowering
from fusermlir.torch.lower.values import Result, Value, wrap

F = TypeVar("F", bound=Callable[..., Any])

_DIVISIBLE = 720720  # by every number up to 16


class LoweringError(FusionError):
    """A user's lowering is wrong. That is never a reason to leave its op to torch."""


def register_lowering(op: Any) -> Callable[[F], F]:
    """Decorates `lowering(fd, *arguments)`, by which `op` fuses in graphs compiled from now on.

    `op` is an overload such as `torch.ops.mine.f.default`, all of `torch.ops.mine.f`, or what
    `torch.library.custom_op` gives. A lowering may return NotImplemented for what it cannot take.
    """
    overloads = _overloads(op)

    def register(lowering: F) -> F:
        if not callable(lowering):
            raise TypeError(f"a lowering must be a function, got {lowering!r}")
        for overload in overloads:
            known: Any = REGISTERED.get(overload)
            if known and not is_same_code(known.build.function, lowering):
                raise FusionError(f"{overload} already has a registered lowering")
        for overload in overloads:
            role = Role.CHEAP if torch.Tag.pointwise in overload.tags else Role.COSTLY
            REGISTERED[overload] = Lowering(UsersLowering(overload, lowering), role, random=False)
        return lowering

    return register


def _overloads(op: Any) -> list[Any]:
    op = op._opoverload if isinstance(op, CustomOpDef) else op
    if isinstance(op, torch._ops.OpOverloadPacket):
        given = [getattr(op, name) for name in op]
    elif isinstance(op, torch._ops.OpOverload):
        given = [op]
    else:
        raise TypeError(f"register_lowering takes an op of torch.ops or a custom op, got {op!r}")
    usable = [overload for overload in given if not _obstacle(overload)]
    if not usable:
        raise FusionError(f"{given[0]} cannot have a lowering: {_obstacle(given[0])}")
    return usable


def _obstacle(op: Any) -> str | None:
    schema = op._schema
    if schema.is_mutable or op.is_view:
        return "it changes or views an argument, and a lowering only computes new tensors"
    if not schema.returns or any("Tensor" not in str(result.type) for result in schema.returns):
        return "it must return tensors"
    if torch._C._dispatch_has_kernel(op.name()) and op._can_decompose():
        return "torch takes it apart before a backend sees it"
    return None


class _Definition:
    """The `fd` of a lowering. Its inputs and outputs are the op's, so it has only ops."""

    def __init__(self, builder: Builder) -> None:
        self.ops = Operators(Recorder(builder, self))

    def define_scalar(self, value: Number, dtype: DataType | None = None) -> Scalar:
        return self.ops._convert_number(value, optional_element_type(dtype))


@dataclass(frozen=True)
class UsersLowering:
    op: Any
    function: Callable[..., Any]

    def __call__(self, results: Sequence[Result], /, *args: Any, **kwargs: Any) -> Any:
        """Unlike our own lowerings, it is told of all the op's results."""
        builder = results[0].builder
        fd, updates, location = _Definition(builder), len(builder.updated), builder.location
        handles = map_leaves((args, kwargs), Value | Expr | torch.dtype, lambda x: _public(fd, x))
        try:
            returned = self._call(fd, *handles)
            if returned is not NotImplemented:
                if len(builder.updated) > updates:
                    raise FusionError("it may not update a tensor in place")
                values = _checked(fd, returned, results)
                return values if self._gives_several() else values[0]
        except Exception as error:
            cause = error if isinstance(error, FusionError) else f"{type(error).__name__}: {error}"
            raise LoweringError(f"the lowering of {self.op} failed: {cause}") from error
        finally:
            fd.ops._recorder.closed, builder.location = True, location
        ours = built_in_lowering(self.op)
        if ours is None or ours.random or _has_complex(results, args):
            raise FusionError("its registered lowering declines it")
        return ours.build(results[0], *args, **kwargs)

    def _gives_several(self) -> bool:
        return [str(result.type) for result in self.op._schema.returns] != ["Tensor"]

    def _call(self, fd: _Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A trace leaves out the defaults. They are passed if the lowering has room for them."""
        positional, named = list(args), dict(kwargs)
        for argument in self.op._schema.arguments[len(args) :]:
            value = named.pop(argument.name, argument.default_value)
            if argument.kwarg_only:
                named[argument.name] = value
            else:
                positional.append(value)
        try:
            inspect.signature(self.function).bind(fd, *positional, **named)
        except TypeError:
            return self.function(fd, *args, **kwargs)
        return self.function(fd, *positional, **named)


def _has_complex(results: Sequence[Result], args: Sequence[Any]) -> bool:
    tensors: list[Result | Value] = list(results)
    map_leaves(args, Value, tensors.append)
    return any(x.dtype.kind is Kind.COMPLEX for x in tensors)


def _public(fd: _Definition, argument: Value | Expr | torch.dtype) -> Any:
    ops = fd.ops
    if isinstance(argument, torch.dtype):
        return data_type_of(argument)
    if isinstance(argument, Expr):
        ops._graph.declare(argument, signed=True)
        return ops._size(argument)
    if argument.is_number:
        return Scalar(ops, argument.dtype, value=argument.ssa)
    for extent in argument.shape:
        ops._graph.declare(extent, signed=not extent.name)
    return Tensor(ops, argument.rounded().ssa)


def _checked(fd: _Definition, returned: Any, results: Sequence[Result]) -> list[Value]:
    tensors = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(tensors) != len(results):
        raise FusionError(f"it gave {len(tensors)} results, but the op gives {len(results)}")
    return [_conformed(fd.ops._tensor(x), out) for x, out in zip(tensors, results, strict=True)]


def _conformed(x: Tensor, out: Result) -> Value:
    """Float will do for a narrow float, as the public ops compute in that."""
    builder = out.builder
    if x._dtype not in (out.dtype, out.dtype.widened):
        raise FusionError(f"it gave dtype {label(x._dtype)}, but the op gives {label(out.dtype)}")
    if x.ndim != out.rank or any(map(_plainly_differ, x._shape, out.shape)):
        raise FusionError(f"it gave shape {list(x._shape)}, but the op gives {list(out.shape)}")
    for have, need in zip(x._shape, out.shape, strict=True):
        builder.declare(need, signed=True)
        builder.require(equal(have, need), "a lowering gave extent {}, not {}", have, need)
    return wrap(builder, builder.corner(x._value, out.shape))


def _plainly_differ(a: Expr, b: Expr) -> bool:
    """Torch may know what we do not, such as that a size is even. Each call checks the rest."""
    names = sorted(a.variables | b.variables)
    sizes = {name: _DIVISIBLE * (2 * at + 1) for at, name in enumerate(names)}
    return bool(a.evaluate(sizes) != b.evaluate(sizes))
