"""Identifiers, comments and strings made from users' text, which must stay text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from fusermlir.errors import FusionError
from fusermlir.scalars.cuda_helpers import HELPERS
from fusermlir.scalars.functions import FUNCTIONS

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
operator or or_eq private protected public register reinterpret_cast requires restrict return short
signed sizeof static static_assert static_cast struct switch template this thread_local throw true
try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor
xor_eq linux unix
"""
KEYWORDS = frozenset(_KEYWORDS.split())

# What a kernel's body may call, and so must not hide.
_SPELLINGS = " ".join(text for function in FUNCTIONS.values() for text in function.cuda.values())
_CALLED = {
    name + suffix for name in re.findall(r"(\w+)(?:\{f\})?\(", _SPELLINGS) for suffix in ("", "f")
}
_INTRINSICS = {"floor_div", "floor_mod", "mulshift", "await_previous", "grid_sync"}
_RESERVED = KEYWORDS | _CALLED | _INTRINSICS | HELPERS.keys()
_GENERATED = re.compile(
    r"(load|store|get|set|move|shift)_(bool|[iuf]\d|bf16)|cluster_(id|rank|arrive|wait|sync)"
    r"|async_(copy|wait|fill|group)|(wg)?mma_|(copy|multicast|describe)_tile|load_(turned_)?matrices"
    r"|(arrive|pin)(_|$)|signal_init|await_signal|(give_up|take)_registers|shared_address|TensorMap"
)
# What NVRTC declares by itself. Its functions of floats also exist with an `f` at the end.
_BUILT_IN_WORDS = """
abs acos acosh asin asinh assert atan atan2 atanh cbrt ceil clock clock64 copysign cos cosh cospi
cyl_bessel_i0 cyl_bessel_i1 dim3 erf erfc erfcinv erfcx erfinv exp exp10 exp2 expm1 fabs fdim
fdivide floor fma fmax fmin fmod free frexp hypot ilogb isfinite isinf isnan j0 j1 jn labs ldexp
lgamma llabs llmax llmin llrint llround log log10 log1p log2 logb lrint lround main malloc max
memcpy memset min modf nan nearbyint nextafter norm norm3d norm4d normcdf normcdfinv pow printf
rcbrt remainder remquo rhypot rint rnorm rnorm3d rnorm4d round rsqrt scalbln scalbn signbit sin
sincos sincospi sinh sinpi sqrt std tan tanh tgamma trunc ullmax ullmin umax umin y0 y1 yn blockDim
blockIdx gridDim threadIdx warpSize
"""
_BUILT_IN = re.compile(
    rf"({'|'.join(_BUILT_IN_WORDS.split())})f?|(_|va_|make_|cuda[A-Z]|atomic[A-Z]).*|.*_t|[A-Z\d_]{{2,}}"
    r"|u?(char|short|int|long|longlong|float|double)\d.*"
)


def entry_point(title: str) -> str:
    """The name of a kernel's function: its title, unless CUDA or the prelude has that name."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", title) or title in KEYWORDS:
        raise FusionError(f"the kernel's title {title!r} cannot name a CUDA function")
    taken = title in _RESERVED or _GENERATED.match(title) or _BUILT_IN.fullmatch(title)
    return f"kernel_{title}" if taken else title


class Names:
    """Hands out identifiers that hide nothing in scope."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._next: dict[str, int] = {}  # by stem, the first number that may be free
        self._claims: list[tuple[str, str, int]] = []

    def claim(self, hint: str) -> str:
        stem = _stem(hint)
        number = first = self._next.get(stem, 0)
        name = f"{stem}_{number}" if number else stem
        while name in self._taken or name in _RESERVED:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        self._next[stem] = number + 1
        self._claims.append((name, stem, first))
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Names claimed inside are free again afterwards."""
        outer = len(self._claims)
        yield
        while len(self._claims) > outer:
            name, stem, first = self._claims.pop()
            self._next[stem] = first
            self._taken.remove(name)


@lru_cache(maxsize=1 << 10)
def _stem(hint: str) -> str:
    # Lower case and no underscore in front keep clear of the compiler's macros and built-ins.
    stem = re.sub(r"[^a-z0-9]+", "_", hint.lower()).strip("_")
    return stem if stem[:1].isalpha() and not _GENERATED.match(f"{stem}_") else f"v{stem}"


def comment(text: str) -> str:
    """One line, whatever `text` holds: a backslash could join the next line to it."""
    return "// " + re.sub(r"[^ -\[\]-~]|\?(?=\?)", " ", text).rstrip()


def quoted_path(path: str) -> str:
    """For `#line`. It ends up in the PTX, whose assembler knows no escapes."""
    plain = re.sub(r'[^ -~]|["?]', "_", path.replace("\\", "/"))
    return f'"{plain}"'
