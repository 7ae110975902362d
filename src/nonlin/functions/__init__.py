"""The catalog of built-in functions, with one module for each family.

The docstring of a catalog function is its entry in docs/reference.md: a summary, and then labeled paragraphs. "Use:"
and "Drawbacks:" are required, and so is "Kinks:" for a function that is not smooth.
"""

from importlib import import_module

from nonlin.core import registry

_FAMILIES = (
    "basic",
    "gated_units",
    "log_probabilities",
    "losses",
    "norms",
    "periodic",
    "rectifiers",
    "sigmoidal",
    "self_gated",
    "shrinkage",
    "smooth_rectifiers",
    "softmax_family",
    "sparse_maps",
)

# Importing these modules registers their functions. Under -X lazy_imports=all, an import statement
# would not run them.
import_module("nonlin.core.serialization")
for _family in _FAMILIES:
    import_module(f"{__name__}.{_family}")
registry.record_built_in_operations()
import_module(f"{__name__}.stabilization_rules")  # last, so that its rules do not apply to the catalog
