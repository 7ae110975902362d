"""Fit and score every candidate model on every fold."""

import logging
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from rich.console import Console
from rich.progress import track
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.utils import _safe_indexing, check_random_state
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits

from nonlin.core.activation_arguments import label_activations
from nonlin.diagnostics.diagnosis import diagnose
from nonlin.diagnostics.report import Report
from nonlin.formatting import format_count, format_names
from nonlin.model_selection.argument_types import (
    Activations,
    BoolArray,
    CrossValidation,
    FeatureMatrix,
    Scorer,
    Seed,
)
from nonlin.model_selection.dataset import Dataset, TargetArray
from nonlin.model_selection.folds import Fold, is_time_ordered, make_folds, make_validation_mask
from nonlin.model_selection.ranking import LINEAR_BASELINE, TRIVIAL_BASELINE, rank_candidates
from nonlin.model_selection.recommendation import build_recommendation
from nonlin.sklearn.auto_tuning import AutoTunedClassifier, AutoTunedRegressor, AutoTuningMixin, get_default_settings
from nonlin.sklearn.divergence import DivergenceError

MAX_DIAGNOSIS_ROWS = 2000
MAX_SEED = 2**31 - 1

_logger = logging.getLogger(__name__)


@dataclass
class FoldResult:
    """The result of one candidate on one fold."""

    score: float = np.nan
    fit_seconds: float = np.nan
    converged: bool = True
    training_losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    diagnosis: Report | None = None
    divergence_message: str | None = None


class PreprocessedFold(NamedTuple):
    """The numeric arrays of one fold, which all candidates share."""

    X_train: FeatureMatrix
    y_train: TargetArray
    X_test: FeatureMatrix
    y_test: TargetArray
    validation_mask: BoolArray | None
    seed: int


class CrossValidator:
    """Cross-validates a network for each activation, and the baselines.

    The constructor validates the arguments and completes `dataset.notes`, so a caller can print them before `run`.
    """

    def __init__(
        self,
        dataset: Dataset,
        activations: Activations,
        cv: CrossValidation,
        scoring: str | Scorer | None,
        random_state: Seed,
        max_rows: int | None,
        network_params: Mapping[str, object],
    ) -> None:
        self.dataset = dataset
        self.activations = label_activations(activations, ("elementwise",))
        scoring = scoring or _choose_default_scoring(dataset)
        self.scorer: Scorer = get_scorer(scoring)
        self.scoring_name = scoring if isinstance(scoring, str) else getattr(scoring, "__name__", str(scoring))

        rng = check_random_state(random_state)
        self.folds = make_folds(dataset, cv, max_rows, rng)
        self.seeds: list[int] = rng.randint(MAX_SEED, size=len(self.folds)).tolist()
        self.is_time_ordered = is_time_ordered(self.folds)

        networks = {
            name: make_network(dataset, activation, network_params) for name, activation in self.activations.items()
        }
        self.candidates: dict[str, BaseEstimator] = networks | _make_baselines(dataset)
        self.results: dict[str, list[FoldResult]] = {}

        order_note = ", each later than its training rows" if self.is_time_ordered else ""
        dataset.notes.append(f"Scored by {self.scoring_name} on {format_count(len(self.folds), 'fold')}{order_note}.")

    def run(self, n_jobs: int | None, show_progress: bool) -> pd.DataFrame:
        """Fill `results`, and return the DataFrame that `compare` documents."""
        candidate_count = len(self.candidates)
        # BLAS threads slow down matrix products this small, so only whole fits run in parallel.
        with threadpool_limits(1, "blas"), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # `_build_ranking` reports it once for all folds.
            warnings.filterwarnings("ignore", "y_pred contains classes not in y_true")  # A note names the rare class.
            pending_results = Parallel(n_jobs, return_as="generator")(self._generate_jobs())
            if show_progress:
                pending_results = _track_progress(pending_results, candidate_count * len(self.folds))
            results = list(pending_results)
        self.results = {name: results[index::candidate_count] for index, name in enumerate(self.candidates)}
        return self._build_ranking()

    def _generate_jobs(self) -> Iterator[object]:
        """Yield a joblib job for each candidate, fold by fold."""
        for fold_index, (fold, seed) in enumerate(zip(self.folds, self.seeds, strict=True)):
            preprocessed = self._preprocess_fold(fold, seed)
            for candidate in self.candidates.values():
                yield delayed(_fit_and_score)(candidate, preprocessed, self.scorer, run_diagnosis=fold_index == 0)

    def _preprocess_fold(self, fold: Fold, seed: int) -> PreprocessedFold:
        dataset = self.dataset
        preprocessor = clone(dataset.preprocessor)
        X_train = preprocessor.fit_transform(_safe_indexing(dataset.X, fold.train))
        X_test = preprocessor.transform(_safe_indexing(dataset.X, fold.test))
        first_network = next(iter(self.candidates.values()))
        validation_mask = make_validation_mask(
            dataset, fold.train, first_network.validation_fraction, self.is_time_ordered, seed
        )
        return PreprocessedFold(X_train, dataset.y[fold.train], X_test, dataset.y[fold.test], validation_mask, seed)

    def _build_ranking(self) -> pd.DataFrame:
        scores = {name: [result.score for result in results] for name, results in self.results.items()}
        fit_seconds = {name: [result.fit_seconds for result in results] for name, results in self.results.items()}
        test_row_count = sum(len(fold.test) for fold in self.folds)
        train_row_count = sum(len(fold.train) for fold in self.folds)
        ranking = rank_candidates(pd.DataFrame(scores).T, pd.DataFrame(fit_seconds).T, test_row_count / train_row_count)

        notes = [str(note) for note in self.dataset.notes]  # Plain strings, so that a pickle names no note class.
        for name, results in self.results.items():
            if messages := [result.divergence_message for result in results if result.divergence_message]:
                notes.append(f"No score for {name}: {messages[-1]}")
        unconverged = [name for name, results in self.results.items() if not all(fit.converged for fit in results)]
        if unconverged:
            epochs = format_count(self.candidates[unconverged[0]].max_iter, "epoch")
            notes.append(f"Did not converge in {epochs} (max_iter) on some fold: {format_names(unconverged)}.")

        recommendation = build_recommendation(ranking, unconverged)
        ranking.attrs.update(
            task=self.dataset.task,
            scoring=self.scoring_name,
            folds=scores,
            unconverged=unconverged,
            recommendation=recommendation,
            notes=[*notes, recommendation],
        )
        return ranking


def make_network(dataset: Dataset, activation: Activations, network_params: Mapping[str, object]) -> AutoTuningMixin:
    """Return an unfitted MLP for the dataset's task. `activation` may list one activation for each layer."""
    params = get_default_settings(activation)
    if dataset.task == "regression":
        return AutoTunedRegressor(**{**params, **network_params})
    return AutoTunedClassifier(**{**params, "class_weight": _choose_class_weight(dataset), **network_params})


def _make_baselines(dataset: Dataset) -> dict[str, BaseEstimator]:
    if dataset.task == "regression":
        return {LINEAR_BASELINE: Ridge(), TRIVIAL_BASELINE: DummyRegressor()}
    linear_model = LogisticRegression(max_iter=1000, class_weight=_choose_class_weight(dataset))
    return {LINEAR_BASELINE: linear_model, TRIVIAL_BASELINE: DummyClassifier()}


def _choose_class_weight(dataset: Dataset) -> str | None:
    return "balanced" if dataset.is_imbalanced else None


def _choose_default_scoring(dataset: Dataset) -> str:
    if dataset.task == "regression":
        return "r2"
    return "balanced_accuracy" if dataset.is_imbalanced else "accuracy"


def _track_progress(results: Iterable[FoldResult], total: int) -> Iterable[FoldResult]:
    """Show a progress bar, if standard error is a terminal or a notebook."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return results
    return track(results, "Training", total, console=console, transient=True)


def _fit_and_score(candidate: BaseEstimator, fold: PreprocessedFold, scorer: Scorer, run_diagnosis: bool) -> FoldResult:
    model = clone(candidate)
    is_network = isinstance(model, AutoTuningMixin)
    if "random_state" in model.get_params():
        model.set_params(random_state=fold.seed)

    start_time = time.perf_counter()
    try:
        if is_network:
            model.fit(fold.X_train, fold.y_train, held_out=fold.validation_mask)
        else:
            model.fit(fold.X_train, fold.y_train)
    except DivergenceError as error:
        _logger.debug("Scoring a fold as NaN: %s", error)
        return FoldResult(divergence_message=str(error))
    fit_seconds = time.perf_counter() - start_time

    result = FoldResult(score=float(scorer(model, fold.X_test, fold.y_test)), fit_seconds=fit_seconds)
    if is_network:
        result.converged = model.converged_
        result.training_losses = getattr(model, "loss_curve_", [])  # lbfgs records none
        result.validation_losses = model.validation_losses_
        if run_diagnosis:
            stride = 1 + len(fold.y_train) // MAX_DIAGNOSIS_ROWS
            result.diagnosis = diagnose(model, fold.X_train[::stride], fold.y_train[::stride])
    return result
