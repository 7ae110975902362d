import inspect
import math
import pydoc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import nonlin as nl
from tests.support import list_activations, map_into_domain, run_python, sample_normal

NO_DERIVATIVE_FROM_OUTPUT = {
    *("dyt", "laplace", "star_relu", "xielu", "gelu_10", "telu", "golu", "log1mexp", "logit", "sqrtsoftplus", "snake"),
    "swish",
    "silu",
    "gelu",
    "gelu_tanh",
    "quick_gelu",
    "mish",
    "hardswish",
    "tanhshrink",
    "lisht",
    "logcosh",
}


@pytest.mark.parametrize("f", list_activations("elementwise"), ids=str)
def test_derivative_vjp_and_jacobian_are_consistent(f):
    x, vector = map_into_domain(f, sample_normal(3, 7)), sample_normal(3, 7, seed=1)
    derivative = f.derivative(x)
    assert_allclose(derivative, (f(x + 1e-6) - f(x - 1e-6)) / 2e-6, rtol=1e-7, atol=1e-8)
    assert_array_equal(f.vjp(x, vector), vector * derivative)
    assert_array_equal(f.jacobian(x), derivative[..., None] * np.eye(7))
    if f.name in NO_DERIVATIVE_FROM_OUTPUT:
        with pytest.raises(ValueError, match="does not determine its derivative"):
            f.vjp(x, vector, from_output=True)
    else:
        assert_allclose(f.derivative(f(x), from_output=True), derivative, rtol=1e-10)
        assert np.isnan(f.derivative([np.nan], from_output=True))


def test_bias_jvp_and_higher_orders():
    x, vector, b = sample_normal(3, 7), sample_normal(3, 7, seed=1), sample_normal(7, seed=2)
    s = special.expit(x + b)
    derivative = s * (1 - s)
    assert_allclose(nl.sigmoid(x, bias=b), s)
    assert_allclose(nl.sigmoid.jvp(x, vector, bias=b), vector * derivative)
    assert_allclose(nl.sigmoid.derivative(x, bias=b, order=3), derivative * (1 - 6 * derivative))
    assert_allclose(nl.sigmoid.derivative(s, order=2, from_output=True), derivative * (1 - 2 * s))
    assert_allclose(nl.sigmoid.vjp(s, vector, bias=b, from_output=True, wrt="bias"), (vector * derivative).sum(0))
    assert nl.sigmoid.derivative(0.0, order=3) == pytest.approx(-1 / 8)


def test_gradients_are_summed_to_operand_shapes():
    x, grad = sample_normal(4, 3, 5), sample_normal(4, 3, 5, seed=1)
    weight = np.full((3, 1), 0.2)
    bias = sample_normal(5)
    z = x + bias
    d_z, d_weight = grad * np.where(z > 0, 1, weight), grad * np.minimum(z, 0)
    for _ in range(2):
        out = grad.copy()
        gradients = nl.prelu.vjp(x, out, weight=weight, bias=bias, wrt=("x", "weight", "bias"), out=out)
        assert gradients[0] is out
        for result, expected in zip(gradients, (d_z, d_weight.sum((0, 2))[:, None], d_z.sum((0, 1))), strict=True):
            assert_allclose(result, expected, strict=True)
    assert_allclose(nl.prelu.vjp(z, grad, wrt="weight"), d_weight.sum(), strict=True)


@pytest.mark.parametrize(
    "x, parameters, expected",
    [
        (np.ones(2, "f4"), {"alpha": np.float64(2)}, "f4"),
        (np.ones(2, "f4"), {"alpha": np.ones(2)}, "f8"),
        (np.ones(2, "f4"), {"alpha": np.ones(2, "i1")}, "f4"),
        (np.ones(2, "f2"), {"bias": np.ones(2, "f4")}, "f4"),
        (np.ones(2, "f2"), {"bias": 1.5}, "f2"),
        (np.ones(2, ml_dtypes.bfloat16), {"alpha": 2}, ml_dtypes.bfloat16),
        (np.ones(2, ml_dtypes.bfloat16), {"bias": np.ones(2, "f2")}, "f4"),
        (np.ones(2, "i1"), {}, "f8"),
        ([True, False], {}, "f8"),
        (np.float32(1), {}, "f4"),
        (3, {}, "f8"),
    ],
)
def test_result_dtypes(x, parameters, expected):
    result = nl.elu(x, **parameters)
    assert (result.dtype, result.shape) == (expected, np.shape(x))


def test_cached_call_reads_current_operand_values():
    a, b, weight = sample_normal(5), sample_normal(5, seed=1), np.full(5, 0.5)
    nl.prelu.vjp(a, a, weight=weight)  # one array as two operands
    weight[:] = 0.1
    assert_array_equal(nl.prelu.vjp(a, b, weight=weight), b * np.where(a > 0, 1, 0.1))
    weight[2] = np.nan
    with pytest.raises(ValueError, match="weight must not be NaN"):
        nl.prelu.vjp(a, b, weight=weight)


def test_bind():
    f = nl.leaky_relu.bind(negative_slope=0.2)
    x = np.array([-1.0])
    assert (f(x), f(x, negative_slope=0.01), f(x, 0.5), nl.leaky_relu(x)) == (-0.2, -0.01, -0.5, -0.01)
    assert f.parameters == {"negative_slope": 0.2} and f.bind(negative_slope=0.01) == nl.leaky_relu != f
    assert_array_equal(nl.softmax.bind(axis=0)(np.zeros((2, 5))), np.full((2, 5), 0.5))
    assert nl.mse.bind(reduction="sum")([1, 2], [0, 0]) == 5


@pytest.mark.parametrize(
    "unit, activation", [(nl.glu, nl.sigmoid), (nl.reglu, nl.relu), (nl.geglu, nl.gelu), (nl.swiglu, nl.silu)]
)
def test_gated_units_on_halves_of_packed_array(unit, activation):
    packed, grad = sample_normal(6, 80), sample_normal(6, 40, seed=1)
    gate, up = packed[:, :40], packed[:, 40:]
    assert_array_equal(unit(gate, up), activation(gate) * up)
    d_gate, d_up = unit.vjp(gate, up, grad)
    assert_allclose(d_gate, grad * up * activation.derivative(gate), rtol=1e-15)
    assert_array_equal(d_up, grad * activation(gate))
    assert_allclose(unit.jvp(gate, up, grad, grad), d_gate + d_up, atol=1e-14)
    assert np.isnan(unit([-np.inf], [np.inf]))
    assert_array_equal(
        unit.vjp([-np.inf], [np.inf], [1.0])[0], [0 if activation is nl.relu else np.nan]
    )  # a flat branch


def test_gated_from_any_activation():
    unit = nl.gated(nl.leaky_relu.bind(0.5))
    assert (unit.kind, str(unit), unit(-2, 3)) == ("gated", "gated(leaky_relu(negative_slope=0.5))", -3)
    assert unit.vjp([-2.0, -1.0], [3.0, 1.0], 1.0, wrt="negative_slope") == -7


def test_properties():
    relu, tanh, swish = nl.relu.properties, nl.tanh.properties, nl.swish.properties
    assert relu.range == (0, math.inf)
    assert (relu.monotonic, relu.smooth, relu.can_die, relu.saturates) == (True, False, True, False)
    assert tanh.range == (-1, 1)
    assert (tanh.zero_centered, tanh.smooth, tanh.can_die, tanh.saturates) == (True, True, False, True)
    assert not swish.monotonic and swish.range[0] == pytest.approx(-special.lambertw(1 / math.e).real, rel=1e-12)
    assert nl.leaky_relu.bind(0.2).properties.gain == pytest.approx(math.sqrt(2 / 1.04), rel=1e-12)
    assert nl.squareplus.properties.range == (0, math.inf)
    assert nl.selu.properties.gain == pytest.approx(1, rel=1e-12) and nl.selu.properties.zero_centered
    assert nl.elu.properties.smooth and not nl.elu.bind(0.9).properties.smooth and not nl.step.properties.smooth


def test_help_shows_each_signature():
    assert str(inspect.signature(nl.elu)) == "(x, alpha=1.0, *, bias=None, out=None)"
    assert "softmin(x, axis=-1, *, temperature=1.0, where=None, dtype=None, out=None)" in pydoc.plain(
        pydoc.render_doc(nl.softmin)
    )


def test_import_loads_nothing_heavier_than_numpy():
    heavy = {"llvmlite", "torch", "jax", "pandas", "scipy", "sklearn", "matplotlib", "rich", "typer", "dask", "xarray"}
    assert run_python(f"import sys, nonlin; print(sys.modules.keys() & {heavy})") == "set()"
