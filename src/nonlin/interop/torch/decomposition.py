"""A `KernelSpec` decomposed into PyTorch operators, for tracers, tensor subclasses and devices without kernels."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from nonlin.array_types import Runner
from nonlin.backends.evaluator import Evaluator
from nonlin.interop.torch import private_api
from nonlin.interop.torch.dtypes import get_widest_float
from nonlin.interop.torch.namespace import TorchNamespace
from nonlin.ir.graph import Expr, walk
from nonlin.ir.opcodes import Op
from nonlin.ir.reduction_schedule import MAX_ITERATIONS, ReductionLoop
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.output_reduction import build_reducing_runner

_clone_contiguous = partial(torch.clone, memory_format=torch.contiguous_format)


def build_runner(spec: KernelSpec) -> Runner[Tensor]:
    return build_reducing_runner(spec, lambda part: lambda *operands: _TorchEvaluator(part, operands).run())


class _TorchEvaluator(Evaluator[Tensor]):
    def __init__(self, spec: KernelSpec, operands: Sequence[Tensor | float]) -> None:
        self.device = next(x.device for x in operands if isinstance(x, Tensor))
        super().__init__(TorchNamespace(self.device), get_widest_float(self.device), spec, operands)

    def make_constant(self, value: float) -> Tensor:
        if type(value) is float:  # and not a symbolic size
            value = self.precision.round(value)
        return torch.full((), value, dtype=self.working_dtype, device=self.device)

    def make_position_array(self) -> Tensor:
        positions = super().make_position_array()
        for operand in self.operands:
            # DTensor operations require every tensor operand to be a DTensor. Importing that class would be slow.
            if hasattr(operand, "device_mesh") and hasattr(operand, "from_local"):
                return operand.from_local(positions, operand.device_mesh, run_check=False)
        return positions

    def apply_operation(self, op: Op, args: Sequence[Tensor]) -> Tensor:
        if op == Op.EXPM1 and torch.onnx.is_in_onnx_export():  # ONNX has no expm1, and exp(x) - 1 cancels near 0.
            (x,) = args
            return torch.tanh(0.5 * x) * (torch.exp(x) + 1)
        if op == Op.NE and any(hasattr(arg, "device_mesh") for arg in args):  # PyTorch 2.11's DTensor lacks `ne`
            return ~(args[0] == args[1])
        return super().apply_operation(op, args)

    def run_while_loop(
        self, step: Callable[[list[Tensor]], tuple[list[Tensor], Tensor]], state: list[Tensor]
    ) -> list[Tensor]:
        if private_api.is_jit_tracing():  # The trace would fix the iteration count of the example input.
            raise RuntimeError(
                "torch.jit.trace cannot record the data-dependent loop of a sparse map; use torch.export"
            )
        if state[0].is_meta or private_api.is_fake_tensor(state[0]):  # There are no values; one step gives the shapes.
            state, _ = step(state)
            return state
        return super().run_while_loop(step, state)

    def run_reduction_loop(self, loop: ReductionLoop, values: dict[Expr, Tensor]) -> None:
        if get_proxy_mode() is None:
            super().run_reduction_loop(loop, values)
        else:
            self._record_while_loop(loop, values)

    def _record_while_loop(self, loop: ReductionLoop, values: dict[Expr, Tensor]) -> None:
        """Record `loop` as one `while_loop` operator, whose body must receive every tensor that it reads."""
        terms = [term for _, term in loop.reduction_pass.reductions.values()]
        roots = [*terms, *loop.update.values(), loop.continue_condition]
        captured = [expr for expr in walk(roots, stop=values) if expr in values and expr.op != Op.CONST]

        def should_continue(iteration: Tensor, has_active_rows: Tensor, *_: Tensor) -> Tensor:
            return has_active_rows & (iteration < MAX_ITERATIONS)

        def run_iteration(iteration: Tensor, _: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            evaluator = copy.copy(self)
            evaluator.shape = tensors[-1].shape
            loop_values = dict(zip([*loop.start, *captured], tensors[:-1], strict=True))
            evaluator.run_reduction_pass(loop.reduction_pass, loop_values)
            updates = [loop.update[variable] for variable in loop.start]
            *state, is_active = evaluator.evaluate([*updates, loop.continue_condition], loop_values)
            return iteration + 1, is_active.any(), *map(_clone_contiguous, state)

        state_shape = self.spec.broadcast_spec.reduce_axes(self.axes).resolve_shape(self.shape)
        state = [_clone_contiguous(x.expand(state_shape)) for x in self.evaluate(loop.start.values(), values)]
        shape_carrier = torch.empty((), device=self.device).expand(self.shape)  # passes symbolic sizes to the body
        additional_inputs = (*(values[expr].detach() for expr in captured), shape_carrier)
        iteration = torch.full((), 0, device=self.device)
        has_active_rows = torch.full((), True, device=self.device)
        _, _, *state = torch.ops.higher_order.while_loop(
            should_continue, run_iteration, (iteration, has_active_rows, *state), additional_inputs
        )
        values.update(zip(loop.start, state, strict=True))
