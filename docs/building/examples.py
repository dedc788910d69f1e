"""Runs a page's examples, and puts what they print and draw below them.

`python -m docs.building.examples PAGE FOLDER` tries one page, and saves its figures in the folder.
"""

from __future__ import annotations

import ast
import contextlib
import io
import json
import re
import runpy
import shlex
import sys
import tempfile
import warnings
from pathlib import Path

EXAMPLE = re.compile(
    r"^```python\n(?P<python>.*?)^```$"
    r"|^```sh\n(?P<commands>jaxunfold .*?)^```$"
    r'|^```\w+ title="(?P<file>[^"]+)"\n(?P<content>.*?)^```$'
    r"|^\[Figure: (?P<caption>[^]]*)\]\(\.\./figures/(?P<script>\w+\.py)\)$",
    re.DOTALL | re.MULTILINE,
)
CHECK = re.compile(r"^assert .*\n", re.MULTILINE)
FIGURES = Path(__file__).parents[1] / "figures"


def read_page(path: Path) -> str:
    """The Markdown of a page or a notebook."""
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        return text
    forms = {"markdown": "{}", "code": "```python\n{}\n```"}
    first, *rest = (forms[cell["cell_type"]].format("".join(cell["source"])) for cell in json.loads(text)["cells"])
    return "\n\n".join([first, f"[Download this notebook]({path.name}) to run it yourself.", *rest])


def with_outputs(name: str, markdown: str) -> tuple[str, dict[str, bytes]]:
    """The page with its outputs, and its figures by file name. Its examples share their names and one new folder."""
    import matplotlib.pyplot as plt

    plt.switch_backend("Agg")
    names: dict[str, object] = {"__name__": "__main__"}
    images: dict[str, bytes] = {}

    def shown(example: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            value = _run(example, name, names)
        parts = [] if example["script"] else [re.sub(r"\n+```$", "\n```", CHECK.sub("", example[0]))]
        if text := printed.getvalue().rstrip():
            parts.append(f"```{{.text .output .no-copy}}\n{text}\n```")
        if hasattr(value, "_repr_html_") and (table := value._repr_html_()):
            parts.append(f'<div class="output">{table}</div>')
        for number in plt.get_fignums():
            file, image = f"{name}-{len(images) + 1}.png", io.BytesIO()
            plt.figure(number).savefig(image, dpi=110, bbox_inches="tight")
            images[file] = image.getvalue()
            parts.append(f"![{'A figure' if example['script'] else 'The figure that this code draws'}]({file})")
        plt.close("all")
        return "\n\n".join([*parts, *([example["caption"] + "\n{.caption}"] if example["script"] else [])])

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return EXAMPLE.sub(shown, markdown), images


def _run(example: re.Match[str], page: str, names: dict[str, object]) -> object:
    """Runs one example, and gives the value of its last line. It may warn only if it has the comment "# warns"."""
    import jaxunfold as ju
    from jaxunfold.cli import main

    value = None
    with warnings.catch_warnings():
        warnings.simplefilter("always" if "# warns" in example[0] else "error", ju.UnfoldingWarning)
        warnings.showwarning = lambda message, kind, *_: kind is ju.UnfoldingWarning and print("Warning:", message)
        if example["file"]:
            Path(example["file"]).write_text(example["content"], "utf-8")
        elif example["script"]:
            runpy.run_path(str(FIGURES / example["script"]))
        elif example["commands"]:
            for command in example["commands"].replace("\\\n", "").splitlines():
                with contextlib.redirect_stderr(io.StringIO()) as complaints:
                    status = main(shlex.split(command, comments=True)[1:])
                if status or "jaxunfold: warning" in complaints.getvalue():
                    raise RuntimeError(f"{page}: {command}: {complaints.getvalue()}")
        else:
            lines_before = example.string.count("\n", 0, example.start("python"))
            code = ast.parse("\n" * lines_before + example["python"])
            last = code.body.pop() if isinstance(code.body[-1], ast.Expr) else None
            exec(compile(code, page, "exec"), names)
            if isinstance(last, ast.Expr):
                value = eval(compile(ast.Expression(last.value), page, "eval"), names)
    return value


if __name__ == "__main__":
    page, folder = map(Path, sys.argv[1:])
    markdown, images = with_outputs(page.stem, read_page(page))
    print(markdown)
    folder.mkdir(parents=True, exist_ok=True)
    for file, image in images.items():
        (folder / file).write_bytes(image)
