"""Locate the table in a grid: find its header, and drop titles, comments and totals."""

import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from nonlin.tabular.cells import may_contain
from nonlin.tabular.readers import HEAD_ROWS, Grid, make_format_error

_TOTAL_LABEL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt", re.IGNORECASE)
_COMMENT_PREFIX = re.compile(r"(#+|//)\s*(?=\S)")


class _HeaderScore(NamedTuple):
    """How much a row resembles a header. Scores compare field by field."""

    contains_target: bool
    is_not_comment: bool
    has_full_length: bool


def normalize_name(name: str) -> str:
    """Return a key under which column names match regardless of case, width and surrounding spaces."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def contains_name(row: list[str], name: str | None) -> bool:
    """Return whether a cell of `row` matches `name`. The first cell may have a comment prefix."""
    if name is None:
        return False
    uncommented_cell = _COMMENT_PREFIX.sub("", row[0], 1)
    return normalize_name(name) in map(normalize_name, [*row, uncommented_cell])


def extract_table(path: Path, grid: Grid, target: str | None, delimiter: str | None, notes: list[str]) -> pd.DataFrame:
    """Return the data rows of `grid`, with the header as column names. `delimiter` is None for a spreadsheet."""
    row_lengths = _compute_row_lengths(grid)
    if not row_lengths.any():
        raise ValueError(f"{path} is empty")
    if not row_lengths.all():
        grid = grid[row_lengths > 0]
        row_lengths = row_lengths[row_lengths > 0]
    if delimiter:
        _check_quotes(path, grid, row_lengths, delimiter)

    header_row = _find_header_row(path, grid.head(HEAD_ROWS), row_lengths, target)
    header = _parse_header(grid.loc[header_row].iloc[: row_lengths[header_row]], target)
    if grid.index[0] < header_row:
        notes.append(f"Used row {header_row} as the header, and skipped the rows above it.")
    body = grid.loc[header_row + 1 :]
    row_lengths = row_lengths.loc[header_row + 1 :]

    if _has_row_names(body, row_lengths, len(header)):
        notes.append("Skipped the first cell of each row, which the header does not name, as the row's name.")
        body = body.iloc[:, 1:]
        row_lengths = row_lengths - 1
    body = _drop_non_data_rows(body, row_lengths, header, notes)
    _check_row_lengths(path, body, row_lengths, len(header))

    names = [name or f"Unnamed: {index}" for index, name in enumerate(header)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"the header, row {header_row} of {path}, names {duplicates[0]!r} more than once")
    return body.iloc[:, : len(names)].set_axis(names, axis=1)


def _compute_row_lengths(grid: Grid) -> pd.Series:
    """Return the number of cells in each row, up to its last non-empty cell."""
    row_lengths = np.zeros(len(grid), int)
    for length in range(grid.shape[1], 0, -1):
        is_filled = (grid.iloc[:, length - 1] != "").to_numpy(bool)
        row_lengths[(row_lengths == 0) & is_filled] = length
        if row_lengths.all():
            break
    return pd.Series(row_lengths, grid.index)


def _estimate_column_count(row_lengths: pd.Series) -> int:
    return int(row_lengths.head(HEAD_ROWS).quantile(0.5, interpolation="higher"))


def _find_header_row(path: Path, head: Grid, row_lengths: pd.Series, target: str | None) -> int:
    """Return the number of the first row with the highest score. A title is shorter than the table, or mostly empty."""
    column_count = max(2, _estimate_column_count(row_lengths))
    scores = {}
    for row_number, *row in head.itertuples():
        length = row_lengths[row_number]
        filled_count = 1 + sum(map(bool, row[1:]))  # The first cell always counts: an index column has no name.
        if length < 2 or 2 * filled_count <= column_count:
            continue
        contains_target = contains_name(row, target)
        has_full_length = length >= column_count
        lacks_row_name_column = contains_target and length == column_count - 1  # R writes no name for that column.
        if has_full_length or lacks_row_name_column:
            scores[row_number] = _HeaderScore(contains_target, not _COMMENT_PREFIX.match(row[0]), has_full_length)
    if not scores:
        raise make_format_error(path)
    return max(scores, key=scores.__getitem__)


def _parse_header(cells: pd.Series, target: str | None) -> list[str]:
    header = [unicodedata.normalize("NFC", cell) for cell in cells]
    # np.savetxt writes the header as a comment.
    if header[0].startswith("# ") and normalize_name(header[0]) != normalize_name(target or ""):
        header[0] = header[0].removeprefix("# ").strip()
    return header


def _has_row_names(body: Grid, row_lengths: pd.Series, header_length: int) -> bool:
    """Return whether the rows start with a unique label that has no column name, as R writes them."""
    has_extra_cell = row_lengths == header_length + 1
    if has_extra_cell.sum() <= len(body) / 2 or not body.iloc[:, 0].is_unique:
        return False
    # An unquoted decimal comma also adds a cell to each row, but then the first cells are not row numbers.
    numbers = pd.to_numeric(body.iloc[:, 0], errors="coerce")
    are_row_numbers = numbers.min() >= 0 and numbers.max() <= 10 * len(body)
    return bool(numbers.isna().any() or are_row_numbers)


def _drop_non_data_rows(body: Grid, row_lengths: pd.Series, header: list[str], notes: list[str]) -> Grid:
    """Drop repeated headers, comments, footnotes and a row of totals, with a note for each."""
    first_cells = body.iloc[:, 0]
    header_candidates = body[first_cells == header[0]].iloc[:, : len(header)]
    repeated_header_rows = header_candidates.index[(header_candidates == header).all(axis=1)]

    short_row_cells = first_cells[row_lengths < len(header)]
    comment_rows = short_row_cells.index[short_row_cells.str.startswith("# ")]

    # Footnotes, such as the source, are trailing rows with a single cell. The totals are directly above them.
    trailing_row_count = int(np.argmax(row_lengths.to_numpy()[::-1] > 1)) if len(body) else 0
    table_end = len(body) - trailing_row_count
    trailing_cells = first_cells.iloc[table_end:]
    footnote_rows = trailing_cells.index[pd.to_numeric(trailing_cells, errors="coerce").isna()]
    last_label = first_cells.iloc[table_end - 1] if table_end else ""
    has_totals = _TOTAL_LABEL.fullmatch(last_label) and (first_cells == last_label).sum() == 1

    rows_by_reason = {
        "repeating the header": repeated_header_rows,
        "as a comment": comment_rows if len(comment_rows) < len(body) / 2 else [],
        "as a note below the table": footnote_rows.difference(comment_rows),
        "which holds totals": [body.index[table_end - 1]] if has_totals else [],
    }
    for reason, rows in rows_by_reason.items():
        if len(rows):
            remainder = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            notes.append(f"Skipped row {rows[0]}{remainder}, {reason}.")
            body = body.drop(rows, errors="ignore")
    return body


def _check_row_lengths(path: Path, body: Grid, row_lengths: pd.Series, header_length: int) -> None:
    excess_lengths = row_lengths[row_lengths > header_length]
    excess_lengths = excess_lengths[excess_lengths.index.isin(body.index)]
    if len(excess_lengths):
        raise ValueError(
            f"row {excess_lengths.index[0]} of {path} has {excess_lengths.iloc[0]} cells, "
            f"but the header names {header_length} columns"
        )


def _check_quotes(path: Path, grid: Grid, row_lengths: pd.Series, delimiter: str) -> None:
    """Raise `ValueError` for an unmatched opening quote, which merges all rows up to the next quote into one cell."""
    column_count = _estimate_column_count(row_lengths)
    for column_index, (_, cells) in enumerate(grid.items()):
        if not may_contain(cells, "\r\n"):
            continue
        multiline_cells = cells[cells.str.contains("[\r\n]")]
        merged_rows = [
            row_number
            for row_number, cell in multiline_cells.items()
            if _contains_rows(cell, delimiter, column_index, row_lengths[row_number], column_count)
        ]
        # Commas in most of a column's multiline cells are punctuation, as in postal addresses.
        is_punctuation = delimiter in ",;" and len(merged_rows) > max(3, len(grid) / 2)
        if 2 * len(merged_rows) > len(multiline_cells) and not is_punctuation:
            raise ValueError(
                f"{path} has an unmatched quote in row {merged_rows[0]}, which merges the next rows into one cell: "
                'remove it, or quote the cell and double the quote, as in """best before"'
            )


def _contains_rows(cell: str, delimiter: str, column_index: int, row_length: int, column_count: int) -> bool:
    """Return whether the lines of a multiline cell have as many delimiters as the table's rows would."""
    if column_count == 1:
        return True
    first_count, *middle_counts, last_count = [line.count(delimiter) for line in cell.splitlines() if line.strip()]
    delimiters_per_row = column_count - 1
    if middle_counts:
        return 2 * middle_counts.count(delimiters_per_row) >= len(middle_counts) and first_count + last_count > 0
    first_line_ends_row = first_count >= delimiters_per_row - column_index
    last_line_starts_row = last_count == column_index or last_count >= delimiters_per_row
    return first_line_ends_row and (last_line_starts_row or row_length != column_count)
