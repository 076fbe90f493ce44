"""The one integer algebra: sizes, strides, indices and guards at every level.

An `Expr` is a polynomial over named variables and a few integer functions. Expressions are
interned, so equal ones are one object. `Facts` holds what is known about the variables, and
simplifies and proves with it:

    >>> i, j, n = var("i"), var("j"), var("n")
    >>> facts = Facts().assume(at_least(n, 1)).with_range("i", 100).with_range("j", n)
    >>> facts.simplify((i * n + j) // n)
    i
"""

from fusermlir.index.condition import Condition as Condition
from fusermlir.index.condition import Guard as Guard
from fusermlir.index.condition import Relation as Relation
from fusermlir.index.condition import at_least as at_least
from fusermlir.index.condition import below as below
from fusermlir.index.condition import conjoin as conjoin
from fusermlir.index.condition import differ as differ
from fusermlir.index.condition import equal as equal
from fusermlir.index.condition import within as within
from fusermlir.index.expr import ONE as ONE
from fusermlir.index.expr import ZERO as ZERO
from fusermlir.index.expr import Atom as Atom
from fusermlir.index.expr import Expr as Expr
from fusermlir.index.expr import ExprLike as ExprLike
from fusermlir.index.expr import Index as Index
from fusermlir.index.expr import broadcast_extent as broadcast_extent
from fusermlir.index.expr import call as call
from fusermlir.index.expr import ceil_div as ceil_div
from fusermlir.index.expr import const as const
from fusermlir.index.expr import maximum as maximum
from fusermlir.index.expr import minimum as minimum
from fusermlir.index.expr import product as product
from fusermlir.index.expr import total as total
from fusermlir.index.expr import var as var
from fusermlir.index.facts import Facts as Facts
from fusermlir.index.layout import delinearize as delinearize
from fusermlir.index.layout import dense_strides as dense_strides
from fusermlir.index.layout import dot as dot
