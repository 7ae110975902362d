"""Dask arrays and DataFrames: laziness, chunking, memory use and distributed execution."""

import sys
import weakref

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import nonlin as nl
from tests.interop.calls import CALLS, assert_matches_numpy, get_operand, run_call, serf
from tests.support import run_python

X = get_operand("x")
SPLIT_ROWS = {"array.chunk-size": "16B"}  # smaller than any row, as the default is for a very long row


def to_chunked_array(array, dims, name):
    """Operands differ in their chunks, and one stays a NumPy array."""
    if name == "weight":
        return array
    return da.from_array(array, 2 if name == "x" else 3)


def raise_on_compute(*_, **__):
    raise AssertionError("the scheduler ran while the graph was being built")


@pytest.mark.parametrize("config", [{}, SPLIT_ROWS], ids=["merged rows", "split rows"])
@pytest.mark.parametrize("name", CALLS)
def test_calls_are_lazy_and_match_numpy(name, config):
    with dask.config.set(config, scheduler=raise_on_compute):
        lazy = run_call(name, to_chunked_array)
    results = dask.compute(*lazy, scheduler="sync")
    assert [(y.shape, y.dtype) for y in lazy] == [(y.shape, y.dtype) for y in results]
    assert_matches_numpy(name, results)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 6), max_size=3))
def test_non_finite_rows_with_any_chunk_boundaries(boundaries):
    x = np.array([[-np.inf] * 6, [np.inf, 0, 0, 0, 0, np.inf], [0] * 5 + [np.nan], [-np.inf] * 3 + [1e300] * 3])
    column_chunks = tuple(np.diff([0, *sorted(boundaries), 6]).tolist())
    lazy = da.from_array(x, (3, column_chunks))
    with dask.config.set(SPLIT_ROWS):
        expected = [[0] * 6, [0.5, 0, 0, 0, 0, 0.5], [np.nan] * 6, [0] * 3 + [1 / 3] * 3]
        np.testing.assert_allclose(nl.softmax(lazy), expected)


def test_chunks_and_float16_are_preserved():
    x = da.ones((4, 6), chunks=(2, 3), dtype=np.float16)
    with dask.config.set(SPLIT_ROWS):
        split = nl.softmax(x)
    for result in (nl.softmax(x), split):
        assert result.chunks == x.chunks
        np.testing.assert_array_equal(result, np.full((4, 6), 1 / 6, np.float16), strict=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: nl.softmax(x, axis=0).sum(), 8),
        (lambda x: nl.softmax(x, axis=None).sum(), 1),
        (lambda x: nl.mse(x, 0.0), 1),
        (lambda x: sum(y.sum() for y in nl.mse.value_and_grad(x, 0.0)), 3),
        (lambda x: nl.cross_entropy(x, da.zeros(800, chunks=8, dtype=int)), np.log(8)),
    ],
)
def test_reductions_hold_few_blocks_in_memory(function, expected):
    blocks = weakref.WeakValueDictionary()
    live_block_counts = []

    def load_block():
        blocks[len(live_block_counts)] = block = np.ones((8, 8))
        live_block_counts.append(len(blocks))
        return block

    x = da.map_blocks(load_block, chunks=((8,) * 100, (8,)), meta=np.empty((0, 0)))
    with dask.config.set({"array.chunk-size": "1KiB"}):
        assert function(x).compute(num_workers=2) == pytest.approx(expected)
    assert max(live_block_counts) <= 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nl.softplus(x, beta=x), "beta > 0"),
        (lambda x: nl.hardtanh(x, min_val=x, max_val=0 * x), "min_val <= max_val"),
        (lambda x: nl.elu.derivative(x, alpha=x, from_output=True), "alpha >= 0"),
        (lambda x: nl.cross_entropy(x, da.from_array(np.array([0, 1, 2, 6]), 2), reduction="none"), "class index 6"),
    ],
)
def test_values_are_checked_at_compute_time(call, message):
    lazy = call(da.from_array(X, 2))
    with pytest.raises(ValueError, match=message):
        lazy.compute()


def test_blocks_of_a_huge_jacobian_have_bounded_size():
    for function in (nl.softmax, nl.relu):
        jacobian = function.jacobian(da.ones((10**7, 100), chunks=(10**5, -1)))
        assert jacobian.shape == (10**7, 100, 100)
        assert jacobian.blocks[0, 0, 0].nbytes <= 2**28


def test_unknown_chunk_sizes_work_unless_a_length_is_needed():
    x = da.from_array(X.ravel(), 5)
    positive = x[x > 0]
    np.testing.assert_allclose(nl.sigmoid(positive).compute(), special.expit(X[X > 0]))
    np.testing.assert_allclose(nl.softmax(positive).compute(), special.softmax(X[X > 0]))
    for call in (lambda: nl.mse(positive, 0.0), lambda: nl.sparsemax(positive)):
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            call()


def test_masked_elements_are_excluded_from_reductions():
    x = da.ma.masked_less(da.from_array(X, 2), 0)
    exponentials = np.exp(np.ma.masked_less(X, 0))
    result = nl.softmax(x, axis=None).compute()
    assert (result.mask == (X < 0)).all()
    np.testing.assert_allclose(result.compressed(), (exponentials / exponentials.sum()).compressed())
    assert nl.mse(x, 0.0).compute() == pytest.approx((X[X >= 0] ** 2).mean())


def test_out_receives_the_new_graph():
    x = da.from_array(X, 2)
    assert nl.relu(x, out=x) is x
    np.testing.assert_array_equal(x, np.maximum(X, 0))
    with pytest.raises(TypeError, match="out must be"):
        nl.relu(x, out=X.copy())


def test_dataframes_are_computed_per_partition():
    frame = pd.DataFrame(X, columns=list("abcdef"))
    lazy = dd.from_pandas(frame, 2)
    pd.testing.assert_series_equal(nl.sigmoid(lazy["a"]).compute(), special.expit(frame["a"]))
    np.testing.assert_allclose(nl.softmax(lazy).compute(), special.softmax(X, 1))
    bias = frame.iloc[0, ::-1]
    pd.testing.assert_frame_equal(
        nl.relu(lazy, bias=bias).compute(), (frame + bias).clip(lower=0), check_column_type=False
    )
    for unsupported_call in (
        lambda: nl.softmax(lazy, axis=0),
        lambda: nl.softmax(lazy["a"]),
        lambda: nl.relu(dask.delayed(1)),
    ):
        with pytest.raises(TypeError, match="to_dask_array"):
            unsupported_call()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_tasks_start_no_worker_threads_and_preserve_the_thread_count():
    program = """
        import os, dask.array as da, dask.dataframe as dd, numpy as np, pandas as pd, nonlin as nl
        def count_threads():
            return len(os.listdir("/proc/self/task"))
        x = np.ones((2000, 1000))
        lazy = nl.gelu(da.from_array(x, 1000)), nl.gelu(dd.from_pandas(pd.DataFrame(x), 2))
        initial_count = count_threads()
        for collection in lazy:
            collection.compute(scheduler="sync")
        print(count_threads() - initial_count, nl.get_num_threads(), end=" ")
        nl.gelu(x)
        print(count_threads() - initial_count)
    """
    assert run_python(program, NONLIN_NUM_THREADS="3") == "0 3 2"


def test_distributed_scheduler_with_a_worker_process():
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None):
        x = da.from_array(X, 2).persist()
        scale = np.arange(1.0, 7)
        np.testing.assert_allclose(serf(x, scale=scale), X * special.erf(scale * np.logaddexp(0, X)))
        assert_matches_numpy("sparsemax", dask.compute(*run_call("sparsemax", to_chunked_array)))
        with dask.config.set(SPLIT_ROWS):
            np.testing.assert_allclose(nl.softmax(x, axis=None), special.softmax(X))
            assert_matches_numpy("cross_entropy", dask.compute(*run_call("cross_entropy", to_chunked_array)))
        with pytest.raises(ValueError, match="beta > 0"):
            nl.softplus(x, beta=x).compute()


def test_query_planning_mode_matches_numpy():
    """Jacobians are omitted: they need `reshape`, which this mode lacks."""
    program = """
        import dask, dask.array as da
        from tests.interop.calls import assert_matches_numpy, run_call
        for size in ("128MiB", "16B"):
            for name in ("value", "wrt", "softmax", "logsumexp", "cross_entropy", "mse"):
                with dask.config.set({"array.chunk-size": size}, scheduler="sync"):
                    lazy = run_call(name, lambda array, *_: da.from_array(array, 3))
                    assert_matches_numpy(name, [y.compute() for y in lazy])
        print(hasattr(da.ones(1), "expr"))
    """
    assert run_python(program, DASK_ARRAY__QUERY_PLANNING="True") == "True"
