"""`watch` matches autograd, records the first step of each finding, and changes neither the model nor its training."""

import copy
import io
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from sklearn import neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nonlin as nl
import nonlin.torch as nlt
from nonlin.sklearn import MLPClassifier, MLPRegressor
from nonlin.sklearn.backpropagation import STEP_CALLBACKS
from tests.diagnostics.torch_models import build_batch

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.usefixtures("seeded_on_one_thread"),
]

ACTIVATION_FACTORIES = {
    "function": lambda: torch.relu,
    "sigmoid": nn.Sigmoid,
    "in place": lambda: nn.ELU(inplace=True),
    "output modified": lambda: lambda z: F.gelu(z).mul_(2),
    "learned": lambda: nn.PReLU(32),
    "random": lambda: nn.Sequential(nn.RReLU(), nn.Dropout(), nn.BatchNorm1d(32)),
    "nonlin": lambda: nlt.GELU(),
    "nonlin random": lambda: nlt.RReLU(inplace=True),
    "gated": lambda: lambda z: nl.swiglu(z, z.detach() + 1),
    "checkpoint": lambda: lambda z: checkpoint(F.silu, z, use_reentrant=False),
    "reentrant checkpoint": lambda: lambda z: checkpoint(F.silu, z, use_reentrant=True),
    "attention": lambda: nn.TransformerEncoderLayer(32, 2, 16),
}


@pytest.fixture(scope="module")
def batch(digits):
    return build_batch(digits, 128)


class DigitClassifier(nn.Module):
    """Has two hidden layers, with `activation` and tanh, so each measured step adds two rows to the history."""

    def __init__(self, activation=torch.relu):
        super().__init__()
        self.first = nn.Linear(64, 32)
        self.activation = activation
        self.second = nn.Linear(32, 32)
        self.tanh = nn.Tanh()
        self.last = nn.Linear(32, 10)

    def forward(self, x):
        return self.last(self.tanh(self.second(self.activation(self.first(x)))))


def train_with_sgd(model, batch, step_count):
    X, y = batch
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(step_count):
        optimizer.zero_grad()
        F.cross_entropy(model(X), y).backward()
        optimizer.step()


def train_with_grad_scaler(model, batch, step_count):
    """Train in float16 under a watch. Return the watch, and the number of steps that the scaler skipped."""
    X, y = batch
    initial_scale_exponent = 30
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", 2.0**initial_scale_exponent)
    with nl.watch(model, every=1) as watch:
        for _ in range(step_count):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(X), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return watch, initial_scale_exponent - np.log2(scaler.get_scale())


@pytest.mark.parametrize("name", ACTIVATION_FACTORIES)
def test_watched_module_trains_bit_identically(name, batch):
    results = []
    for is_watched in (False, True):
        torch.manual_seed(0)
        model = DigitClassifier(ACTIVATION_FACTORIES[name]())
        with nl.watch(model, every=2) if is_watched else nullcontext() as watch:
            train_with_sgd(model, batch, 5)
        results.append([model.state_dict(), [parameter.grad for parameter in model.parameters()], torch.rand(3)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert watch.history.step.tolist() == [0, 0, 2, 2, 4, 4]
    assert watch.findings == []


@pytest.mark.parametrize("name", ["function", "sigmoid", "in place", "output modified", "nonlin", "gated"])
def test_measurements_match_autograd(name, batch):
    X, y = batch
    model = DigitClassifier(ACTIVATION_FACTORIES[name]())
    nn.init.constant_(model.first.bias, -0.3)
    with nl.watch(model, every=1) as watch:
        for _ in range(3):
            z = model.first(X)
            hidden = model.activation(z.clone())
            (gradient,) = torch.autograd.grad(F.cross_entropy(model.last(model.second(hidden).tanh()), y), z)
            train_with_sgd(model, batch, 1)

            row = watch.history.iloc[-2]
            assert row.gradient_rms == pytest.approx(gradient.square().mean().sqrt().item(), rel=1e-5)
            if name == "function":
                assert row.dead == (z <= 0).all(0).float().mean() > 0
                assert row["mean"] == pytest.approx(hidden.mean().item(), rel=1e-5)
    assert list(watch.history) == ["step", "layer", "dead", "saturated", "mean", "gradient_rms"]
    assert watch.history.layer[:2].tolist() == [layer.name for layer in nl.diagnose(model, X, y).layers]


def test_finding_records_first_step_and_clears_after_recovery(batch):
    model = DigitClassifier()
    with nl.watch(model, every=5) as watch:
        train_with_sgd(model, batch, 12)
        model.first.bias.data[:24] = -50
        train_with_sgd(model, batch, 10)
        model.second.bias.data[:] = 4
        train_with_sgd(model, batch, 10)
    findings = [(finding.kind, finding.layer, finding.step) for finding in watch.findings]
    assert findings == [("dead", 0, 15), ("saturated", 1, 25)]
    assert "dead (warning, since step 15)" in repr(watch)
    assert "since step 25" in watch._repr_html_()
    dead_axes = watch.plot().axes[0]
    assert "since step 15" in dead_axes.get_title()
    assert dead_axes.lines[0].get_ydata().tolist() == watch.history.dead[::2].tolist()

    model.first.bias.data[:] = 0
    model.second.bias.data[:] = 0
    with watch:
        train_with_sgd(model, batch, 5)
    assert watch.findings == []
    assert watch.history.step.max() == 35


def test_detach_and_nan_findings_record_first_step(batch):
    model = DigitClassifier()
    with nl.watch(model, every=2) as watch:
        train_with_sgd(model, batch, 3)
        model.activation = lambda z: z.relu().detach()
        train_with_sgd(model, batch, 4)
        assert [(finding.kind, finding.step) for finding in watch.findings] == [("no_gradient", 4)]
        model.second.weight.data[0, 0] = torch.nan
        train_with_sgd(model, batch, 4)
    assert [(finding.kind, finding.step) for finding in watch.findings] == [("exploding", 8)]
    watch.plot().savefig(io.BytesIO())


def test_conditional_layer_is_measured_in_steps_where_it_runs(batch):
    model = DigitClassifier()
    with nl.watch(model, every=1) as watch:
        for activation in (torch.relu, torch.sigmoid, torch.relu, torch.sigmoid):
            model.activation = activation
            train_with_sgd(model, batch, 1)
    assert watch.history.layer[::2].tolist() == ["model:relu", "model:sigmoid"] * 2


def test_dead_fraction_is_accumulated_over_small_batches(batch):
    X, _ = batch
    model = DigitClassifier()
    with nl.watch(model, every=1) as watch:
        for row_index in range(40):
            model(X[row_index : row_index + 1])
    expected = (model.first(X[8:40]) <= 0).all(0).float().mean().item()  # over the last 32 rows
    dead_fractions = watch.history.dead[::2].tolist()
    assert [dead_fractions[30], dead_fractions[39]] == pytest.approx([np.nan, expected], nan_ok=True)


def test_saturated_output_activation_is_not_reported(batch):
    model = nn.Sequential(DigitClassifier(), nn.Sigmoid())
    nn.init.constant_(model[0].last.bias, 9)
    with nl.watch(model, every=1) as watch:
        train_with_sgd(model, batch, 2)
    assert watch.history.saturated.iloc[-1] == 1
    assert watch.findings == []


def test_large_batch_is_estimated_from_sampled_rows():
    model = nn.Sequential(nn.Linear(4, 64), nn.Softsign(), nn.Linear(64, 1))
    X = 8 * torch.randn(40_000, 4)
    with nl.watch(model) as watch:
        model(X).square().mean().backward()
    z = model[0](X)
    (gradient,) = torch.autograd.grad(model[1:](z).square().mean(), z)
    assert watch.history.gradient_rms[0] == pytest.approx(gradient.square().mean().sqrt().item(), rel=0.02)
    assert watch.history.saturated[0] == pytest.approx((z.abs() > 9).float().mean().item(), rel=0.02)


def test_only_training_passes_count_as_steps(batch):
    X, y = batch
    model = DigitClassifier(F.gelu)
    with nl.watch(model, every=1) as outer_watch, nl.watch(model, every=2) as inner_watch:
        for _ in range(3):
            train_with_sgd(model.train(), batch, 1)
            nl.diagnose(model, X, y)
            with torch.no_grad():
                model(X)
            model.eval()(X)
    assert outer_watch.history.step.tolist() == [0, 0, 1, 1, 2, 2]
    assert inner_watch.history.equals(outer_watch.history.query("step != 1").reset_index(drop=True))

    with pytest.warns(UserWarning, match="no training step"), nl.watch(model) as empty_watch:
        model(X)
    assert empty_watch.history.empty
    assert empty_watch.findings == []
    with pytest.raises(ValueError, match="nothing to plot"):
        empty_watch.plot()


def test_watch_leaves_no_state_on_module_or_copies_after_error(batch):
    X, _ = batch
    model = DigitClassifier()
    attribute_names = set(vars(model))
    pickle_size = len(pickle.dumps(model))
    with pytest.raises(RuntimeError, match="shapes"), nl.watch(model, every=1) as watch:
        output = model(X)
        model_copy = copy.deepcopy(model)
        assert len(pickle.dumps(model)) == pytest.approx(pickle_size, abs=64)
        model_copy(X)
        model(X[:, :5])
    output.sum().backward()
    model(X)

    assert set(vars(model)) == set(vars(model_copy)) == attribute_names
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not output._backward_hooks
    assert not torch.overrides.has_torch_function((output,))
    assert watch.history.step.tolist() == [0, 0]
    assert watch.history.gradient_rms.isna().all()


def test_overflow_during_loss_scale_calibration_is_not_reported(batch):
    watch, skipped_step_count = train_with_grad_scaler(DigitClassifier(), batch, 3)
    assert skipped_step_count == 3
    assert watch.findings == []


def test_gradient_that_is_non_finite_at_every_loss_scale_is_reported(batch):
    def apply_relu_with_nan_gradient(z):
        y = z.relu()
        return y + (0 * y).sqrt()

    watch, skipped_step_count = train_with_grad_scaler(DigitClassifier(apply_relu_with_nan_gradient), batch, 40)
    assert skipped_step_count == 40
    assert [finding.kind for finding in watch.findings] == ["exploding"]


@pytest.mark.parametrize("options", [{}, {"dropout": 0.2, "activation": "prelu"}, {"solver": "lbfgs"}])
def test_watched_estimator_trains_bit_identically(options, digits):
    reference, watched = (MLPClassifier((16, 16), max_iter=4, random_state=0, **options) for _ in range(2))
    with nl.watch(watched, every=3) as watch:
        watched.fit(*digits)
        steps = watch.history.step.tolist()
        assert pickle.dumps(watched) == pickle.dumps(reference.fit(*digits))
    assert watch.history.step.tolist() == steps  # Fitting another estimator has added no steps.
    assert steps[:4] == [0, 0, 3, 3]
    assert not STEP_CALLBACKS


def test_estimator_measurements_use_weights_from_before_update(digits):
    X, y = (array[:200] for array in digits)
    model = MLPClassifier((32,), learning_rate_init=0.1, random_state=0).partial_fit(X, y, classes=range(10))
    with nl.watch(model, every=1) as watch:
        for _ in range(4):
            z = X @ model.coefs_[0] + model.intercepts_[0]
            logit_gradient = (model.predict_proba(X) - np.eye(10)[y]) / len(X)
            gradient = logit_gradient @ model.coefs_[1].T * (z > 0)
            model.partial_fit(X, y)
            expected = [(z <= 0).all(0).mean(), 0, np.maximum(z, 0).mean(), np.sqrt(np.mean(gradient**2))]
            assert watch.history.iloc[-1, 2:].tolist() == pytest.approx(expected)
    assert watch.history.step.tolist() == [0, 1, 2, 3]


def test_wrapped_estimator_reports_first_step_with_dead_units(digits):
    network = MLPRegressor(hidden_layer_sizes=(32, 32), learning_rate_init=0.5, max_iter=10, random_state=0)
    model = TransformedTargetRegressor(make_pipeline(StandardScaler(), network), transformer=StandardScaler())
    with nl.watch(model, every=1) as watch:
        model.fit(*digits)
    finding = watch.findings[0]
    layer_history = watch.history[watch.history.layer == f"hidden {finding.layer + 1}"]
    assert finding.kind == "dead"
    assert 0 < finding.step == layer_history.step[layer_history.dead > 0.6].min()


def test_invalid_interval_or_model_is_rejected():
    for every in (0, -1, 2.5, True, "5"):
        with pytest.raises(ValueError, match="every"):
            nl.watch(DigitClassifier(), every)

    compiled = DigitClassifier()
    compiled.compile(backend="eager")
    for model, message in [
        ("network", "not str"),
        (neural_network.MLPClassifier(), "not sklearn's MLPClassifier"),
        (GridSearchCV(MLPClassifier(), {}), "GridSearchCV"),
        (compiled, "compiled"),
        (DigitClassifier(compiled), "compiled"),
        (torch.compile(DigitClassifier(), backend="eager"), "compiled"),
    ]:
        with pytest.raises(TypeError, match=message), nl.watch(model):
            pass


def test_data_parallel_on_several_devices_is_rejected():
    model = nn.DataParallel(DigitClassifier())
    model.device_ids = [0, 1]
    with pytest.raises(TypeError, match="one device"), nl.watch(model):
        pass
