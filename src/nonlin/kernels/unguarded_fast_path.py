"""A speculative version of a row pass that omits its NaN guards.

Derivatives contain many guards against `0 * inf`. A kernel can first compute a pass without them, and recompute it with
them only where a sentinel, the sum of the speculative results, is NaN.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin.ir.autodiff import ZERO
from nonlin.ir.graph import Expr, walk, with_args
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import NAN_GUARD_DETAIL

# For each operation, the arguments whose NaN always reaches the result whenever the result depends on them.
_NAN_PROPAGATING_ARGUMENTS: dict[Op, tuple[int, ...]] = {
    Op.ADD: (0, 1),
    Op.SUB: (0, 1),
    Op.MUL: (0, 1),
    Op.FMA: (0, 1, 2),
    Op.NEG: (0,),
    Op.DIV: (0,),
    Op.WHERE: (1, 2),
}


class UnguardedFastPath(NamedTuple):
    unguarded: dict[Expr, Expr]  # maps each result that contains a removable guard to its form without guards
    nan_sentinel: Expr  # NaN wherever the guarded results must be computed instead
    operation_count: int  # for all results and the sentinel


def build_unguarded_fast_path(results: Sequence[Expr], sources: Sequence[Expr]) -> UnguardedFastPath:
    """Remove each guard between `sources` and `results` whose absence can only turn a result into NaN."""
    source_set = set(sources)
    without_guards = {expr: expr for expr in sources}
    for expr in walk(results, source_set):
        if expr not in source_set:
            propagating = _NAN_PROPAGATING_ARGUMENTS.get(expr.op, ())
            args = [without_guards[arg] if index in propagating else arg for index, arg in enumerate(expr.args)]
            without_guards[expr] = args[2] if _is_nan_guard(expr) else with_args(expr, args)

    unguarded = {expr: without_guards[expr] for expr in results if without_guards[expr] is not expr}
    guards = [expr for expr in walk(unguarded, source_set) if _is_nan_guard(expr) and expr not in source_set]
    sentinel_terms = dict.fromkeys([*unguarded.values(), *(guard.args[1] for guard in guards)])
    nan_sentinel = sum(sentinel_terms, ZERO)

    roots = [*(without_guards[expr] for expr in results), nan_sentinel]
    computed_exprs = set(walk(roots, source_set)) - source_set
    return UnguardedFastPath(unguarded, nan_sentinel, len(computed_exprs))


def _is_nan_guard(expr: Expr) -> bool:
    """Return whether `expr` is a `where(condition, corrected, unguarded)` built by `nan_guard`."""
    return expr.detail == NAN_GUARD_DETAIL
