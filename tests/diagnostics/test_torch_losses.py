"""`diagnose` checks a PyTorch network's output against its loss, and compares the loss with a constant baseline."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nonlin as nl
from nonlin.diagnostics import diagnose
from tests.diagnostics.torch_models import build_batch, build_mlp, get_finding_kinds, train_with_adam

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")


@pytest.fixture(scope="module")
def batch(digits):
    return build_batch(digits, 256)


def compute_entropy(probabilities):
    return -torch.xlogy(probabilities, probabilities).sum()


def compute_class_entropy(y):
    return compute_entropy(y.bincount() / len(y))


def compute_binary_entropy(y):
    return compute_entropy(torch.stack([y.mean(), 1 - y.mean()]))


def compute_negative_log_likelihood(probabilities, y):
    return -probabilities.gather(1, y[:, None]).log().mean()


def to_binary_column(y):
    return (y[:, None] > 6).float()


def to_float_column(y):
    return y[:, None].float()


# (output activation, target encoder, loss, closed form of the best constant's loss)
LOSS_CASES = {
    "cross-entropy": (nn.Identity(), torch.clone, F.cross_entropy, compute_class_entropy),
    "nonlin's cross-entropy": (nn.Identity(), torch.clone, nl.cross_entropy, compute_class_entropy),
    "log-likelihood": (nn.LogSoftmax(1), torch.clone, F.nll_loss, compute_class_entropy),
    "hand-written": (nn.Softmax(1), torch.clone, compute_negative_log_likelihood, compute_class_entropy),
    "binary": (nn.Sigmoid(), to_binary_column, F.binary_cross_entropy, compute_binary_entropy),
    "binary logits": (nn.Identity(), to_binary_column, F.binary_cross_entropy_with_logits, compute_binary_entropy),
    "squared error": (nn.Identity(), to_float_column, F.mse_loss, lambda y: y.var(correction=0)),
    "absolute error": (nn.Identity(), to_float_column, F.l1_loss, lambda y: (y - y.median()).abs().mean()),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(),
        nn.L1Loss(),
        F.huber_loss,
        lambda output, y: (output - y).square().mean(),
        lambda output, y: abs(y - output),
    ],
)
def test_broadcasting_target_is_reported(loss, batch):
    X, labels = batch
    vector_target = labels.float()
    column_target = vector_target[:, None]
    column_model = build_mlp(nn.ReLU, output_count=1)
    vector_model = nn.Sequential(column_model, nn.Flatten(0))

    assert get_finding_kinds(diagnose(column_model, X, vector_target, loss=loss)) == ["output"]
    assert get_finding_kinds(diagnose(vector_model, X, column_target, loss=loss)) == ["output"]
    assert get_finding_kinds(diagnose(column_model, X, column_target, loss=loss)) == []
    assert get_finding_kinds(diagnose(vector_model, X, vector_target, loss=loss)) == []


def test_softmax_over_batch_in_loss_or_over_single_value_is_reported(batch):
    X, y = batch
    report = diagnose(build_mlp(nn.ReLU), X, y, loss=lambda output, y: F.nll_loss(output.log_softmax(0), y))
    assert get_finding_kinds(report) == ["output"]

    single_output_model = build_mlp(nn.ReLU, output_count=1).append(nn.Softmax(1))
    report = diagnose(single_output_model, X, (y[:, None] > 4).float(), loss=nn.BCELoss())
    assert get_finding_kinds(report)[0] == "output"


@pytest.mark.parametrize(
    ("output_activation", "loss", "expected_kinds"),
    [
        (nn.Sigmoid(), nn.BCELoss(), []),
        (nn.Sigmoid(), None, []),
        (nn.Identity(), nn.BCEWithLogitsLoss(), []),
        (nn.Sigmoid(), nn.BCEWithLogitsLoss(), ["output"]),
        (nn.Softplus(), nn.MSELoss(), []),
        (nn.Softplus(), lambda output, y: F.mse_loss(output, y - 0.5), ["output"]),
    ],
)
def test_output_activation_is_checked_against_loss(output_activation, loss, expected_kinds, batch):
    X, y = batch
    model = build_mlp(nn.ReLU, output_count=1).append(output_activation)
    assert get_finding_kinds(diagnose(model, X, (y[:, None] > 4).float(), loss=loss)) == expected_kinds


@pytest.mark.parametrize(("output_activation", "expected_kinds"), [(nn.LogSoftmax(1), []), (nn.Softmax(1), ["output"])])
def test_nll_loss_requires_log_probabilities(output_activation, expected_kinds, batch):
    model = build_mlp(nn.ReLU).append(output_activation)
    assert get_finding_kinds(diagnose(model, *batch, loss=nn.NLLLoss())) == expected_kinds


@pytest.mark.parametrize("name", LOSS_CASES)
def test_trained_module_is_compared_with_best_constant(name, batch):
    output_activation, encode_targets, loss, compute_constant_loss = LOSS_CASES[name]
    X, labels = batch
    y = encode_targets(labels)
    model = build_mlp(nn.ReLU, output_count=10 if y.ndim == 1 else 1).append(output_activation)
    assert diagnose(model, X, y, loss=loss).findings == []

    reports = [diagnose(model, X, y, loss=loss, trained=True)]
    if name != "hand-written":  # The targets in a closure are visible only in the call of a known loss.
        reports.append(diagnose(model, X, loss=lambda output: loss(output, y), trained=True))
    expected_gain = 1 - (loss(model(X), y) / compute_constant_loss(y)).item()
    for report in reports:
        finding = report.findings[-1]
        assert (finding.kind, finding.cause) == ("not_learning", "little_training")
        assert finding.value == pytest.approx(expected_gain, abs=1e-4)

    train_with_adam(model, X, y, learning_rate=0.01, step_count=50, loss=loss)
    assert "not_learning" not in get_finding_kinds(diagnose(model, X, y, loss=loss, trained=True))


def test_baseline_for_internal_loss_ignores_padding():
    class Tagger(nn.Sequential):
        def forward(self, tokens, labels):
            return {"loss": F.cross_entropy(super().forward(tokens).transpose(1, 2), labels)}

    tokens = torch.randint(20, (40, 12))
    labels = (tokens % 3).masked_fill(tokens > 14, -100)
    model = Tagger(nn.Embedding(20, 8), nn.Tanh(), nn.Linear(8, 3))
    expected_gain = 1 - model(tokens, labels)["loss"] / compute_class_entropy(labels[labels >= 0])
    finding = diagnose(model, (tokens, labels), trained=True).findings[-1]
    assert (finding.kind, finding.value) == ("not_learning", pytest.approx(expected_gain.item(), abs=1e-5))


def test_frozen_network_is_reported_as_not_learning(batch):
    (finding,) = diagnose(build_mlp(nn.ReLU).requires_grad_(False), *batch, trained=True).findings
    assert finding.cause == "no_gradient"
    assert "requires_grad_" in finding.advice


def test_learning_is_not_evaluated_without_targets(batch):
    X, _ = batch
    report = diagnose(build_mlp(nn.ReLU), X, trained=True)
    assert report.findings == []
    assert "learning was not evaluated" in report.notes[0]
