"""The terms and factors of an expression as written, and a normal form that is used only to compare expressions."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from nonlin.ir.graph import Expr, walk, with_args
from nonlin.ir.opcodes import Op

type ArgumentPath = tuple[int, ...]  # argument indices, from an expression down to one of its subexpressions
type Monomial = frozenset[tuple[int, int]]  # (factor id, power) pairs
type Polynomial = Mapping[Monomial, float]  # each term's coefficient

MAX_OPERANDS = 32  # a longer product or normal form is not expanded further, which bounds the work for each node
_MAX_POWER = 8
_CONSTANT_MONOMIAL: Monomial = frozenset()
_SUMMAND_SIGNS = {Op.ADD: (1, 1), Op.SUB: (1, -1), Op.NEG: (-1,)}


class Factor(NamedTuple):
    """`base ** exponent`, at `path` in a product. `side` is 1 in the numerator and -1 in the denominator."""

    base: Expr
    exponent: int
    side: int
    path: ArgumentPath

    @property
    def power(self) -> int:
        return self.exponent * self.side


def get_summands(expr: Expr) -> list[tuple[Expr, int]]:
    """Return (argument, sign) pairs for an addition, subtraction or negation, and none for other operations."""
    return list(zip(expr.args, _SUMMAND_SIGNS.get(expr.op, ()), strict=False))


def _split_power(expr: Expr) -> tuple[Expr, int]:
    """Return (base, exponent), where the exponent is a small nonzero integer."""
    if expr.op == Op.POW:
        base, exponent = expr.args
        if exponent.op == Op.CONST and 1 <= abs(exponent.detail) <= _MAX_POWER and exponent.detail.is_integer():
            return base, int(exponent.detail)
    return expr, 1


def split_product(root: Expr) -> tuple[float, list[Factor]]:
    """Return the constant coefficient of `root`, which may have overflowed or be NaN, and its other factors."""
    coefficient = 1.0
    factors: list[Factor] = []
    queue: deque[tuple[Expr, int, ArgumentPath]] = deque([(root, 1, ())])
    expansion_count = 0
    while queue:
        expr, side, path = queue.popleft()
        is_negation = expr.op == Op.NEG or (expr.op == Op.SUB and expr.args[0].equals(0))
        if expr.op == Op.CONST and expr.detail != 0:
            coefficient = coefficient * expr.detail if side > 0 else coefficient / expr.detail
        elif expansion_count == MAX_OPERANDS or not (is_negation or expr.op in (Op.MUL, Op.DIV)):
            factors.append(Factor(*_split_power(expr), side, path))
        elif is_negation:
            expansion_count += 1
            coefficient = -coefficient
            queue.append((expr.args[-1], side, (*path, len(expr.args) - 1)))
        else:
            expansion_count += 1
            queue.append((expr.args[0], side, (*path, 0)))
            queue.append((expr.args[1], side if expr.op == Op.MUL else -side, (*path, 1)))
    return coefficient, factors


def replace_factors(root: Expr, replacements: Mapping[ArgumentPath, Expr]) -> Expr:
    """Replace the subexpressions of `root` at the paths in `replacements`. All other operations keep their order."""
    if not replacements or () in replacements:
        return replacements.get((), root)
    replacements_by_argument = [
        {path[1:]: replacement for path, replacement in replacements.items() if path[0] == index}
        for index in range(len(root.args))
    ]
    return with_args(root, map(replace_factors, root.args, replacements_by_argument))


def replace_term(root: Expr, path: ArgumentPath, replacement: Expr) -> Expr:
    """Replace the subexpression of `root` at `path`. This does not recurse, since a sum may be deep."""
    ancestors = []
    node = root
    for index in path:
        ancestors.append((node, index))
        node = node.args[index]
    for parent, index in reversed(ancestors):
        replacement = with_args(parent, (*parent.args[:index], replacement, *parent.args[index + 1 :]))
    return replacement


def _is_normal_float(number: float) -> bool:
    return sys.float_info.min <= abs(number) < math.inf


def _add_mappings[Key, Value: (int, float)](a: Mapping[Key, Value], b: Mapping[Key, Value]) -> dict[Key, Value] | None:
    """Return the sum by key, or None if two values have opposite signs or there are over `MAX_OPERANDS` keys."""
    merged = dict(a)
    for key, value in b.items():
        if key in a and (a[key] < 0) != (value < 0):
            return None
        merged[key] = a.get(key, 0) + value
    return merged if len(merged) <= MAX_OPERANDS else None


def _scale_polynomial(terms: Polynomial, multiplier: float) -> Polynomial:
    return {monomial: coefficient * multiplier for monomial, coefficient in terms.items()}


class Normalizer:
    """Assigns equal keys to expressions that differ only in the order of terms, factors and constants.

    No expression is built from the normal form. Nothing cancels in it, and a product of sums is not expanded.
    """

    def __init__(self) -> None:
        self._polynomials: dict[Expr, Polynomial] = {}
        self._factor_ids: dict[Hashable, int] = {}

    def get_key(self, expr: Expr) -> Hashable:
        return frozenset(self._get_polynomial(expr).items())

    def get_monomial(self, expr: Expr) -> tuple[Monomial, float]:
        """Return `expr` as one monomial and its coefficient. A sum of several terms is one opaque factor."""
        terms = self._get_polynomial(expr)
        if len(terms) == 1:
            return next(iter(terms.items()))
        return self._intern_factor(self.get_key(expr)), 1.0

    def _get_polynomial(self, root: Expr) -> Polynomial:
        if root not in self._polynomials:
            for expr in walk([root], stop=self._polynomials):
                if expr not in self._polynomials:
                    self._polynomials[expr] = self._normalize_node(expr)
        return self._polynomials[root]

    def _intern_factor(self, key: Hashable) -> Monomial:
        factor_id = self._factor_ids.setdefault(key, len(self._factor_ids))
        return frozenset([(factor_id, 1)])

    def _normalize_node(self, expr: Expr) -> Polynomial:
        terms = self._expand_arithmetic(expr)
        if terms is not None and all(map(_is_normal_float, terms.values())):
            return terms
        key = (expr.op, expr.detail, *map(self.get_key, expr.args)) if expr.args else id(expr)
        return {self._intern_factor(key): 1.0}

    def _expand_arithmetic(self, expr: Expr) -> Polynomial | None:
        """Return the terms of an arithmetic operation, or None if `expr` must be one opaque factor."""
        if expr.op == Op.CONST:
            return {_CONSTANT_MONOMIAL: expr.detail} if expr.detail else {}
        if summands := get_summands(expr):
            first, *rest = (_scale_polynomial(self._polynomials[arg], sign) for arg, sign in summands)
            return _add_mappings(first, rest[0]) if rest else first
        if expr.op in (Op.MUL, Op.DIV):
            return self._expand_product(expr.args[0], expr.args[1], side=1 if expr.op == Op.MUL else -1)
        base, exponent = _split_power(expr)
        if base is expr:
            return None
        monomial, coefficient = self.get_monomial(base)
        if coefficient != 1:
            return None
        return {frozenset((factor_id, power * exponent) for factor_id, power in monomial): 1.0}

    def _expand_product(self, a: Expr, b: Expr, side: int) -> Polynomial | None:
        """Return the terms of a * b**side, where `side` is 1 or -1."""
        a_monomial, a_coefficient = self.get_monomial(a)
        b_monomial, b_coefficient = self.get_monomial(b)
        multiplier = b_coefficient if side > 0 else 1 / b_coefficient
        if not b_monomial:
            return _scale_polynomial(self._polynomials[a], multiplier)
        if not a_monomial and side > 0:
            return _scale_polynomial(self._polynomials[b], a_coefficient)
        powers = _add_mappings(dict(a_monomial), {factor_id: power * side for factor_id, power in b_monomial})
        return None if powers is None else {frozenset(powers.items()): a_coefficient * multiplier}
