"""The `python -m proof` command: measure the errors, print them, and update the tables of docs/accuracy.md."""

from enum import StrEnum
from typing import Annotated

import numpy as np
import typer

from proof import docs_tables, samples
from proof.catalog import CATALOG
from proof.measurement import measure_on_all_targets, start_target_processes
from proof.reference import ORDERS
from proof.targets import REFERENCES
from proof.ulps import DTYPES, MaxError, get_ulp_bound

FunctionName = StrEnum("FunctionName", {name: name for name in REFERENCES})
ORDER_NAMES = ("value", "first derivative", "second derivative")


def measure_baselines(name: str) -> list[float | None]:
    """Return the other libraries' maximum float32 errors, with None where a library lacks the function.

    The inputs are finite and normal. They exclude the kinks, where the derivative is a matter of convention.
    """
    from proof.baselines import BASELINES  # takes seconds to import

    reference = REFERENCES[name]
    x = samples.sample_random_inputs(reference, DTYPES["float32"], 2**18, np.random.default_rng(0))
    x = x[np.isfinite(x)]
    is_kink = np.isclose(x[:, None], reference.kinks, rtol=1e-6, atol=0).any(axis=1)
    x = x[~is_kink & (abs(x) >= np.finfo(np.float32).smallest_normal)]
    errors: list[float | None] = []
    for build_functions, order_count in BASELINES:
        if functions := build_functions(name):
            errors += [error.ulps for error in samples.measure_max_errors(reference, functions, x)]
        else:
            errors += [None] * order_count
    return errors


def report_errors(name: str, errors_by_dtype: dict[str, list[MaxError]]) -> bool:
    """Print one function's errors, and return whether all are within their bounds."""
    is_within_bounds = True
    for dtype_name, errors in errors_by_dtype.items():
        cells = (f"{error.ulps:5.2f} at {error.x:<+24.17g}" for error in errors)
        typer.echo(f"{name:<15} {dtype_name:<9} {' '.join(cells)}".rstrip())
        for order in ORDERS:
            bound = get_ulp_bound(DTYPES[dtype_name], order)
            if errors[order].ulps > bound:
                typer.secho(f"{name}: the error of the {dtype_name} {ORDER_NAMES[order]} exceeds {bound} ULP", fg="red")
                is_within_bounds = False
    return is_within_bounds


def update_docs(name: str, errors_by_dtype: dict[str, list[MaxError]]) -> None:
    """Write the function's row in nonlin's table, and measure and write its row in the other libraries' table."""
    cells = [error.ulps for dtype_name in ("float32", "float64") for error in errors_by_dtype[dtype_name]]
    cells += [max(errors_by_dtype[dtype_name]).ulps for dtype_name in ("float16", "bfloat16")]
    docs_tables.write_row("nonlin", name, cells, list(REFERENCES))
    baseline_errors = measure_baselines(name) if name in CATALOG else []
    if any(error is not None for error in baseline_errors):
        docs_tables.write_row("baselines", name, baseline_errors, list(REFERENCES))


def main(
    names: Annotated[
        list[FunctionName] | None, typer.Argument(metavar="[NAME]...", help="Such as gelu or ops.exp. Default: all.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Use small samples, and do not update the docs.")] = False,
) -> None:
    """Measure the maximum errors of the elementwise functions and their first two derivatives, in ULP."""
    processes = start_target_processes()
    is_within_bounds = True
    for name in map(str, names or REFERENCES):
        errors_by_dtype = measure_on_all_targets(processes, name, quick)
        is_within_bounds &= report_errors(name, errors_by_dtype)
        if not quick:
            update_docs(name, errors_by_dtype)
    raise typer.Exit(0 if is_within_bounds else 1)


if __name__ == "__main__":
    typer.run(main)
