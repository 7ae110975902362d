"""Operations that combine the elements of a row, such as softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from nonlin.array_types import Array, Operand
from nonlin.ir.analysis import is_nan_propagated
from nonlin.ir.autodiff import ONE, differentiate, multiply_chain_factors
from nonlin.ir.formula import expand_row_formulas
from nonlin.ir.graph import Expr, as_number, make_variable, substitute, walk
from nonlin.ir.lowering import inline
from nonlin.ir.opcodes import Op
from nonlin.ir.primitives import MASK, propagate_nan, where
from nonlin.ir.reductions import specialize_for_call
from nonlin.kernels import dtypes
from nonlin.kernels.dtypes import DType
from nonlin.kernels.operand_spec import Axes, OperandSpec
from nonlin.operations import jacobians
from nonlin.operations.call_builder import CallBuilder, Placeholder, ResultSpec, broadcast_placeholders
from nonlin.operations.differentiable import Differentiator
from nonlin.operations.formula_operation import FormulaOperation
from nonlin.operations.jacobians import COLUMN_INDEX, ROW_INDEX
from nonlin.operations.operation import Symbols, normalize_axes

_OUTPUT = make_variable("the output")


@dataclass(frozen=True, eq=False, kw_only=True)
class RowwiseOperation(FormulaOperation):
    """A function of a row: the elements along `axis` for which `where` is true."""

    kind = "rowwise"

    @cached_property
    def _expanded_body(self) -> Expr:
        return expand_row_formulas(self.formula.body)

    @cached_property
    def special_values(self) -> dict[str, tuple[float, ...]]:
        """The defaults, and each parameter value for which the formula has a special case."""
        special_values = dict(super().special_values)
        for expr in walk([self._expanded_body]):
            if expr.op != Op.IF_EQUAL:
                continue
            _, _, parameter, value = expr.args
            if parameter.op == Op.VAR:
                name = parameter.detail.name
                special_values[name] = (*special_values.get(name, ()), value.detail)
        return special_values

    def get_stored_fields(self) -> dict[str, Hashable]:
        return {**super().get_stored_fields(), "positional": list(self.defaults).index("axis")}

    def get_row_axes(self, options: Mapping[str, object], ndim: int) -> Axes:
        if not ndim:
            raise ValueError(f"{self.name} reduces along an axis, so x must have ndim >= 1, got a scalar")
        return normalize_axes(options["axis"], ndim)

    def is_per_row(self, name: str, is_float: bool) -> bool:
        return name == "grad" and self.reduces

    def build_expression(self, symbols: Symbols) -> Expr:
        """The result is 0 at a masked element, unless the formula ends with `where(MASK, y, masked_value)`."""
        x = symbols["x"]
        arguments = dict(zip(self.formula.inputs, self.build_formula_arguments(symbols, x), strict=True))
        (y,) = substitute([self._expanded_body], arguments)
        if not self.reduces:
            if y.op == Op.WHERE and y.args[0] is MASK:
                _, y, masked_value = y.args
            else:
                masked_value = as_number(0)
            (unmasked_y,) = specialize_for_call([y], None)
            if not is_nan_propagated(unmasked_y, x):
                y = propagate_nan(y, x)
            y = where(MASK, y, masked_value)
        return specialize_for_call([y], symbols.get("where"))[0]

    def needs_float64(self, symbols: Symbols) -> bool:
        return any(expr.op == Op.CALL and expr.detail.needs_float64 for expr in walk([self.build_expression(symbols)]))

    def _find_call_with_rule(self, symbols: Symbols, rule: str) -> Expr | None:
        """Return the formula call that computes the unmasked results, if that formula declares `rule`."""
        y = self.build_expression(symbols)
        while y.op == Op.WHERE:
            variable_branches = [branch for branch in y.args[1:] if branch.op != Op.CONST]
            if len(variable_branches) != 1:
                break
            (y,) = variable_branches
        return y if y.op == Op.CALL and rule in y.detail.rules else None

    def _try_differentiate_from_output(self, symbols: Symbols, differentiator: Differentiator) -> Sequence[Expr] | None:
        """Return the derivatives in terms of the output, or None if they depend on the input too."""
        x = symbols["x"]
        y = self.build_expression(symbols)
        formula_call = self._find_call_with_rule(symbols, "vjp")
        if formula_call is None:
            return None
        derivatives = substitute(differentiator(y), {formula_call: _OUTPUT})
        if x in set(walk(inline(derivatives))):
            return None
        output = where(symbols["where"], x, y.args[2]) if "where" in symbols else x
        return substitute(derivatives, {_OUTPUT: output})

    def differentiate_from_output(self, symbols: Symbols, differentiator: Differentiator) -> Sequence[Expr]:
        derivatives = self._try_differentiate_from_output(symbols, differentiator)
        return derivatives or super().differentiate_from_output(symbols, differentiator)

    def can_save_output(self, symbols: Symbols) -> bool:
        if self.needs_float64(symbols):
            return False
        differentiator = partial(self.build_gradients, symbols, make_variable("g"), ["x"])
        return bool(self._try_differentiate_from_output(symbols, differentiator))

    def prepare_symbols(self, builder: CallBuilder) -> Symbols:
        parameter_names = [variable.detail.name for variable in self.formula.inputs[1:]]
        per_row_names = [
            name
            for name in parameter_names
            if name in builder.operands and builder.operands[name].spec.spanned_axes.isdisjoint(builder.row_axes)
        ]
        if self.reduces and "grad" in builder.operands:
            self._align_grad_with_result(builder)
            per_row_names.append("grad")
        symbols = self.make_symbols(builder.operands, per_row_names, builder.constants)
        self._check_uniform_along_row(builder, self.build_expression(symbols))
        return symbols

    def _align_grad_with_result(self, builder: CallBuilder) -> None:
        """Give `grad` the axes of the reduced result, and check that it broadcasts to that result."""
        keepdims = bool(builder.options["keepdims"])
        input_spec = broadcast_placeholders(value for name, value in builder.operands.items() if name != "grad")
        result_spec = input_spec.reduce_axes(builder.row_axes, keepdims)
        reduced_x_spec = builder.operands["x"].spec.reduce_axes(builder.row_axes, keepdims)
        self.align_operand(builder, "grad")
        result_shape = reduced_x_spec.resolve_shape(builder.get_example_shape("x"))
        builder.check_broadcastable("grad", "the result", result_spec, result_shape)

    def _check_uniform_along_row(self, builder: CallBuilder, y: Expr) -> None:
        """Raise ValueError if an operand varies along a row where the formula `y` needs one value per row."""
        uniform_exprs = [expr.args[0] for expr in walk([y]) if expr.op == Op.SAME_ALONG_ROW]
        if self.reduces:
            uniform_exprs.append(y)
        per_row_exprs = {expr for expr in walk(uniform_exprs) if not expr.varies}
        for expr in walk(uniform_exprs, stop=per_row_exprs):
            if expr.op == Op.VAR and expr.varies:
                name = expr.detail.name.partition("[")[0]
                raise ValueError(
                    f"{name} has shape {builder.get_example_shape(name)}, but must be the same along axis "
                    f"{builder.options['axis']}"
                )

    def jacobian(self, builder: CallBuilder) -> ResultSpec:
        """Each row is flattened into one trailing axis. With one result per row, the Jacobian is the gradient."""
        symbols = self.prepare_symbols(builder)
        row_axes = builder.row_axes
        batch_axes = [(axis,) for axis in builder.broadcast_spec.reduce_axes(row_axes, keepdims=False).axes]
        if self.reduces:
            keepdims = bool(builder.options["keepdims"])
            reduced_axes: list[Axes] = [()] if keepdims else []
            gradient = self._add_gradient_kernel(builder, symbols, keepdims)
            return ResultSpec(gradient, (*batch_axes, *reduced_axes, row_axes))

        dtype = jacobians.add_size_check(builder, self.name, symbols, row_axes)
        formula_call = self._find_call_with_rule(symbols, "jacobian")
        if formula_call is None or _has_dense_jacobian(formula_call.args[0]):
            matrices = self._build_jacobian_from_vjps(builder, symbols)
        else:
            matrices = self._build_jacobian_from_rule(builder, symbols, formula_call, dtype)
        return ResultSpec(matrices, (*batch_axes, row_axes, row_axes))

    def _add_gradient_kernel(self, builder: CallBuilder, symbols: Symbols, keepdims: bool) -> Placeholder:
        """Compute the gradient of each row's one result."""
        differentiator = partial(self.build_gradients, symbols, ONE, self.data)
        (gradient,) = self.build_derivatives(builder, symbols, differentiator)
        (result,) = self.add_kernel(builder, symbols, [(gradient, builder.broadcast_spec)], is_last=False)
        return jacobians.copy_to_out(builder, _flatten_rows(builder, result, keepdims))

    def _build_jacobian_from_rule(
        self, builder: CallBuilder, symbols: Symbols, formula_call: Expr, dtype: DType
    ) -> Placeholder:
        """Use the formula's "jacobian" rule, and apply the chain rule for the element-wise steps around its call."""

        def build_factors(y: Expr) -> Sequence[Expr]:
            diagonal, row_factor, column_factor = formula_call.detail.rules["jacobian"](
                formula_call, *formula_call.args
            )
            outer_derivative = differentiate(y, formula_call)
            inner_derivative = differentiate(formula_call.args[0], symbols["x"])
            return (
                multiply_chain_factors(multiply_chain_factors(diagonal, inner_derivative), outer_derivative),
                multiply_chain_factors(row_factor, outer_derivative),
                multiply_chain_factors(column_factor, inner_derivative),
            )

        factors = self.build_derivatives(builder, symbols, build_factors)
        outputs = [(factor, builder.broadcast_spec) for factor in factors]
        vectors = self.add_kernel(builder, symbols, outputs, is_last=False, dtype=dtypes.promote(dtype, dtypes.FLOAT32))
        return jacobians.assemble_matrices(builder, [_flatten_rows(builder, vector) for vector in vectors], dtype)

    def _build_jacobian_from_vjps(self, builder: CallBuilder, symbols: Symbols) -> Placeholder:
        """Compute matrix row i as the vjp of the one-hot vector i, which runs along a new axis before the row axes."""
        adapter = builder.adapter
        row_axes = builder.row_axes
        output_axis = row_axes[0] - 1
        compute_shape = jacobians.make_shape_function(builder, symbols, row_axes)
        inputs = {
            symbols[name]: value.move_axes([axis - 1 if axis < row_axes[0] else axis for axis in value.spec.axes])
            for name, value in builder.operands.items()
        }

        def make_indices(*operands: Operand) -> tuple[object, object]:
            shape = compute_shape(*operands)
            row_shape = tuple(shape[axis] for axis in row_axes)
            indices = adapter.asarray(adapter.xp.arange(math.prod(row_shape)))
            return indices, adapter.xp.reshape(indices, row_shape)

        spanned_row_axes = builder.broadcast_spec.spanned_axes.intersection(row_axes)
        index_specs = (
            OperandSpec(dtypes.INT64, (output_axis,), frozenset([output_axis] if spanned_row_axes else [])),
            OperandSpec(dtypes.INT64, row_axes, spanned_row_axes),
        )
        operands = list(builder.operands.values())
        inputs[ROW_INDEX], inputs[COLUMN_INDEX] = builder.add_tuple_step(make_indices, operands, index_specs)

        one_hot = as_number(ROW_INDEX == COLUMN_INDEX)
        differentiator = partial(self.build_gradients, symbols, one_hot, self.data)
        (gradient,) = self.build_derivatives(builder, symbols, differentiator)
        has_final_layout = row_axes == (-1,)
        outputs = [(gradient, broadcast_placeholders(inputs.values()))]
        (matrices,) = builder.add_kernel(
            inputs, outputs, is_last=has_final_layout, needs_float64=self.needs_float64(symbols)
        )
        if has_final_layout:
            return matrices
        return jacobians.copy_to_out(builder, _flatten_rows(builder, matrices, preceding_axis=output_axis))


def _has_dense_jacobian(y: Expr) -> bool:
    """Return whether gradients of `y` flow between elements. None flows through a row's maximum or threshold."""
    gradient_stops = {expr for expr in walk([y]) if expr.op in (Op.ROW_MAX, Op.ROW_SEARCH)}
    differentiable_exprs = walk([y], stop=gradient_stops)
    return any(expr.op == Op.ROW_SUM or (expr.op == Op.CALL and expr.detail.rules) for expr in differentiable_exprs)


def _flatten_rows(
    builder: CallBuilder, value: Placeholder, keepdims: bool = False, preceding_axis: int | None = None
) -> Placeholder:
    """Flatten the row axes of `value` into one trailing axis.

    The axis before it is `preceding_axis` if that is given, or a new axis of length 1 if `keepdims`.
    """
    row_axes = builder.row_axes
    xp = builder.adapter.xp
    spec = value.spec
    if row_axes == (-1,) and not keepdims:
        return value
    preceding_axes = () if preceding_axis is None else (preceding_axis,)
    moved_axes = (*preceding_axes, *row_axes)
    leading_axes = (*(axis for axis in spec.axes if axis not in moved_axes), *preceding_axes)
    unit_lengths = (1,) if keepdims else ()

    def move_and_reshape(array: Array) -> Array:
        row_length = math.prod(array.shape[axis] for axis in row_axes)
        shape = (*(array.shape[axis] for axis in leading_axes), *unit_lengths, row_length)
        return xp.reshape(xp.moveaxis(array, moved_axes, tuple(range(-len(moved_axes), 0))), shape)

    # A spec records only whether a length is 1, so 2 represents any other length.
    leading_lengths = [2 if axis in spec.spanned_axes else 1 for axis in leading_axes]
    last_length = 1 if spec.spanned_axes.isdisjoint(row_axes) else 2
    result_spec = OperandSpec.from_shape(spec.dtype, (*leading_lengths, *unit_lengths, last_length))
    return builder.add_step(move_and_reshape, value, result_spec=result_spec)
