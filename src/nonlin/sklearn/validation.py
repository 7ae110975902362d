"""The types and the validation of an estimator's parameters, and the validation of sample weights."""

import math
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from nonlin.array_types import FloatArray
from nonlin.core import registry
from nonlin.core.activation import Activation
from nonlin.core.activation_types import Elementwise

type ActivationArgument = str | Activation | Iterable[str | Activation]
type LayerSizes = int | Iterable[int]
type RandomStateArgument = int | np.random.RandomState | None


class SolverSettings(Protocol):
    """The estimator parameters that the solvers read."""

    solver: str
    alpha: float
    batch_size: int | str
    learning_rate: str
    learning_rate_init: float
    power_t: float
    max_iter: int
    max_fun: int
    shuffle: bool
    tol: float
    verbose: bool
    momentum: float
    nesterovs_momentum: bool
    beta_1: float
    beta_2: float
    epsilon: float
    n_iter_no_change: float  # an integer, or inf
    dropout: float


class _Constraint(NamedTuple):
    description: str
    accepts: Callable[[object], bool]


def _require_number(description: str, is_in_range: Callable[[float], bool]) -> _Constraint:
    return _Constraint(f"a number {description}", lambda value: isinstance(value, Real) and is_in_range(float(value)))


def _require_choice(*choices: str) -> _Constraint:
    return _Constraint(" or ".join(map(repr, choices)), lambda value: isinstance(value, str) and value in choices)


def _is_positive_integer(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 1


_POSITIVE_INTEGER = _Constraint("an integer >= 1", _is_positive_integer)
_FRACTION = _require_number("in [0, 1)", lambda x: 0 <= x < 1)
_POSITIVE = _require_number("> 0", lambda x: 0 < x < math.inf)
_NON_NEGATIVE = _require_number(">= 0", lambda x: 0 <= x < math.inf)
_BOOLEAN = _Constraint("True or False", lambda value: isinstance(value, bool | np.bool_))
_AUTO = _require_choice("auto")
_CONSTRAINTS = {
    "loss": _require_choice("squared_error", "poisson"),
    "solver": _require_choice("adam", "sgd", "lbfgs"),
    "learning_rate": _require_choice("constant", "invscaling", "adaptive"),
    "batch_size": _Constraint(
        "'auto' or an integer >= 1", lambda value: _AUTO.accepts(value) or _is_positive_integer(value)
    ),
    "n_iter_no_change": _Constraint(
        "an integer >= 1 or inf", lambda value: _is_positive_integer(value) or value == math.inf
    ),
    "momentum": _require_number("in [0, 1]", lambda x: 0 <= x <= 1),
    "verbose": _Constraint("True, False or an integer", lambda value: isinstance(value, Integral | np.bool_)),
    **dict.fromkeys(("max_iter", "max_fun"), _POSITIVE_INTEGER),
    **dict.fromkeys(("alpha", "power_t", "tol"), _NON_NEGATIVE),
    **dict.fromkeys(("learning_rate_init", "epsilon"), _POSITIVE),
    **dict.fromkeys(("validation_fraction", "beta_1", "beta_2", "dropout"), _FRACTION),
    **dict.fromkeys(("shuffle", "warm_start", "nesterovs_momentum", "early_stopping"), _BOOLEAN),
}


def validate_settings(estimator: SolverSettings) -> None:
    for name, constraint in _CONSTRAINTS.items():
        if not hasattr(estimator, name):  # Only the regressor has `loss`.
            continue
        value = getattr(estimator, name)
        if not constraint.accepts(value):
            raise ValueError(
                f"The {name!r} parameter of {type(estimator).__name__} must be {constraint.description}, got {value!r}"
            )
    if estimator.dropout and estimator.solver == "lbfgs":
        raise ValueError(
            f"dropout={estimator.dropout} requires solver='adam' or 'sgd', got 'lbfgs', "
            "which needs a deterministic loss"
        )


def resolve_hidden_layers(sizes: LayerSizes, activation: ActivationArgument) -> tuple[list[int], list[Elementwise]]:
    """Return the width and the activation of each hidden layer."""
    widths = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    if not all(map(_is_positive_integer, widths)):
        raise ValueError(f"hidden_layer_sizes must contain integers >= 1, got {sizes!r}")
    if isinstance(activation, str | Activation) or not isinstance(activation, Iterable):
        activations = [_resolve_elementwise(activation)] * len(widths)
    else:
        activations = [_resolve_elementwise(item) for item in activation]
    if len(activations) != len(widths):
        raise ValueError(f"activation lists {len(activations)} functions for {len(widths)} hidden layers")
    return [int(width) for width in widths], activations


def _resolve_elementwise(name_or_activation: str | Activation) -> Elementwise:
    activation = registry.get(name_or_activation)
    if not isinstance(activation, Elementwise):
        raise ValueError(
            f"activation must be element-wise, such as relu, got {activation.name} (kind={activation.kind!r})"
        )
    return activation


def validate_sample_weight(sample_weight: ArrayLike | None, row_count: int) -> FloatArray | None:
    """Return `sample_weight` as a non-negative float64 vector. A scalar applies to every row."""
    if sample_weight is None:
        return None
    weights = check_array(
        np.full(row_count, sample_weight) if isinstance(sample_weight, Real) else sample_weight,
        ensure_2d=False,
        dtype=np.float64,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},), got {weights.shape}")
    return weights
