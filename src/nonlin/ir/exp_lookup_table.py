"""Exponentials for processors that can index a table in a register and scale by a power of two, as AVX-512 can.

In exp(x) = 2**n * exp(r), n is a multiple of 1 / table size instead of an integer. So r is smaller, and its polynomial
is half as long as the portable one in `elementary`. This needs two more operations:

- `Op.LOOKUP` is the entry of the table in its `detail` that the argument's lowest bits select;
- `Op.LDEXP` is x * 2**floor(n), which overflows and underflows as a product does.

expm1 keeps its portable form, since a table entry minus 1 would cancel against the polynomial. So does an exponential
with a factor, which only an integer power of two can absorb without a further rounding.
"""

from dataclasses import astuple
from math import inf

from nonlin.ir.analysis import compute_bounds
from nonlin.ir.elementary import DOUBLE, LN2, SINGLE, Precision, clamp_if_needed
from nonlin.ir.graph import Expr, ExprLike, as_expr, make_node
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import assume_range, fma, horner, where


class LookupTablePrecision(Precision):
    """A `Precision` whose plain exponentials use the lookup table."""

    @property
    def _table_rounding_shift(self) -> float:
        """Adding this constant rounds to a multiple of 1 / table size, and leaves the index in the lowest bits."""
        return 1.5 * 2.0**self.mantissa_bits / len(self.polynomials["powers"])

    @property
    def _min_normal_exp_input(self) -> float:
        """The limit down to which exp(x) is a normal number."""
        return 0.001 - float((self.exponent_bias - 1) * LN2)

    def _look_up_exp(self, x: Expr, rate: float = 1, approximate: bool = False) -> Expr:
        """Return exp(rate * x) for a moderate `x`. `approximate` ignores the table's rounding error of half a ULP."""
        shift = self._table_rounding_shift
        shifted_n, r = self._reduce_exp_argument(x, rate=rate, approximate=approximate and self.bits == 32, shift=shift)
        power = make_node(Op.LOOKUP, shifted_n, detail=self.polynomials["powers"])
        power_error = 0 if approximate else make_node(Op.LOOKUP, shifted_n, detail=self.polynomials["power_errors"])
        coefficients = [coefficient * rate**k for k, coefficient in enumerate(self.polynomials["table_exp"], 1)]
        relative_correction = fma(r, horner(coefficients, r), power_error)
        return make_node(Op.LDEXP, fma(power, relative_correction, power), shifted_n - shift)

    def exp(self, x: Expr, factor: ExprLike = 1, x_low: ExprLike = 0) -> Expr:
        if not (as_expr(factor).equals(1) and as_expr(x_low).equals(0)):
            return super().exp(x, factor, x_low)
        limit = self._max_exp_input
        _, upper_bound = compute_bounds(x)
        if upper_bound > limit:
            return assume_range(self._look_up_exp(clamp_if_needed(x, -1.5 * limit, 1.5 * limit)), 0, inf)
        result = where(x < self._min_normal_exp_input, 0, self._look_up_exp(x))
        return assume_range(result, 0, 1 if upper_bound <= 0 else inf)

    def fast_exp(self, x: Expr) -> Expr:
        return assume_range(where(x < self._min_normal_exp_input, 0, self._look_up_exp(x, approximate=True)), 0, 1)

    def exp_neg_plus(self, x: Expr, addend: Expr) -> Expr:
        return self._look_up_exp(x, rate=-1) + addend


LOOKUP_TABLE_PRECISIONS = {precision: LookupTablePrecision(*astuple(precision)) for precision in (SINGLE, DOUBLE)}
