"""A sample table, and functions that save it in the formats and layouts that users' files have."""

import numpy as np
import pandas as pd

GERMAN_OPTIONS = {"sep": ";", "decimal": ","}


def make_houses():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": np.arange(60),
            "Größe": rng.normal(0, 2, 60).round(3),
            "Preis €": rng.uniform(500, 9000, 60).round(2),
            "Stadt": rng.choice(["Zürich", "São Paulo", "Bonn, Rhein"], 60),
        }
    )
    table["Qualität"] = np.where(table["Größe"] + rng.normal(size=60) > 0, "schön", "mäßig")
    table.loc[3, "Größe"] = np.nan
    return table


def make_csv_writer(encoding="utf-8", edit=lambda text: text, **options):
    """Return a function that saves a table with `to_csv(**options)`, after applying `edit` to the text."""

    def write_csv(table, path):
        path.write_bytes(edit(table.to_csv(index=False, **options)).encode(encoding))

    return write_csv


def write_labels(path, labels):
    """Write a CSV file whose column "y" repeats `labels` six times."""
    path.write_text("x,y\n" + "".join(f"{index / 2},{label}\n" for index, label in enumerate(labels * 6)))


def write_second_sheet(table, path):
    with pd.ExcelWriter(path, engine="openpyxl") as workbook:
        pd.DataFrame({"notes": range(99)}).to_excel(workbook, sheet_name="About")
        table.to_excel(workbook, sheet_name="Data", index=False, startcol=6)


WRITERS = {
    "semicolons and decimal commas": make_csv_writer(**GERMAN_OPTIONS),
    "quoted decimal commas": make_csv_writer(decimal=","),
    "tabs": make_csv_writer(sep="\t"),
    "windows-1252": make_csv_writer("cp1252"),
    "utf-16": make_csv_writer("utf-16", sep="\t"),
    "byte-order mark": make_csv_writer("utf-8-sig"),
    "crlf": make_csv_writer(lineterminator="\r\n"),
    "blank rows": make_csv_writer(edit=lambda text: "\n" + text.replace("\n", "\n\n  \n,,,,\n", 9)),
    "title": make_csv_writer(edit=lambda text: "Häuser, 2024\n\n" + text),
    "padded title": make_csv_writer(edit=lambda text: "Häuser;;;;\nStand;Mai;;;\n;;;;\n" + text, **GERMAN_OPTIONS),
    "totals": make_csv_writer(edit=lambda text: text + "Total,1,2,,\n"),
    "combined variants": make_csv_writer(
        "cp1252", lambda text: f"Häuser\r\n\r\n{text};;;;\r\n", lineterminator="\r\n", **GERMAN_OPTIONS
    ),
    "comment with a cell per column": make_csv_writer(edit=lambda text: "# id, Größe, Preis, Stadt, Qualität\n" + text),
    "log line": make_csv_writer(edit=lambda text: "2024-05-01 12:00:00,123,INFO,rig 2,started\n" + text),
    "NumPy header": make_csv_writer(edit=lambda text: "# " + text),
    "comment and footnote": make_csv_writer(edit=lambda text: text.replace("\n7,", "\n# pause\n7,") + "Source: us\n"),
    "repeated header": make_csv_writer(edit=lambda text: text.replace("\n7,", f"\n{text.splitlines()[0]}\n7,")),
    "R row names": lambda table, path: table.to_csv(path, index_label=False, sep="\t"),
    "spaces before quotes": make_csv_writer(edit=lambda text: text.replace(',"', ', "')),
    "carriage returns": make_csv_writer(lineterminator="\r"),
    "mixed case": make_csv_writer(edit=lambda text: text.replace("schön", "SCHÖN", 3).replace("Zürich", "zürich", 2)),
    "full-width letters": make_csv_writer(edit=lambda text: text.replace("Bonn", "\uff22\uff4f\uff4e\uff4e", 2)),
    "gzip": lambda table, path: table.to_csv(path, index=False, compression="gzip"),
    "excel": lambda table, path: table.to_excel(path, index=False, startrow=2, engine="openpyxl"),
    "second sheet": write_second_sheet,
    "parquet": lambda table, path: table.to_parquet(path),
}
