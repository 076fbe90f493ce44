"""Index expressions and guards in CUDA."""

from fusermlir.backend_nvptx.emitter.elements import c_type, integer_literal, tight
from fusermlir.errors import FusionError
from fusermlir.index import Atom, Condition, Expr, Guard, Relation, at_least
from fusermlir.index.expr import sum_text
from fusermlir.scalars.cuda_helpers import device_function
from fusermlir.scalars.dtypes import DType

INDEX_HELPERS = {
    "floor_div": device_function(
        "T floor_div(T a, T b)", "return a / b - (a % b != 0 && (a < 0) != (b < 0));", "class T"
    ),
    "floor_mod": device_function(
        "T floor_mod(T a, T b)", "return a - floor_div(a, b) * b;", "class T"
    ),
    "mulshift": device_function(
        "int mulshift(u32 x, u32 magic, int shift)", "return (u64)x * magic >> shift;"
    ),
}


class Indices:
    """Prints expressions whose variables all have the kernel's index type."""

    def __init__(self, bits: int) -> None:
        self.dtype = DType.I64 if bits == 64 else DType.I32
        self.type = c_type(self.dtype)
        self.identifiers: dict[str, str] = {}  # of the index variables
        self.mentioned: set[str] = set()

    def text(self, expr: Expr) -> str:
        if (atom := expr.atom) is not None:
            return self._atom(atom)
        return sum_text(expr, lambda factor, _: tight(self._atom(factor)), " * ")

    def guard(self, guard: Guard) -> str:
        return " && ".join(map(self._condition, guard)) or "true"

    def _condition(self, condition: Condition) -> str:
        atom = condition.expr.atom
        if condition.relation is Relation.GE and atom is not None and atom.is_call("max"):
            shortest_first = sorted(atom.args, key=lambda arg: (len(arg.terms), abs(arg.offset)))
            return f"({' || '.join(self._condition(at_least(arg, 0)) for arg in shortest_first)})"
        left, relation, right = condition.sides()
        # C's bitwise operators and `?:` bind more weakly than a comparison; sums do not.
        a, b = (tight(self.text(e)) if e.atom else self.text(e) for e in (left, right))
        return f"{a} {'!=' if relation == 'ne' else relation} {b}"

    def _typed(self, expr: Expr) -> str:
        return self.text(expr) if expr.terms else integer_literal(expr.offset, self.dtype)

    def _atom(self, atom: Atom) -> str:
        name = atom.name
        if not atom.args:
            self.mentioned.add(name)
            return self.identifiers[name]
        args = [self._typed(arg) for arg in atom.args]
        first, last = tight(args[0]), tight(args[-1])
        if name in ("div", "mod", "udiv", "umod"):
            quotient, divisor = name.endswith("div"), atom.args[1].constant
            if divisor is not None and divisor > 0 and not divisor & (divisor - 1):
                shift = divisor.bit_length() - 1
                if name == "div":  # of what may be negative
                    return f"shift_right<{self.type}>({args[0]}, {shift})"
                return f"{first} >> {shift}" if quotient else f"{first} & {divisor - 1}"
            if name in ("div", "mod"):
                return f"floor_{name}<{self.type}>({args[0]}, {args[1]})"
            unsigned = f"(u{8 * self.dtype.itemsize})"
            right = f"{unsigned}{last}" if divisor is None else divisor
            return f"({self.type})({unsigned}{first} {'/' if quotient else '%'} {right})"
        if name in ("min", "max"):
            return f"{name}_int<{self.type}>({args[0]}, {args[1]})"
        if name == "mulshift":
            return f"{'(i64)' * (self.dtype is DType.I64)}mulshift({', '.join(args)})"
        if name == "xor":
            return f"{first} ^ {last}"
        if name == "pow2":
            return f"{integer_literal(1, self.dtype)} << {first}"
        if name == "broadcast":
            return "".join(f"{tight(arg)} != 1 ? {tight(arg)} : " for arg in args[:-1]) + last
        raise FusionError(f"only the host computes {atom}: pass it among the kernel's arguments")
