import re

import pytest
from PIL import Image

import nonlin as nl
from tools import make_reference


def test_reference_page_is_current():
    page_text = make_reference.PAGE.read_text(encoding="utf-8")
    assert page_text.splitlines() == make_reference.render_page().splitlines(), "run tools/make_reference.py"
    assert sorted(re.findall(r"^### (\w+)$", page_text, re.MULTILINE)) == sorted(nl.catalog())


def test_each_elementwise_function_has_a_plot():
    elementwise = {name for name, f in nl.catalog().items() if f.kind == "elementwise"}
    assert {plot.stem for plot in make_reference.PLOTS.glob("*.png")} == elementwise | {"overview", "memory", "speed"}


def test_figures_render(tmp_path, monkeypatch):
    monkeypatch.setattr(make_reference, "PLOTS", tmp_path)
    for figure in (
        make_reference.plot_activation(nl.relu6),
        make_reference.plot_overview(),
        make_reference.plot_speed(),
        make_reference.plot_memory(),
    ):
        make_reference.save_figure(figure, "drawn", dpi=30)
        with Image.open(tmp_path / "drawn.png") as picture:
            assert len(picture.getcolors()) > 2


@pytest.mark.parametrize("name", nl.catalog())
def test_each_docstring_gives_use_and_drawbacks(name):
    summary, facts = make_reference.describe_activation(nl.get(name))
    assert summary and {"Use", "Drawbacks"} <= facts.keys()
    if nl.get(name).kind == "elementwise" and not nl.get(name).properties.smooth:
        assert "Kinks" in facts
