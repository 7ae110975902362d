"""Numba compiles with the same copy of LLVM, and neither library interferes with the other."""

import pytest

from tests.support import run_python

pytest.importorskip("numba")

SETUP = """
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    x = np.linspace(-3, 3, 100_000)
"""
USE_NONLIN = """
    import nonlin as nl
    np.testing.assert_allclose(nl.tanh(x), np.tanh(x), rtol=1e-14)
"""
USE_NUMBA = """
    import numba
    np.testing.assert_allclose(numba.njit(lambda x: np.sin(x))(x), np.sin(x), rtol=1e-14)
"""
COMPILE_CONCURRENTLY = """
    with ThreadPoolExecutor(2) as executor:
        numba_future = executor.submit(numba.njit(lambda x: np.cos(x).sum()), x)
        nonlin_results = executor.map(lambda scale: nl.activation(lambda x: nl.ops.sin(x) * scale)(x), range(2, 8))
        np.testing.assert_allclose(list(nonlin_results), np.outer(range(2, 8), np.sin(x)), rtol=1e-14)
        np.testing.assert_allclose(numba_future.result(), np.cos(x).sum(), rtol=1e-10)
    print("ok")
"""


@pytest.mark.parametrize("steps", [USE_NONLIN + USE_NUMBA, USE_NUMBA + USE_NONLIN], ids=["nonlin first", "numba first"])
def test_nonlin_and_numba_share_one_process(steps):
    assert run_python(SETUP + steps + COMPILE_CONCURRENTLY) == "ok"
