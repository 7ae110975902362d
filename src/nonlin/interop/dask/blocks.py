"""Rechunking operands into aligned blocks, and mapping a program over the blocks."""

import math
from collections.abc import Callable, Sequence
from operator import getitem
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.core import common_blockdim, normalize_chunks
from dask.base import tokenize
from dask.utils import parse_bytes

from nonlin.caching import compute_digest, get_or_create
from nonlin.interop.numpy import SERIAL_NUMPY
from nonlin.ir.program import Program
from nonlin.kernels.dtypes import DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import Axes, OperandSpec, Shape

type Chunks = tuple[tuple[int, ...], ...]  # the block lengths along each axis
type DaskOperand = da.Array | float


def compute_common_chunks(operands: Sequence[DaskOperand], shape: Shape) -> Chunks:
    """Return chunks that have, along each axis, the block boundaries of every operand that is not broadcast there."""
    arrays = [x for x in operands if isinstance(x, da.Array)]
    return tuple(
        common_blockdim({x.chunks[axis] for x in arrays if x.ndim >= -axis and (x.shape[axis] != 1 or length == 1)})
        for axis, length in enumerate(shape, -len(shape))
    )


def _get_max_block_size(chunks: Chunks) -> float:
    return math.prod(map(max, chunks))


def is_within_size_limit(chunks: Chunks, operands: Sequence[DaskOperand], dtype: DType) -> bool:
    """Return whether the blocks fit Dask's `array.chunk-size`, or are no larger than those of a chunked operand."""
    configured_size = parse_bytes(dask.config.get("array.chunk-size")) // dtype.itemsize
    chunked_operands = [x for x in operands if isinstance(x, da.Array) and math.prod(x.numblocks) > 1]
    max_size = max([configured_size, *(_get_max_block_size(x.chunks) for x in chunked_operands)])
    return _get_max_block_size(chunks) <= max_size


def merge_chunks(chunks: Chunks, axes: Axes) -> Chunks:
    """Return `chunks` with a single block along each of `axes`."""
    return tuple((sum(lengths),) if axis in axes else lengths for axis, lengths in enumerate(chunks, -len(chunks)))


def resize_chunks(chunks: Chunks, fixed_axes: Axes, dtype: DType) -> Chunks:
    """Return chunks of about `array.chunk-size` that are unchanged along `fixed_axes`."""
    requested = tuple(lengths if axis in fixed_axes else "auto" for axis, lengths in enumerate(chunks, -len(chunks)))
    return normalize_chunks(requested, tuple(map(sum, chunks)), dtype=dtype, previous_chunks=chunks)


def rechunk[T: DaskOperand](operand: T, chunks: Chunks) -> T:
    """Return `operand` with `chunks` along each axis on which it is not broadcast."""
    if not isinstance(operand, da.Array) or not operand.ndim:
        return operand
    new_chunks = tuple(
        (1,) if length == 1 else lengths for length, lengths in zip(operand.shape, chunks[-operand.ndim :], strict=True)
    )
    if new_chunks == operand.chunks:
        return operand
    rechunked = operand.rechunk(new_chunks)
    return rechunked.optimize() if hasattr(rechunked, "expr") else rechunked  # Query planning cannot lower it later.


class BlockTask(NamedTuple):
    """The callable that is sent to a worker. Dask already runs a task on each core, so the kernel uses one thread."""

    spec: KernelSpec
    digest: str

    def __call__(self, *blocks: np.ndarray | float) -> np.ndarray | tuple[np.ndarray, ...]:
        if any(isinstance(block, np.ma.MaskedArray) for block in blocks):
            raise TypeError("a Dask array has masked blocks, but its meta is not masked; create it with dask.array.ma")
        kernel = get_or_create((BlockTask, self.digest), lambda: SERIAL_NUMPY.build_runner(self.spec, False))
        return kernel(*[block if type(block) is float else np.asarray(block) for block in blocks])


def map_program(
    program: Program, operands: Sequence[DaskOperand], axes: Axes, dtype: DType, output_dtypes: Sequence[DType | None]
) -> list[da.Array]:
    """Return the outputs of `program` on aligned blocks. A per-row output has one element per block along `axes`."""
    input_specs = tuple(
        OperandSpec.from_shape(x.dtype, x.shape) if isinstance(x, da.Array) else OperandSpec() for x in operands
    )
    broadcast_spec = OperandSpec.broadcast(input_specs)
    reduced_axes = [axes if is_per_row else () for is_per_row in program.per_row]
    output_specs = tuple(
        broadcast_spec.reduce_axes(reduced)._replace(dtype=output_dtype)
        for reduced, output_dtype in zip(reduced_axes, output_dtypes, strict=True)
    )
    spec = KernelSpec(program, input_specs, output_specs, axes, dtype)
    task = BlockTask(spec, compute_digest((program.digest, input_specs, output_specs, axes, dtype)))
    task_name = f"nonlin-{tokenize(task.digest, *(getattr(x, 'name', x) for x in operands))}"
    index = broadcast_spec.axes
    chunks = dict(zip(index, compute_common_chunks(operands, spec.compute_shape(operands)), strict=True))

    def map_blocks(
        function: BlockTask | Callable[..., object],
        arguments: Sequence[object],
        name: str,
        dtype: DType | None,
        reduced: Axes,
    ) -> da.Array:
        meta = np.empty((0,) * len(index), dtype)
        output_chunks = chunks | dict.fromkeys(reduced, 1)
        return da.blockwise(
            function, index, *arguments, name=name, meta=meta, adjust_chunks=output_chunks, align_arrays=False
        )

    arguments: list[object] = []
    for operand, operand_spec in zip(operands, input_specs, strict=True):
        arguments += [operand, operand_spec.axes if operand_spec.dtype else None]
    if len(output_specs) == 1:
        return [map_blocks(task, arguments, task_name, output_dtypes[0], reduced_axes[0])]
    tuples = map_blocks(task, arguments, task_name, output_dtypes[0], ())  # Each block is a tuple of the outputs.
    return [
        map_blocks(getitem, [tuples, index, i, None], f"part{i}-{task_name}", output_dtypes[i], reduced_axes[i])
        for i in range(len(output_specs))
    ]
