"""The measurements of `diagnose` on a PyTorch module, the inputs that it accepts, and the state that it restores."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from nonlin.diagnostics import diagnose
from tests.diagnostics.torch_models import (
    Decorated,
    Lambda,
    build_batch,
    build_cnn,
    build_conv,
    build_mlp,
    get_gradient_rms_values,
    train_with_adam,
    with_reentrant_checkpoint,
)

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")


@pytest.fixture(scope="module")
def batch(digits):
    return build_batch(digits, 256)


@pytest.mark.parametrize("activation", [torch.relu, torch.relu_, lambda z: F.relu(z, inplace=True)])
def test_measurements_match_autograd(activation, batch):
    X, y = batch
    model = build_mlp(activation, 1, gain=1.0, bias=-0.7)
    z = model[0](X)
    (gradient,) = torch.autograd.grad(F.cross_entropy(model[2](z.relu()), y), z)

    (layer,) = diagnose(model, X, y).layers
    assert layer.dead == (z <= 0).all(0).float().mean() > 0
    assert layer.mean == pytest.approx(z.relu().mean().item())
    assert layer.gradient_rms == pytest.approx(gradient.square().mean().sqrt().item())


def test_convolution_units_are_channels(batch):
    model = build_cnn(build_conv(1, 16), nn.ReLU())
    model[1].bias.data = torch.tensor([-50.0] * 12 + [1.0] * 4)
    (layer,) = diagnose(model, *batch).layers
    assert (layer.units, layer.dead) == (16, 0.75)


def test_shared_module_is_reported_once_per_call(batch):
    shared = nn.Tanh()
    report = diagnose(nn.Sequential(nn.Linear(64, 9), shared, nn.Linear(9, 9), shared, nn.Linear(9, 10)), *batch)
    assert [layer.name for layer in report.layers] == ["model.1", "model.1 #2"]


def test_layers_inside_reentrant_checkpoint_are_measured(batch):
    X, y = batch
    model = build_mlp(nn.Tanh, 3)
    original_apply = CheckpointFunction.apply
    expected = diagnose(model, X, y)

    checkpointed_blocks = [Decorated(with_reentrant_checkpoint, block) for block in (model[1:4], model[4:])]
    report = diagnose(nn.Sequential(model[0], *checkpointed_blocks), X, y)
    assert get_gradient_rms_values(report) == get_gradient_rms_values(expected)
    assert report.findings == []
    assert all(parameter.grad is None for parameter in model.parameters())

    assert diagnose(Decorated(with_reentrant_checkpoint, model), X.clone().requires_grad_(), y).findings == []
    assert CheckpointFunction.apply == original_apply


def test_model_input_and_rng_state_are_unchanged(batch):
    X, y = batch
    model = nn.Sequential(nn.ELU(inplace=True), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), build_mlp(nn.ReLU))
    train_with_adam(model, X.clone(), y, step_count=1)
    model[2].eval()
    original = copy.deepcopy(model)
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    rng_state = torch.get_rng_state()
    centered_input = X - 0.5

    with torch.no_grad():
        assert diagnose(model, centered_input, y) == diagnose(model, centered_input, y)
    with pytest.raises(RuntimeError):
        diagnose(model, X[:, :5], y)

    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], gradients, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [module.training for module in original.modules()]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(centered_input, X - 0.5)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_equivalent_batch_and_loss_formats_give_same_gradients(batch):
    class DictOutputModel(nn.Sequential):
        def forward(self, pixels, labels=None):
            logits = super().forward(pixels)
            return {"logits": logits, "loss": None if labels is None else F.cross_entropy(logits, labels)}

    X, y = batch
    model = build_mlp(nn.Tanh)
    expected = get_gradient_rms_values(diagnose(model, X, y))
    for report in (
        diagnose(model, X.double().numpy(), y.tolist()),
        diagnose(model, X, y, loss=nn.CrossEntropyLoss()),
        diagnose(model, X, loss=lambda output: F.cross_entropy(output, y)),
        diagnose(DictOutputModel(*model), {"pixels": X, "labels": y}),
        diagnose(DictOutputModel(*model), {"pixels": X}, y),
        diagnose(DictOutputModel(*model), (X, y)),
        diagnose(nn.Sequential(Lambda(lambda inputs: inputs["pixels"]), model), {"pixels": X}, y),
        diagnose(Lambda(lambda x: checkpoint(model, x, use_reentrant=False)), X, y),
        diagnose(copy.deepcopy(model).requires_grad_(False), X, y),
    ):
        assert get_gradient_rms_values(report) == pytest.approx(expected)


def test_large_batch_is_sampled_unless_model_or_loss_needs_all_rows(caplog):
    X = torch.randn(20_000, 2)
    y = (X[:, 0] > 0).long()
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))
    train_with_adam(model, X[:200], y[:200], learning_rate=0.1)
    for report in (diagnose(model, X, y, trained=True), diagnose(model, X.numpy(), y.numpy(), trained=True)):
        assert report.findings == []
        assert "4,096 of the 20,000 rows" in report.notes[0]

    neighbors = torch.randperm(len(X))
    graph_model = nn.Sequential(Lambda(lambda x: x + x[neighbors]), model)
    with caplog.at_level(logging.DEBUG, "nonlin.diagnostics.torch"):
        assert diagnose(graph_model, X, y).rows == len(X)
    assert "the pass failed on a sample" in caplog.text
    assert diagnose(model, X, loss=lambda output: F.cross_entropy(output, y)).rows == len(X)


def test_small_batch_adds_report_note(batch):
    X, y = batch
    assert "fewer than 32 rows" in str(diagnose(build_mlp(nn.Tanh), X[:31], y[:31]))
    assert diagnose(build_mlp(nn.Tanh), X[:32], y[:32]).notes == []


def test_invalid_batch_raises_value_error(batch):
    X, y = batch
    for arguments, message in [
        ((X / 0, y), "NaN"),
        ((X[:0], y[:0]), "one row"),
        ((X, y + 1), "0 to 9"),
        ((X, y[:9]), "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            diagnose(build_mlp(nn.ReLU), *arguments)
