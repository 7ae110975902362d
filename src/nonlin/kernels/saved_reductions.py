"""A backward kernel that reuses the forward kernel's row reductions, such as each row's maximum and sum.

Recomputing a reduction costs a pass over the row, whereas saving it costs one number per row. With saved reductions,
the gradient of a loss reads the logits once instead of three times.
"""

from collections.abc import Sequence
from dataclasses import replace

from nonlin.ir.graph import make_variable, substitute, walk
from nonlin.ir.lowering import inline
from nonlin.ir.opcodes import REDUCTIONS
from nonlin.ir.program import Program
from nonlin.kernels.dtypes import FLOAT64, get_working_dtype
from nonlin.kernels.kernel_spec import KernelSpec


def split_with_saved_reductions(spec: KernelSpec, grad_indices: Sequence[int]) -> tuple[KernelSpec, KernelSpec] | None:
    """Return a forward and a backward kernel for `spec`, which has one output, or None if they share no reduction.

    The forward kernel returns the shared reductions after its output. The backward one takes them after the cotangent.
    """
    program = spec.program
    pullback = spec.pullback(grad_indices, cotangent_indices=[0])
    gradients = inline(pullback.program.outputs)
    forward_reductions = {expr for expr in walk(inline(program.outputs)) if expr.op in REDUCTIONS}
    saved = [expr for expr in walk(gradients, stop=forward_reductions) if expr in forward_reductions]
    if not saved:
        return None

    # A program that uses positions computes in float64 if the row is very long, and the length is not known yet.
    dtype = FLOAT64 if program.uses_position else get_working_dtype(spec.get_precision())
    saved_operand = spec.broadcast_spec._replace(dtype=dtype, is_result=False).reduce_axes(spec.axes)
    saved_operands = (saved_operand,) * len(saved)
    variables = {expr: make_variable(f"saved {index}", "helper", per_row=True) for index, expr in enumerate(saved)}

    per_row = program.per_row + (True,) * len(saved)
    forward = Program(program.inputs, (*program.outputs, *saved), per_row, program.needs_float64)
    backward_inputs = (*pullback.program.inputs, *variables.values())
    backward = replace(pullback.program, inputs=backward_inputs, outputs=substitute(gradients, variables))
    return (
        replace(spec, program=forward, outputs=spec.outputs + saved_operands),
        replace(pullback, program=backward, inputs=pullback.inputs + saved_operands),
    )
