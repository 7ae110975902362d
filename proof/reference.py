"""The mathematical definition of one function, and its evaluation in mpmath and in long double."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import mpmath
import numpy as np
from mpmath import mpf

from proof.arithmetic import MPMATH_PRECISION, generic, to_long_double

ORDERS = (0, 1, 2)  # of the derivative; 0 is the value
Interval = tuple[float, float]
EMPTY_INTERVAL: Interval = (1.0, -1.0)


@dataclass(frozen=True)
class Reference:
    """A function's definition: `formula(x)` returns its value, first derivative and second derivative."""

    formula: Callable
    kinks: Sequence[float] = ()
    """The inputs at which the function is not smooth."""
    zeros: Mapping[int, Sequence[float]] = field(default_factory=dict)
    """By order, the approximate inputs at which the result is zero. x = 0 is omitted, because it has no allowance."""
    poles: Sequence[float] = ()
    is_periodic: bool = False
    at_infinity: Sequence[float] = ()
    """The results at +inf, for the sum of a linear and a periodic function, whose derivatives have no limits."""
    domain: Interval = (-np.inf, np.inf)
    """An open interval."""

    def is_in_domain(self, x):
        low, high = self.domain
        return (low < x) & (x < high)

    def evaluate_exact(self, x: np.ndarray, **parameters: float) -> np.ndarray:
        """Return one row per order, computed by mpmath and rounded to long double. `x` must be in the domain."""
        with mpmath.workprec(MPMATH_PRECISION):
            exact_parameters = {name: mpf(value) for name, value in parameters.items()}
            results = [
                [to_long_double(mpf(y)) for y in self.formula(mpf(float(point)), **exact_parameters)] for point in x
            ]
        return np.array(results, np.longdouble).reshape(-1, len(ORDERS)).T

    def evaluate_long_double(self, x: np.ndarray) -> np.ndarray:
        """Return one row per order, computed in long double. Infinite inputs give the limits, and NaN gives NaN."""
        with np.errstate(all="ignore"):
            x = x.astype(np.longdouble)
            results = np.array(np.broadcast_arrays(x, *self.formula(x))[1:])
        results[:, np.isnan(x)] = np.nan
        results[:, x == -np.inf] = self.limits[0][:, None]
        results[:, x == np.inf] = self.limits[1][:, None]
        return results

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The limits of all orders at -inf, and at +inf."""
        return self._compute_limits(-1), self._compute_limits(1)

    def _compute_limits(self, sign: int) -> np.ndarray:
        if self.at_infinity:
            return np.array(self.at_infinity) * [sign, 1, sign]
        if self.is_periodic or not self.is_in_domain(sign * 1e300):  # no limit exists, so IEEE arithmetic decides
            with np.errstate(invalid="ignore"):
                return np.array(self.formula(np.longdouble(sign * np.inf)))
        near, far = self.evaluate_exact(sign * np.array([1e100, 1e300])).T
        diverges = np.isinf(far) | (abs(far) > 2 * abs(near))  # even log triples between these two inputs
        return np.where(diverges, np.copysign(np.inf, far), np.where(abs(far) < 1e-100, 0, far))

    @cached_property
    def roots(self) -> dict[int, list[float]]:
        """`zeros`, refined to float64 precision."""
        return {order: [self._find_root(order, guess) for guess in self.zeros.get(order, ())] for order in ORDERS}

    def _find_root(self, order: int, guess: float) -> float:
        with mpmath.workprec(MPMATH_PRECISION):
            if abs(self.formula(mpf(guess))[order]) < 1e-30:  # a root without a sign change cannot be bracketed
                return float(guess)
            bracket = (guess - 0.1, guess + 0.1)
            return float(mpmath.findroot(lambda x: self.formula(x)[order], bracket, solver="anderson"))

    def get_root_neighborhoods(self, order: int) -> tuple[Interval, Interval]:
        """Return the inputs within 1 of a root, padded to two intervals so that Numba sees a single type."""
        intervals = [(root - 1, root + 1) for root in self.roots[order]]
        if self.is_periodic and intervals:  # beyond the first roots, the magnitude is below 1/4 only within 1 of a root
            intervals = [(-np.inf, intervals[0][1]), (intervals[1][0], np.inf)]
        first, second = intervals + [EMPTY_INTERVAL] * (2 - len(intervals))
        return first, second


def make_registration_decorator(references: dict[str, Reference], prefix: str = "") -> Callable:
    """Return a decorator factory that adds a formula to `references`. Its keywords are the fields of `Reference`."""

    def register_formula(**fields) -> Callable:
        def decorator(formula: Callable) -> Callable:
            references[prefix + formula.__name__.rstrip("_")] = Reference(formula, **fields)
            return generic(formula)

        return decorator

    return register_formula
