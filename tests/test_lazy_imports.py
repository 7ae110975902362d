"""Whatever registers itself on import is registered under PEP 810's global mode too."""

import sys

import pytest

from tests.support import run_python

PROGRAM = """
    import pickle, sys
    import nonlin as nl
    import numpy as np
    import threadpoolctl
    from nonlin.cli import main

    print(nl.get("LeakyReLU"), sorted(nl.catalog()))
    np.ones(1)
    print([library["user_api"] for library in threadpoolctl.threadpool_info()].count("nonlin"))
    rewritten = nl.activation(lambda x: nl.ops.log(1 + nl.ops.exp(x)))
    print(pickle.loads(pickle.dumps(rewritten))(np.ma.masked_array([1000.0, 0.0], [False, True])))
    print(pickle.dumps(nl.activation(lambda x: nl.ops.erf(x) * nl.gelu(x))))
    main(["eval", "relu", "-1", "2"])
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_lazy_imports_change_no_result():
    output = run_python(PROGRAM, PYTHON_LAZY_IMPORTS="all")
    assert "[1000.0 --]" in output
    assert output == run_python(PROGRAM, PYTHON_LAZY_IMPORTS="normal")
