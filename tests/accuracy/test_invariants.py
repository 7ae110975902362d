"""Properties that an error bound does not imply: symmetry, monotonicity, range, and the handling of subnormals."""

import numpy as np
import pytest

import nonlin as nl

for_each_dtype = pytest.mark.parametrize("dtype_name", ["float32", "float64"])


@for_each_dtype
def test_tanh_is_exactly_odd(dtype_name):
    x = np.append(np.geomspace(1e-30, 1e3, 5000), 0).astype(dtype_name)
    assert nl.tanh(-x).tobytes() == (-nl.tanh(x)).tobytes()


@for_each_dtype
@pytest.mark.parametrize(("name", "lower_limit"), [("sigmoid", 0), ("tanh", -1)])
def test_sigmoidal_functions_are_monotonic_and_reach_their_limits(name, lower_limit, dtype_name):
    y = nl.get(name)(np.linspace(-800, 800, 800_001, dtype=dtype_name))
    assert (np.diff(y) >= 0).all()
    assert (y[0], y[-1]) == (lower_limit, 1)


@for_each_dtype
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "quick_gelu", "mish", "softplus", "elu"])
def test_rectifiers_are_identity_for_large_inputs(name, dtype_name):
    x = np.append(np.geomspace(50, 1e38, 1000), np.finfo(dtype_name).max).astype(dtype_name)
    np.testing.assert_array_equal(nl.get(name)(x), x)


@for_each_dtype
def test_flush_to_zero_mode_is_restored_after_call(dtype_name):
    tiny = np.full(300_000, np.finfo(dtype_name).smallest_subnormal)
    nl.tanh(tiny)
    assert nl.linear(tiny, slope=2.0).tobytes() == np.full_like(tiny, 2, f"u{tiny.itemsize}").tobytes()
    assert (tiny + tiny).view(f"u{tiny.itemsize}")[0] == 2


def test_subnormal_is_not_flushed_if_it_can_be_scaled_up():
    tiny = np.float32([2.0**-130])
    huge = np.float32([2.0**127])
    assert nl.swiglu(huge, tiny) == 0.125
    assert nl.activation(lambda x: nl.tanh(x * 2.0**127))(tiny) == pytest.approx(np.tanh(0.125))
    assert nl.swish.derivative(tiny, beta=huge) == pytest.approx(0.5623376)
