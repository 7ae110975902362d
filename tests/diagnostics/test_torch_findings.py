"""`diagnose` reports each defect of a PyTorch network, and reports none for a healthy network."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nonlin as nl
import nonlin.torch as nlt
from nonlin.diagnostics import diagnose
from tests.diagnostics.torch_models import (
    Decorated,
    Lambda,
    Residual,
    build_batch,
    build_cnn,
    build_conv,
    build_mlp,
    get_finding_kinds,
    train_with_adam,
    with_reentrant_checkpoint,
)

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")


@pytest.fixture(scope="module")
def batch(digits):
    return build_batch(digits, 256)


def zero_weights(model, *layer_indices):
    for index in layer_indices:
        nn.init.zeros_(model[index].weight)
    return model


class SqueezeExcitation(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x.mean((2, 3), keepdim=True))


def build_conv_and_norm(input_channels, output_channels, kernel_size=1, **options):
    convolution = build_conv(input_channels, output_channels, kernel_size, bias=False, **options)
    return convolution, nn.BatchNorm2d(output_channels)


def build_mobilenet_v3():
    """Build the first blocks of MobileNetV3-Small, as its paper lists them."""
    block_configs = [(3, 16, 16, 8), (3, 72, 24, 0), (3, 88, 24, 0), (5, 96, 40, 24)]
    layers = [*build_conv_and_norm(1, 16, 3), nn.Hardswish(True)]
    input_width = 16
    for kernel_size, expanded_width, output_width, squeeze_width in block_configs:
        block = []
        if expanded_width != input_width:
            block += [*build_conv_and_norm(input_width, expanded_width), nn.ReLU(True)]
        block += build_conv_and_norm(expanded_width, expanded_width, kernel_size, groups=expanded_width)
        block.append(nn.ReLU(True))
        if squeeze_width:
            squeeze = build_conv(expanded_width, squeeze_width, 1)
            excite = build_conv(squeeze_width, expanded_width, 1)
            block.append(SqueezeExcitation(squeeze, nn.ReLU(), excite, nn.Hardsigmoid()))
        block += build_conv_and_norm(expanded_width, output_width)
        has_skip_connection = input_width == output_width != expanded_width
        layers.append(Residual(*block) if has_skip_connection else nn.Sequential(*block))
        input_width = output_width
    return build_cnn(*layers, *build_conv_and_norm(input_width, 96), nn.Hardswish(True), output_channels=96)


def build_weight_norm_mlp():
    model = build_mlp(nn.ReLU)
    model.insert(2, nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)))
    return model.insert(3, nn.ReLU())


def build_bottleneck_mlp():
    model = nn.Sequential(nn.Linear(64, 8), build_mlp(nn.ReLU))
    return model.insert(1, nn.Linear(8, 64)).insert(2, nn.ReLU())


def build_deep_cnn():
    layers = []
    for input_channels in [1] + [8] * 7:
        layers += [build_conv(input_channels, 8), nn.BatchNorm2d(8), nn.ReLU()]
    return build_cnn(*layers, output_channels=8).eval()


def build_inverted_residual_cnn():
    return build_cnn(
        *(build_conv(1, 16), nn.BatchNorm2d(16), nn.ReLU6()),
        *(build_conv(16, 4, 1), nn.BatchNorm2d(4)),
        *(build_conv(4, 16, 1), nn.ReLU6()),
        Residual(build_conv(16, 16, groups=16), build_conv(16, 16, 1), nn.SiLU()),
    )


def build_mlp_with_small_residual_branches():
    blocks = [Residual(build_mlp(nn.GELU, 1, output_count=64), Lambda(lambda x: x / 1000)) for _ in range(3)]
    return nn.Sequential(*blocks, build_mlp(nn.Tanh, 1)).insert(0, nn.Linear(64, 64))


def build_mlp_with_large_residual_branches():
    blocks = [Residual(build_mlp(nn.ReLU, 1, gain=40.0, output_count=64)) for _ in range(6)]
    return nn.Sequential(*blocks, nn.Linear(64, 10))


def build_transformer():
    return nn.Sequential(
        nn.Unflatten(1, (8, 8)),
        nn.Linear(8, 16),
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        nn.Flatten(),
        nn.Linear(128, 10),
    )


def build_gru():
    return nn.Sequential(
        nn.Unflatten(1, (8, 8)),
        nn.Linear(8, 8),
        nn.GRU(8, 16, batch_first=True),
        Lambda(lambda result: result[0][:, -1]),
        nn.Linear(16, 10),
    )


def build_mlp_with_no_grad_layers():
    no_grad_layers = Decorated(torch.no_grad(), build_mlp(nn.ReLU, output_count=64))
    return nn.Sequential(no_grad_layers, nn.Tanh(), build_mlp(nn.ReLU))


def discard_result(function):
    def call_and_return_input(x):
        function(x)
        return x

    return call_and_return_input


HEALTHY_MODELS = {
    **{
        activation.__name__: lambda activation=activation: build_mlp(activation)
        for activation in (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.Mish, nn.Tanh, nn.Sigmoid)
    },
    "no hidden layer": lambda: nn.Linear(64, 10),
    "deep relu": lambda: build_mlp(nn.ReLU, 12, gain=2**0.5),
    "deep tanh": lambda: build_mlp(torch.tanh, 12, gain=1.0),
    "deep selu": lambda: build_mlp(nn.SELU, 20, gain=1.0),
    "relu in place": lambda: build_mlp(torch.relu_),
    "relu by mask": lambda: build_mlp(lambda x: x * (x > 0)),
    "relu by where": lambda: build_mlp(lambda x: torch.where(x > 0, x, 0)),
    "relu by clamp": lambda: build_mlp(lambda x: x.clamp(min=0)),
    "sine": lambda: build_mlp(torch.sin),
    "square": lambda: build_mlp(lambda x: x * x),
    "straight-through sign": lambda: build_mlp(lambda x: x + (x.sign() - x).detach()),
    "log_softmax output": lambda: build_mlp(nn.ReLU).append(nn.LogSoftmax(1)),
    "capped logits": lambda: build_mlp(nn.ReLU).append(Lambda(lambda x: 30 * torch.tanh(x / 30))),
    "zero last layer": lambda: zero_weights(build_mlp(nn.ReLU), 4),
    "frozen first layer": lambda: nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.ReLU(), build_mlp(nn.ReLU)),
    "attention over the batch": lambda: build_mlp(nn.ReLU).insert(2, Lambda(lambda x: x + (x.softmax(0) * x).sum(0))),
    "softmax of a transpose": lambda: build_mlp(nn.ReLU).append(Lambda(lambda x: x.T.log_softmax(0).T)),
    "weight norm": build_weight_norm_mlp,
    "bottleneck": build_bottleneck_mlp,
    "convolutional": lambda: build_cnn(
        build_conv(1, 8), nn.ReLU(True), nn.MaxPool2d(2), build_conv(8, 16), nn.PReLU(16)
    ),
    "deep convolutional": build_deep_cnn,
    "inverted residual": build_inverted_residual_cnn,
    "small residual branches": build_mlp_with_small_residual_branches,
    "transformer": build_transformer,
    "recurrent": build_gru,
}

# The defective models, grouped by the kind of their expected first finding.
DEFECTIVE_MODELS = {
    "dead": {
        "large negative bias": lambda: build_mlp(nn.ReLU, gain=1.0, bias=-3),
        "large negative bias, gelu": lambda: build_mlp(F.gelu, gain=1.0, bias=-8),
    },
    "vanishing": {"ten sigmoid layers": lambda: build_mlp(nn.Sigmoid, 10)},
    "saturated": {"large initialization, tanh": lambda: build_mlp(nn.Tanh, gain=20.0)},
    "exploding": {
        "large initialization": lambda: build_mlp(nn.ReLU, 8, gain=8.0),
        "large residual branches": build_mlp_with_large_residual_branches,
        "overflow": lambda: build_mlp(nn.ReLU, 4, gain=1e12),
    },
    "linear": {
        "no activations": lambda: build_mlp(nn.Identity),
        "no activations, with a bottleneck": lambda: build_mlp(nn.Dropout, 1, width=4),
        "one activation missing": lambda: nn.Sequential(nn.Linear(64, 64), build_mlp(nn.ReLU)),
        "leaky relu with slope 1": lambda: build_mlp(lambda x: F.leaky_relu(x, 1.0)),
        "only convolutions": lambda: build_cnn(build_conv(1, 8), nn.BatchNorm2d(8), build_conv(8, 16)),
    },
    "no_gradient": {
        "step by comparison": lambda: build_mlp(lambda x: (x > 0).float()),
        "step by sign": lambda: build_mlp(torch.sign),
        "step by heaviside": lambda: build_mlp(lambda x: torch.heaviside(x, torch.ones(()))),
        "detach": lambda: build_mlp(nn.ReLU).insert(4, Lambda(torch.detach)),
        "detach before any activation": lambda: build_mlp(nn.ReLU).insert(1, Lambda(lambda x: x.data)),
        "detached output": lambda: build_mlp(nn.ReLU).append(Lambda(torch.detach)),
        "through a list": lambda: build_mlp(nn.ReLU).insert(2, Lambda(lambda x: torch.tensor(x.tolist()))),
        "no_grad": build_mlp_with_no_grad_layers,
        "checkpoint of the input": lambda: Decorated(with_reentrant_checkpoint, build_mlp(nn.ReLU)),
        "result discarded": lambda: build_mlp(nn.ReLU).insert(2, Decorated(discard_result, build_mlp(nn.ReLU))),
        "times zero": lambda: build_mlp(nn.Tanh, gain=1.0).insert(2, Lambda(lambda x: 0 * x)),
        "zero weights, sigmoid": lambda: zero_weights(build_mlp(nn.Sigmoid), 0, 2, 4),
        "zero weights": lambda: zero_weights(build_mlp(nn.Tanh), 0, 2, 4),
    },
    "output": {
        "softmax over the batch": lambda: build_mlp(nn.ReLU).append(nn.LogSoftmax(0)),
        "softmax over the batch, then log": lambda: build_mlp(nn.ReLU).append(Lambda(lambda x: x.softmax(-2).log())),
        "nonlin's softmax over the batch": lambda: build_mlp(nn.ReLU).append(Lambda(nl.log_softmax.bind(axis=0))),
        "relu on logits": lambda: build_mlp(nn.ReLU).append(nn.ReLU()),
        "sigmoid on logits": lambda: build_mlp(nn.ReLU).append(nn.Sigmoid()),
        "softmax twice": lambda: build_mlp(nn.ReLU).append(nn.Softmax(1)),
    },
}


@pytest.mark.parametrize("name", HEALTHY_MODELS)
def test_healthy_network_has_no_findings_before_or_after_training(name, batch):
    model = HEALTHY_MODELS[name]()
    assert diagnose(model, *batch).findings == []
    train_with_adam(model.train(), *batch)
    assert diagnose(model, *batch, trained=True).findings == []


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, models in DEFECTIVE_MODELS.items() for name in models]
)
def test_root_cause_is_first_finding(kind, name, batch):
    model = DEFECTIVE_MODELS[kind][name]()
    assert get_finding_kinds(diagnose(model, *batch))[0] == kind


@pytest.mark.parametrize("seed", range(3))
def test_intentional_linear_layers_of_mobilenet_v3_are_not_reported(seed, batch):
    X, y = (tensor[:64] for tensor in batch)
    torch.manual_seed(seed)
    model = build_mobilenet_v3()
    report = diagnose(model, X, y)
    assert "linear" not in get_finding_kinds(report)
    assert all(finding.severity == "warning" for finding in report.findings)

    model[3] = nn.Identity()
    model.insert(3, build_conv(16, 16))
    assert "linear" in get_finding_kinds(diagnose(model, X, y))


def test_disconnected_graph_finding_names_last_layers(batch):
    model = build_mlp(nn.ReLU, 4).append(Lambda(torch.detach))
    assert "model.4, model.6, model.8 and 2 more" in diagnose(model, *batch).findings[0].message


def test_nan_weights_are_reported_as_exploding_not_dead(batch):
    assert get_finding_kinds(diagnose(build_mlp(nn.ReLU, gain=1.0, bias=math.nan), *batch)) == ["exploding"]


def test_high_learning_rate_causes_dead_units(batch):
    model = train_with_adam(build_mlp(nn.ReLU), *batch, learning_rate=0.5)
    finding = diagnose(model, *batch).findings[0]
    assert finding.kind == "dead"
    assert "leaky" in finding.advice
    assert "learning rate" in finding.advice


def test_unscaled_inputs_cause_saturation(batch):
    X, y = batch
    finding = diagnose(build_mlp(nn.Tanh), X * 255, y).findings[0]
    assert (finding.kind, finding.layer) == ("saturated", 0)
    assert finding.advice.startswith("Scale the inputs")


def test_leaky_relu_has_no_dead_units(batch):
    report = diagnose(build_mlp(nn.LeakyReLU, 1, gain=1.0, bias=-9), *batch)
    assert [layer.dead for layer in report.layers] == [0]


def test_vanishing_gradient_is_reported_without_targets(batch):
    X, _ = batch
    assert get_finding_kinds(diagnose(build_mlp(nn.Sigmoid, 10), X)) == ["vanishing"]


def test_nonlin_functions_and_modules_are_traced(batch):
    model = build_mlp(nn.GELU, 1, gain=1.0, bias=-9)
    expected = diagnose(model, *batch).layers[0]
    for activation in (nlt.GELU(), Lambda(nl.gelu), Lambda(lambda z: nl.gelu(z + 9, bias=torch.full((64,), -9.0)))):
        model[1] = activation
        (layer,) = diagnose(model, *batch, loss=nl.cross_entropy).layers
        assert (layer.activation, layer.dead) == ("gelu", expected.dead)

    assert get_finding_kinds(diagnose(build_mlp(nl.step), *batch))[0] == "no_gradient"
    assert get_finding_kinds(diagnose(build_mlp(nl.linear), *batch)) == ["linear"]
    softmax_model = build_mlp(nl.relu).append(Lambda(nl.softmax))
    assert get_finding_kinds(diagnose(softmax_model, *batch, loss=nl.cross_entropy)) == ["output"]

    for healthy_model in (build_mlp(lambda z: nl.swiglu(z, z + 1)), build_cnn(build_conv(1, 16), nlt.PReLU(16))):
        report = diagnose(healthy_model, *batch)
        assert report.layers
        assert not report.findings
