"""The activation functions of neural networks, with their derivatives, Jacobians and losses."""

from nonlin import ops, stored_paths
from nonlin.backends.cpu.memory_pool import release_memory
from nonlin.backends.cpu.threads import get_num_threads, set_num_threads
from nonlin.core.activation import Activation
from nonlin.core.decorators import activation
from nonlin.core.properties import Properties as Properties  # for pickles
from nonlin.core.registry import catalog, gated, get
from nonlin.core.serialization import restore_activation as restore_activation  # for pickles
from nonlin.functions.basic import exponential, linear, step
from nonlin.functions.gated_units import clamped_swiglu, geglu, glu, reglu, swiglu
from nonlin.functions.log_probabilities import log1mexp, logit
from nonlin.functions.losses import binary_cross_entropy, cross_entropy, mse
from nonlin.functions.norms import layer_norm, rms_norm
from nonlin.functions.periodic import snake
from nonlin.functions.rectifiers import (
    celu,
    elu,
    leaky_relu,
    prelu,
    relu,
    relu6,
    relu_squared,
    selu,
    star_relu,
    threshold,
    xielu,
)
from nonlin.functions.self_gated import gelu, gelu_10, gelu_tanh, golu, mish, quick_gelu, silu, swish, telu
from nonlin.functions.shrinkage import hardshrink, lisht, logcosh, softshrink, tanhshrink
from nonlin.functions.sigmoidal import dyt, hardsigmoid, hardtanh, laplace, sigmoid, softsign, sparse_sigmoid, tanh
from nonlin.functions.smooth_rectifiers import hardswish, log_sigmoid, softplus, sparse_plus, sqrtsoftplus, squareplus
from nonlin.functions.softmax_family import log_softmax, logmeanexp, logsumexp, softmax, softmin
from nonlin.functions.sparse_maps import entmax, entmax15, sparsemax
from nonlin.layers.linear_loss import linear_cross_entropy
from nonlin.operations.jacobians import JacobianTooLarge as JacobianTooLarge  # for pickles
from nonlin.optional_imports import require_module

# These register the catalog and the threadpoolctl controller, so they must run under -X lazy_imports=all too.
require_module("nonlin.backends.cpu.threads")
require_module("nonlin.functions")

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "activation",
    "binary_cross_entropy",
    "catalog",
    "celu",
    "check",
    "clamped_swiglu",
    "compare",
    "cross_entropy",
    "diagnose",
    "dyt",
    "elu",
    "entmax",
    "entmax15",
    "exponential",
    "gated",
    "geglu",
    "gelu",
    "gelu_10",
    "gelu_tanh",
    "get",
    "get_num_threads",
    "glu",
    "golu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "laplace",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "lisht",
    "log1mexp",
    "log_sigmoid",
    "log_softmax",
    "logcosh",
    "logit",
    "logmeanexp",
    "logsumexp",
    "mish",
    "mse",
    "ops",
    "plot",
    "prelu",
    "quick_gelu",
    "reglu",
    "release_memory",
    "relu",
    "relu6",
    "relu_squared",
    "rms_norm",
    "selu",
    "set_num_threads",
    "sigmoid",
    "silu",
    "snake",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "sparse_plus",
    "sparse_sigmoid",
    "sparsemax",
    "sqrtsoftplus",
    "squareplus",
    "star_relu",
    "step",
    "swiglu",
    "swish",
    "tanh",
    "tanhshrink",
    "telu",
    "threshold",
    "train",
    "watch",
    "xielu",
]


# These packages are imported on first use, since they have heavier dependencies.
_LAZY_EXPORTS = {
    "check": "nonlin.diagnostics",
    "compare": "nonlin.model_selection",
    "diagnose": "nonlin.diagnostics",
    "plot": "nonlin.plotting",
    "train": "nonlin.model_selection",
    "watch": "nonlin.diagnostics",
}

stored_paths.install_finder()


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'nonlin' has no attribute {name!r}")
    return getattr(require_module(_LAZY_EXPORTS[name]), name)
