"""The HTML report's content and layout, and the escaping of markup in column names."""

import json
import re
import shutil
import subprocess

import pytest

from tests.tabular.sample_files import make_houses

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
TARGET = "<img src=x onerror=alert(1)> [/red] :smile:"
FEATURE = "<script>alert(2)</script>[bold]\x1b[2J"

# A headless window has a minimum width, so the report is measured in iframes of exact widths.
MEASUREMENT_PAGE = """<body><script>
addEventListener("load", () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: [page.documentElement, ...page.querySelectorAll(".diagnosis")].some(e => e.scrollWidth > e.clientWidth),
    images: [...page.images].map(image => image.naturalWidth > 0),
    scripts: page.scripts.length,
    heading: page.querySelector("h1").textContent.length,
  }))))
</script><iframe src="report.html" width="1280"></iframe><iframe src="report.html" width="360"></iframe>"""


@pytest.fixture
def command_result(run_command, tmp_path):
    table_path = tmp_path / "houses.csv"
    make_houses().rename(columns={"Qualität": TARGET, "Stadt": FEATURE}).to_csv(table_path, index=False)
    options = "--activations", "gelu,linear", "--cv", 2, "--report", tmp_path / "report.html"
    return run_command("compare", table_path, "--target", TARGET, *options)


def test_report_escapes_markup_and_is_self_contained(command_result, tmp_path):
    assert TARGET in command_result.stdout
    assert FEATURE.replace("\x1b", r"\x1b") in command_result.stdout
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(2)" in page
    assert "<script" not in page
    assert "<img src=x" not in page
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert page.index('class="recommendation"') < page.index("<table") < page.index("Validation loss by epoch")
    assert "No faults found" in page and "nothing non-linear" in page


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_report_fits_desktop_and_phone_widths(command_result, tmp_path):
    (tmp_path / "measure.html").write_text(MEASUREMENT_PAGE)
    options = "--headless", "--no-sandbox", "--disable-background-networking", "--allow-file-access-from-files"
    command = [BROWSER, *options, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", tmp_path / "measure.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    heading = f"Activations for {TARGET} in houses.csv"
    expected = {"overflow": False, "images": [True] * 5, "scripts": 0, "heading": len(heading)}
    assert json.loads(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]) == [expected, expected]
