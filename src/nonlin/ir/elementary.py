"""Implementations of exp, log, sin and related functions in arithmetic and bit operations, for generated kernels.

The bit operations (`Op.BIT_AND` to `Op.SHIFT_RIGHT`) treat floats as unsigned integers of the same width.
`tools/fit_coefficients.py` gives each polynomial's range and error.
"""

import math
import struct
from dataclasses import dataclass
from fractions import Fraction
from math import inf, nan

from nonlin.ir import coefficients
from nonlin.ir.analysis import compute_bounds
from nonlin.ir.graph import Expr, ExprLike, as_expr, make_node, walk
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import assume_range, clamp_max, clamp_min, clip, fma, fma_product, horner, where

LN2 = Fraction("0.69314718055994530941723212145817656807550013436")
PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_FLOAT32_OVERFLOW_THRESHOLD = 2.0**128 - 2.0**103  # the smallest magnitude that rounds to inf


def copy_sign_bit(magnitude: Expr, x: Expr) -> Expr:
    """Return the non-negative `magnitude` with the sign bit of `x`."""
    return make_node(Op.BIT_OR, magnitude, make_node(Op.BIT_AND, x, -0.0))


def clamp_if_needed(x: Expr, low: float, high: float) -> Expr:
    """Return `x` clamped to [low, high], omitting each comparison that its bounds make redundant."""
    lower_bound, upper_bound = compute_bounds(x)
    if lower_bound < low:
        x = clamp_min(x, low)
    return clamp_max(x, high) if upper_bound > high else x


def _is_power_of_two(expr: Expr) -> bool:
    return expr.op == Op.CONST and abs(math.frexp(expr.detail)[0]) == 0.5


def _apply_log_special_cases(x: Expr, result: Expr) -> Expr:
    """Return `result` where `x` is positive and finite, and the IEEE 754 value of log(x) elsewhere."""
    return where(x <= 0, where(x == 0, -inf, nan), where(x < inf, result, x))


@dataclass(frozen=True, eq=False)
class Precision:
    """A floating-point format that kernels compute in, with methods that build its elementary functions."""

    bits: int
    mantissa_bits: int
    exponent_bias: int
    polynomials: dict[str, tuple[float, ...]]

    def round(self, value: float | Fraction) -> float:
        """Return the float of this format that is nearest to `value`."""
        if self.bits == 64:
            return float(value)
        if abs(float(value)) >= _FLOAT32_OVERFLOW_THRESHOLD:
            return math.copysign(inf, value)
        return struct.unpack("f", struct.pack("f", value))[0]

    def _split_constant(self, value: Fraction, part_count: int) -> list[float]:
        """Return floats of decreasing magnitude whose sum is `value`, to `part_count` times the precision."""
        parts = []
        for _ in range(part_count):
            parts.append(self.round(value))
            value -= Fraction(parts[-1])
        return parts

    @property
    def _rounding_shift(self) -> float:
        """Adding this constant rounds to an integer n, and leaves n + `exponent_bias` in the lowest bits."""
        return 1.5 * 2.0**self.mantissa_bits + self.exponent_bias

    @property
    def _max_exp_input(self) -> float:
        """The limit up to which the factor 2**n of exp(x) is finite. At minus this limit, all its bits are 0."""
        return math.floor(self.exponent_bias * LN2)

    @property
    def _ln2_parts(self) -> tuple[float, float]:
        """ln(2) as a high part, whose product with any exponent is exact, and a low part."""
        denominator = 2 ** (self.mantissa_bits - 11)
        high = Fraction(round(LN2 * denominator), denominator)
        return float(high), float(LN2 - high)

    def _build_power_of_two(self, shifted_n: Expr) -> Expr:
        """Return 2**n, given a float with n + `exponent_bias` in its lowest bits."""
        return make_node(Op.SHIFT_LEFT, shifted_n, detail=self.mantissa_bits)

    def _reduce_exp_argument(
        self, x: Expr, x_low: ExprLike = 0, rate: float = 1, approximate: bool = False, shift: float | None = None
    ) -> tuple[Expr, Expr]:
        """Return (n + shift, r), where exp(rate * (x + x_low)) = 2**n * exp(rate * r). `rate` is a power of two.

        `approximate` leaves an error in r that grows with n, which is harmless where 2**n is small and is added to 1.
        """
        if shift is None:
            shift = self._rounding_shift
        shifted_n = fma(x, float(rate / LN2), shift)
        n = shifted_n - shift
        step_high, step_low = self._split_constant(-LN2 / Fraction(rate), 2)
        r = fma(n, step_high, x)  # exact
        if approximate:
            return shifted_n, r
        if as_expr(x_low).equals(0):
            return shifted_n, fma(n, step_low, r)
        return shifted_n, r + fma(n, step_low, x_low)

    def _compute_exp_coefficients(self, rate: float) -> list[float]:
        """Return the coefficients of exp(rate * r) as a polynomial in the reduced argument r."""
        return [coefficient * rate**k for k, coefficient in enumerate((1, 1, *self.polynomials["exp"]))]

    def _decompose_exp(
        self, x: Expr, x_low: ExprLike = 0, rate: float = 1, approximate: bool = False
    ) -> tuple[Expr, Expr]:
        """Return (n + `_rounding_shift`, p), where exp(rate * (x + x_low)) = 2**n * (1 + rate * p)."""
        shifted_n, r = self._reduce_exp_argument(x, x_low, rate, approximate)
        higher_coefficients = [coefficient / rate for coefficient in self._compute_exp_coefficients(rate)[2:]]
        return shifted_n, fma(r * r, horner(higher_coefficients, r), r)

    def exp(self, x: Expr, factor: ExprLike = 1, x_low: ExprLike = 0) -> Expr:
        """Return factor * exp(x + x_low). If the bounds of `x` rule out overflow, a subnormal exp(x) becomes 0."""
        limit = self._max_exp_input
        _, upper_bound = compute_bounds(x)
        if upper_bound <= limit:
            shifted_n, p = self._decompose_exp(clamp_if_needed(x, -limit, inf), x_low)
            scale = self._build_power_of_two(shifted_n) * factor
            result = fma(scale, p, scale)
        else:
            # 2**n may be out of range, so apply it as two factors of about 2**(n / 2).
            x = clip(x, -1.5 * limit, 1.5 * limit)
            shifted_n, p = self._decompose_exp(x, x_low)
            shifted_half_n = fma(x, float(1 / LN2 / 2), self._rounding_shift)
            scale = self._build_power_of_two(shifted_half_n) * factor
            remaining_scale = self._build_power_of_two(shifted_n - shifted_half_n + self._rounding_shift)
            result = fma_product(fma(scale, p, scale), remaining_scale)
        if not as_expr(factor).equals(1):
            return result
        return assume_range(result, 0, 1 if upper_bound <= 0 else inf)

    def fast_exp(self, x: Expr) -> Expr:
        shifted_n, r = self._reduce_exp_argument(clamp_min(x, -self._max_exp_input), approximate=self.bits == 32)
        return assume_range(self._build_power_of_two(shifted_n) * horner((1, *self.polynomials["fast_exp"]), r), 0, 1)

    def extended_exp(self, x: Expr) -> Expr:
        """Return exp(x) as a sum of two floats. The last four steps of Horner's rule are compensated."""
        shifted_n, r = self._reduce_exp_argument(clamp_min(x, -self._max_exp_input), approximate=True)
        term_count = 9 if self.bits == 32 else 16
        taylor_coefficients = [Fraction(1, math.factorial(k)) for k in range(term_count)]
        total = horner([*map(float, taylor_coefficients[4:])], r)
        compensation = as_expr(0)
        for coefficient in reversed(taylor_coefficients[:4]):
            high, low = self._split_constant(coefficient, 2)
            previous_total = total
            total = fma(previous_total, r, high)
            step_error = fma(previous_total, r, high - total) + low
            compensation = step_error if compensation.equals(0) else fma(compensation, r, step_error)
        _, step_low = self._split_constant(-LN2, 2)
        reduction_error = (shifted_n - self._rounding_shift) * step_low
        compensation = fma(total, reduction_error, compensation)
        scale = self._build_power_of_two(shifted_n)
        return assume_range(fma_product(scale, total) + fma_product(scale, compensation), 0, inf)

    def expm1(self, x: Expr, rate: float = 1) -> Expr:
        """Return expm1(rate * x) / rate."""
        limit = self._max_exp_input
        upper_bound = max(rate * bound for bound in compute_bounds(x))
        low, high = sorted((-limit / rate, (limit + 1) / rate))
        shifted_n, p = self._decompose_exp(clamp_if_needed(x, low, high), rate=rate, approximate=upper_bound <= 0)
        if upper_bound <= limit:
            scale = self._build_power_of_two(shifted_n)
            offset = scale - 1 if rate == 1 else fma(scale, 1 / rate, -1 / rate)
            return fma(scale, p, offset)
        half_scale = self._build_power_of_two(clamp_min(shifted_n - 1, self._rounding_shift - self.exponent_bias))
        return where(abs(rate * x) < 0.25, p, 2 * fma(half_scale, p, (half_scale - 0.5) / rate))

    def exp_neg_plus(self, x: Expr, addend: Expr) -> Expr:
        """Return exp(-x) + addend, for `x` between `EXP_NEG_MIN_INPUT` and `EXP_NEG_MAX_INPUT`."""
        shifted_n, r = self._reduce_exp_argument(x, rate=-1)
        return fma(self._build_power_of_two(shifted_n), horner(self._compute_exp_coefficients(-1), r), addend)

    def gaussian(self, x: Expr, factor: Expr) -> Expr:
        """Return factor * exp(-x**2 / 2). The range reduction uses the unrounded square."""
        shifted_n = fma(x * x, float(-0.5 / LN2), self._rounding_shift)
        n = shifted_n - self._rounding_shift
        ln2_high, ln2_low = self._ln2_parts
        r = fma(n, 2 * ln2_low, fma(x, x, n * (2 * ln2_high)))
        scale = self._build_power_of_two(shifted_n) * factor
        return fma(scale, fma_product(r, horner(self._compute_exp_coefficients(-0.5)[1:], r)), scale)

    def _log1p_near_zero(self, f: Expr) -> Expr:
        """Return log(1 + f) = 2 atanh(s), with s = f / (2 + f), for 1 + f within a factor of sqrt(2) of 1."""
        s = f / (2 + f)
        return fma(s, fma(s * s, horner(self.polynomials["log"], s * s), -f), f)

    def _reduce_log_argument(self, x: Expr) -> tuple[Expr, Expr]:
        """Return (k, f), where the positive normal `x` is 2**k * (1 + f), with 1 + f in [sqrt(1/2), sqrt(2))."""
        offset_bits = make_node(Op.BIT_ADD, make_node(Op.BIT_SUB, x, math.sqrt(0.5)), 1)
        biased_exponent = make_node(Op.SHIFT_RIGHT, offset_bits, detail=self.mantissa_bits)
        integer_base = 2.0**self.mantissa_bits  # its lowest bit has the value 1
        k = make_node(Op.BIT_OR, biased_exponent, integer_base) - (integer_base + self.exponent_bias)
        significand = make_node(Op.BIT_ADD, make_node(Op.BIT_SUB, x, self._build_power_of_two(biased_exponent)), 1)
        return k, significand - 1

    def _decompose_log(self, x: Expr) -> tuple[Expr, Expr]:
        """Return log(x) as an exact multiple of the high part of ln(2), and the remainder."""
        is_subnormal = x < 2.0 ** (1 - self.exponent_bias)
        k, f = self._reduce_log_argument(fma_product(x, where(is_subnormal, 2.0**self.mantissa_bits, 1)))
        k -= where(is_subnormal, self.mantissa_bits, 0)
        ln2_high, ln2_low = self._ln2_parts
        return k * ln2_high, fma(k, ln2_low, self._log1p_near_zero(f))

    def log(self, x: Expr) -> Expr:
        high, low = self._decompose_log(x)
        return _apply_log_special_cases(x, high + low)

    def log1p(self, x: Expr) -> Expr:
        lower_bound, upper_bound = compute_bounds(x)
        if lower_bound >= 0 and upper_bound <= 1:
            numerator = horner(self.polynomials["log1p_numerator"], x)
            denominator = horner(self.polynomials["log1p_denominator"], x)
            return fma(-(x * x), numerator / denominator, x)
        u = 1 + x
        k, f = self._reduce_log_argument(u)
        correction = (x - (u - 1)) / u  # compensates for the rounding of u
        return _apply_log_special_cases(u, fma(k, float(LN2), self._log1p_near_zero(f) + correction))

    def round_to_integer(self, x: Expr) -> Expr:
        """Round half to even, by adding and subtracting 2**mantissa_bits, from which floats are 1 apart."""
        magnitude = abs(x)
        integer_base = 2.0**self.mantissa_bits
        return copy_sign_bit(where(magnitude < integer_base, magnitude + integer_base - integer_base, magnitude), x)

    def floor(self, x: Expr) -> Expr:
        nearest = self.round_to_integer(x)
        return where(nearest > x, nearest - 1, nearest)

    def _is_integer(self, x: Expr) -> Expr:
        return self.round_to_integer(x) == x

    def pow(self, x: Expr, y: Expr) -> Expr:
        """Return x**y as exp(y * log(abs(x))), with the exponent in extended precision."""
        magnitude = abs(x)
        log_high, log_low = self._decompose_log(magnitude)
        logarithm = log_high + log_low
        exponent = y * _apply_log_special_cases(magnitude, logarithm)
        exponent_low = fma(y, log_high - logarithm + log_low, fma(y, logarithm, -exponent))
        exponent_low = where(abs(exponent_low) < 0.01, exponent_low, 0)  # it is large or NaN if the exponent is huge
        result = where((y == 0) | (magnitude == 1), 1, self.exp(exponent, x_low=exponent_low))
        signed_result = where(self._is_integer(0.5 * y), result, -result)
        negative_base_result = where(self._is_integer(y), signed_result, where(magnitude < inf, nan, result))
        return where(x < 0, negative_base_result, result)

    def sin(self, x: Expr) -> Expr:
        """Return sin(x) as +-sin(x - n pi)."""
        shift = self._rounding_shift + 1  # even, so the lowest bit of n + shift is the parity of n
        shifted_n = fma(x, float(1 / PI), shift)
        return self._evaluate_reduced_sine(Op.SIN, x, shifted_n, shifted_n - shift)

    def cos(self, x: Expr) -> Expr:
        """Return cos(x) as +-sin(x - (n - 1/2) pi)."""
        shift = self._rounding_shift + 1
        shifted_n = fma(x, float(1 / PI), 0.5) + shift
        return self._evaluate_reduced_sine(Op.COS, x, shifted_n, shifted_n - shift - 0.5)

    def _evaluate_reduced_sine(self, fallback: Op, x: Expr, shifted_n: Expr, multiple: Expr) -> Expr:
        """Return (-1)**n * sin(x - multiple * pi). For a huge `x`, the math library's `fallback` is called instead."""
        r = x
        for pi_part in self._split_constant(PI, 3):
            r = fma(multiple, -pi_part, r)
        sign_bit = make_node(Op.SHIFT_LEFT, shifted_n, detail=self.bits - 1)
        r = make_node(Op.BIT_XOR, r, sign_bit)
        result = fma(r * (r * r), horner(self.polynomials["sin"], r * r), r)
        is_huge = abs(x) > 2.0 ** (self.mantissa_bits - 7)
        return make_node(Op.FAST_PATH, is_huge, x, result, detail=fallback)

    def compute_rounding_error(self, x: Expr) -> Expr:
        """Return the first-order rounding error of the sums, products and exact constants that form `x`."""
        errors: dict[Expr, Expr] = {}
        leaves = {expr for expr in walk([x]) if expr.op not in (Op.ADD, Op.MUL, Op.NEG, Op.ASSUME_RANGE)}
        for expr in walk([x], stop=leaves):
            error = as_expr(0)
            match expr.op, expr.args:
                case Op.EXACT_CONST, _:
                    error = as_expr(self._split_constant(expr.detail, 2)[1])
                case Op.ASSUME_RANGE, (a,):
                    error = errors[a]
                case Op.NEG, (a,) if not errors[a].equals(0):
                    error = -errors[a]
                case Op.ADD, (a, b):  # Knuth's TwoSum
                    rounded_b = expr - a
                    error = (a - (expr - rounded_b)) + (b - rounded_b) + (errors[a] + errors[b])
                case Op.MUL, (a, b):
                    if not (_is_power_of_two(a) or _is_power_of_two(b)):
                        error = fma(a, b, -expr)
                    for factor, other in ((a, b), (b, a)):
                        if not errors[other].equals(0):
                            error = fma(factor, errors[other], error)
            errors[expr] = error
        return errors[x]


SINGLE = Precision(bits=32, mantissa_bits=23, exponent_bias=127, polynomials=coefficients.FLOAT32)
DOUBLE = Precision(bits=64, mantissa_bits=52, exponent_bias=1023, polynomials=coefficients.FLOAT64)
