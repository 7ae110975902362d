import pytest
from sklearn.datasets import load_digits


@pytest.fixture(scope="session")
def digits():
    """The first 600 handwritten digits, with pixels scaled to [0, 1]."""
    X, y = load_digits(return_X_y=True)
    return X[:600] / 16, y[:600]
