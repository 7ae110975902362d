"""Functions with a periodic component."""

from math import inf

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import MAX_SQUARABLE, clip, cos, fma, polynomial, sin, where
from nonlin.ir.special import multiply_no_nan


def _sin_cos_terms(x: Expr, alpha: Expr) -> tuple[Expr, Expr, Expr]:
    """Return sin(alpha * x), cos(alpha * x) and sin(alpha * x) / alpha. An infinite angle counts as 0."""
    angle = multiply_no_nan(alpha, x)
    angle = where(abs(angle) == inf, 0, angle)
    return sin(angle), cos(angle), where(alpha == 0, x, sin(angle) / alpha)


@register()
@activation(
    formula="x + sin(alpha * x)**2 / alpha", derivative_formula="1 + sin(2 * alpha * x)", domain=["alpha is finite"]
)
def snake(x: Expr, alpha: float = 1.0) -> Expr:
    """The identity plus a periodic term, so that a network can learn a period and extrapolate it.

    Use: audio, as in vocoders and codecs, and other periodic signals, with `alpha` learned for each channel.

    Drawbacks: the periodic term gives the loss many local minima. With an `alpha` of 0 it is the identity.

    Kinks: none. The derivative has no limit at an infinite x, and is defined there as its mean, 1.
    """
    # Beyond these bounds, the periodic term is below the rounding error of x.
    angle = clip(multiply_no_nan(alpha, x), -MAX_SQUARABLE, MAX_SQUARABLE)
    t = clip(angle, -0.5, 0.5)
    sinc = fma(t * t, polynomial("sin", t * t), 1)
    # Squaring a sine doubles its error, and the cosine of twice the angle cancels only near 0.
    return where(abs(angle) < 0.5, x * fma(t * sinc, sinc, 1), x + fma(-0.5, cos(2 * angle), 0.5) / alpha)


@snake.declare()
def _(x: Expr, alpha: Expr) -> Expr:
    sine, cosine, _ = _sin_cos_terms(x, alpha)
    return (sine + cosine) ** 2  # 1 + sin(2 alpha x), without cancellation and without doubling a huge angle


@snake.declare(wrt="alpha")
def _(x: Expr, alpha: Expr) -> Expr:
    _, cosine, sine_over_alpha = _sin_cos_terms(x, alpha)
    return multiply_no_nan(sine_over_alpha, fma(2 * x, cosine, -sine_over_alpha))
