"""Element-wise activations, and the gated units that are built from them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from nonlin.ir.analysis import is_nan_propagated
from nonlin.ir.autodiff import differentiate
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, make_variable, walk
from nonlin.ir.primitives import propagate_nan, where
from nonlin.ir.special import multiply_no_nan
from nonlin.kernels import dtypes
from nonlin.operations import jacobians
from nonlin.operations.call_builder import CallBuilder, Placeholder, ResultSpec
from nonlin.operations.differentiable import Differentiator
from nonlin.operations.formula_operation import FormulaOperation
from nonlin.operations.operation import Symbols
from nonlin.operations.validation import Condition, Domain

_DERIVATIVE_ORDERS = (1, 2, 3, 4)
_OUTPUT_DOMAIN_ERROR_TEMPLATE = " supports from_output=True only when {}; pass the input instead"


class ElementwiseBase(FormulaOperation):
    """The methods of operations whose result at an element depends only on the inputs at that element."""

    def build_first_input(self, symbols: Symbols) -> Expr:
        """Return the first input, plus the call's `bias` if it has one."""
        x = symbols[self.data[0]]
        return x + symbols["bias"] if self.has_input_bias(symbols) else x

    def _add_derivative_kernel(self, builder: CallBuilder, order: int, is_last: bool) -> list[Placeholder]:
        """Add a kernel that returns the derivative of the given order with respect to each input."""
        symbols = self.prepare_symbols(builder)

        def build_derivative(y: Expr, x: Expr) -> Expr:
            first_derivative = differentiate(y, x)
            derivative = first_derivative
            for _ in range(order - 1):
                derivative = differentiate(derivative, x)
                if builder.options.get("from_output"):
                    # x holds the output, so the chain rule adds a factor. Where it is 0, the other may be infinite.
                    derivative = multiply_no_nan(first_derivative, derivative)
            return derivative

        derivatives = self.build_derivatives(
            builder, symbols, lambda y: [build_derivative(y, symbols[name]) for name in self.data]
        )
        outputs = [(derivative, builder.broadcast_spec) for derivative in derivatives]
        return self.add_kernel(builder, symbols, outputs, is_last=is_last)

    def derivative(self, builder: CallBuilder) -> ResultSpec | tuple[ResultSpec, ...]:
        requested_order = builder.options["order"]
        order = next((order for order in _DERIVATIVE_ORDERS if order == requested_order), None)
        if order is None or isinstance(requested_order, bool):
            raise ValueError(f"order must be 1, 2, 3 or 4, got {requested_order!r}")
        results = tuple(map(ResultSpec.from_value, self._add_derivative_kernel(builder, order, is_last=True)))
        return results if len(results) > 1 else results[0]

    def jacobian(self, builder: CallBuilder) -> ResultSpec | tuple[ResultSpec, ...]:
        if not builder.broadcast_spec.axes:
            raise ValueError(f"{self.name}.jacobian requires an input with ndim >= 1; for a scalar, call derivative")
        dtype = jacobians.add_size_check(builder, self.name, self.make_symbols(builder.operands), (-1,))
        axes = tuple((axis,) for axis in (*builder.broadcast_spec.axes, -1))
        diagonals = self._add_derivative_kernel(builder, order=1, is_last=False)
        results = tuple(
            ResultSpec(jacobians.assemble_matrices(builder, [diagonal], dtype), axes) for diagonal in diagonals
        )
        return results if len(results) > 1 else results[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class ElementwiseOperation(ElementwiseBase):
    kind = "elementwise"
    output_derivative: Formula | None = None  # the derivative as a formula of the output, valid within `output_domain`
    output_domain: tuple[Condition, ...] = ()
    saves_output: bool = False  # the derivative loses no accuracy when it is computed from the rounded output

    def get_stored_formulas(self) -> Sequence[Formula]:
        return [self.formula, self.output_derivative] if self.output_derivative else [self.formula]

    def get_stored_fields(self) -> dict[str, Hashable]:
        return {
            **super().get_stored_fields(),
            "output_domain": tuple(map(str, self.output_domain)),
            "saves_output": self.saves_output,
        }

    @cached_property
    def gated(self) -> GatedOperation:
        """The operation f(gate) * up."""
        name = f"gated({self.name})"
        text = f"{self.name}(gate) * up"
        parameters = self.formula.inputs[1:]
        gate = make_variable("gate")
        up = make_variable("up")
        body = propagate_nan(self.formula(gate, *parameters), gate) * up
        return GatedOperation(
            name=name,
            doc=text,
            text=text,
            formula=Formula(name, [gate, up, *parameters], body),
            defaults=self.defaults,
            domain=self.domain,
            gate_operation=self,
        )

    def _apply_formula(self, formula: Formula, x: Expr, symbols: Symbols) -> Expr:
        y = formula(*self.build_formula_arguments(symbols, x))
        return _apply_mask(symbols, propagate_nan(y, x))

    def build_expression(self, symbols: Symbols) -> Expr:
        return self._apply_formula(self.formula, self.build_first_input(symbols), symbols)

    def differentiate_from_output(self, symbols: Symbols, differentiator: Differentiator) -> Sequence[Expr]:
        if not self.output_derivative:
            return super().differentiate_from_output(symbols, differentiator)
        # x already holds the output, so the value is the identity, but with the activation's derivative.
        identity = Formula(self.name, self.formula.inputs, self.formula.inputs[0])
        identity.declared[0] = self.output_derivative
        return differentiator(self._apply_formula(identity, symbols["x"], symbols))

    def can_save_output(self, symbols: Symbols) -> bool:
        """`output_domain` must hold at compile time, which requires its parameters to be constants."""
        if not self.saves_output:
            return False
        if not self.output_domain:
            return True
        domain = Domain(self.name, self.output_domain, "")
        return domain.is_satisfied(*map(symbols.get, domain.names)).equals(1)

    def prepare_symbols(self, builder: CallBuilder) -> Symbols:
        if builder.options.get("from_output") and self.output_derivative:
            builder.add_domain_checks(self.name, self.output_domain, _OUTPUT_DOMAIN_ERROR_TEMPLATE)
            dtype = builder.operands["x"].spec.dtype
            if dtype is not None and dtype.itemsize == 2 and dtypes.get_kind(dtype) == "f":
                _round_bounds(builder, self.output_derivative, partial(dtypes.round_to_half, dtype))
        return super().prepare_symbols(builder)


@dataclass(frozen=True, eq=False, kw_only=True)
class GatedOperation(ElementwiseBase):
    """A formula of `gate` and `up`. A call's `bias` is added to `gate`."""

    kind = "gated"
    data: tuple[str, ...] = ("gate", "up")
    gate_operation: ElementwiseOperation | None = None  # f, if this operation is `f.gated`

    def serialize(self, built_in_formulas: Mapping[str, Formula]) -> Hashable:
        if self.gate_operation:
            return "gated", self.gate_operation.serialize(built_in_formulas)
        return super().serialize(built_in_formulas)

    def build_expression(self, symbols: Symbols) -> Expr:
        gate = self.build_first_input(symbols)
        y = self.formula.expand(self.build_formula_arguments(symbols, gate))
        if not is_nan_propagated(y, gate):
            y = propagate_nan(y, gate)
        return _apply_mask(symbols, y)


def _apply_mask(symbols: Symbols, y: Expr) -> Expr:
    """Set `y` to 0 at masked elements. These operations have a `where` operand only for masked arrays."""
    return where(symbols["where"], y, 0) if "where" in symbols else y


def _round_bounds(builder: CallBuilder, derivative: Formula, round_scalar: Callable[[float], float]) -> None:
    """Round the scalar parameters that `derivative` compares with.

    A half-precision output that was clamped to a bound equals that bound only if the bound is rounded too.
    """
    compared_values = {argument for expr in walk([derivative.body]) if expr.is_condition for argument in expr.args}
    for parameter in derivative.inputs[1:]:
        if parameter not in compared_values:
            continue
        name = parameter.detail.name
        bound = builder.operands.get(name) or builder.add_constant(builder.constants[name])
        if bound.spec.dtype is None:
            builder.operands[name] = builder.add_step(round_scalar, bound)
