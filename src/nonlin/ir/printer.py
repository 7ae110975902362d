"""Formatting expressions and their derivatives as Python-like text."""

import re
from functools import cache
from typing import NamedTuple

from nonlin.ir.autodiff import differentiate
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, make_node, rewrite, walk
from nonlin.ir.opcodes import Op

_INFIX_OPERATORS = {  # symbol and precedence
    Op.LT: ("<", 0),
    Op.LE: ("<=", 0),
    Op.EQ: ("==", 0),
    Op.NE: ("!=", 0),
    Op.OR: ("|", 1),
    Op.AND: ("&", 2),
    Op.ADD: ("+", 3),
    Op.SUB: ("-", 3),
    Op.MUL: ("*", 4),
    Op.DIV: ("/", 4),
    Op.POW: ("**", 6),
}
_PREFIX_OPERATORS = {Op.NEG: "-", Op.NOT: "~"}
_FUNCTION_NAMES = {Op.CLAMP_MIN: "max", Op.CLAMP_MAX: "min"}  # any other operation prints as its stored value
_LOWEST_PRECEDENCE = -1
_UNARY_PRECEDENCE = 5
_ATOM_PRECEDENCE = 7
# A shared subexpression is printed at each use, which could double the length at every level. Longer ones become "...".
_MAX_SUBEXPRESSION_LENGTH = 400


class _Fragment(NamedTuple):
    """The text of a subexpression, and the precedence of its outermost operator."""

    text: str
    precedence: int = _ATOM_PRECEDENCE

    def format_operand(self, min_precedence: int) -> str:
        return f"({self.text})" if self.precedence < min_precedence else self.text


def format_expression(root: Expr) -> str:
    (root,) = rewrite([root], _strip_annotation)
    fragments: dict[Expr, _Fragment] = {}
    for expr in walk([root]):
        fragment = _format_node(expr, [fragments[arg] for arg in expr.args])
        is_too_long = len(fragment.text) > _MAX_SUBEXPRESSION_LENGTH and expr is not root
        fragments[expr] = _Fragment("...") if is_too_long else fragment
    return fragments[root].text


def _strip_annotation(expr: Expr) -> Expr:
    if expr.op == Op.ZERO_WHERE:
        return expr.args[1]
    return expr.args[0] if expr.op in (Op.PROPAGATE_NAN, Op.ASSUME_RANGE, Op.SATURATING) else expr


def _format_node(expr: Expr, operands: list[_Fragment]) -> _Fragment:
    if expr.op == Op.VAR:
        return _Fragment(expr.detail.name)
    if not expr.args:
        text = repr(float(expr.detail)).removesuffix(".0")
        return _Fragment(text, _UNARY_PRECEDENCE if expr.detail < 0 else _ATOM_PRECEDENCE)
    if expr.op in _INFIX_OPERATORS:
        symbol, precedence = _INFIX_OPERATORS[expr.op]
        left = operands[0].format_operand(precedence + 1 if expr.op == Op.POW else precedence)
        right = operands[1].format_operand(precedence + 1)
        return _Fragment(f"{left} {symbol} {right}", precedence)
    if expr.op in _PREFIX_OPERATORS:
        return _Fragment(_PREFIX_OPERATORS[expr.op] + operands[0].format_operand(_UNARY_PRECEDENCE), _UNARY_PRECEDENCE)
    if expr.op == Op.CALL and not expr.detail.name.rstrip("'").isidentifier():
        # The name is a derivative's text: see `format_derivative`.
        input_names = [variable.detail.name for variable in expr.detail.inputs]
        return _fill_template(expr.detail.name, dict(zip(input_names, operands, strict=True)))
    name = expr.detail.name if expr.op == Op.CALL else _FUNCTION_NAMES.get(expr.op, expr.op)
    args = expr.args[:1] if expr.op == Op.EXP else expr.args  # the factor of a user's exp is always 1
    texts = [operand.text for arg, operand in zip(args, operands, strict=False) if not _is_omitted(arg)]
    return _Fragment(f"{name}({', '.join(texts)})")


def _is_omitted(argument: Expr) -> bool:
    """Return whether `argument` is the constant NaN, which stands for an omitted optional parameter."""
    return argument.op == Op.CONST and argument.detail != argument.detail


def _is_template(text: str) -> bool:
    """Return whether a formula's `derivative_text` is a single expression that arguments can be substituted into."""
    return bool(text) and not text.isidentifier() and ", where " not in text


def _fill_template(template: str, arguments: dict[str, _Fragment]) -> _Fragment:
    def format_argument(match: re.Match[str]) -> str:
        argument = arguments.get(match[0], _Fragment(match[0]))
        is_parenthesized = template[: match.start()].endswith("(") and template[match.end() :].startswith(")")
        return argument.text if is_parenthesized else argument.format_operand(_ATOM_PRECEDENCE)

    text = re.sub(r"\b\w+\b(?!\()", format_argument, template)
    is_single_call = re.fullmatch(r"\w+\([^()]*\)", template)
    return _Fragment(text, _ATOM_PRECEDENCE if is_single_call else _LOWEST_PRECEDENCE)


def _make_opaque_formula(callee: Formula) -> Formula:
    """Return a placeholder for `callee` whose derivatives are named by the text that should be printed for them."""

    def make_placeholder(name: str) -> Formula:
        return Formula(name, callee.inputs, callee.inputs[0])

    opaque = make_placeholder(callee.name)
    for index, variable in enumerate(callee.inputs):
        opaque.declared[index] = make_placeholder(f"d_{variable.detail.name}_{callee.name}")
    derivative_name = callee.derivative_text if _is_template(callee.derivative_text) else f"{callee.name}'"
    opaque.declared[0] = make_placeholder(derivative_name)
    return opaque


def format_derivative(formula: Formula, index: int) -> str:
    """Return the derivative with respect to input `index`. Each callee contributes its own `derivative_text`."""
    if declared := formula.declared.get(index):
        return format_expression(declared.body)
    get_opaque = cache(_make_opaque_formula)
    (body,) = rewrite([formula.body], lambda expr: get_opaque(expr.detail)(*expr.args) if expr.op == Op.CALL else expr)
    (body,) = rewrite([body], lambda expr: expr.args[0] if expr.op in (Op.PROPAGATE_NAN, Op.SATURATING) else expr)
    (derivative,) = rewrite([differentiate(body, formula.inputs[index])], _simplify_for_display)
    return format_expression(derivative)


def _simplify_for_display(expr: Expr) -> Expr:
    """Remove the guards, unit exponents and inner signs that the chain rule leaves."""
    match expr.op, expr.args:
        case Op.ZERO_WHERE, (_, a):
            return a
        case Op.POW, (a, b) if b.equals(1):
            return a
        case Op.MUL, (a, b) if a.equals(-1):
            return -b
        case Op.MUL, (a, b) if b.equals(-1):
            return -a
        case Op.MUL | Op.DIV, (a, b) if a.op == Op.NEG:
            return -_simplify_for_display(make_node(expr.op, a.args[0], b))
        case Op.MUL | Op.DIV, (a, b) if b.op == Op.NEG:
            return -_simplify_for_display(make_node(expr.op, a, b.args[0]))
        case Op.MUL, (a, b) if a.op == Op.DIV and a.args[0].equals(1):
            return b / a.args[1]
        case Op.ADD, (a, b) if b.op == Op.NEG:
            return a - b.args[0]
    return expr
