"""Read the cells of a text, Excel or Parquet file. Each reader checks the size limits before it expands anything."""

import gzip
import io
import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median_high
from typing import TYPE_CHECKING
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import pandas as pd
import pyarrow as pa
from pyarrow import compute, csv

from nonlin import optional_imports
from nonlin.tabular.limits import SizeCounter, check_parquet_size, check_size, check_text_size

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

DELIMITERS = (",", ";", "\t", "|")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
HEAD_ROWS = 100  # the rows that are searched for the delimiter and the header
_BLOCK_BYTES = 2**20
_EMPTY_SHEET_ROW_CELLS = 8  # An empty row of a sheet counts as this many cells, which bounds the time spent on them.
_GZIP_MAGIC = b"\x1f\x8b"
_STRING_DTYPE = pd.StringDtype("pyarrow")

# A file's cells as stripped strings, with "" for an empty cell, indexed by row number in the file (from 1).
type Grid = pd.DataFrame
type SheetRows = dict[int, dict[int, str]]  # the non-empty cells, by row number and column index

_logger = logging.getLogger(__name__)


def read_content(path: Path) -> bytes:
    """Return the file's bytes, decompressed if it is a gzip file."""
    check_size(path, byte_count=path.stat().st_size)
    with path.open("rb") as file:
        content = b"".join(_read_blocks(path, file))  # A pipe has no st_size, so count the blocks too.
    if not content.startswith(_GZIP_MAGIC):
        return content
    try:
        # The first pass discards each block, so rejecting an oversized file takes one block of memory.
        byte_count = sum(map(len, _read_blocks(path, gzip.GzipFile(fileobj=io.BytesIO(content)))))
        return gzip.GzipFile(fileobj=io.BytesIO(content)).read(byte_count)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a corrupt gzip file: {error}") from error


def _read_blocks(path: Path, file: io.BufferedIOBase) -> Iterator[bytes]:
    size = SizeCounter(path)
    while block := file.read(_BLOCK_BYTES):
        size.add(byte_count=len(block))
        yield block


def read_text_grid(path: Path, content: bytes, encoding: str | None) -> tuple[Grid, str]:
    """Return the cells of a delimited text file, and its delimiter."""
    if encoding or not content.isascii():
        content = _convert_to_utf8(path, content, encoding)
    content = content.replace(b"\0", b"")
    if not content or content.isspace():
        raise ValueError(f"{path} is empty")
    check_size(path, byte_count=len(content))  # UTF-8 can be longer than the file's encoding.

    delimiter, column_count = _detect_delimiter_and_column_count(path, content)
    content = _strip_spaces_before_quotes(content, delimiter)
    check_text_size(path, content, delimiter, column_count)
    try:
        grid = _parse_csv(content, delimiter, column_count)
    except pa.ArrowInvalid as error:
        _logger.debug("Parsing %s on one thread, because the multithreaded parser failed: %r", path, error)
        return _parse_ragged_csv(path, content, delimiter, column_count), delimiter
    return grid.set_axis(pd.RangeIndex(1, 1 + len(grid))), delimiter


def _convert_to_utf8(path: Path, content: bytes, encoding: str | None) -> bytes:
    chardet = optional_imports.require_module("chardet")
    encoding = encoding or chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise make_format_error(path)
    try:
        return content.decode(encoding).removeprefix("\ufeff").encode()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} cannot be decoded as {encoding}: pass its encoding with --encoding") from error


def _detect_delimiter_and_column_count(path: Path, content: bytes) -> tuple[str, int]:
    """Return the delimiter and the median number of cells in the first `HEAD_ROWS` non-empty lines."""
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8")
    head = islice(filter(str.strip, lines), HEAD_ROWS)
    # Mask quoted text, whose delimiters separate no cells, and long runs of text, which slow the detector down.
    masked_lines = [re.sub(r'"[^"]*"|"|[^,;\t|"\n]{40,}', "x", line) for line in head]
    sample = "".join(masked_lines)
    check_size(path, cell_count=max(map(sample.count, DELIMITERS)))
    dialect = optional_imports.require_module("clevercsv").Detector().detect(sample, delimiters=list(DELIMITERS))
    if dialect is None or not dialect.delimiter:
        raise make_format_error(path)
    return dialect.delimiter, median_high(line.count(dialect.delimiter) + 1 for line in masked_lines)


def _strip_spaces_before_quotes(content: bytes, delimiter: str) -> bytes:
    """Remove the spaces before each quoted cell. Arrow treats a quote after a space as a literal character."""
    if b'"' not in content or b' "' not in content:  # The search for a single byte is much faster.
        return content
    quoted_cell = rf'(?m)(^|{re.escape(delimiter)}) *("[^"]*(?:""[^"]*)*")'
    return re.sub(quoted_cell.encode(), rb"\1\2", content)


def _parse_ragged_csv(path: Path, content: bytes, delimiter: str, column_count: int) -> Grid:
    """Parse rows of different lengths. Arrow parses one length at a time, so collect the others and parse them next."""
    rows_by_length: dict[int, dict[int, str]] = defaultdict(dict)

    def collect_row(row: csv.InvalidRow) -> str:
        rows_by_length[row.actual_columns][row.number] = row.text
        return "skip"

    regular_grid = _parse_csv(content, delimiter, column_count, collect_row)
    ragged_row_numbers = [row_number for rows in rows_by_length.values() for row_number in rows]
    row_numbers = pd.RangeIndex(1, 1 + len(regular_grid) + len(ragged_row_numbers))
    check_size(path, cell_count=len(row_numbers) * max([column_count, *rows_by_length]))

    grids = [regular_grid.set_axis(row_numbers.difference(ragged_row_numbers))]
    for length, rows in list(rows_by_length.items()):
        text = "\n".join(rows.values()) + "\n"
        grid = _parse_csv(text.encode(), delimiter, length, collect_row)
        grids.append(grid.set_axis(list(rows)))
    return pd.concat(grids).sort_index().fillna("")


def _parse_csv(
    content: bytes,
    delimiter: str,
    column_count: int,
    invalid_row_handler: Callable[[csv.InvalidRow], str] | None = None,
) -> Grid:
    column_names = [str(index) for index in range(column_count)]
    read_options = csv.ReadOptions(column_names=column_names)
    if invalid_row_handler:
        read_options.use_threads = False  # Arrow numbers the invalid rows only on a single thread.
        read_options.block_size = min(len(content) + 1, 2**31 - 1)  # A row must fit in one block.
    parse_options = csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=invalid_row_handler
    )
    convert_options = csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.large_string()), check_utf8=False)
    table = csv.read_csv(pa.py_buffer(content), read_options, parse_options, convert_options)
    return _build_grid(table.columns)


def read_sheet_grids(path: Path, content: bytes) -> dict[str, Grid]:
    """Return the cells of each sheet of an .xlsx file, by title."""
    openpyxl = optional_imports.require_module("openpyxl")
    try:
        check_size(path, byte_count=sum(member.file_size for member in ZipFile(io.BytesIO(content)).infolist()))
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        size = SizeCounter(path)
        sheets = {sheet.title: _read_sheet_rows(sheet, size) for sheet in workbook.worksheets}
    except (BadZipFile, KeyError, IndexError, OSError, ParseError, zlib.error) as error:
        raise make_format_error(path) from error
    return {title: _build_sheet_grid(rows) for title, rows in sheets.items()}


def _read_sheet_rows(sheet: "ReadOnlyWorksheet", size: SizeCounter) -> SheetRows:
    """Read the non-empty cells. A shared string stays one object, but counts toward `size` once for each use."""
    sheet.reset_dimensions()  # Otherwise one distant cell would pad every row to its column.
    rows: SheetRows = {}
    cell_count = 0
    for row_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if not values:  # openpyxl yields an empty row for every row number that the sheet skips.
            size.add(cell_count=_EMPTY_SHEET_ROW_CELLS)
            continue
        cells = {index: str(value) for index, value in enumerate(values) if value is not None}
        byte_count = sum(len(cell) if cell.isascii() else len(cell.encode()) for cell in cells.values())
        size.add(cell_count=len(values), byte_count=byte_count)
        cell_count += len(values)
        if row := {index: cell for index, cell in cells.items() if cell and not cell.isspace()}:
            rows[row_number] = row
    padded_cell_count = len(rows) * len(_find_used_columns(rows))
    size.add(cell_count=max(0, padded_cell_count - cell_count))
    return rows


def _find_used_columns(rows: SheetRows) -> list[int]:
    return sorted(set().union(*rows.values()))


def _build_sheet_grid(rows: SheetRows) -> Grid:
    columns = (
        pa.array([row.get(index, "") for row in rows.values()], pa.large_string()) for index in _find_used_columns(rows)
    )
    return _build_grid(columns).set_axis(list(rows))


def _build_grid(columns: Iterable[pa.Array | pa.ChunkedArray]) -> Grid:
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        stripped_columns = pool.map(compute.utf8_trim_whitespace, columns)
        arrays = map(_STRING_DTYPE.__from_arrow__, stripped_columns)
        return pd.DataFrame(dict(enumerate(arrays)))


def read_parquet_table(path: Path, content: bytes) -> pd.DataFrame:
    """Return a Parquet file's table, with string column names. A named index becomes a column."""
    try:
        check_parquet_size(path, content)
        table = pd.read_parquet(io.BytesIO(content))
    except (pa.ArrowException, OSError) as error:
        raise make_format_error(path) from error
    return table.reset_index(drop=not any(table.index.names)).rename(columns=str)


def make_format_error(path: Path) -> ValueError:
    return ValueError(f"{path} is not a table: expected CSV, TSV, .xlsx or Parquet, with at least two columns")
