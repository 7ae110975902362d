"""The GPU benchmark command, on tiny inputs."""

import pytest

pytest.importorskip("rich")

from benchmarks import gpu


def test_dry_run_checks_and_reports_every_case(capsys, executed_plans):
    gpu.main(["--rehearse", "--types", "bfloat16"])
    report = capsys.readouterr().out
    assert all(name in report for name in (*gpu.PLAIN, "swiglu", "bias, gelu", "masked softmax", "cross-entropy"))
    assert executed_plans


def test_mismatched_result_aborts_before_timing(monkeypatch):
    monkeypatch.setitem(gpu.PLAIN, "relu", abs)
    with pytest.raises(SystemExit, match="relu: nonlin and PyTorch differ"):
        gpu.main(["--rehearse", "--only", "relu"])
