"""Labels, names and bytes from a user's table are never dropped without a note, and control codes are escaped."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import nonlin as nl
from nonlin.diagnostics import Finding, Layer, Report
from nonlin.tabular.tables import read_dataset
from tests.tabular.sample_files import write_labels

NETWORK_PARAMS = {"max_iter": 2, "hidden_layer_sizes": (2,)}
OPTIONS = ("--activations", "relu", "--cv", 2, "--max-iter", 2, "--hidden", 2)
CONTROL_TEXT = "\x1b]0;title\x07\x9b2J\x08\u202e"
ESCAPED_TEXT = r"\x1b]0;title\x07\x9b2J\x08\u202e"
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_command_reports_missing_labels_with_json_and_keeps_them_on_request(run_command, tmp_path):
    write_labels(tmp_path / "table", ["NA", "EU", "AS"])
    arguments = ("compare", tmp_path / "table", "--target", "y", *OPTIONS)
    assert "'NA', in 6 rows, as missing" in run_command(*arguments, "--json").stderr
    assert "3 classes, from 18 rows" in run_command(*arguments, "--keep-na-labels").stdout


@pytest.mark.parametrize("dtype", [pa.binary(), pa.binary(2), pa.dictionary(pa.int8(), pa.binary())], ids=str)
def test_binary_columns_are_categories(dtype, tmp_path):
    digests = pa.array([b"\xff\x00", b"\xfe\x00", b"ok", None] * 5, dtype)
    parquet.write_table(pa.table({"digest": digests, "y": [b"\xff", b"\xfe"] * 10}), tmp_path / "table")
    features, target, _ = read_dataset(tmp_path / "table", "y", [])
    model = nl.train(features, target, "relu", verbose=False, **NETWORK_PARAMS)
    assert len(np.unique(model[:-1].transform(features), axis=0)) == 4
    assert set(model.classes_) == {b"\xff", b"\xfe"}


def assert_escaped(text):
    assert ESCAPED_TEXT in text
    assert text.replace("\n", "").isprintable()


@pytest.fixture
def table():
    labels = ["p", "q"] * 10 + [CONTROL_TEXT]
    return pd.DataFrame({f"x{CONTROL_TEXT}": np.linspace(0, 1, 21), f"empty{CONTROL_TEXT}": np.nan, "y": labels})


def test_compare_train_and_predict_escape_control_codes(table, capsys):
    features = table.drop(columns="y")
    nl.compare(features, table["y"], ["relu"], cv=2, **NETWORK_PARAMS)
    assert_escaped(capsys.readouterr().err)
    model = nl.train(features, table["y"], "relu", **NETWORK_PARAMS)
    assert_escaped(capsys.readouterr().err)
    with pytest.raises(ValueError, match="lacks columns") as error_info:
        model.predict(table[["y"]])
    assert_escaped(str(error_info.value))


def test_command_escapes_control_codes_in_file_names(run_command, tmp_path):
    assert_escaped(run_command("compare", tmp_path / CONTROL_TEXT, "--target", "y").stderr)


def test_report_escapes_control_codes():
    layer = Layer(CONTROL_TEXT, "relu", 4, 1.0, 0.0, 0.0, 0.0)
    finding = Finding("dead", 0, 1.0, "error", CONTROL_TEXT, CONTROL_TEXT)
    assert_escaped(repr(Report([layer], [finding], [CONTROL_TEXT], 10)))
