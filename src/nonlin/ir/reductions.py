"""The reductions for writing row formulas. Each excludes the elements that the call's `where` argument masks."""

from collections.abc import Iterable
from math import inf

from nonlin.ir.formula import Formula
from nonlin.ir.graph import Expr, as_expr, rewrite, substitute
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import MASK, clamp_min, propagate_nan, row_max, row_sum, where


def count_unmasked() -> Expr:
    """Return the number of unmasked elements in the row, but at least 1, so that the mean of an empty row is 0."""
    return clamp_min(row_sum(MASK), 1)


@Formula.trace
def _differentiable_max(x: Expr) -> Expr:
    return row_max(x) + row_sum(where(x != x, x, 0))  # `row_max` alone may skip a NaN


@_differentiable_max.rule("x")
def _(maximum: Expr, x: Expr) -> Expr:
    tie_count = row_sum(x == maximum)
    return where(x < maximum, 0, propagate_nan(1 / tie_count, maximum))


masked_sum = Formula.trace(lambda x: row_sum(where(MASK, x, 0)), "sum")
masked_mean = Formula.trace(lambda x: masked_sum(x) / count_unmasked(), "mean")
masked_max = Formula.trace(lambda x: _differentiable_max(where(MASK, x, -inf)), "max")
masked_min = Formula.trace(lambda x: -masked_max(-x), "min")


def specialize_for_call(roots: Iterable[Expr], mask: Expr | None) -> tuple[Expr, ...]:
    """Substitute a call's `mask` into expanded row formulas, and select the general form of each unresolved choice."""
    masked = substitute(roots, {MASK: as_expr(True) if mask is None else mask})
    return rewrite(masked, lambda expr: expr.args[0] if expr.op in (Op.IF_EQUAL, Op.IF_UNIFORM) else expr)
