"""The fused programs of a training step. Arrays have one row per example and one column per unit."""

from functools import cache
from typing import NamedTuple

from nonlin.array_types import FloatArray
from nonlin.backends.cpu.task_lists import BindableProgram
from nonlin.core.activation_types import Elementwise
from nonlin.ir.autodiff import pullback
from nonlin.ir.graph import Expr, make_variable
from nonlin.ir.primitives import by_precision, clamp_min, fma, row_sum, sqrt, where
from nonlin.ir.program import Program
from nonlin.sklearn.losses import OutputLoss
from nonlin.sklearn.network import get_learned_parameter_names

UNIT_AXES = (-1,)

# The leading dot avoids collisions with the parameter names of a user's activation.
PRODUCT = make_variable(".product")  # inputs @ coef
BIAS = make_variable(".bias")
GRAD = make_variable(".grad")
NOISE = make_variable(".noise")  # uniform in [0, 1)
DROPOUT = make_variable(".dropout")

FLUSH_THRESHOLD = by_precision(1e-16, 1e-140)  # A small fraction of its square is still a normal number.


class HiddenLayerPrograms(NamedTuple):
    """Both programs take (product, bias, *bound parameters), followed by (noise, dropout) if there is dropout.

    `backward` also takes the output's gradient. It returns the gradient with respect to the product, and each
    element's contribution to the gradients of the learned parameters.
    """

    forward: BindableProgram
    backward: BindableProgram


def flatten_bound_parameters(activation: Elementwise) -> dict[str, FloatArray | float]:
    """Return the parameters that are kernel inputs rather than constants, with each vector split into coefficients."""
    operation = activation.operation
    parameters: dict[str, FloatArray | float] = {}
    for name, value in activation.presets.items():
        parts = value if name in operation.vectors else [value]
        parameters.update(zip(operation.get_symbol_names(name), parts, strict=True))
    return parameters


def get_hidden_layer_programs(activation: Elementwise, has_dropout: bool) -> HiddenLayerPrograms:
    """Return a hidden layer's programs. They are cached on the activation's operation, and so share its lifetime."""
    bound_names = tuple(flatten_bound_parameters(activation))
    learned_names = get_learned_parameter_names(activation)
    key = ("hidden layer", bound_names, has_dropout, learned_names)
    return activation.operation.program_cache.get_or_create(
        key, lambda: _build_hidden_layer_programs(activation, bound_names, learned_names, has_dropout)
    )


def _build_hidden_layer_programs(
    activation: Elementwise, bound_names: tuple[str, ...], learned_names: tuple[str, ...], has_dropout: bool
) -> HiddenLayerPrograms:
    symbols = activation.operation.make_symbols(bound_names)
    inputs = (PRODUCT, BIAS, *(symbols[name] for name in bound_names))
    output = activation.operation.build_expression(symbols | {"x": PRODUCT + BIAS})
    if has_dropout:
        inputs += (NOISE, DROPOUT)
        output = where(NOISE < DROPOUT, 0, output * (1 / (1 - DROPOUT)))
    gradients = pullback([output], [GRAD], [PRODUCT, *(symbols[name] for name in learned_names)], [True])
    forward = Program(inputs, (output,), (False,))
    backward = Program((*inputs, GRAD), gradients, (False,) * len(gradients))
    return HiddenLayerPrograms(BindableProgram(forward), BindableProgram(backward))


@cache
def build_loss_program(output_loss: OutputLoss) -> BindableProgram:
    """Map (product, bias, target, normalized sample weight) to each example's weighted loss and its gradient."""
    logits = PRODUCT + BIAS
    sample_weight = make_variable("sample_weight", per_row=True)
    target = make_variable("target", per_row=output_loss.has_index_targets)
    loss = output_loss.build_expression(logits, target)
    (gradient,) = pullback([loss], [sample_weight], [PRODUCT], [False])
    outputs = (loss * sample_weight, _flush_to_zero(gradient))
    return BindableProgram(Program((PRODUCT, BIAS, target, sample_weight), outputs, (True, False)), UNIT_AXES)


@cache
def build_adam_program() -> BindableProgram:
    """Build the update from (weight, both moments, gradient, 1 - beta_1, 1 - beta_2, epsilon, decay, learning rate)."""
    names = ("weight", "mean", "square", "grad", "mean_rate", "square_rate", "epsilon", "decay", "learning_rate")
    inputs = tuple(map(make_variable, names))
    weight, mean, square, grad, mean_rate, square_rate, epsilon, decay, learning_rate = inputs
    grad = _flush_to_zero(fma(decay, weight, grad))
    mean = _flush_to_zero(fma(mean_rate, grad - mean, mean))
    square = clamp_min(fma(square_rate, fma(grad, grad, -square), square), FLUSH_THRESHOLD * FLUSH_THRESHOLD)
    step = -learning_rate * mean / (sqrt(square) + epsilon)
    return _build_update_program(inputs, step, mean, square)


@cache
def build_sgd_program(nesterov: bool) -> BindableProgram:
    """Build the update from (weight, velocity, gradient, momentum, decay, learning rate)."""
    inputs = tuple(map(make_variable, ("weight", "velocity", "grad", "momentum", "decay", "learning_rate")))
    weight, velocity, grad, momentum, decay, learning_rate = inputs
    gradient_step = -learning_rate * fma(decay, weight, grad)
    velocity = _flush_to_zero(fma(momentum, velocity, gradient_step))
    step = fma(momentum, velocity, gradient_step) if nesterov else velocity
    return _build_update_program(inputs, step, velocity)


def _build_update_program(inputs: tuple[Expr, ...], step: Expr, *moments: Expr) -> BindableProgram:
    """Output the new weights, the new moments, and each row's sum of the old weights' squares."""
    weight = inputs[0]
    elementwise_outputs = (weight + step, *moments)
    outputs = (*elementwise_outputs, row_sum(weight * weight))
    is_per_row = (False,) * len(elementwise_outputs) + (True,)
    return BindableProgram(Program(inputs, outputs, is_per_row), UNIT_AXES)


def _flush_to_zero(x: Expr) -> Expr:
    """Zero a negligible gradient before it decays to a subnormal number, on which CPUs are slow."""
    return where(abs(x) < FLUSH_THRESHOLD, 0, x)
