"""Multi-layer perceptrons (MLPs) with scikit-learn's interface, which accept any element-wise activation."""

from nonlin.optional_imports import require_module

require_module("sklearn")

from nonlin.sklearn.auto_tuning import AutoTunedClassifier, AutoTunedRegressor  # noqa: E402
from nonlin.sklearn.classifier import MLPClassifier  # noqa: E402
from nonlin.sklearn.regressor import MLPRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor"]

# Pickles store `__module__`. Naming this package keeps them readable when the classes move between its modules.
MLPClassifier.__module__ = __name__
MLPRegressor.__module__ = __name__
AutoTunedClassifier.__module__ = __name__
AutoTunedRegressor.__module__ = __name__
