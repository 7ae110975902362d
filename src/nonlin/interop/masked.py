"""Masked arrays: an element that is masked in any operand acts as `where=False`, and is masked in the result."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from nonlin.kernels import dtypes
from nonlin.kernels.operand_spec import Axes, OperandSpec
from nonlin.kernels.results import as_tuple
from nonlin.operations.call_builder import ResultSpec
from nonlin.operations.calls import Call, CallResult, CallRunner
from nonlin.operations.operation import Operation

type _Mask = NDArray[np.bool]  # or a Dask array of these


def apply(call: Call, run: CallRunner) -> CallResult:
    for name, value in call.operands.items():
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"{name} is a {type(value).__name__}, which has no mask; fill the masked arrays first")
    out = call.out
    if out is None:
        return run_with_masks(call, run, np)
    if not isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"out must be a masked array to store the result's mask, got {type(out).__name__}")
    result = run_with_masks(call._replace(out=out.data), run, np)
    out.mask = np.ma.getmask(as_tuple(result.value)[0])
    return result.with_out(out)


def is_masked(value: object) -> bool:
    """Return whether `value` is a masked array, or a Dask array with masked blocks."""
    return isinstance(getattr(value, "_meta", value), np.ma.MaskedArray)


def run_with_masks(call: Call, run: CallRunner, xp: ModuleType) -> CallResult:
    """Run a call that has masked operands. `xp` is `numpy` or `dask.array`."""
    main_input = call.main_input
    row_axes = call.get_row_axes(np.ndim(main_input))
    masks = {name: xp.ma.getmaskarray(value) for name, value in call.operands.items() if is_masked(value)}
    call = call.with_operands(**{name: _remove_mask(call, name, xp.ma) for name in masks})
    masks.pop("where", None)

    aligned_masks, ignored_rows = _align_masks(call, masks, row_axes)
    where = call.operands.get("where", True)
    if not hasattr(where, "dtype"):
        where = np.asarray(where)
    try:
        excluded = reduce(xp.logical_or, aligned_masks, np.False_)
        has_new_where = aligned_masks and where.dtype == bool
        masked_call = call.with_operands(where=~excluded & where) if has_new_where else call
    except ValueError:
        run(call._replace(out=None))  # This raises an error that names the operands whose shapes do not broadcast.
        raise
    result = run(masked_call)

    per_row_names = ("target", "grad", "weight") if row_axes else ()
    operand_shapes = [np.shape(value) for name, value in call.broadcast_operands.items() if name not in per_row_names]
    shape = np.broadcast_shapes(np.shape(excluded), *operand_shapes)
    combined_mask = xp.broadcast_to(xp.logical_or(excluded, False if ignored_rows is None else ignored_rows), shape)
    # Reading `fill_value` sets it, so it is read from a view.
    fill_value = main_input.view().fill_value if type(main_input) is np.ma.MaskedArray else None
    is_loss = call.operation.kind == "loss"

    def attach_mask(array: np.ndarray, result_spec: ResultSpec) -> np.ndarray:
        if is_loss and not result_spec.axes and shape:  # a reduced loss
            return array
        mask: _Mask | bool
        if result_spec.operand and array.shape != shape:  # the gradient of a broadcast operand
            mask = masks.get(result_spec.operand, False)
        elif is_loss and array.shape != shape:  # one loss per row
            mask = False if ignored_rows is None else masks["target"]
        elif call.method == "jacobian":
            mask = _build_jacobian_mask(xp, combined_mask, result_spec.axes)
        else:
            mask = _reduce_mask(combined_mask, result_spec.axes)
        # NumPy's default fill value overflows float16, so it is passed on only to the same dtype.
        has_same_dtype = getattr(fill_value, "dtype", "O") == array.dtype
        full_mask = xp.broadcast_to(mask, array.shape).copy()
        return xp.ma.masked_array(array, full_mask, fill_value=fill_value if has_same_dtype else None)

    return result.wrap_arrays(attach_mask)


def _align_masks(call: Call, masks: Mapping[str, _Mask], row_axes: Axes) -> tuple[list[_Mask], _Mask | None]:
    """Return the masks reshaped to broadcast against the input, and separately the mask of any class indices.

    A masked class index acts as `ignore_index`: it masks its row in the result, but removes no class from the row.
    """
    aligned_masks = []
    ignored_rows = None
    for name, mask in masks.items():
        is_float = dtypes.get_kind(call.operands[name].dtype) == "f"
        axes = call.operation.get_operand_axes(name, is_float, call.options, row_axes, mask.ndim + len(row_axes))
        aligned_mask = OperandSpec(axes=axes[-mask.ndim :] if mask.ndim else ()).align_array(mask)
        if name == "target" and call.operation.is_per_row(name, is_float):
            ignored_rows = aligned_mask
        else:
            aligned_masks.append(aligned_mask)
    return aligned_masks, ignored_rows


def _remove_mask(call: Call, name: str, ma: ModuleType) -> np.ndarray:
    """Return the data of operand `name`. If its values are validated, masked elements are replaced by valid ones."""
    value = call.operands[name]
    data = ma.getdata(value)
    is_validated = name in ("where", "target") or name in call.operation.defaults
    if data.dtype.kind not in "fiubV" or not is_validated:
        return data
    has_classes = "ignore_index" in call.options
    if name == "target" and has_classes and data.dtype.kind in "iu":
        return np.where(ma.getmaskarray(value), call.options["ignore_index"], data.astype(np.int64))
    if name in ("where", "target"):
        return ma.filled(value, 0)
    if has_classes:  # A class weight or another parameter cannot be omitted. NaN makes validation reject it by name.
        return np.where(ma.getmaskarray(value), math.nan, data)
    return ma.filled(value, _choose_valid_value(call.operation, name, data.dtype))


def _choose_valid_value(operation: Operation, name: str, dtype: dtypes.DType) -> float:
    """Return a value of parameter `name` that is in its domain, whatever the other parameters are."""
    for condition in operation.domain:
        if name in condition.names and len(condition.names) > 1:
            is_lower_bound = (name == condition.left) == condition.relation.startswith("<")
            if dtype.kind in "fV":
                return -math.inf if is_lower_bound else math.inf
            return np.ma.maximum_fill_value(dtype) if is_lower_bound else np.ma.minimum_fill_value(dtype)
    default = operation.defaults[name]
    return default if type(default) is float else 1


def _reduce_mask(mask: _Mask, result_axes: Sequence[Axes]) -> _Mask:
    """Return the mask of a result. A reduced row is masked if all its elements are."""
    reduced_axes = tuple(axis for axis in range(-mask.ndim, 0) if (axis,) not in result_axes)
    if not reduced_axes:
        return mask
    if len(result_axes) == mask.ndim:
        return mask.all(axis=reduced_axes, keepdims=True)
    return mask.all(axis=reduced_axes)


def _build_jacobian_mask(xp: ModuleType, mask: _Mask, result_axes: Sequence[Axes]) -> _Mask:
    """Return the mask of a Jacobian, whose element is masked if its input or its output is."""
    row_axes = result_axes[-1]
    row_ndim = len(row_axes)
    rows_last = xp.moveaxis(mask, row_axes, tuple(range(-row_ndim, 0)))
    flat = xp.reshape(rows_last, (*rows_last.shape[:-row_ndim], math.prod(rows_last.shape[-row_ndim:])))
    if len(result_axes) == flat.ndim:
        return flat
    input_mask = flat[..., None, :]
    return input_mask | flat[..., None] if result_axes[-2] else input_mask
