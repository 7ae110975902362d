"""Terminal output. Names come from users' files, so no text is interpreted as markup or as a control code."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from nonlin.formatting import escape_control_codes


def make_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_line(line: str, *, stderr: bool = False, style: str | None = None) -> None:
    """Print exactly one line, without wrapping it."""
    make_console(stderr).print(escape_control_codes(line), style=style, soft_wrap=True)


def print_table(headings: Iterable[str], rows: Iterable[Iterable[str]], *, align_right: bool = False) -> None:
    """Print a table. `align_right` applies to every column except the first, which holds names."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column_index, heading in enumerate(headings):
        is_right_aligned = align_right and column_index > 0
        table.add_column(
            escape_control_codes(heading), justify="right" if is_right_aligned else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(escape_control_codes, row))
    make_console().print(table)
