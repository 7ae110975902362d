import warnings

import pytest


@pytest.fixture(autouse=True)
def raise_on_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.simplefilter("error", UserWarning)
        yield
