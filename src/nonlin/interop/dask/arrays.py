"""Calls with a Dask array operand. Shapes and dtypes are checked immediately, and values at compute time."""

import math
from functools import partial
from types import SimpleNamespace

import dask.array as da
import numpy as np
from dask.array.core import handle_out
from dask.base import is_dask_collection

from nonlin.array_types import Runner
from nonlin.interop import masked
from nonlin.interop.dask import frames, graphs
from nonlin.kernels import dtypes
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.output_reduction import build_reducing_runner
from nonlin.kernels.results import as_tuple, check_out
from nonlin.operations.array_adapter import ArrayAdapter
from nonlin.operations.calls import Call, CallResult, CallRunner
from nonlin.operations.prepared_calls import run_on_adapter
from nonlin.operations.validation import Check, enforce_check


def _take(table: da.Array, indices: da.Array) -> da.Array:
    return da.blockwise(np.take, "i", table, "j", indices, "i", concatenate=True, dtype=table.dtype)


def _check_block(check: Check, block: np.ndarray, *other_blocks: np.ndarray | float) -> np.ndarray:
    enforce_check(check, block, *other_blocks)
    return block


class DaskAdapter(ArrayAdapter[da.Array]):
    xp = SimpleNamespace(**vars(da) | {"astype": da.Array.astype, "int64": np.int64, "take": _take})
    is_lazy = True

    def asarray(self, value: object) -> da.Array | np.ndarray:
        if isinstance(value, da.Array):
            return value
        array = np.asarray(value)
        if dtypes.get_kind(array.dtype) not in "fiub":
            return array
        return da.from_array(array, chunks=-1)

    def defer_check(self, check: Check, first: da.Array, *others: da.Array | float) -> da.Array:
        """Return `first` with a task for each block that checks it against every element that it broadcasts with."""
        output_index = tuple(range(-first.ndim, 0))
        arguments: list[object] = [first, output_index]
        for position, operand in enumerate(others):
            if not isinstance(operand, da.Array):
                arguments += [operand, None]
                continue
            # `blockwise` concatenates the blocks along an axis whose label is not in `output_index`.
            index = tuple(
                axis if axis in output_index and first.shape[axis] == operand.shape[axis] else (position, axis)
                for axis in range(-operand.ndim, 0)
            )
            arguments += [operand, index]
        return da.blockwise(partial(_check_block, check), output_index, *arguments, concatenate=True, meta=first._meta)

    def build_runner(self, spec: KernelSpec, has_out: bool) -> Runner[da.Array]:
        return build_reducing_runner(spec, lambda part: partial(graphs.build_graph, part))


def apply(call: Call, run: CallRunner) -> CallResult:
    has_masks = any(map(masked.is_masked, call.operands.values()))
    for name, value in call.operands.items():
        if not isinstance(value, da.Array):
            if is_dask_collection(value):
                return frames.apply(call, run)
        elif not isinstance(value._meta, np.ndarray | np.generic):
            raise TypeError(f"{name}'s blocks must be NumPy arrays, got {type(value._meta).__name__}")
        elif math.isnan(value.size) and (has_masks or not _supports_unknown_chunks(call, name)):
            raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")
    run_on_dask = partial(run_on_adapter, DaskAdapter())
    call_without_out = call._replace(out=None)
    result = masked.run_with_masks(call_without_out, run_on_dask, da) if has_masks else run_on_dask(call_without_out)
    if call.out is None:
        return result
    first_output = as_tuple(result.value)[0]
    check_out(call.out, da.Array, "a Dask array", first_output.dtype, first_output.shape)
    return result.with_out(handle_out(call.out, first_output))


def _supports_unknown_chunks(call: Call, name: str) -> bool:
    """Return whether the graph can be built without the axis lengths that are unknown in operand `name`."""
    if call.method not in ("value", "derivative") or "target" in call.operands or call.out is not None:
        return False
    operand = call.operands[name]
    unknown_axes = [axis for axis in range(-operand.ndim, 0) if math.isnan(operand.shape[axis])]
    other_shapes = [np.shape(value) for other_name, value in call.broadcast_operands.items() if other_name != name]
    return all(shape[axis] == 1 for shape in other_shapes for axis in unknown_axes if -axis <= len(shape))
