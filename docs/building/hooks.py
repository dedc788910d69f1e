"""Brings the notebooks and the changelog into the site, and gives every page the outputs of its examples."""

from __future__ import annotations

import multiprocessing
import os
import posixpath
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
TUTORIALS = ("notebooks", "tutorials")
MOST_WORKERS = 8  # each takes about a gigabyte


def on_files(files: Files, config: MkDocsConfig) -> None:
    sys.path.insert(0, str(ROOT))  # the workers import the package, this folder and the benchmarks from here
    from docs.building.examples import EXAMPLE, read_page, with_outputs

    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    files.append(File.generated(config, "CHANGELOG.md", content=changelog.replace("](docs/", "](")))
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        page = read_page(path).replace("](../docs/", "](../")
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
        files.append(File.generated(config, f"notebooks/{path.stem}.md", content=page))

    pages = [file for file in files.documentation_pages() if EXAMPLE.search(file.content_string)]
    pages.sort(key=lambda file: not file.src_uri.startswith(TUTORIALS))  # the slowest start first
    run = joblib.Memory(os.environ.get("JAXUNFOLD_SITE_CACHE"), verbose=0).cache(with_outputs)
    with ProcessPoolExecutor(min(joblib.cpu_count(), MOST_WORKERS), multiprocessing.get_context("spawn")) as pool:
        outputs = list(pool.map(run, [file.name for file in pages], [file.content_string for file in pages]))
    for file, (markdown, images) in zip(pages, outputs, strict=True):
        if not images and file.src_uri.startswith(TUTORIALS):
            raise PluginError(f"{file.src_uri} draws no figure")
        file.content_string = markdown
        for name, image in images.items():
            files.append(File.generated(config, posixpath.join(posixpath.dirname(file.src_uri), name), content=image))


def on_page_markdown(markdown: str, page: Page, **context: object) -> str:
    """The pages' links are written for the repository, where these files lie one folder further up."""
    markdown = re.sub(r"\]\((?:\.\./)?([./]*notebooks/\w+)\.ipynb", r"](\1.md", markdown)
    markdown = re.sub(rf"\]\((?!{page.file.name}\.)(\w+)\.ipynb", r"](\1.md", markdown)
    markdown = markdown.replace("../CHANGELOG.md", "CHANGELOG.md")
    # The site holds no source files, so a link to one becomes its text.
    return re.sub(
        r"\[([^]]*)\]\((?:\.\./)+(?:benchmarks/|jaxunfold/|tests/|CITATION|CONTRIBUTING)[^)]*\)", r"\1", markdown
    )
