"""Calls on a Dask DataFrame or Series, which are supported where each partition can be computed independently."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from dask.base import is_dask_collection

from nonlin.operations.calls import Call, CallResult, CallRunner

if TYPE_CHECKING:
    from nonlin.core.activation import Activation


def apply(call: Call, run: CallRunner) -> CallResult:
    if not _is_partitionwise(call):
        name = next(name for name, value in call.operands.items() if is_dask_collection(value))
        raise TypeError(
            f"{name} is a Dask {type(call.operands[name]).__name__}, but this call needs Dask arrays; "
            "convert a DataFrame or Series with .to_dask_array(lengths=True)"
        )
    assert call.activation is not None
    frame = call.main_input
    operands = call.operands | {"x": None}  # A task must not hold the Dask collection.
    run_partition = partial(_run_partition, run, call.activation, call.method, operands, call.options)
    return CallResult(frame.map_partitions(run_partition, meta=run_partition(frame._meta)))


def _is_partitionwise(call: Call) -> bool:
    frame, *other_operands = call.broadcast_operands.values()
    if not hasattr(type(frame), "to_dask_array"):
        return False
    is_along_columns = call.options.get("axis") in (1, -1, "columns") and hasattr(type(frame), "iterrows")
    if "axis" in call.options and not is_along_columns:
        return False
    if call.method not in ("value", "derivative") or len(call.operation.data) != 1 or call.out is not None:
        return False
    return not any(is_dask_collection(value) or np.ndim(value) >= frame.ndim for value in other_operands)


def _run_partition(
    run: CallRunner,
    activation: Activation,
    method: str,
    operands: dict[str, object],
    options: dict[str, object],
    partition: object,
) -> object:
    return run(Call(activation.operation, method, operands | {"x": partition}, options, is_serial=True)).value
