"""Inputs that are likely to have large errors, and the maximum error over a set of inputs."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from proof.reference import Reference
from proof.ulps import FloatFormat, MaxError, compute_ulp_error, is_in_intervals

BATCH_SIZE = 2**15
NEIGHBOR_OFFSETS = np.arange(-3, 4)  # in ULP
SAMPLING_RADII = (0.5, 1, 2, 4, 10, 40, 110, 760)  # the tails underflow by 110 in float32, and by 760 in float64


def _list_special_points(reference: Reference) -> np.ndarray:
    """Return 0, the kinks, the roots, and the ends of the allowance around each root."""
    around_roots = [root + shift for roots in reference.roots.values() for root in roots for shift in (-1, 0, 1)]
    return np.array([0.0, *reference.kinks, *around_roots])


def list_all_values(dtype: np.dtype) -> np.ndarray:
    """Return every bit pattern of a 16-bit dtype."""
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def list_edge_cases(reference: Reference, dtype: np.dtype) -> np.ndarray:
    """Return the special points, the dtype's extremes and likely boundaries of piecewise formulas, with neighbors."""
    info = ml_dtypes.finfo(dtype)
    extremes = [float(info.smallest_subnormal), float(info.smallest_normal), float(info.max), np.inf]
    powers = 2.0 ** np.array([*range(-64, 65), info.maxexp // 2, info.maxexp - 1, info.minexp // 2])
    grids = [np.arange(64) / 16, np.arange(40) / 10, np.arange(41), np.arange(32) * np.log(2) / 4]
    exp_limits = np.log([float(info.max), float(info.smallest_normal), FloatFormat.from_dtype(dtype).negligible])
    points = np.concatenate([_list_special_points(reference), extremes, powers, *grids, exp_limits, exp_limits / 2])
    bits = np.concatenate([points, -points]).astype(dtype).view(f"u{dtype.itemsize}")
    return np.unique(bits[:, None] + NEIGHBOR_OFFSETS.astype(bits.dtype)).view(dtype)


def sample_random_inputs(reference: Reference, dtype: np.dtype, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` inputs.

    One eighth each are random bit patterns, log-uniform magnitudes, and log-uniform offsets from the special points.
    The rest are uniform within one of `SAMPLING_RADII`.
    """
    eighth = count // 8
    uniform_count = count - 3 * eighth
    offsets = rng.choice([-1, 1], 2 * eighth) * 10 ** rng.uniform(-18, 1, 2 * eighth)
    near_special_points = offsets[eighth:] + rng.choice(_list_special_points(reference), eighth)
    uniform = rng.uniform(-1, 1, uniform_count) * rng.choice(SAMPLING_RADII, uniform_count)
    bit_patterns = np.frombuffer(rng.bytes(eighth * dtype.itemsize), dtype)
    values = np.concatenate([offsets[:eighth], near_special_points, uniform]).astype(dtype)
    return np.concatenate([bit_patterns, values])


def compute_errors(
    reference: Reference, order: int, x: np.ndarray, actual: np.ndarray, exact: np.ndarray
) -> np.ndarray:
    """Return the error in ULP of each element of `actual`, which is the result of order `order` at `x`."""
    with np.errstate(all="ignore"):
        is_near_root = is_in_intervals(x.astype(np.float64), reference.get_root_neighborhoods(order))
        actual = actual.astype(np.float64).astype(np.longdouble)
        return compute_ulp_error(actual, exact, FloatFormat.from_dtype(x.dtype), is_near_root)


def measure_max_errors(
    reference: Reference, functions: Sequence[Callable], x: np.ndarray, candidate_count: int = 8
) -> list[MaxError]:
    """Return the maximum error over `x` for each of `functions`, which are in order of derivative.

    Long double selects the `candidate_count` inputs with the largest errors, and mpmath measures those.
    """
    max_errors = []
    for order, (function, approximate) in enumerate(zip(functions, reference.evaluate_long_double(x), strict=False)):
        actual = function(x)
        assert actual.dtype == x.dtype, f"the result has dtype {actual.dtype}, but x has dtype {x.dtype}"
        estimated_errors = compute_errors(reference, order, x, actual, approximate).astype(np.float64)
        candidates = np.argpartition(-estimated_errors, candidate_count)[:candidate_count]
        points = x[candidates]
        exact = approximate[candidates]
        with np.errstate(invalid="ignore"):  # mpmath cannot evaluate limits, poles or NaN
            is_regular = ~np.isin(points, reference.poles) & reference.is_in_domain(points)
        exact[is_regular] = reference.evaluate_exact(points[is_regular])[order]
        errors = compute_errors(reference, order, points, actual[candidates], exact)
        max_errors.append(MaxError(float(errors.max()), float(points[errors.argmax()])))
    return max_errors


def search_max_errors(
    reference: Reference, functions: Sequence[Callable], dtype: np.dtype, sample_size: int
) -> list[MaxError]:
    """Return each function's maximum error over all 16-bit inputs, or else over the edge cases and a seeded sample."""
    if dtype.itemsize == 2:
        return measure_max_errors(reference, functions, list_all_values(dtype))
    rng = np.random.default_rng(0)
    max_errors = measure_max_errors(reference, functions, list_edge_cases(reference, dtype))
    for start in range(0, sample_size, BATCH_SIZE):
        size = min(BATCH_SIZE, sample_size - start)
        x = sample_random_inputs(reference, dtype, size * 3 // 4, rng)
        # Large errors cluster, so a quarter of the inputs lie near the worst ones so far.
        with np.errstate(over="ignore"):
            nearby = rng.choice([error.x for error in max_errors], size // 4) * rng.uniform(0.97, 1.03, size // 4)
            x = np.concatenate([x, nearby.astype(dtype)])
        max_errors = list(map(max, max_errors, measure_max_errors(reference, functions, x)))
    return max_errors
