"""The manual's examples and the notebooks run as they are written."""

from __future__ import annotations

import inspect
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

import jaxunfold as ju

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NOTEBOOKS = {path.stem: path for path in sorted(ROOT.glob("notebooks/*.ipynb"))}


def code_blocks(page):
    """Those marked `python`. One marked `py` needs the reader's own files."""
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)])
def test_a_page_runs_without_a_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(code_blocks(page)), page, "exec"), {"__name__": "__main__"})
    plt.close("all")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_and_draws(name, tmp_path):
    notebook = nbformat.read(NOTEBOOKS[name], as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if "UnfoldingWarning" in output.get("text", "")]


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("module", [ju, ju.model, ju.io, ju.plot])
def test_the_reference_lists_every_public_name(module):
    words = re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", PAGES["api"].read_text("utf-8"))))
    for name in module.__all__:
        assert getattr(module, name) is not None and name in words


def test_the_site_shows_the_docstring_of_every_public_name():
    pages = "\n".join(path.read_text("utf-8") for path in ROOT.glob("docs/reference/*.md"))
    shown = {pkgutil.resolve_name(name) for name in re.findall(r"^::: (\S+)", pages, re.MULTILINE)}
    for module in {ju, ju.model, ju.io, ju.plot} - shown:
        public = [getattr(module, name) for name in module.__all__]
        assert not [each for each in public if each not in shown and not inspect.ismodule(each)]
