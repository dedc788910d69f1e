"""The README runs, links lead somewhere, and the site shows every public name. Building the site runs its examples."""

import inspect
import re
from pathlib import Path

import pytest

import jaxunfold as ju
from docs.building.examples import EXAMPLE, read_page, with_outputs
from tests.test_docstrings import NAMES, callable_or_none

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")])


def code_blocks(page):
    return [example["python"] for example in EXAMPLE.finditer(read_page(ROOT / page)) if example["python"]]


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


@pytest.mark.parametrize("module", [ju, ju.model, ju.io, ju.plot])
def test_the_site_shows_the_docstring_of_every_public_name(module):
    shown = {callable_or_none(name) for name in NAMES}
    for name in module.__all__:
        assert getattr(module, name) in shown or inspect.ismodule(getattr(module, name)), name
