"""NONLIN_DISPATCH_CACHE=0 sends every call through `resolve`."""

import pytest

from tests.support import run_python

# After warming up, print the results of two calls and the number of them that entered `resolve`.
PROGRAM = """
    import sys
    import numpy as np
    import nonlin as nl

    x = np.array([-1.0, 2.0])
    for _ in range(4):
        nl.relu(x), nl.relu.vjp(x, x)
    function_names = []
    sys.setprofile(lambda frame, event, _: event == "call" and function_names.append(frame.f_code.co_name))
    results = nl.relu(x), nl.relu.vjp(x, x)
    sys.setprofile(None)
    print(*(result.sum() for result in results), function_names.count("resolve"))
"""


@pytest.mark.parametrize(("setting", "resolve_count"), [("0", 2), ("1", 0)])
def test_environment_variable_controls_dispatch_cache(setting, resolve_count):
    assert run_python(PROGRAM, NONLIN_DISPATCH_CACHE=setting) == f"2.0 2.0 {resolve_count}"
