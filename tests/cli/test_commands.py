"""The subcommands of `nonlin`, and the one-line errors for invalid input."""

import json
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import nonlin as nl
from nonlin.cli.cv_splits import split_by_time
from tests.tabular.sample_files import WRITERS, make_csv_writer, make_houses


def test_list_and_show_cover_the_catalog(run_command):
    listing = run_command("list").stdout
    for name in nl.catalog():
        assert f"\n{name} " in listing
    for name in ("gelu", "swiglu", "softmax", "mse"):
        description = run_command("show", name.upper()).stdout
        assert all(heading in description for heading in (name, "Formula", "Use", "Drawbacks"))
    assert all(text in run_command("show", "sigmoid").stdout for text in ("0 to 1", nl.sigmoid.derivative_formula))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("relu 1 2 -3", [[1, 2, 0]]),
        ("tanh -1e-3 -.5 -inf", [[math.tanh(-1e-3), math.tanh(-0.5), -1]]),
        ("leaky_relu(negative_slope=0.2) -3 --derivative 4", [[0.2, 1]]),
        ("softmax -1 -1 --jacobian", [[0.25, -0.25], [-0.25, 0.25]]),
        ("reglu 2 -3 --jacobian", [[-3, 2]]),
        ("reglu 2 -1 5 7", [[10, 0]]),
    ],
)
def test_eval_prints_values_derivatives_and_jacobians(arguments, expected, run_command):
    lines = run_command("eval", *arguments.split()).stdout.splitlines()
    np.testing.assert_allclose(np.loadtxt(lines, ndmin=2), expected, rtol=1e-15)


def test_plot_writes_png_file(run_command, tmp_path):
    assert run_command("plot", "relu", "gelu", "--range", -2, 9, "-o", tmp_path / "shapes.png").exit_code == 0
    assert (tmp_path / "shapes.png").read_bytes().startswith(b"\x89PNG")


def test_compare_defaults_to_digits_and_prints_only_json(run_command):
    result = run_command("compare", "--activations", "hardtanh(min_val=-2, max_val=2)", "--cv", 2, "--json")
    records = sorted(json.loads(result.stdout), key=lambda record: record["activation"])
    network = records[0]
    assert len(records) == 3
    assert result.stderr == ""
    assert list(network) == ["activation", "score", "std", "tied_with_best", "fit_seconds"]
    assert network["score"] > 0.95


@pytest.mark.parametrize("variant", ["combined variants", "excel", "parquet"])
def test_file_variant_gives_the_same_scores_as_plain_csv(variant, tmp_path, run_command):
    def compute_scores(write_table, path):
        write_table(make_houses(), path)
        result = run_command("compare", path, "--target", "Qualität", "--activations", "relu", "--cv", 2, "--json")
        return [(record["activation"], record["score"], record["std"]) for record in json.loads(result.stdout)]

    expected = compute_scores(make_csv_writer(), tmp_path / "plain.csv")
    assert compute_scores(WRITERS[variant], tmp_path / "variant") == expected


@pytest.fixture
def visits_path(tmp_path):
    """Six rows per patient. The features identify the patient, but do not predict the class of other patients."""
    rng = np.random.default_rng(0)
    patient = rng.permutation(240) // 6
    features = rng.normal(size=(40, 12)).round(2)
    classes = np.arange(40) % 2
    table = pd.DataFrame(features[patient]).add_prefix("m").assign(patient=patient, ill=classes[patient])
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(patient, "D")
    table.to_csv(tmp_path / "visits.csv", index=False)
    return tmp_path / "visits.csv"


def test_group_and_time_order_prevent_leakage(visits_path, run_command):
    def compute_score(*options):
        result = run_command(
            "compare", visits_path, "--target", "ill", "--activations", "relu", "--cv", 3, "--json", *options
        )
        return next(record["score"] for record in json.loads(result.stdout) if record["activation"] == "relu")

    assert compute_score() > 0.9
    assert compute_score("--group", "Patient") < 0.75
    assert compute_score("--time-order", "day") < 0.75


def test_time_splits_test_on_strictly_later_timestamps():
    X = pd.DataFrame({"t": np.random.default_rng(0).integers(9, size=50), "x": range(50)})
    sorted_X, y, splits = split_by_time(X, X["x"], "t", 3, ["T"])
    assert list(sorted_X) == ["x"]
    assert sorted_X["x"].equals(y)
    assert len(splits) == 3
    times = X["t"][y].to_numpy()
    assert all(times[train].max() < times[test].min() for train, test in splits)


def test_compare_prints_notes_then_scores_then_recommendation(visits_path, run_command):
    options = "--activations", "relu", "--hidden", "8, 4", "--max-iter", 2, "--sample", 100
    output = run_command("compare", visits_path, "--target", "ill", *options).stdout
    expected_phrases = (
        "from 240 rows",
        "sample of 100 of the 240 rows",
        "tied with best",
        "Did not converge in 2 epochs",
    )
    assert sorted(expected_phrases, key=output.index) == list(expected_phrases)
    assert output.endswith("more epochs may change this.\n")
    result = run_command("compare", visits_path, "--target", "ill", "--json", *options)
    assert len(json.loads(result.stdout)) == 3
    assert "sample of 100 of the 240 rows" in result.stderr
    assert "Did not converge in 2 epochs" in result.stderr


TABLE_FILES = {
    "valid.csv": b"x,y\n" + b"1.5,a\n2.5,b\n" * 9,
    "one-class.csv": b"x,y\n" + b"1.5,a\n2.5,a\n" * 9,
    "empty.csv": b"",
    "header.csv": b"x,y\n",
    "ragged.csv": b"x,y\n" + b"1,a\n" * 9 + b"1,5,b\n",
    "quote.csv": b"x,y\n" + b"1,a\n2,b\n" * 9 + b'3,"a\n4,b\n',
    "duplicate.csv": b"y,x,y\n" + b"1,2,1\n" * 9,
}
NON_TABLE_FILES = {
    "prose.txt": b"Dear reader\nThis is a letter\n",
    "image.csv": b"\x89PNG\r\n\x1a\n" + bytes(range(256)),
    "corrupt.xlsx": b"PK\3\4" + bytes(99),
    "corrupt.parquet": b"PAR1" + bytes(99),
}
FILES = TABLE_FILES | NON_TABLE_FILES


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare missing.csv --target y", "missing.csv: No such file"),
        ("compare valid.csv --target z", "no column 'z'; the columns are 'x', 'y'"),
        ("compare valid.csv", "--target"),
        ("compare --target y", "need a table"),
        ("compare valid.csv --target y --activations relu,gleu", "gleu"),
        ("compare valid.csv --target y --report valid.csv", ".html"),
        ("compare valid.csv --target y --report nowhere/page.html", "no directory"),
        ("compare valid.csv --target y --drop x", "no usable feature column"),
        ("compare valid.csv --target y --encoding klingon", "cannot be decoded as klingon"),
        ("compare valid.csv --target y --hidden 64x64", "--hidden must be"),
        ("compare valid.csv --target y --max-iter 0", "--max-iter must be"),
        ("compare valid.csv --target y --sample -1", "--sample must be"),
        ("compare valid.csv --target y --group z", "no column 'z'"),
        ("compare valid.csv --target y --group y", "cannot also be the --group"),
        ("compare valid.csv --target y --group x --time-order x", "mutually exclusive"),
        ("compare valid.csv --target x --time-order y", "holds text"),
        ("compare valid.csv --target y --time-order x", "2 distinct times"),
        ("compare one-class.csv --target y", "single class"),
        ("compare empty.csv --target y", "empty"),
        ("compare header.csv --target y", "empty table"),
        ("compare ragged.csv --target y", "row 11"),
        ("compare quote.csv --target y", "unmatched quote"),
        ("compare duplicate.csv --target y", "more than once"),
        *((f"compare {name} --target y", "not a table") for name in NON_TABLE_FILES),
        ("show [/bold]", "[/bold]"),
        ("eval softmax 1 2 --derivative", "--jacobian"),
        ("eval mse 1 2", "loss"),
        ("eval swiglu 1 2 3", "even"),
        ("plot relu -o shapes.doc", "doc"),
    ],
)
def test_invalid_input_prints_one_error_line_and_changes_no_file(command, message, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    result = run_command(*command.split())
    assert result.exit_code == 1
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert message in result.stderr
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == FILES


def test_base_install_runs_list_show_and_eval():
    script = """
import contextlib, sys
sys.modules.update(dict.fromkeys(["sklearn", "scipy", "pandas", "matplotlib", "jinja2", "torch"]))
from nonlin.cli import main
for command in ["list", "show relu", "eval relu -1 2", "compare"]:
    with contextlib.suppress(SystemExit):
        main(command.split())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("0.0 2.0\n")
    assert result.stderr.count("\n") == 1
    assert "pip install" in result.stderr
