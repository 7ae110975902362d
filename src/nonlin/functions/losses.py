"""Loss functions. The cross-entropies take logits, since probabilities lose precision in the tails."""

from math import inf

from nonlin.core.decorators import class_loss, elementwise_loss
from nonlin.core.registry import register
from nonlin.functions.shifted_logits import ShiftedLogits
from nonlin.functions.sigmoidal import tanh
from nonlin.functions.smooth_rectifiers import softplus
from nonlin.functions.softmax_family import (
    log_softmax_shifted,
    log_sum_exp_shifted,
    reciprocal_or_zero,
    sum_exp_minus_one,
)
from nonlin.ir.autodiff import ONE, multiply_chain_factors
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr
from nonlin.ir.primitives import (
    POSITION,
    assume_range,
    clamp_min,
    exp,
    expm1,
    fast_exp,
    log1p,
    propagate_nan,
    row_sum,
    where,
)
from nonlin.ir.special import multiply_no_nan
from nonlin.operations.classification import ClassTarget


def _split_at_target(z: Expr, index: Expr) -> tuple[Expr, Expr]:
    """Return z[index], and the sum of exp(z) over all other elements."""
    is_target = index == POSITION
    target_logit = assume_range(row_sum(where(is_target, z, 0)), -inf, 0)
    return target_logit, row_sum(where(is_target, 0, fast_exp(z)))


@Formula.trace
def _hard_label_loss(z: Expr, index: Expr) -> Expr:
    """Return -log_softmax(z)[index]."""
    target_logit, others_total = _split_at_target(z, index)
    log_total = clamp_min(log1p(others_total + expm1(target_logit)), 0)  # unclamped, it is -inf for an empty row
    return log_total - target_logit


@_hard_label_loss.rule("z")
def _(loss: Expr, z: Expr, index: Expr) -> Expr:
    target_logit, others_total = _split_at_target(z, index)
    return where(index == POSITION, -others_total, fast_exp(z)) * reciprocal_or_zero(others_total + exp(target_logit))


@Formula.trace
def _soft_label_loss(z: Expr, mass: Expr) -> Expr:
    """Return -sum(mass * log_softmax(z))."""
    return row_sum(mass) * clamp_min(log_sum_exp_shifted(z), 0) - row_sum(multiply_no_nan(mass, z))


@_soft_label_loss.rule("z")
def _(loss: Expr, z: Expr, mass: Expr) -> Expr:
    # This is p * sum(mass) - mass. At the maximum it is rearranged so that nothing cancels for a correct prediction.
    is_max = z == 0
    total_minus_one = sum_exp_minus_one(z)
    inverse_total = reciprocal_or_zero(1 + total_minus_one)
    scale = row_sum(mass) * inverse_total
    mass_below_max = row_sum(where(is_max, 0, mass))
    mass_at_max = row_sum(where(is_max, mass, 0))
    gradient_at_max = (mass_below_max + (mass_at_max - mass) - mass * total_minus_one) * inverse_total
    gradient_at_max += (fast_exp(z) - 1) * scale  # this term is 0, but second derivatives need it
    return where(inverse_total == 0, 0, where(is_max, gradient_at_max, fast_exp(z) * scale - mass))


_soft_label_loss.rule("mass")(lambda loss, z, mass: -log_softmax_shifted(z))


@register("CrossEntropyLoss", "softmax_cross_entropy", "SoftmaxCrossEntropyLoss")
@class_loss(
    formula="-sum_i target_i * log_softmax(logits)_i",
    gradient="softmax(logits) - target",
    domain=["label_smoothing >= 0", "label_smoothing <= 1", "z_loss >= 0", "softcap > 0"],
)
def cross_entropy(
    logits: Expr, target: ClassTarget, mask: Expr | None, smoothing: Expr, z_loss: Expr, cap: Expr | None
) -> Expr:
    """The negative log-likelihood of the target under the softmax of the logits.

    Integer targets are class indices, and rows whose index is `ignore_index` do not count. Float targets are
    probabilities, and a probability of 0 contributes 0. `weight` has one element per class. A mean divides by the
    counted targets' weights for indices, and by the number of rows for probabilities. `where` masks classes: smoothing
    spreads over the unmasked ones, and a masked target gives inf. `softcap=c` first replaces finite logits by c *
    tanh(logits / c). `z_loss` adds z_loss * logsumexp**2 to each counted row.

    Use: multi-class classification. Pass the raw scores, with no softmax before it.

    Drawbacks: a confident wrong label has an unbounded loss, so noisy labels need `label_smoothing`.

    Elsewhere: PyTorch and ONNX take the classes from axis 1, and PyTorch's mean over no targets is NaN. Keras's
    categorical cross-entropies take probabilities by default, so `get` rejects their names.
    """
    if cap is not None:
        logits = where((abs(logits) < inf) & (cap < inf), cap * tanh(logits / cap), logits)
    shifted = ShiftedLogits(logits, mask=ONE if mask is None else mask)
    is_unmasked = 1 if mask is None else where(mask, 1, 0)
    uniform_mass = 0 if smoothing.equals(0) else is_unmasked * (smoothing * reciprocal_or_zero(row_sum(is_unmasked)))
    if target.weight is None:  # the targets are probabilities
        mass = target.weights * ((1 - smoothing) * target.values + uniform_mass)
        if mask is not None:
            mass = where(mask | (target.values > 0), mass, 0)
        loss = _soft_label_loss(shifted.z, mass)
    else:
        unweighted = _hard_label_loss(shifted.z, target.values)
        loss = propagate_nan(multiply_no_nan((1 - smoothing) * target.weight, unweighted), unweighted)
        if not smoothing.equals(0):
            loss += _soft_label_loss(shifted.z, where(is_unmasked, target.weights * uniform_mass, 0))
    logsumexp = shifted.shift + log_sum_exp_shifted(shifted.z)
    return loss + where(z_loss == 0, 0, z_loss * logsumexp * logsumexp)


@register("BCEWithLogitsLoss", "binary_cross_entropy_with_logits", "sigmoid_binary_cross_entropy")
@elementwise_loss(
    formula="-(pos_weight * target * log_sigmoid(logits) + (1 - target) * log_sigmoid(-logits))",
    gradient="(1 - target) * sigmoid(logits) - pos_weight * target * sigmoid(-logits)",
)
def binary_cross_entropy(logits: Expr, target: Expr, weight: Expr, pos_weight: Expr) -> Expr:
    """The negative log-likelihood of binary targets under the sigmoid of the logits. A mean divides by the count.

    Use: binary and multi-label classification. Pass the raw scores, with no sigmoid before it.

    Drawbacks: a rare label contributes little unless `pos_weight` compensates.

    Elsewhere: PyTorch's function of this name takes probabilities; this is its `binary_cross_entropy_with_logits`.
    Keras's takes the target first, and probabilities by default.
    """
    positive_term = multiply_no_nan(weight * pos_weight * target, softplus(-logits))
    negative_term = multiply_no_nan(weight * (1 - target), softplus(logits))
    return positive_term + negative_term


@register("MSELoss", "mse_loss", "mean_squared_error", "squared_error")
@elementwise_loss(formula="(prediction - target)**2", gradient="2 * (prediction - target)", divides_by_weight=True)
def mse(prediction: Expr, target: Expr, weight: Expr) -> Expr:
    """The squared error. A weighted mean divides by the sum of the weights.

    Use: regression, with a linear output.

    Drawbacks: outliers dominate it.

    Elsewhere: scikit-learn's MLPRegressor minimizes half of this.
    """
    error = prediction - target
    # Apply the weight first: error**2 alone can overflow where its contribution to a mean does not.
    return multiply_chain_factors(multiply_chain_factors(weight, error), error)
