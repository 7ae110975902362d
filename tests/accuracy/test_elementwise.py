"""A quick, seeded sample of the errors that `python -m proof` measures in full."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nonlin as nl
from proof import docs_tables, samples
from proof.catalog import CATALOG
from proof.reference import ORDERS
from proof.targets import REFERENCES, get_functions
from proof.ulps import DTYPES, get_ulp_bound

FULL_PRECISION_DTYPES = ["float32", "float64"]
INF = np.inf

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_within_bounds(max_errors, dtype):
    assert not {order: error for order, error in enumerate(max_errors) if error.ulps > get_ulp_bound(dtype, order)}


def test_every_elementwise_function_has_reference_and_docs_row():
    elementwise_names = {name for name, function in nl.catalog().items() if function.kind == "elementwise"}
    assert elementwise_names == set(CATALOG)
    assert list(docs_tables.read_rows("nonlin")) == list(REFERENCES)


@pytest.mark.parametrize("dtype_name", FULL_PRECISION_DTYPES)
@pytest.mark.parametrize("name", REFERENCES)
def test_values_and_derivatives_are_within_their_bounds(name, dtype_name):
    dtype = DTYPES[dtype_name]
    assert_within_bounds(samples.search_max_errors(REFERENCES[name], get_functions(name), dtype, 2**13), dtype)


@pytest.mark.parametrize("dtype_name", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", CATALOG)
def test_half_precision_is_within_one_ulp(name, dtype_name):
    x = samples.list_all_values(DTYPES[dtype_name])[::7]
    assert_within_bounds(samples.measure_max_errors(REFERENCES[name], get_functions(name)[:2], x), DTYPES[dtype_name])


@pytest.mark.parametrize("dtype_name", FULL_PRECISION_DTYPES)
@pytest.mark.parametrize("name", REFERENCES)
def test_infinities_give_limits_and_nan_propagates(name, dtype_name):
    x = np.array([-INF, INF, np.nan, -np.nan], dtype_name)
    for function, limits in zip(get_functions(name), REFERENCES[name].evaluate_long_double(x), strict=True):
        np.testing.assert_allclose(function(x), limits.astype(dtype_name), rtol=np.finfo(dtype_name).eps, atol=0)


@pytest.mark.parametrize(
    ("name", "at_negative_infinity", "at_positive_infinity"),
    [
        ("gelu", [0, 0, 0], [INF, 1, 0]),
        ("softsign", [-1, 0, 0], [1, 0, 0]),
        ("relu_squared", [0, 0, 0], [INF, INF, 2]),
        ("logcosh", [INF, -1, 0], [INF, 1, 0]),
        ("ops.log", [np.nan, 0, 0], [INF, 0, 0]),
    ],
)
def test_reference_limits_match_known_values(name, at_negative_infinity, at_positive_infinity):
    np.testing.assert_array_equal(REFERENCES[name].limits, [at_negative_infinity, at_positive_infinity])


@pytest.mark.parametrize("dtype_name", FULL_PRECISION_DTYPES)
@pytest.mark.parametrize("name", ["ops.sin", "ops.cos"])
def test_sin_and_cos_are_within_bounds_at_large_arguments(name, dtype_name):
    rng = np.random.default_rng(0)
    reference = REFERENCES[name]
    in_every_binade = np.ldexp(rng.uniform(0.5, 0.99, 1024), np.arange(1024) % np.finfo(dtype_name).maxexp + 1)
    near_roots = np.pi / 2 * np.rint(10 ** rng.uniform(0, 15, 256))
    x = np.concatenate([in_every_binade, near_roots, [1e22]]).astype(dtype_name)
    x *= rng.choice([-1, 1], len(x)).astype(dtype_name)
    for order, function, exact in zip(ORDERS, get_functions(name), reference.evaluate_exact(x), strict=True):
        assert samples.compute_errors(reference, order, x, function(x), exact).max() <= get_ulp_bound(x.dtype, order)


@given(st.sampled_from(list(CATALOG)), st.data())
def test_arbitrary_floats_are_within_bounds(name, data):
    width = data.draw(st.sampled_from([32, 64]))
    x = np.array(data.draw(st.lists(st.floats(width=width), min_size=9, max_size=20)), f"float{width}")
    assert_within_bounds(samples.measure_max_errors(REFERENCES[name], get_functions(name), x), x.dtype)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="Haswell is an x86 CPU")
def test_bounds_hold_when_compiled_for_haswell():
    script = """
from proof import samples, targets, ulps
for name in ("exponential", "sigmoid", "tanh", "elu", "swish", "gelu", "softplus", "mish"):
    for dtype in (ulps.DTYPES["float32"], ulps.DTYPES["float64"]):
        errors = samples.search_max_errors(targets.REFERENCES[name], targets.get_functions(name)[:2], dtype, 2**13)
        for order, error in enumerate(errors):
            assert error.ulps <= ulps.get_ulp_bound(dtype, order), (name, dtype, errors)
"""
    environment = os.environ | {"NONLIN_CPU": "haswell"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)
