"""A sequence of function calls that is recorded once and compiled to a Python function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

type Function = Callable[..., Any]  # the steps of one sequence have unrelated signatures


class _Step(NamedTuple):
    """The source fragments of the statement `results = function(arguments)`."""

    results: str
    function: str
    arguments: str


class CallSequence:
    """Straight-line code in which each step calls a function on variables and assigns its results to new ones."""

    def __init__(self) -> None:
        self._namespace: dict[str, Any] = {}  # the globals of the generated function
        self._steps: list[_Step] = []

    def add_variable(self, constant: object = None) -> str:
        """Return a new variable name, bound to `constant` unless it is used as an argument or a result."""
        name = f"v{len(self._namespace)}"
        self._namespace[name] = constant
        return name

    def add_call(self, function: Function, arguments: Sequence[str], result_count: int = 1) -> list[str]:
        """Append a call and return the variables for its results. If `result_count` > 1, it must return a tuple."""
        results = [self.add_variable() for _ in range(result_count)]
        self._steps.append(_Step(", ".join(results), self.add_variable(function), ", ".join(arguments)))
        return results

    def compile_function(self, arguments: Sequence[str], results: str | Sequence[str]) -> Function:
        """Compile the steps to a function of `arguments` that returns one variable, or a tuple for a sequence of them.

        If that function would only forward its arguments to a single call, return the callee itself.
        """
        parameter_list = ", ".join(arguments)
        if isinstance(results, str):
            return_value = results
        elif len(results) == 1:
            return_value = f"{results[0]},"
        else:
            return_value = ", ".join(results)

        first_step = self._steps[0]
        if len(self._steps) == 1 and first_step.arguments == parameter_list and first_step.results == return_value:
            return self._namespace[first_step.function]

        statements = [f"{step.results} = {step.function}({step.arguments})" for step in self._steps]
        source = "\n    ".join([f"def run({parameter_list}):", *statements, f"return {return_value}"])
        exec(compile(source, "<nonlin steps>", "exec"), self._namespace)
        return self._namespace.pop("run")
