"""Calls with a tensor operand: `__torch_function__` overrides, nested tensors, autocast and the array adapter."""

import logging
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nonlin.array_types import Runner
from nonlin.interop.torch import aten_fallbacks, dispatch_state, private_api
from nonlin.interop.torch.autograd import apply_in_plain_eager_mode
from nonlin.interop.torch.devices import FORCE_TRITON_VARIABLE, has_kernels
from nonlin.interop.torch.dtypes import NUMPY_DTYPES, get_widest_float
from nonlin.interop.torch.kernels import load_cpu_backend
from nonlin.interop.torch.namespace import TorchNamespace
from nonlin.interop.torch.tensor_kernel import TensorKernel
from nonlin.kernels import dtypes
from nonlin.kernels.dtypes import DType
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.operand_spec import OperandSpec
from nonlin.operations.array_adapter import ArrayAdapter
from nonlin.operations.calls import Call, CallResult, CallRunner
from nonlin.operations.operation import Operation
from nonlin.operations.prepared_calls import run_on_adapter

logger = logging.getLogger(__name__)

# The elementwise functions whose PyTorch counterparts autocast runs in float32 on an accelerator.
_FLOAT32_AUTOCAST_NAMES = ("softplus", "thresholded_softplus", "exponential", "relu_squared")
_UNSUPPORTED_DTYPE = np.dtype("V1")


@dataclass(frozen=True, kw_only=True)
class TorchAdapter(ArrayAdapter[Tensor]):
    xp = property(lambda self: TorchNamespace(self.device))
    device: torch.device
    has_float64_input: bool  # if so, lists of Python floats are converted to float64 too
    is_plain_eager: bool  # plain tensors in plain eager mode, so that a runner need not check the mode again
    needs_grad: bool
    is_autocasting: bool
    promotes_to_float32: bool
    forces_triton: bool

    def asarray(self, value: object) -> Tensor | NDArray[np.generic]:
        if isinstance(value, Tensor):
            if value.layout is not torch.strided:
                raise TypeError(f"its layout is {value.layout}, and only dense tensors are supported")
            return self._move_to_device(value)
        array = np.asarray(value)
        if dtypes.get_kind(array.dtype) not in "fiub":
            return array
        dtype = None
        numpy_dtype = array.dtype.newbyteorder("=")
        if array.dtype.kind == "V":  # PyTorch cannot read a NumPy array of bfloat16.
            dtype = torch.bfloat16
            numpy_dtype = dtypes.FLOAT32
        elif array.dtype.kind == "f" and not isinstance(value, np.ndarray):
            dtype = torch.float64 if self.has_float64_input else torch.get_default_dtype()
        return self._move_to_device(torch.as_tensor(array.astype(numpy_dtype, order="C"), dtype=dtype, device="cpu"))

    def _move_to_device(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        if not tensor.is_cpu:
            raise ValueError(f"it is on {tensor.device}, but the input is on {self.device}")
        if self.is_plain_eager and not (tensor.ndim or tensor.requires_grad):  # A CUDA graph cannot capture a copy.
            return torch.full((), tensor.item(), dtype=tensor.dtype, device=self.device)
        # Pageable memory is staged before `to` returns, so the caller may overwrite it. Pinned memory is not.
        return tensor.to(self.device, non_blocking=not tensor.is_pinned())

    unstack = staticmethod(torch.unbind)  # type: ignore[assignment]

    def get_dtype(self, array: Tensor | NDArray[np.generic]) -> DType:
        return array.dtype if isinstance(array, np.ndarray) else NUMPY_DTYPES.get(array.dtype, _UNSUPPORTED_DTYPE)

    def supports_native_cache(self) -> bool:
        if not self.is_plain_eager or self.device.type not in ("cpu", "cuda"):
            return False
        load_cpu_backend()  # The dispatch cache is native code, which must know the tensor classes.
        return True

    def can_check(self, names: Collection[str]) -> bool:
        return self.is_readable

    def affects_result_dtype(self, role: str, dtype: DType) -> bool:
        """Under autocast, parameters stay in float32 and must not promote the input."""
        if role == "data":
            return True
        can_promote = role == "label" or (role == "parameter" and not self.is_autocasting)
        return can_promote and dtypes.get_kind(dtype) == "f"

    def get_result_dtype(self, operands: Iterable[tuple[str, OperandSpec]]) -> DType:
        dtype = super().get_result_dtype(operands)
        return dtypes.promote(dtype, dtypes.FLOAT32) if self.promotes_to_float32 else dtype

    def build_runner(self, spec: KernelSpec, has_out: bool) -> Runner[Tensor]:
        is_validation = not spec.outputs[0].is_result
        kernel = TensorKernel(spec, self.device, self.forces_triton and not is_validation)
        if has_out:
            return kernel.apply_with_out
        if is_validation or (self.is_plain_eager and not self.needs_grad):
            return kernel.run_direct
        return partial(apply_in_plain_eager_mode, kernel) if self.is_plain_eager else kernel.apply


def apply(call: Call, run: CallRunner) -> CallResult:
    operands = tuple(call.operands.values())
    if not has_torch_function(operands):
        return run_on_tensors(call)
    assert call.activation is not None
    # An override sees one call, of the activation or of its method.
    function = call.activation if call.method == "value" else getattr(call.activation, call.method)
    keywords = call.operands | call.options
    if call.out is not None:
        keywords["out"] = call.out
    inputs = [keywords.pop(name) for name in call.operation.data]
    return CallResult(handle_torch_function(function, operands, *inputs, **keywords))


def run_on_tensors(call: Call) -> CallResult:
    """Run `call` without regard to `__torch_function__`."""
    tensors = [x for x in (*call.operands.values(), call.out) if isinstance(x, Tensor)]
    if tensors[0].is_nested:
        return CallResult(_run_on_nested_tensor(call, tensors[0]))
    device = tensors[0].device
    is_autocasting = dispatch_state.is_autocasting(device.type)
    promotes_to_float32 = is_autocasting and _is_autocast_to_float32(call.operation, device)

    fallback_reason = _find_fallback_reason(tensors, device)
    if fallback_reason and (result := aten_fallbacks.try_aten_operator(call)) is not None:
        logger.debug("using ATen operators for %s: %s", call.operation.name, fallback_reason)
        if promotes_to_float32 and call.out is None:
            result = result.to(torch.promote_types(result.dtype, torch.float32))
        return CallResult(result)

    has_plain_tensors = all(type(x) in dispatch_state.PLAIN_TENSOR_TYPES for x in tensors)
    is_readable = (
        has_plain_tensors
        and device.type == "cpu"
        and not (dispatch_state.is_transforming() or dispatch_state.is_recording())
    )
    adapter = TorchAdapter(
        default_float=NUMPY_DTYPES[torch.get_default_dtype()],
        widest_float=get_widest_float(device),
        is_readable=is_readable,
        device=device,
        has_float64_input=tensors[0].dtype is torch.float64,
        is_plain_eager=has_plain_tensors and dispatch_state.is_plain_eager_mode(),
        needs_grad=torch.is_grad_enabled() and any(x.requires_grad for x in tensors),
        is_autocasting=is_autocasting,
        promotes_to_float32=promotes_to_float32,
        forces_triton=os.environ.get(FORCE_TRITON_VARIABLE, "").startswith("1"),
    )
    return run_on_adapter(adapter, call)


def _is_autocast_to_float32(operation: Operation, device: torch.device) -> bool:
    """Return whether autocast runs PyTorch's counterpart of `operation` in float32 on `device`."""
    if operation.kind == "loss":
        return True
    return device.type != "cpu" and (operation.kind == "rowwise" or operation.name in _FLOAT32_AUTOCAST_NAMES)


def _find_fallback_reason(tensors: Sequence[Tensor], device: torch.device) -> str | None:
    """Return why nonlin's kernels cannot be used, or None if they can."""
    for tensor in tensors:
        if type(tensor) not in dispatch_state.STANDARD_TENSOR_TYPES:
            return f"an operand has the tensor subclass {type(tensor).__name__}"
    if not has_kernels(device):
        return f"there are no kernels for device {device}"
    if dispatch_state.needs_portable_graph():
        return "the recorded graph must run without nonlin"
    return None


def _run_on_nested_tensor(call: Call, x: Tensor) -> Tensor:
    """`nn.TransformerEncoder` packs padded batches into nested tensors for inference."""
    is_in_place = call.out is x
    if call.operation.kind != "elementwise" or call.method != "value" or not (call.out is None or is_in_place):
        raise TypeError(
            "a nested tensor is supported only by the value of an elementwise activation, with out=None or out=x; "
            "call .unbind() on it first"
        )

    def run_on_dense(values: Tensor) -> Tensor:
        return run_on_tensors(call.with_operands(x=values)._replace(out=values if is_in_place else None)).value

    if x.layout is torch.jagged:
        layout = private_api.get_jagged_layout(x)
        result = torch.nested.nested_tensor_from_jagged(run_on_dense(x.values()), *layout)
    else:
        result = torch.nested.as_nested_tensor([run_on_dense(component) for component in x.unbind()])
    return x if is_in_place else result
