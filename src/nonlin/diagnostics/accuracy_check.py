"""`check`: the accuracy of an element-wise activation in float32, measured against the same formula in float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nonlin.array_types import FloatArray
from nonlin.core import registry
from nonlin.core.activation import Activation
from nonlin.core.activation_types import Elementwise
from nonlin.formatting import escape_control_codes, format_count

type Curve = Callable[[FloatArray], FloatArray]

MAX_ULP = 100
ABSOLUTE_TOLERANCE = 1e-35  # applies to reference values of a smaller magnitude than this
NEAR_ROOT_MAGNITUDE = 0.25  # Near a root, errors are measured in the ULP of this magnitude.
FINITE_DIFFERENCE_STEP = 2.0**-17
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class CheckProblem(NamedTuple):
    kind: str  # "nan", "inf", "accuracy" or "slope"
    x: float  # an input that reproduces the problem
    message: str


@dataclass(frozen=True, repr=False)
class CheckReport:
    """The result of `check`. `value_ulp` and `slope_ulp` are the largest errors among the finite results."""

    name: str
    value_ulp: float
    slope_ulp: float
    problems: list[CheckProblem]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        status = format_count(len(self.problems), "problem") if self.problems else "no problems"
        lines = [
            f"{self.name}: {status}. In float32 its values are within {self.value_ulp:.3g} ULP, "
            f"and its derivatives within {self.slope_ulp:.3g}.",
            *(f"- {problem.message}" for problem in self.problems),
            *(f"Note: {note}" for note in self.notes),
        ]
        return "\n".join(map(escape_control_codes, lines))


def check(activation: str | Activation) -> CheckReport:
    """Test an activation for NaN, spurious overflow, precision loss and wrong declared derivatives, at every scale."""
    function = registry.get(activation)
    if not isinstance(function, Elementwise):
        raise TypeError(f"check requires an element-wise activation, got {function} (kind={function.kind!r})")
    for name, value in function.parameters.items():
        max_ndim = 1 if name in function.operation.vectors else 0
        if np.ndim(value) > max_ndim:
            raise ValueError(f"check requires a single value for {function.name}'s {name}, got shape {np.shape(value)}")

    x = _generate_inputs()
    with np.errstate(all="ignore"):
        value_ulp, value_problems = _compare_precisions("value", function, x)
        has_finite_value = np.isfinite(function(x))
        derivative_ulp, derivative_problems = _compare_precisions(
            "derivative", function.derivative, x[has_finite_value]
        )
        problems = [*value_problems, *derivative_problems, *_check_derivatives(function)]
    notes = [
        f"the gradient with respect to {name} is always 0, so it cannot be learned."
        for name in function.parameters
        if not function.operation.has_gradient(name)
    ]
    return CheckReport(str(function), value_ulp, derivative_ulp, problems, notes)


def _generate_inputs() -> FloatArray:
    """Return float32 inputs: random ones in every binade, and round numbers, where kinks and poles are common."""
    rng = np.random.default_rng(0)
    exponents = np.concatenate([rng.uniform(-149, 128, 20_000), rng.uniform(-8, 8, 20_000), np.arange(-149, 128)])
    magnitudes = np.concatenate([np.exp2(exponents), np.arange(0, 128, 1 / 16), [_FLOAT32_MAX]]).astype(np.float32)
    return np.unique(np.concatenate([-magnitudes, magnitudes]) + 0)  # Adding 0 turns -0.0 into 0.0.


def _compare_precisions(quantity: str, curve: Curve, x_float32: FloatArray) -> tuple[float, list[CheckProblem]]:
    """Return the largest error of `curve` in float32, in ULP, and the problems found."""
    x = x_float32.astype(np.float64)
    actual = curve(x_float32).astype(np.float64)
    expected = curve(x)
    problems = []

    def describe_mismatch(i: int) -> str:
        return f"The {quantity} is {actual[i]:.7g} at x = {x[i]:.7g}, where it should be {expected[i]:.7g}"

    is_nan = np.isnan(actual)
    if is_nan.any():
        i = _find_example_index(x, is_nan)
        problems.append(CheckProblem("nan", x[i].item(), f"The {quantity} is NaN at x = {x[i]:.7g}."))

    overflows = np.isinf(actual) & (abs(expected) < _FLOAT32_MAX * (1 - 1e-5))
    if overflows.any():
        i = _find_example_index(x, overflows)
        problems.append(CheckProblem("inf", x[i].item(), f"{describe_mismatch(i)}: a term overflows."))

    is_comparable = np.isfinite(actual) & ~np.isnan(expected)
    errors = np.where(is_comparable, _compute_ulp_errors(curve, x, actual, expected), 0)
    inaccurate_x = x[errors > MAX_ULP]
    if inaccurate_x.size:
        i = _find_example_index(x, errors >= min(errors.max(), 100 * MAX_ULP))
        message = (
            f"{describe_mismatch(i)}: an error of {errors[i]:.3g} ULP. The error exceeds {MAX_ULP} ULP "
            f"at some inputs from {inaccurate_x.min():.3g} to {inaccurate_x.max():.3g}."
        )
        problems.append(CheckProblem("accuracy", x[i].item(), message))
    return float(errors.max(initial=0)), problems


def _find_example_index(x: FloatArray, mask: NDArray[np.bool_]) -> int:
    """Return the index of the input in `mask` whose magnitude is closest to 1."""
    log_distance = abs(np.log(np.maximum(abs(x), 1e-50)))
    return int(np.argmin(np.where(mask, log_distance, np.inf)))


def _compute_ulp_errors(curve: Curve, x: FloatArray, actual: FloatArray, expected: FloatArray) -> FloatArray:
    """Return the errors in ULP, with the tolerances that docs/accuracy.md defines."""
    magnitudes = np.minimum(abs(expected), _FLOAT32_MAX / 2)
    differences = abs(actual - expected)
    differences = np.where(
        magnitudes < ABSOLUTE_TOLERANCE, np.maximum(differences - ABSOLUTE_TOLERANCE, 0), differences
    )

    may_be_near_root = (differences > _compute_ulp(magnitudes)) & (magnitudes < NEAR_ROOT_MAGNITUDE)
    if may_be_near_root.any():
        is_near_root = _is_near_root(curve, x[may_be_near_root])
        magnitudes[may_be_near_root] = np.where(is_near_root, NEAR_ROOT_MAGNITUDE, magnitudes[may_be_near_root])
    errors = np.nan_to_num(differences / _compute_ulp(magnitudes), posinf=np.inf)

    # Next to a discontinuity, correct rounding may land on its other side. A jump is the same over both intervals.
    is_large = errors > MAX_ULP
    if is_large.any():
        narrow_change = _compute_local_change(curve, x[is_large], 2.0**-22)
        wide_change = _compute_local_change(curve, x[is_large], 2.0**-20)
        is_at_jump = (narrow_change > 0.9 * wide_change) & (narrow_change > 0.9 * differences[is_large])
        errors[is_large] = np.where(is_at_jump, 0, errors[is_large])
    return errors


def _compute_ulp(magnitudes: FloatArray) -> FloatArray:
    return np.spacing(magnitudes.astype(np.float32)).astype(np.float64)


def _compute_local_change(curve: Curve, x: FloatArray, relative_radius: float) -> FloatArray:
    return abs(curve(x * (1 + relative_radius)) - curve(x * (1 - relative_radius)))


def _is_near_root(curve: Curve, x: FloatArray) -> NDArray[np.bool_]:
    """Return whether `curve` crosses or touches zero within 1 of each `x`, excluding a root at the origin."""
    radii = np.maximum(1, abs(x) * 2.0**-40)
    neighbors = x[:, None] + radii[:, None] * np.linspace(-1, 1, 65)
    y = curve(neighbors)
    changes_sign = np.diff(np.sign(y)) != 0
    crosses_zero = changes_sign[:, 1:] | changes_sign[:, :-1]
    magnitudes = abs(y)
    interior = magnitudes[:, 1:-1]
    is_local_minimum = (interior < magnitudes[:, :-2]) & (interior < magnitudes[:, 2:])
    touches_zero = is_local_minimum & (interior < 0.01 * magnitudes.max(axis=1, keepdims=True))
    is_away_from_origin = abs(neighbors[:, 1:-1]) > 0.1
    return np.asarray(((crosses_zero | touches_zero) & is_away_from_origin).any(axis=1))


def _check_derivatives(function: Elementwise) -> Iterator[CheckProblem]:
    """Compare each derivative with finite differences. An automatic one can differ only through a surrogate."""
    x = np.random.default_rng(0).standard_t(2, 4000).clip(-100, 100)
    formula = function.operation.formula
    yield from _compare_with_differences("derivative", x, function.derivative(x), lambda step: function(x + step))

    if 0 in formula.declared and formula.declared[0].declared:
        yield from _compare_with_differences(
            "second derivative", x, function.derivative(x, order=2), lambda step: function.derivative(x + step)
        )

    declared_parameter_names = [formula.inputs[index].detail.name for index in formula.declared if index != 0]
    for name in declared_parameter_names:
        value = function.parameters.get(name)
        if type(value) is float:
            gradient = function.vjp(x, np.ones_like(x), wrt=name, **{name: np.full_like(x, value)})
            evaluate_shifted = partial(_evaluate_with_shifted_parameter, function, x, name)
            yield from _compare_with_differences(f"derivative with respect to {name}", x, gradient, evaluate_shifted)

    if function.operation.output_derivative:
        try:
            derivative = function.derivative(function(x), from_output=True)
        except ValueError:  # The bound parameters are outside the domain of this rule.
            return
        yield from _compare_with_differences(
            "derivative from the output", x, derivative, lambda step: function(x + step)
        )


def _evaluate_with_shifted_parameter(function: Elementwise, x: FloatArray, name: str, step: float) -> FloatArray:
    try:
        return function(x, **{name: function.parameters[name] + step})
    except ValueError:  # The parameter is at the boundary of its domain.
        return np.full_like(x, np.nan)


def _compare_with_differences(
    quantity: str, x: FloatArray, derivative: FloatArray, evaluate_shifted: Callable[[float], FloatArray]
) -> Iterator[CheckProblem]:
    """Yield a problem if `derivative` differs from the central difference of `evaluate_shifted(step)` at step 0."""
    step = FINITE_DIFFERENCE_STEP
    y = evaluate_shifted(0.0)
    backward_difference = (y - evaluate_shifted(-step)) / step
    forward_difference = (evaluate_shifted(step) - y) / step
    expected = (backward_difference + forward_difference) / 2
    # The terms allow for curvature and kinks, for rounding, and for a small relative error.
    tolerance = abs(backward_difference - forward_difference) + 1e-9 * (1 + abs(y)) + 1e-4 * abs(expected)
    errors = abs(derivative - expected)
    is_wrong = errors > tolerance
    if is_wrong.any():
        i = int(np.argmax(np.where(is_wrong, errors / (1 + abs(expected)), 0)))
        message = (
            f"The {quantity} is {derivative[i]:.6g} at x = {x[i]:.6g}, but finite differences give {expected[i]:.6g}. "
            "This is expected only of a surrogate gradient."
        )
        yield CheckProblem("slope", x[i].item(), message)
