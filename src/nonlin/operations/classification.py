"""Losses over a row of class logits, against class indices or probabilities."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import NamedTuple, cast

from nonlin.array_types import Array
from nonlin.ir.autodiff import ONE, pullback
from nonlin.ir.graph import Expr, make_variable
from nonlin.ir.primitives import where
from nonlin.kernels import dtypes
from nonlin.kernels.operand_spec import Axes, get_shape
from nonlin.operations.call_builder import CallBuilder, KernelInputs, Placeholder, ResultSpec
from nonlin.operations.losses import NO_DIVISOR, LossOperation, MeanDivisor
from nonlin.operations.operation import Symbols, normalize_axes
from nonlin.operations.validation import ClassIndices

_PER_ROW_PARAMETERS = ("label_smoothing", "z_loss", "softcap")
_CLASS_INDEX = make_variable("target", "helper", per_row=True)
_IGNORE_INDEX = make_variable("ignore_index", "helper", per_row=True)
_CLASS_COUNT = make_variable("classes", "helper", per_row=True)
_TARGET_WEIGHT = make_variable("the target's weight", "parameter", per_row=True)


class ClassTarget(NamedTuple):
    """The target of one row."""

    values: Expr  # the class index, or a probability for each class
    weights: Expr  # the weight of each class
    weight: Expr | None  # the weight of the indexed class; None for probabilities


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassLoss(LossOperation):
    """A loss whose `function` takes (logits, ClassTarget, mask, label_smoothing, z_loss, softcap)."""

    def get_row_axes(self, options: Mapping[str, object], ndim: int) -> Axes:
        if not ndim:
            raise ValueError(f"{self.name} requires logits with ndim >= 1 (one value per class), got a scalar")
        axes = normalize_axes(options["axis"], ndim)
        if len(axes) != 1:
            raise ValueError(f"{self.name} requires exactly one class axis, got axis={options['axis']}")
        return axes

    def is_per_row(self, name: str, is_float: bool) -> bool:
        return name == "target" and not is_float

    def get_operand_axes(
        self, name: str, is_float: bool, options: Mapping[str, object], row_axes: Axes, ndim: int
    ) -> Axes:
        return row_axes if name == "weight" else super().get_operand_axes(name, is_float, options, row_axes, ndim)

    def build_loss_term(self, builder: CallBuilder) -> tuple[KernelInputs, Expr]:
        class_count, has_class_indices = self._validate_and_align_operands(builder)
        symbols = self.make_symbols(builder.operands, per_row=(*_PER_ROW_PARAMETERS, "grad"))
        index_inputs: KernelInputs = {}
        divisor = NO_DIVISOR
        target_weight = None
        if has_class_indices:
            symbols["target"] = _CLASS_INDEX
            index_inputs, target_count = _prepare_class_indices(builder, class_count)
            if builder.options["reduction"] == "mean":
                divisor = _build_index_divisor(builder, symbols, index_inputs, target_count)
            target_weight = divisor.normalize_weight(_TARGET_WEIGHT if "weight" in symbols else ONE)
        elif builder.options["reduction"] == "mean":
            logits = builder.operands["logits"]
            batch_axes = logits.spec.spanned_axes.difference(builder.row_axes)
            divisor = MeanDivisor.from_count(builder.count_elements(logits, batch_axes))

        target = ClassTarget(symbols["target"], divisor.normalize_weight(symbols.get("weight", ONE)), target_weight)
        z_loss = symbols["z_loss"]
        if "z_loss" in builder.operands:
            z_loss = divisor.normalize_weight(z_loss)
        loss = self.function(
            symbols["logits"], target, symbols.get("where"), symbols["label_smoothing"], z_loss, symbols.get("softcap")
        )
        if has_class_indices:
            loss = where(_CLASS_INDEX != _IGNORE_INDEX, loss, 0)
        inputs = builder.get_kernel_inputs(symbols) | index_inputs | divisor.inputs
        return inputs, divisor.zero_if_empty(loss)

    def vjp_and_value(self, builder: CallBuilder) -> tuple[ResultSpec, ...]:
        """Return the gradient, in the dtype of `logits`, and each row's loss, in at least float32.

        `grad` has one element per row.
        """
        inputs, loss = self.build_loss_term(builder)
        logits = next(symbol for symbol in inputs if symbol.detail.name == "logits")
        grad = next(symbol for symbol in inputs if symbol.detail.name == "grad")
        logits_spec = inputs[logits].spec
        (gradient,) = pullback([loss], [grad], [logits], [False])
        outputs = [(gradient, logits_spec), (loss, logits_spec.reduce_axes(builder.row_axes, keepdims=False))]
        results = builder.add_kernel(
            inputs, outputs, per_row=[False, True], dtype=logits_spec.dtype, widened_outputs=[1]
        )
        return tuple(map(ResultSpec.from_value, results))

    def _validate_and_align_operands(self, builder: CallBuilder) -> tuple[Placeholder, bool]:
        """Check the shapes, and align `target` and `weight` with the logits.

        Return the class count, and whether `target` holds class indices instead of probabilities.
        """
        logits_spec = builder.operands["logits"].spec
        target_spec = builder.operands["target"].spec
        logits_shape = builder.get_example_shape("logits")
        if target_spec.dtype is None or dtypes.get_kind(target_spec.dtype) == "b":
            raise TypeError("target must hold class indices (integers) or probabilities (floats), got booleans")
        for name in builder.operands.keys() & {"where", *_PER_ROW_PARAMETERS}:
            max_spec = logits_spec if name == "where" else logits_spec.reduce_axes(builder.row_axes)
            builder.check_broadcastable(name, "logits", max_spec, max_spec.resolve_shape(logits_shape))

        aligned_names = ["target"]
        if "weight" in builder.operands and builder.operands["weight"].spec.dtype is not None:
            aligned_names.append("weight")
        class_dimension = len(logits_shape) + builder.row_axes[0]
        is_float_target = dtypes.get_kind(target_spec.dtype) == "f"
        count_classes = partial(_check_shapes_and_count_classes, class_dimension, is_float_target)
        checked_names = ["logits", *aligned_names]
        # Check this call's shapes immediately too, because the rest of the preparation assumes that they are valid.
        count_classes(*(cast(Array, builder.example_operands[name]) for name in checked_names))
        class_count = builder.add_step(count_classes, *(builder.operands[name] for name in checked_names))

        has_class_indices = len(target_spec.axes) < len(logits_spec.axes)
        for name in aligned_names:
            self.align_operand(builder, name, is_float=not has_class_indices)
        return class_count, has_class_indices


def _prepare_class_indices(builder: CallBuilder, class_count: Placeholder) -> tuple[KernelInputs, Placeholder | None]:
    """Check the class indices and gather their weights.

    Return the additional kernel inputs, and the number of targets that are not ignored if the check computes it.
    """
    ignore_index = builder.options["ignore_index"]
    if not hasattr(ignore_index, "__index__"):
        raise TypeError(f"ignore_index must be an int, got {ignore_index!r}")
    inputs = {_IGNORE_INDEX: builder.add_constant(float(operator.index(ignore_index))), _CLASS_COUNT: class_count}

    target_count = None
    if builder.adapter.can_check(["target"]):
        values = {"target": builder.operands["target"], "ignore_index": inputs[_IGNORE_INDEX], "classes": class_count}
        target_count = builder.add_check(ClassIndices(), values, count_where=lambda index, ignored, _: index != ignored)
    else:
        builder.unchecked_indices.append((ClassIndices(), (_CLASS_INDEX, _IGNORE_INDEX, _CLASS_COUNT)))

    weight = builder.operands.get("weight")
    if weight is not None:
        if weight.spec.dtype is not None:
            target = builder.operands["target"]
            gather_weights = partial(_gather_class_weights, builder.adapter.xp)
            gathered_spec = target.spec._replace(dtype=weight.spec.dtype)
            weight = builder.add_step(gather_weights, target, weight, result_spec=gathered_spec)
        inputs[_TARGET_WEIGHT] = weight
    return inputs, target_count


def _build_index_divisor(
    builder: CallBuilder, symbols: Symbols, index_inputs: KernelInputs, target_count: Placeholder | None
) -> MeanDivisor:
    """Return the divisor of a mean over class indices: the total weight of the targets that are not ignored."""
    if target_count is not None and _TARGET_WEIGHT not in index_inputs:
        return MeanDivisor.from_count(target_count)
    # This kernel sums over the targets, so its variables are per element instead of per row.
    class_index = make_variable("target", "helper")
    weight = make_variable("weight", "helper")
    inputs = {
        class_index: builder.operands["target"],
        weight: index_inputs.get(_TARGET_WEIGHT) or builder.add_constant(1.0),
        _IGNORE_INDEX: index_inputs[_IGNORE_INDEX],
    }
    dtype = builder.get_result_dtype(builder.get_kernel_inputs(symbols))
    counted_weight = where(class_index != _IGNORE_INDEX, weight, 0)
    return MeanDivisor.from_weights(builder, inputs, counted_weight, builder.add_constant(1.0), dtype)


def _check_shapes_and_count_classes(
    class_dimension: int, is_float_target: bool, logits: Array, target: Array, weight: Array | None = None
) -> float:
    shape = tuple(logits.shape)
    batch_shape = shape[:class_dimension] + shape[class_dimension + 1 :]
    if target.shape != (shape if is_float_target else batch_shape):
        is_empty_batch = target.shape == batch_shape and 0 in batch_shape  # an empty list is converted to floats
        if not is_empty_batch:
            raise ValueError(
                f"target has shape {get_shape(target)} and dtype {target.dtype}: for logits of shape {shape}, class "
                f"indices are integers of shape {batch_shape}, and probabilities are floats of shape {shape}"
            )
    class_count = shape[class_dimension]
    if weight is not None and weight.shape != (class_count,):
        raise ValueError(
            f"weight must have one element for each of {class_count} classes, got shape {get_shape(weight)}"
        )
    return class_count * 1.0  # float() would specialize a symbolic size


def _gather_class_weights(xp: ModuleType, target: Array, weight: Array) -> Array:
    """Return `weight[target]`. An out-of-range index reads `weight[0]`; another step rejects or ignores it."""
    if not weight.shape[0]:
        return xp.zeros_like(target, dtype=weight.dtype)
    indices = xp.astype(target, xp.int64)
    is_in_range = (indices >= 0) & (indices < weight.shape[0])
    indices = indices * xp.astype(is_in_range, xp.int64)
    if indices.ndim == 1:
        return xp.take(weight, indices)
    return xp.reshape(xp.take(weight, xp.reshape(indices, (-1,))), indices.shape)
