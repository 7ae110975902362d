"""The entry point under `torch.compile`. Dynamo records a call as one node, and AOTAutograd traces through the node.

A node can hold only tensors and plain values, so it refers to the operation by token. Importing this imports Dynamo.
"""

import torch

from nonlin.interop.torch.tensors import run_on_tensors
from nonlin.operations.calls import Call, CallRunner
from nonlin.operations.operation import OPERATIONS_BY_TOKEN


def apply(call: Call, run: CallRunner) -> object:
    if not any(isinstance(operand, torch.Tensor) for operand in call.operands.values()):
        return torch.compiler.disable(run)(call).value
    return call_nonlin(call.operation.token, call.method, call.operands, call.options, call.out)


@torch.compiler.allow_in_graph
def call_nonlin(
    token: str, method: str, operands: dict[str, object], options: dict[str, object], out: torch.Tensor | None
) -> object:
    specialized = {
        name: float(operand) if isinstance(operand, torch.SymFloat | torch.SymInt) else operand
        for name, operand in operands.items()
    }
    return run_on_tensors(Call(OPERATIONS_BY_TOKEN[token], method, specialized, dict(options), out)).value
