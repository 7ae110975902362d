"""Rewriting a user's formula into a numerically stable form, by the rules in `functions/stabilization_rules.py`.

A rewrite replaces only the matched terms or factors. All others keep their subexpressions, grouping and order.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import wraps
from itertools import product
from math import inf
from typing import NamedTuple

from nonlin.ir.autodiff import ONE, ZERO
from nonlin.ir.formula import count_operations
from nonlin.ir.graph import MAX_OPERATIONS, TOO_LARGE_MESSAGE, Expr, as_number, limit_node_count, walk, with_args
from nonlin.ir.normal_form import ArgumentPath, Factor, get_summands, replace_factors, replace_term
from nonlin.ir.opcodes import Op
from nonlin.ir.patterns import Bindings, PatternMatcher, RewriteRule, can_match
from nonlin.ir.primitives import NEGLIGIBLE, log1p, saturating, where
from nonlin.ir.tracing import FormulaFunction

REWRITE_RULES: list[RewriteRule] = []  # filled by `functions/stabilization_rules.py`

_INPUT_NAMES = ("x", "gate", "up")
# The operations, and the names of called formulas, that can overflow at a moderate argument.
_FAST_GROWING_FUNCTIONS = (Op.EXP, Op.EXPM1, Op.POW, "exponential", "sinh", "cosh")


def wrap_stabilized(function: FormulaFunction) -> FormulaFunction:
    """Return a wrapper of `function` that stabilizes its result."""

    @wraps(function)
    def wrapper(*args: object, **kwargs: object) -> Expr:
        return stabilize(as_number(function(*args, **kwargs)))

    return wrapper


def stabilize(body: Expr) -> Expr:
    """Apply `REWRITE_RULES` to `body`. The operation limit applies to `body` as written, and not to the result."""
    if not REWRITE_RULES:  # the catalog is still being defined, and it is written in stable form
        return body
    with limit_node_count(enabled=False):
        if count_operations(body) > MAX_OPERATIONS:
            raise ValueError(TOO_LARGE_MESSAGE)
        return _mark_saturation(_Rewriter().rewrite(body))


class _TermMatch(NamedTuple):
    """A term of a sum that contains the function of a sum pattern."""

    rule: RewriteRule
    bindings: Bindings
    occurrences: Sequence[Factor]  # of the function in the term


class _TermIndex(NamedTuple):
    """A sum's terms by normal form, and its `_TermMatch`es by the normal form of the term that would complete each."""

    terms: dict[Hashable, Expr]
    matches: dict[Hashable, _TermMatch]


class _Rewriter:
    """Applies the rules to one formula in post-order. Each node is matched once, and so is each node it creates."""

    def __init__(self) -> None:
        self._matcher = PatternMatcher()
        self._results: dict[Expr, Expr] = {}
        self._term_indexes: dict[tuple[Expr, int], _TermIndex] = {}  # by sum and sign
        self._sum_rules = [rule for rule in REWRITE_RULES if get_summands(rule.pattern)]
        product_rules = [rule for rule in REWRITE_RULES if rule.pattern.op in (Op.MUL, Op.DIV)]
        self._pair_rules = [rule for rule in product_rules if len(rule.factors) == 2]
        self._reciprocal_rules = [rule for rule in product_rules if len(rule.factors) == 1]
        self._function_rules = [rule for rule in REWRITE_RULES if rule not in (*self._sum_rules, *product_rules)]

    def rewrite(self, root: Expr) -> Expr:
        results = self._results
        successors: dict[Expr, Expr] = {}  # the node that replaces each node, and is itself still to be rewritten
        stack = [root]
        while stack:
            expr = stack[-1]
            if expr in results:
                stack.pop()
            elif expr in successors:
                results[expr] = results[successors[expr]]
            elif pending := [arg for arg in expr.args if arg not in results]:
                stack += pending
            else:
                successor = with_args(expr, (results[arg] for arg in expr.args))
                if successor is expr:
                    successor = self._rewrite_node(expr)
                if successor is expr:
                    results[expr] = expr
                else:
                    successors[expr] = successor
                    stack.append(successor)
        return results[root]

    def _rewrite_node(self, expr: Expr) -> Expr:
        """Return the first rewrite of `expr`, or `expr` if no rule matches."""
        if expr.op in (Op.ADD, Op.SUB):
            return next(self._rewrite_sum(expr), expr)
        if expr.op in (Op.MUL, Op.DIV, Op.POW):
            rewritten = next(self._rewrite_factor_pair(expr), expr)
            return next(self._rewrite_reciprocal(expr), expr) if rewritten is expr else rewritten
        for rule in self._function_rules:
            if rule.pattern.op == expr.op:
                for bindings in self._matcher.match(rule.pattern, expr, {}):
                    return rule.build_replacement(bindings)
        return self._rewrite_logarithm(expr) if expr.op == Op.LOG else expr

    def _guard_rewrite(self, condition: Expr, rewritten: Expr, original: Expr) -> Expr:
        """Return `rewritten` where `condition` is true, and elsewhere `original`, which is not matched again."""
        guarded = where(self.rewrite(condition), self.rewrite(rewritten), original)
        self._results[guarded] = guarded
        return guarded

    # Products

    def _rewrite_factor_pair(self, expr: Expr) -> Iterator[Expr]:
        _, factors = self._matcher.split_product(expr)
        for rule in self._pair_rules:
            first_pattern, second_pattern = rule.factors
            partners = [
                factor
                for factor in factors
                if factor.power * second_pattern.power > 0 and can_match(second_pattern.base, factor.base)
            ]
            if not partners:
                continue
            for first in factors:
                if first.power <= 0 or not can_match(first_pattern.base, first.base):
                    continue
                first_matches = self._matcher.match(first_pattern.base, first.base, {})
                for partial_bindings, second in product(first_matches, partners):
                    for bindings in self._matcher.match(second_pattern.base, second.base, partial_bindings):
                        yield self._replace_pair(expr, first, second, rule, rule.build_replacement(bindings))

    def _replace_pair(self, expr: Expr, first: Factor, second: Factor, rule: RewriteRule, replacement: Expr) -> Expr:
        """Put `replacement` at the position of the factor `first`, and remove the factor `second`."""
        coefficient, factors = self._matcher.split_product(expr)
        remainder = ONE
        if rule.may_underflow and (len(factors) > 2 or abs(coefficient) > 16):
            # As written, another factor may bring the product back into range, unless the divisor overflows.
            underflows = (replacement < NEGLIGIBLE) & (second.base > 1) & (second.base < inf)
            replacement = where(underflows, first.base, replacement)
            remainder = where(underflows, second.base, 1)
        new_first = _replace_power(first, 1, replacement)
        new_second = _replace_power(second, rule.factors[1].power, remainder)
        return replace_factors(expr, {first.path: new_first, second.path: new_second})

    def _rewrite_reciprocal(self, expr: Expr) -> Iterator[Expr]:
        """Turn a division by a pattern's divisor, or a negative power of it, into a multiplication."""
        if expr.op == Op.MUL:
            return
        is_quotient = expr.op == Op.DIV
        operand = expr.args[1] if is_quotient else expr
        for factor in self._matcher.split_product(operand)[1]:
            power = factor.power if is_quotient else -factor.power
            if power <= 0:
                continue
            for rule in self._reciprocal_rules:
                for bindings in self._matcher.match(rule.factors[0].base, factor.base, {}):
                    reciprocal = _raise_to_power(rule.build_replacement(bindings), power)
                    yield self._replace_divisor(expr, factor, reciprocal) if is_quotient else reciprocal

    def _replace_divisor(self, quotient: Expr, factor: Factor, reciprocal: Expr) -> Expr:
        """Remove `factor` from the divisor of `quotient`, and multiply by its `reciprocal` instead."""
        dividend, divisor = quotient.args
        remaining_divisor = replace_factors(divisor, {factor.path: ONE})
        rewritten = dividend * (reciprocal / remaining_divisor)
        if remaining_divisor.op == Op.CONST and 2**-24 <= abs(remaining_divisor.detail) < 2**24:
            return rewritten
        # The reciprocal of a tiny divisor can overflow, and a divisor below 1 needs no rewrite.
        return self._guard_rewrite(abs(divisor) >= 1, rewritten, quotient)

    # Sums

    def _get_term_index(self, root: Expr, root_sign: int) -> _TermIndex:
        """Return the index of the terms of `root_sign * root`."""
        indexes = self._term_indexes
        stack = [(root, root_sign)]
        while stack:
            expr, sign = stack[-1]
            summands = [(arg, sign * arg_sign) for arg, arg_sign in get_summands(expr)]
            if (expr, sign) in indexes:
                stack.pop()
            elif pending := [summand for summand in summands if summand not in indexes]:
                stack += pending
            elif summands:
                left, right = indexes[summands[0]], indexes[summands[-1]]
                indexes[expr, sign] = _TermIndex(left.terms | right.terms, left.matches | right.matches)
            else:
                indexes[expr, sign] = self._build_single_term_index(expr, sign)
        return indexes[root, root_sign]

    def _build_single_term_index(self, term: Expr, sign: int) -> _TermIndex:
        normalizer = self._matcher.normalizer
        monomial, coefficient = normalizer.get_monomial(term)
        _, factors = self._matcher.split_product(term)
        numerator_factors = [factor for factor in factors if factor.power > 0]
        matches: dict[Hashable, _TermMatch] = {}
        for rule in self._sum_rules:
            pattern_coefficient, function, constant = rule.sum_pattern
            for factor in numerator_factors:
                if not can_match(function.base, factor.base):
                    continue
                occurrences = [other for other in numerator_factors if other.base is factor.base]
                ((factor_id, _),), _ = normalizer.get_monomial(factor.base)
                powers = dict(monomial)
                powers[factor_id] = powers.get(factor_id, 0) - function.power
                if powers[factor_id] < 0 or sum(occurrence.power for occurrence in occurrences) < function.power:
                    continue
                # The partner term is the pattern's constant times this term's other factors.
                partner_monomial = frozenset((other_id, power) for other_id, power in powers.items() if power)
                partner_key = (partner_monomial, sign * coefficient * (constant / pattern_coefficient))
                for bindings in self._matcher.match(function.base, factor.base, {}):
                    matches.setdefault(partner_key, _TermMatch(rule, bindings, occurrences))
        return _TermIndex({(monomial, sign * coefficient): term}, matches)

    def _find_term(self, expr: Expr, sign: int, key: Hashable, *, is_match: bool) -> tuple[ArgumentPath, Expr]:
        """Return the path to the last term that the index of `sign * expr` lists under `key`, and that term."""
        path = []
        while summands := get_summands(expr):
            last_summand, last_sign = summands[-1]
            last_index = self._get_term_index(last_summand, sign * last_sign)
            last_keys = last_index.matches if is_match else last_index.terms
            position = len(summands) - 1 if key in last_keys else 0
            expr, summand_sign = summands[position]
            sign *= summand_sign
            path.append(position)
        return tuple(path), expr

    def _rewrite_sum(self, expr: Expr) -> Iterator[Expr]:
        """Pair a term of one argument with a term of the other. Pairs within an argument are already rewritten."""
        summands = get_summands(expr)
        for position in (0, 1):
            function_side, function_sign = summands[position]
            partner_side, partner_sign = summands[1 - position]
            matches = self._get_term_index(function_side, function_sign).matches
            terms = self._get_term_index(partner_side, partner_sign).terms
            smaller, larger = (matches, terms) if len(matches) < len(terms) else (terms, matches)
            for key in reversed(smaller):
                if key not in larger:
                    continue
                match = matches[key]
                path, term = self._find_term(function_side, function_sign, key, is_match=True)
                partner_path, partner = self._find_term(partner_side, partner_sign, key, is_match=False)
                replacement = match.rule.build_replacement(match.bindings)
                new_term = self._replace_function(term, match, replacement)
                new_partner = ZERO
                if path or partner_path:
                    # Either term may cancel against a third, as in (x - 1) + exp(-20 * x) near 1. So both stay as
                    # written unless they cancel each other.
                    cancels = abs(replacement) < abs(match.rule.sum_pattern.constant) / 2
                    new_term = where(cancels, new_term, term)
                    new_partner = where(cancels, 0, partner)
                args = [
                    replace_term(function_side, path, new_term),
                    replace_term(partner_side, partner_path, new_partner),
                ]
                yield _simplify_double_negation(with_args(expr, args if position == 0 else reversed(args)))

    def _replace_function(self, term: Expr, match: _TermMatch, replacement: Expr) -> Expr:
        """Return `term` with `replacement`, which stands for the entire sum pattern, instead of its function."""
        pattern_coefficient, function, _ = match.rule.sum_pattern
        coefficient, factors = self._matcher.split_product(term)
        if abs(coefficient) == abs(pattern_coefficient) and [factor.power for factor in factors] == [function.power]:
            return replacement if coefficient == pattern_coefficient else -replacement
        new_factor = -replacement if pattern_coefficient == -1 else replacement / pattern_coefficient
        replacements: dict[ArgumentPath, Expr] = {}
        remaining_power = function.power
        for factor in match.occurrences:
            if power := min(factor.power, remaining_power):
                replacements[factor.path] = _replace_power(factor, power, ONE if replacements else new_factor)
                remaining_power -= power
        return replace_factors(term, replacements)

    def _rewrite_logarithm(self, expr: Expr) -> Expr:
        """Rewrite log(1 + u) as log1p(u). No rule can express this, since u is all the other terms of a sum."""
        (argument,) = expr.args
        key = self._matcher.normalizer.get_monomial(ONE)
        if argument.op not in (Op.ADD, Op.SUB) or key not in self._get_term_index(argument, 1).terms:
            return expr
        path, _ = self._find_term(argument, 1, key, is_match=False)
        other_terms = replace_term(argument, path, ZERO)
        if len(path) == 1:
            return log1p(other_terms)
        # The 1 may cancel against another term first, as in log(1 - x + 1e-8) near 1.
        return self._guard_rewrite(abs(other_terms) < 0.5, log1p(other_terms), expr)


def _simplify_double_negation(expr: Expr) -> Expr:
    is_double_negation = expr.op == Op.SUB and expr.args[0].equals(0) and expr.args[1].op == Op.NEG
    return -expr.args[1] if is_double_negation else expr


def _raise_to_power(base: Expr, exponent: int) -> Expr:
    if exponent == 0:
        return ONE
    return base if exponent == 1 else base**exponent


def _replace_power(factor: Factor, power: int, replacement: Expr) -> Expr:
    """Return `factor` with `replacement` substituted for `factor.base ** abs(power)`. In a divisor, `power` < 0."""
    remainder = _raise_to_power(factor.base, factor.exponent - power * factor.side)
    return remainder * replacement if factor.side * power > 0 else remainder / replacement


def _can_overflow(expr: Expr, input_dependents: set[Expr]) -> bool:
    """Return whether `expr` can overflow although the activation's inputs are finite."""
    if expr.op == Op.MUL:
        return input_dependents.issuperset(expr.args)
    if expr.op == Op.DIV:
        return expr.args[1] in input_dependents
    function = expr.detail.name if expr.op == Op.CALL else expr.op
    return expr in input_dependents and function in _FAST_GROWING_FUNCTIONS


def _get_saturating_argument(expr: Expr) -> Expr | None:
    """Return the argument that can be infinite while `expr` stays finite, if there is one."""
    if expr.op == Op.DIV:
        return expr.args[1]
    if expr.op in (Op.EXP, Op.EXPM1, Op.POW) or (expr.op == Op.CALL and not expr.detail.is_rowwise):
        return expr.args[0]
    return None


def _mark_saturation(body: Expr) -> Expr:
    """Annotate each result that stays finite although its argument overflows, as in tanh(exp(x)) or 1 / exp(x)."""
    input_dependents: set[Expr] = set()
    overflow_dependents: set[Expr] = set()
    marked: dict[Expr, Expr] = {}
    for expr in walk([body]):
        is_input = expr.op == Op.VAR and expr.detail.name in _INPUT_NAMES
        if is_input or not input_dependents.isdisjoint(expr.args):
            input_dependents.add(expr)
        if _can_overflow(expr, input_dependents) or not overflow_dependents.isdisjoint(expr.args):
            overflow_dependents.add(expr)
        marked[expr] = with_args(expr, (marked[arg] for arg in expr.args))
        argument = _get_saturating_argument(expr)
        if argument is not None and argument in overflow_dependents:
            marked[expr] = saturating(marked[expr], marked[argument])
    return marked[body]
