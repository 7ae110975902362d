"""The values and gradients of the drop-in modules, `Activation`, and the named modules."""

import copy
import importlib
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nonlin as nl
import nonlin.torch as nlt

NAMES_WITHOUT_REQUIRED_ARGUMENTS = [
    *("CELU", "ELU", "GELU", "GLU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "LogSigmoid"),
    *("Mish", "PReLU", "ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid", "Softmax2d", "Softplus", "Softshrink", "Softsign"),
    *("Tanh", "Tanhshrink"),
]
DROP_IN_CASES = [
    *[(name, ()) for name in NAMES_WITHOUT_REQUIRED_ARGUMENTS],
    # With inplace=True
    *[("CELU", (0.3, True)), ("ELU", (2, True)), ("LeakyReLU", (0.2, True)), ("Hardtanh", (-2, 3, True))],
    *[("ReLU6", (True,)), ("SELU", (True,)), ("Hardsigmoid", (True,)), ("ReLU", (True,)), ("SiLU", (True,))],
    # With other arguments
    *[("CELU", (-2,)), ("Threshold", (1, -2)), ("Hardshrink", (1,)), ("Softshrink", (1,))],
    *[("GELU", ("tanh",)), ("GLU", (1,)), ("PReLU", (4, 0.1)), ("Softplus", (2, 3)), ("Softplus", (-1,))],
    *[("Softmax", (1,)), ("Softmax", ()), ("Softmin", (0,)), ("LogSoftmax", (-1,))],
]
MODULE_CLASS_NAMES = sorted(set(nlt.__all__) - {"patch", "unpatch", "fuse"})


def run_forward_and_backward(module, x, *other_inputs):
    """Return the output, the input after the call (which may be in place), and the gradients."""
    module_input = x * 1
    y = module(module_input, *other_inputs)
    gradients = torch.autograd.grad(y, [x, *module.parameters()], y.detach().cos())
    return y, module_input, gradients


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(("name", "arguments"), DROP_IN_CASES, ids=str)
def test_drop_in_module_matches_torch_values_gradients_and_state(name, arguments):
    drop_in = getattr(nlt, name)(*arguments).double()
    reference = getattr(nn, name)(*arguments).double()
    breakpoints = torch.tensor([0, 0.5, -0.5, 1, -1, -2, 3, -3, 6, 25])
    x = torch.cat([breakpoints, 3 * torch.randn(38)]).double().reshape(2, 4, 6).requires_grad_()

    assert_close(run_forward_and_backward(drop_in, x), run_forward_and_backward(reference, x))
    assert_close(drop_in.state_dict(), reference.state_dict())
    assert repr(drop_in) == repr(reference)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(("name", "arguments"), DROP_IN_CASES, ids=str)
def test_drop_in_module_allows_same_in_place_modifications_as_torch(name, arguments):
    def can_run_backward(library, modified_tensor):
        x = torch.randn(2, 4, 6, requires_grad=True) * 1
        y = getattr(library, name)(*arguments)(x)
        {"input": x, "output": y}[modified_tensor].mul_(2)
        try:
            y.sum().backward()
        except RuntimeError:
            return False
        return True

    # nn.Tanhshrink saves a temporary, while nlt.Tanhshrink saves the input.
    modified_tensors = ["output"] if name == "Tanhshrink" else ["input", "output"]
    for modified_tensor in modified_tensors:
        if can_run_backward(nn, modified_tensor):
            assert can_run_backward(nlt, modified_tensor)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_modules_match_torch(reduction):
    x = torch.randn(2, 3, 3, requires_grad=True)
    weight = torch.rand(3)
    soft_target = torch.rand(2, 3, 3)
    for name, options, target in [
        ("CrossEntropyLoss", {"weight": weight, "ignore_index": 1}, torch.randint(3, (2, 3))),
        ("CrossEntropyLoss", {"weight": weight, "label_smoothing": 0.2}, soft_target),
        ("BCEWithLogitsLoss", {"weight": weight, "pos_weight": 2 * weight}, soft_target),
        ("MSELoss", {}, soft_target),
    ]:
        drop_in = getattr(nlt, name)(reduction=reduction, **options)
        reference = getattr(nn, name)(reduction=reduction, **options)
        assert_close(run_forward_and_backward(drop_in, x, target), run_forward_and_backward(reference, x, target))
        assert_close(drop_in.state_dict(), reference.state_dict())


def test_unbatched_input_matches_torch():
    x = torch.randn(4)
    assert_close(nlt.CrossEntropyLoss()(x, torch.tensor(2)), F.cross_entropy(x, torch.tensor(2)))
    assert_close(nlt.PReLU()(x[0]), nn.PReLU()(x[0]))


def test_every_catalog_function_has_module():
    names = set(MODULE_CLASS_NAMES) - {"Activation", "RReLU", "Softmax2d"}
    assert {nl.get(name).name for name in names} == set(nl.catalog())

    x = torch.randn(2, 4)
    for name in names - set(dir(nn)):
        function = nl.get(name)
        operands = (x[:, 2:], x[:, :2]) if function.kind == "gated" else (x,)
        assert_close(getattr(nlt, name)()(x), function(*operands), rtol=0, atol=0, equal_nan=name == "Logit")


def test_named_modules_accept_function_parameters():
    x = torch.randn(3, 4)
    assert_close(nlt.Swish(2)(x), x * (2 * x).sigmoid())
    assert_close(nlt.LogSumExp(dim=0, keepdims=True)(x), x.logsumexp(0, True))
    assert_close(nlt.SwiGLU()(x, x + 1), F.silu(x) * (x + 1))


def test_learned_parameter_converges():
    module = nlt.Activation(nl.swish, learn=["beta"])
    x = torch.linspace(-3, 3, 32)
    optimizer = torch.optim.SGD(module.parameters(), lr=20)
    for _ in range(60):
        optimizer.zero_grad()
        F.mse_loss(module(x), x * (1.5 * x).sigmoid()).backward()
        optimizer.step()
    assert_close(dict(module.state_dict()), {"beta": torch.tensor(1.5)}, atol=0.01, rtol=0)


def test_per_channel_parameter_matches_torch_prelu():
    module = nlt.Activation("prelu", "weight", channels=3)
    reference = nn.PReLU(3)
    nn.init.normal_(reference.weight)
    module.load_state_dict(reference.state_dict())
    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    assert_close(run_forward_and_backward(module, x), run_forward_and_backward(reference, x))


def test_fixed_array_parameter_follows_module_dtype():
    module = nlt.Activation(nl.prelu.bind(np.array([0.5, 2])))
    x = -torch.ones(2)
    assert not module.state_dict()
    assert_close(module(x), torch.tensor([-0.5, -2]))
    assert module.half()(x.half()).dtype == torch.float16


def test_modules_survive_pickle_and_deepcopy():
    bump = nl.activation(lambda x, width=2.0: 1 / (1 + (x / width) ** 2))
    model = nn.Sequential(nlt.Activation(bump, "width"), nlt.PReLU(), nlt.GELU())
    x = torch.randn(3)
    for model_copy in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert_close(model_copy(x), F.gelu(1 / (1 + x**2 / 4)))


def test_module_classes_are_pickled_under_public_path():
    for name in [*MODULE_CLASS_NAMES, "TransformersXIELU"]:
        assert pickle.dumps(getattr(nlt, name), protocol=0).startswith(f"cnonlin.torch\n{name}\n".encode())

    model = nn.Sequential(nlt.ReLU(), nlt.Softplus(), nlt.Swish(learn="beta"))
    assert b"nonlin.torch." not in pickle.dumps(model)


@pytest.mark.parametrize(
    ("module_path", "name"),
    [
        ("nonlin.torch.twins", "ReLU"),
        ("nonlin.torch.modules", "Activation"),
        ("nonlin.torch.modules", "Swish"),
        ("nonlin.torch.transformers_xielu", "TransformersXIELU"),
    ],
)
def test_paths_in_older_pickles_still_resolve(module_path, name):
    assert getattr(importlib.import_module(module_path), name) is getattr(nlt, name)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: nlt.Activation(nl.swish, ["alpha"]), "no parameter 'alpha' to learn: it has beta"),
        (lambda: nlt.Activation(nl.swish, channels=3), "channels=3 requires .* parameters to learn"),
        (lambda: nlt.Activation(nl.mse, ["weight"]), "requires an initial value"),
        (lambda: nlt.Activation(nl.softmax, inplace=True), "requires an elementwise activation"),
        (lambda: nlt.Swish([1, 2], learn="beta", channels=3), "one value per channel"),
        (lambda: nlt.Swish(learn="beta", channels=3)(torch.ones(3, 4)), "3 channels on dim 1"),
        (lambda: nlt.SwiGLU()(torch.ones(3)), "even size on dim -1"),
    ],
)
def test_invalid_arguments_raise_value_error(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
