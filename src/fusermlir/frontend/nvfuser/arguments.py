"""nvFuser's other and older spellings, translated into the one that the ops are written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusermlir.errors import FusionError
from fusermlir.frontend.data_types import DataType
from fusermlir.frontend.graph import MAX_RANK
from fusermlir.frontend.nvfuser.descriptors import declaration

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_REDUCTIONS = (
    "sum",
    "prod",
    "max",
    "min",
    "mean",
    "var",
    "var_mean",
    "welford",
    "argmax",
    "argmin",
)
_DIMS = {"dim": "dims", "axes": "dims", "axis": "dims", "keep_dim": "keepdim"}

_KEYWORDS: dict[str, dict[str, str]] = {
    **dict.fromkeys(_REDUCTIONS, _DIMS),
    **{name: {"dims": "dim"} for name in ("softmax", "log_softmax")},
    **{name: {"arg1": "arg"} for name in ("gather", "scatter", "take_along_axis")},
    "define_tensor": {"symbolic_sizes": "shape", "contiguous": "contiguity", "ndims": "shape"},
    "define_scalar": {"val": "value"},
    "define_vector": {"values": "size"},
    "broadcast_in_dim": {"output_shape": "shape"},
    "full": {"size": "shape", "arg": "fill_value"},
    "triu": {"input": "arg"},
    "sdpfa_bwd": {"log_sumexp": "logsumexp"},
}


def _integers(argument: object) -> bool:
    """Whether it is a list of strides or axes, and not one of flags."""
    listed = argument if isinstance(argument, Sequence) else ()
    return bool(listed) and not any(item is None or isinstance(item, bool) for item in listed)


def _from_strides(
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: DataType = DataType.Float,
    static_sizes: bool = False,
    is_cpu: bool = False,
) -> Arguments:
    return (), {**declaration(sizes, strides, static_sizes), "dtype": dtype, "is_cpu": is_cpu}


def _define_tensor(*args: Any, **kwargs: Any) -> Arguments:
    # With no axes the two lists look alike, and only a flag in fifth place tells the forms apart.
    by_position = (args[1:] and _integers(args[1])) or (args[4:] and isinstance(args[4], bool))
    if by_position or kwargs.keys() & {"sizes", "strides", "static_sizes"}:
        return _from_strides(*args, **kwargs)
    for keyword in ("contiguity", "stride_order"):
        if keyword in kwargs and kwargs[keyword] is None:
            del kwargs[keyword]
    if "shape" in kwargs:
        kwargs["shape"] = _shape(kwargs["shape"])
    if args[1:] and isinstance(args[1], DataType):
        args = (args[0], False, *args[1:])
    return (*map(_shape, args[:1]), *args[1:]), kwargs


def _shape(shape: Any) -> Any:
    """The earliest API gave only the rank."""
    if not isinstance(shape, int):
        return shape
    if not 0 <= shape <= MAX_RANK:
        raise FusionError(f"a rank must be from 0 to {MAX_RANK}, got {shape}")
    return [-1] * shape


def _define_scalar(*args: Any, **kwargs: Any) -> Arguments:
    return ((None, *args) if args and isinstance(args[0], DataType) else args), kwargs


def _reduction(*args: Any, **kwargs: Any) -> Arguments:
    if len(args) == 2 and isinstance(args[1], DataType):
        return args[:1], {**kwargs, "dtype": args[1]}
    return args, kwargs


def _without_original_shape(keyword: str) -> Callable[..., Arguments]:
    def translate(*args: Any, **kwargs: Any) -> Arguments:
        kwargs.pop("original_shape", None)
        follows = isinstance(args[2], Sequence) if len(args) > 2 else keyword in kwargs
        return (args[:1] + args[2:] if follows else args), kwargs

    return translate


def _cast(*args: Any, **kwargs: Any) -> Arguments:
    return (args[::-1] if args and isinstance(args[0], DataType) else args), kwargs


def _add_output(*args: Any, **kwargs: Any) -> Arguments:
    if len(args) == 2 and isinstance(args[1], Sequence):
        return args[:1], {**kwargs, "stride_order": args[1]}
    return args, kwargs


def _sdpfa_fwd(*args: Any, **kwargs: Any) -> Arguments:
    # Before bias and mask, three scalars came straight after the value.
    scalars = [arg for arg in args[3:5] if arg is not None and not hasattr(arg, "ndim")]
    if scalars or (len(args) == 6 and not kwargs and args[3] is None and args[4] is None):
        return (*args[:3], None, None, *args[3:]), kwargs
    return args, kwargs


_FORMS: dict[str, Callable[..., Arguments]] = {
    **dict.fromkeys(("sum", "prod", "max", "min", "mean"), _reduction),
    "define_tensor": _define_tensor,
    "define_scalar": _define_scalar,
    "cast": _cast,
    "add_output": _add_output,
    "reshape": _without_original_shape("new_shape"),
    "squeeze": _without_original_shape("dims"),
    "sdpfa_fwd": _sdpfa_fwd,
}


def respell(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The arguments of a call to `name`, as its signature has them."""
    if kwargs and name in _KEYWORDS:
        renamed = {_KEYWORDS[name].get(keyword, keyword): v for keyword, v in kwargs.items()}
        if len(renamed) < len(kwargs):
            raise TypeError(f"{name}() got one argument under two names: {', '.join(kwargs)}")
        kwargs = renamed
    return _FORMS[name](*args, **kwargs) if name in _FORMS else (args, kwargs)
