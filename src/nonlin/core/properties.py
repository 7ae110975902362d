"""The properties of an element-wise activation. They are measured numerically, so custom activations have them too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from nonlin.core.activation_types import Elementwise

type Samples = NDArray[np.float64]
type Curve = Callable[[Samples], Samples]

_REFINEMENT_COUNT = 9
_REFINEMENT_INTERVALS = 32
_UNBOUNDED_THRESHOLD = 1e30  # a function that exceeds this magnitude counts as unbounded


@dataclass(frozen=True)
class Properties:
    range: tuple[float, float]  # the infimum and the supremum
    monotonic: bool  # it is non-decreasing or non-increasing
    zero_centered: bool  # its mean for standard normal inputs is 0, to within 1% of its RMS
    smooth: bool  # its value and its derivative are continuous
    saturates: bool  # it is bounded above and below
    can_die: bool  # its derivative is exactly 0 for very negative inputs, so a unit that stays there cannot recover
    gain: float  # 1 / RMS for standard normal inputs: the scale factor for initial weights


Properties.__module__ = "nonlin"  # the path that pickles store


def measure_properties(activation: Elementwise) -> Properties:
    for name, value in activation.parameters.items():
        is_plain_vector = name in activation.operation.vectors and np.ndim(value) == 1
        if value is not None and type(value) is not float and not is_plain_vector:
            raise ValueError(f"{activation.name}.properties describes one curve, so {name} must be a single number")

    central_x = np.linspace(-32, 32, 2**14 + 1)
    tail_x = np.geomspace(32.01, 1e300, 4000)
    x = np.concatenate([-tail_x[::-1], central_x, tail_x])
    with np.errstate(all="ignore"):
        infimum = _find_extremum(activation, x, sign=-1)
        supremum = _find_extremum(activation, x, sign=1)
        mean, rms = _compute_normal_moments(activation)
        return Properties(
            range=(infimum, supremum),
            monotonic=_is_monotonic(activation, x),
            zero_centered=abs(mean) <= 0.01 * rms,
            smooth=_is_continuous(activation, central_x) and _is_continuous(activation.derivative, central_x),
            saturates=bool(np.isfinite([infimum, supremum]).all()),
            can_die=not activation.derivative(np.linspace(-12, -10, 9)).any(),
            gain=1 / rms if rms else np.inf,
        )


def _refine_grid(curve: Curve, low: float, high: float, compute_scores: Curve, left_margin: int) -> Samples:
    """Repeatedly narrow [low, high] around the highest score, and return the curve's values on the last grid.

    `left_margin` is 1 if the scores belong to grid points, and 0 if they belong to the intervals between them.
    """
    for _ in range(_REFINEMENT_COUNT):
        x = np.linspace(low, high, _REFINEMENT_INTERVALS + 1)
        y = curve(x)
        best_index = int(np.argmax(np.nan_to_num(compute_scores(y), nan=-np.inf)))
        low = x[max(best_index - left_margin, 0)]
        high = x[min(best_index + 1, _REFINEMENT_INTERVALS)]
    return y


def _find_extremum(curve: Curve, x: Samples, sign: int) -> float:
    """Return the supremum of `curve` for sign=1, or its infimum for sign=-1."""
    signed_y = np.nan_to_num(sign * curve(x), nan=-np.inf, posinf=np.inf, neginf=-np.inf)
    best_index = int(np.argmax(signed_y))
    if signed_y[best_index] > _UNBOUNDED_THRESHOLD:
        return sign * np.inf
    low = x[max(best_index - 1, 0)]
    high = x[min(best_index + 1, len(x) - 1)]
    refined_y = _refine_grid(curve, low, high, lambda y: sign * y, left_margin=1)
    limits = curve(np.array([-np.inf, np.inf]))
    signed_extremum = float(np.nanmax(sign * np.append(refined_y, limits), initial=signed_y[best_index]))
    return sign * signed_extremum + 0.0  # adding 0.0 turns -0.0 into 0.0


def _is_monotonic(curve: Curve, x: Samples) -> bool:
    y = curve(x)
    y = y[np.isfinite(y)]
    differences = np.diff(y)
    tolerance = 1e-14 * np.abs(y[1:])
    return bool((differences >= -tolerance).all() or (differences <= tolerance).all())


def _is_continuous(curve: Curve, x: Samples) -> bool:
    """Search for a jump around the four points with the largest third differences."""

    def compute_jump_scores(y: Samples) -> Samples:
        differences = np.diff(y)
        return np.abs(differences - np.median(differences))

    third_differences = np.nan_to_num(np.abs(np.diff(curve(x), 3)))
    for index in np.argsort(third_differences)[-4:]:
        y = _refine_grid(curve, x[index], x[index + 3], compute_jump_scores, left_margin=0)
        if np.abs(np.diff(y)).max() > 1e-7 * (1 + np.abs(y).max()):
            return False
    return True


def _compute_normal_moments(curve: Curve) -> tuple[float, float]:
    """Return the mean and RMS of `curve` for standard normal inputs, by Gauss-Legendre quadrature.

    The panels end at multiples of 1/64, where kinks usually are.
    """
    nodes, node_weights = np.polynomial.legendre.leggauss(6)
    x = (np.arange(-14 * 64, 14 * 64)[:, None] + (nodes + 1) / 2) / 64
    weights = node_weights / 128 * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    y = curve(x)
    mean = float((weights * y).sum())
    rms = float(np.sqrt((weights * y * y).sum()))
    return mean, rms
