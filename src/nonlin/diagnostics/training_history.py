"""The measurements of a training run, and the step at which each finding began."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nonlin.diagnostics.findings import MIN_RELIABLE_ROW_COUNT, STRICT_THRESHOLDS, detect_findings, sort_findings
from nonlin.diagnostics.measurements import ActivationCall, Measurements, compute_true_fraction
from nonlin.diagnostics.report import Finding, FindingKind, Layer, Report

# A gradient scaler halves its factor at each overflow, so it reaches a valid factor within this many steps.
MAX_SCALER_OVERFLOW_STEPS = 32


class _FindingKey(NamedTuple):
    """Identifies a finding across steps."""

    kind: FindingKind
    layer_name: str | None  # None for gradient findings, which concern the network whichever layer shows them


class _InactiveUnits(NamedTuple):
    row_count: int
    mask: NDArray[np.bool_]


class TrainingHistory:
    """Counts steps and stores the measurements of some. Findings are computed on demand, so as not to slow training."""

    def __init__(self, interval: int) -> None:
        self.interval = interval
        self.step_count = 0
        self._records: list[tuple[int, Measurements]] = []
        self._recent_inactive_units: defaultdict[str, list[_InactiveUnits]] = defaultdict(list)

    def count_step(self) -> bool:
        """Advance the step count, and return whether this step should be measured."""
        step = self.step_count
        self.step_count += 1
        return step % self.interval == 0

    def add(self, measurements: Measurements) -> None:
        """Record the current step's measurements. The caller may fill in the calls' gradient norms later."""
        for call in measurements.calls:
            self._update_dead_fraction(call)
        self._records.append((self.step_count - 1, measurements))

    def list_layer_records(self) -> list[tuple[int, Layer]]:
        """Return a (step, layer) pair for each measured step and activation call."""
        return [(step, _convert_to_layer(call)) for step, measurements in self._records for call in measurements.calls]

    def build_report(self) -> Report:
        """Return the layers at the last measurement, and the findings that persist."""
        if not self._records:
            return Report([], [], ["No training step has been recorded."], 0)
        active: dict[_FindingKey, Finding] = {}
        onset_steps: dict[_FindingKey, int] = {}
        for step, measurements in self._iterate_without_scaler_overflows():
            has_gradients = any(call.gradient_norm is not None for call in measurements.calls)
            if has_gradients:
                active = {}
            else:  # Without a backward pass, the gradient findings carry over.
                active = {key: finding for key, finding in active.items() if key.layer_name is None}
            active |= _map_findings_by_key(detect_findings(measurements), measurements)

            # Hysteresis: a finding keeps its onset until it clears the strict thresholds, despite batch noise.
            ongoing = set(active)
            if onset_steps:
                ongoing.update(_map_findings_by_key(detect_findings(measurements, STRICT_THRESHOLDS), measurements))
            earlier_onsets = {key: onset for key, onset in onset_steps.items() if key in ongoing}
            onset_steps = dict.fromkeys(active, step) | earlier_onsets

        findings = sort_findings(replace(finding, step=onset_steps[key]) for key, finding in active.items())
        last_step, measurements = self._records[-1]
        layers = [_convert_to_layer(call) for call in measurements.calls]
        return Report(
            layers, findings, [f"Measured at step {last_step:,} of {self.step_count:,}."], measurements.row_count
        )

    def _update_dead_fraction(self, call: ActivationCall) -> None:
        """Recompute `call.dead` over the latest `MIN_RELIABLE_ROW_COUNT` rows, or set it to NaN if there are fewer.

        A healthy unit can be inactive on every row of one small batch.
        """
        mask = call.inactive_mask
        if mask is None:
            return
        call.inactive_mask = None  # The stored records do not keep the masks.
        window = self._recent_inactive_units[call.name]
        window[:] = [batch for batch in window if batch.mask.shape == mask.shape]
        window.append(_InactiveUnits(call.size // call.units, mask))
        while sum(batch.row_count for batch in window[1:]) >= MIN_RELIABLE_ROW_COUNT:
            del window[0]
        if sum(batch.row_count for batch in window) < MIN_RELIABLE_ROW_COUNT:
            call.dead = math.nan
        elif len(window) > 1:
            call.dead = compute_true_fraction(np.logical_and.reduce([batch.mask for batch in window]))

    def _iterate_without_scaler_overflows(self) -> Iterator[tuple[int, Measurements]]:
        """Yield the records, dropping float16 gradients that overflowed for under `MAX_SCALER_OVERFLOW_STEPS` steps."""
        first_overflow_step = None
        for step, measurements in self._records:
            norms = [call.gradient_norm for call in measurements.calls if call.gradient_norm is not None]
            if measurements.in_float16 and not all(map(math.isfinite, norms)):
                if first_overflow_step is None:
                    first_overflow_step = step
                if step - first_overflow_step < MAX_SCALER_OVERFLOW_STEPS:
                    calls = [replace(call, gradient_norm=None) for call in measurements.calls]
                    measurements = replace(measurements, calls=calls)
            elif norms:
                first_overflow_step = None
            yield step, measurements


def _convert_to_layer(call: ActivationCall) -> Layer:
    """Return the call's `Layer`, with a `gradient_rms` of NaN if its gradient was not measured."""
    layer = call.to_layer()
    return replace(layer, gradient_rms=math.nan) if call.gradient_norm is None else layer


def _map_findings_by_key(findings: list[Finding], measurements: Measurements) -> dict[_FindingKey, Finding]:
    findings_by_key = {}
    for finding in findings:
        layer_name = None
        if finding.kind in ("dead", "saturated") and finding.layer is not None:
            layer_name = measurements.calls[finding.layer].name
        findings_by_key[_FindingKey(finding.kind, layer_name)] = finding
    return findings_by_key
