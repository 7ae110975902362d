"""Formatting of counts, lists of names and user-supplied strings in messages and reports."""

import re
from collections.abc import Sequence

# C0 and C1 controls, line and paragraph separators, bidirectional overrides, and the surrogates of undecodable names.
_CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_codes(text: str) -> str:
    """Replace each character that a terminal would interpret with its Python escape sequence."""
    return _CONTROL_CODES.sub(lambda match: ascii(match[0])[1:-1], text)


def format_count(count: int, noun: str) -> str:
    """Return a string such as "1 row" or "1,000 rows"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """Return a string such as "a, b and 3 more", with at most `max_count` names and with control codes escaped."""
    joined = escape_control_codes(", ".join(names[:max_count]))
    omitted_count = len(names) - max_count
    return f"{joined} and {omitted_count} more" if omitted_count > 0 else joined
