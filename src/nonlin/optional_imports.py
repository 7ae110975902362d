"""Imports of optional dependencies."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_PACKAGES_BY_EXTRA = {
    "torch": "torch triton",
    "learn": "chardet clevercsv jinja2 joblib matplotlib openpyxl pandas pyarrow scipy sklearn skrub",
}
_EXTRA_BY_PACKAGE = {package: extra for extra, packages in _PACKAGES_BY_EXTRA.items() for package in packages.split()}


@contextmanager
def disable_lazy_imports() -> Iterator[None]:
    """Suspend `-X lazy_imports=all`, under which PyTorch and pandas fail because they depend on import order."""
    if sys.version_info >= (3, 15) and sys.get_lazy_imports() == "all":
        sys.set_lazy_imports("normal")
        try:
            yield
        finally:
            sys.set_lazy_imports("all")
    else:
        yield


def require_module(module_name: str) -> ModuleType:
    """Import a module. If its package is missing, raise ModuleNotFoundError with the command that installs it."""
    package = module_name.partition(".")[0]
    try:
        with disable_lazy_imports():
            return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        missing_package = (error.name or "").partition(".")[0]
        if missing_package != package:
            raise
        extra = _EXTRA_BY_PACKAGE.get(package)
        requirement = f'".[{extra}]" in a clone of nonlin' if extra else package
        raise ModuleNotFoundError(f"{package} is not installed: run pip install {requirement}", name=package) from None
