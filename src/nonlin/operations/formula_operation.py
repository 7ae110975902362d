"""An operation that is defined by one formula of its inputs and parameters, as `nl.activation` creates."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nonlin.ir import serialization
from nonlin.ir.autodiff import ONE, pullback
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, rewrite
from nonlin.ir.opcodes import Op
from nonlin.ir.printer import format_derivative
from nonlin.ir.tracing import get_vector_name
from nonlin.operations.differentiable import DifferentiableOperation
from nonlin.operations.operation import OPTION_NAMES, REQUIRED, Symbols


@dataclass(frozen=True, eq=False, kw_only=True)
class FormulaOperation(DifferentiableOperation):
    formula: Formula  # takes the inputs and then the parameters, with one argument per coefficient of a vector

    @property
    def derivative_formula(self) -> str:
        if self.formula.derivative_text:
            return self.formula.derivative_text
        if self.formula.is_rowwise:
            return f"d y_i / d x_j, where y = {self.text}"
        if len(self.data) == 1:
            return format_derivative(self.formula, 0)
        return f"in gate, {format_derivative(self.formula, 0)}; in up, {format_derivative(self.formula, 1)}"

    @cached_property
    def vectors(self) -> Mapping[str, int]:
        return Counter(filter(None, map(get_vector_name, self.formula.inputs)))

    @cached_property
    def constants(self) -> dict[str, float]:
        """An omitted optional parameter is NaN, which is what `ops.is_given` tests for."""
        constants = dict(super().constants)
        for name, default in self.defaults.items():
            if default is None and name not in OPTION_NAMES:
                constants[name] = math.nan
        for name, default in self.defaults.items():
            if type(default) is tuple:
                constants.update(zip(self.get_symbol_names(name), default, strict=True))
        return constants

    def build_formula_arguments(self, symbols: Symbols, first_input: Expr) -> list[Expr]:
        """Return the arguments of `formula`: `first_input`, and then the others from `symbols`."""
        return [first_input, *(symbols[variable.detail.name] for variable in self.formula.inputs[1:])]

    def get_stored_formulas(self) -> Sequence[Formula]:
        return [self.formula]

    def get_stored_fields(self) -> dict[str, Hashable]:
        """Return the other fields that a pickle stores. The keys are part of the format."""
        return {"slope_text": self.formula.derivative_text}

    def serialize(self, built_in_formulas: Mapping[str, Formula]) -> Hashable:
        formulas = serialization.encode(self.get_stored_formulas(), built_in_formulas)
        defaults = tuple(
            (name, _serialize_default(value)) for name, value in self.defaults.items() if name not in OPTION_NAMES
        )
        domain = tuple(map(str, self.domain))
        return "formula", formulas, self.doc, self.text, defaults, domain, tuple(self.get_stored_fields().items())

    def has_gradient(self, parameter: str) -> bool:
        """Return False if the derivative with respect to `parameter` is 0 by construction."""
        symbols = self.make_symbols([variable.detail.name for variable in self.formula.inputs], per_row=self.defaults)
        y = self.build_expression(symbols)
        cotangent = symbols[self.data[0]] * 0 + ONE
        variables = [symbols[name] for name in self.get_symbol_names(parameter)]
        gradients = pullback([y], [cotangent], variables, [True])
        return not all(gradient.equals(0) for gradient in rewrite(gradients, _remove_nan_guards))


def _remove_nan_guards(expr: Expr) -> Expr:
    """Remove the operations that only propagate or suppress NaN, so that a zero derivative becomes the constant 0."""
    if expr.op in (Op.PROPAGATE_NAN, Op.SATURATING):
        return expr.args[0]
    if expr.op in (Op.ROW_SUM, Op.MUL, Op.ZERO_WHERE):
        candidates = expr.args[:1] if expr.op == Op.ROW_SUM else expr.args
        return next((argument for argument in candidates if argument.equals(0)), expr)
    if expr.op == Op.CALL:
        return rewrite([expr.detail.expand(expr.args)], _remove_nan_guards)[0]
    return expr


def _serialize_default(default: object) -> Hashable:
    """Encode a default as None (required), "optional", a float, or an array's (dtype name, shape, values)."""
    if default is REQUIRED:
        return None
    if default is None:
        return "optional"
    if type(default) is float:
        return default
    array = np.asarray(default)
    return array.dtype.name, array.shape, tuple(array.ravel().tolist())
