import pytest
import torch
from sklearn.datasets import load_digits


@pytest.fixture
def seeded_on_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def digits():
    """Return 600 rows of the digits dataset, scaled to [0, 1]."""
    X, y = load_digits(return_X_y=True)
    return X[:600] / 16, y[:600]
