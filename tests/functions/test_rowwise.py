import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import nonlin as nl
from tests.support import import_optional, list_activations, sample_normal, seeds, skip_unless_installed

torch, entmax = import_optional("torch"), import_optional("entmax")
PEERS = {
    nl.softmax: lambda x, dim: torch.softmax(x, dim),
    nl.log_softmax: lambda x, dim: torch.log_softmax(x, dim),
    nl.softmin: lambda x, dim: torch.softmax(-x, dim),
    nl.logsumexp: lambda x, dim: torch.logsumexp(x, dim),
    nl.sparsemax: lambda x, dim: entmax.sparsemax(x, dim),
    nl.entmax15: lambda x, dim: entmax.entmax15(x, dim),
    **{nl.entmax.bind(alpha=a): lambda x, dim, a=a: entmax.entmax_bisect(x, a, dim, n_iter=80) for a in (1.25, 1.75)},
}
ROWWISE = [
    *(f for f in list_activations("rowwise") if "temperature" in f.parameters),
    nl.entmax.bind(alpha=1.2),
    nl.entmax.bind(alpha=3),
]
TO_PROBABILITIES = [f for f in ROWWISE if f not in (nl.log_softmax, nl.logsumexp, nl.logmeanexp)]
shapes = st.lists(st.sampled_from([1, 2, 3, 9, 37]), min_size=1, max_size=3)


@skip_unless_installed(entmax)
@pytest.mark.parametrize("f", PEERS, ids=str)
@given(shapes, seeds, st.sampled_from([1, 0.3, 40]), st.booleans())
def test_value_and_vjp_agree_with_a_peer(f, shape, seed, temperature, masked):
    rng = np.random.default_rng(seed)
    x, axis = sample_normal(*shape, seed=rng), int(rng.integers(len(shape)))
    mask = (rng.random(shape) < 0.7) | (x == x.max(axis, keepdims=True)) | (not masked)
    tensor = torch.tensor(x, requires_grad=True)
    y = PEERS[f](torch.where(torch.tensor(mask), tensor / temperature, 1e4 if f is nl.softmin else -1e4), axis)
    if f.name == "entmax":  # the derivative at a tiny probability amplifies the rounding of x / temperature
        assume(not ((y > 0) & (y < 1e-7)).any() or f.parameters["alpha"] < 1.5)
    output_mask = True if f is nl.logsumexp else mask
    grad = sample_normal(*y.shape, seed=rng)
    y.backward(torch.tensor(grad * output_mask))
    options = {"axis": axis, "temperature": temperature, "where": mask if masked else None}
    x = np.where(mask, x, np.nan)
    expected = np.where(output_mask, y.detach(), -np.inf if f is nl.log_softmax else 0)
    assert_allclose(f(x, **options), expected, rtol=1e-12, atol=1e-13)
    assert_allclose(f.vjp(x, np.where(output_mask, grad, np.nan), **options), tensor.grad, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("f", ROWWISE, ids=str)
def test_vjp_and_jvp_agree_with_the_jacobian(f):
    x, vector, mask = sample_normal(4, 6, 3), sample_normal(4, 6, 3, seed=1), np.arange(6)[:, None] != 2
    options = {"axis": 1, "where": mask, "temperature": 2}
    jacobian, y = f.jacobian(x, **options), f(x, **options)
    if "keepdims" in f.parameters:
        assert_allclose(f.jvp(x, vector, **options), np.einsum("acj,ajc->ac", jacobian, vector), atol=1e-14)
        assert_allclose(f.vjp(x, y, **options), np.einsum("acj,ac->ajc", jacobian, y), atol=1e-14)
        assert f.jacobian(x, keepdims=True, **options).shape == (4, 3, 1, 6)
        return
    for source, from_output in ((x, False), (y, True)):
        options["from_output"] = from_output
        assert_allclose(f.jacobian(source, **options), jacobian, atol=1e-14)
        assert_allclose(f.jvp(source, vector, **options), np.einsum("acij,ajc->aic", jacobian, vector), atol=1e-13)
        assert_allclose(f.vjp(source, vector, **options), np.einsum("acij,aic->ajc", jacobian, vector), atol=1e-13)


def test_softmax_jacobian_formula():
    p = np.array([0.7, 0.2, 0.1])
    assert_allclose(nl.softmax.jacobian(np.log(p)), np.diag(p) - np.outer(p, p), atol=1e-16)
    assert_allclose(nl.softmax.jacobian(p, from_output=True), np.diag(p) - np.outer(p, p), atol=1e-16)


@pytest.mark.parametrize("f", TO_PROBABILITIES, ids=str)
@given(shapes, seeds, st.sampled_from([1e-3, 1, 30]))
def test_rows_sum_to_one_and_are_shift_invariant(f, shape, seed, scale):
    x = np.round(sample_normal(*shape, seed=seed) * scale * 2**20) / 2**20
    assert_allclose(f(x).sum(-1), 1, rtol=1e-13)
    assert_array_equal(f(x + 1024), f(x))


@pytest.mark.parametrize("f", ROWWISE, ids=str)
@pytest.mark.parametrize("width", [3, 40])
def test_special_rows(f, width):
    sign = -1 if f is nl.softmin else 1
    x = np.full((8, width), -np.inf)
    x[1, :3], x[2, :3], x[3, :3] = [np.inf, 5, np.inf], [1, np.nan, 2], [1, 1, -np.inf]
    y, d_x = f(sign * x), f.vjp(sign * x, sample_normal(*f(x).shape))
    assert np.isnan(y[2]).all() and np.isnan(d_x[2]).all()
    assert not d_x[0].any() and np.isfinite(np.delete(d_x, 2, 0)).all()
    if "keepdims" in f.parameters:
        assert_allclose(y[[0, 1, 3]], [-np.inf, np.inf, 1 + np.log(2 / (width if f is nl.logmeanexp else 1))])
    else:
        p = np.exp(y) if f is nl.log_softmax else y
        assert_allclose(p[[0, 1, 3], :3], [[0, 0, 0], [0.5, 0, 0.5], [0.5, 0.5, 0]])


def test_extreme_inputs_and_temperatures():
    assert nl.log_softmax(np.zeros(70_000, np.float16))[0] == np.float16(-11.156)
    assert_array_equal(nl.softmax(np.float32([7.7e10, 1e10, 3]), temperature=0.3), [1, 0, 0])
    assert_array_equal(nl.softmax(np.float32([1, 2, 2]), temperature=1e-60), [0, 0.5, 0.5])
    assert_allclose(nl.softmax(np.float32([3e38, -3e38]), temperature=3e38), 1 / (1 + np.exp([-2, 2])), rtol=1e-6)
    long_row = np.random.default_rng(0).standard_normal(30_000_000, np.float32)
    assert abs(nl.softmax(long_row).sum(dtype=np.float64) - 1) < 2e-6


def test_parameters_as_arrays():
    x = sample_normal(4, 5)
    for temperature in (np.arange(1.0, 5)[:, None], np.arange(1.0, 6)):
        scaled = x / temperature
        assert_allclose(nl.softmax(x, temperature=temperature), special.softmax(scaled, -1), rtol=1e-13)
        assert_allclose(nl.logsumexp(x, temperature=temperature), special.logsumexp(scaled, -1), rtol=1e-13)
    assert_array_equal(nl.entmax(x, alpha=1), nl.softmax(x))
    assert_allclose(nl.entmax(np.zeros(1000), alpha=20), 1e-3)


@skip_unless_installed(entmax)
def test_entmax_alpha_can_differ_by_row():
    x = sample_normal(4, 5)
    tensor = torch.tensor(x)
    expected = [
        tensor[0].softmax(0),
        entmax.entmax15(tensor[1]),
        entmax.sparsemax(tensor[2]),
        entmax.entmax_bisect(tensor[3], 3.0, n_iter=80),
    ]
    assert_allclose(nl.entmax(x, alpha=[[1], [1.5], [2], [3]]), torch.stack(expected), atol=1e-12)
