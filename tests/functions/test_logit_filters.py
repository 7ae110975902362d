"""Softmax's filters against Hugging Face's, its sink, and the keywords that PyTorch's users expect."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from transformers.activations import ACT2FN

import nonlin as nl
from tests.support import sample_normal, seeds

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def apply_warpers(x, **filters):
    warp = transformers.LogitsProcessorList(WARPERS[name](filters[name]) for name in WARPERS if name in filters)
    return warp(None, torch.tensor(x, dtype=torch.float64)).numpy()


FILTER_STRATEGIES = {"top_k": st.integers(1, 400), "top_p": st.floats(0.01, 0.999), "min_p": st.floats(0.001, 0.999)}


@given(
    seeds,
    st.sampled_from([3, 40, 300]),
    st.sampled_from([1e-4, 1, 30]),
    st.fixed_dictionaries({}, optional=FILTER_STRATEGIES),
)
def test_filters_match_transformers(seed, length, scale, filters):
    x = scale * sample_normal(3, length, seed=seed)
    expected = apply_warpers(x, temperature=0.7, **filters)
    assert_allclose(nl.softmax(x, temperature=0.7, **filters), special.softmax(expected, -1), rtol=1e-10, atol=1e-300)


@pytest.mark.parametrize("shape", [(1, 50_257), (2, 151_936), (1, 600_000)], ids=str)
@pytest.mark.parametrize(
    "filters", [{"top_k": 50}, {"top_p": 0.9}, {"top_k": 900, "top_p": 0.9, "min_p": 0.01}], ids=str
)
def test_filters_on_vocabulary_sized_rows(shape, filters):
    x = 1.5 * sample_normal(*shape, dtype=np.float32)
    assert_allclose(nl.log_softmax(x, **filters), special.log_softmax(apply_warpers(x, **filters), -1), rtol=1e-5)


@pytest.mark.parametrize("x", [-(2.0 ** -np.arange(1000)), -(2.0 ** np.arange(1000)), -np.arange(1000.0)])
def test_threshold_search_converges_for_any_score_distribution(x):
    for k in (1, 2, 500, 999):
        assert np.isfinite(nl.log_softmax(np.append(x, 0), top_k=k)).sum() == k + (k == 1 and x[0] == 0)


TINY = np.finfo(np.float32).smallest_subnormal
CLOSE_SCORES = {  # distinct scores that are equal once the largest is subtracted
    "adjacent": [10, 1, 1 + 2**-23, 0],
    "far below the top": [1e10, *sample_normal(999)],
    "subnormal": [1, *(TINY * np.arange(-500, 499))],
    "every exponent": [*2.0 ** np.arange(-149, 128), *-(2.0 ** np.arange(-149, 128))],
    "below an infinity": [np.inf, *sample_normal(999)],
}


@pytest.mark.parametrize("name", CLOSE_SCORES)
@pytest.mark.parametrize("temperature", [1, 3, 1e30])
def test_top_k_ranks_the_scores_before_they_are_shifted(name, temperature):
    x = np.float32(CLOSE_SCORES[name])
    counts = np.arange(1, len(x) + 1, dtype=np.float32)[:, None]
    rows = np.tile(x, (len(x), 1))
    is_kept = np.isfinite(nl.log_softmax(rows, top_k=counts, temperature=temperature))
    is_representable = np.isfinite(nl.log_softmax(x, temperature=temperature))
    assert_array_equal(is_kept, (x >= np.sort(x)[::-1, None]) & is_representable)


def test_top_p_and_min_p_rank_the_scores_before_they_are_shifted():
    x = np.float32([3, 1, 1 + 2**-23])  # with probabilities of 0.79, 0.11 and 0.11
    assert (nl.softmax(x, top_p=0.85) > 0).tolist() == [True, False, True]
    assert (nl.softmax(np.float32([0, -1e-30]), min_p=1, temperature=1e30) > 0).tolist() == [True, False]


def test_ties_are_kept_and_filtered_elements_act_as_masked():
    x, grad = np.array([2.0, 1, 1, 0, -np.inf]), np.array([1.0, -2, 3, np.inf, np.nan])
    for filters in ({"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.3}):
        for f in (nl.softmax, nl.log_softmax):
            assert_array_equal(f(x, **filters), f(x, where=x > 0))
            assert_allclose(f.vjp(x, grad, **filters), f.vjp(x, grad, where=x > 0))
    assert_array_equal(nl.softmax(np.full(3, -np.inf), top_k=1, top_p=0.5), 0)
    assert np.isnan(nl.softmax([1, np.nan, 2], top_k=1)).all()


def test_filter_parameter_can_differ_by_row():
    assert (nl.softmax(sample_normal(3, 9), top_k=np.array([[1], [4], [20]])) > 0).sum(-1).tolist() == [1, 4, 9]
    with pytest.raises(ValueError, match="top_p"):
        nl.softmax([1.0, 2.0], top_p=1.5)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_sink_acts_as_extra_logit_without_output(name):
    x, sink, grad = (torch.tensor(sample_normal(3, n, seed=i), requires_grad=True) for i, n in enumerate((5, 1, 5)))
    expected = getattr(torch, name)(torch.cat([x / 2, sink], -1), -1)[:, :-1]
    actual = nl.get(name)(x, sink=sink, temperature=2)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, sink), grad) for y in (actual, expected)))
    with pytest.raises(ValueError, match="sink"):
        nl.get(name)(x, sink=x)


def test_dim_and_dtype():
    x = torch.randn(4, 5).bfloat16()
    torch.testing.assert_close(nl.log_softmax(x, dim=0, dtype=torch.float32), x.log_softmax(0, dtype=torch.float32))
    with pytest.raises(TypeError, match="axis twice"):
        nl.softmax(x, axis=0, dim=0)


@pytest.mark.parametrize("name", ACT2FN)
def test_every_transformers_activation_name_resolves(name):
    x = torch.linspace(-12, 12, 200)
    tolerance = 1e-2 if name == "xielu" else 1e-5  # whose parameters start out in bfloat16
    torch.testing.assert_close(nl.get(name)(x), ACT2FN[name](x).detach(), rtol=tolerance, atol=tolerance)
