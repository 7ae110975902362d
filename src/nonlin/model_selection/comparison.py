"""`compare`: rank activations by cross-validation on a table."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from nonlin import optional_imports
from nonlin.formatting import escape_control_codes
from nonlin.model_selection.argument_types import (
    Activations,
    ColumnLike,
    CrossValidation,
    Scorer,
    Seed,
    TableLike,
    Task,
)

if TYPE_CHECKING:
    from pandas import DataFrame

    from nonlin.model_selection.cross_validation import CrossValidator

DEFAULT_ACTIVATIONS = ("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "tanh", "sigmoid")
DEFAULT_FOLD_COUNT = 5
DEFAULT_SAMPLE_ROWS = 10_000


def compare(
    X: TableLike,
    y: ColumnLike,
    activations: Activations = DEFAULT_ACTIVATIONS,
    cv: CrossValidation = DEFAULT_FOLD_COUNT,
    scoring: str | Scorer | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = None,
    *,
    groups: ColumnLike | None = None,
    sample: int | None = DEFAULT_SAMPLE_ROWS,
    task: Task | None = None,
    verbose: bool = True,
    **network_params: object,
) -> "DataFrame":
    """Cross-validate one network for each activation, and two baselines, on the same folds and seeds.

    Args:
        X: a table or sparse matrix. Text, dates, missing values, identifiers and unscaled columns are preprocessed.
        y: one target for each row.
        activations: elementwise activations, by name or object.
        cv: the number of shuffled folds, a scikit-learn splitter, or a list of (train, test) indices.
        scoring: a scikit-learn scorer or its name. The default is accuracy, balanced accuracy for imbalanced classes,
            or R² for regression.
        random_state: seeds the sample, the folds and the networks.
        n_jobs: the number of joblib workers.
        groups: a label for each row, such as its patient. Rows with the same label stay in one fold.
        sample: the maximum number of rows to use, or None for all.
        task: overrides the task that is inferred from `y`.
        verbose: whether to print the preprocessing notes, progress and the recommendation to standard error.
        **network_params: parameters of the MLP, such as `hidden_layer_sizes`.

    Returns:
        A DataFrame indexed by name, best first: `score` and `std` over the folds, `tied_with_best` and `fit_seconds`.
        Its `attrs` hold the `recommendation`, each candidate's scores on the `folds`, the names of the `unconverged`
        networks, the `task`, the `scoring` and all the `notes`.
    """
    optional_imports.require_module("pandas")
    optional_imports.require_module("sklearn")
    from nonlin.model_selection.cross_validation import CrossValidator
    from nonlin.model_selection.dataset import build_dataset

    dataset = build_dataset(X, y, task, groups)
    validator = CrossValidator(dataset, activations, cv, scoring, random_state, sample, network_params)
    return run_and_print_notes(validator, n_jobs, verbose)


def run_and_print_notes(validator: "CrossValidator", n_jobs: int | None, verbose: bool) -> "DataFrame":
    """Run `validator`. If `verbose`, print the dataset's notes before training and the other notes after it."""
    dataset_notes = validator.dataset.notes
    if verbose:
        print_notes(dataset_notes)
    ranking = validator.run(n_jobs, show_progress=verbose)
    if verbose:
        print_notes(ranking.attrs["notes"][len(dataset_notes) :])
    return ranking


def print_notes(notes: Iterable[str]) -> None:
    print(*map(escape_control_codes, notes), sep="\n", file=sys.stderr, flush=True)
