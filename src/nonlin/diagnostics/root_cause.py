"""Deciding whether a trained network has learned, and if it has not, finding the most likely cause."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from nonlin.diagnostics.findings import (
    MAX_SCALED_INPUT_RMS,
    MIN_RELIABLE_ROW_COUNT,
    STRICT_THRESHOLDS,
    detect_findings,
    sort_findings,
)
from nonlin.diagnostics.measurements import LossSummary, Measurements
from nonlin.diagnostics.report import Cause, Finding, Severity
from nonlin.diagnostics.ridge_probe import compute_ridge_r2, reduce_columns
from nonlin.formatting import format_count

# Thresholds on the score of a loss, which is 0 for the best constant prediction and 1 for a perfect one.
MIN_LEARNED_SCORE = 0.05
MIN_WARNING_SCORE = 0.02  # Below this, `not_learning` is an error.
GOOD_FIT_SCORE = 0.5

MAX_TARGET_RMS = 10.0
MIN_SCALED_STD = 0.05  # of the inputs or the targets

# Limits on a weight matrix's RMS * sqrt(fan_in). The common initializations give 0.5 to 2.
MAX_WEIGHT_SCALE = 4.0
MIN_WEIGHT_SCALE = 0.1

MAX_ALPHA = 1.0
TYPICAL_LEARNING_RATES = {"adam": 1e-3, "sgd": 1e-2}
MAX_LEARNING_RATE_FACTOR = 30  # above or below the typical rate
MIN_TRAINING_STEPS = 30
OVERCONFIDENCE_ACCURACY_THRESHOLD = 0.4  # on the adjusted balanced accuracy
MIN_RIDGE_R2 = 0.02

INITIALIZATION_ADVICE = "draw them with standard deviation gain / sqrt(fan_in)"


class CandidateCause(NamedTuple):
    cause: Cause
    reason: str
    advice: str
    finding: Finding | None = None  # the finding that the candidate is derived from


def add_root_causes(measurements: Measurements, findings: list[Finding]) -> list[Finding]:
    """Return `findings` with advice that addresses their causes, and with `not_learning` if it applies."""
    summary = measurements.loss_summary
    if summary is None or not summary.is_comparable:
        return findings
    findings = [_attach_training_cause(finding, measurements, summary) for finding in findings]
    score = summary.compute_score(summary.loss)
    if score >= MIN_LEARNED_SCORE:
        return findings

    candidate = next(_iterate_candidate_causes(measurements, summary, findings))
    if candidate.finding is not None and candidate.finding not in findings:
        findings.append(candidate.finding)
    stopped_early = candidate.cause == "little_training" and _has_few_training_steps(measurements)
    is_warning = score >= MIN_WARNING_SCORE or stopped_early or candidate.cause == "overfitting"
    severity: Severity = "warning" if is_warning else "error"
    message = (
        f"the loss is {summary.loss:.4g}, and a constant prediction gets {summary.constant_loss:.4g}. "
        f"Most likely cause: {candidate.reason}"
    )
    findings.append(Finding("not_learning", None, score, severity, message, candidate.advice, candidate.cause))
    return sort_findings(findings)


def build_loss_notes(measurements: Measurements) -> list[str]:
    """Return observations about the loss that do not justify a finding."""
    summary = measurements.loss_summary
    if summary is None:
        return []
    if not summary.is_comparable:
        return [
            "Cannot tell whether the network has learned: the targets are constant, or the minimum loss is unknown."
        ]
    if not MIN_LEARNED_SCORE <= summary.compute_score(summary.loss) < GOOD_FIT_SCORE:
        return []
    return [
        f"The network may learn more, since {candidate.reason}. {candidate.advice}"
        for candidate in _check_target_scale(measurements, summary)
    ]


def _attach_training_cause(finding: Finding, measurements: Measurements, summary: LossSummary) -> Finding:
    """Attribute `finding` to large targets or a high learning rate if either is present.

    Both push pre-activations to extreme values, and changing the activation would only hide that.
    """
    if finding.kind not in ("dead", "saturated", "exploding") or not measurements.input_rms <= MAX_SCALED_INPUT_RMS:
        return finding
    candidates = chain(
        _check_target_scale(measurements, summary),
        _check_hyperparameters(measurements),
        _check_large_weights(measurements, summary),
    )
    for candidate in candidates:
        if candidate.cause in ("target_scale", "high_learning_rate"):
            advice = f"{candidate.advice} If the fault remains: {finding.advice}"
            return replace(finding, advice=advice, cause=candidate.cause)
    return finding


def _iterate_candidate_causes(
    measurements: Measurements, summary: LossSummary, findings: list[Finding]
) -> Iterator[CandidateCause]:
    """Yield at least one candidate, in order of decreasing certainty.

    Bad scales and learning rates cause dead and saturated units, so they come before those findings.
    """
    errors = [finding for finding in findings if finding.severity == "error"]
    structural_errors = [error for error in errors if error.kind in ("output", "no_gradient", "linear")]
    yield from map(_convert_to_candidate, structural_errors)

    record = measurements.training_record
    if record is not None and summary.compute_score(record.final_loss) > GOOD_FIT_SCORE:
        yield _build_overfitting_candidate(f"training ended at a loss of {record.final_loss:.3g} on the training rows")
    yield from _check_target_scale(measurements, summary)
    yield from _check_input_scale(measurements, summary)
    yield from _check_hyperparameters(measurements)
    yield from _check_large_weights(measurements, summary)
    yield from _check_small_weights(measurements)
    is_worse_than_constant = summary.compute_score(summary.loss) < -MIN_LEARNED_SCORE
    if is_worse_than_constant and summary.adjusted_accuracy > OVERCONFIDENCE_ACCURACY_THRESHOLD:
        yield _build_overfitting_candidate("it often predicts the correct class, but is overconfident when it is wrong")
    yield from map(_convert_to_candidate, errors)
    yield from _check_signal(summary)

    # `vanishing` comes first: where gradients vanish, so do the forward activations, which leaves many units inactive.
    yield from map(_convert_to_candidate, sorted(findings, key=lambda finding: finding.kind != "vanishing"))
    if not _has_few_training_steps(measurements):
        yield from map(_convert_to_candidate, reversed(detect_findings(measurements, STRICT_THRESHOLDS)))
    yield _build_undertraining_candidate(measurements)


def _convert_to_candidate(finding: Finding) -> CandidateCause:
    assert finding.kind != "not_learning"
    return CandidateCause(finding.kind, finding.message, finding.advice, finding)


def _has_few_training_steps(measurements: Measurements) -> bool:
    record = measurements.training_record
    return record is not None and record.step_count < MIN_TRAINING_STEPS


def _check_target_scale(measurements: Measurements, summary: LossSummary) -> Iterator[CandidateCause]:
    if not summary.is_scale_sensitive or summary.targets is None:
        return
    means = summary.targets.mean(axis=0)
    stds = summary.targets.std(axis=0)
    column = int(np.argmax(np.hypot(means, stds)))  # the output with the largest RMS
    if math.hypot(means[column], stds[column]) > MAX_TARGET_RMS or stds.max() < MIN_SCALED_STD:
        reason = f"the target is not scaled: its mean is {means[column]:.3g}, its standard deviation {stds[column]:.3g}"
        advice = "Scale the target to mean 0 and variance 1, and scale the predictions back"
        if measurements.training_record is not None:
            advice += ": TransformedTargetRegressor(network, transformer=StandardScaler()) does both"
        yield CandidateCause("target_scale", reason, f"{advice}.")


def _check_input_scale(measurements: Measurements, summary: LossSummary) -> Iterator[CandidateCause]:
    advice = "Scale the inputs to mean 0 and variance 1 (StandardScaler), and train again."
    if measurements.input_rms > MAX_SCALED_INPUT_RMS:
        reason = f"the inputs are not scaled: their RMS is {measurements.input_rms:.3g}"
        yield CandidateCause("input_scale", reason, advice)
    if summary.inputs is not None:
        max_std = reduce_columns(summary.inputs).std(axis=0).max()
        if 0 < max_std < MIN_SCALED_STD:
            reason = f"the inputs are not scaled: their standard deviation is at most {max_std:.2g}"
            yield CandidateCause("input_scale", reason, advice)


def _check_hyperparameters(measurements: Measurements) -> Iterator[CandidateCause]:
    record = measurements.training_record
    if record is None:
        return
    if typical_rate := TYPICAL_LEARNING_RATES.get(record.solver):
        setting = f"learning_rate_init={record.learning_rate:g}"
        if record.learning_rate >= typical_rate * MAX_LEARNING_RATE_FACTOR:
            advice = f"Lower the learning rate: fit again with learning_rate_init={typical_rate:g}."
            yield CandidateCause("high_learning_rate", f"{setting} is too high for {record.solver}", advice)
        if record.learning_rate <= typical_rate / MAX_LEARNING_RATE_FACTOR:
            advice = f"Raise the learning rate: fit again with learning_rate_init={typical_rate:g}."
            yield CandidateCause("little_training", f"{setting} is too low for {record.solver}", advice)
    if record.alpha > MAX_ALPHA:
        reason = f"the penalty alpha={record.alpha:g} keeps the weights near 0"
        yield CandidateCause("small_weights", reason, "Lower the weight decay: fit again with alpha=1e-4.")


def _check_large_weights(measurements: Measurements, summary: LossSummary) -> Iterator[CandidateCause]:
    max_scale = max(measurements.weight_scales, default=1.0)
    if not math.isfinite(summary.loss):
        symptom = "the weights have overflowed"
    elif max_scale > MAX_WEIGHT_SCALE:
        symptom = f"the weights are {max_scale:.3g} times their typical magnitude"
    else:
        return
    advice = (
        "Start again with a learning rate 10 to 100 times lower. "
        f"If the initial weights were this large, {INITIALIZATION_ADVICE}."
    )
    yield CandidateCause("high_learning_rate", f"{symptom}, which suggests that the learning rate was too high", advice)


def _check_small_weights(measurements: Measurements) -> Iterator[CandidateCause]:
    if not measurements.weight_scales:
        return
    median_scale = float(np.median(measurements.weight_scales))
    if median_scale < MIN_WEIGHT_SCALE:
        reason = f"the weights are only {median_scale:.2g} times their typical magnitude"
        advice = (
            "Lower the weight decay (an MLP's alpha) to 1e-4 or less. "
            f"If the initial weights were this small, {INITIALIZATION_ADVICE}."
        )
        yield CandidateCause("small_weights", reason, advice)


def _check_signal(summary: LossSummary) -> Iterator[CandidateCause]:
    if summary.inputs is None or summary.targets is None or len(summary.targets) < 2 * MIN_RELIABLE_ROW_COUNT:
        return
    if compute_ridge_r2(summary.inputs, summary.targets) < MIN_RIDGE_R2:
        advice = (
            "Check that each row of X still goes with its y, and that X contains features that predict y. "
            "If the relationship is weak, use more rows and train for longer."
        )
        yield CandidateCause("no_signal", "ridge regression cannot predict y from X either", advice)


def _build_overfitting_candidate(reason: str) -> CandidateCause:
    advice = (
        "Check that these rows were preprocessed and weighted like the training rows. If so, it has overfitted: "
        "stop early, add weight decay (an MLP's alpha) or dropout, or train on more rows."
    )
    return CandidateCause("overfitting", reason, advice)


def _build_undertraining_candidate(measurements: Measurements) -> CandidateCause:
    """Return the default cause, for a network in which no other was detected."""
    if measurements.is_frozen:
        advice = "Call requires_grad_() on the layers that should learn, and pass their parameters to the optimizer."
        return CandidateCause("no_gradient", "every weight is frozen", advice)

    record = measurements.training_record
    if record is None:
        advice = (
            "Raise the learning rate (Adam at 0.001 suits most networks), or train for longer. Check that the "
            "optimizer has this model's parameters, and that each step calls zero_grad, backward and step."
        )
        reason = "no layer has a fault, so training has changed the weights too little"
        return CandidateCause("little_training", reason, advice)

    advice = "Train for longer, with a higher max_iter and n_iter_no_change"
    if record.solver == "sgd":
        advice += ", or use solver='adam', or raise the learning rate and keep it constant"
    elif record.solver == "adam":
        advice += ", or raise the learning rate (learning_rate_init)"
    reason = f"no layer has a fault, but training ended after {format_count(record.iteration_count, 'iteration')}"
    return CandidateCause("little_training", reason, f"{advice}.")
