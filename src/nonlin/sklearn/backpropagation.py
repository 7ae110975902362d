"""The loss and its gradient on a batch, computed in two phases of native tasks on preallocated buffers.

In the first phase, each thread runs the forward and backward pass on its slice of the examples. In the second, each
thread computes the gradient of its slice of the weights and updates them. In both, the order of every sum is
independent of the thread count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import issparse

from nonlin.array_types import FloatArray
from nonlin.backends.cpu.matmul import build_gather_task, build_matmul_task
from nonlin.backends.cpu.task_lists import BoundJob, build_task_list_runner
from nonlin.backends.cpu.threads import get_num_threads
from nonlin.sklearn import kernels
from nonlin.sklearn.data import IndexArray, TrainingData
from nonlin.sklearn.losses import OUTPUT_LOSSES
from nonlin.sklearn.network import Network, get_learned_parameter_names

CACHE_LINE_BYTES = 64
MIN_MULTIPLICATIONS_PER_THREAD = 200_000
MIN_ROWS_PER_THREAD = 24  # A kernel could sum a shorter slice in a different order.
MATMUL_TILE_ROWS = 6  # The matmul kernel computes this many rows at once.

type StepCallback = Callable[[Batch], None]

STEP_CALLBACKS: list[Callable[[], StepCallback | None]] = []
"""Factories that each new `Batch` calls. Any callback that one returns runs in every step, before the update."""


class TrainableNetwork:
    """A copy of a network whose arrays are views of one `parameters` vector, with a matching `gradient` vector."""

    def __init__(self, network: Network, out_activation: str) -> None:
        self.output_loss = OUTPUT_LOSSES[out_activation]
        self.report_scale = self.output_loss.get_report_scale(len(network.intercepts[-1]))
        self.parameters = network.flatten()
        self.gradient = np.zeros_like(self.parameters)
        self.network = network.unflatten(self.parameters)
        self.network_gradient = network.unflatten(self.gradient)
        # The coefficients come first in the vectors, and only they have an L2 penalty.
        self.coef_count = sum(coef.size for coef in network.coefs)


class UpdateTaskBuilder(Protocol):
    """Builds the tasks that update the parameters once their gradient is computed."""

    def build_coef_update(self, layer_index: int, rows: slice) -> BoundJob: ...

    def build_unpenalized_update(self) -> BoundJob: ...


class _LayerBuffers(NamedTuple):
    """One layer's buffers, with one row per example."""

    inputs: FloatArray
    product: FloatArray  # inputs @ coef
    delta: FloatArray  # the gradient with respect to `product`
    parameter_deltas: list[FloatArray]  # each element's contribution to the gradient of each learned parameter
    dropout_noise: FloatArray | None

    def slice_rows(self, rows: slice) -> _LayerBuffers:
        return _LayerBuffers(
            self.inputs[rows],
            self.product[rows],
            self.delta[rows],
            [delta[rows] for delta in self.parameter_deltas],
            None if self.dropout_noise is None else self.dropout_noise[rows],
        )


class Batch:
    """Computes `model.gradient` on any `size` rows of `data`, and updates the model if there is an `optimizer`."""

    def __init__(
        self,
        model: TrainableNetwork,
        data: TrainingData,
        size: int,
        dropout: float = 0.0,
        optimizer: UpdateTaskBuilder | None = None,
    ) -> None:
        self.model = model
        self.data = data
        self.size = size
        self.dropout = dropout
        self.total_weight = float(size)
        self.indices = np.zeros(size, np.int64)
        self.layers = [self._allocate_layer(index) for index in range(len(model.network.coefs))]
        self._is_sparse = issparse(data.X)
        self._skips_zeros = not self._is_sparse and _is_mostly_zeros(data.X)
        self._targets = self._allocate_buffer(data.targets.shape[1])
        self._example_losses = self._allocate_buffer(1)
        self._normalized_weights = np.full_like(self._example_losses, 1 / size)
        self._loss = np.zeros((1, 1), model.parameters.dtype)

        max_threads = size * model.coef_count // MIN_MULTIPLICATIONS_PER_THREAD
        thread_count = max(1, min(get_num_threads(), max_threads))
        example_tasks = [list(self._build_forward_backward_tasks(rows)) for rows in partition_rows(size, thread_count)]
        self._run_example_phase = build_task_list_runner(example_tasks)
        self._run_weight_phase = build_task_list_runner(self._build_weight_tasks(thread_count, optimizer))

        callbacks = [create_callback() for create_callback in tuple(STEP_CALLBACKS)]
        self._callbacks = [callback for callback in callbacks if callback is not None]

    def load(self, indices: IndexArray, rng: np.random.Generator | None = None) -> None:
        """Select the rows of the next `run`, and draw its dropout noise from `rng`."""
        self.indices[:] = indices
        if self.data.sample_weight is not None:
            sample_weight = self.data.sample_weight[indices]
            self.total_weight = float(sample_weight.sum())
            np.divide(sample_weight, self.total_weight, out=self._normalized_weights[:, 0])
        if self.dropout and rng:
            for layer in self.layers[:-1]:
                rng.random(dtype=layer.product.dtype, out=layer.dropout_noise)

    def run(self) -> float:
        """Return the loss, summed over outputs and averaged over examples. Neither it nor the gradient is penalized."""
        if self._is_sparse:
            # The native matmul is dense, so SciPy computes both products of the first layer.
            X = self.data.X[self.indices]
            first_layer = self.layers[0]
            first_layer.product[:] = X @ self.model.network.coefs[0]
            self._run_example_phase()
            self.model.network_gradient.coefs[0][:] = X.T @ first_layer.delta
        else:
            self._run_example_phase()
        for callback in self._callbacks:
            callback(self)
        self._run_weight_phase()
        return self._loss.item()

    def _allocate_buffer(self, width: int) -> FloatArray:
        """Return zeros of shape (size, width), aligned to a cache line.

        The stride of wide rows is an odd number of cache lines, so that a column maps to many cache sets.
        """
        dtype = self.model.parameters.dtype
        line_elements = CACHE_LINE_BYTES // dtype.itemsize
        stride = width
        if width >= 4 * line_elements:
            line_count = -(-width // line_elements)
            stride = (line_count | 1) * line_elements
        memory = np.zeros(self.size * stride + line_elements, dtype)
        start = -memory.ctypes.data % CACHE_LINE_BYTES // dtype.itemsize
        return memory[start : start + self.size * stride].reshape(self.size, stride)[:, :width]

    def _allocate_layer(self, index: int) -> _LayerBuffers:
        network = self.model.network
        fan_in, fan_out = network.coefs[index].shape
        is_hidden = index < len(network.activations)
        learned_names = get_learned_parameter_names(network.activations[index]) if is_hidden else ()
        has_sparse_inputs = index == 0 and issparse(self.data.X)
        return _LayerBuffers(
            inputs=self._allocate_buffer(0 if has_sparse_inputs else fan_in),
            product=self._allocate_buffer(fan_out),
            delta=self._allocate_buffer(fan_out),
            parameter_deltas=[self._allocate_buffer(fan_out) for _ in learned_names],
            dropout_noise=np.zeros((self.size, fan_out), network.dtype) if is_hidden and self.dropout else None,
        )

    def _build_forward_backward_tasks(self, rows: slice) -> Iterator[BoundJob]:
        """Yield one thread's tasks of the first phase, which fill every layer's buffers for `rows`."""
        coefs, intercepts, activations = self.model.network
        layers = [layer.slice_rows(rows) for layer in self.layers]
        yield build_gather_task(self.data.targets, self.indices[rows], self._targets[rows])
        if not self._is_sparse:
            yield build_gather_task(self.data.X, self.indices[rows], layers[0].inputs)
            yield build_matmul_task(layers[0].inputs, coefs[0], layers[0].product, self._skips_zeros)

        backward_tasks = []  # in reverse order of execution
        for index, (layer, next_layer) in enumerate(pairwise(layers)):
            activation = activations[index]
            next_coef = coefs[index + 1]
            programs = kernels.get_hidden_layer_programs(activation, has_dropout=bool(self.dropout))
            operands = [layer.product, intercepts[index], *kernels.flatten_bound_parameters(activation).values()]
            if layer.dropout_noise is not None:
                operands += [layer.dropout_noise, self.dropout]
            yield programs.forward(*operands, next_layer.inputs)
            yield build_matmul_task(next_layer.inputs, next_coef, next_layer.product)
            # `delta` first receives the gradient of the activation's output, which `backward` overwrites in place.
            backward_tasks.append(programs.backward(*operands, layer.delta, layer.delta, *layer.parameter_deltas))
            backward_tasks.append(build_matmul_task(next_layer.delta, next_coef.T, layer.delta))

        loss_program = kernels.build_loss_program(self.model.output_loss)
        loss_inputs = (layers[-1].product, intercepts[-1], self._targets[rows], self._normalized_weights[rows])
        yield loss_program(*loss_inputs, self._example_losses[rows], layers[-1].delta)
        yield from reversed(backward_tasks)

    def _build_weight_tasks(self, thread_count: int, optimizer: UpdateTaskBuilder | None) -> list[list[BoundJob]]:
        """Return each thread's tasks of the second phase."""
        task_lists: list[list[BoundJob]] = [[] for _ in range(thread_count)]
        for index, layer in enumerate(self.layers):
            coef_gradient = self.model.network_gradient.coefs[index]
            has_sparse_inputs = index == 0 and self._is_sparse
            skips_zeros = index == 0 and self._skips_zeros
            for tasks, rows in zip(task_lists, partition_rows(len(coef_gradient), thread_count), strict=False):
                if not has_sparse_inputs:
                    tasks.append(build_matmul_task(layer.inputs.T[rows], layer.delta, coef_gradient[rows], skips_zeros))
                if optimizer is not None:
                    tasks.append(optimizer.build_coef_update(index, rows))
        task_lists[0].extend(self._build_column_sum_tasks())
        if optimizer is not None:
            task_lists[0].append(optimizer.build_unpenalized_update())
        return task_lists

    def _build_column_sum_tasks(self) -> Iterator[BoundJob]:
        """Yield the sums over examples: the loss, and the gradients of the intercepts and the learned parameters."""
        gradient = self.model.network_gradient
        ones = np.ones((1, self.size), self._loss.dtype)
        yield build_matmul_task(ones, self._example_losses, self._loss)
        for layer, intercept_gradient in zip(self.layers, gradient.intercepts, strict=True):
            yield build_matmul_task(ones, layer.delta, intercept_gradient[None])
        for layer, activation in zip(self.layers, gradient.activations, strict=False):
            for delta, name in zip(layer.parameter_deltas, get_learned_parameter_names(activation), strict=True):
                yield build_matmul_task(ones, delta, activation.parameters[name][None])


def partition_rows(row_count: int, thread_count: int) -> list[slice]:
    """Split `range(row_count)` into at most `thread_count` slices, each starting at a matmul tile boundary."""
    slice_count = max(1, min(thread_count, row_count // MIN_ROWS_PER_THREAD))
    starts = [MATMUL_TILE_ROWS * round(i * row_count / slice_count / MATMUL_TILE_ROWS) for i in range(slice_count)]
    return [slice(start, stop) for start, stop in pairwise([*starts, row_count])]


def _is_mostly_zeros(X: FloatArray) -> bool:
    """Return whether over two thirds of the elements are zero, estimated from at most 16 rows."""
    sample = X[:: 1 + len(X) // 16]
    return 3 * int(np.count_nonzero(sample)) < sample.size
