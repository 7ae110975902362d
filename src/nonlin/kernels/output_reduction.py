"""Outputs that are summed to their own shape, such as losses and parameter gradients.

Such a kernel is divided into kernels that reduce only along rows, which is all that a backend has to implement.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nonlin.array_types import Runner
from nonlin.ir.graph import Expr, as_number, make_variable, substitute, walk
from nonlin.ir.lowering import inline
from nonlin.ir.opcodes import REDUCTIONS
from nonlin.ir.primitives import POSITION, row_sum
from nonlin.ir.program import Program
from nonlin.kernels.call_sequence import CallSequence
from nonlin.kernels.dtypes import get_working_dtype
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import Axes, OperandSpec
from nonlin.kernels.results import ValueKey


class _Output(NamedTuple):
    key: ValueKey
    expr: Expr
    operand: OperandSpec
    per_row: bool


class _Subkernel(NamedTuple):
    spec: KernelSpec
    output_keys: Sequence[ValueKey]


def build_reducing_runner[ArrayT](
    spec: KernelSpec, build_runner: Callable[[KernelSpec], Runner[ArrayT]], has_out: bool = False
) -> Runner[ArrayT]:
    """Return a runner for `spec`, using `build_runner` for subkernels that have no summed outputs.

    With `has_out`, the runner takes an `out` array after its inputs, for the subkernel that writes output 0.
    """
    output_indices = range(len(spec.outputs))
    if not any(map(spec.get_summed_axes, output_indices)):
        return build_runner(spec)

    steps = CallSequence()
    variables: dict[ValueKey, str] = {x: steps.add_variable() for x in spec.program.inputs}
    out_variable = steps.add_variable()
    parameters = list(variables.values())
    if has_out:
        parameters.append(out_variable)

    outputs = list(map(_Output, output_indices, spec.program.outputs, spec.outputs, spec.program.per_row))
    if spec.program.has_rows:
        subkernels = _split_rowwise_kernel(spec, outputs, has_out)
    else:
        subkernels = _split_elementwise_kernel(spec, outputs)
    for subkernel, output_keys in subkernels:
        arguments = [variables[x] for x in subkernel.program.inputs]
        if has_out and isinstance(output_keys[0], int) and output_keys[0] == 0:
            arguments.append(out_variable)
        results = steps.add_call(build_runner(subkernel), arguments, len(output_keys))
        variables.update(zip(output_keys, results, strict=True))

    results = [variables[index] for index in output_indices]
    return steps.compile_function(parameters, results if len(results) > 1 else results[0])


def _build_subkernel(spec: KernelSpec, outputs: Sequence[_Output], axes: Axes) -> _Subkernel:
    keys, exprs, operands, per_row = zip(*outputs, strict=True)
    program = Program(spec.program.inputs, exprs, per_row, spec.program.needs_float64)
    return _Subkernel(KernelSpec(program, spec.inputs, operands, axes, spec.dtype), keys)


def _split_elementwise_kernel(spec: KernelSpec, outputs: Sequence[_Output]) -> Iterator[_Subkernel]:
    """Yield one subkernel for each distinct set of summed axes, which become that subkernel's row axes."""
    outputs_by_axes: dict[Axes, list[_Output]] = {}
    unsummed_outputs = []
    for output in outputs:
        if axes := tuple(sorted(spec.broadcast_spec.spanned_axes - output.operand.spanned_axes)):
            outputs_by_axes.setdefault(axes, []).append(output._replace(expr=row_sum(output.expr), per_row=True))
        else:
            unsummed_outputs.append(output)

    # The last subkernel writes the unsummed outputs, because they may overwrite an input.
    last_axes = next(reversed(outputs_by_axes), ())
    outputs_by_axes[last_axes] = unsummed_outputs + outputs_by_axes.get(last_axes, [])
    for axes, group in outputs_by_axes.items():
        yield _build_subkernel(spec, group, axes)


def _split_rowwise_kernel(spec: KernelSpec, outputs: Sequence[_Output], has_out: bool) -> Iterator[_Subkernel]:
    """Compute the row reductions in a first subkernel and pass them to the sums, avoiding a full-size temporary."""
    summed_outputs = [output for index, output in enumerate(outputs) if spec.get_summed_axes(index)]
    unsummed_outputs = [output for index, output in enumerate(outputs) if not spec.get_summed_axes(index)]
    terms = inline([output.expr for output in summed_outputs])
    temporary = spec.broadcast_spec._replace(dtype=get_working_dtype(spec.get_precision()), is_result=False)

    first_outputs = [] if has_out else list(unsummed_outputs)
    temporaries: dict[Expr, OperandSpec] = {}
    replacements: dict[Expr, Expr] = {}
    for index, expr in enumerate(_find_row_dependent_subterms(terms, summed_outputs)):
        variable = make_variable(f"row value {index}", "helper")
        temporaries[variable] = temporary if expr.varies else temporary.reduce_axes(spec.axes)
        replacements[expr] = variable != 0 if expr.is_condition else variable
        first_outputs.append(_Output(variable, as_number(expr), temporaries[variable], not expr.varies))
    if first_outputs:
        yield _build_subkernel(spec, first_outputs, spec.axes)

    terms = substitute(terms, replacements)
    for per_row in (True, False):
        group = [
            output._replace(expr=term, per_row=False)
            for output, term in zip(summed_outputs, terms, strict=True)
            if output.per_row == per_row
        ]
        if group:
            yield from _split_elementwise_kernel(_build_sum_spec(spec, group, temporaries, per_row), group)

    if has_out:  # written last, because `out` may alias an input
        yield _build_subkernel(spec, unsummed_outputs, spec.axes)


def _build_sum_spec(
    spec: KernelSpec, outputs: Sequence[_Output], temporaries: dict[Expr, OperandSpec], per_row: bool
) -> KernelSpec:
    """Return `spec` with the inputs that summing `outputs` requires, and with a program that has no outputs yet."""
    # A sum over elements takes all the original inputs, including unused ones, because they determine its shape.
    inputs = {} if per_row else dict(zip(spec.program.inputs, spec.inputs, strict=True))
    used_exprs = set(walk(output.expr for output in outputs))
    inputs |= {variable: operand for variable, operand in temporaries.items() if variable in used_exprs}
    program = Program(tuple(inputs), (), (), spec.program.needs_float64)
    return replace(spec, program=program, inputs=tuple(inputs.values()), dtype=get_working_dtype(spec.get_precision()))


def _find_row_dependent_subterms(terms: Sequence[Expr], outputs: Sequence[_Output]) -> list[Expr]:
    """Return the maximal subexpressions of `terms` that only a kernel running along the rows can compute."""
    depends_on_reduction: set[Expr] = set()
    for expr in walk(terms):
        if expr.op in REDUCTIONS or not depends_on_reduction.isdisjoint(expr.args):
            depends_on_reduction.add(expr)
    per_row_exprs = {expr for expr in depends_on_reduction if not expr.varies}
    entire_terms = {
        term
        for term, output in zip(terms, outputs, strict=True)
        if output.per_row or POSITION in set(walk([term], per_row_exprs))
    }
    subterms = per_row_exprs | entire_terms
    return [expr for expr in walk(terms, stop=subterms) if expr in subterms]
