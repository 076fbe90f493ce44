"""Users' own pointwise functions, as rows of the same table as ours.

A name means one thing for the life of a process, so code in memory is never stale. What is kept on
disk must be keyed on each function's `template` too.
"""

import inspect
import keyword
import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from fusermlir.errors import FusionError
from fusermlir.forking import Lock
from fusermlir.scalars.cuda_helpers import HELPERS, device_function
from fusermlir.scalars.dtypes import DType
from fusermlir.scalars.functions import FUNCTIONS, Function
from fusermlir.scalars.numpy_math import Ufunc

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_OPERAND = re.compile(r"\{(0|[1-9][0-9]?)\}")
_SPELLED = {DType.F32: {"{T}": "float", "{f}": "f"}, DType.F64: {"{T}": "double", "{f}": ""}}
# What could end the expression, or hide its end: this includes C's digraphs and trigraphs.
_NO_EXPRESSION = re.compile(r"//|/\*|<%|%>|%:|<:|:>|\?\?|[^A-Za-z0-9_ +\-*/%<>=!&|^~?:.,()]")

_lock = Lock()


class _Reference:
    """A user's NumPy function, held to what a row's must do."""

    def __init__(self, name: str, function: Ufunc | None) -> None:
        self._name, self.function = name, function

    def __call__(self, *operands: Any) -> Any:
        if self.function is None:
            raise FusionError(f"{self._name} was defined without `numpy`, so it needs a GPU")
        arrays = [array.copy() for array in np.broadcast_arrays(*operands)]
        try:
            result = np.asarray(self.function(*arrays))
            if result.dtype.kind not in "biuf":
                raise TypeError(f"it gave {result.dtype}, and no real numbers")
            if result.shape not in ((), arrays[0].shape):
                raise ValueError(f"it gave shape {result.shape} for {arrays[0].shape}")
        except Exception as error:
            complaint = f"the `numpy` of {self._name} must work on whole arrays, element by element"
            raise FusionError(f"{complaint}: {type(error).__name__}: {error}") from error
        return np.broadcast_to(result, arrays[0].shape).copy()


def define(name: str, numpy: Ufunc | None, cuda: str) -> None:
    """Adds a row, unless the table has just that row already."""
    if not _NAME.fullmatch(name) or keyword.iskeyword(name):
        raise FusionError("a name is a letter and up to 63 letters, digits or _, and no keyword")
    template = " ".join(cuda.split())
    arity = _arity(template)
    if numpy is not None and not _takes(numpy, arity):
        raise FusionError(f"`cuda` has {arity} operand{'s' * (arity > 1)}, but `numpy` has not")
    with _lock:
        if (known := FUNCTIONS.get(name)) is not None:
            _agree(known, numpy, template)
            return
        calls = {dtype: _add_helper(name, template, arity, dtype) for dtype in _SPELLED}
        reference = _Reference(name, numpy)
        FUNCTIONS[name] = Function(arity, tuple(_SPELLED), reference, calls, template=template)


def _arity(template: str) -> int:
    plain = re.sub(r"\{[Tf]\}", "x", _OPERAND.sub("x", template))
    if found := _NO_EXPRESSION.search(plain):
        rule = "`cuda` must be one expression, with {0}, {1}, ..., {T} and {f} as its only fields"
        raise FusionError(f"{rule}, but it has {found[0]!r}")
    depths = list(accumulate((character == "(") - (character == ")") for character in plain))
    if depths and (min(depths) < 0 or depths[-1]):
        raise FusionError("the parentheses of `cuda` do not match")
    positions = [int(position) for position in _OPERAND.findall(template)]
    if not positions:
        raise FusionError("`cuda` has no operand: write the first as {0}")
    return max(positions) + 1


def _takes(function: Callable[..., Any], count: int) -> bool:
    if isinstance(function, np.ufunc):
        return function.nin == count
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # it has no signature to show
        pass
    return True


def _agree(known: Function, numpy: Ufunc | None, template: str) -> None:
    """A module may be loaded twice, and a cell run again."""
    reference = known.numpy
    if not isinstance(reference, _Reference):
        raise FusionError("that is a built-in function")
    if known.template != template:
        raise FusionError(f"it is already defined, as {known.template!r}; choose another name")
    if reference.function is None:
        reference.function = numpy
    elif numpy is not None and not is_same_code(reference.function, numpy):
        raise FusionError("it is already defined, with another `numpy`; choose another name")


def is_same_code(a: Callable[..., Any], b: Callable[..., Any]) -> bool:
    """Whether they are one function, or the same source that holds on to the same objects."""

    def essence(f: Any) -> tuple[object, ...]:
        held = [cell.cell_contents for cell in f.__closure__ or ()]
        held += [*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
        return f.__code__.co_code, f.__code__.co_consts, f.__code__.co_names, list(map(id, held))

    return a is b or (inspect.isfunction(a) and inspect.isfunction(b) and essence(a) == essence(b))


def _add_helper(name: str, template: str, arity: int, dtype: DType) -> str:
    """Gives its call. In a function of its own, the text sees none of a kernel's variables, and
    none of those has a capital with which to hide it."""
    helper, spelled = f"Defined_{name}_{dtype}", _SPELLED[dtype]
    text = re.sub(r"\{[Tf]\}", lambda field: spelled[field[0]], _OPERAND.sub(r"(X\1)", template))
    parameters = ", ".join(f"{spelled['{T}']} X{at}" for at in range(arity))
    HELPERS[helper] = device_function(f"{spelled['{T}']} {helper}({parameters})", f"return {text};")
    return f"{helper}({', '.join(f'{{{at}}}' for at in range(arity))})"
