"""Losses: a formula for each element or row, a reduction, and the gradient from the same pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from nonlin.ir.autodiff import ONE, pullback
from nonlin.ir.graph import Expr, as_number, make_variable
from nonlin.ir.primitives import by_precision, propagate_nan, row_max, row_sum, where
from nonlin.kernels import dtypes
from nonlin.kernels.dtypes import DType
from nonlin.operations.call_builder import (
    SCALAR_SPEC,
    CallBuilder,
    KernelInputs,
    Placeholder,
    ResultSpec,
    broadcast_placeholders,
)
from nonlin.operations.operation import Operation, Symbols

_DIVISOR = make_variable("divisor", "helper", per_row=True)
_WEIGHT_SCALE = make_variable("scale", "helper", per_row=True)
_REPEAT_COUNT = make_variable("copies", "helper", per_row=True)
_RESCALE_FACTOR = by_precision(2.0**64, 2.0**512)


class MeanDivisor(NamedTuple):
    """The divisor of a mean. With no `inputs`, the loss is not divided.

    The division is applied to each term's weight, before the term is complete, so no term overflows if the mean is
    representable.
    """

    inputs: KernelInputs

    @classmethod
    def from_count(cls, count: Placeholder) -> MeanDivisor:
        return cls({_DIVISOR: count})

    @classmethod
    def from_weights(
        cls, builder: CallBuilder, inputs: KernelInputs, weight: Expr, repeat_count: Placeholder, dtype: DType
    ) -> MeanDivisor:
        """Add a kernel that computes the divisor, `repeat_count * sum(weight)`.

        The weights are first scaled by a power of two, so that neither their sum nor its reciprocal overflows.
        """
        max_weight = row_max(abs(weight))
        is_huge = max_weight * max_weight > _RESCALE_FACTOR
        scale_down = 1 / _RESCALE_FACTOR
        is_tiny = max_weight * max_weight * _RESCALE_FACTOR < 1
        scale = where(is_huge, scale_down, where(is_tiny, _RESCALE_FACTOR, 1))
        divisor, weight_scale = builder.add_kernel(
            inputs | {_REPEAT_COUNT: repeat_count},
            [(row_sum(weight * scale) * _REPEAT_COUNT, SCALAR_SPEC), (scale, SCALAR_SPEC)],
            row_axes=broadcast_placeholders(inputs.values()).axes,
            per_row=[True, True],
            dtype=dtypes.promote(dtype, dtypes.FLOAT32),
        )
        return cls({_DIVISOR: divisor, _WEIGHT_SCALE: weight_scale})

    def normalize_weight(self, weight: Expr) -> Expr:
        if _WEIGHT_SCALE in self.inputs:
            weight = weight * _WEIGHT_SCALE
        return weight * (1 / _DIVISOR) if self.inputs else weight

    def zero_if_empty(self, loss: Expr) -> Expr:
        """Return `loss`, or 0 if the divisor is 0."""
        return where(_DIVISOR == 0, 0, loss) if self.inputs else loss


NO_DIVISOR = MeanDivisor({})


@dataclass(frozen=True, eq=False, kw_only=True)
class LossOperation(Operation):
    """The base class of the losses. `reduction` is "mean", "sum" or "none", and the mean of no terms is 0."""

    kind = "loss"
    function: Callable[..., Expr]
    gradient_text: str  # for display

    @property
    def derivative_formula(self) -> str:
        return self.gradient_text

    def build_loss_term(self, builder: CallBuilder) -> tuple[KernelInputs, Expr]:
        """Return the kernel's inputs, and the loss of one element or row, which is already divided for a mean."""
        raise NotImplementedError

    def value(self, builder: CallBuilder) -> ResultSpec:
        return self._add_loss_kernel(builder, with_gradient=False)[0]

    def value_and_grad(self, builder: CallBuilder) -> tuple[ResultSpec, ...]:
        return self._add_loss_kernel(builder, with_gradient=True)

    def _add_loss_kernel(self, builder: CallBuilder, with_gradient: bool) -> tuple[ResultSpec, ...]:
        reduction = builder.options["reduction"]
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        inputs, loss = self.build_loss_term(builder)
        prediction = next(iter(inputs))
        prediction_spec = inputs[prediction].spec
        is_per_row = bool(builder.row_axes)

        # A kernel sums each output over the axes that its spec omits.
        unreduced_spec = prediction_spec.reduce_axes(builder.row_axes, keepdims=False)
        outputs = [(loss, unreduced_spec if reduction == "none" else SCALAR_SPEC)]
        if with_gradient:
            (gradient,) = pullback([loss], [ONE], [prediction], [not is_per_row])
            outputs.append((gradient, prediction_spec))
        return tuple(map(ResultSpec.from_value, builder.add_kernel(inputs, outputs, per_row=[is_per_row])))


@dataclass(frozen=True, eq=False, kw_only=True)
class ElementwiseLoss(LossOperation):
    """A loss whose `function` takes a prediction, a target, a weight, and any other parameters, which default to 1.

    It has a `where` operand only for masked arrays.
    """

    divides_by_weight: bool  # a weighted mean divides by the sum of the weights, instead of the element count

    def build_loss_term(self, builder: CallBuilder) -> tuple[KernelInputs, Expr]:
        symbols = self.make_symbols(builder.operands)
        prediction_name = self.data[0]
        prediction_spec = builder.operands[prediction_name].spec
        prediction_shape = builder.get_example_shape(prediction_name)
        for name in builder.operands:
            builder.check_broadcastable(name, prediction_name, prediction_spec, prediction_shape)

        weight = symbols.get("weight", ONE)
        divisor = NO_DIVISOR
        if builder.options["reduction"] == "mean":
            divisor, weight = self._build_divisor(builder, symbols, weight)

        prediction = symbols[prediction_name]
        parameters = [symbols.get(name, ONE) for name in self.defaults if name not in ("weight", "reduction")]
        loss = self.function(prediction, symbols["target"], divisor.normalize_weight(weight), *parameters)
        if len(builder.operands) > len(self.data):  # NaN must propagate through a weight of 0
            loss = propagate_nan(propagate_nan(loss, symbols["target"]), prediction)
        if "where" in symbols:
            loss = where(symbols["where"], loss, 0)
        return builder.get_kernel_inputs(symbols) | divisor.inputs, divisor.zero_if_empty(loss)

    def _build_divisor(self, builder: CallBuilder, symbols: Symbols, weight: Expr) -> tuple[MeanDivisor, Expr]:
        """Return the divisor of the mean, and the weight that each term must still be multiplied by."""
        prediction = builder.operands[self.data[0]]
        divisor_term = ONE
        divisor_names = ["where"] if "where" in symbols else []
        if self.divides_by_weight and "weight" in symbols:
            if builder.operands["weight"].spec.spanned_axes:
                divisor_term = weight
                divisor_names.append("weight")
            else:  # a uniform weight cancels, unless it is 0
                weight = as_number(weight != 0)
        if not divisor_names:
            return MeanDivisor.from_count(builder.count_elements(prediction, prediction.spec.spanned_axes)), weight

        inputs = {symbols[name]: builder.operands[name] for name in divisor_names}
        repeated_axes = prediction.spec.spanned_axes - broadcast_placeholders(inputs.values()).spanned_axes
        repeat_count = builder.count_elements(prediction, repeated_axes)
        if "where" in symbols:
            divisor_term = where(symbols["where"], divisor_term, 0)
        dtype = builder.get_result_dtype(builder.get_kernel_inputs(symbols))
        return MeanDivisor.from_weights(builder, inputs, divisor_term, repeat_count, dtype), weight
