import warnings

import pytest
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

import nonlin as nl


@pytest.fixture(autouse=True)
def ignore_convergence_warnings():
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        yield


@pytest.fixture(autouse=True, scope="module")
def single_blas_thread():
    """Multithreaded BLAS makes scikit-learn's small matmuls very slow when other tests run in parallel."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture(scope="session")
def digits():
    X, y = load_digits(return_X_y=True)
    return X[:450] / 16, y[:450]


@pytest.fixture
def set_threads():
    original_count = nl.get_num_threads()
    yield nl.set_num_threads
    nl.set_num_threads(original_count)
