"""Scheduling a lowered row formula as passes over the row, each of which evaluates only element-wise expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from nonlin.ir.graph import Expr, make_variable, substitute, walk
from nonlin.ir.opcodes import REDUCTIONS, Op

MAX_ITERATIONS = 200  # of a `ReductionLoop`
_ITERATIVE_REDUCTIONS = (Op.ROW_ROOT, Op.ROW_SEARCH)


@dataclass(frozen=True, eq=False)
class ReductionPass:
    """One pass over the row. `reductions` maps each per-row result variable to (`ROW_SUM` or `ROW_MAX`, term)."""

    reductions: dict[Expr, tuple[Op, Expr]]


@dataclass(frozen=True, eq=False)
class ReductionLoop:
    """An iteration over per-row state variables, which `start` maps to their initial values.

    Each iteration runs `reduction_pass`, evaluates `update` and `continue_condition` on the old state, and then assigns
    all variables at once. The loop repeats while the condition is true in any row. A converged row keeps its result.
    """

    start: dict[Expr, Expr]
    reduction_pass: ReductionPass
    update: dict[Expr, Expr]
    continue_condition: Expr


Stage = ReductionPass | ReductionLoop


def schedule_reductions(
    inputs: Sequence[Expr], outputs: Sequence[Expr], build_loop: Callable[[Expr, Expr], ReductionLoop]
) -> tuple[list[Stage], tuple[Expr, ...]]:
    """Return the stages, and `outputs` in terms of `inputs` and the stages' result variables.

    `build_loop(result_variable, reduction)` implements the iterative reductions: see `root_finding`.
    """
    stages: list[Stage] = []
    outputs = tuple(outputs)
    input_set = set(inputs)  # these may be result variables of another program's stages
    candidates = (make_variable(f"row{index}", "helper", per_row=True) for index in count())
    unused_variables = (variable for variable in candidates if variable not in input_set)
    while reductions := _find_innermost_reductions(outputs):
        result_variables = dict(zip(reductions, unused_variables, strict=False))
        single_pass_reductions = {}
        loops = []
        for reduction, variable in result_variables.items():
            if reduction.op in _ITERATIVE_REDUCTIONS:
                loops.append(build_loop(variable, reduction))
            else:
                single_pass_reductions[variable] = (reduction.op, reduction.args[0])
        if single_pass_reductions:
            stages.append(ReductionPass(single_pass_reductions))
        stages += loops
        outputs = substitute(outputs, result_variables)
    return stages, outputs


def _find_innermost_reductions(outputs: Sequence[Expr]) -> list[Expr]:
    """Return the reductions that depend on no other reduction."""
    innermost = []
    dependents: set[Expr] = set()  # the reductions, and the nodes that depend on one
    for expr in walk(outputs):
        if not dependents.isdisjoint(expr.args):
            dependents.add(expr)
        elif expr.op in REDUCTIONS:
            innermost.append(expr)
            dependents.add(expr)
    return innermost
