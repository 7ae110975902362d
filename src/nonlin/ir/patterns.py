"""Rewrite rules, and matching their patterns against an expression. `rewrites` applies the rules."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from inspect import signature
from itertools import permutations
from typing import NamedTuple

from nonlin.ir.graph import Expr, as_number, make_variable, substitute
from nonlin.ir.normal_form import Factor, Normalizer, get_summands, split_product
from nonlin.ir.opcodes import Op
from nonlin.ir.tracing import FormulaFunction

type Bindings = Mapping[Expr, Expr]  # the subexpression that each variable of a pattern stands for


class SumPattern(NamedTuple):
    """A pattern of the form coefficient * function + constant."""

    coefficient: float
    function: Factor
    constant: float


class RewriteRule:
    """A pattern in one or two variables, and its numerically stable replacement. A pattern has one of four forms:

    - a function, which matches one node;
    - a constant plus a multiple of a function's power, which matches any multiple of itself among a sum's terms;
    - a product or quotient of two factors, which matches among the factors of a longer product;
    - a reciprocal, which matches among the factors of a divisor.

    `may_underflow` marks a quotient that can underflow although its numerator does not.
    """

    def __init__(self, pattern: FormulaFunction, replacement: FormulaFunction, *, may_underflow: bool = False) -> None:
        self.may_underflow = may_underflow
        self.variables = [make_variable(f"?{name}") for name in signature(pattern).parameters]
        self._pattern_function = pattern
        self._replacement_function = replacement

    @cached_property
    def pattern(self) -> Expr:
        return as_number(self._pattern_function(*self.variables))

    @cached_property
    def replacement(self) -> Expr:
        return as_number(self._replacement_function(*self.variables))

    @cached_property
    def factors(self) -> list[Factor]:
        return split_product(self.pattern)[1]

    @cached_property
    def sum_pattern(self) -> SumPattern:
        terms = [(sign, *split_product(term)) for term, sign in get_summands(self.pattern)]
        (constant,) = (sign * value for sign, value, factors in terms if not factors)
        ((coefficient, function),) = ((sign * value, factors[0]) for sign, value, factors in terms if factors)
        return SumPattern(coefficient, function, constant)

    def build_replacement(self, bindings: Bindings) -> Expr:
        return substitute([self.replacement], bindings)[0]


def can_match(pattern: Expr, expr: Expr) -> bool:
    """Return whether the outermost operations are compatible, which is a cheap necessary condition for a match."""
    if pattern.op in (Op.ADD, Op.SUB):
        return expr.op in (Op.ADD, Op.SUB)
    return pattern.op == expr.op and pattern.detail == expr.detail


class PatternMatcher:
    """Matches patterns against the nodes of one formula, and caches their factors and normal forms."""

    def __init__(self) -> None:
        self.normalizer = Normalizer()
        self._products: dict[Expr, tuple[float, list[Factor]]] = {}

    def split_product(self, expr: Expr) -> tuple[float, list[Factor]]:
        if expr not in self._products:
            self._products[expr] = split_product(expr)
        return self._products[expr]

    def match(self, pattern: Expr, expr: Expr, bindings: Bindings) -> Iterator[Bindings]:
        """Yield each extension of `bindings` under which all of `expr` equals `pattern`."""
        if pattern.op == Op.VAR:
            if pattern not in bindings:
                yield {**bindings, pattern: expr}
            elif self.normalizer.get_key(bindings[pattern]) == self.normalizer.get_key(expr):
                yield bindings
        elif pattern.op == Op.NEG:
            yield from self.match(pattern.args[0], -expr, bindings)
        elif pattern.op == Op.CONST:
            if pattern is expr:
                yield bindings
        elif pattern.op in (Op.ADD, Op.SUB):
            first_pattern, second_pattern = get_summands(pattern)
            for first_term, second_term in permutations(get_summands(expr), 2):
                for partial_bindings in self._match_term(*first_pattern, *first_term, bindings):
                    yield from self._match_term(*second_pattern, *second_term, partial_bindings)
        elif pattern.op == expr.op and pattern.detail == expr.detail:
            yield from self._match_arguments(pattern.args, expr.args, bindings)

    def _match_arguments(
        self, patterns: Sequence[Expr], args: Sequence[Expr], bindings: Bindings
    ) -> Iterator[Bindings]:
        if not patterns:
            yield bindings
            return
        is_function = patterns[0].args and not get_summands(patterns[0])
        if is_function:
            first_matches = self._match_term(patterns[0], 1, args[0], 1, bindings)
        else:
            first_matches = self.match(patterns[0], args[0], bindings)
        for partial_bindings in first_matches:
            yield from self._match_arguments(patterns[1:], args[1:], partial_bindings)

    def _match_term(
        self, pattern: Expr, pattern_sign: int, term: Expr, sign: int, bindings: Bindings
    ) -> Iterator[Bindings]:
        """Match a constant or a function, ignoring constant factors that cancel, as in 0.5 * (2 * sigmoid(x))."""
        coefficient, factors = self.split_product(term)
        if pattern.op == Op.CONST:
            if not factors and coefficient * sign == pattern.detail * pattern_sign:
                yield bindings
        elif coefficient * sign == pattern_sign and len(factors) == 1 and factors[0].power == 1:
            yield from self.match(pattern, factors[0].base, bindings)
