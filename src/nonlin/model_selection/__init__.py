"""`compare` and `train`: cross-validate a network for each activation on a table, rank them, and fit the best."""

from typing import TYPE_CHECKING

from nonlin import optional_imports
from nonlin.model_selection.comparison import compare
from nonlin.model_selection.training import train

if TYPE_CHECKING:
    from nonlin.model_selection.preprocessing import ColumnSelector

__all__ = ["ColumnSelector", "compare", "train"]


def __getattr__(name: str) -> object:
    """Import `ColumnSelector` on first use, because the base install has neither pandas nor scikit-learn."""
    if name == "ColumnSelector":
        optional_imports.require_module("pandas")
        optional_imports.require_module("sklearn")
        return optional_imports.require_module("nonlin.model_selection.preprocessing").ColumnSelector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
