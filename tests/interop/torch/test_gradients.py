"""Forward-mode and reverse-mode derivatives of every order, against finite differences and closed forms."""

import pytest
import torch
import torch.utils.checkpoint
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import nonlin as nl
from nonlin import ops
from tests.support import list_activations, map_into_domain

MASK = torch.tensor([[1, 1, 0, 1], [0, 1, 0, 0], [1, 1, 1, 1]]).bool()
CLASS_INDICES = torch.tensor([0, -100, 3])


def sample_normal(*shape):
    return (2 * torch.randn(shape, dtype=torch.float64)).requires_grad_()


def sample_uniform(low, *shape):
    """Return values in [low, low + 0.5)."""
    return (low + 0.5 * torch.rand(shape, dtype=torch.float64)).requires_grad_()


def check_derivatives(function, *inputs, **options):
    assert gradcheck(function, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("name", nl.catalog())
def test_input_derivatives_match_finite_differences(name):
    function = nl.get(name)
    other_inputs = [sample_uniform(0.1, 2, 3)] if function.kind in ("gated", "loss") else []
    check_derivatives(function, map_into_domain(function, sample_normal(2, 3)), *other_inputs)


@pytest.mark.parametrize("name", [function.name for function in list_activations("elementwise") if function.parameters])
def test_parameter_derivatives_match_finite_differences(name):
    function = nl.get(name)
    scale = 0.5 if name == "logit" else 1  # its eps is at most 1/2
    parameters = (scale * sample_uniform(0.3 + i, 2) for i in range(len(function.parameters)))
    check_derivatives(function, map_into_domain(function, sample_normal(2, 2)), *parameters)


CASES = {
    "bias": lambda: (lambda x, bias: nl.gelu(x, bias=bias), sample_normal(2, 3), sample_normal(3)),
    "broadcast gate": lambda: (
        lambda x, up, bias: nl.swiglu(x, up, bias=bias),
        sample_normal(3),
        sample_normal(2, 1),
        sample_normal(),
    ),
    "mask": lambda: (lambda x: nl.softmax(x, where=MASK, temperature=3), sample_normal(3, 4)),
    "row temperatures": lambda: (
        lambda x, temperature: nl.sparsemax(x, temperature=temperature),
        sample_normal(2, 3),
        sample_uniform(3, 2, 1),
    ),
    "two axes": lambda: (lambda x: nl.logsumexp(x, (0, 2)), sample_normal(2, 2, 2)),
    "alpha": lambda: (lambda x, alpha: nl.entmax(x, alpha=alpha), sample_normal(2, 3), sample_uniform(1.1, 2, 1)),
    "class indices": lambda: (
        lambda x, weight: nl.cross_entropy(
            x, CLASS_INDICES, where=MASK, weight=weight, label_smoothing=0.1, z_loss=0.1, softcap=3
        ),
        sample_normal(3, 4),
        sample_uniform(0.5, 4),
    ),
    "tied logits": lambda: (nl.cross_entropy, torch.zeros(2, 3).double().requires_grad_(), sample_uniform(0.1, 2, 3)),
    "weighted mean": lambda: (nl.mse, sample_normal(2, 2), sample_normal(2, 2), sample_uniform(0.5, 2)),
    "value_and_grad": lambda: (lambda x: nl.cross_entropy.value_and_grad(x, CLASS_INDICES), sample_normal(3, 4)),
    "summed vjp": lambda: (
        lambda x, grad, weight: nl.prelu.vjp(x, grad, weight=weight, wrt=("x", "weight")),
        *(sample_normal(2, 2), sample_normal(2, 2), sample_normal(2)),
    ),
    "jacobian": lambda: (nl.softmax.jacobian, sample_normal(1, 3)),
}


@pytest.mark.parametrize("case", CASES)
def test_derivatives_with_options_and_methods_match_finite_differences(case):
    check_derivatives(*CASES[case]())


def test_per_element_temperature_gradient():
    inputs = sample_normal(2, 3), sample_uniform(3, 3)
    assert gradcheck(lambda x, temperature: nl.logsumexp(x, temperature=temperature), inputs, check_forward_ad=True)


@pytest.mark.parametrize("function", [nl.relu, nl.mish, nl.softmax], ids=str)
def test_batched_gradients(function):
    check_derivatives(function, sample_normal(2, 3), check_batched_grad=True)


def test_custom_activation_and_surrogate_derivative():
    @nl.activation
    def serf(x, scale=1.0):
        return x * ops.erf(scale * ops.softplus(x))

    @nl.activation(derivative=lambda x: 1 / (1 + x * x))
    def spike(x):
        return ops.where(x > 0, 1, 0)

    check_derivatives(serf, sample_normal(3), sample_uniform(1))
    x = sample_normal(5)
    assert_close(torch.autograd.grad(spike(x).sum(), x)[0], 1 / (1 + x * x))


@pytest.mark.parametrize(
    "order", [(func.grad,) * 3, (func.jacfwd,) * 3, (func.jacfwd, func.jacrev, func.jacfwd)], ids=["rrr", "fff", "frf"]
)
def test_nested_transforms_give_the_third_derivative(order):
    third_derivative = nl.tanh
    x = torch.tensor(0.3, dtype=torch.float64)
    for transform in order:
        third_derivative = transform(third_derivative)
    y = x.tanh()
    assert_close(third_derivative(x), (1 - y**2) * (6 * y**2 - 2))


def test_vmap_with_operands_of_different_ranks():
    x = torch.randn(4, 3, 5)
    weight = torch.randn(5)
    mapped = func.vmap(lambda x, weight: nl.softmax(nl.prelu(x, weight), 0), in_dims=(2, 0), out_dims=2)(x, weight)
    assert_close(mapped, torch.where(x > 0, x, weight * x).softmax(0))


def test_per_sample_gradients():
    x = torch.randn(3, 4)
    target = torch.tensor([1, 0, 3])
    weight = torch.rand(4)
    compute_gradient = func.grad(lambda x, target: nl.cross_entropy(x, target, weight=weight, reduction="sum"))
    assert_close(func.vmap(compute_gradient)(x, target), weight[target, None] * (x.softmax(1) - torch.eye(4)[target]))


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_linearize_and_functionalize_use_declared_derivatives():
    x = torch.tensor([-1.0, 0.0, 2.0])
    assert_close(func.linearize(nl.relu, x)[1](x + 5), torch.tensor([0.0, 0.0, 7.0]))
    assert_close(func.grad(func.functionalize(lambda x: nl.relu(x).sum()))(x), torch.tensor([0.0, 0.0, 1.0]))


def test_in_place_call_propagates_the_tangent():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.tensor([-1.0, 2.0]), torch.tensor([3.0, 4.0]))
        nl.relu(x, out=x)
        assert forward_ad.unpack_dual(x).tangent.tolist() == [0, 4]


def test_masked_and_ignored_nan_elements_get_zero_gradient():
    x = torch.randn(3, 4).masked_fill(~MASK, torch.nan)
    x[1] = torch.nan
    (gradient,) = torch.autograd.grad(nl.cross_entropy(x.requires_grad_(), CLASS_INDICES, where=MASK), x)
    assert gradient.isfinite().all()
    assert not gradient[1].any()
    assert gradient[0, 2] == 0


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_modifying_a_saved_tensor_raises_in_backward(step):
    x = torch.randn(4, requires_grad=True)
    z = (x * 1)[::step]
    y = nl.gelu(z)
    z.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    y = nl.relu(x)
    nl.gelu(y.detach(), out=y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("function", [nl.relu, nl.silu, nl.softmax, lambda x: nl.cross_entropy(x, CLASS_INDICES)])
def test_second_backward_gives_the_same_gradient(function):
    x = sample_normal(3, 4)
    y = function(x)
    cotangent = torch.randn_like(y)
    first, second = (torch.autograd.grad(y, x, cotangent, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert first.any()


@pytest.mark.parametrize(
    ("activation", "reference"), [(nl.relu, torch.relu), (nl.tanh, torch.tanh)], ids=["saves output", "saves input"]
)
def test_out_works_in_place_on_a_view(activation, reference):
    x = sample_normal(2, 4)
    z = x * 1
    view = z[:, ::2]
    assert activation(view, out=view) is view
    expected = torch.stack([reference(x[:, 0]), x[:, 1], reference(x[:, 2]), x[:, 3]], 1)
    assert_close(z, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (z, expected)))


def test_leaf_tensor_is_not_overwritten():
    x = torch.tensor([-1.0], requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        nl.relu(x, out=x)
    assert x.item() == -1


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_gives_the_correct_gradient(reentrant):
    x = sample_normal(3, 4)
    torch.utils.checkpoint.checkpoint(lambda x: nl.relu(nl.tanh(x)), x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, (x > 0) / x.cosh() ** 2)
