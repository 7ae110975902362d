"""Applying `diagnose`'s advice makes a defective network learn. `python -m benchmarks.diagnostics` uses more seeds."""

import pytest

from benchmarks import diagnostics

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")


@pytest.mark.parametrize(("case_index", "name"), list(enumerate(diagnostics.BROKEN)))
def test_defective_network_gets_expected_cause_and_learns_after_advice(case_index, name):
    config, expected_cause, dataset_names = diagnostics.BROKEN[name]
    outcome = diagnostics.apply_advice(config, dataset_names[case_index % len(dataset_names)], seed=0)
    assert outcome.cause == expected_cause
    assert outcome.after > diagnostics.LEARNED


@pytest.mark.parametrize(("case_index", "name"), list(enumerate(diagnostics.HEALTHY)))
def test_healthy_network_has_no_findings(case_index, name):
    dataset_name = diagnostics.TABLES[case_index % 2]
    report, score = diagnostics.train_and_diagnose(diagnostics.HEALTHY[name], dataset_name, seed=0)
    assert score > diagnostics.LEARNED
    assert report.findings == []


@pytest.mark.slow
def test_full_study_passes_with_five_seeds():
    assert diagnostics.run_broken_study(range(5))
    assert diagnostics.run_healthy_study(range(5))
