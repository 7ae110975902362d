"""`nl.get`: looking up activations by name, and parsing their parameters."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin as nl

ACTIVATIONS_BY_ALIAS = {
    "LeakyReLU": nl.leaky_relu,
    "LogSoftmax": nl.log_softmax,
    "hard_sigmoid": nl.hardsigmoid,
    "hard_silu": nl.hardswish,
    "logistic": nl.sigmoid,
    "Identity": nl.linear,
    "gelu_new": nl.gelu_tanh,
    "relu2": nl.relu_squared,
    " SWIGLU ": nl.swiglu,
    "BCEWithLogitsLoss": nl.binary_cross_entropy,
}
FUZZ_PREFIXES = ["elu(", "elu(alpha=", "softmax(axis=", "gated(elu(", "cross_entropy(where=", "mse(", ""]
FUZZ_LITERALS = ["1", "1e999", "9" * 400, "2j", "inf", "nan", "None", "True", "...", "b''"]
FUZZ_TOKENS = [*"()[]{},=-+*.:'\0 ", *FUZZ_LITERALS, "**", "alpha", "axis"]


def test_names_and_aliases_resolve():
    assert {alias: nl.get(alias) for alias in ACTIVATIONS_BY_ALIAS} == ACTIVATIONS_BY_ALIAS
    for name, activation in nl.catalog().items():
        assert nl.get(name) is activation is getattr(nl, name)
        assert str(activation) == name
    assert len(nl.catalog()) == 45 + 5 + 10 + 3  # element-wise, gated, row-wise, losses


@pytest.mark.parametrize(
    "activation",
    [
        nl.leaky_relu.bind(negative_slope=0.2),
        nl.hardtanh.bind(-np.inf, 1e-7),
        nl.prelu.bind([[0.1], [0.2]]),
        nl.logsumexp.bind(axis=(0, 1), keepdims=True),
        nl.softmax.bind(axis=None),
        nl.cross_entropy.bind(reduction="sum", where=[True, False]),
        nl.gated(nl.swish.bind(beta=2)),
    ],
    ids=str,
)
def test_string_round_trip(activation):
    assert nl.get(str(activation)) == activation
    assert activation != activation.unbind(*activation.bound)


@pytest.mark.parametrize(
    ("name", "suggestion"), [("BCELoss", ""), ("gelu_20", "gelu"), ("sofmax", "softmax"), ("", "")]
)
def test_unknown_name_error_suggests_nearest_name(name, suggestion):
    with pytest.raises(ValueError, match=f"nearest name is '{suggestion}"):
        nl.get(name)


def test_name_is_never_executed(tmp_path):
    creates_file = f"elu(alpha=open({str(tmp_path / 'x')!r}, 'w'))"
    for text in (creates_file, "elu().__class__", "elu()()", "elu(" + "[" * 10**5):
        with pytest.raises(ValueError, match="cannot parse"):
            nl.get(text)
    assert not any(tmp_path.iterdir())


@settings(max_examples=400)
@given(st.sampled_from(FUZZ_PREFIXES), st.lists(st.sampled_from(FUZZ_TOKENS) | st.text(max_size=2), max_size=6))
def test_arbitrary_string_returns_activation_or_raises_value_or_type_error(prefix, tokens):
    with contextlib.suppress(ValueError, TypeError):
        assert isinstance(nl.get(prefix + "".join(tokens) + ")"), nl.Activation)
