"""The documentation's code and the examples run, and the links resolve."""

import re
import runpy
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

import nonlin as nl

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@cache
def parse_page(page):
    return list(SyntaxTreeNode(MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))).walk())


def list_python_blocks(page):
    return [node for node in parse_page(page) if node.type == "fence" and node.info == "python"]


def list_anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    titles = (node.children[0].content for node in parse_page(page) if node.type == "heading")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def is_valid_link(page, link):
    target = page.parent / unquote(link.path) if link.path else page
    return target.exists() and (not link.fragment or target.suffix != ".md" or link.fragment in list_anchors(target))


@pytest.fixture
def script_namespace(tmp_path, monkeypatch):
    """The namespace of a fresh script in an empty directory."""
    module = ModuleType("__main__")
    thread_count = nl.get_num_threads()
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.chdir(tmp_path)
    yield vars(module)
    nl.set_num_threads(thread_count)


@pytest.mark.parametrize("page", [page for page in PAGES if list_python_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, script_namespace):
    for block in list_python_blocks(page):
        padding = "\n" * (block.map[0] + 1)  # so that a traceback shows the page's own lines
        exec(compile(padding + block.content, page, "exec"), script_namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_images_resolve(page):
    attributes = {"link": "href", "image": "src"}
    links = [urlsplit(node.attrs[attributes[node.type]]) for node in parse_page(page) if node.type in attributes]
    assert [link.geturl() for link in links if not link.scheme and not is_valid_link(page, link)] == []


def test_attention_gives_padding_no_weight_and_no_gradient():
    example = runpy.run_path(str(ROOT / "examples/attention.py"))
    is_token = example["is_token"]
    assert example["weights"].sum(-1) == pytest.approx(is_token.astype(float), abs=1e-6)
    for name in ("d_queries", "d_keys", "d_values"):
        assert example[name][is_token].any() and not example[name][~is_token].any()


def test_digits_example_learns_with_relu_and_not_with_step(capsys):
    runpy.run_path(str(ROOT / "examples/digits.py"), run_name="__main__")
    rows = re.findall(r"^(\w+) +([\d.]+)% +([\d.]+)%$", capsys.readouterr().out, re.MULTILINE)
    accuracy, weight_change = ({row[0]: float(row[column]) for row in rows} for column in (1, 2))
    assert accuracy["relu"] >= 95
    assert weight_change["step"] == 0 < weight_change["relu"]


def test_custom_activation_example_passes_check_and_learns():
    example = runpy.run_path(str(ROOT / "examples/invent.py"))
    assert example["report"].ok and example["accuracy"] > 0.94 and set(example["learned"].values()) != {1}
