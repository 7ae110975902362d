"""Softmax and its logarithms. In this module, `z` is a row of shifted logits, whose maximum is 0."""

from math import inf

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.functions.logit_filters import filter_logits
from nonlin.functions.shifted_logits import ShiftedLogits
from nonlin.functions.sigmoidal import sigmoid
from nonlin.functions.smooth_rectifiers import log_sigmoid
from nonlin.ir.autodiff import ONE
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, ExprLike
from nonlin.ir.primitives import MASK, NOT_GIVEN, expm1, fast_exp, is_given, log, log1p, row_sum, same_along_row, where
from nonlin.ir.reductions import count_unmasked

TEMPERATURE_DOMAIN = ["temperature > 0"]
_SOFTMAX_DOMAIN = [*TEMPERATURE_DOMAIN, "top_k >= 1", "top_p >= 0", "top_p <= 1", "min_p >= 0", "min_p <= 1"]


def reciprocal_or_zero(total: Expr) -> Expr:
    """Return 1 / total, or 0 if `total` is 0, as it is for a fully masked row."""
    return where(total == 0, 0, 1 / total)


def zero_outside_support(p: Expr, value: Expr) -> Expr:
    """Return `value`, but 0 where `p` is 0. So a logit of -inf acts as masked, whatever its incoming gradient is."""
    return where(p == 0, 0, value)


def subtract_weighted_mean(v: Expr, weights: Expr, scale: ExprLike = 1, support: Expr | None = None) -> Expr:
    """Return `v` minus its mean under weights * scale. Elements where `support`, or else `weights`, is 0 count as 0.

    The second iteration corrects the cancellation that occurs when one weight dominates.
    """
    v = zero_outside_support(weights if support is None else support, v)
    for _ in range(2):
        v = v - row_sum(weights * v) * scale
    return v


def complement(p: Expr) -> Expr:
    """Return 1 - p for probabilities, as the sum of the other elements where the subtraction would cancel."""
    return where(p > 0.75, row_sum(where(p > 0.75, 0, p)), 1 - p)


@Formula.trace
def softmax_shifted(z: Expr) -> Expr:
    return fast_exp(z) * reciprocal_or_zero(row_sum(fast_exp(z)))


softmax_shifted.rule("vjp", "jvp")(lambda p, v, z: zero_outside_support(p, p * subtract_weighted_mean(v, p)))
softmax_shifted.rule("jacobian")(lambda p, z: (p * complement(p), p, p))


@Formula.trace
def sum_exp_minus_one(z: Expr) -> Expr:
    """Return sum(exp(z)) - 1, without losing the small terms to cancellation."""
    total = row_sum(fast_exp(z))
    total_below_max = row_sum(where(z == 0, 0, fast_exp(z)))
    return where((total >= 1) & (total < 2), total_below_max, total - 1)  # a total below 2 has exactly one maximum


sum_exp_minus_one.rule("z")(lambda y, z: fast_exp(z))


@Formula.trace
def log_sum_exp_shifted(z: Expr) -> Expr:
    return log1p(sum_exp_minus_one(z))


log_sum_exp_shifted.rule("z")(lambda y, z: zero_outside_support(softmax_shifted(z), softmax_shifted(z)))


@Formula.trace
def log_softmax_shifted(z: Expr) -> Expr:
    return z - where(log_sum_exp_shifted(z) == -inf, 0, log_sum_exp_shifted(z))


@log_softmax_shifted.rule("vjp")
def _(y: Expr, grad: Expr, z: Expr) -> Expr:
    # For an element with most of the mass, grad - p * sum(grad) would cancel, so it is computed from the others.
    p = fast_exp(y)
    is_dominant = p > 0.75
    dominant_gradient = grad * complement(p) - p * row_sum(where(is_dominant, 0, grad))
    gradient = where(is_dominant, dominant_gradient, grad - p * row_sum(grad))
    return where(row_sum(p) == 0, 0, gradient)


@log_softmax_shifted.rule("jvp")
def _(y: Expr, tangent: Expr, z: Expr) -> Expr:
    p = fast_exp(y)
    return where(row_sum(p) == 0, 0, subtract_weighted_mean(tangent, p))


@log_softmax_shifted.rule("jacobian")
def _(y: Expr, z: Expr) -> tuple[Expr, Expr, Expr]:
    p = fast_exp(y)
    return where(row_sum(p) == 0, 0, complement(p)), ONE, p


def _log_odds_against_sink(sink: Expr, logits: ShiftedLogits, z: Expr) -> Expr:
    """Return logsumexp(logits) - sink. Its sigmoid is the total probability of the row's own elements."""
    sink = same_along_row(sink)
    return where(sink == -inf, inf, where(logits.shift == sink, 0, logits.shift - sink) + log_sum_exp_shifted(z))


@register()
@activation(formula="exp(x_i) / sum_j exp(x_j)", derivative_formula="y_i * (delta_ij - y_j)", domain=_SOFTMAX_DOMAIN)
def softmax(
    x: Expr,
    *,
    temperature: ExprLike = 1.0,
    top_k: Expr = NOT_GIVEN,
    top_p: Expr = NOT_GIVEN,
    min_p: Expr = NOT_GIVEN,
    sink: Expr = NOT_GIVEN,
) -> Expr:
    """Turns a row of scores into probabilities that sum to 1.

    Use: the output for multi-class classification, and attention weights. To train, pass the scores to `cross_entropy`.

    Filters: for sampling, `top_k` keeps the k highest scores, `top_p` the smallest set of highest scores whose
    probabilities sum to at least p, and `min_p` those with at least that fraction of the highest probability. They
    apply in that order, each to what the previous one kept. All elements that tie at a threshold are kept, and filtered
    elements act as masked.

    Sink: `sink` is an additional score for each row, which enters the denominator but is not part of the result.
    `temperature` does not scale it.

    Drawbacks: no probability is ever exactly 0, and the gradient vanishes once one score dominates.

    Elsewhere: PyTorch, JAX and SciPy give NaN for a row that is all -inf or contains +inf. SciPy's default is the whole
    array, not the last axis.

    Source: Bridle, Training Stochastic Model Recognition Algorithms as Networks can Lead to Maximum Mutual Information
    Estimation of Parameters (1989), NeurIPS.
    """
    logits = ShiftedLogits(x, temperature)
    z = filter_logits(logits, top_k, top_p, min_p)
    p = softmax_shifted(z)
    return where(is_given(sink), p * sigmoid(_log_odds_against_sink(sink, logits, z)), p)


@register()
@activation(formula="x_i - log(sum_j exp(x_j))", derivative_formula="delta_ij - exp(y_j)", domain=_SOFTMAX_DOMAIN)
def log_softmax(
    x: Expr,
    *,
    temperature: ExprLike = 1.0,
    top_k: Expr = NOT_GIVEN,
    top_p: Expr = NOT_GIVEN,
    min_p: Expr = NOT_GIVEN,
    sink: Expr = NOT_GIVEN,
) -> Expr:
    """The logarithm of softmax, without the underflow of composing the two.

    Use: log-probabilities, for likelihoods and beam search.

    Drawbacks: a masked element is -inf, which gives NaN if multiplied by 0 later.

    Filters: `top_k`, `top_p`, `min_p` and `sink` work as in softmax.

    Elsewhere: as for softmax.
    """
    logits = ShiftedLogits(x, temperature)
    z = filter_logits(logits, top_k, top_p, min_p)
    y = log_softmax_shifted(z)
    is_filtered = (is_given(top_k) | is_given(top_p) | is_given(min_p)) & (y == -inf)
    y = where(is_given(sink), y + log_sigmoid(_log_odds_against_sink(sink, logits, z)), y)
    return where(MASK, where(is_filtered, -inf, y), -inf)


@register()
@activation(formula="softmax(-x)", derivative_formula="y_i * (y_j - delta_ij)", domain=TEMPERATURE_DOMAIN)
def softmin(x: Expr, *, temperature: ExprLike = 1.0) -> Expr:
    """Softmax that favors the smallest elements.

    Use: weights from distances or costs.

    Drawbacks: those of softmax.
    """
    return softmax_shifted(ShiftedLogits(-x, temperature).z)


@register("ReduceLogSumExp")
@activation(formula="log(sum_j exp(x_j))", derivative_formula="softmax(x)_j", domain=TEMPERATURE_DOMAIN)
def logsumexp(x: Expr, *, temperature: ExprLike = 1.0) -> Expr:
    """A smooth maximum of each row. Its gradient is softmax.

    Use: normalizing constants, and sums of probabilities in log space.

    Drawbacks: it exceeds the maximum by up to log(n).

    Elsewhere: JAX and SciPy reduce every axis by default, and ONNX keeps the reduced axes.
    """
    logits = ShiftedLogits(x, temperature)
    return logits.shift + log_sum_exp_shifted(logits.z)


@Formula.trace
def _log_mean_exp_shifted(z: Expr, mask: Expr, element_count: Expr) -> Expr:
    """Return log(mean(exp(z))). For nearly equal elements the result is near 0, where only expm1 keeps its digits."""
    element_count = same_along_row(element_count)
    mean_minus_one = row_sum(where(mask, expm1(z), 0)) / element_count
    is_near_zero = (mean_minus_one > -0.5) & (row_sum(mask) > 0)
    return where(is_near_zero, log1p(mean_minus_one), log(row_sum(fast_exp(z)) / element_count))


_log_mean_exp_shifted.rule("z")(lambda y, z, *_: zero_outside_support(softmax_shifted(z), softmax_shifted(z)))


@register()
@activation(formula="log(mean_j exp(x_j))", derivative_formula="softmax(x)_j", domain=TEMPERATURE_DOMAIN)
def logmeanexp(x: Expr, *, temperature: ExprLike = 1.0) -> Expr:
    """A smooth maximum that lies between a row's mean and its maximum, however long the row is.

    Use: averaging likelihoods in log space, as over the samples of an importance-weighted bound.

    Drawbacks: it costs two exponentials per element, to stay accurate when the elements are nearly equal.

    Elsewhere: JAX reduces every axis by default.
    """
    logits = ShiftedLogits(x, temperature)
    return logits.shift + _log_mean_exp_shifted(logits.z, MASK, count_unmasked())
