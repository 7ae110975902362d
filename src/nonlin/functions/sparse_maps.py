"""Sparsemax and entmax, whose probabilities can be exactly 0. Each finds its threshold iteratively, without sorting."""

from collections.abc import Callable
from math import factorial, inf

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.functions.shifted_logits import ShiftedLogits
from nonlin.functions.softmax_family import (
    TEMPERATURE_DOMAIN,
    complement,
    reciprocal_or_zero,
    softmax_shifted,
    subtract_weighted_mean,
    zero_outside_support,
)
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, ExprLike
from nonlin.ir.primitives import (
    EPSILON,
    MAX_FLOAT,
    MAX_SQUARABLE,
    assume_range,
    clamp_max,
    clamp_min,
    exp,
    expm1,
    horner,
    if_equal,
    log,
    log1p,
    row_max,
    row_root,
    row_sum,
    same_along_row,
    sqrt,
    where,
)
from nonlin.ir.special import multiply_no_nan


def _on_support(p: Expr, value: ExprLike) -> Expr:
    """Return `value` where p > 0, and elsewhere `p`, which is 0 or NaN."""
    return where(p > 0, value, p)


def _declare_rules(formula: Formula, sensitivity: Callable[..., Expr]) -> None:
    """Declare the rules of a map whose Jacobian is diag(s) - s s' / sum(s), with the sensitivity s = p**(2 - alpha)."""

    @formula.rule("vjp", "jvp")
    def _(p: Expr, v: Expr, z: Expr, *alpha: Expr) -> Expr:
        s = sensitivity(p, *alpha)
        return zero_outside_support(s, s * subtract_weighted_mean(v, s, reciprocal_or_zero(row_sum(s))))

    @formula.rule("jacobian")
    def _(p: Expr, z: Expr, *alpha: Expr) -> tuple[Expr, Expr, Expr]:
        s = sensitivity(p, *alpha)
        fraction = s * reciprocal_or_zero(row_sum(s))
        return s * complement(fraction), s, fraction


@Formula.trace
def _sparsemax(z: Expr) -> Expr:
    threshold = row_root(lambda t: (clamp_min(z - t, 0), where(z > t, 1, 0)), -1, 0)
    return clamp_min(z - threshold, 0)


_declare_rules(_sparsemax, lambda p: _on_support(p, 1))


@Formula.trace
def _entmax15(z: Expr) -> Expr:
    def sqrt_probability(t: Expr) -> Expr:
        return clamp_min(0.5 * z - t, 0)

    threshold = row_root(lambda t: (sqrt_probability(t) ** 2, 2 * sqrt_probability(t)), -1, 0)
    return sqrt_probability(threshold) ** 2


_declare_rules(_entmax15, lambda p: _on_support(p, sqrt(p)))


@Formula.trace
def _entmax(z: Expr, alpha: Expr) -> Expr:
    # Solve for t = -log(largest probability), which stays well scaled from softmax to a large alpha.
    a = clamp_max(alpha, MAX_SQUARABLE) - 1

    def compute_term(t: Expr) -> tuple[Expr, Expr]:
        """Return the probability at `t`, and the rate at which it decreases with `t`."""
        scale = a * clamp_max(exp(a * t), MAX_FLOAT / (a + 1) / 2)
        u = clamp_min(multiply_no_nan(scale, z), -1)
        p = exp(assume_range(where(a == 0, z, log1p(u) / a) - t, -inf, 0))
        return p, _on_support(p, p / (1 + u))

    # Above alpha = 2, the last element of the support can jump from 0 between adjacent floats t. So evaluate just
    # below the root, with that element included, and remove the excess by a Newton step that stops at the root.
    root = row_root(compute_term, 0, 64)
    t = where(a > 1, clamp_min(root - 16 * EPSILON * (root + 1 / a), 0), root)
    p, rate = compute_term(t)
    excess = row_sum(p) - 1
    total_rate = row_sum(rate)
    step = clamp_max(excess * reciprocal_or_zero(total_rate), where(a > 1, root - t, inf))
    # The remaining excess is the jump. Weighting it by squared rates keeps it away from the other elements, whose
    # errors the gradient multiplies by a.
    jump = (excess - step * total_rate) * reciprocal_or_zero(row_sum(rate * rate))
    return clamp_min(p - rate * (step + rate * jump), 0)


def _sensitivity(p: Expr, alpha: Expr) -> Expr:
    return _on_support(p, p ** (2 - alpha))


def _normalize_sensitivities(p: Expr, alpha: Expr) -> tuple[Expr, Expr]:
    """Return each sensitivity as a fraction of their sum, and whether that element dominates the sum.

    Above alpha = 2, the sensitivity of the smallest probability may overflow although the Jacobian does not.
    """
    scale = where(alpha > 2, -row_max(where(p > 0, -p, -1)), 1)  # the smallest nonzero probability
    relative_sensitivity = _sensitivity(p / scale, alpha)
    fraction = relative_sensitivity * reciprocal_or_zero(row_sum(relative_sensitivity))
    return fraction, fraction > 0.75


def _fill_dominant_element(change: Expr, is_dominant: Expr) -> Expr:
    """Set the dominant element of `change` from 0 to minus the sum of the others, since sum(p) is constant."""
    return where(is_dominant, -row_sum(change), change)


@_entmax.rule("vjp", "jvp")
def _(p: Expr, v: Expr, z: Expr, alpha: Expr) -> Expr:
    fraction, is_dominant = _normalize_sensitivities(p, alpha)
    centered = subtract_weighted_mean(v, fraction, support=p)
    change = multiply_no_nan(centered, _sensitivity(where(is_dominant, 1, p), alpha))
    return _fill_dominant_element(where((p == 0) | is_dominant, 0, change), is_dominant)


_entmax.needs_float64 = True  # with an arbitrary exponent, the threshold is too ill-conditioned for float32


@_entmax.rule("alpha")
def _(p: Expr, z: Expr, alpha: Expr) -> Expr:
    t = (1 - alpha) * log(p)
    series = horner([1 / factorial(k) for k in range(2, 11)], t)  # of (exp(t) - 1 - t) / t**2
    at_fixed_threshold = _on_support(p, -p * log(p) ** 2 * where(t < 0.1, series, (expm1(t) - t) / t**2))
    fraction, is_dominant = _normalize_sensitivities(p, alpha)
    change = at_fixed_threshold - fraction * row_sum(at_fixed_threshold)
    return _fill_dominant_element(where(is_dominant, 0, change), is_dominant)


@register("sparsemax_bisect")
@activation(
    formula="max(x_i - t, 0), with t such that the row sums to 1",
    derivative_formula="s_i * (delta_ij - s_j / sum(s)), where s = sign(y)",
    domain=TEMPERATURE_DOMAIN,
)
def sparsemax(x: Expr, *, temperature: ExprLike = 1.0) -> Expr:
    """The Euclidean projection onto the probability simplex. Scores 1 or more below the maximum get exactly 0.

    Use: attention or outputs that should select only a few candidates.

    Drawbacks: an element at 0 gets no gradient, and its log-probability is -inf. It takes several passes over the row.

    Kinks: an element exactly at the threshold counts as outside the support.

    Source: Martins and Astudillo, From Softmax to Sparsemax: A Sparse Model of Attention and Multi-Label Classification
    (2016), arXiv:1602.02068.
    """
    return _sparsemax(ShiftedLogits(x, temperature).z)


@register()
@activation(
    formula="max(x_i / 2 - t, 0)**2, with t such that the row sums to 1",
    derivative_formula="s_i * (delta_ij - s_j / sum(s)), where s = sqrt(y)",
    domain=TEMPERATURE_DOMAIN,
)
def entmax15(x: Expr, *, temperature: ExprLike = 1.0) -> Expr:
    """Halfway between softmax and sparsemax: sparse, with a continuous Jacobian.

    Use: sparse attention and sequence outputs.

    Drawbacks: an element at 0 gets no gradient, and it takes several passes over the row.

    Source: Peters, Niculae and Martins, Sparse Sequence-to-Sequence Models (2019), arXiv:1905.05702.
    """
    return _entmax15(ShiftedLogits(x, temperature).z)


@register("entmax_bisect")
@activation(
    formula="max((alpha - 1) * x_i - t, 0)**(1 / (alpha - 1)), with t such that the row sums to 1",
    derivative_formula="s_i * (delta_ij - s_j / sum(s)), where s = sign(y) * y**(2 - alpha)",
    domain=[*TEMPERATURE_DOMAIN, "alpha >= 1"],
)
def entmax(x: Expr, *, temperature: ExprLike = 1.0, alpha: ExprLike = 1.5) -> Expr:
    """The family from softmax (alpha = 1) to sparsemax (2) and beyond. alpha may differ from row to row.

    Use: choosing or learning how sparse attention is.

    Drawbacks: away from 1, 1.5 and 2, each pass costs a logarithm and an exponential in float64. Above 2, an element
    near the threshold has an unbounded derivative.

    Source: Peters, Niculae and Martins, Sparse Sequence-to-Sequence Models (2019), arXiv:1905.05702.
    """
    z = ShiftedLogits(x, temperature).z
    y = _entmax(z, same_along_row(alpha))
    for value, special_case in ((1, softmax_shifted), (1.5, _entmax15), (2, _sparsemax)):
        y = if_equal(alpha, value, special_case(z), y)
    return y
