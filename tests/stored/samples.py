"""One sample of each kind of object that users store, and the results by which it is checked.

`python -m tests.stored.samples NAME` writes them to the new directory `tests/stored/NAME`, with the installed version
of nonlin. Do that when a stored format changes. Never write an existing directory again.
"""

import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

import nonlin as nl
import nonlin.torch as nlt
from nonlin import ops
from tests.stored.models import VOCABULARY_SIZE, LanguageModel

X = np.linspace(-2.9, 3.1, 24).reshape(4, 6)
UPSTREAM_GRADIENT = np.cos(np.arange(24.0)).reshape(4, 6)
TOKENS = (7 * torch.arange(12) % VOCABULARY_SIZE).view(2, 6)


class Sample(NamedTuple):
    build: Callable
    evaluate: Callable  # takes the built or unpickled object, and returns a list of arrays


def build_elementwise_formulas():
    @nl.activation(domain=["sharpness > 0"], derivative=lambda x, sharpness: nl.sigmoid.derivative(sharpness * x))
    def spike(x, sharpness=4.0):
        return x >= 0

    @nl.activation
    def scaled_tanh(x, height=2.0):
        return height * ops.tanh(x)

    @scaled_tanh.declare_from_output(domain=["height != 0"])
    def _(y, height):
        return height - y * y / height

    @nl.activation
    def mixture(x, weights=(0.5, 0.25), shift=None):
        rounded = x + ops.stop_gradient(ops.round(x) - x)
        selected = ops.where(((x > -1) & ~(x >= 2)) | (x == 3), ops.clip(x, -0.5, 1), ops.minimum(x, rounded))
        return weights[0] * selected + weights[1] * ops.maximum(x, 1) + ops.where(ops.is_given(shift), shift, 1)

    return [spike.bind(sharpness=2), scaled_tanh, mixture, nl.leaky_relu.bind(negative_slope=0.2)]


def build_unary_operation_formulas():
    """A formula for each element-wise function of `ops` that has one argument."""
    names = "abs atan cos cosh erf erfc exp expm1 floor log log1p round rsqrt sigmoid sign sin sinh softplus sqrt tanh"

    def build_formula(function):
        return nl.activation(lambda x: x * function(0.3 + x * x / 8))

    return [build_formula(getattr(ops, name)) for name in names.split()]


def build_derivative_formulas():
    """Formulas that call the catalog's derivatives, and therefore store its internal operations."""

    def build_formula(function):
        required = {name: 0.5 for name, value in function.parameters.items() if value is inspect.Parameter.empty}
        function = function.bind(**required)

        def formula(x):
            x = (x + 3) / 7 if function.name == "logit" else x
            return function(x) + function.derivative(x) + function.derivative(x, order=2)

        return nl.activation(formula)

    return [build_formula(function) for function in nl.catalog().values() if function.kind == "elementwise"]


def build_rewritten_formulas():
    formulas = [
        lambda x: x * ops.tanh(ops.log(1 + ops.exp(x))),
        lambda x: x / (1 + ops.exp(-x)),
        lambda x: x * ops.tanh(ops.exp(x)),
        lambda x: ops.log(ops.exp(x) + ops.exp(2 * x)),
        lambda x: x * (1 + ops.erf(x)) + (1 - ops.cos(x)) + (ops.exp(x) - 1),
    ]
    return [nl.activation(formula) for formula in formulas]


def build_rowwise_formulas():
    formulas = [
        lambda x, eps=1e-3: (x - ops.min(x)) / (ops.max(x) - ops.mean(x) + eps),
        lambda x: ops.exp(x) / ops.sum(ops.exp(x)),
        lambda x: nl.softmax(x, top_k=3) + nl.sparsemax(x) + nl.entmax15(x) + nl.rms_norm(x) - nl.logsumexp(x),
        lambda x: nl.log_softmax(x, temperature=2) + nl.layer_norm(x) + nl.softmax(x, top_p=0.9, min_p=0.01),
    ]
    return [*map(nl.activation, formulas), nl.softmax.bind(axis=0, temperature=0.5)]


def build_gated_formulas():
    capped = nl.activation(lambda gate, up, limit=1.5: nl.silu(ops.minimum(gate, limit)) * up)
    return [capped, nl.gated(nl.mish), nl.gated(nl.activation(lambda x: x * ops.sin(x)))]


def evaluate_formulas(formulas):
    return [result for formula in formulas for result in (formula(X), formula.vjp(X, UPSTREAM_GRADIENT))]


def evaluate_gated_formulas(formulas):
    up = X[::-1]
    return [result for formula in formulas for result in (formula(X, up), *formula.vjp(X, up, UPSTREAM_GRADIENT))]


def evaluate_losses(losses):
    cross_entropy, linear_cross_entropy = losses
    target = np.array([0, 3, 1, 2])
    return [*cross_entropy.value_and_grad(X, target), linear_cross_entropy(X, UPSTREAM_GRADIENT, target)]


def build_drop_in_modules():
    """Every subclass of a `torch.nn` activation or norm."""
    arguments = {"LayerNorm": (6,), "RMSNorm": (6,), "PReLU": (6,), "Threshold": (0.5, -1.0), "Softplus": (2.0, 3.0)}
    arguments |= dict.fromkeys(("Softmax", "LogSoftmax", "Softmin"), (1,))
    names = [name for name in nlt.__all__ if hasattr(nn, name) and not name.endswith(("Loss", "2d"))]
    return nn.ModuleList(getattr(nlt, name)(*arguments.get(name, ())) for name in names).eval()


def build_learned_activations():
    formula = nl.activation(lambda x, size=0.5: x + size * ops.sin(x), domain=["size > 0"])
    modules = nn.ModuleList(
        [
            nlt.Activation(nl.elu, learn=["alpha"], channels=6, alpha=0.5),
            nlt.Activation(formula, learn=["size"]),
            nlt.Activation(nl.leaky_relu, negative_slope=torch.linspace(0.1, 0.6, 6)),
            nlt.Swish(beta=2, learn=["beta"]),
            nlt.Entmax(dim=1, alpha=1.3),
            nlt.SwiGLU(),
        ]
    )
    with torch.no_grad():
        for parameter in modules.parameters():
            parameter += 0.25
    return modules


def compute_gradients(loss, module):
    return list(torch.autograd.grad(loss, list(module.parameters())))


def evaluate_modules(modules):
    x = torch.tensor(X, dtype=torch.float32)
    outputs = [module(x) for module in modules]
    return outputs + compute_gradients(sum(output.sin().sum() for output in outputs), modules)


def evaluate_learned_activations(modules):
    results = evaluate_modules(modules)
    modules[0].reset_parameters()
    return [*results, modules[0].alpha]


def evaluate_loss_modules(modules):
    x = torch.tensor(X, dtype=torch.float32)
    targets = torch.tensor([0, 3, 1, 5]), x.flip(0).sigmoid(), x.flip(1)
    return [module(x, target) for module, target in zip(modules, targets, strict=True)]


def build_patched_model():
    model = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 5), nn.GELU(), nn.Linear(5, 3), nn.Tanh())
    nlt.patch(model)
    nlt.patch(model, {"relu": nl.mish, "gelu": nlt.Activation(nl.snake, learn=["alpha"])})
    return model


def evaluate_patched_model(model):
    """Also patch it again, and unpatch it: both read the stored history."""
    modules = nn.ModuleList([model])
    results = evaluate_modules(modules)
    assert nlt.patch(model, {"mish": nl.silu}) == ["1"]
    results += evaluate_modules(modules)
    nlt.unpatch(model)
    assert [type(module) for module in model[1::2]] == [nn.ReLU, nn.GELU, nn.Tanh]
    return results + evaluate_modules(modules)


def build_fused_model():
    model = LanguageModel()
    assert {"", "gated_mlp.0", "gated_mlp.1", "mlp.0", "mlp.2", "mlp.3", "head"} <= set(nlt.fuse(model))
    return model


def evaluate_fused_model(model):
    loss, logits = model(TOKENS, labels=TOKENS)
    assert logits is None
    results = [loss, *compute_gradients(loss, model), *model.eval()(TOKENS, labels=TOKENS)]
    nlt.unpatch(model)
    assert type(model) is LanguageModel
    return [*results, *model.train()(TOKENS, labels=TOKENS)]


def make_table():
    index = np.arange(60)
    return pd.DataFrame(
        {
            "length": np.where(index % 11 == 0, np.nan, np.sin(index)),
            "width": np.cos(2.0 * index),
            "color": np.array(["red", "green", "blue"])[index % 3],
            "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(index * 7 % 45, "D"),
        }
    )


def train_pipeline(target):
    return nl.train(make_table(), target, "gelu", hidden_layer_sizes=(5,), max_iter=8, verbose=False)


def evaluate_classifier(pipeline):
    return [pipeline.predict_proba(make_table()), pipeline.predict(make_table()) == "wide"]


SAMPLES = {
    "elementwise_formulas": Sample(build_elementwise_formulas, evaluate_formulas),
    "unary_operation_formulas": Sample(build_unary_operation_formulas, evaluate_formulas),
    "derivative_formulas": Sample(build_derivative_formulas, lambda formulas: [formula(X) for formula in formulas]),
    "rewritten_formulas": Sample(build_rewritten_formulas, evaluate_formulas),
    "rowwise_formulas": Sample(build_rowwise_formulas, evaluate_formulas),
    "gated_formulas": Sample(build_gated_formulas, evaluate_gated_formulas),
    "losses": Sample(lambda: (nl.cross_entropy.bind(label_smoothing=0.1), nl.linear_cross_entropy), evaluate_losses),
    "drop_in_modules": Sample(build_drop_in_modules, evaluate_modules),
    "loss_modules": Sample(
        lambda: [nlt.CrossEntropyLoss(label_smoothing=0.1), nlt.BCEWithLogitsLoss(), nlt.MSELoss(reduction="sum")],
        evaluate_loss_modules,
    ),
    "learned_activations": Sample(build_learned_activations, evaluate_learned_activations),
    "patched_model": Sample(build_patched_model, evaluate_patched_model),
    "fused_language_model": Sample(build_fused_model, evaluate_fused_model),
    "trained_classifier": Sample(
        lambda: train_pipeline(np.where(make_table()["width"] > 0, "wide", "narrow")), evaluate_classifier
    ),
    "trained_regressor": Sample(
        lambda: train_pipeline(100 + 10 * make_table()["width"] ** 2), lambda pipeline: [pipeline.predict(make_table())]
    ),
}


def compute_results(name, stored_object):
    results = SAMPLES[name].evaluate(stored_object)
    return [np.array(result.detach().numpy() if isinstance(result, torch.Tensor) else result) for result in results]


def write_samples(output_directory):
    output_directory.mkdir()
    for name, sample in SAMPLES.items():
        torch.manual_seed(0)
        stored_object = sample.build()
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(stored_object))
        np.savez_compressed(output_directory / f"{name}.npz", *compute_results(name, stored_object))


if __name__ == "__main__":
    write_samples(Path(__file__).parent / sys.argv[1])
