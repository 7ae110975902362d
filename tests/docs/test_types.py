"""The type stub is current, and gives type checkers the right types."""

import re
import subprocess
import sys

import nonlin as nl
from tools import make_stub

PREAMBLE = """
from typing import Any, assert_type
import numpy as np, torch, nonlin as nl
from numpy.typing import NDArray
x, t = np.ones(3, np.float32), torch.ones(3)
untyped: np.ndarray = x
single: NDArray[np.float32] = x
own = nl.activation(lambda v, a=1.0: a * nl.ops.tanh(v))
@nl.activation(domain=["a > 0"])
def own_gate(gate: Any, up: Any, a: float = 1.0) -> Any: return gate * up
@nl.activation
def own_row(x: Any, a: float = 1.0) -> Any: return x / nl.ops.sum(x)
"""
VALID_LINES = [
    "assert_type(nl.gelu(single), NDArray[np.float32])",
    "assert_type(nl.gelu(t), torch.Tensor)",
    "assert_type(nl.relu([1, 2]), NDArray[np.floating[Any]])",
    "assert_type(nl.relu(np.arange(3, dtype=np.int64)), NDArray[np.floating[Any]])",
    "assert_type(nl.elu(0.5, 2), np.float64)",
    "assert_type(nl.elu.bind(alpha=0.5).vjp(t, t, bias=t), torch.Tensor)",
    "assert_type(nl.softmax(single, axis=(0,), temperature=2, where=single > 0), NDArray[np.float32])",
    "assert_type(nl.swiglu.vjp(t, t, t), tuple[torch.Tensor, torch.Tensor])",
    "assert_type(nl.cross_entropy(t, t, label_smoothing=0.1), torch.Tensor)",
    "assert_type(nl.gated('gelu')(t, t), torch.Tensor)",
    "assert_type(own(t, a=2), torch.Tensor)",
    "d_gate, d_up = own_gate.vjp(t, t, own_gate(t, t))",
    "assert_type(own_row(t, axis=None, where=t > 0), torch.Tensor)",
    "assert_type(nl.softmax(t, dim=1, top_k=None, top_p=0.9, dtype=torch.float32), torch.Tensor)",
    "dx, dw = nl.prelu.vjp(x, x, x, wrt=('x', 'weight'))",
    "nl.activation(lambda v: nl.gelu(v) + 1), nl.get_num_threads(), nl.relu.properties.gain",
]
INVALID_LINES = [
    "nl.reul(x)",
    "nl.elu(x, alpah=0.5)",
    "nl.elu.derivative(x, alpah=0.5)",
    "nl.elu.bind(alpah=0.5)",
    "nl.gelu(x).no_such_method()",
    "nl.gelu(untyped).no_such_method",
    "nl.gelu(t).astype",
    "own(x).no_such_method()",
    "nl.softmax(x, keepdims=True)",
    "nl.swiglu(x)",
]


def test_stub_is_current():
    stub_text = make_stub.STUB.read_text(encoding="utf-8")
    assert stub_text == make_stub.render_stub(), "run tools/make_stub.py"
    assert [name for name in nl.__all__ if not re.search(rf"^{name}:|def {name}\(| as {name}$", stub_text, re.M)] == []


def test_mypy_reports_exactly_the_invalid_lines(tmp_path):
    lines = [*PREAMBLE.splitlines(), *VALID_LINES, *INVALID_LINES]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    report = subprocess.run([sys.executable, "-m", "mypy", program], capture_output=True, text=True).stdout
    error_line_numbers = {int(number) for number in re.findall(r"program\.py:(\d+): error", report)}
    assert [lines[number - 1] for number in sorted(error_line_numbers)] == INVALID_LINES, report
