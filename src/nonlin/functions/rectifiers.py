"""ReLU and its variants, which are defined piecewise for positive and negative inputs."""

from math import factorial

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.functions.sigmoidal import ramp_derivative
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import (
    EPSILON,
    clamp_max,
    clamp_min,
    clip,
    exp,
    expm1,
    flushable,
    fma,
    fma_product,
    horner,
    if_one,
    polynomial,
    scaled_exp,
    where,
    zero_where,
)
from nonlin.ir.special import multiply_no_nan

SELU_SCALE = 1.0507009873554804934193349852946
SELU_SCALE_ALPHA = 1.7580993408473768599402175208123


@register()
@activation(formula="max(x, 0)", derivative_formula="1 if x > 0 else 0")
def relu(x: Expr) -> Expr:
    """The rectifier: the identity for positive inputs, and 0 elsewhere.

    Use: the default for hidden layers. It is the cheapest, and its derivative does not vanish for positive inputs.

    Drawbacks: a unit whose input stays negative gets no gradient and dies. It is not zero-centered.

    Kinks: the derivative at 0 is 0.

    Source: Nair and Hinton, Rectified Linear Units Improve Restricted Boltzmann Machines (2010), ICML.
    """
    return clamp_min(x, 0)


relu.declare()(lambda x: where(x <= 0, 0, 1))
relu.declare_from_output(enough=True)(lambda y: where(y <= 0, 0, 1))


@register()
@activation(formula="clip(x, 0, 6)", derivative_formula="1 if 0 < x < 6 else 0")
def relu6(x: Expr) -> Expr:
    """ReLU capped at 6.

    Use: networks that will run in low precision, where a bounded range helps.

    Drawbacks: units can die on either side. It is not zero-centered.

    Kinks: the derivative at 0 and 6 is 0.
    """
    return clip(x, 0, 6)


relu6.declare()(lambda x: ramp_derivative(x, 0, 6))
relu6.declare_from_output(enough=True)(lambda y: ramp_derivative(y, 0, 6))


@register("relu2", "squared_relu", "ReLUSquaredActivation")
@activation(formula="max(x, 0)**2", derivative_formula="2 * max(x, 0)")
def relu_squared(x: Expr) -> Expr:
    """ReLU, squared.

    Use: the feed-forward blocks of transformers, where it gives sparse activations.

    Drawbacks: units can die, and large inputs explode without normalization. It is not zero-centered.

    Kinks: the second derivative at 0 is 0.

    Source: So et al., Primer: Searching for Efficient Transformers for Language Modeling (2021), arXiv:2109.08668.
    """
    return relu(x) ** 2


relu_squared.declare()(lambda x: 2 * relu(x))
relu_squared.declare_from_output()(lambda y: where(y == 0, 0, 2 * y**0.5))


@register()
@activation(
    formula="scale * max(x, 0)**2 + shift",
    derivative_formula="2 * scale * max(x, 0)",
    domain=["scale is finite", "shift is finite"],
)
def star_relu(x: Expr, scale: float = 0.8944, shift: float = -0.4472) -> Expr:
    """Squared ReLU, scaled and shifted. With the defaults, a standard normal input gives mean 0 and variance 1.

    Use: vision transformers and similar models, with both parameters learned. It needs no exponential.

    Drawbacks: units can die, and large inputs explode without normalization.

    Kinks: the second derivative at 0 is 0.

    Elsewhere: the authors' module calls the shift `bias`, and initializes the two to 1 and 0.

    Source: Yu et al., MetaFormer Baselines for Vision (2022), arXiv:2210.13452.
    """
    return where(scale == 0, shift, fma(scale * relu(x), relu(x), shift))


star_relu.declare()(lambda x, scale: multiply_no_nan(2 * scale, relu(x)))
star_relu.declare(wrt="scale")(lambda x: relu_squared(x))


@register()
@activation(
    formula="x if x > 0 else negative_slope * x",
    derivative_formula="1 if x > 0 else negative_slope",
    domain=["negative_slope is finite"],
)
def leaky_relu(x: Expr, negative_slope: float = 0.01) -> Expr:
    """ReLU with a small slope for negative inputs.

    Use: hidden layers whose ReLU units die.

    Drawbacks: `negative_slope` is one more hyperparameter, and it is not zero-centered.

    Kinks: the derivative at 0 is `negative_slope`.

    Elsewhere: JAX's derivative at 0 is 1, and Keras's default slopes are 0.2 (function) and 0.3 (layer).

    Source: Maas, Hannun and Ng, Rectifier Nonlinearities Improve Neural Network Acoustic Models (2013).
    """
    return where(x > 0, x, where(negative_slope == 0, 0, fma_product(negative_slope, x)))


def _leaky_derivative(y: Expr, slope: Expr) -> Expr:
    return where(y > 0, 1, slope)


leaky_relu.declare()(_leaky_derivative)
leaky_relu.declare(wrt="negative_slope")(lambda x: where(x > 0, 0, x))
leaky_relu.declare_from_output(domain=["negative_slope >= 0"])(_leaky_derivative)


@register("parametric_relu")
@activation(
    formula="x if x > 0 else weight * x", derivative_formula="1 if x > 0 else weight", domain=["weight is finite"]
)
def prelu(x: Expr, weight: float = 0.25) -> Expr:
    """Leaky ReLU whose negative slope is learned: `vjp(..., wrt=("x", "weight"))` gives its gradient.

    Use: hidden layers whose units die, when there is enough data to learn a slope for each unit or channel.

    Drawbacks: more parameters, which can overfit small data. It is not zero-centered.

    Kinks: the derivative at 0 is `weight`.

    Elsewhere: PyTorch aligns the weights with axis 1; here they broadcast as in NumPy. Keras initializes them to 0.

    Source: He, Zhang, Ren and Sun, Delving Deep into Rectifiers: Surpassing Human-Level Performance on ImageNet
    Classification (2015), arXiv:1502.01852.
    """
    return leaky_relu(x, weight)


prelu.declare_from_output(domain=["weight >= 0"])(_leaky_derivative)


@register()
@activation(
    formula="x if x > 0 else alpha * (exp(x) - 1)",
    derivative_formula="1 if x > 0 else alpha * exp(x)",
    domain=["alpha is finite"],
)
def elu(x: Expr, alpha: float = 1.0) -> Expr:
    """The identity for positive inputs, and an exponential curve that approaches -alpha for negative ones.

    Use: hidden layers, where a mean nearer 0 than ReLU's helps and units should not die.

    Drawbacks: it costs an exponential, and the derivative vanishes for large negative inputs.

    Kinks: the derivative at 0 is `alpha`, and the second derivative there is 0.

    Elsewhere: JAX's second derivative at 0 is the left-hand limit.

    Source: Clevert, Unterthiner and Hochreiter, Fast and Accurate Deep Network Learning by Exponential Linear Units
    (ELUs) (2015), arXiv:1511.07289.
    """
    negative_branch = alpha * expm1(clamp_max(x, 0))
    return if_one(alpha, clamp_min(negative_branch, x), where(x > 0, x, negative_branch))


elu.declare()(lambda x, alpha: where(x > 0, 1, alpha) * exp(clamp_max(x, 0)))
elu.declare(order=2)(lambda x, alpha: where(x >= 0, 0, alpha * exp(clamp_max(x, 0))))
elu.declare_from_output(domain=["alpha >= 0"])(lambda y, alpha: where(y > 0, 1, zero_where(alpha == 0, y + alpha)))


@register()
@activation(
    formula="x if x > 0 else alpha * (exp(x / alpha) - 1)",
    derivative_formula="1 if x > 0 else exp(x / alpha)",
    domain=["alpha != 0"],
)
def celu(x: Expr, alpha: float = 1.0) -> Expr:
    """ELU rescaled so that its derivative is continuous for every alpha.

    Use: as ELU, when alpha is tuned or learned.

    Drawbacks: it costs an exponential, and the derivative vanishes for large negative inputs.

    Kinks: the second derivative at 0 is 0.

    Elsewhere: JAX's second derivative at 0 is 1/4.

    Source: Barron, Continuously Differentiable Exponential Linear Units (2017), arXiv:1704.07483.
    """
    is_linear = (abs(alpha) > 1) & (abs(x) <= EPSILON * abs(alpha))  # x / alpha could underflow
    return where((x > 0) | is_linear, x, alpha * expm1(clamp_max(x, 0) / alpha))


celu.declare(order=2)(lambda x, alpha: where(x >= 0, 0, multiply_no_nan(1 / alpha, exp(clamp_max(x, 0) / alpha))))
celu.declare_from_output()(lambda y, alpha: where(y > 0, 1, y / alpha + 1))


@celu.declare(wrt="alpha")
def _(x: Expr, alpha: Expr) -> Expr:
    u = clamp_max(x, 0) / alpha
    t = clip(u, -0.25, 0.25)  # in this range, the two terms of the closed form cancel
    series = t * t * horner([(1 - k) / factorial(k) for k in range(2, 14)], t)
    closed_form = where(u > 2, exp(u) * (1 - u) - 1, expm1(u) - multiply_no_nan(exp(u), u))
    return where(abs(u) < 0.25, series, closed_form)


@register()
@activation(
    formula="1.0507 * (x if x > 0 else 1.6733 * (exp(x) - 1))",
    derivative_formula="1.0507 * (1 if x > 0 else 1.6733 * exp(x))",
)
@flushable
def selu(x: Expr) -> Expr:
    """ELU with the two constants that preserve the mean of 0 and variance of 1 of a standard normal input.

    Use: deep stacks of dense layers with no normalization, with weights of variance 1 / inputs.

    Drawbacks: ordinary dropout and skip connections break the self-normalization, and it costs an exponential.

    Kinks: the derivative at 0 is the left-hand limit, 1.7581, and the second derivative there is 0.

    Elsewhere: JAX's second derivative at 0 is the left-hand limit.

    Source: Klambauer, Unterthiner, Mayr and Hochreiter, Self-Normalizing Neural Networks (2017), arXiv:1706.02515.
    """
    return where(x > 0, SELU_SCALE * x, SELU_SCALE_ALPHA * expm1(clamp_max(x, 0)))


selu.declare()(lambda x: where(x > 0, SELU_SCALE, scaled_exp(SELU_SCALE_ALPHA, clamp_max(x, 0))))
selu.declare(order=2)(lambda x: where(x >= 0, 0, scaled_exp(SELU_SCALE_ALPHA, clamp_max(x, 0))))
selu.declare_from_output()(lambda y: where(y > 0, SELU_SCALE, y + SELU_SCALE_ALPHA))


@register("XIELUActivation")
@activation(
    formula="beta * x + (alpha_p * x**2 if x > 0 else alpha_n * (exp(x) - 1 - x))",
    derivative_formula="beta + (2 * alpha_p * x if x > 0 else alpha_n * (exp(x) - 1))",
    domain=["alpha_p is finite", "alpha_n is finite", "beta is finite"],
)
def xielu(x: Expr, alpha_p: float = 0.8, alpha_n: float = 0.8, beta: float = 0.5) -> Expr:
    """The integral of a scaled and shifted ELU: quadratic for x > 0, and rising again for large negative x.

    Use: the feed-forward blocks of language models, with `alpha_p` and `alpha_n` learned.

    Drawbacks: large inputs explode without normalization, and it is not zero-centered.

    Kinks: the second derivative is discontinuous at 0, where it is `alpha_n`.

    Elsewhere: Hugging Face stores each alpha as the input of a softplus, and adds `beta` to `alpha_n` after it. It
    clamps the exponential's argument to at most -1e-6, which changes a value by up to 8e-7, and makes the derivative
    at 0 negative.

    Source: the activation of this name in Hugging Face Transformers.
    """
    t = clip(x, -1, 0)  # in this range, exp(x) - 1 - x cancels, so x**2 times a polynomial replaces it
    quadratic_coefficient = where(x > 0, alpha_p, alpha_n * polynomial("xielu", t))
    quadratic = multiply_no_nan(fma(quadratic_coefficient, where(quadratic_coefficient == 0, 0, x), beta), x)
    asymptotic_slope = beta - alpha_n
    asymptote = fma(asymptotic_slope, where(asymptotic_slope == 0, 0, x), -alpha_n)
    return where(x > -1, quadratic, fma(alpha_n, exp(clamp_max(x, 0)), asymptote))


@xielu.declare()
def _(x: Expr, alpha_p: Expr, alpha_n: Expr, beta: Expr) -> Expr:
    t = clip(x, -1, 0)
    nonlinear_term = where(x > 0, multiply_no_nan(2 * alpha_p, x), alpha_n * fma(t * t, polynomial("xielu", t), t))
    return where(x > -1, nonlinear_term + beta, fma(alpha_n, exp(clamp_max(x, 0)), beta - alpha_n))


xielu.declare(order=2)(lambda x, alpha_p, alpha_n: where(x > 0, 2 * alpha_p, alpha_n * exp(clamp_max(x, 0))))
xielu.declare(wrt="alpha_p")(lambda x: relu_squared(x))
xielu.declare(wrt="beta")(lambda x: x)


@xielu.declare(wrt="alpha_n")
def _(x: Expr) -> Expr:
    t = clip(x, -1, 0)
    return where(x > -1, t * t * polynomial("xielu", t), exp(clamp_max(x, 0)) - 1 - x)


@register("ThresholdedRelu")
@activation(formula="x if x > threshold else value", derivative_formula="1 if x > threshold else 0")
def threshold(x: Expr, threshold: float = 0.0, value: float = 0.0) -> Expr:
    """The identity above `threshold`, and the constant `value` elsewhere.

    Use: dropping weak responses, as in sparse autoencoders.

    Drawbacks: it is discontinuous unless `value` equals `threshold`, and units can die.

    Kinks: the derivative at the threshold is 0.

    Elsewhere: ONNX's ThresholdedRelu has a default threshold of 1.
    """
    return where(x <= threshold, value, x)


threshold.declare_from_output(domain=["value <= threshold"])(lambda y, threshold: where(y <= threshold, 0, 1))
