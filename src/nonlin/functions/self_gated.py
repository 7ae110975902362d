"""Smooth rectifiers of the form x * gate(x), which have a negative minimum and approach 0 as x goes to -inf."""

import math
from collections.abc import Callable
from fractions import Fraction

from nonlin.core.activation_types import Elementwise
from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.functions.shrinkage import accurate_tanh
from nonlin.functions.sigmoidal import sigmoid, tanh
from nonlin.ir.autodiff import differentiate
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import (
    EPSILON,
    EXP_NEG_MAX_INPUT,
    EXP_NEG_MIN_INPUT,
    MAX_FLOAT,
    by_precision,
    clamp_max,
    clamp_min,
    clip,
    exact_const,
    exp,
    exp_neg_plus,
    extended_exp,
    flushable,
    fma,
    gaussian,
    if_one,
    scaled_exp,
    smooth_abs,
    where,
)
from nonlin.ir.special import (
    INV_SQRT_2PI,
    clamp_normal_abs,
    clamp_to_exp_range,
    clamp_to_finite,
    gaussian_over_normal_tail,
    multiply_no_nan,
)

SQRT_8_OVER_PI = Fraction("1.5957691216057307117597842397375274739034")


@register()
@activation(
    formula="x * sigmoid(beta * x)", derivative_formula="sigmoid(beta * x) * (1 + beta * x * (1 - sigmoid(beta * x)))"
)
@flushable
def swish(x: Expr, beta: float = 1.0) -> Expr:
    """x times a sigmoid, with one formula for both signs. It is linear at beta = 0, and approaches ReLU as beta grows.

    Use: hidden layers of deep networks, optionally with `beta` learned.

    Drawbacks: it costs an exponential, the derivative vanishes for large negative inputs, and it is not zero-centered.

    Elsewhere: ONNX calls beta `alpha`. Keras's and JAX's have no beta.

    Source: Ramachandran, Zoph and Le, Searching for Activation Functions (2017), arXiv:1710.05941.
    """
    divisor = exp_neg_plus(multiply_no_nan(clamp_to_finite(beta), x), addend=1)
    numerator = if_one(beta, clamp_min(x, EXP_NEG_MIN_INPUT), where(divisor == math.inf, 0, x))  # avoids inf / inf
    return numerator / divisor


@Formula.trace
def _silu_derivative(z: Expr) -> Expr:
    """Return sigmoid(z) * (1 + z * sigmoid(-z)), from the same exponential as the value."""
    divisor = exp_neg_plus(z, addend=1)
    complement = clamp_max(exp_neg_plus(z), MAX_FLOAT) / divisor
    return fma(clip(z, EXP_NEG_MIN_INPUT, EXP_NEG_MAX_INPUT), complement, 1) / divisor


_silu_derivative.declare()(lambda z: sigmoid.derivative(z) * fma(-clamp_to_exp_range(z), tanh(0.5 * z), 2))
swish.declare()(lambda x, beta: _silu_derivative(multiply_no_nan(clamp_to_finite(beta), x)))


@swish.declare(wrt="beta")
def _(x: Expr, beta: Expr) -> Expr:
    gate_derivative = sigmoid.derivative(multiply_no_nan(clamp_to_finite(beta), x))
    return multiply_no_nan(multiply_no_nan(gate_derivative, x), x)


@register("SiLUActivation")
@activation(formula="x * sigmoid(x)", derivative_formula="sigmoid(x) * (1 + x * (1 - sigmoid(x)))")
def silu(x: Expr) -> Expr:
    """Swish with beta = 1.

    Use: hidden layers of convolutional networks and transformers, and the gate of SwiGLU.

    Drawbacks: it costs an exponential, the derivative vanishes for large negative inputs, and it is not zero-centered.

    Source: Elfwing, Uchibe and Doya, Sigmoid-Weighted Linear Units for Neural Network Function Approximation in
    Reinforcement Learning (2017), arXiv:1702.03118.
    """
    return swish(x)


@register("gelu_python", "GELUActivation", "gelu_erf")
@activation(
    formula="x * Phi(x), where Phi is the standard normal's distribution function",
    derivative_formula="Phi(x) + x * phi(x)",
)
@flushable
def gelu(x: Expr) -> Expr:
    """x weighted by the probability that a standard normal variable is below it.

    Use: the default for transformers, and a good one for any hidden layer.

    Drawbacks: it costs more than ReLU, the derivative vanishes for large negative inputs, and it is not zero-centered.

    Elsewhere: JAX's `gelu` is the tanh form by default. What PyTorch and ONNX call `approximate="tanh"` is `gelu_tanh`
    here.

    Source: Hendrycks and Gimpel, Gaussian Error Linear Units (GELUs) (2016), arXiv:1606.08415.
    """
    a = clamp_normal_abs(x)
    return clamp_min(x, 0) - gaussian(a / gaussian_over_normal_tail(a), a)


def _reflect_derivative(x: Expr, negative_derivative: Expr) -> Expr:
    """Return the derivative of x * gate(x), where gate(x) + gate(-x) = 1, from its value at -abs(x)."""
    return where(x < 0, negative_derivative, 1 - negative_derivative)


@gelu.declare()
def _(x: Expr) -> Expr:
    a = clamp_normal_abs(x)
    return _reflect_derivative(x, gaussian(fma(a, -INV_SQRT_2PI, 1 / gaussian_over_normal_tail(a)), a))


@gelu.declare(order=2)
def _(x: Expr) -> Expr:
    a = clamp_normal_abs(x)
    return gaussian(INV_SQRT_2PI * fma(-a, a, 2), a)


@register("ClippedGELUActivation")
@activation(formula="clip(gelu(x), -10, 10)", derivative_formula="Phi(x) + x * phi(x) if x <= 10 else 0")
@flushable
def gelu_10(x: Expr) -> Expr:
    """GELU capped at 10.

    Use: models that will be quantized, where a bounded range helps.

    Drawbacks: those of GELU, and an input above 10 gets no gradient.

    Kinks: the derivative at 10 is 1.

    Source: the activation of this name in Hugging Face Transformers.
    """
    return gelu(clamp_max(x, 10))  # gelu(10) rounds to 10 in every dtype


class _SigmoidGate:
    """x * sigmoid(u(x)) and its derivatives, for an odd increasing `u`, evaluated at a = min(abs(x), `max_input`)."""

    def __init__(self, u: Callable[[Expr], Expr], max_input: Expr) -> None:
        self.u = u
        self.max_input = max_input

    def _compute_terms(self, x: Expr) -> tuple[Expr, Expr, Expr]:
        """Return a, u(a) and exp(-u(a))."""
        a = clamp_max(smooth_abs(x), self.max_input)
        return a, self.u(a), scaled_exp(1, -self.u(a), exact=True)

    def compute_value(self, x: Expr) -> Expr:
        a, u, e = self._compute_terms(x)
        return where(x < 0, scaled_exp(-a, -u, exact=True), x) / (1 + e)

    def compute_derivative(self, x: Expr) -> Expr:
        a, u, e = self._compute_terms(clamp_min(smooth_abs(x), EPSILON / 1024))  # a smaller a only adds underflows
        return _reflect_derivative(x, e * fma(-a, differentiate(u, a), 1 + e) / fma(e, 2 + e, 1))

    def compute_second_derivative(self, x: Expr) -> Expr:
        a, u, e = self._compute_terms(x)
        du = differentiate(u, a)
        factor = fma(a, fma(-du * du, tanh(0.5 * u), differentiate(du, a)), 2 * du)
        sqrt_e = scaled_exp(1, -0.5 * u, exact=True)  # factor * e can be a normal number where e underflows
        return factor * sqrt_e * sqrt_e / fma(e, 2 + e, 1)

    def declare_derivatives(self, function: Elementwise) -> None:
        function.declare()(self.compute_derivative)
        function.declare(order=2)(self.compute_second_derivative)


_CUBIC_GATE = _SigmoidGate(
    lambda a: a * (exact_const(SQRT_8_OVER_PI) + exact_const(SQRT_8_OVER_PI * Fraction("0.044715")) * (a * a)),
    max_input=by_precision(12, 22),
)
_LINEAR_GATE = _SigmoidGate(lambda a: exact_const("1.702") * a, max_input=by_precision(66, 450))


@register(
    *("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_approximate"),
    *("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "PytorchGELUTanh", "FastGelu"),
)
@activation(
    formula="x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))",
    derivative_formula="(1 + t) / 2 * (1 + (1 - t) * sqrt(2 / pi) * (x + 0.134145 * x**3)), "
    "where t = tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))",
)
@flushable
def gelu_tanh(x: Expr) -> Expr:
    """The tanh approximation of GELU, within 0.0005 of it.

    Use: models that were trained with it, such as GPT-2.

    Drawbacks: those of GELU, and in nonlin it is no faster than the exact `gelu`.

    Source: Hendrycks and Gimpel, Gaussian Error Linear Units (GELUs) (2016), arXiv:1606.08415.
    """
    return _CUBIC_GATE.compute_value(x)


_CUBIC_GATE.declare_derivatives(gelu_tanh)


@register("QuickGELUActivation", "gelu_sigmoid")
@activation(
    formula="x * sigmoid(1.702 * x)",
    derivative_formula="sigmoid(1.702 * x) * (1 + 1.702 * x * (1 - sigmoid(1.702 * x)))",
)
@flushable
def quick_gelu(x: Expr) -> Expr:
    """The sigmoid approximation of GELU, within 0.021 of it.

    Use: models that were trained with it, such as CLIP.

    Drawbacks: those of GELU, and it is the less accurate of the two approximations.

    Source: Hendrycks and Gimpel, Gaussian Error Linear Units (GELUs) (2016), arXiv:1606.08415.
    """
    return _LINEAR_GATE.compute_value(x)


_LINEAR_GATE.declare_derivatives(quick_gelu)


@register("MishActivation")
@activation(
    formula="x * tanh(softplus(x))",
    derivative_formula="tanh(softplus(x)) + x * sigmoid(x) * (1 - tanh(softplus(x))**2)",
)
@flushable
def mish(x: Expr) -> Expr:
    """A function similar to swish, which approaches the identity slightly faster.

    Use: hidden layers of convolutional networks, notably object detectors.

    Drawbacks: it costs an exponential, the derivative vanishes for large negative inputs, and it is not zero-centered.

    Source: Misra, Mish: A Self Regularized Non-Monotonic Activation Function (2019), arXiv:1908.08681.
    """
    v = exp_neg_plus(x, addend=0.5)
    return clamp_min(x, EXP_NEG_MIN_INPUT) / (v + 0.25 / v)


@mish.declare()
def _(x: Expr) -> Expr:
    clamped = clamp_max(x, by_precision(12, 24))  # the gate rounds to 1 from here
    e = exp(clamped)
    n = fma(e, e, e + e)  # tanh(softplus(x)) = n / (n + 2)
    return fma(clamp_min(clamped, -1000), 4 * fma(e, e, e) / (n + 2), n) / (n + 2)


@mish.declare(order=2)
def _(x: Expr) -> Expr:
    e = exp(-smooth_abs(x))
    p = where(x < 0, e, 1)
    q = where(x < 0, 1, e)  # exp(x) = p / q, and neither overflows
    n = p * (p + 2 * q)
    total = fma(2 * q, q, n)
    gate_derivative = 4 * p * (p + q) * q * q / total**2
    return gate_derivative * fma(clamp_to_exp_range(x), (q - 2 * p * n / total) / (p + q), 2)


def _clamp_telu_input(x: Expr) -> Expr:
    return clip(x, -800, 7)  # the gate and its derivatives are constant outside this range


@register()
@activation(formula="x * tanh(exp(x))", derivative_formula="tanh(exp(x)) + x * exp(x) * (1 - tanh(exp(x))**2)")
@flushable
def telu(x: Expr) -> Expr:
    """A function similar to mish, which approaches the identity much faster for positive inputs.

    Use: hidden layers, instead of ReLU and with the same hyperparameters.

    Drawbacks: it costs two exponentials, the derivative vanishes for large negative inputs, and it is not
    zero-centered.

    Source: Fernandez and Mali, TeLU Activation Function for Fast and Stable Deep Learning (2024), arXiv:2412.20269.
    """
    return clamp_min(x, -800) * accurate_tanh(exp(_clamp_telu_input(x)))


@telu.declare()
def _(x: Expr) -> Expr:
    clamped = _clamp_telu_input(x)
    e = exp(clamped)
    return fma(clamped * e, tanh.derivative(e), accurate_tanh(e))


@telu.declare(order=2)
def _(x: Expr) -> Expr:
    clamped = _clamp_telu_input(x)
    e = extended_exp(clamped)
    root = scaled_exp(1, -e, exact=True)  # factor * root**2 can be a normal number where root**2 underflows
    factor = 4 * e * fma(clamped, fma(-2 * e, accurate_tanh(e), 1), 2)
    return factor * root * root / fma(root, root, 1) ** 2


def _gompertz_terms(x: Expr, power: float = 1) -> tuple[Expr, Expr, Expr]:
    """Return x clamped where the derivatives are 0, exp(-x), and the gate exp(-exp(-x)) raised to `power`."""
    clamped = clip(x, -8, 800)
    e = extended_exp(-clamped)
    return clamped, e, scaled_exp(1, -power * e, exact=True)


@register()
@activation(formula="x * exp(-exp(-x))", derivative_formula="exp(-exp(-x)) * (1 + x * exp(-x))")
@flushable
def golu(x: Expr) -> Expr:
    """x gated by the asymmetric Gompertz curve, which approaches 0 much faster than it approaches 1.

    Use: hidden layers, instead of GELU or swish.

    Drawbacks: it costs two exponentials, the derivative is almost 0 below -3, and it is not zero-centered.

    Source: Das et al., Gompertz Linear Units (2025), arXiv:2502.03654.
    """
    _, _, gate = _gompertz_terms(x)
    return clamp_min(x, -8) * gate


@golu.declare()
def _(x: Expr) -> Expr:
    clamped, e, gate = _gompertz_terms(x)
    return gate * fma(clamped, e, 1)


@golu.declare(order=2)
def _(x: Expr) -> Expr:
    clamped, e, root = _gompertz_terms(x, power=0.5)
    return e * fma(clamped, e - 1, 2) * root * root
