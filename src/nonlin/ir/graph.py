"""The immutable expression graph. Nodes are interned, so equal subexpressions are one object and are computed once."""

from __future__ import annotations

import math
import numbers
import operator
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple, NoReturn

from nonlin.fork_safety import intern_lock
from nonlin.ir.opcodes import CONDITIONS, REDUCTIONS, Op

type ExprLike = Expr | float

MAX_OPERATIONS = 1000  # distinct operations in a user's formula
_MAX_TRACED_NODES = 20 * MAX_OPERATIONS  # calls of `make_node` in one trace, where repeated subexpressions count too
TOO_LARGE_MESSAGE = f"the formula is too large: the limit is {MAX_OPERATIONS} operations"
SUPPORTED_OPERATIONS_HINT = (
    "a formula is built from arithmetic, comparisons, nonlin.ops (ops.exp, ops.where, ...) and other activations"
)


class Symbol(NamedTuple):
    """The identity of a variable. `per_row` marks one that is constant along each row.

    `role` is stored in serialized programs, and determines how the variable's dtype affects the result's dtype:

    - "data": floats promote, and integers and booleans count as the default float;
    - "parameter": promotes as in NumPy;
    - "label": floats promote, and integers and booleans are ignored;
    - "helper": an auxiliary variable, whose dtype is ignored;
    - "mask": a boolean condition.
    """

    name: str
    role: str = "data"
    per_row: bool = False


class TracingError(TypeError):
    """A formula used an unsupported operation. The message already says what to use instead."""


class NotAVectorError(TracingError):
    """`expr` was indexed or iterated over. If it is a parameter, the formula is traced again with a vector."""

    def __init__(self, expr: Expr) -> None:
        super().__init__("only a parameter can be indexed or iterated over: to reduce a row, use ops.sum or ops.max")
        self.expr = expr


def _make_operator(op: Op, reflected: bool = False) -> Callable[[Expr, ExprLike], Expr]:
    if reflected:
        return lambda self, other: make_node(op, other, self)
    return lambda self, other: make_node(op, self, other)


def _make_unsupported_method(message: str) -> Callable[..., NoReturn]:
    def raise_error(*_: object, **__: object) -> NoReturn:
        raise TracingError(message)

    return raise_error


class Expr:
    """A node of the graph. Create one with `make_node`, `make_variable` or an operator.

    `==` builds a comparison node, so use `is` to test whether two expressions are equal.
    """

    __slots__ = ("__weakref__", "args", "detail", "op", "varies", "zero_condition")
    op: Op
    args: tuple[Expr, ...]
    detail: Any  # a compile-time attribute, whose type depends on `op`: see `Op`
    varies: bool  # whether the value varies along a row
    zero_condition: Expr | None  # the cached result of `analysis.compute_zero_condition`

    __add__ = _make_operator(Op.ADD)
    __radd__ = _make_operator(Op.ADD, reflected=True)
    __sub__ = _make_operator(Op.SUB)
    __rsub__ = _make_operator(Op.SUB, reflected=True)
    __mul__ = _make_operator(Op.MUL)
    __rmul__ = _make_operator(Op.MUL, reflected=True)
    __truediv__ = _make_operator(Op.DIV)
    __rtruediv__ = _make_operator(Op.DIV, reflected=True)
    __pow__ = _make_operator(Op.POW)
    __rpow__ = _make_operator(Op.POW, reflected=True)
    __lt__ = _make_operator(Op.LT)
    __gt__ = _make_operator(Op.LT, reflected=True)
    __le__ = _make_operator(Op.LE)
    __ge__ = _make_operator(Op.LE, reflected=True)
    __eq__ = _make_operator(Op.EQ)  # type: ignore[assignment]
    __ne__ = _make_operator(Op.NE)  # type: ignore[assignment]
    __and__ = __rand__ = _make_operator(Op.AND)
    __or__ = __ror__ = _make_operator(Op.OR)
    __hash__ = object.__hash__
    __bool__ = _make_unsupported_method(
        "a formula's input has no truth value, which if, and, or, max and min need: use ops.where(condition, a, b)"
    )
    __float__ = __index__ = __array__ = _make_unsupported_method(
        f"a formula's input cannot be converted to a Python number or an array: {SUPPORTED_OPERATIONS_HINT}"
    )
    __array_ufunc__ = None

    def __getitem__(self, *_: object) -> NoReturn:
        raise NotAVectorError(self)

    __iter__ = __len__ = __getitem__

    def __neg__(self) -> Expr:
        return make_node(Op.NEG, self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return make_node(Op.ABS, self)

    def __invert__(self) -> Expr:
        return make_node(Op.NOT, self)

    def __repr__(self) -> str:
        return f"<{self.op}>" if self.detail is None else f"<{self.op} {self.detail}>"

    @property
    def is_condition(self) -> bool:
        return self.op in CONDITIONS or (self.op == Op.VAR and self.detail.role == "mask")

    def equals(self, number: float) -> bool:
        """Return whether this expression is the constant `number`."""
        return self.op == Op.CONST and self.detail == number


_interned_nodes: weakref.WeakValueDictionary[tuple[object, ...], Expr] = weakref.WeakValueDictionary()
_node_counter: ContextVar[Iterator[int] | None] = ContextVar("node_counter", default=None)


def _intern_node(op: Op, args: tuple[Expr, ...], detail: object) -> Expr:
    detail_key = repr(detail) if op == Op.CONST else detail  # repr distinguishes -0.0 from 0.0
    key = (op, detail_key, *map(id, args))
    expr = _interned_nodes.get(key)
    if expr is not None:
        return expr
    expr = Expr()
    expr.op = op
    expr.args = args
    expr.detail = detail
    expr.zero_condition = None
    expr.varies = _is_varying_along_row(expr)
    with intern_lock:
        return _interned_nodes.setdefault(key, expr)


def _is_varying_along_row(expr: Expr) -> bool:
    op = expr.op
    if op == Op.VAR:
        return not expr.detail.per_row
    if op == Op.CALL and expr.detail.is_rowwise:
        callee = expr.detail
        body = callee.body if callee.rules else callee.expand(expr.args)
        return body.varies
    if op in REDUCTIONS or op == Op.SAME_ALONG_ROW:
        return False
    if op in (Op.POSITION, Op.MASK):
        return True
    if op in (Op.IF_EQUAL, Op.IF_UNIFORM):
        return expr.args[0].varies
    return any(arg.varies for arg in expr.args)


def make_variable(name: str, role: str = "data", per_row: bool = False) -> Expr:
    return _intern_node(Op.VAR, (), Symbol(name, role, per_row))


def as_expr(value: object) -> Expr:
    """Return `value` as an expression. A real number, or a 0-d array of one, becomes a constant."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, numbers.Real):
        return _intern_node(Op.CONST, (), float(value))
    if getattr(value, "shape", None) == ():
        scalar = value.item()  # type: ignore[attr-defined]
        if isinstance(scalar, numbers.Real):
            return as_expr(scalar)
    raise TracingError(
        f"a formula cannot contain a value of type {type(value).__name__}: "
        f"pass arrays as parameters; {SUPPORTED_OPERATIONS_HINT}"
    )


def as_number(value: object) -> Expr:
    """Return `value` as a numeric expression. A condition becomes 1 or 0."""
    expr = as_expr(value)
    return make_node(Op.WHERE, expr, 1, 0) if expr.is_condition else expr


def _as_condition(value: object) -> Expr:
    expr = as_expr(value)
    return expr if expr.is_condition or expr.op == Op.CONST else make_node(Op.NE, expr, 0)


# The number of leading arguments that are conditions. All other arguments are numbers.
_CONDITION_ARGUMENT_COUNTS = {Op.AND: 2, Op.OR: 2, Op.NOT: 1, Op.WHERE: 1, Op.FAST_PATH: 1, Op.ZERO_WHERE: 1}


def make_node(op: Op, *operands: ExprLike, detail: object = None) -> Expr:
    """Return the expression `op(*operands)`, after simplifications that need no rounding."""
    counter = _node_counter.get()
    if counter is not None and next(counter) > _MAX_TRACED_NODES:
        raise ValueError(TOO_LARGE_MESSAGE)
    condition_count = _CONDITION_ARGUMENT_COUNTS.get(op, 0)
    args = (*map(_as_condition, operands[:condition_count]), *map(as_number, operands[condition_count:]))
    simplified = _simplify_node(op, args)
    return _intern_node(op, args, detail) if simplified is None else simplified


def _divide_floats(a: float, b: float) -> float:
    """Return a / b as IEEE 754 defines it, with no ZeroDivisionError."""
    return a / b if b else a * math.copysign(math.inf, b)


_ARITHMETIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA})
_CONSTANT_FOLDING_RULES: dict[Op, Callable[..., float]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: _divide_floats,
    Op.NEG: operator.neg,
    Op.ABS: operator.abs,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.NOT: operator.not_,
}


def _simplify_node(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    """Return a simpler equivalent of `op(*args)`, or None if there is none."""
    if op in _ARITHMETIC and args[0].args and args[1].args:  # the common case, in which no argument is a constant
        return None
    if op in _CONSTANT_FOLDING_RULES and all(arg.op == Op.CONST for arg in args):
        return as_expr(_CONSTANT_FOLDING_RULES[op](*(arg.detail for arg in args)))
    match op, args:
        case Op.WHERE, (_, if_true, if_false) if if_true is if_false:
            return if_true
        case Op.WHERE, (condition, if_true, if_false) if condition.op == Op.CONST:
            return if_true if condition.detail else if_false
        case Op.ZERO_WHERE, (condition, value) if condition.equals(0):
            return value
        case Op.IF_EQUAL, (general, special, parameter, value) if parameter.op == Op.CONST:
            return special if parameter.equals(value.detail) else general
        case Op.IF_UNIFORM, (_, special, parameter) if not parameter.varies:
            return special
        case Op.SAME_ALONG_ROW, (a,) if not a.varies:
            return a
        case Op.EQ, (a, b) if a is b and a.op == Op.VAR and a.detail.role == "parameter":
            return as_expr(True)  # a parameter is never NaN
        case Op.AND | Op.OR, (a, b) if a is b:
            return a
        case Op.NEG | Op.NOT, (a,) if a.op == op:
            return a.args[0]
        case Op.SUB, (a, b) if b.equals(0):
            return a
        case Op.DIV, (a, b) if b.equals(1):
            return a
        case Op.ADD | Op.MUL | Op.AND | Op.OR, (a, b) if a.op == Op.CONST:
            return _simplify_constant_operand(op, a, b)
        case Op.ADD | Op.MUL | Op.AND | Op.OR, (a, b) if b.op == Op.CONST:
            return _simplify_constant_operand(op, b, a)
    return None


def _simplify_constant_operand(op: Op, constant: Expr, other: Expr) -> Expr | None:
    """Simplify a commutative operation in which `constant` is the identity element, or decides a condition."""
    if op == Op.AND:
        return other if constant.detail else constant
    if op == Op.OR:
        return constant if constant.detail else other
    identity_element = 1 if op == Op.MUL else 0
    return other if constant.equals(identity_element) else None


@contextmanager
def limit_node_count(*, enabled: bool = True) -> Iterator[None]:
    """Raise ValueError from `make_node` once the block has built too many nodes, as an endless loop would.

    With `enabled=False`, the block's nodes do not count toward an enclosing limit.
    """
    token = _node_counter.set(count() if enabled else None)
    try:
        yield
    finally:
        _node_counter.reset(token)


def walk(roots: Iterable[Expr], stop: Container[Expr] = frozenset()) -> list[Expr]:
    """Return the nodes under `roots` in post-order. Nodes in `stop` are included, but their arguments are skipped."""
    order: list[Expr] = []
    visited: set[Expr] = set()
    parents: list[tuple[Expr, Iterator[Expr]]] = []  # each unfinished node, and the iterator that yielded it
    remaining = iter(roots)
    while True:
        for expr in remaining:
            if expr in visited:
                continue
            visited.add(expr)
            if expr.args and expr not in stop:
                parents.append((expr, remaining))
                remaining = iter(expr.args)
                break
            order.append(expr)
        else:
            if not parents:
                return order
            expr, remaining = parents.pop()
            order.append(expr)


def with_args(expr: Expr, args: Iterable[Expr]) -> Expr:
    """Return `expr` with its arguments replaced by `args`."""
    args = tuple(args)
    if all(map(operator.is_, args, expr.args)):
        return expr
    return make_node(expr.op, *args, detail=expr.detail)


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], ExprLike]) -> tuple[Expr, ...]:
    """Apply `rule` to each node in post-order, except one that its new arguments simplify to another operation."""
    roots = tuple(roots)
    rewritten: dict[Expr, Expr] = {}
    for expr in walk(roots):
        rebuilt = with_args(expr, map(rewritten.__getitem__, expr.args)) if expr.args else expr
        rewritten[expr] = as_expr(rule(rebuilt)) if rebuilt.op == expr.op else rebuilt
    return tuple(rewritten[root] for root in roots)


def substitute(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """Apply all `replacements` simultaneously. The replacement expressions themselves are not searched."""
    roots = tuple(roots)
    substituted = dict(replacements)
    for expr in walk(roots, stop=replacements):
        if expr not in replacements:
            substituted[expr] = with_args(expr, map(substituted.__getitem__, expr.args))
    return tuple(substituted[root] for root in roots)
