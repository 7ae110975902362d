"""Operations on a column of string cells, shared by header detection and the number and date parsers."""

import unicodedata

import pandas as pd
import pyarrow as pa

MISSING_VALUES = ("", "na", "n/a", "nan", "null", "#n/a")
# These mean "missing" only among numbers or dates. In a text column they can be real values.
MISSING_NUMBER_PATTERN = "(?i)none|n\\.a\\.|\\?|-+|\u2013|\u2014|\\.|\\\\n|<na>|nat|#.+[!?]|[+-]?inf(inity)?|[$€£¥] ?-"
# Up to this fraction of unparsable cells is an error in a number or date column. With more, the column is text.
MAX_INVALID_FRACTION = 0.1
MAX_SAMPLE_CELLS = 2000
_FULL_WIDTH_PATTERN = "[\uff01-\uff5e\uffe5]+"  # the forms of ASCII and of the yen sign on East Asian keyboards


def sample_cells(cells: pd.Series) -> pd.Series:
    """Return at most `MAX_SAMPLE_CELLS` evenly spaced cells."""
    return cells.iloc[:: 1 + len(cells) // MAX_SAMPLE_CELLS]


def drop_missing(cells: pd.Series) -> pd.Series:
    """Drop the cells that are in `MISSING_VALUES`, in any letter case."""
    # Every non-empty missing value contains the letter n, so most numeric columns skip the slow lookup.
    is_missing = cells.str.lower().isin(MISSING_VALUES) if may_contain(cells, "nN") else cells == ""
    return cells[~is_missing] if is_missing.any() else cells


def normalize_width(cells: pd.Series) -> pd.Series:
    """Replace full-width characters by their ordinary forms. NFKC of a whole cell would also turn 10² into 102."""
    if not cells.str.contains(_FULL_WIDTH_PATTERN).any():
        return cells
    return cells.str.replace(_FULL_WIDTH_PATTERN, lambda match: unicodedata.normalize("NFKC", match[0]), regex=True)


def may_contain(cells: pd.Series, characters: str) -> bool:
    """Return False if no cell contains any of `characters`.

    Searching Arrow's data buffers is about 100 times faster than searching each cell. A slice shares its buffer with
    other cells, so True can be a false positive.
    """
    for chunk in pa.chunked_array(pa.array(cells.array)).chunks:
        data = chunk.buffers()[-1].to_pybytes() if len(chunk) else b""
        if any(character.encode() in data for character in characters):
            return True
    return False


def make_cell_error(cells: pd.Series, problem: str, remedy: str) -> ValueError:
    """Return an error that names the value, row and column of the first of `cells`."""
    location = f"{cells.iloc[0][:60]!r} in row {cells.index[0]} of column {cells.name!r}"
    return ValueError(f"{location} {problem}: {remedy}, or exclude the column with --drop")
