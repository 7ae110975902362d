"""The compare subcommand. It imports the `learn` extra only when it runs."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from nonlin import optional_imports
from nonlin.cli.terminal import print_line, print_table
from nonlin.core.activation_arguments import label_activations
from nonlin.model_selection.argument_types import CrossValidation
from nonlin.model_selection.comparison import DEFAULT_ACTIVATIONS, DEFAULT_FOLD_COUNT, DEFAULT_SAMPLE_ROWS

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_COMMA_OUTSIDE_PARENTHESES = re.compile(r",(?![^(]*\))")
_LAYER_SIZES = re.compile(r" *[1-9][0-9]* *(, *[1-9][0-9]* *)*")


class TaskOption(StrEnum):
    CLASSIFICATION = "classification"
    REGRESSION = "regression"


class DecimalMark(StrEnum):
    POINT = "point"
    COMMA = "comma"


class _LoadedData(NamedTuple):
    X: "DataFrame"
    y: "Series"
    title: str
    notes: list[str]


def compare_activations(
    table: Annotated[
        Path | None, Argument(help="A CSV, TSV, Excel or Parquet file. Default: scikit-learn's digits.")
    ] = None,
    target: Annotated[str | None, Option(help="The column to predict.")] = None,
    activations: Annotated[str, Option(help="Names, separated by commas.")] = ", ".join(DEFAULT_ACTIVATIONS),
    report: Annotated[Path | None, Option(help="Write a self-contained HTML report to this file.")] = None,
    json: Annotated[bool, Option("--json", help="Print only JSON: a record for each activation.")] = False,
    drop: Annotated[list[str] | None, Option(help="A column to exclude. May be repeated.")] = None,
    task: Annotated[TaskOption | None, Option(help="Overrides the task that is inferred from the target.")] = None,
    scoring: Annotated[str | None, Option(help="A scikit-learn scorer, such as roc_auc.")] = None,
    cv: Annotated[int, Option(help="The number of folds.")] = DEFAULT_FOLD_COUNT,
    group: Annotated[str | None, Option(help="A column of group labels. Each group stays in one fold.")] = None,
    time_order: Annotated[str | None, Option(help="A column of dates or numbers: test only on later rows.")] = None,
    sample: Annotated[int, Option(help="The maximum number of rows to use; 0 for all.")] = DEFAULT_SAMPLE_ROWS,
    hidden: Annotated[str | None, Option(help="The sizes of the hidden layers.", show_default="64,64")] = None,
    max_iter: Annotated[int | None, Option(help="The maximum number of epochs.", show_default="1000")] = None,
    seed: Annotated[int, Option(help="Seeds the sample, the folds and the networks.")] = 0,
    jobs: Annotated[int, Option(help="The number of worker processes; -1 for one per core.")] = 1,
    decimal: Annotated[DecimalMark | None, Option(help="The decimal mark, if the file is ambiguous.")] = None,
    encoding: Annotated[str | None, Option(help="For text that is not UTF-8, UTF-16 or Windows-1252.")] = None,
    keep_na_labels: Annotated[
        bool, Option("--keep-na-labels", help="Read targets such as NA and null as classes, not as missing.")
    ] = False,
) -> None:
    """Find the activation that suits a table, by cross-validating a small network with each."""
    names = [name.strip() for name in _COMMA_OUTSIDE_PARENTHESES.split(activations) if name.strip()]
    selected_activations = label_activations(names, ("elementwise",)).values()
    network_params = _parse_network_params(hidden, max_iter)
    drop = drop or []
    if sample < 0:
        raise ValueError(f"--sample must be a number of rows, or 0 for all, got {sample}")
    if group and time_order:
        raise ValueError("--group and --time-order are mutually exclusive: each determines the folds")
    optional_imports.require_module("pandas")
    optional_imports.require_module("sklearn")
    if report:
        optional_imports.require_module("matplotlib")
        optional_imports.require_module("jinja2")
        _check_report_path(report, table)

    if table is not None:
        data = _load_table(table, target, drop, decimal, encoding, group, time_order, keep_na_labels)
    elif target or drop or group or time_order:
        raise ValueError("options that name a column need a table: nonlin compare TABLE --target COLUMN")
    else:
        data = _load_digits()

    from nonlin.cli.cv_splits import extract_groups, split_by_time
    from nonlin.model_selection.cross_validation import CrossValidator
    from nonlin.model_selection.dataset import build_dataset

    X, y = data.X, data.y
    groups = None
    splits: CrossValidation = cv
    if group:
        X, groups = extract_groups(X, group)
    if time_order:
        X, y, splits = split_by_time(X, y, time_order, cv, drop)
    dataset = build_dataset(X, y, task.value if task else None, groups)
    dataset.notes[1:1] = data.notes  # after the first note, which summarizes the dataset
    validator = CrossValidator(dataset, selected_activations, splits, scoring, seed, sample or None, network_params)

    _print_dataset_notes(data.title, dataset.notes, json)
    ranking = validator.run(jobs, show_progress=not json)
    if report:
        from nonlin.cli.html_report import render_report

        report.write_text(render_report(validator, ranking, data.title), encoding="utf-8", errors="replace")

    training_notes = ranking.attrs["notes"][len(dataset.notes) : -1]  # The last note is the recommendation.
    if json:
        _print_json_results(ranking, training_notes)
    else:
        _print_text_results(ranking, training_notes, report)


def _parse_network_params(hidden: str | None, max_iter: int | None) -> dict[str, object]:
    params: dict[str, object] = {}
    if hidden is not None:
        if not _LAYER_SIZES.fullmatch(hidden):
            raise ValueError(f"--hidden must be positive integers separated by commas, such as 128,64, got {hidden!r}")
        params["hidden_layer_sizes"] = tuple(map(int, hidden.split(",")))
    if max_iter is not None:
        if max_iter < 1:
            raise ValueError(f"--max-iter must be at least 1, got {max_iter}")
        params["max_iter"] = max_iter
    return params


def _check_report_path(report_path: Path, table_path: Path | None) -> None:
    """Reject an invalid --report before training starts."""
    if not report_path.parent.is_dir():
        raise ValueError(f"cannot write {report_path}: there is no directory {report_path.parent}")
    if report_path.is_dir() or report_path.suffix.lower() not in {".html", ".htm"} or report_path == table_path:
        raise ValueError(f"--report must name an .html file, got {report_path}")


def _load_digits() -> _LoadedData:
    from sklearn.datasets import load_digits

    X, y = load_digits(return_X_y=True)
    return _LoadedData(X, y, "the handwritten digits", [])


def _load_table(
    path: Path,
    target: str | None,
    drop: list[str],
    decimal_mark: str | None,
    encoding: str | None,
    group_column: str | None,
    time_column: str | None,
    keep_na_labels: bool,
) -> _LoadedData:
    optional_imports.require_module("pyarrow")
    from nonlin.tabular.header_detection import normalize_name
    from nonlin.tabular.tables import read_dataset

    if target and normalize_name(target) == normalize_name(group_column or time_column or ""):
        raise ValueError(f"--target {target!r} cannot also be the --group or --time-order column")
    # `split_by_time` drops the time column, after it has sorted the rows.
    drop = [name for name in drop if normalize_name(name) != normalize_name(time_column or "")]
    unparsed_columns = [group_column] if group_column else []
    X, y, notes = read_dataset(path, target, drop, decimal_mark, encoding, unparsed_columns, keep_na_labels)
    return _LoadedData(X, y, f"{y.name} in {path.name}", notes)


def _print_dataset_notes(title: str, notes: list[str], json: bool) -> None:
    """Print the notes. With `json`, print only those about sampling and missing targets, to standard error."""
    from nonlin.model_selection.folds import SamplingNote
    from nonlin.tabular.tables import MissingLabelNote

    if json:
        notes = [note for note in notes if isinstance(note, SamplingNote | MissingLabelNote)]
    else:
        print_line(f"Predicting {title}", style="bold")
    for note in notes:
        print_line(note, stderr=json)


def _print_json_results(ranking: "DataFrame", notes: list[str]) -> None:
    for note in notes:
        print_line(note, stderr=True)
    print(ranking.reset_index().to_json(orient="records", indent=2, double_precision=15))


def _print_text_results(ranking: "DataFrame", notes: list[str], report_path: Path | None) -> None:
    headings = ("activation", ranking.attrs["scoring"], "std", "tied with best", "fit seconds")
    rows = (
        (name, f"{score:.4f}", f"{std:.4f}", "yes" if is_tied else "", f"{fit_seconds:.2f}")
        for name, score, std, is_tied, fit_seconds in ranking.itertuples()
    )
    print_line("")
    print_table(headings, rows, align_right=True)
    print_line("")
    for note in notes:
        print_line(note)
    if report_path:
        print_line(f"Wrote {report_path}")
    print_line(ranking.attrs["recommendation"], style="bold")
