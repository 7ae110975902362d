"""Read features and a target from a file, and look up the columns that the user named."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

import pandas as pd

from nonlin.formatting import format_count, format_names
from nonlin.tabular import readers
from nonlin.tabular.date_parsing import convert_serial_dates
from nonlin.tabular.header_detection import contains_name, extract_table, normalize_name
from nonlin.tabular.type_inference import merge_category_variants, parse_columns

_PARQUET_MAGIC = b"PAR1"
_ZIP_MAGIC = b"PK\3\4"
_MAX_LISTED_COLUMNS = 20


class MissingLabelNote(str):
    """A note that states whether a target such as NA was read as a missing value or as a class."""


def read_dataset(
    path: Path,
    target: str | None,
    drop: Collection[str],
    decimal_mark: str | None = None,
    encoding: str | None = None,
    unparsed_columns: Collection[str] = (),
    keep_na_labels: bool = False,
) -> tuple[pd.DataFrame, pd.Series, list[str]]:
    """Return the features, the target, and notes on what was skipped or converted.

    Args:
        path: a delimited text, .xlsx or Parquet file, optionally compressed with gzip.
        target: the name of the target column. None raises an error that lists the columns.
        drop: the columns to exclude.
        decimal_mark: "point" or "comma", for columns that are valid under both.
        encoding: the encoding of a text file, or None to detect it.
        unparsed_columns: columns that are exempt from type inference and from `drop`, such as group labels.
        keep_na_labels: whether a target such as NA is a class instead of a missing value.
    """
    notes: list[str] = []
    content = readers.read_content(path)
    is_parquet = content.startswith(_PARQUET_MAGIC)
    delimiter = None
    if is_parquet:
        table = readers.read_parquet_table(path, content)
    else:
        if content.startswith(_ZIP_MAGIC):
            grid = _select_sheet(path, readers.read_sheet_grids(path, content), target, notes)
        else:
            grid, delimiter = readers.read_text_grid(path, content, encoding)
        table = extract_table(path, grid, target, delimiter, notes)
    if table.empty:
        raise ValueError(f"{path} is an empty table: it has a header but no rows")

    if target is None:
        raise ValueError(f"--target must name the column to predict; {_describe_columns(table)}")
    target = find_column(table, target)
    unparsed_names = {find_column(table, name) for name in unparsed_columns} - {target}
    dropped_names = {find_column(table, name) for name in drop} - {target, *unparsed_names}
    table = table.drop(columns=dropped_names)

    columns = dict(table.items())
    if not is_parquet:
        default_decimal_mark = "point" if delimiter in (",", None) else None
        parsed = parse_columns(table.drop(columns=unparsed_names), decimal_mark, default_decimal_mark)
        parsed[target] = _resolve_na_labels(table[target], parsed[target], keep_na_labels, notes)
        _check_first_row(path, parsed, target)
        for name, column in parsed.items():
            columns[name] = column if name == target else convert_serial_dates(column, notes)
    table = pd.DataFrame({name: merge_category_variants(column, notes) for name, column in columns.items()}, copy=False)
    return table.drop(columns=target), table[target], notes


def _resolve_na_labels(cells: pd.Series, parsed: pd.Series, keep_na_labels: bool, notes: list[str]) -> pd.Series:
    """Read a target such as NA as a missing value or as a class, and add a note that states which."""
    na_labels = cells[parsed.isna() & (cells != "")]
    if na_labels.empty:
        return parsed
    spellings = format_names([repr(label) for label in na_labels.unique()])
    description = f"Read the target {spellings}, in {format_count(len(na_labels), 'row')},"
    labels = cells.mask(cells == "").str.normalize("NFC")
    is_needed_as_second_class = parsed.nunique() < 2 <= labels.nunique()
    if keep_na_labels or is_needed_as_second_class:
        notes.append(MissingLabelNote(f"{description} as a class: only an empty cell is a missing target."))
        return labels
    notes.append(MissingLabelNote(f"{description} as missing: if it is a class, pass --keep-na-labels."))
    return parsed


def _check_first_row(path: Path, table: pd.DataFrame, target: str) -> None:
    """Reject a second header row that is empty in the numeric columns, which would otherwise add a class."""
    first_numbers = table.head(1).select_dtypes("number")
    labels = table[target]
    first_label = labels.iloc[0]
    has_no_numbers = first_numbers.size and first_numbers.isna().all(axis=None)
    if has_no_numbers and (labels == first_label).sum() == 1 and not labels.is_unique:
        raise ValueError(
            f"row {table.index[0]} of {path} has no numbers, and its {target}, {first_label!r}, is in no other row: "
            "if it holds units or headings, remove it"
        )


def _select_sheet(path: Path, sheets: dict[str, readers.Grid], target: str | None, notes: list[str]) -> readers.Grid:
    """Return the first sheet that contains the name `target`, or else the sheet with the most rows."""
    if not sheets:
        raise readers.make_format_error(path)

    def contains_target(title: str) -> bool:
        rows = sheets[title].head(readers.HEAD_ROWS).to_numpy().tolist()
        return any(contains_name(row, target) for row in rows)

    longest_title = max(sheets, key=lambda title: len(sheets[title]))
    title = next(filter(contains_target, sheets), longest_title)
    if len(sheets) > 1:
        notes.append(f"Read the sheet {title!r}.")
    return sheets[title]


def find_column(table: pd.DataFrame, name: str) -> str:
    """Return the column name that equals `name`, or else the only one that matches it after normalization."""
    if name in table:
        return name
    matches = [column for column in table if normalize_name(column) == normalize_name(name)]
    if len(matches) == 1:
        return matches[0]
    suggestions = matches or get_close_matches(name, table.columns, 1)
    hint = f"did you mean {suggestions[0]!r}?" if suggestions else _describe_columns(table)
    raise ValueError(f"there is no column {name!r}; {hint}")


def _describe_columns(table: pd.DataFrame) -> str:
    return f"the columns are {format_names([repr(name) for name in table.columns], _MAX_LISTED_COLUMNS)}"
