"""The GPU backend: Triton kernels for PyTorch tensors. On CPU tensors, the kernels run in Triton's interpreter."""

from torch import Tensor

from nonlin.array_types import Runner
from nonlin.backends.triton.planner import LaunchPlan
from nonlin.caching import LRUCache
from nonlin.kernels.kernel_spec import KernelSpec
from nonlin.kernels.results import unwrap_single_result


def build_triton_runner(spec: KernelSpec) -> Runner[Tensor]:
    """Return a runner on tensors and Python floats, which never synchronizes. `spec` must have no summed outputs."""
    plans: LRUCache[LaunchPlan] = LRUCache()

    def run(*inputs: Tensor | float) -> Tensor | tuple[Tensor, ...]:
        layout = tuple(
            # `data_ptr() & 15` is the offset from 16-byte alignment. `type` is faster than `isinstance` on a tensor.
            type(x) is float or (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)  # type: ignore[union-attr]
            for x in inputs
        )
        plan = plans.get_or_create(layout, lambda: LaunchPlan(spec, inputs))
        return unwrap_single_result(plan.run(inputs))

    return run
