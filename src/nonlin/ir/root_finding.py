"""The loops that implement the iterative reductions: Newton's method for `row_root`, and bisection for `row_search`."""

from math import inf, nan

from nonlin.ir.elementary import Precision
from nonlin.ir.graph import Expr, as_expr, make_variable, substitute
from nonlin.ir.lowering import lower_for_array_library
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import EPSILON, MAX_FLOAT, UNKNOWN, sqrt, where
from nonlin.ir.reduction_schedule import ReductionLoop, ReductionPass

_MAX_SECANT_STEPS = 12
_MAX_ARITHMETIC_BISECTION_STEPS = 24


def build_solver_loop(result: Expr, reduction: Expr, precision: Precision) -> ReductionLoop:
    """Return a loop that leaves the value of a `ROW_ROOT` or `ROW_SEARCH` node in the per-row variable `result`."""
    if reduction.op == Op.ROW_ROOT:
        return _build_newton_loop(result, reduction, precision)
    return _build_threshold_search_loop(result, reduction, precision)


def _make_state_variable(result: Expr, suffix: str) -> Expr:
    return make_variable(f"{result.detail.name}_{suffix}", "helper", per_row=True)


def _build_newton_loop(t: Expr, reduction: Expr, precision: Precision) -> ReductionLoop:
    """Apply Newton's method from the lower bound, and bisect whenever a step would leave the bracket or stall."""
    term, negated_derivative, initial_low, initial_high = substitute(reduction.args, {UNKNOWN: t})
    low = _make_state_variable(t, "low")
    high = _make_state_variable(t, "high")
    total = _make_state_variable(t, "total")
    decrease_rate = _make_state_variable(t, "decrease_rate")
    active = _make_state_variable(t, "active")  # 1 until the row converges, and then 0
    previous_residual = _make_state_variable(t, "previous_residual")
    (epsilon,) = lower_for_array_library([EPSILON], precision)

    residual = total - 1
    new_low = where(residual > 0, t, low)
    new_high = where(residual < 0, t, high)
    newton_t = t + residual / decrease_rate
    midpoint = 0.5 * (new_low + new_high)
    is_in_bracket = (newton_t >= new_low) & (newton_t <= new_high)
    has_converged = abs(residual) <= 4 * epsilon
    accepts_step = is_in_bracket & (has_converged | (abs(residual) < 0.9 * previous_residual))
    new_t = where(accepts_step, newton_t, where(has_converged, t, midpoint))
    new_t = where(total != total, total, new_t)
    should_continue = (active > 0) & ~has_converged & (abs(new_t - t) > epsilon * abs(t))
    return ReductionLoop(
        start={
            t: initial_low,
            low: initial_low,
            high: initial_high,
            active: as_expr(1),
            previous_residual: as_expr(inf),
        },
        reduction_pass=ReductionPass({total: (Op.ROW_SUM, term), decrease_rate: (Op.ROW_SUM, negated_derivative)}),
        update={
            t: where(active > 0, new_t, t),
            low: new_low,
            high: new_high,
            active: where(should_continue, 1, 0),
            previous_residual: where(accepts_step, abs(residual), inf),
        },
        continue_condition=should_continue,
    )


def _compute_midpoint(low: Expr, high: Expr, step_count: Expr, precision: Precision) -> Expr:
    """Return the arithmetic mean of the bounds, or after many steps their geometric mean.

    The geometric mean bisects the exponents, for scores that cluster near 0 with one in each power of two.
    """
    is_negative = low < 0
    min_normal = 2.0 ** (1 - precision.exponent_bias)
    outer = where(is_negative, -low, high)
    inner = where(is_negative, -high, low) + min_normal  # negative if the bracket contains 0, which then splits it
    geometric_mean = where(inner < 0, 0, where(is_negative, -1, 1) * sqrt(outer) * sqrt(inner))
    bisects_exponents = (step_count > _MAX_ARITHMETIC_BISECTION_STEPS) & (outer > 4 * inner)
    return where(bisects_exponents, geometric_mean, 0.5 * low + 0.5 * high)


def _build_threshold_search_loop(low: Expr, reduction: Expr, precision: Precision) -> ReductionLoop:
    """Bisect with both bounds snapped to scores, so the bracket closes in about log2(n) passes, even with ties."""
    high = _make_state_variable(low, "high")
    t = _make_state_variable(low, "trial")
    step_count = _make_state_variable(low, "step_count")
    total = _make_state_variable(low, "total")
    score_below = _make_state_variable(low, "score_below")  # the largest score < t
    negated_score_above = _make_state_variable(low, "negated_score_above")  # minus the smallest score >= t
    previous_t = _make_state_variable(low, "previous_trial")
    previous_residual = _make_state_variable(low, "previous_residual")
    scores, term, limit, *optional_args = substitute(reduction.args, {UNKNOWN: t})
    # Older serialized searches have three arguments, and their scores are shifted logits.
    max_score, scale = optional_args or (as_expr(0), as_expr(1))
    (max_float,) = lower_for_array_library([MAX_FLOAT], precision)

    def subtract_from_max_score(distance: Expr) -> Expr:
        return where(max_score - distance > -max_float, max_score - distance, -max_float)

    reductions = {
        total: (Op.ROW_SUM, term),
        score_below: (Op.ROW_MAX, where(scores < t, scores, -inf)),
        negated_score_above: (Op.ROW_MAX, where(scores < t, -inf, -scores)),
    }
    is_within_limit = total <= limit
    is_active = low < high
    new_low = where(is_active & is_within_limit, -negated_score_above, low)
    new_high = where(is_active, where(is_within_limit, where(total == limit, new_low, high), score_below), high)

    # Until there is a finite lower bound, the distance from the maximum grows quadratically.
    distance = max_score - new_high
    expanded_t = subtract_from_max_score(distance * (distance / scale) + 4 * scale)
    new_t = where(new_low == -inf, expanded_t, _compute_midpoint(new_low, new_high, step_count, precision))
    # The total grows roughly exponentially in t, so the first steps are secant steps on its fourth root.
    residual = sqrt(sqrt(abs(total))) - sqrt(sqrt(abs(limit)))
    secant_t = t - residual * (t - previous_t) / (residual - previous_residual)
    new_t = where((step_count < _MAX_SECANT_STEPS) & (secant_t > new_low) & (secant_t < new_high), secant_t, new_t)
    return ReductionLoop(
        start={
            low: as_expr(-inf),
            high: max_score,
            t: subtract_from_max_score(4 * scale),
            step_count: as_expr(0),
            previous_t: as_expr(nan),
            previous_residual: as_expr(nan),
        },
        reduction_pass=ReductionPass(reductions),
        update={
            low: new_low,
            high: new_high,
            t: where((new_t > new_low) & (new_t < new_high), new_t, new_high),
            step_count: step_count + 1,
            previous_t: t,
            previous_residual: residual,
        },
        continue_condition=new_low < new_high,
    )
