"""Custom activations from `nl.activation`: values, derivatives, errors and pickles."""

import copy
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import nonlin as nl
from nonlin import ops
from tests.support import import_optional, run_python, sample_normal, skip_unless_installed

torch = import_optional("torch")


@nl.activation
def serf(x, scale=1.0):
    """Serf."""
    return x * ops.erf(scale * ops.softplus(x))


@nl.activation(derivative=lambda x: nl.sigmoid.derivative(x))
def spike(x):
    return nl.step(x)


# Each activation, with a PyTorch reference.
FORMULAS = {
    "serf": (serf, lambda x: x * torch.erf(torch.nn.functional.softplus(x, threshold=99))),
    "snake": (nl.activation(lambda x, a=2: x + ops.sin(a * x) ** 2 / a), lambda x: x + torch.sin(2 * x) ** 2 / 2),
    "powers": (
        nl.activation(lambda x: abs(x) ** 1.7 + 2**x + x**-3 + x**11),
        lambda x: x.abs() ** 1.7 + 2**x + x**-3 + x**11,
    ),
    "conditions": (nl.activation(lambda x: x * ((x > 1) | ~(x > -1)) + 1), lambda x: x * (x.abs() > 1) + 1),
    "extremes": (
        nl.activation(lambda x: ops.maximum(x, ops.cos(x)) * ops.clip(x, -1, np.float32(2))),
        lambda x: torch.maximum(x, x.cos()) * x.clamp(-1, 2),
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
@skip_unless_installed(torch)
def test_values_and_derivatives_match_autograd(name):
    activation, reference = FORMULAS[name]
    x = sample_normal(50)
    tensor = torch.tensor(x, requires_grad=True)
    expected = reference(tensor)
    assert_allclose(activation(x), expected.detach(), rtol=1e-13)
    for order in (1, 2):
        # The zero term keeps a constant derivative differentiable.
        (expected,) = torch.autograd.grad((expected + 0 * tensor**3).sum(), tensor, create_graph=True)
        assert_allclose(activation.derivative(x, order=order), expected.detach(), rtol=1e-11, atol=1e-14)


def test_power_matches_numpy_on_special_values():
    bases = [-np.inf, -2, -1, -0.5, 0, 0.5, 1, 2, np.inf]
    exponents = [-np.inf, -3, -2, -0.5, 0, 0.5, 2, 3, np.inf]
    x, y = np.meshgrid(bases, exponents)
    with np.errstate(all="ignore"):
        assert_allclose(nl.activation(lambda x, exponent: x**exponent)(x, y), x**y, rtol=1e-15)


def test_unselected_branch_does_not_make_derivative_nan():
    for formula in (
        lambda x: ops.where(x > 0, ops.sqrt(x), 0),
        lambda x: ops.sqrt(nl.relu(x)),
        lambda x: ops.maximum(x, 0) ** 0.5,
    ):
        assert_array_equal(nl.activation(formula).derivative([-4.0, 4.0, np.nan]), [0, 0.25, np.nan])


def test_surrogate_derivative_is_used_directly_and_in_other_formulas():
    assert_array_equal(spike([-1.0, 0.0]), [0, 1])
    assert spike.derivative(0.0) == 0.25
    assert nl.activation(lambda x: spike(x) + 1).derivative(0.0) == 0.25


def test_formulas_with_the_same_name_stay_distinct():
    double, triple = (nl.activation(lambda x: x * factor) for factor in (2, 3))  # noqa: B023 (traced immediately)
    assert [double(1.0), triple(1.0)] == [2, 3]
    assert double != triple

    @nl.activation
    def relu(x):
        return x

    assert pickle.loads(pickle.dumps(relu))(-1.0) == -1


def test_metadata():
    assert serf.kind == "elementwise"
    assert str(serf.bind(2)) == "serf(scale=2.0)"
    assert serf.__doc__ == "Serf."
    assert nl.activation(lambda x: (1 - x) / (2 + -x) ** 2).formula == "(1 - x) / (2 + -x) ** 2"
    assert serf.properties.smooth
    assert "serf" not in nl.catalog()


def test_only_exact_tangent_names_are_reserved():
    scaled = nl.activation(lambda x, tangent_scale=1.0: tangent_scale * x)
    assert scaled.jvp(1.0, 2.0, tangent_scale=3.0) == 6
    with pytest.raises(ValueError, match="'tangent_up' is reserved"):
        nl.activation(lambda x, tangent_up=1.0: tangent_up * x)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x if x > 0 else 0, "ops.where"),
        (lambda x: max(x, 0), "ops.where"),
        (lambda x: math.exp(x), "ops.exp"),
        (lambda x: np.exp(x), "ops.exp"),
        (lambda x: np.where(x > 0, x, 0), "ops.where"),
        (lambda x: x.exp(), "ops.exp"),
        (lambda x: x // 2, "nonlin.ops"),
        (lambda x: x * np.ones(3), "pass arrays as parameters"),
        (lambda x: None, "NoneType"),
        (lambda gate, up: nl.softmax(gate) * up, "must be element-wise"),
    ],
)
def test_unsupported_operation_error_names_the_alternative(formula, message):
    with pytest.raises(TypeError, match=message):
        nl.activation(formula)


@pytest.mark.parametrize("iteration_count", [600, 10**12])
def test_formula_above_operation_limit_is_rejected(iteration_count):
    def iterate_square(x):
        for _ in range(iteration_count):
            x = x * x + 1
        return x

    with pytest.raises(ValueError, match="limit is 1000 operations"):
        nl.activation(iterate_square)


def test_domain_is_validated_at_definition_and_enforced_on_calls():
    scaled = nl.activation(domain=["a>=-1e-3"])(lambda x, a=1: x * a)
    with pytest.raises(ValueError, match="requires a >= -1e-3, but a is -2"):
        scaled(1, a=-2)
    for condition, message in (("b > 0", "cannot parse"), ("0 < a < 2", "cannot parse"), ("a > 1", "requires a > 1")):
        with pytest.raises(ValueError, match=message):
            nl.activation(domain=[condition])(lambda x, a=1: x * a)


def make_pickle_samples():
    return [nl.gelu, nl.prelu.bind([0.5, 2]), nl.softmax.bind(axis=0), serf.bind(scale=2), spike, nl.gated(serf)]


def assert_samples_load_in_subprocess(path):
    """Check a pickle of `make_pickle_samples()` in a process that does not import this module."""
    program = f"""
        import pickle
        gelu, prelu, softmax, serf, spike, gated_serf = pickle.load(open({str(path)!r}, "rb"))
        print(gelu(1), *prelu([-1, -1]), softmax([[1], [1]])[0, 0], serf(1), spike.derivative(0), gated_serf(1, 3))
    """
    actual = [float(number) for number in run_python(program).split()]
    softplus = math.log1p(math.e)
    expected = [special.ndtr(1), -0.5, -2, 0.5, math.erf(2 * softplus), 0.25, 3 * math.erf(softplus)]
    assert_allclose(actual, expected, rtol=1e-14)


def test_pickles_load_without_the_source(tmp_path):
    path = tmp_path / "samples.pickle"
    path.write_bytes(pickle.dumps(make_pickle_samples()))
    assert_samples_load_in_subprocess(path)
    assert copy.deepcopy(make_pickle_samples()) == make_pickle_samples()
    for activation in nl.catalog().values():
        assert pickle.loads(pickle.dumps(activation)) is activation


def test_format_1_pickle_loads():
    assert_samples_load_in_subprocess(Path(__file__).parents[1] / "stored" / "format_1.pickle")


def test_pickles_refer_to_no_internal_module():
    objects = [*make_pickle_samples(), serf.properties, nl.JacobianTooLarge]
    data = pickle.dumps(objects)
    assert b"nonlin." not in data
    assert pickle.loads(data) == objects
