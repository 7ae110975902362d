"""`Formula`: a named expression that other formulas can call, with its declared derivatives."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

from nonlin.ir.autodiff import ZERO, differentiate, multiply_chain_factors
from nonlin.ir.graph import Expr, ExprLike, as_number, make_node, make_variable, rewrite, substitute, walk
from nonlin.ir.opcodes import REDUCTIONS, Op
from nonlin.ir.primitives import row_sum
from nonlin.ir.tracing import FormulaFunction, trace

type RowRule = Callable[..., ExprLike | tuple[Expr, Expr, Expr]]

_ROWWISE_OPERATIONS = REDUCTIONS | {Op.POSITION, Op.MASK}
_CALL_COST = 10  # what a call adds to the operation count, which also limits the nesting depth of calls


class Formula:
    """A traced function of the variables `inputs`. A call in another formula keeps its declared derivatives."""

    def __init__(self, name: str, inputs: Sequence[Expr], body: Expr, derivative_text: str = "") -> None:
        self.name = name
        self.inputs = tuple(inputs)
        self.body = body
        self.derivative_text = derivative_text  # the derivative with respect to the first input, for display
        self.declared: dict[int, Formula] = {}  # declared derivatives, by input index
        self.rules: dict[str, RowRule] = {}  # differentiation rules of a row formula: see `rule`
        self.needs_float64 = False  # whether a row formula is too ill-conditioned for float32
        self.is_rowwise: bool = any(map(_is_rowwise_node, walk([body])))
        self.size: int = count_operations(body)  # what a call counts toward the operation limit
        self._derivative_cache: dict[int, Expr] = {}

    @classmethod
    def trace(cls, function: FormulaFunction, name: str | None = None) -> Formula:
        """Return the formula of `function`, with one input for each of its parameters. Usable as a decorator."""
        name = name or getattr(function, "__name__", "formula")
        inputs = [make_variable(parameter) for parameter in inspect.signature(function).parameters]
        return cls(name, inputs, trace(function, inputs))

    def __call__(self, *args: ExprLike) -> Expr:
        return make_node(Op.CALL, *args, detail=self)

    def __repr__(self) -> str:
        return self.name

    def substitute_inputs(self, expr: Expr, args: Sequence[Expr]) -> Expr:
        """Return `expr` with this formula's inputs replaced by `args`."""
        return substitute([expr], dict(zip(self.inputs, args, strict=True)))[0]

    def expand(self, args: Sequence[Expr]) -> Expr:
        """Return the body at `args`. Unlike a call, the result does not use the declared derivatives."""
        return self.substitute_inputs(self.body, args)

    def get_derivative(self, index: int, args: Sequence[Expr]) -> Expr:
        """Return the derivative with respect to input `index`, at `args`."""
        if derivative := self.declared.get(index):
            # Once a `where` such as ReLU's derivative is inlined, the chain rule selects 0 or the gradient directly.
            should_inline = derivative.body.op == Op.WHERE and not derivative.declared
            return derivative.expand(args) if should_inline else derivative(*args)
        if index not in self._derivative_cache:
            self._derivative_cache[index] = differentiate(self.body, self.inputs[index])
        return self.substitute_inputs(self._derivative_cache[index], args)

    def declare[F: FormulaFunction](self, order: int = 1, wrt: int = 0) -> Callable[[F], F]:
        """Return a decorator that declares its function as the derivative of `order` with respect to input `wrt`.

        This modifies the formula in place, whereas `with_derivative` returns a copy.
        """

        def register_derivative(function: F) -> F:
            formula = self
            for _ in range(order - 1):
                derived = Formula(f"{formula.name}'", self.inputs, formula.get_derivative(wrt, self.inputs))
                formula = formula.declared.setdefault(wrt, derived)
            formula.declared[wrt] = Formula(f"{formula.name}'", self.inputs, trace(function, self.inputs))
            return function

        return register_derivative

    def with_derivative(self, order: int, wrt: int, function: FormulaFunction) -> Formula:
        """Return a copy with one more declared derivative. This formula and its callers are unchanged."""
        copies: dict[Formula, Formula] = {}

        def copy_formula(original: Formula) -> Formula:
            copy = Formula(original.name, original.inputs, original.body, original.derivative_text)
            copies[original] = copy
            copy.size = original.size
            copy.declared = {index: copy_formula(derivative) for index, derivative in original.declared.items()}
            return copy

        def replace_callee(expr: Expr) -> Expr:
            return copies[expr.detail](*expr.args) if expr.detail in copies else expr

        def replace_callees(formula: Formula) -> None:
            """Redirect calls to the copies: a derivative may call its own formula, as tanh's second derivative does."""
            if any(node.detail in copies for node in walk([formula.body])):
                (formula.body,) = rewrite([formula.body], replace_callee)
            for derivative in formula.declared.values():
                replace_callees(derivative)

        result = copy_formula(self)
        result.declare(order, wrt)(function)
        replace_callees(result)
        for copy in copies.values():
            copy._derivative_cache.clear()
        return result

    def rule[F: RowRule](self, *names: str) -> Callable[[F], F]:
        """Return a decorator that registers a row formula's differentiation rule under each of `names`.

        The body of a formula with rules is never differentiated. `y` is the formula's result.

        - "vjp" and "jvp", for the first input, take `(y, vector, *inputs)`. A formula with one result per row needs
          neither if it has a rule under that input's name.
        - "jacobian" takes `(y, *inputs)` and returns (d, a, b): d_i on the diagonal, and -a_i * b_j elsewhere.
        - A rule under an input's name takes `(y, *inputs)` and returns the derivative with respect to that input.
        """

        def register_rule(function: F) -> F:
            self.rules.update(dict.fromkeys(names, function))
            return function

        return register_rule

    def _apply_input_rules(self, y: Expr) -> list[tuple[int, Expr]]:
        """Return (index, derivative) for each input of the call `y` that has a rule under its name."""
        return [
            (index, as_number(rule(y, *y.args)))
            for index, variable in enumerate(self.inputs)
            if (rule := self.rules.get(variable.detail.name))
        ]

    def vjp(self, y: Expr, cotangent: Expr) -> list[tuple[Expr, Expr]]:
        """Return (argument, per-element gradient) pairs for the call `y`."""
        gradients = [
            (y.args[index], multiply_chain_factors(derivative, cotangent))
            for index, derivative in self._apply_input_rules(y)
        ]
        if "vjp" in self.rules:
            gradients.append((y.args[0], as_number(self.rules["vjp"](y, cotangent, *y.args))))
        return gradients

    def jvp(self, y: Expr, tangents: Sequence[Expr]) -> Expr:
        """Return the tangent of the call `y`, given the `tangents` of its arguments."""
        result = ZERO
        for index, derivative in self._apply_input_rules(y):
            result += multiply_chain_factors(derivative, tangents[index])
        if not y.varies:
            return row_sum(result)
        if tangents[0].equals(0):
            return result
        return result + as_number(self.rules["jvp"](y, tangents[0], *y.args))


def _is_rowwise_node(expr: Expr) -> bool:
    return expr.op in _ROWWISE_OPERATIONS or (expr.op == Op.CALL and expr.detail.is_rowwise)


def _is_row_call_without_rules(expr: Expr) -> bool:
    return expr.op == Op.CALL and expr.detail.is_rowwise and not expr.detail.rules


def count_operations(body: Expr) -> int:
    """Return the size of `body` for the operation limit. A call counts as its callee's size plus `_CALL_COST`."""
    nodes = walk([body])
    if any(map(_is_row_call_without_rules, nodes)):
        nodes = walk([expand_row_formulas(body)])
    call_cost = sum(_CALL_COST + node.detail.size for node in nodes if node.op == Op.CALL)
    return call_cost + sum(1 for node in nodes if node.args and node.op != Op.CALL)


def expand_row_formulas(expr: Expr) -> Expr:
    """Inline each call of a row formula that has no rules, since autodiff must see every reduction."""
    return rewrite([expr], _expand_row_call)[0]


def _expand_row_call(expr: Expr) -> Expr:
    if not _is_row_call_without_rules(expr):
        return expr
    # Expand the body before substituting the arguments, so that nested calls do not traverse them again.
    callee = expr.detail
    return callee.substitute_inputs(expand_row_formulas(callee.body), expr.args)
