"""Logits prepared for the softmax family: masked, divided by the temperature, and shifted to a maximum of 0."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from nonlin.ir.autodiff import ONE
from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, ExprLike
from nonlin.ir.primitives import MASK, MAX_FLOAT, assume_range, clip, fast_path, if_one, if_uniform, row_max, where
from nonlin.ir.special import clamp_to_finite


def _handle_infinite_max(x: Expr, maximum: Expr, difference: Expr) -> Expr:
    """Return `difference`, but 0 instead of NaN for elements of +inf, which then share the probability equally."""
    corrected = where(x == maximum, 0, difference)
    return assume_range(fast_path(maximum == inf, corrected, difference), -inf, 0)


@Formula.trace
def _subtract_max(x: Expr, maximum: Expr) -> Expr:
    return _handle_infinite_max(x, maximum, x - maximum)


_subtract_max.declare()(lambda x: 1)


def _divide_clamped(numerator: ExprLike, temperature: Expr) -> Expr:
    """Return numerator / temperature, clamped to be positive and finite so that no product with it is 0 * inf."""
    return clip(numerator / temperature, 0.25 / MAX_FLOAT, MAX_FLOAT)


@Formula.trace
def _subtract_max_and_scale(x: Expr, maximum: Expr, temperature: Expr) -> Expr:
    half_difference = 0.5 * x - 0.5 * maximum  # cannot overflow
    return _handle_infinite_max(x, maximum, half_difference * _divide_clamped(2, temperature))


_subtract_max_and_scale.declare()(lambda x, maximum, temperature: _divide_clamped(1, temperature))


@_subtract_max_and_scale.declare(wrt=2)
def _(x: Expr, maximum: Expr, temperature: Expr) -> Expr:
    z = _subtract_max_and_scale(x, maximum, temperature)
    return where(z == -inf, 0, -z / temperature)


@dataclass(frozen=True, eq=False)
class ShiftedLogits:
    """x / temperature as `shift + z`. In `z`, masked elements are -inf, and the maximum is 0 unless all are -inf."""

    x: Expr
    temperature: ExprLike = ONE
    mask: Expr = MASK

    @property
    def unshifted(self) -> tuple[Expr, Expr, Expr]:
        """(scores, maximum, scale), where `z` is (scores - maximum) / scale after rounding, which can create ties."""
        # If the temperature varies along the row, the scale is its minimum. Each element is first multiplied by that
        # minimum over its own temperature, which is at most 1 and so cannot overflow.
        temperature = clamp_to_finite(where(self.mask, self.temperature, inf))
        scale = if_uniform(self.temperature, self.temperature, -row_max(-temperature))
        scores = if_uniform(self.temperature, self.x, self.x * _divide_clamped(scale, temperature))
        scores = where(self.mask, scores, -inf)
        maximum = where(row_max(scores) == -inf, 0, row_max(scores))
        return scores, maximum, scale

    @property
    def z(self) -> Expr:
        scores, maximum, scale = self.unshifted
        return if_one(self.temperature, _subtract_max(scores, maximum), _subtract_max_and_scale(scores, maximum, scale))

    @property
    def shift(self) -> Expr:
        _, maximum, scale = self.unshifted
        return if_one(self.temperature, maximum, where((maximum == 0) | (maximum == inf), maximum, maximum / scale))
