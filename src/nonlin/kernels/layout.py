"""Operands' shapes and strides, coalesced into as few dimensions as possible."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nonlin.kernels.operand_spec import Axes, OperandSpec, Shape

Strides = tuple[int, ...]  # one operand's stride along each axis of the kernel; 0 where it is broadcast


@dataclass(eq=False)
class Dim:
    """Adjacent axes that every operand traverses with a constant stride, treated as one dimension.

    It records the comparisons made on its size. Any decision based on them is valid for sizes from `low` to `high`.
    """

    size: int
    strides: tuple[int, ...] = ()  # one for each operand
    axes: Axes = ()  # innermost first
    low: int = 0
    high: int = 2**60

    def exceeds(self, limit: int) -> bool:
        """Return `size > limit`, and narrow the range from `low` to `high` to the sizes with the same answer."""
        if self.size > limit:
            self.low = max(self.low, limit + 1)
        else:
            self.high = min(self.high, limit)
        return self.size > limit

    def round_up_to_power_of_two(self) -> int:
        """Return the size rounded up to a power of two, and narrow the range to the sizes with the same result."""
        power = round_up_to_power_of_two(self.size)
        self.exceeds(power // 2)
        self.exceeds(power)
        return power


def round_up_to_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def get_broadcast_strides(operand: OperandSpec, shape: Sequence[int], strides: Sequence[int], ndim: int) -> Strides:
    """Return an array's stride along each of the kernel's `ndim` axes."""
    # An empty axis gets stride 1. With stride 0 it would look broadcast, and a kernel would read its first element.
    stride_by_axis = {
        axis: stride if length else 1
        for axis, length, stride in zip(operand.axes, shape, strides, strict=True)
        if length != 1
    }
    return tuple(stride_by_axis.get(axis, 0) for axis in range(-ndim, 0))


def get_memory_order(shape: Shape, operand_strides: Sequence[Strides]) -> list[int]:
    """Return the axes from innermost to outermost, in the order of the first operand that is not broadcast."""
    axes = range(-1, -len(shape) - 1, -1)
    for strides in operand_strides:
        if all(stride or length <= 1 for length, stride in zip(shape, strides, strict=True)):
            # An axis of length 1 sorts by the stride of the next axis inside it, which preserves its position.
            return sorted(axes, key=lambda axis: next((abs(stride) for stride in strides[axis:] if stride), 0))
    return list(axes)


def compute_dense_strides(shape: Sequence[int], order: Iterable[int], itemsize: int) -> list[int]:
    """Return the strides of a contiguous array whose axes, from innermost to outermost, are `order`."""
    strides = [0] * len(shape)
    stride = itemsize
    for axis in order:
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return strides


def coalesce_axes(shape: Shape, operand_strides: Sequence[Strides], axes: Iterable[int]) -> list[Dim]:
    """Merge `axes`, given innermost first, wherever all operands' strides allow it. Drop the axes of length 1."""
    axes = list(axes)
    if empty_axes := tuple(axis for axis in axes if not shape[axis]):
        max_strides = tuple(max(strides[axis] for axis in empty_axes) for strides in operand_strides)
        return [Dim(0, max_strides, empty_axes)]

    dims: list[Dim] = []
    for axis in axes:
        dim = Dim(shape[axis], tuple(strides[axis] for strides in operand_strides), (axis,))
        if dim.size == 1:
            continue
        if dims and dim.strides == tuple(stride * dims[-1].size for stride in dims[-1].strides):
            inner = dims.pop()
            dim = Dim(inner.size * dim.size, inner.strides, (*inner.axes, axis))
        dims.append(dim)
    return dims


def split_row_and_batch_dims(
    shape: Shape, operand_strides: Sequence[Strides], order: Sequence[int], row_axes: Axes
) -> tuple[list[Dim], list[Dim], bool]:
    """Return the row dimensions, the batch dimensions, and whether the innermost axis in memory is a row axis."""
    row_dims = coalesce_axes(shape, operand_strides, (axis for axis in order if axis in row_axes))
    batch_dims = coalesce_axes(shape, operand_strides, (axis for axis in order if axis not in row_axes))
    is_row_innermost = next((axis in row_axes for axis in order if shape[axis] > 1), True)
    return row_dims, batch_dims, is_row_innermost
