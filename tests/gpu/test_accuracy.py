"""The bounds of docs/accuracy.md for Triton kernels, against mpmath and long double. A GPU uses larger samples."""

import numpy as np
import pytest
import torch

import nonlin as nl

samples = pytest.importorskip("proof.samples", reason="the references need numba, mpmath and ml_dtypes")

from proof import rowwise  # noqa: E402
from proof.catalog import CATALOG  # noqa: E402
from proof.targets import REFERENCES, get_functions  # noqa: E402
from proof.ulps import DTYPES, FloatFormat, compute_ulp_error, get_ulp_bound  # noqa: E402

HAS_GPU = torch.cuda.is_available()


@pytest.fixture
def wrap_for_numpy(device):
    """Return a decorator that makes a function of tensors take and return NumPy arrays, including bfloat16."""

    def decorator(function):
        def wrapper(x, **options):
            integer_dtype_name = f"int{8 * x.itemsize}"
            tensor = torch.tensor(x.view(integer_dtype_name)).view(getattr(torch, x.dtype.name))
            y = function(tensor.to(device), **options)
            return y.cpu().view(getattr(torch, integer_dtype_name)).numpy().view(x.dtype)

        return wrapper

    return decorator


def assert_within_bounds(max_errors, dtype):
    assert not {order: error for order, error in enumerate(max_errors) if error.ulps > get_ulp_bound(dtype, order)}


@pytest.mark.parametrize("dtype_name", ["float32", "float64"])
@pytest.mark.parametrize("name", REFERENCES)
def test_values_and_derivatives_are_within_bounds(name, dtype_name, wrap_for_numpy):
    reference = REFERENCES[name]
    dtype = DTYPES[dtype_name]
    functions = [wrap_for_numpy(function) for function in get_functions(name)]
    if HAS_GPU:
        max_errors = samples.search_max_errors(reference, functions, dtype, 2**16)
    else:
        x = samples.sample_random_inputs(reference, dtype, 256, np.random.default_rng(0))
        max_errors = samples.measure_max_errors(reference, functions, x, candidate_count=2)
    assert_within_bounds(max_errors, dtype)


@pytest.mark.parametrize("stride", [1] if HAS_GPU else [67, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype_name", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", CATALOG)
def test_half_precision_is_within_one_ulp(name, dtype_name, stride, wrap_for_numpy):
    order_count = 3 if stride == 1 else 2
    functions = [wrap_for_numpy(function) for function in get_functions(name)[:order_count]]
    x = samples.list_all_values(DTYPES[dtype_name])[::stride].copy()
    assert_within_bounds(samples.measure_max_errors(REFERENCES[name], functions, x, candidate_count=2), x.dtype)


# In a constant row, all rounding errors of the sum have the same sign.
ROW_GENERATORS = {
    "short": lambda rng: 8 * rng.normal(size=(60, 10)),
    "peaked": lambda rng: rng.normal(size=(50, 50)) + np.diag(np.linspace(5, 75, 50)),
    "constant": lambda rng: np.where(np.arange(9003) == 77, 0, [[-0.1], [-12.3]]),
}
if HAS_GPU:
    ROW_GENERATORS["long and constant"] = lambda rng: np.where(np.arange(1_000_003) == 77, 0, [[-0.1], [-12.3]])


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("dtype_name", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("distribution", ROW_GENERATORS)
def test_softmax_and_log_softmax_are_within_bounds(distribution, dtype_name, axis, wrap_for_numpy):
    x = ROW_GENERATORS[distribution](np.random.default_rng(0)).astype(DTYPES[dtype_name])
    x_float64 = x.astype(np.float64)
    gaps = -rowwise.subtract_row_max(x_float64)
    bounds = {
        "softmax": 8 + gaps + np.log(x.shape[1]),
        "log_softmax": 8 + np.where(gaps == 0, np.sort(gaps)[:, 1:2], 0),
    }
    for name, bound in bounds.items():
        actual = wrap_for_numpy(nl.get(name))(np.ascontiguousarray(np.moveaxis(x, -1, axis)), axis=axis)
        actual = np.moveaxis(actual, axis, -1).astype(np.float64).astype(np.longdouble)
        with np.errstate(all="ignore"):
            exact = getattr(rowwise, name)(x_float64)
            errors = compute_ulp_error(actual, exact, FloatFormat.from_dtype(x.dtype), np.False_)
        assert (errors <= (1 if x.itemsize == 2 else bound)).all(), name
