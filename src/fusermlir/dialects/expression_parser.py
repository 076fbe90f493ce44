"""Parses index expressions and conditions, as `fusermlir.index` prints them."""

from xdsl.parser import AttrParser

from fusermlir.index import Condition, Expr, at_least, below, call, const, differ, equal, total, var
from fusermlir.index.functions import FUNCTIONS

# Products are multiplied out, so a short line could otherwise take for ever.
MAX_TERMS = 4096
_MAX_BITS = 128


def parse_expr(parser: AttrParser) -> Expr:
    terms = [_parse_product(parser)]
    while True:
        if parser.parse_optional_punctuation("+"):
            terms.append(_parse_product(parser))
        elif parser.parse_optional_punctuation("-"):
            terms.append(-_parse_product(parser))
        else:
            return total(terms)


def _parse_product(parser: AttrParser) -> Expr:
    result = _parse_factor(parser)
    while True:
        if parser.parse_optional_punctuation("*"):
            factor = _parse_factor(parser)
            if len(result.terms) * len(factor.terms) > MAX_TERMS:
                parser.raise_error(f"this product has more than {MAX_TERMS} terms")
            result = result * factor
        elif name := parser.parse_optional_keyword_in(("div", "mod")):
            result = call(name, result, _parse_factor(parser))
        else:
            return result


def _parse_factor(parser: AttrParser) -> Expr:
    if parser.parse_optional_punctuation("-"):
        return -_parse_factor(parser)
    if parser.parse_optional_punctuation("?"):
        return var("?")  # no program can declare it, so only a hand schedule's roots may use it
    if parser.parse_optional_punctuation("("):
        inner = parse_expr(parser)
        parser.parse_punctuation(")")
        return inner
    number = parser.parse_optional_integer(allow_boolean=False, allow_negative=False)
    if number is not None:
        if number.bit_length() > _MAX_BITS:
            parser.raise_error(f"a number in an index expression has at most {_MAX_BITS} bits")
        return const(number)
    name = parser.parse_identifier(context_msg=" or a number in an index expression")
    if name not in FUNCTIONS:
        return var(name)
    args = parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: parse_expr(parser))
    arity = FUNCTIONS[name].arity
    if len(args) != arity and (arity is not None or len(args) < 2):
        parser.raise_error(f"{name} takes {arity or 'two or more'} operands, got {len(args)}")
    if name in ("pow2", "mulshift") and not args[-1].terms and not 0 <= args[-1].offset <= 64:
        parser.raise_error(f"{name} shifts by 0 to 64 bits, got {args[-1]}")
    return call(name, *args)


def parse_condition(parser: AttrParser) -> Condition:
    left = parse_expr(parser)
    if parser.parse_optional_keyword("ne"):
        return differ(left, parse_expr(parser))
    if parser.parse_optional_punctuation("="):
        parser.parse_punctuation("=")
        return equal(left, parse_expr(parser))
    less = parser.parse_optional_punctuation("<")
    if not less and not parser.parse_optional_punctuation(">"):
        parser.raise_error("expected one of <, <=, >, >=, == and ne")
    inclusive = parser.parse_optional_punctuation("=")
    right = parse_expr(parser)
    small, large = (left, right) if less else (right, left)
    return at_least(large, small) if inclusive else below(small, large)
