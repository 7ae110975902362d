"""Objects that earlier versions pickled still open, and give the results that they gave then."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.stored.samples import SAMPLES, compute_results

PICKLE_PATHS = sorted(Path(__file__).parent.glob("*/*.pickle"))
MODULE_SAMPLES = ("drop_in_modules", "learned_activations", "patched_model", "fused_language_model")
MODULE_PICKLE_PATHS = [path for path in PICKLE_PATHS if path.stem in MODULE_SAMPLES]
# The last bits depend on the processor's vector width and on PyTorch's matrix products.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "bool": 0}


def format_test_id(pickle_path):
    return f"{pickle_path.parent.name}/{pickle_path.stem}"


def assert_results_match(stored_object, pickle_path):
    with np.load(pickle_path.with_suffix(".npz")) as archive:
        expected_results = list(archive.values())
    for actual, expected in zip(compute_results(pickle_path.stem, stored_object), expected_results, strict=True):
        tolerance = TOLERANCES[expected.dtype.name]
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False, strict=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("pickle_path", PICKLE_PATHS, ids=format_test_id)
def test_stored_sample_gives_its_stored_results_before_and_after_pickling_again(pickle_path):
    stored_object = pickle.loads(pickle_path.read_bytes())
    repickled_object = pickle.loads(pickle.dumps(stored_object))
    assert_results_match(stored_object, pickle_path)
    assert_results_match(repickled_object, pickle_path)


def test_every_sample_is_stored():
    assert {path.stem for path in PICKLE_PATHS} == SAMPLES.keys()


@pytest.mark.parametrize("pickle_path", MODULE_PICKLE_PATHS, ids=format_test_id)
def test_stored_state_dict_loads_into_a_new_module(pickle_path):
    module = SAMPLES[pickle_path.stem].build()
    module.load_state_dict(pickle.loads(pickle_path.read_bytes()).state_dict())
    assert_results_match(module, pickle_path)
