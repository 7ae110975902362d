"""The error measure of docs/accuracy.md, in units in the last place (ULP), and its bounds."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from proof.arithmetic import generic, round_down_to_power_of_two, where
from proof.reference import Interval

DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in ("float32", "float64", "float16", "bfloat16")}


class FloatFormat(NamedTuple):
    epsilon: float
    smallest_normal: float
    largest: float
    negligible: float
    """An exact result below this magnitude only has to be matched to this absolute tolerance."""

    @classmethod
    def from_dtype(cls, dtype: np.dtype) -> FloatFormat:
        info = ml_dtypes.finfo(dtype)
        return cls(float(info.eps), float(info.smallest_normal), float(info.max), 1e-300 if info.bits == 64 else 1e-35)


class MaxError(NamedTuple):
    """The largest error observed, and the input that produced it."""

    ulps: float
    x: float


def get_ulp_bound(dtype: np.dtype, order: int) -> int:
    return 1 if dtype.itemsize == 2 else (4, 8, 16)[order]


@generic
def is_in_intervals(x, intervals: tuple[Interval, Interval]):
    (first_low, first_high), (second_low, second_high) = intervals
    return ((first_low <= x) & (x <= first_high)) | ((second_low <= x) & (x <= second_high))


@generic
def compute_ulp_error(actual, exact, float_format: FloatFormat, is_near_root):
    """Return the error of `actual` in ULP of `exact`, or inf if exactly one of them is NaN."""
    # An infinite result represents every number of its sign beyond the largest finite one.
    is_overflow = actual * exact == np.inf
    is_overflow &= abs(actual) == np.inf
    overflow_difference = where(abs(exact) > float_format.largest, 0, float_format.largest - abs(exact))
    difference = where(is_overflow, overflow_difference, abs(actual - exact))

    min_magnitude = where(is_near_root, 0.25, float_format.smallest_normal)
    magnitude = where(abs(exact) > min_magnitude, abs(exact), min_magnitude)
    error = difference / (round_down_to_power_of_two(magnitude) * float_format.epsilon)

    is_negligible = (abs(exact) < float_format.negligible) & (difference < float_format.negligible)
    are_both_nan = (actual != actual) & (exact != exact)
    return where(is_negligible | are_both_nan | (actual == exact), 0, where(error == error, error, np.inf))
