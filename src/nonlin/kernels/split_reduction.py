"""Split reductions, for rows that are too long for one thread or GPU block, or that span several Dask chunks.

Each row pass becomes a stage of two programs. The partial program runs on every segment of the row, and returns that
segment's partial result for each reduction. The combine program treats a row's partial results as a short row, and
returns the per-row values that later stages need.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nonlin.ir.graph import Expr, as_number, make_node, make_variable, substitute, walk
from nonlin.ir.opcodes import Op
from nonlin.ir.program import Program
from nonlin.ir.reduction_schedule import ReductionPass
from nonlin.kernels.results import ValueKey
from nonlin.kernels.row_passes import RowPass, RowPassSchedule

CONTINUE_LOOP = make_variable("continue loop", "helper", per_row=True)
CACHED_INTERMEDIATE = make_variable("cached intermediate", "helper")


class StageProgram(NamedTuple):
    program: Program
    results: tuple[ValueKey, ...]  # the key of each output


class SplitStage(NamedTuple):
    """One row pass. If the combine program returns `CONTINUE_LOOP`, repeat the stage while any row's is nonzero."""

    partial_program: StageProgram  # runs on each segment
    combine_program: StageProgram | None  # None if the pass has no reductions
    partials: dict[Expr, Op]  # the results that have one value per segment, each with the reduction that combines them


def list_value_keys(program: Program) -> list[ValueKey]:
    """Return the keys of the program's operands: the inputs, then the outputs."""
    return [*program.inputs, *range(len(program.outputs))]


def split_rows_into_stages(
    program: Program, schedule: RowPassSchedule, cache_intermediate: bool = False
) -> list[SplitStage]:
    """Return one stage for each row pass.

    With `cache_intermediate`, the first cached term becomes a result with the key `CACHED_INTERMEDIATE`, which later
    stages read instead of recomputing it.
    """
    passes = schedule.passes
    if schedule.row_outputs and not any(row_pass.reductions for row_pass in passes):
        # Only a combine program returns per-row outputs, so add a dummy reduction.
        dummy = make_variable("dummy reduction", "helper", per_row=True)
        passes = [RowPass(ReductionPass({dummy: (Op.ROW_MAX, as_number(0))})), *passes]
    last_reducing_index = max((index for index, row_pass in enumerate(passes) if row_pass.reductions), default=-1)

    stages = []
    cached_variables: dict[Expr, Expr] = {}
    for index, row_pass in enumerate(passes):
        partials: dict[Expr, Op] = {}
        partial_results: dict[ValueKey, Expr] = {}
        totals: dict[Expr, Expr] = {}
        for variable, (op, term) in row_pass.reductions.items():
            # A combine program may itself be split. The digest keeps these names distinct from those of its inputs.
            partial = make_variable(f"{variable.detail.name} partials of {program.digest}", "helper")
            partials[partial] = op
            partial_results[partial] = make_node(op, term)
            totals[variable] = make_node(op, partial)

        partial_results |= _key_by_output_index(program, row_pass.stores)
        partial_results = _substitute_values(partial_results, cached_variables)
        if cache_intermediate and row_pass.cached_terms and not cached_variables:
            partial_results[CACHED_INTERMEDIATE] = row_pass.cached_terms[0]
            cached_variables[row_pass.cached_terms[0]] = CACHED_INTERMEDIATE
        partial_program = _build_stage_program(partial_results, program.inputs, len(partials))

        combine_program = None
        if partials:
            next_pass = passes[index + 1] if index + 1 < len(passes) else None
            row_outputs = _key_by_output_index(program, schedule.row_outputs) if index == last_reducing_index else {}
            combined_results = _build_combined_results(row_pass, next_pass, totals, row_outputs)
            combine_program = _build_stage_program(combined_results, partials, len(combined_results))
        stages.append(SplitStage(partial_program, combine_program, partials))
    return stages


def _build_combined_results(
    row_pass: RowPass, next_pass: RowPass | None, totals: dict[Expr, Expr], row_outputs: Mapping[ValueKey, Expr]
) -> dict[ValueKey, Expr]:
    """Return a combine program's results: the per-row state that later stages read, followed by `row_outputs`."""
    state = totals
    if loop := row_pass.loop:
        state = _substitute_values({CONTINUE_LOOP: as_number(loop.continue_condition), **loop.update}, totals)

    results: dict[ValueKey, Expr] = {}
    if next_pass or loop:
        results.update(state.items())
    if next_pass and next_pass.loop:
        results.update(_substitute_values(next_pass.loop.start, state).items())
    return results | _substitute_values(row_outputs, state)


def _key_by_output_index(program: Program, by_operand_index: Mapping[int, Expr]) -> dict[ValueKey, Expr]:
    return {index - len(program.inputs): expr for index, expr in by_operand_index.items()}


def _substitute_values[KeyT](exprs: Mapping[KeyT, Expr], replacements: Mapping[Expr, Expr]) -> dict[KeyT, Expr]:
    return dict(zip(exprs, substitute(exprs.values(), replacements), strict=True))


def _build_stage_program(
    results: Mapping[ValueKey, Expr], shape_inputs: Iterable[Expr], per_row_count: int
) -> StageProgram:
    """Build a program whose first `per_row_count` results have one value per row.

    `shape_inputs` are inputs even if no result uses them, because they determine the broadcast shape.
    """
    used_variables = [expr for expr in walk(results.values()) if expr.op == Op.VAR]
    inputs = tuple(dict.fromkeys([*shape_inputs, *used_variables]))
    per_row = tuple(index < per_row_count for index in range(len(results)))
    return StageProgram(Program(inputs, tuple(results.values()), per_row), tuple(results))
