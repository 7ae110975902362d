"""Comparison of a function with its float64 reference at every float32 input."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numba import njit

from proof.arithmetic import round_down_to_power_of_two
from proof.reference import Reference
from proof.ulps import FloatFormat, MaxError, compute_ulp_error, is_in_intervals

BLOCK_SIZE = 2**15  # inputs per call of nonlin
TILE_SIZE = 2**9  # inputs per evaluation of the reference, so that its results stay in the L1 cache
FLOAT32 = FloatFormat.from_dtype(np.dtype(np.float32))

jit = njit(error_model="numpy")


def iter_float32_blocks(stride: int) -> Iterator[np.ndarray]:
    """Yield every `stride`-th bit pattern as a float32. All blocks share one buffer."""
    bits = np.arange(BLOCK_SIZE, dtype=np.uint32) * np.uint32(stride)
    for start in range(0, 2**32, BLOCK_SIZE * stride):
        remaining_count = len(range(start, 2**32, stride))
        yield bits[:remaining_count].view(np.float32)
        bits += np.uint32(BLOCK_SIZE * stride % 2**32)


@jit
def _can_exceed(max_ulps, actual, exact):
    """Return 0 only if no error exceeds `max_ulps`. This cheap, conservative test rules out most tiles."""
    can_exceed = 0
    for i in range(len(actual)):
        difference = abs(actual[i] - exact[i])
        is_within_max = difference <= max_ulps * FLOAT32.epsilon * round_down_to_power_of_two(exact[i])
        is_negligible = (difference < FLOAT32.negligible) & (abs(exact[i]) < FLOAT32.negligible)
        can_exceed |= np.int64(not ((is_within_max & (difference < np.inf)) | is_negligible))
    return can_exceed


@jit
def _update_max_error(max_error, x, actual, exact, root_neighborhoods, errors):
    """Update `max_error`, which holds (ulps, x), from one tile. `errors` is a scratch buffer."""
    max_ulps = max_error[0]
    if not _can_exceed(max_ulps, actual, exact):
        return
    is_exceeded = 0
    for i in range(len(x)):
        is_near_root = is_in_intervals(np.float64(x[i]), root_neighborhoods)
        errors[i] = compute_ulp_error(np.float64(actual[i]), exact[i], FLOAT32, is_near_root)
        is_exceeded |= np.int64(errors[i] > max_ulps)
    if is_exceeded:
        index = errors[: len(x)].argmax()
        max_error[0] = errors[index]
        max_error[1] = x[index]


@jit
def _set_nonfinite_results(x, exact, limits):
    for i in range(len(x)):
        if np.isnan(x[i]):
            exact[i] = np.nan
        elif np.isinf(x[i]):
            exact[i] = limits[1] if x[i] > 0 else limits[0]


def _compile_comparison(reference: Reference, order: int) -> Callable:
    """Return a function that updates `max_errors` from one block of results of the orders `order` and `order + 1`."""
    formula = reference.formula
    next_order = order + 1

    @jit
    def evaluate_reference(x, first, second):
        for i in range(len(x)):
            results = formula(np.float64(x[i]))
            first[i] = results[order]
            second[i] = results[next_order]

    @jit
    def compare_block(max_errors, x, results, root_neighborhoods, limits):
        exact = np.empty((2, TILE_SIZE))
        errors = np.empty(TILE_SIZE)
        for start in range(0, len(x), TILE_SIZE):
            tile = x[start : start + TILE_SIZE]
            evaluate_reference(tile, exact[0], exact[1])
            # Bit patterns increase through a tile, so it contains inf or NaN only in these two cases.
            has_nonfinite = not np.isfinite(tile[-1]) or np.signbit(tile[0]) != np.signbit(tile[-1])
            for k in range(2):
                if has_nonfinite:
                    _set_nonfinite_results(tile, exact[k], limits[k])
                actual = results[k][start : start + TILE_SIZE]
                _update_max_error(max_errors[k], tile, actual, exact[k], root_neighborhoods[k], errors)

    root_neighborhoods = tuple(reference.get_root_neighborhoods(k) for k in (order, next_order))
    limits = np.array([[side[k] for side in reference.limits] for k in (order, next_order)], np.float64)
    return lambda max_errors, x, results: compare_block(max_errors, x, results, root_neighborhoods, limits)


def scan_float32(
    reference: Reference, functions: Sequence[Callable], order: int = 0, stride: int = 1
) -> list[MaxError]:
    """Return the maximum errors of `functions[order]` and `functions[order + 1]` over every `stride`-th float32."""
    compare_block = _compile_comparison(reference, order)
    first, second = functions[order : order + 2]
    max_errors = np.zeros((2, 2))
    for x in iter_float32_blocks(stride):
        compare_block(max_errors, x, (first(x), second(x)))
    return [MaxError(*row) for row in max_errors.tolist()]
