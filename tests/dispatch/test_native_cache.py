"""A hit in the dispatch cache runs the prepared call without Python, and different calls never share an entry."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import special

import nonlin as nl
from nonlin.backends.cpu.runtime import cpython_abi
from tests.support import sample_normal

DIVIDE = nl.activation(lambda x, divisor=0.0: x / divisor)


def list_python_calls(call):
    """Return the names of the Python functions that the Python function `call` runs."""
    names = []

    def record_call(frame, event, _):
        if event == "call":
            names.append(frame.f_code.co_name)

    sys.setprofile(record_call)
    try:
        call()
    finally:
        sys.setprofile(None)
    return [name for name in names[1:] if name != "is_dynamo_compiling"]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["NumPy", "tensors"])
@pytest.mark.parametrize("activation", [nl.relu, nl.gelu, nl.softmax], ids=repr)
def test_new_shape_runs_no_python(activation, convert):
    """The row counts lie between two powers of two above any vector width, so that one plan covers them all."""
    for _ in range(3):
        x = convert(sample_normal(19, 300))
        activation.vjp(x, activation(x))
    for shape in [(18, 301), (17, 400), (23, 511)]:
        x = convert(sample_normal(*shape))
        assert list_python_calls(lambda x=x: activation(x)) == []
        assert list_python_calls(lambda x=x: activation.vjp(x, x)) == []


def test_new_parameter_value_hits_cache_and_is_validated():
    x = sample_normal(4, 50)
    for temperature in np.linspace(0.5, 3, 12).tolist():
        np.testing.assert_allclose(nl.softmax(x, temperature=temperature), special.softmax(x / temperature, -1))
    assert "resolve" not in list_python_calls(lambda: nl.softmax(x, temperature=0.123))
    with pytest.raises(ValueError, match="temperature > 0"):
        nl.softmax(x, temperature=-0.123)


def describe_outcome(call):
    """Return a comparable description of the result or the exception of `call`."""
    try:
        y = call()
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    return type(y), y.dtype, y.shape, getattr(y, "requires_grad", None), repr(y.tolist())


SHAPES = [(2, 3), (3, 2), (1, 3), (2, 1), (3,), (0, 3), ()]
MODES = [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("cpu")]
numbers = st.sampled_from([1, 2, True, 1.0, 0.0, -0.0, 0.5, -1.0, np.nan, np.float32(2), np.int8(2), 10**400, None])
arrays = st.builds(
    lambda shape, dtype, convert: convert(np.full(shape, 2, dtype)),
    st.sampled_from(SHAPES),
    st.sampled_from(["f4", "f8", "i8"]),
    st.sampled_from([np.asarray, torch.from_numpy, lambda x: torch.tensor(x * 1.0, requires_grad=True)]),
)
axes = st.sampled_from([0, 1, -1, True, 1.0, (0,), (0, 1), (1.0,), [0], None, "rows"])
calls = st.one_of(
    st.tuples(st.just(nl.softmax), arrays, st.fixed_dictionaries({}, optional={"axis": axes, "temperature": numbers})),
    st.tuples(
        st.sampled_from([DIVIDE, DIVIDE.bind(3), DIVIDE.derivative]),
        arrays,
        st.fixed_dictionaries({}, optional={"divisor": numbers | arrays, "bias": numbers | arrays}),
    ),
    st.tuples(st.just(nl.mse), arrays, st.fixed_dictionaries({"target": arrays})),
)


@given(st.lists(st.tuples(calls, st.sampled_from(MODES)), min_size=4, max_size=12))
def test_cached_call_matches_uncached_call(call_sequence):
    for (function, x, keywords), mode in call_sequence:
        call = partial(function, x, **keywords)
        activation = getattr(function, "__self__", function)
        table = activation.operation.native_cache
        with mode():
            outcomes = [describe_outcome(call) for _ in range(3)]
            entries = table[0]
            table[0] = ()
            assert outcomes == [describe_outcome(call)] * 3
            table[0] = entries


def test_cache_does_not_bypass_overridden_or_patched_methods():
    class Doubled(type(nl.relu)):
        def __call__(self, x):
            return 2 * super().__call__(x)

        def vjp(self, x, grad):
            return 2 * super().vjp(x, grad)

    x = np.array([-1.0, 3.0])
    doubled = Doubled(nl.relu.operation)
    for _ in range(4):
        assert_array_equal([nl.relu(x), doubled(x), doubled.vjp(x, x)], [[0, 3], [0, 6], [0, 6]])
        with mock.patch.object(type(nl.relu), "__call__", lambda self, x: "patched"):
            assert nl.relu(x) == "patched"


def test_hits_and_misses_preserve_reference_counts():
    x = np.ones(3)
    square = nl.activation(lambda x: x * x)

    def count_references_after(repetitions):
        for _ in range(repetitions):
            square(x)
            square.vjp(x, x)
            square([1.0])
        return [sys.getrefcount(value) for value in (x, square, square.native_cache, NotImplemented)]

    expected = count_references_after(3)
    assert count_references_after(50) == expected


def test_negative_zero_does_not_match_default_of_zero():
    assert [DIVIDE(np.ones(2), divisor)[0] for divisor in (0.0, -0.0) * 3] == [np.inf, -np.inf] * 3


def test_default_dtype_is_read_on_every_call(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    for dtype in (torch.float32, torch.float64) * 3:
        torch.set_default_dtype(dtype)
        assert nl.relu(torch.arange(3)).dtype is dtype


def test_calls_work_when_os_environ_is_replaced():
    with mock.patch("os.environ", dict(os.environ)):
        for _ in range(3):
            assert_array_equal(nl.relu(torch.tensor([-1.0, 2.0])), [0, 2])


def test_more_arguments_than_native_limit_raises():
    x = np.ones(2)
    nl.relu(x)
    with pytest.raises(TypeError, match="too many arguments"):
        nl.relu(*[x] * 10_000)


@pytest.mark.parametrize(
    "offset_name",
    [
        "OBJECT_TYPE",
        "OBJECT_SIZE",
        "TUPLE_ITEMS",
        "FLOAT_VALUE",
        "BYTES_DATA",
        "ARRAY_DATA",
        "ARRAY_NDIM",
        "ARRAY_FLAGS",
        "TYPE_CALL",
        "TYPE_FLAGS",
    ],
)
def test_incorrect_struct_offset_is_detected(offset_name, monkeypatch):
    cpython_abi.check_offsets()
    monkeypatch.setattr(cpython_abi, offset_name, getattr(cpython_abi, offset_name) - 8)
    with pytest.raises(RuntimeError, match="unsupported object layout"):
        cpython_abi.check_offsets()
