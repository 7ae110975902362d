"""pandas objects: label alignment, nullable dtypes and column expressions."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import nonlin as nl
from tests.interop.calls import CALLS, assert_matches_numpy, get_operand, run_call

LABELS = {"r": pd.Index([10, 20, 30, 40], name="id"), "c": pd.Index(list("abcdef"))}
FRAME = pd.DataFrame(get_operand("x"), *LABELS.values())


def to_reordered_pandas(array, dims, name):
    """Return a Series or a DataFrame, with reversed labels for every operand except x."""
    cls = pd.DataFrame if array.ndim == 2 else pd.Series
    labeled = cls(array, *map(LABELS.get, dims))
    if name == "x":
        return labeled
    return labeled.iloc[::-1] if array.ndim == 1 else labeled.iloc[::-1, ::-1]


@pytest.mark.parametrize("name", CALLS)
def test_operands_are_aligned_by_label(name):
    results = run_call(name, to_reordered_pandas)
    assert_matches_numpy(name, results)
    for result in (result for result in results if 0 < result.ndim < 3):
        assert all(len(index) == 1 or any(map(index.identical, LABELS.values())) for index in result.axes)


def test_series_preserves_metadata_and_its_jacobian_is_a_dataframe():
    series = FRAME["a"].astype("float32")
    series.attrs = {"unit": "V"}
    pd.testing.assert_series_equal(nl.sigmoid(series), special.expit(series))
    assert nl.sigmoid(series).attrs == {"unit": "V"}
    jacobian = nl.softmax.jacobian(series)
    assert jacobian.index.identical(series.index)
    assert jacobian.columns.identical(series.index)


def test_call_argument_overrides_bound_parameter():
    bound = nl.leaky_relu.bind(negative_slope=0.5)
    series = pd.Series([-1.0])
    assert bound(series)[0] == -0.5
    assert bound(series, negative_slope=0.01)[0] == -0.01


def test_named_axis_index_and_mixed_numpy_operands():
    pd.testing.assert_frame_equal(nl.softmax(FRAME, axis="index"), np.exp(FRAME) / np.exp(FRAME).sum())
    pd.testing.assert_frame_equal(nl.reglu(FRAME.to_numpy(), FRAME), FRAME.clip(lower=0) * FRAME)
    assert type(nl.relu(FRAME.to_numpy(), bias=FRAME.iloc[0])) is np.ndarray
    pd.testing.assert_index_equal(nl.relu(pd.Index([-1.0, 2], name="i")), pd.Index([0.0, 2], name="i"))


@pytest.mark.parametrize("target", [FRAME.reset_index(drop=True), FRAME.iloc[:1], FRAME.iloc[[0, 0, 1, 2]], FRAME["a"]])
def test_mismatched_labels_raise(target):
    with pytest.raises(ValueError, match="target has the labels"):
        nl.mse(FRAME, target)


@pytest.mark.parametrize(
    ("dtype", "result_dtype"),
    [("Float32", "Float32"), ("Float64", "Float64"), ("Int8", "Float64"), ("double[pyarrow]", "double[pyarrow]")],
)
def test_missing_values_are_excluded_and_preserved(dtype, result_dtype):
    series = pd.Series([1, None, 1], dtype=dtype)
    pd.testing.assert_series_equal(nl.softmax(series), pd.Series([0.5, None, 0.5], dtype=result_dtype))
    pd.testing.assert_series_equal(nl.relu(series[:1]), pd.Series([1], dtype=result_dtype))
    pd.testing.assert_extension_array_equal(nl.relu(series.array), pd.array([1, None, 1], dtype=result_dtype))
    frame = pd.DataFrame({"a": series, "b": series})
    pd.testing.assert_series_equal(
        nl.logsumexp(frame), pd.Series([1 + np.log(2), None, 1 + np.log(2)], dtype=result_dtype)
    )
    assert nl.mse(series, np.zeros(3)) == 1


def test_column_dtypes_are_preserved():
    frame = pd.DataFrame({"a": np.float32([-1, 2]), "b": [np.nan, 2], "c": [True, False], "d": pd.array([None, 1.5])})
    expected = frame.assign(a=np.float32([0, 2]), c=[1.0, 0.0])
    pd.testing.assert_frame_equal(nl.relu(frame), expected)
    pd.testing.assert_frame_equal(nl.relu(frame.iloc[:, :3]), expected.iloc[:, :3])
    assert nl.relu(pd.DataFrame()).empty


def test_out_does_not_modify_frames_that_share_its_memory():
    frame = FRAME.copy()
    view = frame.iloc[:]
    assert nl.relu(frame, out=frame) is frame
    pd.testing.assert_frame_equal(frame, FRAME.clip(lower=0))
    pd.testing.assert_frame_equal(view, FRAME)
    with pytest.raises(ValueError, match="labels"):
        nl.relu(frame, out=frame.iloc[::-1])
    with pytest.raises(TypeError, match="float32"):
        nl.relu(frame, out=frame.astype("float32"))


@pytest.mark.parametrize("column", ["text", pd.Timestamp(0), pd.Categorical([1, 2, 1, 2])])
def test_non_numeric_column_is_named_in_the_error(column):
    with pytest.raises(TypeError, match=r"x\['odd'\] must hold real numbers"):
        nl.relu(FRAME.assign(odd=column))


@pytest.mark.parametrize("dtype", ["Float32", "Float64", "float32[pyarrow]", "float64[pyarrow]"])
def test_nan_result_in_a_nullable_column_is_missing(dtype):
    series = pd.Series([2.0, 0.5, None], dtype=dtype)
    expected = pd.Series([None, 0.0, None], dtype=dtype)
    pd.testing.assert_series_equal(nl.logit(series), expected)
    assert nl.logit(series[:2]).isna().tolist() == [True, False]
    assert nl.logit(series.array).isna().tolist() == [True, False, True]
    frame = pd.DataFrame({"nullable": series, "plain": [2.0, 0.5, 0.5]})
    pd.testing.assert_frame_equal(nl.logit(frame), pd.DataFrame({"nullable": expected, "plain": [np.nan, 0, 0]}))
    with pd.option_context("future.distinguish_nan_and_na", True):
        assert nl.logit(series).isna().tolist() == [False, False, True]


def test_column_expression_is_accepted_as_any_operand_of_any_method():
    frame = pd.DataFrame({"x": [-2.0, 3.0], "slope": [0.5, 0.25]}, index=["a", "b"])
    x, slope = pd.col("x"), pd.col("slope")
    result = frame.assign(
        value=nl.leaky_relu(x, slope) + 1,
        parameter=nl.leaky_relu(-4.0, slope),
        reduced=nl.leaky_relu(frame["x"], slope.max()),
        bound=nl.leaky_relu.bind(slope)(x),
        nested=nl.relu(nl.linear(x, slope), bias=slope),
        masked=nl.softmax(x, where=x > 0),
        derivative=nl.leaky_relu.derivative(x, slope),
        gradient=nl.reglu.vjp(x, slope, x)[1],
        loss=nl.mse(x, slope, reduction="none"),
    )
    assert result.iloc[:, 2:].to_dict("list") == {
        "value": [0, 4],
        "parameter": [-2, -1],
        "reduced": [-1, 3],
        "bound": [-1, 3],
        "nested": [0, 1],
        "masked": [0, 1],
        "derivative": [0.5, 1],
        "gradient": [0, 9],
        "loss": [2.5**2, 2.75**2],
    }
    assert repr(nl.tanh(x)) == "tanh(col('x'))"
    with pytest.raises(TypeError, match="out cannot be used when x is"):
        nl.tanh(x, out=np.zeros(2))
