"""Random shapes, strides, broadcasts and axes, compared with PyTorch."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nonlin as nl


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_random_views_and_axes_match_torch(data, to_device):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 9]), min_size=1, max_size=4))
    dims = range(len(shape))
    x = torch.randn(shape, dtype=torch.float64).permute(data.draw(st.permutations(dims)))
    x = x[tuple(slice(None, None, data.draw(st.integers(1, 2))) for _ in dims)]
    bias = torch.randn([data.draw(st.sampled_from([1, length])) for length in x.shape], dtype=torch.float64)
    axes = tuple(data.draw(st.sets(st.sampled_from(dims), min_size=1)))
    actual = nl.logsumexp(nl.relu(to_device(x), bias=to_device(bias)), axis=axes), nl.softmax(to_device(x), axis=axes)
    expected = (x + bias).relu().logsumexp(axes), (x - x.logsumexp(axes, keepdim=True)).exp()
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-12, atol=1e-12)
