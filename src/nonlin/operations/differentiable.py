"""The methods that element-wise, gated and row-wise operations derive from one expression: value, vjp and jvp."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from nonlin.formatting import format_names
from nonlin.ir.autodiff import pullback, pushforward
from nonlin.ir.graph import Expr
from nonlin.kernels.dtypes import DType
from nonlin.kernels.operand_spec import OperandSpec
from nonlin.operations.call_builder import CallBuilder, KernelOutputs, Placeholder, ResultSpec
from nonlin.operations.operation import TANGENT_NAMES, Operation, Symbols

type Differentiator = Callable[[Expr], Sequence[Expr]]  # maps the result's expression to some of its derivatives


@dataclass(frozen=True, eq=False, kw_only=True)
class DifferentiableOperation(Operation):
    reduces: bool = False  # it has one result per row

    def build_expression(self, symbols: Symbols) -> Expr:
        """Return the expression of the result."""
        raise NotImplementedError

    def differentiate_from_output(self, symbols: Symbols, differentiator: Differentiator) -> Sequence[Expr]:
        """Return the derivatives with respect to x, as expressions in which the symbol x holds the output."""
        raise ValueError(
            f"from_output=True is not supported, because {self.name}'s output does not determine its derivative; "
            "pass the input"
        )

    def can_save_output(self, symbols: Symbols) -> bool:
        """Return whether autograd can save the output for the backward pass, instead of the input."""
        return False

    def prepare_symbols(self, builder: CallBuilder) -> Symbols:
        """Return the symbols of a call's operands and constants. Subclasses also validate the call here."""
        return self.make_symbols(builder.operands, (), builder.constants)

    def needs_float64(self, symbols: Symbols) -> bool:
        """Return whether the kernels must compute in float64, whatever the result's dtype."""
        return False

    def add_kernel(
        self,
        builder: CallBuilder,
        symbols: Symbols,
        outputs: KernelOutputs,
        *,
        per_row: Sequence[bool] = (),
        is_last: bool = True,
        dtype: DType | None = None,
        from_output: Callable[[Expr], Expr] | None = None,
    ) -> list[Placeholder]:
        """Add a kernel that reads all the call's operands. See `CallBuilder.add_kernel`."""
        return builder.add_kernel(
            builder.get_kernel_inputs(symbols),
            outputs,
            per_row=per_row,
            is_last=is_last,
            dtype=dtype,
            needs_float64=self.needs_float64(symbols),
            from_output=from_output,
        )

    def build_derivatives(
        self, builder: CallBuilder, symbols: Symbols, differentiator: Differentiator
    ) -> Sequence[Expr]:
        """Apply `differentiator` to the result, in terms of the output if the call sets `from_output`."""
        if builder.options.get("from_output"):
            return self.differentiate_from_output(symbols, differentiator)
        return differentiator(self.build_expression(symbols))

    def build_gradients(self, symbols: Symbols, grad: Expr, names: Sequence[str], y: Expr) -> Sequence[Expr]:
        """Return the gradient of `y` with respect to each of `names`, for the cotangent `grad`."""
        # A bias is added to the first input, so their gradients differ only in the axes that they are summed over.
        variables = [symbols[self.data[0] if self.has_input_bias([name]) else name] for name in names]
        return pullback([y], [grad], variables, [not self.reduces])

    def value(self, builder: CallBuilder) -> ResultSpec:
        symbols = self.prepare_symbols(builder)

        def build_gradient_from_output(grad: Expr) -> Expr:
            differentiator = partial(self.build_gradients, symbols, grad, self.data)
            return self.differentiate_from_output(symbols, differentiator)[0]

        from_output = build_gradient_from_output if self.can_save_output(symbols) else None
        y = self.build_expression(symbols)
        return self._add_value_kernel(builder, symbols, y, builder.get_requested_dtype(), from_output)

    def jvp(self, builder: CallBuilder) -> ResultSpec:
        symbols = self.prepare_symbols(builder)
        tangents = {symbols[name]: symbols[TANGENT_NAMES[name]] for name in self.data}
        (output_tangent,) = self.build_derivatives(builder, symbols, lambda y: pushforward([y], tangents))
        return self._add_value_kernel(builder, symbols, output_tangent)

    def _add_value_kernel(
        self,
        builder: CallBuilder,
        symbols: Symbols,
        y: Expr,
        dtype: DType | None = None,
        from_output: Callable[[Expr], Expr] | None = None,
    ) -> ResultSpec:
        """Add a kernel whose one output, `y`, has the shape of the operation's value."""
        reduced_axes = builder.row_axes if self.reduces else ()
        output_spec = builder.broadcast_spec.reduce_axes(reduced_axes, bool(builder.options.get("keepdims")))
        (result,) = self.add_kernel(
            builder, symbols, [(y, output_spec)], per_row=[self.reduces], dtype=dtype, from_output=from_output
        )
        return ResultSpec.from_value(result, reduced_axes)

    def vjp(self, builder: CallBuilder) -> ResultSpec | tuple[ResultSpec, ...]:
        """Each gradient is summed to its operand's shape. Without `wrt`, it keeps the broadcast shape."""
        wrt = builder.options.get("wrt")
        names = self._parse_wrt(builder, wrt)
        symbol_names = [symbol_name for name in names for symbol_name in self.get_symbol_names(name)]
        _convert_constants_to_operands(builder, symbol_names)
        symbols = self.prepare_symbols(builder)

        parameter_names = [name for name in names if name in self.defaults]
        if builder.options.get("from_output") and parameter_names:
            raise ValueError(f"wrt={parameter_names[0]!r} requires {self.name}'s input; call vjp without from_output")
        broadcast_spec = builder.broadcast_spec
        output_specs = [broadcast_spec if wrt is None else builder.operands[name].spec for name in symbol_names]
        is_first_summed = output_specs[0].spanned_axes != broadcast_spec.spanned_axes or names[0] in self.vectors
        if builder.has_out and is_first_summed:
            raise ValueError(
                f"out requires wrt[0]={names[0]!r} to have the broadcast shape of all operands, got shape "
                f"{builder.get_example_shape(names[0])}"
            )

        differentiator = partial(self.build_gradients, symbols, symbols["grad"], symbol_names)
        outputs = list(zip(self.build_derivatives(builder, symbols, differentiator), output_specs, strict=True))
        per_row = [name in symbols and not symbols[name].varies for name in symbol_names]
        gradients = dict(zip(symbol_names, self.add_kernel(builder, symbols, outputs, per_row=per_row), strict=True))

        results = tuple(
            self._stack_gradients(builder, name, gradients)
            if name in self.vectors
            else ResultSpec.from_value(gradients[name], operand=None if wrt is None else name)
            for name in names
        )
        is_single_result = isinstance(wrt, str) or (wrt is None and len(results) == 1)
        return results[0] if is_single_result else results

    def _parse_wrt(self, builder: CallBuilder, wrt: object) -> tuple[str, ...]:
        """Return the names of the operands that `wrt` selects."""
        if wrt is None:
            return self.data
        names = (wrt,) if isinstance(wrt, str) else tuple(cast(Iterable[str], wrt))
        bias_names = ["bias"] if self.has_input_bias(builder.operands) else []
        valid_names = (*self.data, *bias_names, *self.defaults)
        if not names or any(name not in valid_names for name in names):
            raise ValueError(
                f"wrt must name one or more of {format_names(valid_names, len(valid_names))} "
                f"(and bias only if it is passed), got {wrt!r}"
            )
        return names

    def _stack_gradients(self, builder: CallBuilder, name: str, gradients: Mapping[str, Placeholder]) -> ResultSpec:
        """Stack the gradients of the coefficients of the vector parameter `name`."""
        coefficient_gradients = [gradients[symbol_name] for symbol_name in self.get_symbol_names(name)]
        coefficient_spec = coefficient_gradients[0].spec
        stacked_shape = (len(coefficient_gradients), *coefficient_spec.axes)  # an axis is negative, so it is not 1
        stacked_spec = OperandSpec.from_shape(coefficient_spec.dtype, stacked_shape)
        stack = builder.adapter.xp.stack
        stacked = builder.add_step(lambda *arrays: stack(arrays), *coefficient_gradients, result_spec=stacked_spec)
        return ResultSpec(stacked, (), name, is_unaligned=True)


def _convert_constants_to_operands(builder: CallBuilder, names: Iterable[str]) -> None:
    """Pass the compiled-in parameters among `names` as operands instead, so that they can be differentiated."""
    for name in names:
        if name in builder.operands:
            continue
        if math.isnan(builder.constants[name]):
            raise ValueError(f"wrt includes the optional parameter {name!r}, which this call does not pass")
        builder.operands[name] = builder.add_constant(builder.constants[name])
