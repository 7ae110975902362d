"""Conversions between probabilities and their logarithms that stay accurate near 0 and 1."""

import math

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import NOT_GIVEN, clip, exp, expm1, fma, is_given, log, smooth_abs, where


def _probability_and_complement(x: Expr) -> tuple[Expr, Expr]:
    """Return p = exp(-abs(x)) and q = 1 - p, without cancellation."""
    a = smooth_abs(x)
    return exp(-a), where(a < math.log(2), abs(expm1(-a)), 1 - exp(-a))


@register()
@activation(formula="log(1 - exp(-abs(x)))", derivative_formula="sign(x) / (exp(abs(x)) - 1)")
def log1mexp(x: Expr) -> Expr:
    """The log-probability of an event's complement, from the log-probability of the event.

    Use: likelihoods of censored data and of "at least one", in log space.

    Drawbacks: it has a pole at 0, so it does not suit hidden layers.

    Kinks: at 0 the value is -inf, and the derivative is inf.

    Elsewhere: JAX's takes the negated logarithm only, and gives NaN for a negative x. This one accepts either sign.
    """
    p, q = _probability_and_complement(x)
    return log(q) + where(p < 0.5, (1 - q - p) / q, 0)  # the second term corrects the rounding of q


@log1mexp.declare()
def _(x: Expr) -> Expr:
    p, q = _probability_and_complement(x)
    return where(x < 0, -p, p) / q


@log1mexp.declare(order=2)
def _(x: Expr) -> Expr:
    p, q = _probability_and_complement(x)
    return -p / q / q


@Formula.trace
def _log_odds(p: Expr) -> Expr:
    odds = p / (1 - p)
    odds_minus_one = fma(2, p, -1) / (1 - p)  # accurate near p = 1/2, where it corrects the rounding of odds
    return log(odds) + where(abs(odds_minus_one) < 0.5, (odds_minus_one - (odds - 1)) * (2 - odds), 0)


_log_odds.declare()(lambda p: where((p < 0) | (p > 1), math.nan, 1 / (abs(p) * (1 - p))))
_log_odds.declare(order=2)(lambda p: fma(2, p, -1) * _log_odds.get_derivative(0, [p]) ** 2)


@register()
@activation(formula="log(x / (1 - x))", derivative_formula="1 / (x * (1 - x))", domain=["eps >= 0", "eps <= 0.5"])
def logit(x: Expr, eps: Expr = NOT_GIVEN) -> Expr:
    """The log-odds of a probability: the inverse of the sigmoid. With `eps`, x is first clipped to [eps, 1 - eps].

    Use: turning probabilities back into scores, as for calibration or for a bias that starts at a base rate.

    Drawbacks: without `eps`, it is infinite at 0 and 1, and NaN outside [0, 1].
    """
    return _log_odds(where(is_given(eps), clip(x, eps, 1 - eps), x))
