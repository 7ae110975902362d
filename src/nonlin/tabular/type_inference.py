"""Convert columns of strings to numbers, dates and categories. An ambiguous column raises `ValueError`."""

import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa

from nonlin.tabular.cells import drop_missing, normalize_width, sample_cells
from nonlin.tabular.date_parsing import parse_dates
from nonlin.tabular.number_parsing import NumberCandidates, find_number_candidates, select_numbers

MAX_MERGED_CATEGORIES = 1000  # A column with more distinct values is not searched for spelling variants.


def parse_columns(table: pd.DataFrame, decimal_mark: str | None, default_decimal_mark: str | None) -> pd.DataFrame:
    """Infer the dtype of each column and parse it.

    A decimal mark is "point" or "comma". A column that is valid under both, such as 1,234, uses `decimal_mark`, or
    else the mark that the other columns require, or else `default_decimal_mark`.
    """
    columns = [table[name] for name in table]
    with ThreadPoolExecutor(pa.cpu_count()) as pool, warnings.catch_warnings():  # Arrow releases the GIL.
        # Both orders of day and month are tried, and pandas warns about the one that does not fit.
        warnings.filterwarnings("ignore", "Parsing dates in")
        column_candidates = list(pool.map(find_number_candidates, columns))
        decimal_mark = decimal_mark or _infer_decimal_mark(column_candidates) or default_decimal_mark

        def parse_column(cells: pd.Series, candidates: NumberCandidates) -> pd.Series:
            if candidates:
                return select_numbers(cells, candidates, decimal_mark).reindex(cells.index)
            return _parse_non_numeric_column(cells)

        parsed_columns = pool.map(parse_column, columns, column_candidates)
        return pd.DataFrame(dict(zip(table.columns, parsed_columns, strict=True)), copy=False)


def _infer_decimal_mark(column_candidates: Iterable[NumberCandidates]) -> str | None:
    """Return the decimal mark of the unambiguous columns, if they agree."""
    required_marks = {mark for candidates in column_candidates if len(candidates) == 1 for mark in candidates}
    return required_marks.pop() if len(required_marks) == 1 else None


def _parse_non_numeric_column(cells: pd.Series) -> pd.Series:
    """Parse each distinct value once, indexed by the number of its first row so that an error can name that row."""
    codes, uniques = pd.factorize(cells)
    # Codes are assigned in order of appearance, so their running maximum increases at each first occurrence.
    first_indices = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    first_rows = cells.index[first_indices]
    values = drop_missing(pd.Series(uniques, first_rows, name=cells.name))
    if values.str.lower().isin(["true", "false"]).all():
        parsed = values.str.lower()
    else:
        dates = parse_dates(values, row_counts=pd.Series(np.bincount(codes), first_rows))
        parsed = values.str.normalize("NFC") if dates is None else dates
    return parsed.reindex(first_rows).take(codes).set_axis(cells.index)


def merge_category_variants(column: pd.Series, notes: list[str]) -> pd.Series:
    """Replace categories that differ only in letter case or character width by their most frequent spelling."""
    if not isinstance(column.dtype, pd.StringDtype) or sample_cells(column).nunique() > MAX_MERGED_CATEGORIES:
        return column
    spellings = column.value_counts().index.to_series()
    keys = normalize_width(spellings).str.casefold()
    canonical_spellings = spellings.groupby(keys.to_numpy(), sort=False).transform("first")
    replacements = canonical_spellings[canonical_spellings != spellings]
    if replacements.empty:
        return column
    # Letter case is significant if nothing else differs, as in the genotypes Aa and aa, and in an alphabet.
    differs_only_in_case = canonical_spellings.nunique() == 1
    is_alphabet = spellings.str.len().max() <= 2 and replacements.nunique() > 4
    if differs_only_in_case or is_alphabet:
        return column

    variant = replacements.index[0]
    canonical = replacements.iloc[0]
    difference = "letter case" if variant.casefold() == canonical.casefold() else "character width"
    notes.append(f"Ignored {difference} in {column.name}, where {variant!r} counts as {canonical!r}.")
    return column.mask(column.isin(replacements.index), column.map(replacements))
