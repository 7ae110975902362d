"""Under jax.jit on the CPU, a large call runs nonlin's kernel. Exported and sharded programs use XLA's operations."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from tests.interop.calls import CALLS, assert_matches_numpy, run_call
from tests.support import run_python, sample_normal

X = sample_normal(100, 130, dtype=np.float32)
WEIGHT = sample_normal(130, seed=1, dtype=np.float32)
LABELS = np.arange(100)


def count_custom_calls(function, *arrays):
    return jax.jit(function).lower(*arrays).as_text().count("@nonlin_")


@pytest.mark.parametrize("name", CALLS)
def test_kernel_calls_match_numpy(name, monkeypatch):
    monkeypatch.setattr("nonlin.kernels.kernel_spec.KernelSpec.should_call_kernel", lambda *_: True)
    jax.clear_caches()
    with jax.enable_x64():
        assert_matches_numpy(name, jax.jit(lambda: run_call(name, lambda array, *_: jnp.asarray(array)))())


def test_values_and_gradients_are_bitwise_equal_to_numpy():
    value, pull_back = jax.vjp(jax.jit(lambda x, weight: nl.layer_norm(nl.gelu(4 * x), weight=weight)), X, WEIGHT)
    hidden = nl.gelu(4 * X)
    assert_array_equal(value, nl.layer_norm(hidden, weight=WEIGHT))
    assert_array_equal(pull_back(X)[1], nl.layer_norm.vjp(hidden, X, weight=WEIGHT, wrt="weight"))


def test_small_or_memory_bound_calls_use_xla_operations_and_log_the_reason(caplog):
    jax.clear_caches()  # The reason is logged when a program is lowered.
    caplog.set_level(logging.DEBUG, "nonlin.interop")
    assert count_custom_calls(nl.gelu, X) == 1
    assert "using XLA's operations" not in caplog.text
    assert count_custom_calls(nl.gelu, X[0]) == 0
    assert count_custom_calls(nl.relu, X) == 0
    assert "using XLA's operations: the call is small or memory-bound" in caplog.text


def test_scan_vmap_bfloat16_and_long_rows():
    scanned = jax.lax.map(nl.tanh, jnp.stack([X, -X]))
    assert_allclose(scanned, jax.vmap(nl.tanh)(jnp.stack([X, -X])), atol=1e-7)
    assert_allclose(nl.silu(jnp.asarray(X, jnp.bfloat16)).astype(float), jax.nn.silu(X), rtol=0.03, atol=1e-3)
    long_row = jnp.asarray(sample_normal(400_000))
    assert_allclose(nl.softmax(long_row), jax.nn.softmax(long_row), rtol=1e-5)


def test_exported_program_has_no_custom_call_and_logs_the_reason(caplog):
    caplog.set_level(logging.DEBUG, "nonlin.interop")
    exported = jax.export.export(jax.jit(nl.gelu))(X)
    assert "nonlin_" not in exported.mlir_module()
    assert "using XLA's operations: the exported program must run without nonlin" in caplog.text
    assert_allclose(exported.call(X), jax.nn.gelu(X, approximate=False), atol=1e-6)


def test_calls_need_no_implicit_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        compute_gradient = jax.grad(lambda x: nl.cross_entropy(nl.gelu(x, bias=WEIGHT), LABELS[:4], weight=abs(WEIGHT)))
        assert np.isfinite(compute_gradient(jnp.asarray(X[:4]))).all()


def test_sharded_gradients_match_unsharded_ones_without_custom_calls():
    program = """
        import jax, numpy as np, nonlin as nl
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        x = np.random.default_rng(0).normal(size=(128, 200)).astype("f4")
        labels = np.arange(128)
        bias = x[0]
        weight = abs(x[1])
        def compute_loss(x, bias):
            return nl.cross_entropy(nl.softmax(nl.gelu(x, bias=bias)) + nl.sparsemax(x), labels, weight=weight)
        step = jax.jit(jax.grad(compute_loss, (0, 1)))
        expected = step(x, bias)
        for axis_type in (AxisType.Auto, AxisType.Explicit):
            mesh = jax.make_mesh((2,), ("d",), axis_types=(axis_type,))
            for spec in (P("d", None), P(None, "d")):
                with jax.set_mesh(mesh):
                    sharded = jax.device_put(x, NamedSharding(mesh, spec))
                    assert "@nonlin_" not in step.lower(sharded, bias).as_text()
                    for actual, reference in zip(step(sharded, bias), expected):
                        np.testing.assert_allclose(actual, reference, atol=1e-7)
        print("passed")
    """
    assert run_python(program, JAX_NUM_CPU_DEVICES="2") == "passed"
