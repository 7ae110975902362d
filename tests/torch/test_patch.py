"""`patch` and `unpatch`: which activations are replaced, which state is preserved, and which uses are reported."""

import copy
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nonlin as nl
import nonlin.torch as nlt
from benchmarks import models
from nonlin.torch import numerical_matching

pytestmark = pytest.mark.filterwarnings("error:patch", "ignore:.*nested tensors")


class ModuleWithFunctionalRelu(nn.Module):
    """Applies ReLU both through a child module and through a call that `patch` cannot replace."""

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()
        self.tanh = nn.Tanh()

    def forward(self, x):
        return F.relu(self.relu(self.tanh(x)))


def build_custom_module(forward, **members):
    """Return an instance of a new module class with this `forward`."""
    return type("CustomModule", (nn.Module,), {"forward": forward, **members})()


def test_patch_preserves_arguments_parameters_hooks_and_sharing():
    class ReLUSubclass(nn.ReLU):
        pass

    shared = nn.LeakyReLU(0.3, inplace=True)
    prelu = nn.PReLU(4)
    hooked_classes = []
    handle = shared.register_forward_hook(lambda module, *_: hooked_classes.append(type(module)))
    model = nn.Sequential(nn.Linear(4, 4), shared, nn.Sequential(prelu, shared), nn.ReLU6(), ReLUSubclass()).eval()
    x = 9 * torch.randn(8, 4)
    state_keys = list(model.state_dict())
    expected = model(x)

    assert nlt.patch(model) == ["1", "2.0", "2.1", "3"]
    assert [type(model[i]) for i in (1, 3, 4)] == [nlt.LeakyReLU, nlt.ReLU6, ReLUSubclass]
    assert model[1] is model[2][1]
    assert model[1].inplace
    assert not model[1].training
    assert model[2][0].weight is prelu.weight
    assert list(model.state_dict()) == state_keys
    assert type(shared) is nn.LeakyReLU  # Another model may reference the original module.
    assert_close(model(x), expected)

    handle.remove()
    model(x)
    assert hooked_classes == [nn.LeakyReLU] * 2 + [nlt.LeakyReLU] * 2
    assert nlt.patch(model) == []


def test_patch_replaces_transformers_activations():
    from transformers.activations import ACT2CLS, ACT2FN

    model = nn.ModuleDict({name: ACT2FN[name] for name in ACT2CLS})
    x = torch.linspace(-12, 12, 99)
    expected = {name: module(x) for name, module in model.items()}
    patched_names = nlt.patch(model)
    assert set(ACT2CLS) - set(patched_names) == {"linear"}  # The identity needs no kernel.
    assert_close({name: module(x) for name, module in model.items()}, expected)


def test_patched_laplace_accepts_optional_arguments():
    from transformers.activations import ACT2FN

    original = ACT2FN["laplace"]
    model = nn.Sequential(original)
    x = torch.linspace(-3, 3, 9)
    assert nlt.patch(model) == ["0"]
    assert_close(model[0](x, 0.5, sigma=2.0), original(x, 0.5, sigma=2.0))


def test_module_with_unrelated_arguments_or_external_state_is_not_patched():
    external = nn.PReLU(init=0.0)

    class Scaled(nn.Module):
        def forward(self, x, alpha=1.0):
            return alpha * F.elu(x)

    class Delegating(nn.Module):
        def forward(self, x):
            return external(x.float()).to(x.dtype)

    assert nlt.patch(nn.Sequential(Scaled(), Delegating(), nn.ReLU())) == ["2"]


def test_patched_xielu_preserves_state_and_gradients():
    from transformers.activations import ACT2FN

    model = nn.Sequential(ACT2FN["xielu"]).double()
    x = torch.tensor([-30, -2, -1e-3, -1e-7, 0, 1e-7, 3], dtype=torch.float64, requires_grad=True)
    parameters = list(model.parameters())

    def compute_results():
        y = model(x)
        return y, torch.autograd.grad(y.sum(), [x, *parameters]), model.state_dict()

    expected = compute_results()
    assert nlt.patch(model) == ["0"]
    assert nlt.patch(model) == []
    assert_close(compute_results(), expected, rtol=1e-12, atol=0)

    model.bfloat16()
    assert (model(x.bfloat16()).dtype, model(x.float()).dtype) == (torch.bfloat16, torch.float32)
    assert nlt.unpatch(model) == ["0"]
    assert (type(model[0]).__name__, model[0].beta.dtype) == ("XIELUActivation", torch.bfloat16)


def test_substitutes_replace_only_named_activations_once():
    model = nn.Sequential(nn.ReLU(True), nlt.GELU(), nn.GELU("tanh"), nn.Softmax(0))
    x = torch.randn(3, 4)
    substitutes = {nn.ReLU: nl.gelu, "gelu": "relu", "softmax": nl.log_softmax}

    assert nlt.patch(model, substitutes) == ["0", "1", "3"]
    assert nlt.patch(model, substitutes) == []
    assert model[0].inplace
    assert_close(model(x.clone()), F.gelu(F.gelu(x).relu(), approximate="tanh").log_softmax(0))
    assert nlt.patch(model, {"gelu": nl.mish}) == ["0"]


@pytest.mark.parametrize("activation", ["relu", nn.ReLU()], ids=["function", "module"])
def test_transformer_encoder_uses_substitute_in_inference(activation):
    def build_encoder(activation):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=activation is not F.mish).eval()

    model = build_encoder(activation)
    x = torch.randn(2, 3, 8)
    padding_mask = torch.tensor([[0, 0, 0], [0, 0, 1]]).bool()
    assert nlt.patch(model, {"relu": nl.mish}) == ["layers.0.activation", "layers.1.activation"]
    assert nlt.patch(model, {"relu": nl.mish}) == []
    with torch.no_grad():
        expected = build_encoder(F.mish)(x, src_key_padding_mask=padding_mask)
        assert_close(model(x, src_key_padding_mask=padding_mask), expected)


def test_decoder_layer_keeps_substitute_after_deepcopy():
    layer = nn.TransformerDecoderLayer(8, 2, 16).eval()
    x = torch.randn(3, 2, 8)
    reference = copy.deepcopy(layer)
    reference.activation = F.mish
    nlt.patch(layer, {"relu": "mish"})
    assert_close(copy.deepcopy(layer)(x, x), reference(x, x))


def test_patch_warns_about_activations_it_cannot_replace():
    assert nlt.patch(ModuleWithFunctionalRelu(), {"tanh": nl.mish}) == ["tanh"]

    model = nn.Sequential(ModuleWithFunctionalRelu(), nn.RNN(2, 2, nonlinearity="relu"))
    with pytest.warns(UserWarning, match=r"cannot replace the relu in 0 \(ModuleWithFunctionalRelu\), 1 \(RNN\)"):
        assert nlt.patch(model, {"relu": nl.mish}) == ["0.relu"]
    with pytest.warns(UserWarning, match="the model itself"):
        nlt.patch(nn.ReLU(), {"relu": nl.mish})
    with pytest.warns(UserWarning, match="found no gelu"):
        nlt.patch(ModuleWithFunctionalRelu(), {"gelu": nl.mish})


def test_patch_warnings_point_at_caller():
    with pytest.warns(UserWarning) as records:
        nlt.patch(ModuleWithFunctionalRelu(), {"relu": nl.mish, "gelu": nl.mish})
        nlt.patch(nn.Linear(2, 2))
    assert [record.filename for record in records] == [__file__] * 3


@pytest.mark.parametrize(
    ("invalid_substitutes", "error_class"),
    [({"tanh": "softmax"}, TypeError), ({"rleu": "mish"}, ValueError), ({"elu(alpha=2)": "mish"}, ValueError)],
)
def test_invalid_substitute_leaves_model_unchanged(invalid_substitutes, error_class):
    model = ModuleWithFunctionalRelu()
    with pytest.raises(error_class):
        nlt.patch(model, {"relu": "mish", **invalid_substitutes})
    assert type(model.relu) is nn.ReLU


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(True), nn.LeakyReLU(0.2, True), nn.Tanh()], ids=repr)
def test_patched_network_saves_same_bytes_for_backward(activation):
    hidden_layers = [layer for _ in range(3) for layer in (nn.Linear(8, 8), activation)]
    model = nn.Sequential(*hidden_layers, nn.Linear(8, 1))
    x = torch.randn(2, 16, 8)
    original_bytes = models.count_saved_bytes(model, lambda network: network(x))
    patched_bytes = models.count_saved_bytes(models.build_patched_copy(model), lambda network: network(x))
    assert patched_bytes == original_bytes == 4 * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(("name", "max_saved_fraction"), [(models.MODELS[0], 0.7), (models.MODELS[1], 1)])
def test_patched_pretrained_model_keeps_output_within_memory_bound(name, max_saved_fraction):
    model, compute_output = models.load_model(name, rows=2, tokens=32)
    patched = models.build_patched_copy(model)
    assert_close(compute_output(patched), compute_output(model), atol=1e-3, rtol=0)

    original_bytes = models.count_saved_bytes(model, compute_output)
    assert models.count_saved_bytes(patched, compute_output) <= max_saved_fraction * original_bytes


def test_custom_module_is_matched_numerically():
    matching = [
        build_custom_module(lambda _, x: x * torch.sigmoid(x)),
        build_custom_module(lambda _, x: x.tanh_()),
    ]
    stateful = build_custom_module(lambda self, x: setattr(self, "last_input", x) or x.relu())
    non_matching = [
        build_custom_module(lambda _, x: F.gelu(x).clamp(max=1e4)),
        build_custom_module(lambda self, x: F.dropout(x.relu(), 0.1, self.training)),
        build_custom_module(lambda _, x: x.relu() if x.ndim < 9 else x),
        build_custom_module(lambda _, x: x.relu().detach() + x - x.detach()),
        stateful,
        build_custom_module(lambda _, x: x.float().relu()),
        build_custom_module(lambda _, x: x.tanh(), inverse=lambda _, y: y.atanh()),
    ]
    model = nn.Sequential(*matching, *non_matching)

    assert nlt.patch(model) == ["0", "1"]
    assert type(model[0]) is nlt.SiLU
    assert model[1].inplace
    assert not hasattr(stateful, "last_input")
    with pytest.warns(UserWarning, match="no activation"):
        nlt.patch(nn.Sequential(*non_matching))


def test_exception_in_trial_run_is_logged_and_module_is_skipped(caplog):
    class UserError(Exception):
        pass

    def raise_user_error(self, x):
        raise UserError("requires a context")

    with caplog.at_level(logging.DEBUG, numerical_matching.__name__):
        assert nlt.patch(nn.Sequential(build_custom_module(raise_user_error), nn.ReLU())) == ["1"]
    assert "UserError: requires a context" in caplog.text


def test_keyboard_interrupt_in_trial_run_propagates():
    def raise_keyboard_interrupt(self, x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nlt.patch(nn.Sequential(build_custom_module(raise_keyboard_interrupt)))


def test_unpatch_restores_original_modules():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
    shared = nn.PReLU()
    model = nn.Sequential(shared, layer, shared, nn.Tanh())
    x = torch.randn(3, 2, 8)
    expected_repr = repr(model)
    expected_output = model(x)
    nlt.patch(model)
    nlt.patch(model, {"relu": nlt.Snake(learn="alpha"), "tanh": "gelu"})

    assert sorted(nlt.unpatch(model)) == ["0", "1.activation", "2", "3"]
    assert nlt.unpatch(model) == []
    assert model[0] is model[2]
    assert model[0].weight is shared.weight
    assert layer.activation_relu_or_gelu == 1
    assert repr(model) == expected_repr
    assert torch.equal(model(x), expected_output)


def test_substitution_is_saved_in_transformers_config_or_warns(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, initializer_range=1.0)
    model = transformers.GPT2Model(config).eval()
    tokens = torch.arange(4)[None]
    with warnings.catch_warnings(action="error"):
        nlt.patch(model, {"gelu_tanh": "relu_squared"})
    model.save_pretrained(tmp_path)
    assert_close(transformers.GPT2Model.from_pretrained(tmp_path)(tokens)[0], model(tokens)[0])

    with pytest.warns(UserWarning, match="patch the model again"):
        nlt.patch(model, {"relu_squared": nl.elu.bind(0.5)})
    nlt.unpatch(model)
    assert config.activation_function == "gelu_new"
