"""The step function, the linear function and the exponential."""

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import exp, where
from nonlin.ir.special import multiply_no_nan


@register("heaviside", "binary_step")
@activation(formula="1 if x >= threshold else 0", derivative_formula="0")
def step(x: Expr, threshold: float = 0.0) -> Expr:
    """The binary threshold of the perceptron.

    Use: hard decisions from a trained score. To train through one, declare a surrogate derivative on your own step.

    Drawbacks: the derivative is 0 everywhere, so gradient descent cannot update any earlier weight.

    Kinks: the value at the threshold is 1, and the derivative there is 0.
    """
    return where(x >= threshold, 1, 0)


step.declare_from_output(enough=True)(lambda y: 0)


@register("identity", "LinearActivation")
@activation(formula="slope * x", derivative_formula="slope", domain=["slope is finite"])
def linear(x: Expr, slope: float = 1.0) -> Expr:
    """A linear function, which is the identity by default.

    Use: the output of a regression.

    Drawbacks: any number of linear layers with only this between them is equivalent to one linear layer.

    Elsewhere: PyTorch's `Linear` is a layer with weights; this is its `Identity`.
    """
    return multiply_no_nan(slope, x)


linear.declare_from_output()(lambda y, slope: slope)


@register("exp")
@activation(formula="exp(x)", derivative_formula="exp(x)")
def exponential(x: Expr) -> Expr:
    """The exponential.

    Use: outputs that are rates or counts, as in Poisson regression.

    Drawbacks: values and gradients explode, and float32 overflows past 88. It is not zero-centered.
    """
    return exp(x)


exponential.declare_from_output()(lambda y: y)
