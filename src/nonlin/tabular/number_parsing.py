"""Parse a column of strings as numbers, with a decimal point or a decimal comma."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from nonlin.tabular.cells import (
    MAX_INVALID_FRACTION,
    MAX_SAMPLE_CELLS,
    MISSING_NUMBER_PATTERN,
    drop_missing,
    make_cell_error,
    may_contain,
    normalize_width,
    sample_cells,
)

# For each decimal mark, "point" or "comma", under which every cell is a number: the values of the non-missing cells.
type NumberCandidates = dict[str, pd.Series]

_GROUP_SEPARATORS = {"point": ", '", "comma": ". '"}
_NUMBER_PATTERNS = {
    # The third form of the integer part is Indian grouping, as in 1,23,456.
    "point": (
        r"[+-]?(([1-9][0-9]{0,2}([, '][0-9]{3})+|[0-9]+|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3})(\.[0-9]*)?|\.[0-9]+)"
        r"([eE][+-]?[0-9]+)?"
    ),
    "comma": r"[+-]?(([1-9][0-9]{0,2}([. '][0-9]{3})+|[0-9]+)(,[0-9]*)?|,[0-9]+)([eE][+-]?[0-9]+)?",
}
_DECIMAL_MARKS = tuple(_NUMBER_PATTERNS)
_CURRENCY = "(?:[A-Z]{0,2}\\$|[€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR)"
_NORMALIZATION_RULES = (  # (pattern, replacement), applied in order
    ("[\xa0\u2009\u202f]", " "),  # no-break and thin spaces
    ("[\u2212\u2013]", "-"),  # minus sign and en dash
    ("\u2019", "'"),
    (r"""^'|^="(.*)"$""", r"\1"),  # a spreadsheet's number stored as text
    (rf"^([-+(]?) ?{_CURRENCY} ?", r"\1"),
    (rf" ?(?:{_CURRENCY}|%)([-)]?)$", r"\1"),
    (r"^\( ?(.+?) ?\)$", r"-\1"),  # accounting notation for a negative number
    (r"^([0-9., ]+)-$", r"-\1"),
    (r"^([+-]) ", r"\1"),
)


def find_number_candidates(cells: pd.Series) -> NumberCandidates:
    """Parse `cells` under each decimal mark. Return no candidates for a text column.

    Raises:
        ValueError: if the column is numeric except for a few cells, or mixes the two decimal marks.
    """
    # Normalization is slow, so parse the raw cells first, under the marks that fit a sample.
    sample = sample_cells(cells)
    if sample_candidates := _parse_numbers(drop_missing(sample), _DECIMAL_MARKS):
        if candidates := _parse_numbers(drop_missing(cells), sample_candidates):
            return candidates

    if len(cells) > MAX_SAMPLE_CELLS and _is_all_text(_normalize_numbers(sample)):
        return {}
    normalized = _normalize_numbers(cells)
    candidates = _parse_numbers(normalized, _DECIMAL_MARKS)
    if not candidates:
        _check_is_text(cells[normalized.index], normalized)
    return candidates


def select_numbers(cells: pd.Series, candidates: NumberCandidates, decimal_mark: str | None) -> pd.Series:
    """Return the candidate for `decimal_mark`. Without one, raise `ValueError` if the choice affects a model."""
    if decimal_mark in candidates:
        return candidates[decimal_mark]
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    with_point, with_comma = candidates.values()
    differs = with_point != with_comma
    if not differs.any():
        return with_point
    if (with_point[~differs] != 0).any():
        ambiguous_cells = cells[differs.index[differs]]
        raise make_cell_error(ambiguous_cells, "has an ambiguous decimal mark", "pass --decimal point or comma")
    # Every nonzero value is ambiguous, so the candidates differ by a factor of 1000, which standardization removes.
    return with_point.where(with_point.abs() < with_comma.abs(), with_comma)


def _parse_numbers(cells: pd.Series, decimal_marks: Iterable[str]) -> NumberCandidates:
    """Return a candidate for each of `decimal_marks` under which every cell matches the number pattern."""
    candidates = {}
    for decimal_mark in decimal_marks:
        numbers = _parse_with_decimal_mark(cells, decimal_mark)
        if numbers is not None:
            candidates[decimal_mark] = numbers
    return candidates


def _parse_with_decimal_mark(cells: pd.Series, decimal_mark: str) -> pd.Series | None:
    """Convert with Arrow. The slower pattern checks only what Arrow cannot: digit grouping, and words such as inf."""
    digits = cells
    if may_contain(cells, _GROUP_SEPARATORS[decimal_mark]):
        if not _match_numbers(cells, decimal_mark).all():
            return None
        digits = digits.str.replace(f"[{_GROUP_SEPARATORS[decimal_mark]}]", "", regex=True)
    if may_contain(digits, ","):
        digits = digits.str.replace(",", ".")
    try:
        numbers = pa.array(digits.array).cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    if not np.isfinite(numbers).all() and not _match_numbers(cells, decimal_mark).all():
        return None
    return pd.Series(numbers, cells.index)


def _match_numbers(cells: pd.Series, decimal_mark: str) -> pd.Series:
    return cells.str.fullmatch(_NUMBER_PATTERNS[decimal_mark])


def _normalize_numbers(cells: pd.Series) -> pd.Series:
    """Drop the missing cells, remove currency and percent signs, and move any minus sign to the front."""
    cells = normalize_width(drop_missing(cells))
    cells = cells[~cells.str.fullmatch(MISSING_NUMBER_PATTERN)]
    for pattern, replacement in _NORMALIZATION_RULES:
        cells = cells.str.replace(pattern, replacement, regex=True)
    return cells


def _is_all_text(normalized: pd.Series) -> bool:
    has_number = any(_match_numbers(normalized, decimal_mark).any() for decimal_mark in _DECIMAL_MARKS)
    return not (normalized.empty or has_number)


def _check_is_text(cells: pd.Series, normalized: pd.Series) -> None:
    """Raise `ValueError` if a column that did not parse is nevertheless meant to be numeric."""
    is_valid_with_point = _match_numbers(normalized, "point")
    is_valid_with_comma = _match_numbers(normalized, "comma")
    invalid_cells = min(cells[~is_valid_with_point], cells[~is_valid_with_comma], key=len)
    mixes_decimal_marks = (is_valid_with_point | is_valid_with_comma).all()
    has_single_invalid_cell = len(invalid_cells) == 1 and len(cells) > 4
    has_few_invalid_rows = len(invalid_cells) <= MAX_INVALID_FRACTION * len(cells)
    has_few_invalid_values = invalid_cells.nunique() <= MAX_INVALID_FRACTION * cells.nunique()
    if mixes_decimal_marks or has_single_invalid_cell or has_few_invalid_rows or has_few_invalid_values:
        raise make_cell_error(invalid_cells, "is not a number in the column's format", "correct or clear the cell")
