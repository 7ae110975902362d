"""Fit the polynomials in src/nonlin/ir/coefficients.py: `python tools/fit_coefficients.py` rewrites that file."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.dps = 60
OUTPUT_PATH = Path(__file__).parent.parent / "src/nonlin/ir/coefficients.py"
SIGNIFICAND_BITS = {32: 24, 64: 53}

type Function = Callable[[mp.mpf], mp.mpf]


@dataclass
class FitSpec:
    """A polynomial P(t), or P(t) / Q(t) with Q monic, that approximates `exact`. Pairs are (float32, float64)."""

    name: str
    identity: str  # how kernels use the fit
    exact: Function
    weight: Function  # the relative error in the final result, per unit of error in the fit
    low: float | None  # None for an interval that is symmetric about 0
    high: tuple[float, float]
    term_counts: tuple[int, int]
    rational: bool = False
    offset: float = 0  # added to `exact` after rounding it as the kernel does, so that the fit compensates for that

    def get_interval(self, bits: int) -> tuple[float, float]:
        high = self.high[0] if bits == 32 else self.high[1]
        return -high if self.low is None else self.low, high

    def get_term_count(self, bits: int) -> int:
        return self.term_counts[0] if bits == 32 else self.term_counts[1]


def make_tail_spec(
    name: str, identity: str, ratio: Function, asymptotic_slope: float, high: tuple[float, float]
) -> FitSpec:
    """Return the fit for `ratio`, a Gaussian divided by the area of its tail."""
    return FitSpec(
        name,
        identity,
        exact=lambda a: (ratio(0) - ratio(a)) / a,
        weight=lambda a: a / ratio(a),
        low=0,
        high=high,
        term_counts=(4, 10),
        rational=True,
        offset=asymptotic_slope,
    )


def as_function_of_square(function: Function) -> Function:
    """Return the even `function` of x as a function of t = x**2."""
    return lambda t: function(mp.sqrt(t))


FIT_SPECS = [
    FitSpec(
        "exp",
        "expm1(r) = r + r**2 P(r)",
        exact=lambda r: (mp.expm1(r) - r) / r**2,
        weight=lambda r: abs(r**2 / mp.expm1(r)),
        low=None,
        high=(0.3467, 0.3467),
        term_counts=(5, 10),
    ),
    FitSpec(
        "fast_exp",
        "exp(r) = 1 + r P(r)",
        exact=lambda r: mp.expm1(r) / r,
        weight=lambda r: abs(r) / mp.exp(r),
        low=None,
        high=(0.3467, 0.3467),
        term_counts=(5, 11),
    ),
    FitSpec(
        "table_exp",
        "exp(r) = 1 + r P(r)",
        exact=lambda r: mp.expm1(r) / r,
        weight=lambda r: abs(r) / mp.exp(r),
        low=None,
        high=(0.02167, 0.04333),
        term_counts=(3, 7),
    ),
    FitSpec(
        "xielu",
        "exp(x) - 1 - x = x**2 P(x)",
        exact=lambda x: (mp.expm1(x) - x) / x**2,
        weight=lambda x: abs(x**2 / (mp.expm1(x) - x)),
        low=-1,
        high=(0, 0),
        term_counts=(7, 12),
    ),
    FitSpec(
        "log",
        "2 atanh(s) = 2 s + s**3 P(s**2)",
        exact=as_function_of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        weight=as_function_of_square(lambda s: s**3 / (2 * mp.atanh(s))),
        low=0,
        high=(0.0295, 0.0295),
        term_counts=(3, 7),
    ),
    FitSpec(
        "log1p",
        "log1p(f) = f - f**2 P(f) / Q(f)",
        exact=lambda f: (f - mp.log1p(f)) / f**2,
        weight=lambda f: f**2 / mp.log1p(f),
        low=0,
        high=(1, 1),
        term_counts=(3, 6),
        rational=True,
    ),
    FitSpec(
        "sin",
        "sin(r) = r + r**3 P(r**2)",
        exact=as_function_of_square(lambda r: (mp.sin(r) - r) / r**3),
        weight=as_function_of_square(lambda r: r**3 / mp.sin(r)),
        low=0,
        high=(2.5, 2.5),
        term_counts=(4, 8),
    ),
    FitSpec(
        "atan",
        "atan(t) = t + t**3 P(t**2)",
        exact=as_function_of_square(lambda t: (mp.atan(t) - t) / t**3),
        weight=as_function_of_square(lambda t: t**3 / mp.atan(t)),
        low=0,
        high=(1, 1),
        term_counts=(8, 20),
    ),
    FitSpec(
        "sinh",
        "sinh(x) = x + x**3 P(x**2)",
        exact=as_function_of_square(lambda x: (mp.sinh(x) - x) / x**3),
        weight=as_function_of_square(lambda x: x**3 / mp.sinh(x)),
        low=0,
        high=(1, 1),
        term_counts=(3, 7),
    ),
    # The second term of the weight keeps the fit close at large a, where its error barely affects erf.
    FitSpec(
        "erf",
        "erf(a) = 1 - exp(-a - a P(a))",
        exact=lambda a: -mp.log(mp.erfc(a)) / a - 1,
        weight=lambda a: a * (mp.erfc(a) + mp.erfc(0.8 * a) / 100) / mp.erf(a),
        low=0,
        high=(4.2, 6.1),
        term_counts=(9, 25),
    ),
    FitSpec(
        "tanhshrink",
        "x - tanh(x) = x**3 / (3 + x**2 P(x**2))",
        exact=as_function_of_square(lambda x: (x**3 / (x - mp.tanh(x)) - 3) / x**2),
        weight=as_function_of_square(lambda x: (x - mp.tanh(x)) / x),
        low=0,
        high=(1, 1),
        term_counts=(4, 8),
    ),
    FitSpec(
        "logcosh",
        "log(cosh(x)) = x**2 / (2 + x**2 P(x**2))",
        exact=as_function_of_square(lambda x: (x**2 / mp.log(mp.cosh(x)) - 2) / x**2),
        weight=as_function_of_square(lambda x: mp.log(mp.cosh(x))),
        low=0,
        high=(1, 1),
        term_counts=(6, 14),
    ),
    make_tail_spec(
        "normal",
        "exp(-a**2 / 2) / Phi(-a) = 2 + a (sqrt(2 pi) - P(a) / Q(a))",
        lambda a: mp.exp(-a * a / 2) / mp.ncdf(-a),
        math.sqrt(2 * math.pi),
        (13.5, 38),
    ),
    make_tail_spec(
        "erfc",
        "exp(-a**2) / erfc(a) = 1 + a (sqrt(pi) - P(a) / Q(a))",
        lambda a: mp.exp(-a * a) / mp.erfc(a),
        math.sqrt(math.pi),
        (9.5, 27),
    ),
]


def round_to_format(value: mp.mpf | float, bits: int) -> mp.mpf:
    with mp.workprec(SIGNIFICAND_BITS[bits]):
        return +mp.mpf(value)


def evaluate_polynomial(coefficients: list[mp.mpf], t: mp.mpf) -> mp.mpf:
    """Apply Horner's rule, lowest power first. `mp.polyval` accepts that order only from mpmath 1.4."""
    result = mp.mpf(0)
    for coefficient in reversed(coefficients):
        result = coefficient + t * result
    return result


def fit_coefficients(spec: FitSpec, bits: int) -> tuple[list[float], list[float], mp.mpf]:
    """Return the coefficients of P, those of Q for a rational fit, and the maximum relative error.

    Lawson's iteratively reweighted least squares gives a near-minimax fit. The coefficients are then rounded one at a
    time, and the remaining ones are refitted after each.
    """
    term_count = spec.get_term_count(bits)
    node_count = 12 * term_count
    chebyshev_nodes = [(1 - mp.cos(mp.pi * (index + 0.5) / node_count)) / 2 for index in range(node_count)]
    low, high = spec.get_interval(bits)
    points = [low + (high - low) * (node**2 if spec.rational else node) for node in chebyshev_nodes]
    offset = round_to_format(spec.offset, bits)
    values = [offset + spec.exact(t) for t in points]
    error_weights = [spec.weight(t) for t in points]

    # P(t) - y Q(t) = 0 is linear in the coefficients. The unknowns alternate between P and Q, lowest power first.
    stride = 2 if spec.rational else 1
    unknown_count = stride * term_count
    rows = []
    targets = []
    for t, y in zip(points, values, strict=True):
        factors = (1, -y) if spec.rational else (1,)
        rows.append([t**power * factor for power in range(term_count) for factor in factors])
        targets.append(y * t**term_count if spec.rational else y)
    lawson_weights = [mp.mpf(1)] * node_count
    denominators = [mp.mpf(1)] * node_count  # Q at each point, from the previous iteration
    rounded: list[mp.mpf] = []  # the leading coefficients, which are already rounded and no longer change

    def compute_errors(coefficients: list[mp.mpf]) -> list[mp.mpf]:
        return [
            abs((mp.fdot(row, coefficients) - target) * weight / denominator)
            for row, target, weight, denominator in zip(rows, targets, error_weights, denominators, strict=True)
        ]

    def solve_least_squares() -> list[mp.mpf]:
        scales = [
            mp.sqrt(lawson_weight) * weight / denominator
            for lawson_weight, weight, denominator in zip(lawson_weights, error_weights, denominators, strict=True)
        ]
        columns = [
            [row[index] * scale for row, scale in zip(rows, scales, strict=True)]
            for index in range(len(rounded), unknown_count)
        ]
        residuals = [
            (target - mp.fdot(row[: len(rounded)], rounded)) * scale
            for row, target, scale in zip(rows, targets, scales, strict=True)
        ]
        with mp.workdps(150):  # the normal equations square the condition number
            gram_matrix = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
            return rounded + list(mp.lu_solve(gram_matrix, [mp.fdot(column, residuals) for column in columns]))

    for iteration in range(20):
        coefficients = solve_least_squares()
        if spec.rational:
            denominators = [evaluate_polynomial([*coefficients[1::2], 1], t) for t in points]
        if iteration > 3:
            errors = compute_errors(coefficients)
            lawson_weights = [weight * error for weight, error in zip(lawson_weights, errors, strict=True)]
            max_weight = max(lawson_weights)
            lawson_weights = [weight / max_weight + 1e-9 for weight in lawson_weights]
    for index in range(unknown_count):
        rounded.append(round_to_format(solve_least_squares()[index], bits))
    floats = [float(coefficient) for coefficient in rounded]
    return floats[::stride], [*floats[1::2], 1.0], max(compute_errors(rounded))


def format_entry(name: str, values: list[float]) -> list[str]:
    return [f'    "{name}": (', *(f"        {value!r}," for value in values), "    ),"]


def format_fit(spec: FitSpec, bits: int) -> list[str]:
    numerator, denominator, error = fit_coefficients(spec, bits)
    low, high = spec.get_interval(bits)
    comment = f"    # {spec.identity} on [{low:.4g}, {high:.4g}]: relative error {float(error):.1e}"
    if not spec.rational:
        return [comment, *format_entry(spec.name, numerator)]
    return [
        comment,
        *format_entry(f"{spec.name}_numerator", numerator),
        *format_entry(f"{spec.name}_denominator", denominator),
    ]


def format_power_tables(bits: int) -> list[str]:
    """Format a table of powers of two that fills one 512-bit register, and a table of their rounding errors."""
    size = 512 // bits
    exact_powers = [mp.power(2, mp.mpf(index) / size) for index in range(size)]
    powers = [float(round_to_format(power, bits)) for power in exact_powers]
    errors = [float(exact / rounded - 1) for exact, rounded in zip(exact_powers, powers, strict=True)]
    comment = f"    # 2**(j / {size}) = powers[j] (1 + power_errors[j])"
    return [comment, *format_entry("powers", powers), *format_entry("power_errors", errors)]


def main() -> None:
    lines = [
        '"""Polynomial coefficients, lowest power first. Generated by tools/fit_coefficients.py: do not edit."""',
        "",
    ]
    for bits in (32, 64):
        lines.append(f"FLOAT{bits}: dict[str, tuple[float, ...]] = {{")
        for spec in FIT_SPECS:
            lines += format_fit(spec, bits)
        lines += format_power_tables(bits)
        lines.append("}")
    OUTPUT_PATH.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
