"""`train`: fit the pipeline that `compare` evaluates on all rows."""

from typing import TYPE_CHECKING

import numpy as np

from nonlin import optional_imports
from nonlin.core.activation_arguments import label_activations
from nonlin.model_selection.argument_types import (
    Activations,
    ColumnLike,
    CrossValidation,
    Scorer,
    Seed,
    TableLike,
    Task,
)
from nonlin.model_selection.comparison import (
    DEFAULT_ACTIVATIONS,
    DEFAULT_FOLD_COUNT,
    DEFAULT_SAMPLE_ROWS,
    print_notes,
    run_and_print_notes,
)

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline

    from nonlin.core.activation import Activation
    from nonlin.model_selection.cross_validation import CrossValidator


def train(
    X: TableLike,
    y: ColumnLike,
    activation: Activations | None = None,
    *,
    activations: Activations = DEFAULT_ACTIVATIONS,
    cv: CrossValidation = DEFAULT_FOLD_COUNT,
    scoring: str | Scorer | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    groups: ColumnLike | None = None,
    sample: int | None = DEFAULT_SAMPLE_ROWS,
    task: Task | None = None,
    verbose: bool = True,
    **network_params: object,
) -> "Pipeline":
    """Preprocess the table and train a network on all its rows, as `compare` does on each fold.

    If `activation` is None, run `compare` first and use the best network's activation. The keyword arguments are those
    of `compare`.

    Returns:
        A scikit-learn pipeline that predicts from raw rows. `model[:-1]` preprocesses them, and `model[-1]` is the MLP.
    """
    optional_imports.require_module("pandas")
    optional_imports.require_module("sklearn")
    from sklearn.pipeline import Pipeline
    from sklearn.utils import check_random_state

    from nonlin.model_selection.cross_validation import MAX_SEED, CrossValidator, make_network
    from nonlin.model_selection.dataset import build_dataset
    from nonlin.model_selection.folds import is_time_ordered, make_folds, make_validation_mask

    dataset = build_dataset(X, y, task, groups)
    if activation is None:
        validator = CrossValidator(dataset, activations, cv, scoring, random_state, sample, network_params)
        activation = _select_best_activation(validator, n_jobs, verbose)
        time_ordered = validator.is_time_ordered
    else:
        # Reject an invalid activation before the preprocessor is fitted.
        layer_activations = activation if isinstance(activation, list | tuple) else [activation]
        for layer_activation in layer_activations:
            label_activations(layer_activation, ("elementwise",))
        if verbose:
            print_notes(dataset.notes)
        time_ordered = False
        if not isinstance(cv, int):
            time_ordered = is_time_ordered(make_folds(dataset, cv, None, np.random.RandomState(0)))

    seed = check_random_state(random_state).randint(MAX_SEED)
    network = make_network(dataset, activation, network_params | {"random_state": seed})
    all_rows = np.arange(len(dataset.y))
    validation_mask = make_validation_mask(dataset, all_rows, network.validation_fraction, time_ordered, seed)
    network.fit(dataset.preprocessor.fit_transform(dataset.X), dataset.y, held_out=validation_mask)
    if dataset.original_labels:
        network.classes_ = np.array([dataset.original_labels[name] for name in network.classes_])
    return Pipeline([*dataset.preprocessor.steps, ("network", network)])


def _select_best_activation(validator: "CrossValidator", n_jobs: int | None, verbose: bool) -> "Activation":
    ranking = run_and_print_notes(validator, n_jobs, verbose)
    network_scores = ranking["score"][list(validator.activations)]
    if network_scores.isna().all():
        raise ValueError("no network could be scored, so train cannot select an activation: see the notes of compare")
    best_name = network_scores.idxmax()
    if verbose:
        print_notes([f"Training {best_name} on all {len(validator.dataset.y):,} rows."])
    return validator.activations[best_name]
