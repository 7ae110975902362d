"""Normalization of each row: RMS norm and layer norm."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from nonlin.core.decorators import activation
from nonlin.core.registry import register
from nonlin.ir.autodiff import ZERO
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, ExprLike
from nonlin.ir.primitives import (
    MASK,
    by_precision,
    clamp_min,
    fast_path,
    fma,
    row_sum,
    same_along_row,
    sqrt,
    stop_gradient,
    where,
)
from nonlin.ir.reductions import count_unmasked

_OVERFLOW_SCALE = by_precision(2.0**-96, 2.0**-768)  # any finite element times this has a finite square


def _inverse_std(x: Expr, n: Expr, eps: Expr, mean: Expr = ZERO) -> Expr:
    """Return 1 / sqrt(mean(x**2) - mean**2 + eps). A scaled sum from the same pass replaces one that overflows."""
    square_sum = row_sum(x * x)
    scaled_square_sum = row_sum((x * _OVERFLOW_SCALE) ** 2)
    overflows = square_sum == inf
    scale = where(overflows, _OVERFLOW_SCALE, 1)
    variance = clamp_min(where(overflows, scaled_square_sum, square_sum) / n - (mean * scale) ** 2, 0)
    return scale / sqrt(variance + eps * scale * scale)


@Formula.trace
def _normalize_rms(x: Expr, n: Expr, eps: Expr) -> Expr:
    return x * _inverse_std(x, n, eps)


@_normalize_rms.rule("vjp", "jvp")
def _(y: Expr, v: Expr, x: Expr, n: Expr, eps: Expr) -> Expr:
    inverse_rms = _inverse_std(x, n, eps)
    # Summing v * x instead of v * y lets this reduction share a pass with the sum of squares.
    return inverse_rms * (v - y * (row_sum(v * x) * inverse_rms / n))


_normalize_rms.rule("eps")(lambda y, x, n, eps: -0.5 * _inverse_std(x, n, eps) ** 2 * y)


class _RowMoments(NamedTuple):
    centered: Expr  # x - mean(x)
    inverse_std: Expr
    dot_centered: Callable[[Expr], Expr]  # maps v to sum(v * centered)


def _compute_moments(x: Expr, mask: Expr, n: Expr, eps: Expr) -> _RowMoments:
    """Compute the moments in one pass, or in two if the mean exceeds the standard deviation and sums of x cancel.

    The second pass sums the deviations from the rounded mean. They are exact, and their own mean corrects the rounding.
    """
    mean = row_sum(x) / n
    variance = row_sum(x * x) / n - mean * mean
    needs_second_pass = ~((mean * mean <= variance) & (variance < inf))
    deviation = where(mask, x - stop_gradient(mean), 0)
    mean_error = row_sum(deviation) / n

    def dot_centered(v: Expr) -> Expr:
        two_pass = row_sum(v * deviation) - mean_error * row_sum(v)
        return fast_path(needs_second_pass, two_pass, row_sum(v * x) - mean * row_sum(v))

    centered = deviation - fast_path(needs_second_pass, mean_error, 0)
    inverse_std = fast_path(needs_second_pass, _inverse_std(deviation, n, eps, mean_error), 1 / sqrt(variance + eps))
    return _RowMoments(centered, inverse_std, dot_centered)


@Formula.trace
def _standardize(x: Expr, mask: Expr, n: Expr, eps: Expr) -> Expr:
    moments = _compute_moments(x, mask, n, eps)
    return moments.centered * moments.inverse_std


@_standardize.rule("vjp", "jvp")
def _(y: Expr, v: Expr, x: Expr, mask: Expr, n: Expr, eps: Expr) -> Expr:
    _, inverse_std, dot_centered = _compute_moments(x, mask, n, eps)
    return inverse_std * fma(y, -dot_centered(v) * inverse_std / n, v - row_sum(v) / n)


_standardize.rule("eps")(lambda y, *inputs: -0.5 * _compute_moments(*inputs).inverse_std ** 2 * y)


@register("RMSNorm", "RMSNormalization")
@activation(
    formula="x_i / sqrt(mean_j x_j**2 + eps) * weight",
    derivative_formula="weight * (delta_ij - x_i * x_j / (n * r**2)) / r, where r = sqrt(mean(x**2) + eps)",
    domain=["eps >= 0"],
)
def rms_norm(x: Expr, *, weight: ExprLike = 1.0, eps: ExprLike = 1e-6) -> Expr:
    """Scales each row to a root mean square of 1, and then by `weight`.

    Use: before each block of a transformer, as in most recent language models.

    Drawbacks: it does not center the row, and an infinite element gives NaN.

    Elsewhere: PyTorch's default `eps` is the dtype's machine epsilon. Gemma's weight is this one minus 1.
    """
    return _normalize_rms(where(MASK, x, 0), count_unmasked(), same_along_row(eps)) * weight


@register("LayerNorm", "LayerNormalization")
@activation(
    formula="(x_i - mean(x)) / sqrt(variance(x) + eps) * weight + bias",
    derivative_formula="weight * (delta_ij - 1 / n - d_i * d_j / (n * r**2)) / r, "
    "where d = x - mean(x) and r = sqrt(mean(d**2) + eps)",
    domain=["eps >= 0"],
)
def layer_norm(x: Expr, *, weight: ExprLike = 1.0, bias: ExprLike = 0.0, eps: ExprLike = 1e-5) -> Expr:
    """Normalizes each row to a mean of 0 and a variance of 1, then multiplies by `weight` and adds `bias`.

    Use: the blocks of transformers and recurrent networks. It stays accurate when the mean far exceeds the standard
    deviation.

    Drawbacks: it takes more arithmetic than `rms_norm`, and an infinite element gives NaN.
    """
    return fma(_standardize(where(MASK, x, 0), MASK, count_unmasked(), same_along_row(eps)), weight, bias)
