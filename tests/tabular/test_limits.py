"""A file whose contents exceed the limits is rejected before it is expanded, and one within them is read."""

import gzip
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from nonlin.tabular import limits, readers
from nonlin.tabular.tables import read_dataset
from tests.tabular.sample_files import WRITERS, make_houses

TEXT = "word " * 2000
ROW_COUNT = 500  # 5 MB of TEXT
BYTE_LIMIT = 2**21
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
COLUMNS = {
    "dictionary": (lambda: pa.array([TEXT] * ROW_COUNT), {}),
    "without the Arrow schema": (lambda: pa.array([TEXT] * ROW_COUNT), {"store_schema": False}),
    "several row groups": (lambda: pa.array([TEXT] * ROW_COUNT), {"row_group_size": 50}),
    "categorical": (lambda: pa.array([TEXT] * ROW_COUNT).dictionary_encode(), {}),
    "large string": (lambda: pa.array([TEXT] * ROW_COUNT, pa.large_string()), {}),
    "string view": (lambda: pa.array([TEXT] * ROW_COUNT, pa.string_view()), {}),
    "json": (lambda: pa.array([f'"{TEXT}"'] * ROW_COUNT, pa.json_()), {}),
    "binary": (lambda: pa.array([TEXT.encode()] * ROW_COUNT), {}),
    "fixed-size binary": (lambda: pa.array([TEXT.encode()] * ROW_COUNT, pa.binary(len(TEXT))), {}),
    "null fixed-size binary": (lambda: pa.nulls(ROW_COUNT, pa.binary(len(TEXT))), {}),
    "shared prefixes": (lambda: pa.array([f"{TEXT}{index}" for index in range(ROW_COUNT)]), DELTA),
    "one long list": (lambda: pa.array([[TEXT] * ROW_COUNT]), {}),
    "one long list of shared prefixes": (lambda: pa.array([[TEXT] * ROW_COUNT]), DELTA),
    "run-length numbers": (lambda: pa.array([np.zeros(1000)] * ROW_COUNT), {}),
    "empty lists": (lambda: pa.array([[[]] * 100] * ROW_COUNT, pa.list_(pa.list_(pa.int8()))), {}),
    "struct": (lambda: pa.array([{"id": 1, "text": TEXT}] * ROW_COUNT), {}),
    "long field name": (lambda: pa.array([{TEXT: 1}] * ROW_COUNT), {}),
    "map": (lambda: pa.array([[("key", TEXT)]] * ROW_COUNT, pa.map_(pa.string(), pa.string())), {}),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_parquet_column_counts_at_its_expanded_size(name, tmp_path, monkeypatch):
    build_column, options = COLUMNS[name]
    column = build_column()
    path = tmp_path / "table.parquet"
    parquet.write_table(pa.table({"note": column, "y": ["p"] * len(column)}), path, **options)
    assert path.stat().st_size < BYTE_LIMIT / 10
    assert readers.read_parquet_table(path, path.read_bytes()).shape == (len(column), 2)

    monkeypatch.setattr(limits, "MAX_BYTES", BYTE_LIMIT)
    monkeypatch.delattr(pd, "read_parquet")
    with pytest.raises(ValueError, match="too large"):
        read_dataset(path, "y", [])


def test_long_dictionary_value_counts_only_where_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", BYTE_LIMIT)
    notes = [TEXT, None, *["short"] * ROW_COUNT]
    parquet.write_table(pa.table({"note": notes, "y": range(len(notes))}), tmp_path / "table")
    assert read_dataset(tmp_path / "table", "y", [])[0]["note"].fillna("").tolist() == [note or "" for note in notes]


def write_workbook(path, sheet_count, rows_xml):
    """Write a workbook in which each sheet contains `rows_xml`, and shared string 0 is `TEXT`."""
    workbook = openpyxl.Workbook()
    for _ in range(sheet_count - 1):
        workbook.create_sheet()
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    namespace = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    members["xl/sharedStrings.xml"] = f"<sst {namespace}><si><t>{TEXT}</t></si></sst>"
    for sheet_number in range(1, sheet_count + 1):
        members[f"xl/worksheets/sheet{sheet_number}.xml"] = (
            f"<worksheet {namespace}><sheetData>{rows_xml}</sheetData></worksheet>"
        )
    content_type = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    override = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{content_type}"/></Types>'
    members["[Content_Types].xml"] = members["[Content_Types].xml"].replace("</Types>", override)
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)


@pytest.mark.parametrize("sheet_count", [1, 5])
def test_shared_strings_count_for_each_cell_of_every_sheet(sheet_count, tmp_path, monkeypatch):
    write_workbook(tmp_path / "workbook", sheet_count, '<row><c t="s"><v>0</v></c></row>' * (ROW_COUNT // sheet_count))
    monkeypatch.setattr(limits, "MAX_BYTES", BYTE_LIMIT)
    with pytest.raises(ValueError, match="too large"):
        read_dataset(tmp_path / "workbook", "y", [])


def test_huge_row_number_is_rejected(tmp_path, monkeypatch):
    write_workbook(tmp_path / "workbook", 1, '<row r="2000000000"><c><v>1</v></c></row>')
    monkeypatch.setattr(limits, "MAX_CELLS", 10_000)
    with pytest.raises(ValueError, match="too large"):
        read_dataset(tmp_path / "workbook", "y", [])


@pytest.fixture
def get_peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_small_file_allocates_little_memory(encode, tmp_path, get_peak_bytes):
    (tmp_path / "table").write_bytes(encode(b"x,y\n1,0\n"))
    assert readers.read_content(tmp_path / "table") == b"x,y\n1,0\n"
    assert get_peak_bytes() < 2**23


def test_oversized_gzip_file_is_not_held_in_memory(tmp_path, monkeypatch, get_peak_bytes):
    (tmp_path / "table").write_bytes(gzip.compress(bytes(2**18)) * 256)
    monkeypatch.setattr(limits, "MAX_BYTES", 2**25)
    with pytest.raises(ValueError, match="too large"):
        readers.read_content(tmp_path / "table")
    assert get_peak_bytes() < 2**23


@pytest.mark.parametrize("filler", ["\n", "\r", "1\r\n"])
def test_blank_and_short_rows_count_at_the_table_width(filler, tmp_path, monkeypatch):
    (tmp_path / "table").write_bytes((("1," * 49 + "1\n") * 100 + filler * 1000).encode())
    monkeypatch.setattr(limits, "MAX_CELLS", 10_000)
    monkeypatch.delattr(readers, "_parse_csv")
    with pytest.raises(ValueError, match="too large"):
        read_dataset(tmp_path / "table", "y", [])


def test_line_breaks_in_quoted_cells_do_not_count_as_rows(tmp_path, monkeypatch):
    table = pd.DataFrame({f"x{index}": range(200) for index in range(8)} | {"note": "a", "y": "p"})
    table.loc[150:, "note"] = "line\n" * 40 + "end"
    table.to_csv(tmp_path / "table", index=False)
    monkeypatch.setattr(limits, "MAX_CELLS", 10_000)
    assert read_dataset(tmp_path / "table", "y", [])[0]["note"].tolist() == table["note"].tolist()


@pytest.mark.parametrize("variant", ["tabs", "gzip", "excel", "parquet"])
@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_CELLS", 250), ("MAX_BYTES", 1000)])
def test_table_over_the_limit_is_rejected(variant, limit_name, limit, tmp_path, monkeypatch):
    WRITERS[variant](make_houses(), tmp_path / "table")
    monkeypatch.setattr(limits, limit_name, limit)
    monkeypatch.delattr(pd, "read_parquet")  # The size check must come first.
    with pytest.raises(ValueError, match="too large: the limit is"):
        read_dataset(tmp_path / "table", "qualität", [])
