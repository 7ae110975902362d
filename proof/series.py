"""Elementary functions in float64, accurate to 1e-11, without branches or libm calls.

Numba can vectorize a loop over these, which makes it feasible to test 2**32 inputs. They are plain Taylor series, and
assume arguments in the range of float32: far beyond it, exp saturates.
"""

from collections.abc import Callable, Sequence
from math import factorial

import mpmath
import numpy as np
from numba import float64, njit
from numba.extending import intrinsic

inline_jit = njit(forceinline=True, error_model="numpy", fastmath={"contract"})


def make_polynomial(coefficients: Sequence[float]) -> Callable:
    """Return the polynomial with these coefficients, highest degree first.

    It is straight-line code in Estrin's scheme, because an inner loop would prevent vectorization.
    """

    def emit(context, builder, signature, arguments):
        terms = [context.get_constant(float64, float(coefficient)) for coefficient in reversed(coefficients)]
        power = arguments[0]
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            pair_sums = [builder.fma(high, power, low) for low, high in pairs]
            terms = pair_sums + terms[2 * len(pair_sums) :]
            power = builder.fmul(power, power)
        return terms[0]

    return intrinsic(lambda context, x: (float64(float64), emit))


_expm1_over_x = make_polynomial([1 / factorial(k) for k in range(10, 0, -1)])
# These three are polynomials in x**2.
_atanh_over_x = make_polynomial([1 / k for k in range(15, 0, -2)])
_atan_over_x = make_polynomial([(-1) ** (k // 2) / k for k in range(15, 0, -2)])
_sin_over_x = make_polynomial([(-1) ** (k // 2) / factorial(k) for k in range(23, 0, -2)])

LN2 = float(mpmath.ln2)
EXP_UNDERFLOW = -1023 * LN2  # at this argument, the bit pattern of 2**n is 0
ROUNDING_SHIFT = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
SQRT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))

with mpmath.workprec(300):
    # 1 / (2 pi) as a sum of 29-bit terms, so that the product of a term and a float32 is exact in float64.
    INVERSE_TWO_PI_TERMS = tuple(int(2 ** (29 * k) / (2 * mpmath.pi)) % 2**29 / 2 ** (29 * k) for k in range(1, 7))


@inline_jit
def round_down_to_power_of_two(x):
    """Return the largest power of two that does not exceed abs(x)."""
    return np.int64(np.float64(x).view(np.int64) & (0x7FF << 52)).view(np.float64)


@inline_jit
def _decompose_exp(x):
    """Return (2**n, q) such that exp(x) = 2**n * (1 + q)."""
    clamped = x if x < 700 else 700.0
    clamped = clamped if clamped > EXP_UNDERFLOW else EXP_UNDERFLOW
    shifted = np.float64(clamped * (1 / LN2) + ROUNDING_SHIFT)
    r = clamped - (shifted - ROUNDING_SHIFT) * LN2
    scale = np.int64((shifted.view(np.int64) + 1023) << 52).view(np.float64)
    return scale, r * _expm1_over_x(r)


@inline_jit
def exp(x):
    scale, q = _decompose_exp(x)
    return scale * q + scale


@inline_jit
def expm1(x):
    scale, q = _decompose_exp(x)
    return scale * q + (scale - 1)


@inline_jit
def log(x):
    bits = np.float64(x).view(np.int64)
    exponent = (bits - SQRT_HALF_BITS) >> 52
    significand = np.int64(bits - (exponent << 52)).view(np.float64)
    s = (significand - 1) / (significand + 1)
    if_positive = np.int32(exponent) * LN2 + 2 * s * _atanh_over_x(s * s)
    otherwise = -np.inf if x == 0 else np.nan
    return if_positive if x > 0 else otherwise


@inline_jit
def log1p(x):
    u = 1 + x
    return log(u) + (0.0 if u == 0 else (x - (u - 1)) / u)


@inline_jit
def _compute_shifted_sin(x, periods):
    """Return sin(x + 2 pi periods). `x` must be representable in float32."""
    for term in INVERSE_TWO_PI_TERMS:
        periods += x * term - np.rint(x * term)
    angle = 2 * np.pi * (periods - np.rint(periods))
    return angle * _sin_over_x(angle * angle)


@inline_jit
def sin(x):
    return _compute_shifted_sin(x, 0.0)


@inline_jit
def cos(x):
    return _compute_shifted_sin(x, 0.25)


@inline_jit
def atan(x):
    for _ in range(3):  # each iteration halves the angle
        x = x / (1 + np.sqrt(1 + x * x))
    return 8 * x * _atan_over_x(x * x)
