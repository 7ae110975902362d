"""An MLP's weights: their initialization, the forward pass, and their layout in one flat vector."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nonlin.array_types import FloatArray
from nonlin.core.activation_types import Elementwise
from nonlin.operations.operation import BUILT_IN_OPERATIONS
from nonlin.sklearn.data import Matrix

BLOCK_ELEMENTS = 2**18  # in one layer's output, so that it stays in the CPU cache for the next layer
MIN_BLOCK_ROWS = 256  # amortizes BLAS's packing of the weights, which it repeats for each block

type Matmul = Callable[[Matrix, FloatArray], FloatArray]


def get_learned_parameter_names(activation: Elementwise) -> tuple[str, ...]:
    """Return the names of the activation's parameters that training updates."""
    return ("weight",) if activation.operation is BUILT_IN_OPERATIONS["prelu"] else ()


class HiddenLayerValues(NamedTuple):
    pre_activations: FloatArray
    outputs: FloatArray


class Network(NamedTuple):
    """`coefs` and `intercepts` have one item per layer, and `activations` one per hidden layer."""

    coefs: list[FloatArray]
    intercepts: list[FloatArray]
    activations: list[Elementwise]

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return np.dtype(np.float32 if self.coefs[0].dtype == np.float32 else np.float64)

    def iterate_hidden_layers(self) -> Iterator[tuple[FloatArray, FloatArray, Elementwise]]:
        """Yield each hidden layer's coefficients, intercept and activation."""
        return zip(self.coefs, self.intercepts, self.activations, strict=False)

    def forward(
        self,
        inputs: Matrix,
        matmul: Matmul = operator.matmul,
        trace: list[HiddenLayerValues] | None = None,
        out: FloatArray | None = None,
    ) -> FloatArray:
        """Return the logits: the last layer's output, before the output activation.

        If `trace` is a list, append each hidden layer's values to it.
        """
        for coef, intercept, activation in self.iterate_hidden_layers():
            product = matmul(inputs, coef)
            if trace is not None:
                trace.append(HiddenLayerValues(product + intercept, outputs=product))  # overwritten by the next line
            inputs = activation(product, bias=intercept, out=product)
        return np.add(matmul(inputs, self.coefs[-1]), self.intercepts[-1], out=out)

    def compute_logits(self, X: Matrix, matmul: Matmul = operator.matmul) -> FloatArray:
        """Run `forward` on blocks of rows, so that the hidden layers' memory does not grow with `X`."""
        row_count = X.shape[0]
        max_width = max(map(len, self.intercepts))
        block_rows = max(MIN_BLOCK_ROWS, BLOCK_ELEMENTS // max_width)
        logits = np.empty((row_count, len(self.intercepts[-1])), np.result_type(X.dtype, self.dtype))
        with np.errstate(all="ignore"):
            for start in range(0, row_count, block_rows):
                block = slice(start, start + block_rows)
                inputs = X[block] if row_count > block_rows else X  # Slicing would copy a sparse matrix.
                self.forward(inputs, matmul, out=logits[block])
        return logits

    def astype(self, dtype: DTypeLike) -> Network:
        activations = [
            broadcast_parameters(activation, len(intercept), dtype)
            for _, intercept, activation in self.iterate_hidden_layers()
        ]
        coefs = [coef.astype(dtype) for coef in self.coefs]
        intercepts = [intercept.astype(dtype) for intercept in self.intercepts]
        return Network(coefs, intercepts, activations)

    def flatten(self) -> FloatArray:
        """Concatenate all coefficients, then all intercepts, then the activations' learned parameters.

        Pickled estimators store their optimizer state in this order, so it must not change.
        """
        learned_parameters = [
            np.broadcast_to(activation.parameters[name], intercept.shape)
            for _, intercept, activation in self.iterate_hidden_layers()
            for name in get_learned_parameter_names(activation)
        ]
        arrays = (*self.coefs, *self.intercepts, *learned_parameters)
        return np.concatenate([array.ravel() for array in arrays], dtype=self.dtype)

    def unflatten(self, vector: FloatArray) -> Network:
        """Return a network of this shape whose arrays are views of `vector`, which has the layout of `flatten`."""
        offset = 0

        def take_view(template: FloatArray) -> FloatArray:
            nonlocal offset
            view = vector[offset : offset + template.size].reshape(template.shape)
            offset += template.size
            return view

        coefs = [take_view(coef) for coef in self.coefs]
        intercepts = [take_view(intercept) for intercept in self.intercepts]
        activations = []
        for _, intercept, activation in self.iterate_hidden_layers():
            views = {name: take_view(intercept) for name in get_learned_parameter_names(activation)}
            activations.append(activation.bind(**views) if views else activation)
        return Network(coefs, intercepts, activations)


def broadcast_parameters(activation: Elementwise, width: int, dtype: DTypeLike) -> Elementwise:
    """Rebind the activation's array parameters and learned parameters to copies in `dtype`, with one value per unit."""
    learned_names = get_learned_parameter_names(activation)
    arrays = {}
    for name, value in activation.parameters.items():
        is_bound_array = name in activation.presets and type(value) is not float
        if not (is_bound_array or name in learned_names):
            continue
        shape = np.shape(value)
        vector_shape = _get_vector_shape(activation, name, shape)
        if shape[len(vector_shape) :] not in ((), (1,), (width,), (1, width)):
            raise ValueError(
                f"{activation.name}'s {name} must be a scalar or have one value for each of {width} units, "
                f"got shape {shape}"
            )
        arrays[name] = np.full((*vector_shape, width), np.reshape(value, (*vector_shape, -1)), dtype)
    return activation.bind(**arrays) if arrays else activation


def initialize_network(
    widths: Sequence[int], activations: Sequence[Elementwise], dtype: DTypeLike, rng: np.random.Generator
) -> Network:
    """Draw uniform weights, scaled by the preceding activation's gain to preserve the pre-activations' variance."""
    gains = [1.0, *map(_compute_gain, activations)]
    coefs = []
    intercepts = []
    for (fan_in, fan_out), gain in zip(pairwise(widths), gains, strict=True):
        bound = math.sqrt(3 / fan_in)
        coefs.append(rng.uniform(-gain * bound, gain * bound, (fan_in, fan_out)).astype(dtype))
        intercepts.append(rng.uniform(-bound, bound, fan_out).astype(dtype))
    layer_activations = [
        broadcast_parameters(activation, width, dtype)
        for activation, width in zip(activations, widths[1:], strict=False)
    ]
    return Network(coefs, intercepts, layer_activations)


def _get_vector_shape(activation: Elementwise, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the leading axis of `shape` if parameter `name` is a vector of coefficients, and otherwise `()`."""
    return shape[:1] if name in activation.operation.vectors else ()


def _compute_gain(activation: Elementwise) -> float:
    """Return the gain at the median of each per-unit parameter, or 1 if that is not positive and finite."""
    medians = {}
    for name, value in activation.presets.items():
        if np.ndim(value):
            vector_shape = _get_vector_shape(activation, name, np.shape(value))
            per_unit_values = np.reshape(value, (*vector_shape, -1))
            medians[name] = np.quantile(per_unit_values, 0.5, axis=-1, method="lower")
    if medians:
        activation = activation.bind(**medians)
    gain = activation.properties.gain
    return gain if 0 < gain < math.inf else 1.0
