"""Bugs that were reported in other libraries, each with its exact result and any link to the report."""

import json
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import nonlin as nl

CASES = json.loads(Path(__file__).with_name("reported_faults.json").read_text())


def as_argument(value, dtype):
    array = np.array(value)
    if not array.ndim:
        return value
    return array if array.dtype.kind in "ib" else np.array(value, object).astype(dtype)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reported_fault(case):
    args = [as_argument(arg, case["dtype"]) for arg in case["args"]]
    kwargs = {name: as_argument(value, case["dtype"]) for name, value in case["kwargs"].items()}
    result = attrgetter(case["call"])(nl)(*args, **kwargs)
    expected = case["expect"]
    pairs = zip(result, expected["tuple"], strict=True) if isinstance(expected, dict) else [(result, expected)]
    for actual_array, expected_array in pairs:
        assert actual_array.dtype == case["dtype"]
        expected_array = np.array(expected_array, object).astype(float)
        np.testing.assert_allclose(
            actual_array.astype(float), expected_array, rtol=case["rtol"], atol=case["atol"], strict=True
        )
