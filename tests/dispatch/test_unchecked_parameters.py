"""Where a call cannot raise for an invalid parameter or class index, its values and gradients are NaN."""

from math import inf, nan

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nonlin as nl
from nonlin import ops

X = np.float32([[0.1, 0.7, 0.4, 0.9], [0.3, 0.2, 0.8, 0.5]])
TARGET = np.array([1, 3])


@nl.activation(domain=["low <= high", "weights > 0"])
def bounded(x, low=0.0, high=1.0, weights=(1.0, 2.0)):
    return ops.where(x < low, 0, ops.where(x > high, weights[0], weights[1] * x))


def find_invalid_value(activation, name):
    """Return a value outside the declared domain if there is one, and otherwise NaN."""
    for value in (-1.0, 0.0, 1e9, -1e9, inf):
        try:
            activation.bind(**{name: value})
        except ValueError:
            return value
    return nan


def list_catalog_cases():
    for activation in nl.catalog().values():
        names = {name for condition in activation.operation.domain for name in condition.names}
        for name in sorted(names):
            yield pytest.param(activation, name, id=f"{activation.name}-{name}")


def call_activation(activation, x, target, **parameters):
    other_inputs = {"gated": [x], "loss": [target]}.get(activation.kind, [])
    return activation(x, *other_inputs, **parameters)


# Each runner returns `function(X, TARGET, value)`, and the gradients of its sum with respect to X and `value`.


def run_in_vmap(function, value):
    x = torch.tensor(X, requires_grad=True)
    value = torch.tensor(value, requires_grad=True)
    y = torch.func.vmap(lambda value: function(x, torch.tensor(TARGET), value))(value[None])[0]
    return [tensor.detach().numpy() for tensor in (y, *torch.autograd.grad(y.sum(), (x, value)))]


def run_in_jit(function, value):
    def compute_value_and_gradients(x, target, value):
        y, vjp_function = jax.vjp(lambda x, value: function(x, target, value), x, value)
        return y, *vjp_function(jax.numpy.ones_like(y))

    return jax.jit(compute_value_and_gradients)(X, TARGET, np.float32(value))


def run_in_export(function, value):
    module = type("Call", (torch.nn.Module,), {"forward": lambda self, *inputs: function(*inputs)})()
    x, target, value = torch.tensor(X), torch.tensor(TARGET), torch.tensor(value)
    with torch.no_grad():
        program = torch.export.export(module, (x, target, value))
    y = program.module()(x.requires_grad_(), target, value.requires_grad_())
    gradients = torch.autograd.grad(y.sum(), (x, value), materialize_grads=True)
    return [tensor.detach().numpy() for tensor in (y, *gradients)]


RUNNERS = [run_in_vmap, run_in_jit, run_in_export]


@pytest.mark.parametrize(("activation", "name"), list(list_catalog_cases()))
def test_catalog_parameter_outside_domain_gives_nan(activation, name):
    value = find_invalid_value(activation, name)
    results = run_in_vmap(lambda x, target, value: call_activation(activation, x, target, **{name: value}), value)
    assert all(np.isnan(result).all() for result in results)


@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize(
    ("activation", "name", "value"),
    [
        (nl.softmax, "temperature", -1.0),
        (nl.prelu, "weight", inf),
        (nl.threshold.bind(value=0.0), "threshold", nan),
        (nl.cross_entropy, "label_smoothing", 1.5),
        (bounded, "low", 2.0),
        (bounded, "weights", [1.0, -1.0]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_parameter_gives_nan(run, activation, name, value):
    results = run(lambda x, target, value: call_activation(activation, x, target, **{name: value}), value)
    assert all(np.isnan(result).all() for result in results)


@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize("temperature", [[[-1.0], [2.0]], [[1.0, -1.0, 1.0, 1.0], [2.0] * 4]])
def test_invalid_temperature_affects_only_its_row(run, temperature):
    y, gradient, _ = run(lambda x, _, value: nl.logsumexp(x, temperature=value), temperature)
    assert np.isnan(y[0]) and np.isnan(gradient[0]).all()
    exponentials = np.exp(X[1] / 2)
    assert_allclose(y[1], np.log(exponentials.sum()), rtol=1e-6)
    assert_allclose(gradient[1], exponentials / exponentials.sum() / 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("run", "offset", "is_weighted"),
    [(run_in_vmap, -2, False), (run_in_jit, -2, False), *((run, 3, True) for run in RUNNERS)],
)
def test_class_index_out_of_range_gives_nan(run, offset, is_weighted):
    def compute_loss(x, target, weight):
        shifted = target + offset * (target == 1) + (0 * weight[0] > 1)  # depends on `weight`, so vmap batches it
        loss = nl.cross_entropy(x, shifted, weight=weight if is_weighted else None, reduction="none")
        return loss + 0 * weight[0]

    y, gradient, _ = run(compute_loss, [1.0] * 4)
    assert np.isnan(y[0]) and np.isnan(gradient[0]).all()
    probabilities = np.exp(X[1]) / np.exp(X[1]).sum()
    assert_allclose(y[1], -np.log(probabilities[3]), rtol=1e-6)
    assert_allclose(gradient[1], probabilities - [0, 0, 0, 1], rtol=1e-6)


def test_exported_pytorch_operator_raises_for_negative_class_index():
    with pytest.raises(IndexError, match="out of bounds"):
        run_in_export(lambda x, target, _: nl.cross_entropy(x, target - 2), 0.0)


def test_onnx_gives_nan_for_negative_class_index():
    onnxruntime = pytest.importorskip("onnxruntime")
    module = type("Loss", (torch.nn.Module,), {"forward": lambda self, x, target: nl.cross_entropy(x, target)})()
    exported = torch.onnx.export(module.eval(), (torch.tensor(X), torch.tensor(TARGET)), verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    valid_loss, invalid_loss = (session.run(None, {"x": X, "target": target})[0] for target in (TARGET, TARGET - 2))
    assert_allclose(valid_loss, np.mean(np.log(np.exp(X).sum(1)) - X[[0, 1], TARGET]), rtol=1e-6)
    assert np.isnan(invalid_loss)


def test_compiled_kernel_gives_nan_for_invalid_channel():
    x = torch.randn(100, 100, requires_grad=True)
    beta = torch.ones(100).index_fill(0, torch.tensor(7), -1)
    y = torch.compile(lambda x, beta: nl.softplus(x, beta=beta), fullgraph=True, backend="aot_eager")(x, beta)
    results = y, torch.autograd.grad(y.sum(), x)[0]
    for result, expected in zip(results, (torch.nn.functional.softplus(x), x.sigmoid()), strict=True):
        torch.testing.assert_close(result, expected.masked_fill(beta < 0, nan), equal_nan=True)


def test_derivative_methods_give_nan_for_invalid_parameter():
    def compute_derivatives(x, value):
        softmax = nl.softmax.bind(temperature=value)
        elu = nl.elu.bind(alpha=value)
        return softmax.jacobian(x), softmax.jvp(x, x), softmax.vjp(x, x), elu.derivative(x, from_output=True)

    assert all(np.isnan(result).all() for result in jax.jit(compute_derivatives)(X, -1.0))
