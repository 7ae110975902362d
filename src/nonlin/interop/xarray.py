"""xarray objects. Dimensions are matched by name and elements by coordinate, for any underlying array type."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from nonlin.array_types import Array
from nonlin.formatting import format_names
from nonlin.interop.numpy import NUMPY
from nonlin.kernels.operand_spec import get_shape
from nonlin.operations.call_builder import ResultSpec
from nonlin.operations.calls import Call, CallResult, CallRunner
from nonlin.operations.prepared_calls import prepare_call

NamedArray: TypeAlias = xr.DataArray | xr.Variable  # noqa: UP040 (isinstance rejects the alias of a type statement)
type Dims = tuple[Hashable, ...]


def apply(call: Call, run: CallRunner) -> CallResult:
    if type(call.main_input) is xr.DataArray and (y := call.try_unwrapped_call(call.main_input.data)) is not None:
        return CallResult(_wrap_like(call.main_input, y))
    for name, value in call.operands.items():
        if isinstance(value, xr.Dataset):
            return CallResult(_run_on_datasets(call, run))
        if isinstance(value, pd.Series | pd.DataFrame | xr.DataTree) or hasattr(type(value), "map_partitions"):
            raise TypeError(f"{name} is a {type(value).__name__}, whose labels xarray cannot match; pass a DataArray")
    named = {name: value for name, value in call.operands.items() if isinstance(value, NamedArray)}
    input_name = call.operation.data[0]
    if input_name not in named:
        dims = _infer_dims(np.ndim(call.main_input), named)
        if dims is not None:
            named = {input_name: xr.Variable(dims, call.main_input), **named}
        elif sum(value.ndim > 0 for value in named.values()) > 1:
            raise TypeError(
                f"{input_name} has no dimension names to match with those of {format_names(list(named))}; "
                "pass a DataArray"
            )
        else:
            return CallResult(run(call.with_operands(**{name: value.data for name, value in named.items()})).value)
    return CallResult(_AlignedCall(call, named).compute_result(run))


def _infer_dims(ndim: int, named: Mapping[str, NamedArray]) -> Dims | None:
    """Return the dimensions for an unlabeled input: those of the first operand with the same `ndim`, if any."""
    if ndim == 0:
        return ()
    return next((value.dims for value in named.values() if value.ndim == ndim), None)


def _wrap_like(source: NamedArray, array: object) -> NamedArray:
    wrapped = source.copy(deep=False, data=array)  # type: ignore[arg-type]
    wrapped.encoding = {}  # A file's scale and dtype suit the range of the input, not of the result.
    return wrapped


def _run_on_datasets(call: Call, run: CallRunner) -> xr.Dataset | tuple[xr.Dataset, ...]:
    datasets = {name: value for name, value in call.operands.items() if isinstance(value, xr.Dataset)}
    sources = list(datasets.values())
    if call.out is not None:
        raise TypeError("out cannot be used with a Dataset; call the function on each of its variables")
    if any(set(source) != set(sources[0]) for source in sources):
        raise ValueError(f"the Datasets must have the same variables, got {[list(source) for source in sources]}")
    results = {}
    for key in sources[0]:
        variables = {name: dataset[key] for name, dataset in datasets.items()}
        results[key] = run(call.with_operands(**variables)).value
    has_several_outputs = any(type(result) is tuple for result in results.values())
    if not has_several_outputs:
        return _build_dataset(results, sources)
    outputs = zip(*results.values(), strict=True)
    return tuple(_build_dataset(dict(zip(results, output, strict=True)), sources) for output in outputs)


def _build_dataset(variables: Mapping[Hashable, object], sources: Sequence[xr.Dataset]) -> xr.Dataset:
    """Restore the sources' coordinates that no variable carries, except those along a reduced dimension."""
    result = xr.Dataset(variables, attrs=sources[0].attrs)
    for source in sources:
        used_dims = {dim for variable in source.data_vars.values() for dim in variable.dims}
        reduced_dims = [dim for dim in used_dims if result.sizes.get(dim) != source.sizes[dim]]
        coordinates = source.coords.to_dataset().drop_dims(reduced_dims, errors="ignore")
        if coordinates.coords.keys() - result.coords.keys():
            result = result.merge(coordinates, compat="override", join="left", combine_attrs="override")
    return result


class _AlignedCall:
    """A call whose operands share one order of dimensions. The input's come last, where unlabeled arrays broadcast."""

    def __init__(self, call: Call, named: dict[str, NamedArray]) -> None:
        input_dims = next(iter(named.values())).dims
        if "axis" in call.options:
            call = call._replace(options=call.options | {"axis": _resolve_dim_names(call.options["axis"], input_dims)})
        self.call = call
        self.row_axes = call.get_row_axes(len(input_dims))
        if call.options.get("keepdims") and "grad" in named:
            row_dims = [input_dims[axis] for axis in self.row_axes]
            named["grad"] = named["grad"].isel({dim: 0 for dim in row_dims if named["grad"].sizes.get(dim) == 1})
        self.named = _align_coordinates(named)
        self.sizes = {dim: size for value in self.named.values() for dim, size in value.sizes.items()}
        self.dims = (*(dim for dim in self.sizes if dim not in input_dims), *input_dims)

    def compute_result(self, run: CallRunner) -> object:
        arrays = {name: self._unwrap_operand(name, value) for name, value in self.named.items()}
        call = self.call.with_operands(**arrays)
        if self.row_axes:
            call = call._replace(options=call.options | {"axis": self.row_axes})
        self._check_unlabeled_shapes(call)
        if call.out is None:
            return run(call).wrap_arrays(self._wrap_result).value
        if isinstance(call.out, NamedArray):
            return self._run_with_out(call, run, call.out)
        return run(call).value

    def _check_unlabeled_shapes(self, call: Call) -> None:
        """Raise ValueError if broadcasting an unlabeled operand would add a dimension or lengthen one."""
        shape = tuple(self.sizes[dim] for dim in self.dims)
        per_row_names = {"target", "grad", "weight"} if self.row_axes else set()
        for name in call.broadcast_operands.keys() - self.named.keys() - per_row_names:
            operand_shape = np.shape(call.operands[name])
            length_pairs = zip(reversed(shape), reversed(operand_shape), strict=False)
            if len(operand_shape) > len(shape) or any(length == 1 and other > 1 for length, other in length_pairs):
                raise ValueError(
                    f"{name} of shape {operand_shape} would enlarge the dimensions {self.sizes}; pass it as a DataArray"
                )

    def _run_with_out(self, call: Call, run: CallRunner, out: NamedArray) -> object:
        # `out` must be transposed to the result's dimensions. Preparing the call on placeholder arrays gives those.
        placeholders = {name: _make_placeholder(value) for name, value in call.operands.items()}
        prepared = prepare_call(NUMPY, call._replace(out=None).with_operands(**placeholders))
        dims = self._get_result_dims(prepared.results[0])
        view = self._unwrap_out(out, dims)
        result = run(call._replace(out=view))
        if not isinstance(view, np.ndarray):  # A Dask view receives a new graph, which `out` does not share.
            out.data = xr.Variable(dims, view).transpose(*out.dims).data
        return result.wrap_arrays(self._wrap_result).with_out(out).value

    def _unwrap_operand(self, name: str, value: NamedArray) -> Array:
        """Return the data of `value` in the common order, with length 1 for each dimension that it lacks."""
        is_float = value.dtype.kind in "fV"
        axes = self.call.operation.get_operand_axes(name, is_float, self.call.options, self.row_axes, len(self.dims))
        dims = tuple(self.dims[axis] for axis in axes)
        if value.dims == dims or not value.dims:
            return value.data
        if not set(value.dims) <= set(dims):
            raise ValueError(f"{name} has the dimensions {value.dims}, but can only vary along {dims}")
        variable = value.variable if isinstance(value, xr.DataArray) else value
        data = variable.transpose(*(dim for dim in dims if dim in value.dims)).data
        return data[tuple(slice(None) if dim in value.dims else None for dim in dims)]

    def _unwrap_out(self, out: NamedArray, dims: Dims) -> Array:
        if set(out.dims) != set(dims):
            raise ValueError(f"out has the dimensions {out.dims}, but the result has {dims}")
        out_indexes = getattr(out, "indexes", {})
        for value in self.named.values():
            for key, index in getattr(value, "indexes", {}).items():
                if key in out_indexes and not index.equals(out_indexes[key]):
                    raise ValueError(f"out must have the result's coordinates, in the same order, but {key!r} differs")
        if not out.chunks:
            out.load()
        return out.transpose(*dims).data

    def _get_result_dims(self, result_spec: ResultSpec) -> Dims:
        """A Jacobian's last dimension is named after the input's row dimensions, plus "_input" if that is taken."""
        if self.call.method != "jacobian":
            reduced_axes = iter(self.row_axes)  # With `keepdims`, a reduced dimension has no axes.
            return tuple(self.dims[axes[0] if axes else next(reduced_axes)] for axes in result_spec.axes)
        row_dims = [self.dims[axis] for axis in result_spec.axes[-1]]
        row_name = row_dims[0] if len(row_dims) == 1 else "_".join(map(str, row_dims))
        leading_dims = tuple(self.dims[axes[0]] if len(axes) == 1 else row_name for axes in result_spec.axes[:-1])
        last_dim = f"{row_name}_input" if row_name in leading_dims else row_name
        return *leading_dims, last_dim

    def _wrap_result(self, array: Array, result_spec: ResultSpec) -> Array | NamedArray:
        dims = self._get_result_dims(result_spec)
        operand_name = result_spec.operand  # if the result is an operand's gradient
        source = next(iter(self.named.values()))
        if operand_name and operand_name in self.named:
            source = self.named[operand_name]
            if source.dims != dims:  # Drop the dimensions that `_unwrap_operand` inserted.
                if source.dims:
                    array = array[tuple(slice(None) if dim in source.dims else 0 for dim in dims)]
                dims = tuple(dim for dim in dims if dim in source.dims)
        elif operand_name and get_shape(array) != tuple(map(self.sizes.get, dims)):
            return array  # the gradient of an unlabeled parameter
        if dims == source.dims and array.shape == source.shape and (len(self.named) == 1 or operand_name):
            return _wrap_like(source, array)

        wrapped: NamedArray = xr.Variable(dims, array, source.attrs)
        if data_arrays := [value for value in self.named.values() if isinstance(value, xr.DataArray)]:
            coordinates = self._merge_coordinates(data_arrays, dims, result_spec)
            wrapped = xr.DataArray(wrapped, coordinates, name=getattr(source, "name", None))
        if self.call.method == "jacobian" or dims == source.dims:
            return wrapped
        return wrapped.transpose(*(dim for dim in source.dims if dim in dims), ...)

    def _merge_coordinates(self, arrays: Sequence[xr.DataArray], dims: Dims, result_spec: ResultSpec) -> xr.Coordinates:
        """Return the coordinates of `arrays` along the result's unreduced `dims`. Earlier arrays take precedence."""
        unreduced_dims = {self.dims[axes[0]] for axes in result_spec.axes if len(axes) == 1} & set(dims)
        variables: dict[Hashable, xr.Variable] = {}
        indexes: dict[Hashable, xr.Index] = {}
        for array in arrays:
            for key, variable in array.coords.variables.items():
                if key not in variables and unreduced_dims.issuperset(variable.dims):
                    variables[key] = variable
                    if key in array.xindexes:
                        indexes[key] = array.xindexes[key]
        coordinates = xr.Coordinates(variables, indexes)
        if self.call.method == "jacobian" and dims[-1] not in self.dims and len(result_spec.axes[-1]) == 1:
            (row_axis,) = result_spec.axes[-1]
            row_labels = variables.get(self.dims[row_axis])
            if row_labels is not None:
                return coordinates.assign({dims[-1]: row_labels.values})
        return coordinates


def _make_placeholder(value: ArrayLike) -> np.ndarray:
    """Return zeros with the shape and dtype of `value`, without computing a lazy array or allocating memory."""
    dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    return np.broadcast_to(np.zeros((), dtype), np.shape(value))


def _resolve_dim_names(axis: object, dims: Dims) -> object:
    """Return the `axis` argument with each dimension name replaced by its index in `dims`."""
    if isinstance(axis, tuple | list):
        return tuple(_resolve_dim_names(item, dims) for item in axis)
    if not isinstance(axis, str):
        return axis
    if axis not in dims:
        raise ValueError(f"axis {axis!r} is not one of the dimensions {dims}")
    return dims.index(axis)


def _align_coordinates(named: dict[str, NamedArray]) -> dict[str, NamedArray]:
    """Return the arrays in a common coordinate order. Raise ValueError for unmatched labels, which xarray drops."""
    if len(named) == 1:
        return named
    sizes: dict[Hashable, int] = {}
    indexes: dict[Hashable, xr.Index] = {}
    is_aligned = True
    for name, value in named.items():
        for dim, size in value.sizes.items():
            if sizes.setdefault(dim, size) != size:
                raise ValueError(f"{name} has length {size} along {dim!r}, but the other arguments have {sizes[dim]}")
        for key, index in getattr(value, "xindexes", {}).items():
            expected = indexes.setdefault(key, index)
            is_aligned &= expected is index or expected.equals(index)
    if is_aligned:
        return named
    arrays = {name: value for name, value in named.items() if isinstance(value, xr.DataArray)}
    aligned = dict(zip(arrays, xr.align(*arrays.values(), join="inner", copy=False), strict=True))
    if any(aligned[name].shape != array.shape for name, array in arrays.items()):
        raise ValueError(f"the coordinates of {format_names(list(arrays))} differ; align them first with xarray.align")
    return named | aligned
