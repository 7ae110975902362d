"""The tables of docs/accuracy.md. The results are stored nowhere else, so a run replaces only the rows it measured."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

DOCS_PATH = Path(__file__).parents[1] / "docs" / "accuracy.md"


def format_error(ulps: float | None) -> str:
    """Return an error as a table cell, rounded up."""
    if ulps is None:
        return ""
    if math.isinf(ulps):
        return "NaN"
    if ulps >= 1e6:
        return "> 1e6"
    return f"{math.ceil(ulps):,}" if ulps >= 100 else f"{math.ceil(ulps * 10 - 1e-3) / 10:g}"


def _find_table_body(markdown: str, table_name: str) -> re.Match[str]:
    """Match the table after the comment `<!-- table_name -->`. Group 1 contains its rows, without the header."""
    match = re.search(rf"<!-- {table_name} -->\n.*\n.*\n((?:\|.*\n)*)", markdown)
    assert match, f"the page has no table marked <!-- {table_name} -->"
    return match


def read_rows(table_name: str, path: Path = DOCS_PATH) -> dict[str, list[str]]:
    """Return a table's cells by function name."""
    rows = {}
    for line in _find_table_body(path.read_text("utf-8"), table_name)[1].splitlines():
        name, *cells = (cell.strip() for cell in line[1:-1].split("|"))
        rows[name.strip("`")] = cells
    return rows


def write_row(
    table_name: str, name: str, errors: Sequence[float | None], row_order: Sequence[str], path: Path = DOCS_PATH
) -> None:
    """Set the row of the function `name`, and sort the table's rows by the names in `row_order`."""
    rows = read_rows(table_name, path)
    rows[name] = [format_error(error) for error in errors]
    body = "".join(f"| `{row_name}` | {' | '.join(rows[row_name])} |\n" for row_name in row_order if row_name in rows)
    markdown = path.read_text("utf-8")
    start, end = _find_table_body(markdown, table_name).span(1)
    path.write_text(markdown[:start] + body + markdown[end:], "utf-8")
