"""The dtype and axes of a kernel's input or output, without its sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from nonlin.kernels.dtypes import DType

if TYPE_CHECKING:
    from nonlin.array_types import Array

Axes = tuple[int, ...]  # negative indices, so that broadcasting does not change them
Shape = tuple[int, ...]


class OperandSpec(NamedTuple):
    """A kernel's input or output, without its sizes."""

    dtype: DType | None = None  # None for a Python float
    axes: Axes = ()  # the kernel axis of each of the operand's dimensions
    spanned_axes: frozenset[int] = frozenset()  # the axes along which it has the full length instead of length 1
    is_result: bool = True  # false for a temporary output that the caller never sees

    @classmethod
    def from_shape(cls, dtype: DType | None, shape: Shape) -> OperandSpec:
        """Describe an array that follows NumPy's broadcasting rules."""
        axes = tuple(range(-len(shape), 0))
        return cls(dtype, axes, frozenset([axis for axis in axes if shape[axis] != 1]))

    @classmethod
    def broadcast(cls, operands: Iterable[OperandSpec]) -> OperandSpec:
        """Describe the broadcast shape of `operands`. The result has no dtype."""
        operands = list(operands)
        first_axis = min((axis for operand in operands for axis in operand.axes), default=0)
        spanned_axes = frozenset().union(*(operand.spanned_axes for operand in operands))
        return cls(None, tuple(range(first_axis, 0)), spanned_axes)

    def reduce_axes(self, axes: Axes, keepdims: bool = True) -> OperandSpec:
        """Describe the result of a reduction over `axes`."""
        remaining_axes = tuple(axis for axis in self.axes if keepdims or axis not in axes)
        return self._replace(axes=remaining_axes, spanned_axes=self.spanned_axes.difference(axes))

    def move_axes(self, axes: Sequence[int]) -> OperandSpec:
        """Describe the same array with its dimensions assigned to the kernel axes `axes`."""
        spanned_axes = frozenset(new for old, new in zip(self.axes, axes, strict=True) if old in self.spanned_axes)
        return self._replace(axes=tuple(axes), spanned_axes=spanned_axes)

    def resolve_shape(self, shape: Shape) -> Shape:
        """Return this operand's shape, given the kernel's broadcast shape."""
        return tuple([shape[axis] if axis in self.spanned_axes else 1 for axis in self.axes])

    def align_array[OperandT](self, array: OperandT) -> OperandT:
        """Insert a dimension of length 1 for each kernel axis that `array` skips, so that it broadcasts as in NumPy."""
        if not get_shape(array) or self.axes[0] == -len(self.axes):
            return array
        index = tuple(slice(None) if axis in self.axes else None for axis in range(self.axes[0], 0))
        return cast("Array", array)[index]


def get_shape(operand: object) -> Shape:
    """Return the shape of an array, or () for a Python number."""
    return tuple(getattr(operand, "shape", ()))
