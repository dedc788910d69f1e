"""Brings the notebooks and the changelog, which lie outside this folder, into the site."""

from __future__ import annotations

import json
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> None:
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    files.append(File.generated(config, "CHANGELOG.md", content=changelog.replace("](docs/", "](")))
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
        files.append(File.generated(config, f"notebooks/{path.stem}.md", content=_as_page(path)))


def on_page_markdown(markdown: str, **context: object) -> str:
    """The pages' links are written for the repository, where these files lie one folder up."""
    markdown = re.sub(r"\]\(\.\./(notebooks/\w+)\.ipynb\)", r"](\1.md)", markdown)
    markdown = markdown.replace("](../CHANGELOG.md", "](CHANGELOG.md")
    # The site holds no source files, so a link to one becomes its text.
    return re.sub(r"\[([^]]*)\]\(\.\./(?:benchmarks|jaxunfold|tests)/[^)]*\)", r"\1", markdown)


def _as_page(notebook: Path) -> str:
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    forms = {"markdown": "{}", "code": "```python\n{}\n```"}
    first, *rest = (forms[cell["cell_type"]].format("".join(cell["source"])) for cell in cells)
    return "\n\n".join([first, f"[Download the notebook]({notebook.name}) to run it, and see its figures.", *rest])
