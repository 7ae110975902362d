"""The four types of activation, and their public methods. `operations` defines what each method computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NoReturn

from nonlin.core.activation import Activation
from nonlin.core.properties import Properties, measure_properties
from nonlin.dispatch.methods import prepared_method
from nonlin.formatting import format_names
from nonlin.ir.formula import Formula
from nonlin.ir.rewrites import wrap_stabilized
from nonlin.ir.tracing import FormulaFunction, trace
from nonlin.operations.elementwise import ElementwiseOperation, GatedOperation
from nonlin.operations.losses import LossOperation
from nonlin.operations.rowwise import RowwiseOperation
from nonlin.operations.validation import parse_conditions


class Elementwise(Activation[ElementwiseOperation]):
    """A function of each element. Its parameters are scalars, or arrays that broadcast against the input."""

    _cached_properties: tuple[ElementwiseOperation, Properties] | None = None  # valid for that operation only

    @prepared_method("x", bias=None, out=None)
    def __call__(self, *args: object, **parameters: object) -> object:
        """Return f(x + bias). `out=x` computes it in place."""

    @prepared_method("x", order=1, from_output=False, bias=None, out=None)
    def derivative(self, *args: object, **parameters: object) -> object:
        """Return f'(x), or a higher derivative up to `order=4`. With `from_output`, pass f's output as `x`."""

    @prepared_method("x", "grad", wrt=None, from_output=False, bias=None, out=None)
    def vjp(self, *args: object, **parameters: object) -> object:
        """Return the vector-Jacobian product grad * f'(x), which is the backward pass, in one pass over memory.

        `wrt` names the operands to differentiate with respect to: "x", "bias", a parameter, or several of them. Each
        gradient is summed to its operand's shape. `out` receives the first.
        """

    @prepared_method("x", "tangent", from_output=False, bias=None, out=None)
    def jvp(self, *args: object, **parameters: object) -> object:
        """Return the Jacobian-vector product tangent * f'(x), for forward-mode autodiff, in one pass over memory."""

    @prepared_method("x", from_output=False, bias=None, out=None)
    def jacobian(self, *args: object, **parameters: object) -> object:
        """Return the diagonal matrices d y_i / d x_j over the last axis, with shape (..., n, n)."""

    @cached_property
    def gated(self) -> Gated:
        """The gated unit f(gate) * up."""
        gated_unit = Gated(self.operation.gated, self.bound)
        self._register_descendant(gated_unit)
        return gated_unit

    @property
    def properties(self) -> Properties:
        """The function's range, shape and gain, measured at its current parameters."""
        if self._cached_properties is None or self._cached_properties[0] is not self.operation:
            self._cached_properties = (self.operation, measure_properties(self))
        return self._cached_properties[1]

    def declare[F: FormulaFunction](self, order: int = 1, wrt: str = "x") -> Callable[[F], F]:
        """Return a decorator that replaces an automatic derivative with a formula of x and the parameters.

        This changes the activation and those that were bound from it. Earlier copies, and earlier formulas that call
        it, do not change.
        """
        input_names = [variable.detail.name for variable in self.operation.formula.inputs]
        if wrt not in input_names:
            raise ValueError(f"wrt must be one of {format_names(input_names, len(input_names))}, got {wrt!r}")

        def decorator(function: F) -> F:
            formula = self.operation.formula.with_derivative(order, input_names.index(wrt), wrap_stabilized(function))
            self._replace_operation(replace(self.operation, formula=formula))
            return function

        return decorator

    def declare_from_output[F: FormulaFunction](
        self, *, domain: Sequence[str] = (), enough: bool = False
    ) -> Callable[[F], F]:
        """Return a decorator that declares the derivative as a formula of the output and the parameters.

        The formula must be valid within `domain`. Set `enough` if it loses no accuracy on a rounded output; autograd
        can then save the output instead of the input.
        """

        def decorator(function: F) -> F:
            inputs = self.operation.formula.inputs
            conditions = parse_conditions(self.operation.defaults, domain)
            derivative = Formula(f"{self.name}'", inputs, trace(wrap_stabilized(function), inputs))
            operation = replace(
                self.operation, output_derivative=derivative, output_domain=conditions, saves_output=enough
            )
            self._replace_operation(operation)
            return function

        return decorator

    def _replace_operation(self, operation: ElementwiseOperation) -> None:
        """Switch this activation and its descendants to `operation`. Other holders of the old one are unaffected."""
        self._set_operation(operation)
        for descendant in list(self._descendants.values()):
            descendant._set_operation(operation.gated if isinstance(descendant, Gated) else operation)


class Gated(Activation[GatedOperation]):
    """A function of two inputs, such as f(gate) * up. `bias` is added to `gate`."""

    @prepared_method("gate", "up", bias=None, out=None)
    def __call__(self, *args: object, **parameters: object) -> object:
        """Return f(gate + bias, up), in one pass over memory."""

    @prepared_method("gate", "up", order=1, bias=None)
    def derivative(self, *args: object, **parameters: object) -> object:
        """Return the partial derivatives with respect to `gate` and `up`."""

    @prepared_method("gate", "up", "grad", wrt=("gate", "up"), bias=None, out=None)
    def vjp(self, *args: object, **parameters: object) -> object:
        """Return the gradient of each operand in `wrt`, summed to that operand's shape, in one pass over memory."""

    @prepared_method("gate", "up", "tangent_gate", "tangent_up", bias=None, out=None)
    def jvp(self, *args: object, **parameters: object) -> object:
        """Return the tangent of the result, given the tangents of both inputs."""

    @prepared_method("gate", "up", bias=None)
    def jacobian(self, *args: object, **parameters: object) -> object:
        """Return the diagonal Jacobians with respect to `gate` and `up`, each with shape (..., n, n)."""

    def __repr__(self) -> str:
        gate_operation = self.operation.gate_operation
        return f"gated({self._format_call(gate_operation.name)})" if gate_operation else super().__repr__()


class Rowwise(Activation[RowwiseOperation]):
    """A function of each row: the elements along `axis` for which `where` is true."""

    @prepared_method("x", where=None, dtype=None, out=None)
    def __call__(self, *args: object, **parameters: object) -> object:
        """Apply the function to each row.

        `axis` (or `dim`) is an int, a tuple of ints, or None for all axes. `dtype` is the dtype of the result.
        """

    @prepared_method("x", "grad", wrt=None, from_output=False, where=None, out=None)
    def vjp(self, *args: object, **parameters: object) -> object:
        """Return `grad` times the Jacobian, without building it. See `Elementwise.vjp` for `wrt`."""

    @prepared_method("x", "tangent", from_output=False, where=None, out=None)
    def jvp(self, *args: object, **parameters: object) -> object:
        """Return the Jacobian times `tangent`, without building the Jacobian."""

    @prepared_method("x", from_output=False, where=None, out=None)
    def jacobian(self, *args: object, **parameters: object) -> object:
        """Return d y_i / d x_j for each row, with shape (*batch, n, n), or (*batch, n) if a row has one result."""

    def derivative(self, *args: object, **parameters: object) -> NoReturn:
        """Raise TypeError. Use `jacobian` or `vjp` instead."""
        raise TypeError(
            f"{self.name} is row-wise, so it has no element-wise derivative; call {self.name}.jacobian(x) for the "
            f"matrix, or {self.name}.vjp(x, grad) for the backward pass"
        )


class Loss(Activation[LossOperation]):
    """A loss. `reduction` is "mean", "sum" or "none", and the mean of no terms is 0."""

    @prepared_method()
    def __call__(self, *args: object, **parameters: object) -> object:
        """Return the loss of a prediction, or of logits, against a target. `help` on a loss lists its parameters."""

    @prepared_method()
    def value_and_grad(self, *args: object, **parameters: object) -> object:
        """Return the loss and its gradient with respect to the first argument, in one pass over memory.

        With reduction="none", the gradient is that of the sum of the losses.
        """


ACTIVATION_TYPES: dict[str, type[Activation]] = {
    "elementwise": Elementwise,
    "gated": Gated,
    "rowwise": Rowwise,
    "loss": Loss,
}
