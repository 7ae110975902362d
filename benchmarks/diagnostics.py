"""Is `diagnose` right? Train mildly broken and healthy networks, then follow its advice and train again.

Also times training with and without `watch`.
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from torch import nn
from torch.nn import functional

import nonlin as nl
from nonlin.sklearn import MLPClassifier, MLPRegressor

TABLES = ("digits", "friedman")  # classification with ten classes, and regression
LEARNED = 0.5  # accuracy or R² on held-out rows; a constant gets 0.1 or 0
MODULES = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "leaky_relu": nn.LeakyReLU}


@dataclass(frozen=True)
class TrainingConfig:
    """A network and its training settings. The defaults train well."""

    library: str = "torch"
    activation: str = "relu"
    depth: int = 2
    solver: str = "adam"
    learning_rate: float = 3e-3
    weight_decay: float = 0.0
    epochs: int = 25
    gain: float | None = None  # of normal initial weights
    bias: float | None = None
    inputs: tuple[float, float] = (0, 1)  # an offset and a factor
    target: tuple[float, float] = (0, 1)
    scales_inputs: bool = False
    scales_target: bool = False
    bug: str | None = None  # a bug in the model or the data
    extra: str | None = None


class BrokenCase(NamedTuple):
    config: TrainingConfig
    cause: str
    tables: tuple[str, ...] = TABLES


MLP = TrainingConfig("nonlin")
BROKEN = {
    "prices as the target": BrokenCase(TrainingConfig(target=(2e5, 5e4)), "target_scale", ("friedman",)),
    "prices as the target, MLP": BrokenCase(replace(MLP, target=(2e5, 5e4)), "target_scale", ("friedman",)),
    "a tiny target, MLP": BrokenCase(replace(MLP, target=(0, 1e-3)), "target_scale", ("friedman",)),
    "inputs near 1000, tanh": BrokenCase(TrainingConfig(activation="tanh", inputs=(1000, 10)), "input_scale"),
    "tiny inputs, MLP": BrokenCase(replace(MLP, inputs=(0, 1e-4)), "input_scale"),
    "rate 1": BrokenCase(TrainingConfig(learning_rate=1.0, depth=3), "high_learning_rate"),
    "rate 1, tanh MLP": BrokenCase(replace(MLP, activation="tanh", learning_rate=1.0), "high_learning_rate"),
    "rate 1e-6": BrokenCase(TrainingConfig(learning_rate=1e-6), "little_training"),
    "rate 1e-6, MLP": BrokenCase(replace(MLP, learning_rate=1e-6), "little_training"),
    "four sigmoid layers": BrokenCase(
        TrainingConfig(activation="sigmoid", depth=4, solver="sgd", learning_rate=0.01), "vanishing"
    ),
    "four sigmoid layers, MLP": BrokenCase(
        replace(MLP, activation="sigmoid", depth=4, solver="sgd", learning_rate=1e-3), "vanishing"
    ),
    "eight layers, plain SGD": BrokenCase(TrainingConfig(depth=8, solver="sgd", learning_rate=0.01), "vanishing"),
    "heavy weight decay": BrokenCase(TrainingConfig(weight_decay=2.0), "small_weights"),
    "heavy weight decay, MLP": BrokenCase(replace(MLP, weight_decay=200.0), "small_weights"),
    "negative biases": BrokenCase(TrainingConfig(bias=-2.0), "dead"),
    "zero weights, tanh": BrokenCase(TrainingConfig(activation="tanh", gain=0.0, bias=0.0), "no_gradient"),
    "an accidental detach": BrokenCase(TrainingConfig(bug="detach"), "no_gradient"),
    "softmax over the batch": BrokenCase(TrainingConfig(bug="softmax"), "output", ("digits",)),
    "a target that broadcasts": BrokenCase(TrainingConfig(bug="broadcast"), "output", ("friedman",)),
    "shuffled targets": BrokenCase(TrainingConfig(bug="shuffle", epochs=3), "no_signal"),
}
HEALTHY = {
    "relu": TrainingConfig(),
    "gelu, four layers": TrainingConfig(activation="gelu", depth=4),
    "tanh": TrainingConfig(activation="tanh"),
    "sigmoid": TrainingConfig(activation="sigmoid", learning_rate=0.01),
    "plain SGD": TrainingConfig(solver="sgd", learning_rate=0.03),
    "eight layers": TrainingConfig(depth=8, gain=2**0.5),
    "dropout and decay": TrainingConfig(extra="dropout", weight_decay=1e-3),
    "batch normalization": TrainingConfig(extra="norm", depth=4),
    "a high rate": TrainingConfig(learning_rate=0.03),
    "relu MLP": MLP,
    "sigmoid MLP": replace(MLP, activation="sigmoid", learning_rate=0.01),
    "SGD MLP": replace(MLP, activation="tanh", solver="sgd", learning_rate=0.01),
    "wrapped MLP": replace(MLP, inputs=(1000, 10), target=(2e5, 5e4), scales_inputs=True, scales_target=True),
}


def follow_advice(finding: Any, config: TrainingConfig) -> tuple[str, TrainingConfig]:
    """Return a phrase that the finding's advice must contain, and the configuration after following it."""
    match finding.cause or finding.kind:
        case "target_scale":
            return "Scale the target", replace(config, scales_target=True)
        case "input_scale":
            return "Scale the inputs", replace(config, scales_inputs=True)
        case "high_learning_rate" if config.library == "torch":
            return "100 times lower", replace(config, learning_rate=config.learning_rate / 100)
        case "high_learning_rate":
            return "learning_rate_init=0.001", replace(config, learning_rate=1e-3)
        case "little_training":
            return "0.001", replace(config, learning_rate=1e-3)
        case "small_weights":
            return "Lower the weight decay", replace(config, weight_decay=1e-4)
        case "vanishing" if config.activation == "sigmoid":
            return "relu or gelu in place of sigmoid", replace(config, activation="relu", gain=2**0.5)
        case "vanishing":
            return "gain / sqrt(fan_in)", replace(config, gain=2**0.5)
        case "dead":
            return "negative biases", replace(config, activation="leaky_relu", bias=None)
        case "no_gradient" if config.gain == 0:
            return "Start weights at random", replace(config, gain=1.0)
        case "no_gradient":
            return "detach()", replace(config, bug=None)
        case "output":
            return "dim=1" if config.bug == "softmax" else "one shape", replace(config, bug=None)
        case "no_signal":
            return "still goes with its y", replace(config, bug=None, epochs=TrainingConfig.epochs)
    return "", config


@cache
def load_dataset(table: str) -> tuple[Any, Any]:
    if table == "digits":
        X, y = datasets.load_digits(return_X_y=True)
        return X / 16, y
    X, y = datasets.make_friedman1(1800, noise=1.0, random_state=0)
    return scale(X), scale(y)


class Network(nn.Module):
    def __init__(self, config: TrainingConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.bug = config.bug
        self.body = nn.Sequential()
        self.head = nn.Linear(32, outputs)
        for pair in pairwise([inputs] + [32] * config.depth):
            layer = nn.Linear(*pair)
            self.body.append(layer)
            if config.extra == "norm":
                self.body.append(nn.BatchNorm1d(32))
            self.body.append(MODULES[config.activation]())
            if config.extra == "dropout":
                self.body.append(nn.Dropout(0.2))
            if config.bias is not None:
                nn.init.constant_(layer.bias, config.bias)
        for layer in self.modules():
            if isinstance(layer, nn.Linear) and config.gain is not None:
                nn.init.normal_(layer.weight, std=config.gain / layer.in_features**0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.body(x)
        output = self.head(hidden.detach() if self.bug == "detach" else hidden)
        if output.shape[1] > 1:
            return output.log_softmax(0 if self.bug == "softmax" else 1)
        return output if self.bug == "broadcast" else output[:, 0]


def train_module(model: nn.Module, X: Any, y: Any, loss: Any, config: TrainingConfig, batch_size: int = 128) -> None:
    options = {"lr": config.learning_rate, "weight_decay": config.weight_decay}
    if config.solver == "adam":
        optimizer = torch.optim.Adam(model.parameters(), **options)
    else:
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, **options)
    for _ in range(config.epochs):
        for rows in torch.randperm(len(X)).split(batch_size):
            optimizer.zero_grad()
            loss(model(X[rows]), y[rows]).backward()
            optimizer.step()


def train_and_diagnose(config: TrainingConfig, table: str, seed: int) -> tuple[Any, float]:
    """Return the diagnosis on the training rows, and the score on the held-out fifth."""
    X, y = load_dataset(table)
    random = np.random.default_rng(seed)
    classify = table == "digits"
    X = config.inputs[0] + config.inputs[1] * X
    if not classify:
        y = config.target[0] + config.target[1] * y
    if config.bug == "shuffle":
        y = random.permutation(y)
    test, train = np.split(random.permutation(len(y)), [len(y) // 5])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "Using a target size")
        run = _train_and_diagnose_module if config.library == "torch" else _train_and_diagnose_estimator
        report, predicted = run(config, X, y, train, classify, seed)
    return report, np.mean(predicted[test] == y[test]) if classify else r2_score(y[test], predicted[test])


def _train_and_diagnose_estimator(
    config: TrainingConfig, X: Any, y: Any, train: Any, classify: bool, seed: int
) -> tuple[Any, Any]:
    model = (MLPClassifier if classify else MLPRegressor)(
        hidden_layer_sizes=(32,) * config.depth,
        activation=config.activation,
        solver=config.solver,
        learning_rate_init=config.learning_rate,
        alpha=config.weight_decay,
        max_iter=4 * config.epochs,
        random_state=seed,
    )
    model = make_pipeline(StandardScaler(), model) if config.scales_inputs else model
    if config.scales_target and not classify:
        model = TransformedTargetRegressor(model, transformer=StandardScaler())
    return nl.diagnose(model.fit(X[train], y[train]), X[train], y[train]), model.predict(X)


def _train_and_diagnose_module(
    config: TrainingConfig, X: Any, y: Any, train: Any, classify: bool, seed: int
) -> tuple[Any, Any]:
    torch.manual_seed(seed)
    mean, std = (y[train].mean(), y[train].std()) if config.scales_target else (0, 1)
    inputs = torch.tensor(StandardScaler().fit(X[train]).transform(X) if config.scales_inputs else X).float()
    targets = torch.tensor(y) if classify else torch.tensor((y - mean) / std).float()
    model = Network(config, X.shape[1], 10 if classify else 1)
    loss = functional.nll_loss if classify else functional.mse_loss
    train_module(model, inputs[train], targets[train], loss, config)
    report = nl.diagnose(model, inputs[train], targets[train], loss=loss, trained=True)
    output = model.eval()(inputs).detach().numpy()
    return report, output.argmax(1) if classify else output.ravel() * std + mean


class AdviceOutcome(NamedTuple):
    cause: str | None
    before: float
    after: float  # NaN if the advice lacks the expected phrase


def apply_advice(config: TrainingConfig, table: str, seed: int) -> AdviceOutcome:
    """Follow the advice of `not_learning`, or if there is none, of the first error."""
    report, before = train_and_diagnose(config, table, seed)
    ranked = sorted(report.findings, key=lambda finding: (finding.cause is None, finding.severity != "error"))
    if not ranked:
        return AdviceOutcome(None, before, np.nan)
    phrase, fixed_config = follow_advice(ranked[0], config)
    after = train_and_diagnose(fixed_config, table, seed)[1] if phrase in ranked[0].advice else np.nan
    return AdviceOutcome(ranked[0].cause or ranked[0].kind, before, after)


def run_broken_study(seeds: range) -> bool:
    outcomes = []
    for name, (config, cause, tables) in BROKEN.items():
        for table in tables:
            runs = [apply_advice(config, table, seed) for seed in seeds]
            outcomes += [(run.cause == cause, run.after > LEARNED) for run in runs]
            causes = ", ".join(dict.fromkeys(str(run.cause) for run in runs))
            before, after = max(run.before for run in runs), np.min([run.after for run in runs])
            print(f"{name:28}{table:10}at best {before:9.2f}, then at worst {after:5.2f}  {causes}", flush=True)
    named, fixed = np.sum(outcomes, axis=0)
    print(f"Of {len(outcomes)} broken networks, {named} got their cause, and {fixed} learned after the advice.")
    return named == fixed == len(outcomes)


def run_healthy_study(seeds: range) -> bool:
    severities = []
    for (name, config), table in product(HEALTHY.items(), TABLES):
        reports, scores = zip(*(train_and_diagnose(config, table, seed) for seed in seeds), strict=True)
        severities += [{finding.severity for finding in report.findings} for report in reports]
        kinds = {f"{finding.kind} ({finding.severity})" for report in reports for finding in report.findings}
        print(f"{name:28}{table:10}at worst {min(scores):5.2f}  {', '.join(sorted(kinds))}", flush=True)
    errors, warned = (
        sum(severity in network_severities for network_severities in severities) for severity in ("error", "warning")
    )
    print(f"Of {len(severities)} healthy networks, {errors} got an error, and {warned} a warning.")
    return not errors


def time_watch(rounds: int, every: int) -> bool:
    X, y = load_dataset("digits")
    inputs, labels = torch.tensor(X).float(), torch.tensor(y)
    convolutional = nn.Sequential(
        *(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(512, 10), nn.LogSoftmax(1)),
    )

    wide = nn.Sequential(
        *(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10), nn.LogSoftmax(1))
    )

    def build_module_trainer(epochs: int) -> Callable[[Any], None]:
        return lambda model: train_module(model, inputs, labels, functional.nll_loss, TrainingConfig(epochs=epochs))

    def build_estimator_case(*hidden: int) -> tuple[Any, Callable[[Any], None]]:
        return MLPClassifier(hidden, max_iter=50, n_iter_no_change=50, random_state=0), lambda model: model.fit(X, y)

    cases = {
        "MLPClassifier (100,)": build_estimator_case(100),
        "MLPClassifier (32, 32)": build_estimator_case(32, 32),
        "module, 2 layers of 32": (Network(TrainingConfig(), 64, 10), build_module_trainer(10)),
        "module, 8 layers of 32": (Network(TrainingConfig(depth=8), 64, 10), build_module_trainer(10)),
        "module, 2 GELU layers of 32": (Network(TrainingConfig(activation="gelu"), 64, 10), build_module_trainer(10)),
        "module, 2 layers of 256": (wide, build_module_trainer(10)),
        "module, 2 convolutions": (convolutional, build_module_trainer(10)),
    }
    warnings.simplefilter("ignore", ConvergenceWarning)
    overheads = []
    for name, (original, train) in cases.items():
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for round_index, watched in product(range(rounds + 1), (False, True)):
            model = copy.deepcopy(original)
            watched ^= bool(round_index % 2)  # alternate the order
            start = time.perf_counter()
            with nl.watch(model, every) if watched else nullcontext():
                train(model)
            if round_index:  # the first round compiles the kernels
                seconds[watched].append(time.perf_counter() - start)
        overheads.append(statistics.median(b / a for a, b in zip(*seconds.values(), strict=True)) - 1)
        print(f"{name:28}{statistics.median(seconds[False]):6.3f} s, and watch adds {overheads[-1]:5.1%}", flush=True)
    return max(overheads) < 0.05


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnostics", description=__doc__)
    parser.add_argument("study", choices=["broken", "healthy", "watch"])
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 5), metavar=("FIRST", "END"), help="default: 0 5")
    parser.add_argument("--rounds", type=int, default=15, help="pairs of timings for watch (default: 15)")
    parser.add_argument("--every", type=int, default=50, help="steps between measurements (default: 50, as in watch)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    nl.set_num_threads(1)
    if arguments.study == "watch":
        return not time_watch(arguments.rounds, arguments.every)
    return not (run_broken_study if arguments.study == "broken" else run_healthy_study)(range(*arguments.seeds))


if __name__ == "__main__":
    raise SystemExit(main())
