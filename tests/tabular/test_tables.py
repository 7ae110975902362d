"""Every variant of a file gives the same table, or an error that names the ambiguous row."""

import gzip

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nonlin.tabular.tables import read_dataset
from tests.tabular.sample_files import WRITERS, make_houses, write_labels


@pytest.fixture
def path(tmp_path):
    """A path without an extension, since the format is detected from the content."""
    return tmp_path / "table"


def write_and_read(path, lines):
    """Write `lines` to `path`, and return its features and its target column, "kind"."""
    path.write_text("\n".join(lines), encoding="utf-8")
    X, y, _ = read_dataset(path, "kind", [])
    return X, y


@pytest.mark.parametrize("variant", WRITERS)
def test_file_variant_gives_the_original_table(variant, path):
    houses = make_houses()
    WRITERS[variant](houses, path)
    X, y, _ = read_dataset(path, "qualität", [])
    pd.testing.assert_frame_equal(X.join(y).reset_index(drop=True), houses, check_dtype=False, check_exact=True)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text('ab ,;|\t"', max_size=8), min_size=12, max_size=12), st.sampled_from(",;|\t"))
def test_cells_quoted_by_pandas_round_trip(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    table = pd.DataFrame({"x": range(12), "text": [f"<{text}>" for text in texts], "kind": ["p", "q"] * 6})
    table.to_csv(path, sep=delimiter, index=False)
    X, _, _ = read_dataset(path, "kind", [])
    assert X["text"].tolist() == table["text"].tolist()


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("column_index", range(3))
@pytest.mark.parametrize("next_quote_row", [6, 25, None])
def test_unmatched_quote_error_names_its_row(delimiter, column_index, next_quote_row, path):
    rows = [["bolt", "steel", label] for label in "pq" * 15]
    rows[5][column_index] = '"' + rows[5][column_index]
    if next_quote_row:
        rows[next_quote_row][1] = 'pipe 12"'
    with pytest.raises(ValueError, match="unmatched quote in row 7"):
        write_and_read(path, map(delimiter.join, [["part", "metal", "kind"], *rows]))


def test_unmatched_quote_in_every_row_or_in_title_raises(path):
    with pytest.raises(ValueError, match="unmatched quote in row 2"):
        write_and_read(path, ["x\tnote\tkind", *['1\t"bolt\tp'] * 20])
    with pytest.raises(ValueError, match="unmatched quote in row 1"):
        write_and_read(path, ['"Parts', "x,kind", *["1,p"] * 20])


@pytest.mark.parametrize("units", ["kg,label", ",label", "-,label"])
def test_row_of_units_raises(units, path):
    with pytest.raises(ValueError, match="row 2 of"):
        write_and_read(path, ["mass,kind", units, *["1,p", "2,q"] * 10])


def test_serial_day_numbers_are_dates_only_under_a_date_name(path):
    X, _ = write_and_read(path, ["Order Date,salary,day,kind", "45292,45292,1,p", "45487.5,45487,2,q"])
    assert X["Order Date"].dt.strftime("%Y-%m-%d %H").tolist() == ["2024-01-01 00", "2024-07-14 12"]
    assert X[["salary", "day"]].to_numpy().tolist() == [[45292, 1], [45487, 2]]


@pytest.mark.parametrize("name", ["sold on", "created_at"])
def test_serial_day_numbers_are_dates_under_an_event_name(name, path):
    X, _ = write_and_read(path, [f"{name},kind", "45292,p", "45487,q"])
    assert X[name].dt.strftime("%Y-%m-%d").tolist() == ["2024-01-01", "2024-07-14"]


def test_long_and_multiline_cells_round_trip(path):
    texts = ["Dear all,\nthank you.\n\nYours, Ann", "a long word " * 200_000 + "ends", "two\nlines", *"abcdefghi"]
    pd.DataFrame({"text": texts, "kind": ["p", "q"] * 6}).to_csv(path, index=False)
    X, _, _ = read_dataset(path, "kind", [])
    assert X["text"].tolist() == texts


def test_short_row_is_padded_and_keeps_its_order(path):
    X, y = write_and_read(path, ["kind,a,b", "p,1,2", "q,3", "p,5,6", "q,7,8"])
    assert X.fillna(0).to_numpy().tolist() == [[1, 2], [3, 0], [5, 6], [7, 8]]
    assert y.tolist() == list("pqpq")


def test_unquoted_decimal_comma_is_not_read_as_a_row_name(path):
    lines = [f"{900 + 37 * index},5,{label}" for index, label in enumerate("pq" * 10)]
    with pytest.raises(ValueError, match=r"row 2 of .* has 3 cells"):
        write_and_read(path, ["price,kind", *lines])


@pytest.mark.parametrize("classes", [["AA", "Aa", "aa"], list("abcdeABCDE")])
def test_significant_letter_case_is_preserved(classes, path):
    _, y = write_and_read(path, ["x,kind", *(f"1,{label}" for label in classes)])
    assert y.tolist() == classes


def test_distant_blank_cell_does_not_enlarge_the_sheet(path):
    workbook = openpyxl.Workbook()
    for row in [("x", "kind"), (1, "p"), (2, "q")]:
        workbook.active.append(row)
    workbook.active["XFD200000"] = " "
    workbook.save(path)
    X, _, _ = read_dataset(path, "kind", [])
    assert X.to_dict("list") == {"x": [1, 2]}


def test_truncated_gzip_file_raises(path):
    path.write_bytes(gzip.compress(b"x,kind\n1,p\n" * 99)[:-9])
    with pytest.raises(ValueError, match="corrupt gzip"):
        read_dataset(path, "kind", [])


@pytest.mark.parametrize(
    "labels", [["NA", "EU", "AS"], ["null", "weak", "strong"], ["None", "1", "2"], ["?", "0", "1"]]
)
def test_label_spelled_like_a_missing_value_is_reported_or_kept_on_request(labels, path):
    write_labels(path, labels)
    _, target, notes = read_dataset(path, "y", [])
    assert target.isna().tolist() == [True, False, False] * 6
    assert notes == [f"Read the target {labels[0]!r}, in 6 rows, as missing: if it is a class, pass --keep-na-labels."]
    _, target, _ = read_dataset(path, "y", [], keep_na_labels=True)
    assert target.tolist() == labels * 6


def test_label_spelled_like_a_missing_value_is_kept_as_the_second_class(path):
    write_labels(path, ["null", "alternative", ""])
    _, target, notes = read_dataset(path, "y", [])
    assert target.fillna("").tolist() == ["null", "alternative", ""] * 6
    assert "'null', in 6 rows, as a class" in notes[0]
