"""`declare` changes an activation and those bound from it, but not its copies or the formulas that call it."""

import copy
import pickle

import numpy as np
import pytest

import nonlin as nl
from nonlin import ops
from tests.support import import_optional, run_python, skip_unless_installed

torch = import_optional("torch")
ONES = np.ones(2)
COPY_FUNCTIONS = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda f: pickle.loads(pickle.dumps(f))}


def collect_derivatives(activation):
    """Return the distinct values of f'(1) over all methods. Each runs three times, to reach the dispatch cache."""
    derivatives = set()
    for _ in range(3):
        derivatives.add(float(activation.derivative(1.0)))
        derivatives.add(float(activation.derivative(ONES)[0]))
        derivatives.add(float(activation.vjp(ONES, ONES)[0]))
    if torch:
        for _ in range(3):
            x = torch.ones(1, requires_grad=True)
            activation(x).backward()
            derivatives.add(x.grad.item())
    return derivatives


def test_declaration_applies_to_bound_activations_and_gated_units():
    linear = nl.activation(lambda x, a=1: a * x)
    bound = linear.bind(2)
    twice_bound = linear.bind(2).bind(3)
    gated_unit = nl.gated(linear)
    assert list(map(collect_derivatives, [linear, bound, twice_bound])) == [{1}, {2}, {3}]

    linear.declare()(lambda x, a: 5 * a)
    linear.declare_from_output()(lambda y, a: 5 * a)
    assert list(map(collect_derivatives, [linear, bound, twice_bound])) == [{5}, {10}, {15}]
    assert bound.derivative(1.0, from_output=True) == 10
    assert gated_unit.vjp(1.0, 1.0, 1.0)[0] == 5


def test_declaration_on_bound_activation_does_not_affect_parent_or_sibling():
    parent = nl.activation(lambda x, a=1: a * x)
    bound = parent.bind(2)
    sibling = parent.bind(3)
    bound.declare()(lambda x, a: 7)
    assert list(map(collect_derivatives, [parent, bound, sibling])) == [{1}, {7}, {3}]


@pytest.mark.parametrize("make_copy", COPY_FUNCTIONS.values(), ids=COPY_FUNCTIONS)
def test_copies_are_independent(make_copy):
    square = nl.activation(lambda x: x * x)
    first_copy = make_copy(square)
    second_copy = make_copy(square)
    first_copy.declare()(lambda x: 7)
    square.declare()(lambda x: 9)
    activations = [first_copy, second_copy, square, make_copy(first_copy)]
    assert list(map(collect_derivatives, activations)) == [{7}, {2}, {9}, {7}]


def test_formula_keeps_the_derivative_from_when_it_was_traced():
    inner = nl.activation(lambda x: x * x)
    traced_before = nl.activation(lambda x: 3 * inner(x))
    inner.declare()(lambda x: 7)
    traced_after = nl.activation(lambda x: 3 * inner(x))
    assert collect_derivatives(traced_before) == {6}
    assert collect_derivatives(traced_after) == {21}


def test_declaration_on_built_in_does_not_affect_other_built_ins_or_earlier_pickles():
    program = """
        import pickle, nonlin as nl
        earlier_pickle = pickle.dumps(nl.relu)
        nl.relu.declare()(lambda x: 7)
        copies = pickle.loads(earlier_pickle), pickle.loads(pickle.dumps(nl.relu))
        print(*(f.derivative(1.0) for f in (nl.relu, *copies, nl.relu_squared)), nl.reglu.derivative(1.0, 1.0)[0])
    """
    assert run_python(program) == "7.0 1.0 7.0 2.0 1.0"


@skip_unless_installed(torch)
@pytest.mark.parametrize("default", [-1.0, np.array([-1.0])], ids=["scalar", "array"])
def test_output_domain_is_checked_for_default_parameters(default):
    leaky = nl.activation(lambda x, a=default: ops.where(x > 0, x, a * x))
    leaky.declare_from_output(domain=["a >= 0"], enough=True)(lambda y, a: ops.where(y > 0, 1, a))
    for _ in range(3):
        x = torch.tensor([-2.0], requires_grad=True)
        leaky(x).backward()
        assert x.grad == -1
        for y in ([2.0], np.array([2.0]), torch.tensor([2.0])):
            with pytest.raises(ValueError, match="a >= 0"):
                leaky.vjp(y, y, from_output=True)
