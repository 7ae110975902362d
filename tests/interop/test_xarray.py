"""xarray objects: alignment by dimension name and coordinate, and metadata."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from scipy import special

import nonlin as nl
from tests.interop.calls import CALLS, assert_matches_numpy, get_operand, run_call

LABELS = {"r": [10, 20, 30, 40], "c": list("abcdef")}
ARRAY = xr.DataArray(get_operand("x"), LABELS, name="score", attrs={"unit": "V"})


def to_reordered_data_array(array, dims, name):
    """Return a DataArray, transposed and with reversed coordinates for every operand except x."""
    labeled = xr.DataArray(array, {dim: LABELS[dim] for dim in dims})
    return labeled if name == "x" else labeled.isel(dict.fromkeys(dims, slice(None, None, -1))).T


def to_numpy_with_rows_first(result):
    return np.asarray(result.T if result.dims == ("c", "r") else result)


@pytest.mark.parametrize("name", CALLS)
def test_operands_are_aligned_by_dimension_name_and_coordinate(name):
    results = run_call(name, to_reordered_data_array)
    has_transposed_gradients = name in ("wrt", "gated vjp", "custom gated vjp")  # A gradient is like its operand.
    assert_matches_numpy(name, results, to_numpy_with_rows_first if has_transposed_gradients else np.asarray)
    for result in (result for result in results if result.ndim):
        assert all(size == 1 or result[dim].values.tolist() == LABELS[dim[0]] for dim, size in result.sizes.items())


def test_metadata_is_preserved_except_encoding():
    encoded = ARRAY.assign_coords(height=("r", [1, 2, 3, 4]), day=5)
    encoded.encoding = {"dtype": "int8"}
    xr.testing.assert_identical(nl.relu(encoded), encoded.copy(data=np.maximum(ARRAY.data, 0)))
    assert not nl.relu(encoded).encoding
    assert encoded.encoding
    xr.testing.assert_allclose(nl.logsumexp(encoded, axis="r"), np.log(np.exp(encoded).sum("r")))
    assert nl.softmax.jacobian(encoded, axis="r").dims == ("c", "r", "r_input")


def test_new_dimensions_broadcast_as_in_xarray():
    temperature = xr.DataArray([0.5, 2], {"t": ["cold", "warm"]})
    weights = np.exp(ARRAY / temperature)
    xr.testing.assert_allclose(nl.softmax(ARRAY, temperature=temperature), weights / weights.sum("c"))
    row_bias = ARRAY.isel(c=0, drop=True)
    gradient = nl.relu.vjp(ARRAY, np.ones((4, 6)), bias=row_bias, wrt="bias")
    xr.testing.assert_allclose(gradient, (ARRAY + row_bias > 0).sum("c"))


def test_variable_dataset_and_unlabeled_inputs():
    xr.testing.assert_allclose(nl.sigmoid(ARRAY.variable), special.expit(ARRAY.variable))
    dataset = xr.Dataset({"a": ARRAY, "b": ARRAY.isel(c=0, drop=True)})
    xr.testing.assert_allclose(nl.reglu.vjp(dataset, dataset, 1.0)[1], dataset.clip(min=0))
    xr.testing.assert_allclose(nl.reglu(ARRAY.data, ARRAY), ARRAY.clip(min=0) * ARRAY)


def test_dask_backed_array_stays_lazy():
    result = nl.softmax(ARRAY.chunk(r=2, c=3), axis="r")
    assert isinstance(result.data, da.Array)
    xr.testing.assert_allclose(result, np.exp(ARRAY) / np.exp(ARRAY).sum("r"))


@pytest.mark.parametrize("prepare", [lambda array: array, lambda array: array.chunk(r=2)], ids=["numpy", "dask"])
def test_out_is_aligned_by_dimension_name(prepare):
    out = prepare(xr.zeros_like(ARRAY.T))
    assert nl.relu(prepare(ARRAY), out=out) is out
    xr.testing.assert_allclose(out, ARRAY.T.clip(min=0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nl.mse(ARRAY, ARRAY.assign_coords(r=[10, 20, 30, 50])), ValueError, "coordinates"),
        (lambda: nl.mse(ARRAY, ARRAY[:1]), ValueError, "length 1 along 'r'"),
        (lambda: nl.mse(ARRAY, ARRAY.to_pandas()), TypeError, "pass a DataArray"),
        (lambda: nl.cross_entropy(ARRAY, ARRAY[0].astype(int)), ValueError, "can only vary along"),
        (lambda: nl.softmax(ARRAY, axis="time"), ValueError, "not one of the dimensions"),
        (lambda: nl.relu(ARRAY, bias=np.ones((2, 1, 1))), ValueError, "would enlarge"),
        (lambda: nl.relu(ARRAY, out=ARRAY[::-1].copy()), ValueError, "same order"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_dataset_keeps_coordinates_that_no_variable_carries():
    coordinates = {"time": [0, 1], "station": ["a", "b", "c"], "delay": (("time", "station"), np.ones((2, 3)))}
    dataset = xr.Dataset({"value": ("time", [1.0, -1.0])}, coordinates, {"source": "test"})
    xr.testing.assert_identical(nl.relu(dataset), dataset.clip(min=0))
    xr.testing.assert_identical(nl.relu(dataset.drop_vars("value")), dataset.drop_vars("value"))
    for gradient in nl.reglu.vjp(dataset, dataset, dataset):
        assert gradient.coords.identical(dataset.coords)
    assert set(nl.logsumexp(dataset, axis="time").coords) == set(dataset.sum("time").coords) == {"station"}
    assert set(nl.logsumexp(dataset, axis="time", keepdims=True).coords) == {"station"}
