"""The limits on a table's size, and checks that measure a text or Parquet file without expanding it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, parquet

MAX_CELLS = 50_000_000
MAX_BYTES = 2**30  # uncompressed
_VALUE_BYTES = 8  # a number, or the offset of a string
_CONTAINER_BYTES = 128  # pandas holds each list and each struct as a Python object
_VARIABLE_LENGTH_DTYPES = (
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
)
_BATCH_ROWS = 2**18
_PREFIX_BATCH_ROWS = 1024
_SCAN_BLOCK_BYTES = 2**18  # fits in the CPU cache


def check_size(path: Path, cell_count: int = 0, byte_count: int = 0) -> None:
    """Raise `ValueError` if `cell_count` exceeds `MAX_CELLS` or `byte_count` exceeds `MAX_BYTES`."""
    if cell_count > MAX_CELLS or byte_count > MAX_BYTES:
        limit = f"{MAX_CELLS:,} cells and {MAX_BYTES / 2**30:g} GiB uncompressed"
        raise ValueError(f"{path} is too large: the limit is {limit}. Save a subset, or call nl.compare in Python")


@dataclass
class SizeCounter:
    """Running totals for one file. `add` raises as soon as either exceeds its limit."""

    path: Path
    cell_count: int = 0
    byte_count: int = 0

    def add(self, cell_count: int = 0, byte_count: int = 0) -> None:
        self.cell_count += cell_count
        self.byte_count += byte_count
        check_size(self.path, self.cell_count, self.byte_count)


def check_text_size(path: Path, content: bytes, delimiter: str, column_count: int) -> None:
    """Check the cells of a delimited text file. Empty and short rows are padded, so they count as `column_count`."""
    blocks = np.array_split(np.frombuffer(content, np.uint8), 1 + len(content) // _SCAN_BLOCK_BYTES)

    def count_character(character: str) -> int:
        return sum(int(np.count_nonzero(block == ord(character))) for block in blocks)

    row_count = count_character("\n")
    if b"\r" in content:
        row_count += count_character("\r") - content.count(b"\r\n")
    check_size(path, cell_count=count_character(delimiter) + row_count)
    if row_count * column_count > MAX_CELLS:
        # A line break inside a quoted cell does not start a row.
        quoted_cell = rf'(?<![^{re.escape(delimiter)}\r\n])"[^"]*+(?:""[^"]*+)*+"'
        row_count -= sum(len(match[0].splitlines()) - 1 for match in re.finditer(quoted_cell.encode(), content))
        check_size(path, cell_count=row_count * column_count)


def check_parquet_size(path: Path, content: bytes) -> None:
    """Check the sizes that the footer declares, and then measure the columns whose encoding can hide their size."""
    source = pa.py_buffer(content)
    file = parquet.ParquetFile(source, arrow_extensions_enabled=False)
    metadata = file.metadata
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_count = max(metadata.num_rows, sum(row_group.num_rows for row_group in row_groups))
    check_size(path, cell_count=row_count * max(1, _count_cells_per_row(pa.struct(file.schema_arrow))))
    check_size(path, byte_count=sum(row_group.total_byte_size for row_group in row_groups))

    size = SizeCounter(path)
    columns = list(file.schema)
    for row_group in row_groups:
        for index, column in enumerate(columns):
            value_count = row_group.column(index).num_values
            size.add(value_count, value_count * max(_VALUE_BYTES, column.length))

    dictionary_file = parquet.ParquetFile(
        source, metadata=metadata, read_dictionary=range(len(columns)), arrow_extensions_enabled=False
    )
    for index, column in enumerate(columns):
        is_nested = column.path != column.name
        if column.physical_type != "BYTE_ARRAY" and not is_nested:
            continue
        for group_index, row_group in enumerate(row_groups):
            chunk = row_group.column(index)
            # Arrow cannot read a delta encoding into a dictionary.
            is_delta = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
            reader = (file if is_delta else dictionary_file).reader
            batch_rows = _choose_batch_rows(path, chunk, row_group.num_rows)
            for batch in reader.iter_batches(batch_rows, [group_index], column_indices=[index], use_threads=False):
                size.add(byte_count=sum(_measure_variable_bytes(batch.column(0))))


def _count_cells_per_row(dtype: pa.DataType) -> int:
    """Count a row's cells in memory, where a null fixed-size list has its full length. The file stores one value."""
    if isinstance(dtype, pa.BaseExtensionType):
        return _count_cells_per_row(dtype.storage_type)
    if pa.types.is_fixed_size_list(dtype):
        return dtype.list_size * _count_cells_per_row(dtype.value_type)
    if pa.types.is_struct(dtype):
        return sum(_count_cells_per_row(field.type) for field in dtype)
    return 1


def _choose_batch_rows(path: Path, chunk: parquet.ColumnChunkMetaData, row_count: int) -> int:
    """Return a batch size that fits in `MAX_BYTES`.

    With prefix compression, every string can be as long as its whole column chunk.
    """
    if chunk.physical_type != "BYTE_ARRAY" or "DELTA_BYTE_ARRAY" not in chunk.encodings:
        return _BATCH_ROWS
    max_values_per_row = max(1, chunk.num_values - row_count + 1)
    max_row_bytes = max_values_per_row * max(1, chunk.total_uncompressed_size)
    if max_row_bytes > MAX_BYTES:
        raise ValueError(
            f"{path} may be too large: column {chunk.path_in_schema!r} holds lists in the DELTA_BYTE_ARRAY encoding, "
            "whose size is unknown until they are expanded. Save it with another encoding, or without that column"
        )
    return min(_PREFIX_BATCH_ROWS, MAX_BYTES // max_row_bytes)


def _measure_variable_bytes(array: pa.Array) -> Iterator[int]:
    """Yield the bytes that strings, lists and structs occupy once they are expanded."""
    if isinstance(array, pa.ExtensionArray):
        yield from _measure_variable_bytes(array.storage)
    elif isinstance(array, pa.DictionaryArray):
        lengths = _compute_byte_lengths(array.dictionary)
        counts = np.bincount(array.indices.drop_null(), minlength=len(lengths))
        yield int(lengths @ counts[: len(lengths)])
    elif isinstance(array, pa.StructArray):
        name_bytes = sum(len(field.name) for field in array.type)  # str() of each row repeats the field names
        yield len(array) * (_CONTAINER_BYTES + name_bytes)
        for child in array.flatten():
            yield from _measure_variable_bytes(child)
    elif pa.types.is_nested(array.type):
        yield len(array) * _CONTAINER_BYTES
        yield from _measure_variable_bytes(array.values)
    elif array.type in _VARIABLE_LENGTH_DTYPES:
        yield array.nbytes


def _compute_byte_lengths(values: pa.Array) -> NDArray[np.int64]:
    if not (pa.types.is_string(values.type) or pa.types.is_binary(values.type)):
        values = values.cast(pa.large_binary())
    return compute.binary_length(values).to_numpy().astype(np.int64)
