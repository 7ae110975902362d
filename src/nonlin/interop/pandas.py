"""pandas objects. Labels are aligned and preserved, and a missing value of a nullable dtype is a masked element."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype

from nonlin.formatting import format_names
from nonlin.kernels import dtypes
from nonlin.kernels.dtypes import DType
from nonlin.kernels.operand_spec import Axes
from nonlin.kernels.results import as_tuple
from nonlin.operations.call_builder import ResultSpec
from nonlin.operations.calls import Call, CallResult, CallRunner

if TYPE_CHECKING:
    from pandas.api.typing import Expression

# `isinstance` rejects the alias of a type statement.
Labeled: TypeAlias = pd.DataFrame | pd.Series  # noqa: UP040
PandasArray: TypeAlias = Labeled | pd.Index | ExtensionArray  # noqa: UP040
type ColumnDType = DType | ExtensionDtype

_AXIS_NUMBERS = {"index": 0, "rows": 0, "columns": 1}
_HAS_PANDAS_3 = hasattr(pd, "col")
_EXPRESSION_TYPE = type(pd.col("")) if _HAS_PANDAS_3 else ()
_MAX_LABELS_IN_MESSAGE = 6


def apply(call: Call, run: CallRunner) -> CallResult:
    if expressions := {name: value for name, value in call.operands.items() if isinstance(value, _EXPRESSION_TYPE)}:
        return CallResult(_defer_call(call, run, expressions))
    axis = call.options.get("axis")
    if isinstance(axis, str):
        call = call._replace(options=call.options | {"axis": _AXIS_NUMBERS.get(axis, axis)})
    array = _get_backing_array(call.main_input)
    if array is not None and isinstance(y := call.try_unwrapped_call(array), np.ndarray):
        return CallResult(_copy_metadata(call.main_input, _build_labeled(y, call.main_input.axes, None)))

    aligned = _AlignedCall(call)
    if isinstance(call.out, np.ndarray):
        return CallResult(run(aligned.array_call).value)
    result = run(aligned.array_call._replace(out=None)).wrap_arrays(aligned.wrap_result)
    if call.out is None:
        return result
    _assign_to_out(as_tuple(result.value)[0], call.out)
    return result.with_out(call.out)


def _defer_call(call: Call, run: CallRunner, expressions: dict[str, Expression]) -> Expression:
    """Return a `pd.col` expression that makes the call when pandas evaluates it against a DataFrame."""
    if call.out is not None:
        raise TypeError(f"out cannot be used when {next(iter(expressions))} is a pd.col expression")

    def evaluate(*values: object) -> object:
        return run(call.with_operands(**dict(zip(expressions, values, strict=True)))).value

    evaluate.__name__ = call.operation.name if call.method == "value" else f"{call.operation.name}.{call.method}"
    # The ufunc protocol is the only public way to defer a function of several expressions.
    return next(iter(expressions.values())).__array_ufunc__(evaluate, "__call__", *expressions.values())


class _AlignedCall:
    """A call whose pandas operands are converted to arrays in a common label order, with the labels of each axis."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.column_dtypes = {
            name: _get_column_dtypes(name, value)
            for name, value in call.operands.items()
            if isinstance(value, PandasArray)
        }
        self.row_axes = call.get_row_axes(np.ndim(call.main_input))
        self.ndim = max(map(np.ndim, call.broadcast_operands.values()))
        all_dtypes = (dtype for operand_dtypes in self.column_dtypes.values() for dtype in operand_dtypes)
        self.nullable_dtype = next(filter(_is_nullable, all_dtypes), None)
        self.labels: dict[int, pd.Index] = {}  # by axis; filled by `_align_labels`
        arrays = {name: self._convert_operand(name, value) for name, value in call.operands.items()}
        self.array_call = call._replace(operands=arrays)

    def _convert_operand(self, name: str, value: object) -> object:
        if name in self.column_dtypes:
            if isinstance(value, Labeled) and name not in self.call.operation.vectors:
                value = self._align_labels(name, value)
            return _to_numpy(value, self.column_dtypes[name])
        if type(value).__module__.startswith("pandas"):
            raise TypeError(f"{name} must hold real numbers, not {value!r}")
        return value

    def _align_labels(self, name: str, operand: Labeled) -> Labeled:
        """Return `operand` in the order of `self.labels`, to which it adds its labels for the axes that have none."""
        operation = self.call.operation
        is_float = any(dtype.kind == "f" for dtype in self.column_dtypes[name])
        axes = operation.get_operand_axes(name, is_float, self.call.options, self.row_axes, self.ndim)
        reduced_axes = self.row_axes if operation.is_per_row(name, is_float) else ()
        for dimension, (axis, labels) in enumerate(zip(axes[-operand.ndim :], operand.axes, strict=False)):
            if axis in reduced_axes:
                continue
            expected = self.labels.setdefault(axis, labels)
            if expected is labels or expected.equals(labels):
                continue
            order = _find_permutation(labels, expected)
            if order is None:
                raise ValueError(
                    f"{name} has the labels {_format_labels(labels)}, but the other arguments have "
                    f"{_format_labels(expected)}; align them first, or pass {name}.to_numpy() to match by position"
                )
            operand = operand.take(order, axis=dimension)
        return operand

    def wrap_result(self, array: object, result_spec: ResultSpec) -> object:
        """Return a Series or a DataFrame if every axis of `array` has labels, and otherwise `array` itself."""
        if not isinstance(array, np.ndarray):
            return array
        if not array.ndim:
            return pd.NA if np.ma.is_masked(array) else array[()]
        source = self.call.operands.get(result_spec.operand) if result_spec.operand else self.call.main_input
        if array.ndim == 1 and not self.labels and isinstance(source, PandasArray):
            column = _build_column(array, self.nullable_dtype)
            return pd.Index(column, name=source.name) if isinstance(source, pd.Index) else pd.array(column, copy=False)
        indexes = [_build_index(self.labels, axes) for axes in result_spec.axes[-array.ndim :]]
        label_counts = tuple(None if index is None else len(index) for index in indexes)
        if array.ndim > 2 or label_counts != array.shape:
            return array
        result = _build_labeled(array, indexes, self.nullable_dtype)
        if self.call.operation.kind in ("elementwise", "gated") and self.call.method != "jacobian":
            result = self._restore_column_dtypes(result)
        return _copy_metadata(source, result) if isinstance(source, Labeled) else result

    def _restore_column_dtypes(self, result: Labeled) -> Labeled:
        """Give each float column its input's dtype, if all the array operands are DataFrames with equal dtypes."""
        if result.ndim < 2 or all(len(operand_dtypes) < 2 for operand_dtypes in self.column_dtypes.values()):
            return result
        frames = [value for value in self.call.operands.values() if np.ndim(value)]
        if not all(isinstance(frame, pd.DataFrame) and frame.dtypes.equals(frames[0].dtypes) for frame in frames):
            return result
        dtypes_by_position = {}
        for position, dtype in enumerate(frames[0].dtypes):
            if dtype.kind == "f":
                dtypes_by_position[position] = dtype
            elif not _is_nullable(dtype):
                dtypes_by_position[position] = dtypes.FLOAT64
        numbered = result.set_axis(range(result.shape[1]), axis=1)  # Column labels may repeat.
        with np.errstate(over="ignore"):
            return numbered.astype(dtypes_by_position).set_axis(result.columns, axis=1)


def _find_permutation(labels: pd.Index, expected: pd.Index) -> np.ndarray | None:
    """Return the positions in `labels` of the `expected` labels, or None if they do not correspond one to one."""
    if len(labels) != len(expected) or not labels.is_unique or not expected.is_unique:
        return None
    order = labels.get_indexer(expected)
    return None if order.min() < 0 else order


def _format_labels(labels: pd.Index) -> str:
    names = [repr(label) for label in labels[:_MAX_LABELS_IN_MESSAGE].tolist()]
    omitted_count = len(labels) - len(names)
    suffix = f" and {omitted_count} more" if omitted_count else ""
    return f"[{format_names(names)}{suffix}]"


def _copy_metadata(source: Labeled, result: Labeled) -> Labeled:
    if source.attrs:
        result.attrs = copy.deepcopy(source.attrs)
    if source.ndim == result.ndim == 1 and source.name is not None:
        result.name = source.name
    return result


def _get_backing_array(value: object) -> np.ndarray | None:
    """Return the single numeric NumPy array that backs `value`, or None. Reading `DataFrame.dtypes` is far slower."""
    if isinstance(value, pd.Series):
        has_single_array = isinstance(value.dtype, np.dtype)
    elif isinstance(value, pd.DataFrame):
        has_single_array = getattr(value, "_can_fast_transpose", False)
    else:
        return None
    if not has_single_array:
        return None
    array = value.values
    return array if array.dtype.kind in "fiub" else None


def _is_nullable(dtype: ColumnDType) -> bool:
    return getattr(dtype, "na_value", None) is pd.NA


def _to_numpy_dtype(dtype: ColumnDType) -> DType:
    """Nullable and Arrow dtypes have `numpy_dtype`, and sparse dtypes have `subtype`."""
    return getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))


def _get_column_dtypes(name: str, value: PandasArray) -> list[ColumnDType]:
    """Return the distinct dtypes of the columns, and raise TypeError if one is not numeric."""
    if (array := _get_backing_array(value)) is not None:
        return [array.dtype]
    column_dtypes = value.dtypes.tolist() if isinstance(value, pd.DataFrame) else [value.dtype]
    distinct_dtypes = list(dict.fromkeys(column_dtypes))
    for dtype in distinct_dtypes:
        if dtype.kind not in "fiub":
            column_name = f"{name}[{value.columns[column_dtypes.index(dtype)]!r}]" if value.ndim == 2 else name
            raise TypeError(f"{column_name} must hold real numbers, not {dtype}")
    return distinct_dtypes


def _to_numpy(value: PandasArray, column_dtypes: Sequence[ColumnDType]) -> np.ndarray:
    """Return a NumPy array, masked if values are missing. It is a view if pandas stores the values in one array."""
    if (array := _get_backing_array(value)) is not None:
        return array
    dtype = reduce(np.promote_types, map(_to_numpy_dtype, column_dtypes)) if column_dtypes else dtypes.FLOAT64
    has_non_float_column = any(column_dtype.kind != "f" for column_dtype in column_dtypes)
    if len(column_dtypes) > 1 and dtype.kind == "f" and has_non_float_column:
        dtype = dtypes.FLOAT64
    if not any(map(_is_nullable, column_dtypes)):
        return value.to_numpy(dtype)
    if value.ndim == 1:
        data, is_missing = _split_data_and_mask(getattr(value, "array", value), dtype)
    else:
        columns = [_split_data_and_mask(column.array, dtype) for _, column in value.items()]
        data = np.stack([column_data for column_data, _ in columns]).T
        is_missing = np.stack([column_mask for _, column_mask in columns]).T
    return np.ma.masked_array(data, is_missing) if is_missing.any() else data


def _split_data_and_mask(column: ExtensionArray, dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of `column` and a mask of the missing ones. NaN in a non-nullable column is not missing."""
    if not _is_nullable(column.dtype):
        return column.to_numpy(dtype), np.zeros(len(column), bool)
    data = getattr(column, "_data", None)
    if isinstance(data, np.ndarray):  # The public `to_numpy` would copy this array and fill it.
        return data.astype(dtype, copy=False), column.isna()
    return column.to_numpy(dtype, na_value=dtype.type(0)), column.isna()


def _build_index(labels: Mapping[int, pd.Index], axes: Axes) -> pd.Index | None:
    """Return the index of a result dimension that flattens `axes`, or None if one of them has no labels."""
    if not all(axis in labels for axis in axes):
        return None
    if len(axes) > 1:
        return pd.MultiIndex.from_product([labels[axis].to_flat_index() for axis in axes])
    return labels[axes[0]] if axes else pd.RangeIndex(1)


def _build_column(values: np.ndarray, nullable_dtype: ColumnDType | None) -> np.ndarray | ExtensionArray:
    if nullable_dtype is None and not np.ma.isMaskedArray(values):
        return values
    data = np.ascontiguousarray(np.ma.getdata(values), np.promote_types(values.dtype, np.float32))
    is_missing = np.ascontiguousarray(np.ma.getmaskarray(values))
    if _HAS_PANDAS_3 and not pd.get_option("future.distinguish_nan_and_na"):
        is_missing = is_missing | np.isnan(data)
    column = pd.arrays.FloatingArray(data, is_missing)
    return column.astype(f"{data.dtype}[pyarrow]") if isinstance(nullable_dtype, pd.ArrowDtype) else column


def _build_labeled(array: np.ndarray, indexes: Sequence[pd.Index], nullable_dtype: ColumnDType | None) -> Labeled:
    if array.ndim == 1:
        return pd.Series(_build_column(array, nullable_dtype), indexes[0], copy=False)
    if nullable_dtype is None and not np.ma.isMaskedArray(array):
        return pd.DataFrame(array, *indexes, copy=False)
    columns = {position: _build_column(values, nullable_dtype) for position, values in enumerate(array.T)}
    frame = pd.DataFrame(columns, indexes[0], copy=False)
    frame.columns = indexes[1]
    return frame


def _assign_to_out(result: object, out: object) -> None:
    """Assign through `iloc`: with copy-on-write, `out` may share its memory, so a kernel must not write to it."""
    if not isinstance(out, Labeled) or not isinstance(result, Labeled) or out.ndim != result.ndim:
        raise TypeError(f"out must be a {type(result).__name__} or a NumPy array, got {type(out).__name__}")
    if not all(map(pd.Index.equals, out.axes, result.axes)):
        raise ValueError("out must have the result's labels, in the same order")
    if np.any(out.dtypes != result.dtypes):
        out_dtypes = _get_column_dtypes("out", out)
        raise TypeError(f"out has dtypes {out_dtypes}, but the result has {_get_column_dtypes('the result', result)}")
    out.iloc[:] = result
