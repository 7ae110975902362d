"""Elementary functions for three number types, so that each reference is written once and runs on all of them.

- mpmath numbers give the exact results.
- Long double arrays screen millions of inputs, to select the few that mpmath evaluates.
- Float64 scalars, compiled by Numba, are the reference for the exhaustive float32 test.
"""

from collections.abc import Callable
from inspect import signature
from math import factorial

import mpmath
import numpy as np
from mpmath import mpf
from numba.extending import overload, register_jitable

from proof import series

MPMATH_PRECISION = 160  # bits
NUMBA_OPTIONS = {"forceinline": True, "error_model": "numpy"}

generic = register_jitable(**NUMBA_OPTIONS)
"""Decorates a function that is built from this module's functions, and so accepts all three number types."""


def to_long_double(x: mpf) -> np.longdouble:
    if not mpmath.isfinite(x):
        return np.longdouble(float(x))
    significand, exponent = mpmath.frexp(x)
    high = float(significand)
    low = float(significand - high)
    with np.errstate(over="ignore", under="ignore"):
        return np.ldexp(np.longdouble(high) + low, min(max(exponent, -20_000), 20_000))


def _make_primitive(for_mpmath: Callable, for_long_double: Callable, for_numba: Callable) -> Callable:
    """Return a function of one argument that dispatches on its number type."""

    def dispatch(x):
        return for_mpmath(x) if isinstance(x, mpf) else for_long_double(x)

    overload(dispatch, jit_options=NUMBA_OPTIONS)(lambda x: lambda x: for_numba(x))
    return dispatch


def make_constant(compute: Callable[[], mpf]) -> Callable:
    """Return a function that returns the constant `compute()` in the number type of its argument."""
    with mpmath.workprec(2 * MPMATH_PRECISION):
        exact = +compute()  # unary plus evaluates mpmath's lazy constants
        long_double = to_long_double(exact)
        double = float(exact)
    return _make_primitive(lambda x: exact, lambda x: long_double, series.inline_jit(lambda x: double))


def where(condition, if_true, if_false):
    if isinstance(condition, bool):
        return mpf(if_true if condition else if_false)
    return np.where(condition, if_true, if_false).astype(np.longdouble, copy=False)


@overload(where, jit_options=NUMBA_OPTIONS)
def _compile_where(condition, if_true, if_false):
    return lambda condition, if_true, if_false: np.float64(if_true) if condition else np.float64(if_false)


exp = _make_primitive(mpmath.exp, np.exp, series.exp)
expm1 = _make_primitive(mpmath.expm1, np.expm1, series.expm1)
log = _make_primitive(mpmath.log, np.log, series.log)
log1p = _make_primitive(mpmath.log1p, np.log1p, series.log1p)
sqrt = _make_primitive(mpmath.sqrt, np.sqrt, np.sqrt)
sin = _make_primitive(mpmath.sin, np.sin, series.sin)
cos = _make_primitive(mpmath.cos, np.cos, series.cos)
atan = _make_primitive(mpmath.atan, np.arctan, series.atan)
floor = _make_primitive(mpmath.floor, np.floor, np.floor)
rint = _make_primitive(mpmath.nint, np.rint, np.rint)
round_down_to_power_of_two = _make_primitive(
    NotImplemented, lambda x: np.ldexp(np.longdouble(0.5), np.frexp(x)[1]), series.round_down_to_power_of_two
)

TWO_OVER_SQRT_PI = make_constant(lambda: 2 / mpmath.sqrt(mpmath.pi))


# NumPy has no erf or erfc, so long double and float64 share the approximations below.
def _fit_erfc_coefficients(term_count: int) -> list[mpf]:
    """Fit (1 + 2x) exp(x**2) erfc(x) for x from 0 to 76, as a polynomial in t = (x - 4) / (x + 4)."""

    def compute_scaled_erfc(t):
        x = 4 * (1 + t) / (1 - t)
        return (1 + 2 * x) * mpmath.exp(x * x) * mpmath.erfc(x)

    # mpmath 1.4 warns unless `asc` is passed, and 1.3 has no such parameter.
    options = {"asc": False} if "asc" in signature(mpmath.chebyfit).parameters else {}
    with mpmath.workprec(MPMATH_PRECISION):
        return mpmath.chebyfit(compute_scaled_erfc, [-1, 0.9], term_count, **options)


def _compute_erf_coefficients(term_count: int) -> list[mpf]:
    """Return the Taylor coefficients of sqrt(pi) erf(x) / (2 x), as a polynomial in x**2."""
    return [mpf(-1) ** k / (factorial(k) * (2 * k + 1)) for k in reversed(range(term_count))]


def _make_polynomial(
    compute_coefficients: Callable[[int], list[mpf]], long_double_terms: int, float64_terms: int
) -> Callable:
    """`compute_coefficients(term_count)` must list the highest degree first."""
    with mpmath.workprec(MPMATH_PRECISION):
        coefficients = np.array([to_long_double(c) for c in compute_coefficients(long_double_terms)])
        for_numba = series.make_polynomial(compute_coefficients(float64_terms))
    return _make_primitive(NotImplemented, lambda t: np.polyval(coefficients, t), for_numba)


_erfc_polynomial = _make_polynomial(_fit_erfc_coefficients, 30, 16)
_erf_polynomial = _make_polynomial(_compute_erf_coefficients, 15, 9)


@generic
def _erfc(x):
    a = abs(x)
    tail = exp(-x * x) * _erfc_polynomial((a - 4) / (a + 4)) / (1 + 2 * a)
    return where(x < 0, 2 - tail, tail)


@generic
def _erf(x):
    return where(abs(x) < 0.5, TWO_OVER_SQRT_PI(x) * x * _erf_polynomial(x * x), 1 - _erfc(x))


# mpmath's erfc overflows on huge arguments. At 1e4 it is already within 1e-43429449 of its limit.
erfc = _make_primitive(lambda x: mpmath.erfc(min(max(x, -10_000), 10_000)), _erfc, _erfc)
erf = _make_primitive(lambda x: mpmath.erf(min(max(x, -10_000), 10_000)), _erf, _erf)
