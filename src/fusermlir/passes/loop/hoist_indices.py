"""Names the index arithmetic that repeats, and computes it outside the loops that it ignores."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from xdsl.ir import Block, Operation

from fusermlir.analysis.names import Names, names_in_use
from fusermlir.dialects.base import Op
from fusermlir.dialects.loop import BindOp, ForOp, KernelOp, LetOp
from fusermlir.dialects.loop_builder import Builder
from fusermlir.dialects.scalar import ApplyOp, ConstantOp
from fusermlir.dialects.target import WARP
from fusermlir.index import ZERO, Atom, Expr, Facts, call, var
from fusermlir.index.expr import from_terms
from fusermlir.passes.base import LoopPass

_STEMS = {"div": "quotient", "mod": "remainder"}
_KNOWN = {var("tx") // WARP: "warp", var("tx") % WARP: "warp_lane"}


@dataclass(eq=False)
class _Scope:
    """The statements from one binding of variables to the end of its block."""

    variables: frozenset[str]
    start: Operation  # what binds them
    loops: int  # how many lie around it
    statement: Operation | None = None  # the one being visited, where a definition would go
    named: dict[Expr, Expr] = field(default_factory=dict)


@lru_cache(maxsize=1 << 8)
def _summands(expr: Expr) -> tuple[Expr, ...]:
    return tuple([from_terms([term]) for term in expr.terms])


@lru_cache(maxsize=1 << 8)
def _factored(expr: Expr) -> tuple[Expr, int]:
    """Without its common factor, an offset and the guard on it are one sum."""
    factor = expr.content
    factor *= -1 if max(expr.terms, key=lambda term: abs(term[1]))[1] < 0 else 1
    return expr.scaled_down(factor), factor


class _Hoister:
    """Goes over a kernel twice: to count each part's uses, then to name those worth it."""

    def __init__(self, kernel: KernelOp) -> None:
        self._kernel = kernel
        self._names = Names(names_in_use(kernel))
        self._uses: Counter[tuple[Operation, Expr]] = Counter()
        self._scopes: list[_Scope] = []
        loops = (op for op in kernel.body.walk() if isinstance(op, ForOp))
        self._unrolled = {op.variable.data for op in loops if op.binding.data.is_unrolled}

    def run(self) -> None:
        ids = frozenset(name for name, _ in self._kernel.hardware_ranges())
        for treat in (self._count, self._name):
            self._visit(self._kernel.block, _Scope(ids, self._kernel, 0), treat)

    def _visit(self, block: Block, scope: _Scope, treat: Callable[[Expr, int], Expr]) -> None:
        depth = len(self._scopes)
        self._scopes.append(scope)
        for op in list(block.ops):
            if isinstance(op, ApplyOp | ConstantOp) or not isinstance(op, Op):
                continue
            self._scopes[-1].statement = op
            op.rewrite_expressions(lambda expr: self._rewrite(expr, treat))
            if isinstance(op, LetOp | BindOp):
                self._scopes.append(_Scope(frozenset([op.variable.data]), op, scope.loops))
            for region in op.regions:
                bound = [op.variable.data] if isinstance(op, ForOp) else []
                self._visit(
                    region.block, _Scope(frozenset(bound), op, scope.loops + len(bound)), treat
                )
        del self._scopes[depth:]

    def _level(self, variables: frozenset[str]) -> int:
        """The innermost scope that binds one of `variables`; -1 for sizes, which the host takes."""
        level = len(self._scopes) - 1
        while level >= 0 and self._scopes[level].variables.isdisjoint(variables):
            level -= 1
        return level

    def _rewrite(self, expr: Expr, treat: Callable[[Expr, int], Expr]) -> Expr:
        if len(expr.terms) < 2 and not expr.has_calls:
            return expr

        def rewrite_call(atom: Atom) -> Expr | None:
            if not atom.args or (level := self._level(atom.variables)) < 0:
                return None
            return treat(call(atom.name, *(self._rewrite(arg, treat) for arg in atom.args)), level)

        by_level: dict[int, Expr] = {}
        for term in _summands(expr):
            level = self._level(term.variables)
            term = term.map_atoms(rewrite_call) if term.has_calls else term
            by_level[level] = term + by_level[level] if level in by_level else term
        outer = ZERO
        for level in sorted(by_level.keys() - {-1}):
            outer += by_level[level]
            if len(outer.terms) > 1:
                reduced, factor = _factored(outer)
                outer = treat(reduced, level) * factor
        return outer + by_level.get(-1, 0) + expr.offset

    def _count(self, part: Expr, level: int) -> Expr:
        scope = self._scopes[level]
        if not part.variables <= self._unrolled:  # that would be a constant in the end
            self._uses[scope.start, part] += 1 + (scope.loops < self._scopes[-1].loops)
        return part

    def _name(self, part: Expr, level: int) -> Expr:
        scope = self._scopes[level]
        if part not in scope.named:
            spelled = part
            for outer in reversed(self._scopes[: level + 1]):
                for value, name in reversed(outer.named.items()):
                    spelled = spelled.substitute({str(name): value})
            if self._uses[scope.start, spelled] < 2:
                return part
            stem = _KNOWN.get(part) or _STEMS.get(part.atom.name if part.atom else "", "index")
            name = var(self._names.fresh(stem))
            assert scope.statement is not None
            Builder(scope.statement).add(LetOp, variable=str(name), value=part)
            scope.named[part] = name
        return scope.named[part]


class HoistIndices(LoopPass):
    """Give a `let` to each part of an index that is used twice, or in a loop that it ignores."""

    name = "hoist-indices"

    def run_on(self, kernel: KernelOp, facts: Facts) -> None:
        _Hoister(kernel).run()
