"""JAX arrays under jit, grad, vmap and the other transformations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from jax.test_util import check_grads

import nonlin as nl
from nonlin import ops
from tests.interop.calls import CALLS, OPERANDS, ConvertedOperands, assert_matches_numpy, get_operand, run_call
from tests.support import list_activations

X = get_operand("x")
GRAD = get_operand("grad")


@pytest.fixture
def enable_x64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("name", CALLS)
def test_jitted_calls_match_numpy(name, enable_x64):
    arrays = {key: array for key, (_, array) in OPERANDS.items()}
    results = jax.jit(lambda traced: run_call(name, lambda _array, _dims, key: traced[key]))(arrays)
    assert_matches_numpy(name, results)


@pytest.mark.parametrize("name", ["custom elementwise", "wrt", "softmax", "sparsemax", "cross_entropy", "mse"])
def test_gradients_in_every_operand_match_finite_differences(name, enable_x64):
    float_operands = {key: array for key, (_, array) in OPERANDS.items() if array.dtype == float}
    function = jax.jit(lambda operands: CALLS[name](ConvertedOperands(lambda array, _, key: operands.get(key, array))))
    check_grads(function, (float_operands,), order=1, eps=1e-6)


def test_grad_matches_declared_derivatives_at_kinks_and_special_values():
    activations = list_activations("elementwise")
    x = np.array([-np.inf, -1e30, -100, -1, 0, 0.5, 100, 1e30, np.inf, np.nan], np.float32)
    results = jax.jit(lambda x: [jax.vmap(jax.value_and_grad(activation))(x) for activation in activations])(x)
    for activation, (value, derivative) in zip(activations, results, strict=True):
        np.testing.assert_allclose(value, activation(x), rtol=1e-5, atol=1e-30, err_msg=activation.name)
        np.testing.assert_allclose(derivative, activation.derivative(x), rtol=1e-5, atol=1e-7, err_msg=activation.name)


def test_higher_derivatives_of_softplus_at_zero():
    function = nl.softplus
    derivatives = []
    for differentiate in (jax.grad, jax.jacfwd, jax.grad, jax.grad):
        function = differentiate(function)
        derivatives.append(float(jax.jit(function)(jnp.zeros(()))))
    assert derivatives == pytest.approx([1 / 2, 1 / 4, 0, -1 / 8])


def test_cross_entropy_hessian_matches_closed_form(enable_x64):
    probabilities = np.exp(X[0]) / np.exp(X[0]).sum()
    hessian = jax.jit(jax.hessian(lambda x: nl.cross_entropy(x, 2)))(X[0])
    np.testing.assert_allclose(hessian, np.diag(probabilities) - np.outer(probabilities, probabilities), atol=1e-14)


def test_unselected_branch_does_not_affect_the_gradient():
    root = nl.activation(lambda x: ops.where(x > 0, ops.sqrt(x), 0))
    x = jnp.array([-1.0, 4.0])
    for function in (root, lambda x: jnp.sqrt(nl.relu(x))):
        assert jax.jit(jax.grad(lambda x, function=function: function(x).sum()))(x).tolist() == [0, 0.25]


def test_masked_non_finite_elements_get_zero_gradient():
    _, pull_back = jax.vjp(partial(nl.log_softmax, where=np.array([True, False, True])), jnp.array([0, jnp.nan, 0]))
    np.testing.assert_allclose(pull_back(jnp.array([1, jnp.inf, 0]))[0], [0.5, 0, -0.5])


def test_vmap_over_any_axis_of_any_operand(enable_x64):
    temperatures = np.array([0.5, 2.0])
    inner = jax.vmap(lambda x, temperature: nl.softmax(x, temperature=temperature), (1, None))
    mapped = jax.vmap(inner, (None, 0))(jnp.asarray(X), temperatures)
    np.testing.assert_allclose(mapped, jax.nn.softmax(X.T / temperatures[:, None, None]), rtol=1e-12)


def test_transpose_of_vjp_matches_jvp(enable_x64):
    (tangent,) = jax.linear_transpose(lambda g: nl.log_softmax.vjp(X, g), GRAD)(jnp.asarray(GRAD))
    np.testing.assert_allclose(tangent, jax.jvp(jax.nn.log_softmax, (X,), (GRAD,))[1], rtol=1e-11)


def test_gradients_under_shard_map_and_checkpoint():
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    row_sharding = PartitionSpec("rows")

    def compute_gradients(function):
        sharded = jax.shard_map(function, mesh=mesh, in_specs=(row_sharding, PartitionSpec()), out_specs=row_sharding)
        return jax.jit(jax.grad(lambda x, bias: (sharded(x, bias) * GRAD).sum(), (0, 1)))(X, GRAD[0])

    actual_gradients = compute_gradients(jax.checkpoint(lambda x, bias: nl.softmax(nl.relu(x, bias=bias))))
    expected_gradients = compute_gradients(lambda x, bias: jax.nn.softmax(jax.nn.relu(x + bias)))
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_dtype_promotion():
    half = jnp.ones(3, jnp.bfloat16)
    assert jax.jit(nl.elu)(half, 0.5).dtype == jax.grad(lambda x: nl.mse(x, half))(half).dtype == jnp.bfloat16
    assert nl.relu(jnp.arange(3)).dtype == nl.relu(half, bias=np.ones(3)).dtype == jnp.float32


def test_concrete_values_are_validated_and_traced_ones_give_nan():
    x = jnp.ones((1, 3))
    invalid_target = jnp.array([3])
    weight = jnp.ones(3)
    with pytest.raises(ValueError, match="class index 3"):
        nl.cross_entropy(x, invalid_target, weight=weight)
    assert jnp.isnan(jax.jit(lambda x: nl.cross_entropy(x, invalid_target, weight=weight))(x))
    with pytest.raises(ValueError, match="beta > 0"):
        jax.jit(lambda x: nl.softplus(x, beta=-np.ones(3)))(x)
    with pytest.raises(TypeError, match="immutable"):
        nl.relu(x, out=x)
    with pytest.raises(TypeError, match="real numbers"):
        nl.relu(x * 1j)
