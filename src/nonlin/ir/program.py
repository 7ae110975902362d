"""`Program`: the expressions that one kernel computes from broadcast inputs, and the programs of their derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from nonlin.caching import compute_digest
from nonlin.ir import autodiff
from nonlin.ir.elementary import Precision
from nonlin.ir.graph import Expr, make_variable, walk
from nonlin.ir.lowering import inline, lower_for_array_library, lower_for_kernel
from nonlin.ir.opcodes import REDUCTIONS, Op
from nonlin.ir.reduction_schedule import Stage, schedule_reductions
from nonlin.ir.root_finding import build_solver_loop
from nonlin.ir.serialization import NodeTable, flatten, unflatten

type LoweredProgram = tuple[list[Stage], tuple[Expr, ...]]
type SerializedProgram = tuple[NodeTable, tuple[int, ...], tuple[bool, ...], bool]  # the arguments of `restore_program`


@dataclass(frozen=True, eq=False)
class Program:
    """Output expressions of the variables `inputs`."""

    inputs: tuple[Expr, ...]
    outputs: tuple[Expr, ...]
    per_row: tuple[bool, ...]  # for each output, whether it has one value per row instead of one per element
    needs_float64: bool = False  # compute in float64, whatever the result's dtype
    # Set if the output determines the gradient with respect to the first input. It maps the cotangent to that gradient,
    # as an expression in which the first input stands for the output.
    from_output: Callable[[Expr], Expr] | None = None
    _lowered: dict[tuple[Precision, bool], LoweredProgram] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def plain_data(self) -> SerializedProgram:
        """The program as nested tuples. Calls are inlined, so their declared derivatives are not included."""
        table, root_indices = flatten([*self.inputs, *inline(self.outputs)])
        return table, root_indices, self.per_row, self.needs_float64

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.plain_data)

    def __reduce__(self) -> tuple[Callable[..., Program], SerializedProgram]:
        return restore_program, self.plain_data

    @cached_property
    def uses_position(self) -> bool:
        table = self.plain_data[0]
        return any(op == Op.POSITION for op, *_ in table)

    @cached_property
    def has_rows(self) -> bool:
        """Whether the result depends on how the elements are grouped into rows."""
        return any(self.per_row) or any(
            expr.op in REDUCTIONS or expr.op == Op.POSITION or (expr.op == Op.CALL and expr.detail.rules)
            for expr in walk(self.outputs)
        )

    def get_lowered(self, precision: Precision, for_array_library: bool = False) -> LoweredProgram:
        """Return the reduction stages and the outputs, lowered for a generated kernel or for an array library."""
        key = (precision, for_array_library)
        if key not in self._lowered:
            lower = lower_for_array_library if for_array_library else lower_for_kernel
            outputs = lower(self.outputs, precision)
            build_loop = partial(build_solver_loop, precision=precision)
            self._lowered[key] = schedule_reductions(self.inputs, outputs, build_loop)
        return self._lowered[key]

    def _make_extra_inputs(self, prefix: str, per_row: Sequence[bool]) -> tuple[Expr, ...]:
        return tuple(
            make_variable(f"{prefix} {index}", per_row=is_per_row)
            for index, is_per_row in enumerate(per_row, start=len(self.inputs))
        )

    def pullback(self, grad_indices: Sequence[int], cotangent_indices: Sequence[int]) -> Program:
        """Return the program from (*inputs, *cotangents) to the gradients of the inputs at `grad_indices`.

        It takes one cotangent for each output at `cotangent_indices`.
        """
        outputs = [self.outputs[index] for index in cotangent_indices]
        per_row = [self.per_row[index] for index in cotangent_indices]
        variables = [self.inputs[index] for index in grad_indices]
        cotangents = self._make_extra_inputs("cotangent", per_row)
        gradients = autodiff.pullback(outputs, cotangents, variables, [not is_per_row for is_per_row in per_row])
        return Program(self.inputs + cotangents, gradients, tuple(not x.varies for x in variables), self.needs_float64)

    def pullback_from_output(self) -> Program:
        """Return the pullback for the first input alone, which takes the output instead of that input."""
        assert self.from_output
        (cotangent,) = self._make_extra_inputs("cotangent", self.per_row)
        return Program((*self.inputs, cotangent), (self.from_output(cotangent),), (False,), self.needs_float64)

    def pushforward(self, tangent_indices: Sequence[int]) -> Program:
        """Return the program from (*inputs, *tangents of the inputs at `tangent_indices`) to the outputs' tangents."""
        variables = [self.inputs[index] for index in tangent_indices]
        tangents = self._make_extra_inputs("tangent", [not x.varies for x in variables])
        output_tangents = autodiff.pushforward(self.outputs, dict(zip(variables, tangents, strict=True)))
        return Program(self.inputs + tangents, output_tangents, self.per_row, self.needs_float64)


def restore_program(
    table: NodeTable, root_indices: tuple[int, ...], per_row: tuple[bool, ...], needs_float64: bool
) -> Program:
    """Rebuild a program from its `plain_data`."""
    nodes = unflatten(table)
    roots = tuple(nodes[index] for index in root_indices)
    output_count = len(per_row)
    return Program(roots[:-output_count], roots[-output_count:], per_row, needs_float64)
