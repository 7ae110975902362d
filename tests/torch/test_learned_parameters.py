"""Modules with learned parameters: domain constraints, per-channel vectors, and substitution into a model."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nonlin as nl
import nonlin.torch as nlt
from tests.published_formulas import PUBLISHED_ACTIVATIONS, PUBLISHED_FORMULAS, TORCH_OPS


@pytest.mark.parametrize(
    ("name", "learn", "invalid_values"),
    [
        ("softplus", ["beta"], [-3]),
        ("celu", ["alpha"], [0]),
        ("softshrink", ["lambd"], [-1]),
        ("hardtanh", ["min_val", "max_val"], [2, -2]),
        ("entmax", ["temperature", "alpha"], [0, 0.5]),
    ],
)
def test_out_of_domain_parameter_is_clamped_and_receives_gradient(name, learn, invalid_values):
    module = nlt.Activation(name, learn)
    module.load_state_dict({key: torch.tensor(float(value)) for key, value in zip(learn, invalid_values, strict=True)})
    y = module(torch.linspace(-3, 3, 8))
    (y * torch.arange(8)).sum().backward()

    assert y.isfinite().all()
    assert all(parameter.grad.isfinite() for parameter in module.parameters())
    assert name == "entmax" or any(parameter.grad != 0 for parameter in module.parameters())
    assert [value.item() for value in module.state_dict().values()] == invalid_values


def test_in_domain_parameter_is_not_clamped():
    module = nlt.Activation(nl.softplus, ["beta"], beta=1e-8)
    x = torch.randn(5)
    assert torch.equal(module(x), nl.softplus(x, beta=module.beta))


def test_parameter_without_gradient_cannot_be_listed_in_learn():
    with pytest.raises(ValueError, match="threshold cannot be learned"):
        nlt.Activation(nl.step, learn=["threshold"])

    module = nlt.Activation(nl.step, threshold=nn.Parameter(torch.zeros(())))
    module.load_state_dict({"threshold": torch.ones(())})


def test_vector_parameter_gets_one_column_per_channel():
    module = nlt.Activation(PUBLISHED_ACTIVATIONS["pade"], ["a", "b"], channels=3)
    x = torch.randn(2, 3, 5)
    assert (module.a.shape, module.b.shape) == ((6, 3), (4, 3))

    expected = PUBLISHED_FORMULAS["pade"](TORCH_OPS, x, module.a[..., None], module.b[..., None])
    parameters = [module.a, module.b]
    assert_close(torch.autograd.grad(module(x).sum(), parameters), torch.autograd.grad(expected.sum(), parameters))


def test_each_attribute_gets_separate_copy_of_substitute_module():
    relu = nn.ReLU()
    snake = nlt.Activation(nl.snake, learn=["alpha"])
    model = nn.Sequential(nn.Linear(2, 2), relu, nn.Linear(2, 2), relu).double()

    assert nlt.patch(model, {"relu": snake}) == ["1", "3"]
    assert len({id(module.alpha) for module in (snake, model[1], model[3])}) == 3
    assert model[1].alpha.dtype is torch.float64
    assert nlt.patch(model, {"relu": snake}) == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LayerNorm", {"normalized_shape": (3, 8)}),
        ("LayerNorm", {"normalized_shape": 8, "bias": False, "eps": 0.1}),
        ("RMSNorm", {"normalized_shape": 8}),
        ("RMSNorm", {"normalized_shape": 8, "elementwise_affine": False}),
        ("RReLU", {}),
    ],
)
def test_norms_and_rrelu_match_torch_values_and_gradients(name, arguments):
    reference = getattr(nn, name)(**arguments).eval()
    drop_in = getattr(nlt, name)(**arguments).eval()
    state = {key: torch.randn_like(value) for key, value in reference.state_dict().items()}
    drop_in.load_state_dict(state)
    reference.load_state_dict(state)
    x = torch.randn(2, 3, 8, requires_grad=True)
    cotangent = torch.randn(2, 3, 8)

    def compute_value_and_gradients(module):
        y = module(x)
        return y, torch.autograd.grad(y, [x, *module.parameters()], cotangent)

    assert_close(compute_value_and_gradients(drop_in), compute_value_and_gradients(reference))


def test_rrelu_samples_one_slope_per_element_in_training():
    x = torch.full((10_000,), -1.0, requires_grad=True)
    y = nlt.RReLU(0.1, 0.3)(x)
    assert y.min() >= -0.3
    assert y.max() <= -0.1
    assert y.std().item() == pytest.approx(0.2 / 12**0.5, rel=0.05)
    assert_close(torch.autograd.grad(y.sum(), x)[0], -y)
