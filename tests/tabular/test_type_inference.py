"""Columns of strings are parsed as numbers or dates, and an ambiguous column raises an error that names the cell."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nonlin.tabular.cells import MAX_SAMPLE_CELLS
from nonlin.tabular.type_inference import parse_columns


def parse_cells(*cells, decimal_mark=None, other_column="1"):
    """Parse `cells` as column "a" of a table whose first data row has the number 2."""
    table = pd.DataFrame({"a": cells, "b": other_column}, dtype="string", index=range(2, len(cells) + 2))
    return parse_columns(table, decimal_mark, None)["a"].tolist()


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5), st.sampled_from([",.", ".,", "\xa0,", "'."]))
def test_numbers_with_digit_grouping_round_trip(cents, separators):
    numbers = [amount / 100 for amount in cents]
    translation = str.maketrans(",.", separators)
    assert parse_cells(*(f"{number:,.2f}".translate(translation) for number in numbers)) == numbers


def test_signs_currencies_and_missing_values_are_parsed():
    assert parse_cells("\u22121.5", "(2.5)", "3.5-", "$4", "5%", "6E-1") == [-1.5, -2.5, -3.5, 4, 5, 0.6]
    assert parse_cells("-$1,200.50", "$-2", "($3.25)", "+$4", "(5 €)", "USD 6") == [-1200.5, -2, -3.25, 4, -5, 6]
    assert parse_cells("\uff11\uff0e\uff15", "1,23,456.5", "'7", '="8"') == [1.5, 123456.5, 7, 8]
    assert pd.isna(parse_cells("1", "?", "#DIV/0!", "n/a", "")).tolist() == [False, True, True, True, True]
    assert pd.isna(parse_cells("1.5", "inf", "-Infinity")).tolist() == [False, True, True]


def test_text_columns_are_unchanged():
    assert parse_cells("None", "Low", "-") == ["None", "Low", "-"]
    assert parse_cells("1", "2", "3+") == ["1", "2", "3+"]
    assert parse_cells("\uff11", "10²", "10³") == ["\uff11", "10²", "10³"]


def test_ambiguous_decimal_mark_is_resolved_by_option_or_other_column():
    assert parse_cells("987", "1.234", decimal_mark="point") == [987, 1.234]
    assert parse_cells("987", "1.234", other_column="0,5") == [987, 1234]


@pytest.mark.parametrize(("cell", "expected"), [("2,5", 2.5), ("2.5", 2.5), ("(2)", -2)])
def test_cell_outside_the_sample_is_parsed(cell, expected):
    assert parse_cells("1", cell, *["3"] * MAX_SAMPLE_CELLS)[:3] == [1, expected, 3]


@pytest.mark.parametrize(
    "cells",
    [
        ("2024-02-01", "2024-01-31"),
        ("01.02.2024", "31.01.2024"),
        ("2/1/2024", "1/31/2024"),
        ("2/1/24", "1/31/24"),
        ("01.02.24", "31.01.24"),
        ("1-Feb-24", "31-Jan-24"),
        ("24-02-01", "24-01-31"),
        ("2/1/24 9:30", "1/31/24 17:05"),
        ("Feb 1, 2024", "Jan 31, 2024"),
    ],
)
def test_date_format_is_inferred(cells):
    assert [date.strftime("%Y-%m-%d") for date in parse_cells(*cells)] == ["2024-02-01", "2024-01-31"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("987", "1.234"), "'1.234' in row 3 of column 'a' has an ambiguous decimal mark"),
        (("1.5", "2.5", "3,5"), "'3,5' in row 4 of column 'a' is not a number"),
        (("kg", *map(str, range(20))), "'kg' in row 2 of column 'a' is not a number"),
        ((*"1212121212", "two"), "'two' in row 12 of column 'a' is not a number"),
        ((*["2024-01-31"] * 20, "soon"), "'soon' in row 22 of column 'a' is not a date"),
        (("2024-01-31", "2024-02-01", "31.01.2024"), "'31.01.2024' in row 4 of column 'a' is not a date"),
        (("01/02/24", "03/04/24"), "'01/02/24' in row 2 of column 'a' may have the day or the month first"),
        (("01/02/2024", "03/04/2024"), "'01/02/2024' in row 2 of column 'a' may have the day or the month first"),
    ],
)
def test_ambiguous_or_invalid_cell_raises(cells, message):
    with pytest.raises(ValueError, match=message):
        parse_cells(*cells)
