"""Parse a column of strings, or of a spreadsheet's serial day numbers, as dates."""

import re

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from nonlin.tabular.cells import MAX_INVALID_FRACTION, MISSING_NUMBER_PATTERN, make_cell_error

_FORMAT_SAMPLE_CELLS = 8
_MAX_DATE_LENGTH = 50
_REMEDY = "write dates as 2024-12-31"
_TWO_DIGIT_YEAR = re.compile(
    r"""
    (?P<day_and_month>
        \d\d?(?P<separator>[/-])\d\d?(?P=separator)  # 1/31/24
        | \d\d\.\d\d\.                               # 31.01.24
        | \d\d?[ -][A-Za-z]{3,9}[ -]                 # 31-Jan-24
        | [A-Za-z]{3,9}[ ]\d\d?,[ ]                  # Jan 31, 24
    )
    \d\d\b
    """,
    re.VERBOSE,
)
_DATE_COLUMN_NAME = re.compile(
    r"(?i:(^|[\W_])(date|datum|datetime|timestamp)($|[\W_])|^(day|time|when)$|(ed|sold|paid|sent|due)[\W_](on|at)$)"
    r"|[a-z]Date$"
)
_SERIAL_EPOCH = pd.Timestamp("1899-12-30", tz="UTC")
_MIN_SERIAL_DAY = 18_264  # 1950
_MAX_SERIAL_DAY = 54_789  # 2050


def parse_dates(values: pd.Series, row_counts: pd.Series) -> pd.Series | None:
    """Parse a column's distinct `values` with one date format, or return None if they are not dates.

    `row_counts` has the number of rows that hold each value.

    Raises:
        ValueError: if the column holds dates except for a few cells, or if the order of day and month is ambiguous.
    """
    values = values[~values.str.fullmatch(MISSING_NUMBER_PATTERN)]
    sample = values.iloc[:: 1 + len(values) // _FORMAT_SAMPLE_CELLS]
    date_formats = dict.fromkeys(date_format for value in sample for date_format in _infer_date_formats(value))
    if not date_formats:
        return None
    attempts = {
        date_format: pd.to_datetime(values, format=date_format, errors="coerce", utc=True)
        for date_format in date_formats
    }
    candidates = {date_format: dates for date_format, dates in attempts.items() if dates.notna().all()}
    if candidates:
        return _select_dates(values, candidates)
    _check_is_text(values, row_counts, attempts)
    return None


def _infer_date_formats(value: str) -> list[str]:
    """Return the `pd.to_datetime` formats that `value` may have."""
    if re.match("[0-9]{4}-[0-9]{2}-[0-9]{2}", value):
        return ["ISO8601"]
    if len(value) > _MAX_DATE_LENGTH:
        return []
    if match := _TWO_DIGIT_YEAR.match(value):
        # pandas infers a format only for a four-digit year.
        year_start = match.end("day_and_month")
        long_formats = _infer_four_digit_year_formats(f"{value[:year_start]}20{value[year_start:]}")
        year_last_formats = [date_format.replace("%Y", "%y") for date_format in long_formats]
        year_first_formats = [re.sub(r"^%d(.%m.)%y", r"%y\1%d", date_format) for date_format in year_last_formats]
        return year_last_formats + year_first_formats
    return _infer_four_digit_year_formats(value) if re.search("[0-9]{4}", value) else []


def _infer_four_digit_year_formats(value: str) -> list[str]:
    dayfirst_options = (False,) if value[:4].isdigit() else (False, True)
    date_formats = [guess_datetime_format(value, dayfirst=dayfirst) or "" for dayfirst in dayfirst_options]
    return [date_format for date_format in date_formats if "%Y" in date_format and re.search("%[mbB]", date_format)]


def _select_dates(values: pd.Series, candidates: dict[str, pd.Series]) -> pd.Series:
    """Choose among the formats that parse every value."""
    year_first = [dates for date_format, dates in candidates.items() if date_format.startswith("%y")]
    others = [dates for date_format, dates in candidates.items() if not date_format.startswith("%y")]
    # 24-01-15 can have its year at either end. Parsing days as years spreads the dates over decades.
    if year_first and all(2 * _compute_span(year_first[0]) < _compute_span(dates) for dates in others):
        return year_first[0]
    for dates in others[1:]:
        differs = dates != others[0]
        if differs.any():
            raise make_cell_error(values[differs], "may have the day or the month first", _REMEDY)
    return others[0]


def _compute_span(dates: pd.Series) -> pd.Timedelta:
    return dates.max() - dates.min()


def _check_is_text(values: pd.Series, row_counts: pd.Series, attempts: dict[str, pd.Series]) -> None:
    """Raise `ValueError` if a column that no single format parses is nevertheless meant to hold dates."""
    matches_no_format = pd.DataFrame(attempts).isna().all(axis=1)
    invalid_row_count = row_counts[values.index[matches_no_format]].sum()
    row_count = row_counts.sum()
    max_invalid_rows = max(1, MAX_INVALID_FRACTION * row_count)
    if invalid_row_count <= max_invalid_rows < row_count / 2:
        best_attempt = max(attempts.values(), key=lambda dates: row_counts[dates.dropna().index].sum())
        raise make_cell_error(values[best_attempt.isna()], "is not a date in the column's format", _REMEDY)


def convert_serial_dates(column: pd.Series, notes: list[str]) -> pd.Series:
    """Convert a spreadsheet's serial day numbers to dates. Only the column's name tells them from other numbers."""
    if column.dtype.kind != "f" or not _DATE_COLUMN_NAME.search(str(column.name)):
        return column
    if not (column.min() >= _MIN_SERIAL_DAY and column.max() <= _MAX_SERIAL_DAY):
        return column
    dates = (_SERIAL_EPOCH + pd.to_timedelta(column, "D")).dt.round("s")
    notes.append(f"Read {column.name} as a spreadsheet's dates, where {column.min():g} is {dates.min():%Y-%m-%d}.")
    return dates
