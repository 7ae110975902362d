"""`CallBuilder`, which records the steps of a call. An operation's methods see placeholders instead of arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nonlin.array_types import Array
from nonlin.ir.graph import Expr, as_expr, make_variable
from nonlin.ir.primitives import where
from nonlin.ir.program import Program
from nonlin.kernels import dtypes
from nonlin.kernels.call_sequence import CallSequence
from nonlin.kernels.dtypes import FLOAT64, DType
from nonlin.kernels.kernel_spec import KernelSpec, is_true_along_row
from nonlin.kernels.operand_spec import Axes, OperandSpec, Shape, get_shape
from nonlin.operations.array_adapter import ArrayAdapter
from nonlin.operations.validation import Check, Condition, enforce_check, group_conditions

SCALAR_SPEC = OperandSpec()  # a Python float


class Placeholder(NamedTuple):
    """An array or a scalar that exists only when the call runs, in the `CallSequence` variable `name`."""

    name: str
    spec: OperandSpec

    def move_axes(self, axes: Sequence[int]) -> Placeholder:
        return Placeholder(self.name, self.spec.move_axes(axes))


type KernelInputs = dict[Expr, Placeholder]  # the value of each of a kernel's variables
type KernelOutputs = Sequence[tuple[Expr, OperandSpec]]


class ResultSpec(NamedTuple):
    """One result of a call, with the information that a container needs to restore its labels or its mask.

    `axes` holds, for each dimension of the result, the call's axes that it corresponds to: none for a reduced
    dimension, and all the row axes for a Jacobian's dimension.
    """

    value: Placeholder
    axes: tuple[Axes, ...]
    operand: str | None = None  # the name of the operand whose gradient this is
    is_unaligned: bool = False  # no dimension corresponds to the call's axes, as in a vector parameter's gradient

    @classmethod
    def from_value(cls, value: Placeholder, reduced_axes: Axes = (), operand: str | None = None) -> ResultSpec:
        axes = tuple(() if axis in reduced_axes else (axis,) for axis in value.spec.axes)
        return cls(value, axes, operand)


@dataclass
class CallBuilder:
    """Records the checks and kernel launches that serve every call with one signature."""

    adapter: ArrayAdapter[Any]
    options: Mapping[str, object]
    # The operands of the call that is being prepared. Only validation may read them, since later calls differ in size.
    example_operands: Mapping[str, object]
    row_axes: Axes = ()
    has_out: bool = False
    constants: Mapping[str, float] = field(default_factory=dict)  # the parameters that are compiled into the kernels
    steps: CallSequence = field(default_factory=CallSequence)
    operands: dict[str, Placeholder] = field(default_factory=dict)  # excludes the compiled-in parameters
    # The checks that the adapter cannot run. A kernel that reads their operands returns NaN for invalid values.
    unchecked_conditions: list[Condition] = field(default_factory=list)
    unchecked_indices: list[tuple[Check, tuple[Expr, ...]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.out_variable = self.steps.add_variable()

    @property
    def broadcast_spec(self) -> OperandSpec:
        return broadcast_placeholders(self.operands.values())

    def get_example_shape(self, name: str) -> Shape:
        return get_shape(self.example_operands.get(name))

    def get_kernel_inputs(self, symbols: Mapping[str, Expr]) -> KernelInputs:
        """Map the symbol of each operand to its placeholder."""
        return {symbols[name]: value for name, value in self.operands.items()}

    def get_requested_dtype(self) -> DType | None:
        """Return the result dtype that the `dtype` option requests, if it is set."""
        library_dtype = self.options.get("dtype")
        if library_dtype is None:
            return None
        dtype = self.adapter.to_numpy_dtype(library_dtype)
        if dtypes.get_kind(dtype) != "f":
            raise TypeError(f"dtype must be a floating-point dtype of at most 64 bits, got {library_dtype}")
        return self.adapter.widest_float if dtype == FLOAT64 else dtype

    def get_result_dtype(self, inputs: KernelInputs) -> DType:
        return self.adapter.get_result_dtype((symbol.detail.role, value.spec) for symbol, value in inputs.items())

    def add_constant(self, value: float) -> Placeholder:
        return Placeholder(self.steps.add_variable(value), SCALAR_SPEC)

    def add_step(
        self, function: Callable[..., object], *arguments: Placeholder, result_spec: OperandSpec = SCALAR_SPEC
    ) -> Placeholder:
        """Add a call of a Python function that returns one value, or nothing."""
        (result_name,) = self.steps.add_call(function, [argument.name for argument in arguments])
        return Placeholder(result_name, result_spec)

    def add_tuple_step(
        self,
        function: Callable[..., Sequence[object]],
        arguments: Sequence[Placeholder],
        result_specs: Sequence[OperandSpec],
    ) -> list[Placeholder]:
        """Add a call of a Python function that returns a sequence, with one value for each of `result_specs`."""
        if len(result_specs) == 1:
            return [self.add_step(lambda *values: function(*values)[0], *arguments, result_spec=result_specs[0])]
        result_names = self.steps.add_call(function, [argument.name for argument in arguments], len(result_specs))
        return list(map(Placeholder, result_names, result_specs))

    def unstack_vector(self, name: str, coefficient_names: Sequence[str]) -> None:
        """Replace the vector parameter `name` in `operands` with its coefficients."""
        vector = self.operands.pop(name)
        adapter = self.adapter  # the step must not hold the builder, which holds the example arrays
        length = len(coefficient_names)

        def unstack_coefficients(array: object) -> Sequence[object]:
            shape = (len(array),) if isinstance(array, tuple) else get_shape(array)
            check_vector_shape(name, length, shape)
            return adapter.unstack(array)

        axes = vector.spec.axes
        coefficient_spec = OperandSpec(vector.spec.dtype, axes[1:], vector.spec.spanned_axes.difference(axes[:1]))
        coefficients = self.add_tuple_step(unstack_coefficients, [vector], [coefficient_spec] * length)
        self.operands.update(zip(coefficient_names, coefficients, strict=True))

    def count_elements(self, value: Placeholder, axes: Collection[int]) -> Placeholder:
        """Add a step that multiplies the lengths of `value` along `axes`, as a float."""
        dimensions = [dimension for dimension, axis in enumerate(value.spec.axes) if axis in axes]

        def multiply_lengths(array: Array) -> float:
            # float() would specialize a symbolic size.
            return math.prod([array.shape[dimension] for dimension in dimensions]) * 1.0

        return self.add_step(multiply_lengths, value)

    def add_kernel(
        self,
        inputs: KernelInputs,
        outputs: KernelOutputs,
        *,
        row_axes: Axes | None = None,
        per_row: Sequence[bool] = (),
        is_last: bool = True,
        dtype: DType | None = None,
        widened_outputs: Collection[int] = (),
        needs_float64: bool = False,
        from_output: Callable[[Expr], Expr] | None = None,
    ) -> list[Placeholder]:
        """Add a kernel launch, and return its outputs.

        `row_axes` defaults to the call's, and `dtype` to the promoted dtype of `inputs`. `per_row` flags the outputs
        with one value per row; missing flags are False. The outputs at the indices `widened_outputs` are at least
        float32. If `is_last`, the first output goes to the call's `out`. `Program` describes the other arguments.
        """
        if row_axes is None:
            row_axes = self.row_axes
        if dtype is None:
            dtype = self.get_result_dtype(inputs)
        widened_dtype = dtypes.promote(dtype, dtypes.FLOAT32)

        per_row = (*per_row, *[False] * (len(outputs) - len(per_row)))
        program = Program(tuple(inputs), tuple(y for y, _ in outputs), per_row, needs_float64, from_output)
        input_specs = tuple(value.spec for value in inputs.values())
        output_specs = tuple(
            output_spec._replace(dtype=widened_dtype if index in widened_outputs else dtype)
            for index, (_, output_spec) in enumerate(outputs)
        )
        spec = KernelSpec(program, input_specs, output_specs, row_axes, dtype)
        is_valid = self._build_guard(inputs, has_rows=bool(row_axes))
        if not is_valid.equals(1):
            spec = spec.with_guard(is_valid)

        has_out = is_last and self.has_out
        argument_names = [value.name for value in inputs.values()]
        if has_out:
            argument_names.append(self.out_variable)
        result_names = self.steps.add_call(self.adapter.build_runner(spec, has_out), argument_names, len(output_specs))
        return list(map(Placeholder, result_names, output_specs))

    def _build_guard(self, inputs: Collection[Expr], has_rows: bool) -> Expr:
        """Return the condition that the unchecked operands among `inputs` are valid."""
        is_valid = as_expr(True)
        for check, variables in self.unchecked_indices:
            if set(inputs).issuperset(variables):
                is_valid &= check.is_satisfied(*variables)

        parameters = {name: as_expr(value) for name, value in self.constants.items()}
        parameters |= {symbol.detail.name: symbol for symbol in inputs if symbol.detail.role == "parameter"}
        for condition in self.unchecked_conditions:
            for arguments in _list_condition_arguments(condition, parameters):
                if condition.relation == "==":  # `x == x` would be simplified to True for a parameter
                    is_valid &= arguments[0] <= math.inf
                else:
                    is_satisfied = condition.is_satisfied(*arguments)
                    is_valid &= is_true_along_row(is_satisfied) if has_rows else is_satisfied
        return is_valid

    def add_check(
        self, check: Check, values: Mapping[str, Placeholder], count_where: Callable[..., Expr] | None = None
    ) -> Placeholder | None:
        """Add a step that raises ValueError unless `check` holds. The adapter's `can_check` must allow it.

        If any of `values` is an array, the first must be one. If the adapter's arrays are readable, the same pass
        counts the elements for which `count_where` is true, and that count is returned. Otherwise the result is None.
        """
        specs = tuple(value.spec for value in values.values())
        if specs[0].dtype is None:
            self.add_step(partial(enforce_check, check), *values.values())
            return None
        if not self.adapter.is_readable:
            first_name = next(iter(values))
            defer_check = partial(self.adapter.defer_check, check)
            self.operands[first_name] = self.add_step(defer_check, *values.values(), result_spec=specs[0])
            return None

        # The kernel sums one term per element. An invalid element's term is NaN.
        inputs = tuple(make_variable(name, "helper") for name in values)
        term = where(check.is_satisfied(*inputs), count_where(*inputs) if count_where else 0, math.nan)
        count_spec = OperandSpec(FLOAT64, is_result=False)
        spec = KernelSpec(Program(inputs, (term,), (False,)), specs, (count_spec,), (), FLOAT64)
        run_kernel = self.adapter.build_runner(spec, False)
        return self.add_step(partial(_count_or_raise, check, run_kernel), *values.values())

    def add_domain_checks(self, operation_name: str, conditions: Iterable[Condition], message_template: str) -> None:
        """Check `conditions` on each call, or guard the kernels with those that the adapter cannot check."""
        constants = {name: self.add_constant(value) for name, value in self.constants.items()}
        array_names = [name for name, value in self.operands.items() if value.spec.dtype is not None]
        for domain in group_conditions(operation_name, conditions, array_names, message_template):
            if domain.names[0] in array_names and not self.adapter.can_check(domain.names):
                self.unchecked_conditions += domain.conditions
            else:
                values = constants | self.operands  # a deferred check replaces its operand
                self.add_check(domain, {name: values[name] for name in domain.names})

    def check_broadcastable(self, name: str, target_name: str, target_spec: OperandSpec, target_shape: Shape) -> None:
        """Raise ValueError if the operand `name` would enlarge `target_spec`, as shape (n, 1) enlarges (n,).

        `target_name` and `target_shape` are for the error message.
        """
        spec = self.operands[name].spec
        if len(spec.axes) > len(target_spec.axes) or not spec.spanned_axes <= target_spec.spanned_axes:
            raise ValueError(
                f"{name} has shape {self.get_example_shape(name)}, which does not broadcast to the shape "
                f"{target_shape} of {target_name}"
            )


def broadcast_placeholders(values: Iterable[Placeholder]) -> OperandSpec:
    return OperandSpec.broadcast(value.spec for value in values)


def check_vector_shape(name: str, length: int, shape: Shape) -> None:
    """Raise ValueError unless the first axis of the vector parameter `name` has `length` coefficients."""
    if shape[:1] != (length,):
        raise ValueError(f"{name} must have {length} coefficients along its first axis, got shape {shape}")


def _list_condition_arguments(condition: Condition, parameters: Mapping[str, Expr]) -> list[list[Expr]]:
    """Return the argument lists of `condition`: one per coefficient if it names a vector, none if one is missing."""
    symbols_by_argument = [
        [symbol for symbol_name, symbol in parameters.items() if symbol_name.partition("[")[0] == name]
        for name in condition.names
    ]
    if not all(symbols_by_argument):
        return []
    coefficient_count = max(map(len, symbols_by_argument))
    return [[symbols[index % len(symbols)] for symbols in symbols_by_argument] for index in range(coefficient_count)]


def _count_or_raise(check: Check, run_kernel: Callable[..., Any], *values: Any) -> float:
    """Run the kernel of `add_check`. If it returns NaN, repeat the check in NumPy to report the invalid element."""
    count = float(run_kernel(*values))
    if math.isnan(count):
        enforce_check(check, *(value if type(value) is float else np.array(value.tolist()) for value in values))
    return count
