"""The README runs, links lead somewhere, and the site shows every public name. Building the site runs its examples."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import jaxunfold as ju
from docs.building.examples import read_page, with_outputs

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")])


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", read_page(ROOT / page), re.DOTALL | re.MULTILINE)


def test_the_readme_runs_and_draws():
    assert with_outputs("README", read_page(ROOT / "README.md"))[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_in_the_repository(page):
    """Building the site checks those to a docstring."""
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", read_page(page)):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor and not anchor.startswith("jaxunfold."):
            headings = re.findall(r"^#+ (.*)", read_page(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_a_page_gets_its_outputs_and_hides_its_checks():
    page = '```text title="a.txt"\nseven\n```\n\n```python\nprint(open("a.txt").read())\nassert True\n```\n'
    markdown, images = with_outputs("page", page + "```python\nimport matplotlib.pyplot as plt\nplt.plot([1])\n```")
    assert markdown.count("seven") == 2 and "assert" not in markdown
    assert "(page-1.png)" in markdown and images["page-1.png"].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("python\nassert False", AssertionError),
        ("python\nimport warnings, jaxunfold\nwarnings.warn('poor', jaxunfold.UnfoldingWarning)", ju.UnfoldingWarning),
        ("sh\njaxunfold run missing.toml", RuntimeError),
    ],
)
def test_an_example_that_fails_or_warns_stops_the_site(block, error):
    with pytest.raises(error):
        with_outputs("page", f"```{block}\n```")


def test_the_site_shows_the_docstring_of_every_public_name():
    pages = "\n".join(path.read_text("utf-8") for path in ROOT.glob("docs/reference/*.md"))
    shown = {pkgutil.resolve_name(name) for name in re.findall(r"^::: (\S+)", pages, re.MULTILINE)}
    for module in {ju, ju.model, ju.io, ju.plot} - shown:
        public = [getattr(module, name) for name in module.__all__]
        assert not [each for each in public if each not in shown and not inspect.ismodule(each)]
