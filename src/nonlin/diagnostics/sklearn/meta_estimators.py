"""Finding the MLP inside scikit-learn's meta-estimators, and the data that they pass to it."""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from nonlin.sklearn.data import MatrixLike


def unwrap_fitted_mlp(
    model: BaseEstimator, X: MatrixLike, y: MatrixLike | None
) -> tuple[BaseEstimator, MatrixLike, MatrixLike | None]:
    """Return the innermost fitted MLP of `model`, with `X` and `y` transformed as its wrappers transform them."""
    # A FrozenEstimator forwards attribute lookups, so it has `hidden_layer_sizes` too.
    while not hasattr(model, "hidden_layer_sizes") or isinstance(model, FrozenEstimator):
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif isinstance(model, Pipeline):
            for _, step in model.steps[:-1]:
                if hasattr(step, "transform"):  # The other steps are "passthrough" or resamplers.
                    X = step.transform(X)
            model = model[-1]
        elif isinstance(model, TransformedTargetRegressor):
            check_is_fitted(model)
            if y is not None:
                targets = np.asarray(y)
                y = model.transformer_.transform(targets.reshape(len(targets), -1))
            model = model.regressor_
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        elif hasattr(model, "refit"):
            check_is_fitted(model)
            raise ValueError(f"this {type(model).__name__} has no best_estimator_: fit it with refit=True")
        else:
            raise TypeError(
                "model must be an MLP, or a Pipeline, search or target transformer around one, "
                f"not {type(model).__name__}"
            )
    check_is_fitted(model, "coefs_")
    return model, X, y


def find_final_estimator(model: BaseEstimator) -> BaseEstimator:
    """Return the estimator that `model.fit` trains, or whose clone it trains."""
    while isinstance(model, Pipeline | TransformedTargetRegressor):
        model = model[-1] if isinstance(model, Pipeline) else model.regressor
    return model
