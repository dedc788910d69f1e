"""Results as text and as notebook HTML."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from html import escape
from typing import Protocol

from jaxunfold._core.arrays import is_traced

# About one screen.
MOST_ROWS = 60

Rows = list[list[str]]


class Labelled(Protocol):
    """What a table needs of a binning."""

    def label(self, index: int) -> str: ...


class Displayed:
    """Prints an object from its `summary()` and its `table()`. List this class before `equinox.Module`."""

    def summary(self) -> Mapping[str, object]:
        """The facts to print, by their labels."""
        return {}

    def table(self) -> Rows:
        """Rows of text, the header first."""
        return []

    def __repr__(self) -> str:
        """The summary and the table, aligned for a terminal."""
        title, summary, rows = self._contents()
        width = max(map(len, summary), default=0)
        lines = [title, *(f"  {label:<{width}}  {value}" for label, value in summary.items())]
        return "\n".join([*lines, "", text_table(rows)] if rows else lines)

    def _repr_html_(self) -> str:
        """The same as an HTML fragment, with all text escaped."""
        title, summary, rows = self._contents()
        facts = "".join(
            f"<tr>{_cell('th', label, 'left')}{_cell('td', value, 'left')}</tr>" for label, value in summary.items()
        )
        return f"<div><strong>{escape(title)}</strong><table>{facts}</table>{html_table(rows)}</div>"

    def _contents(self) -> tuple[str, dict[str, str], Rows]:
        title = getattr(self, "title", type(self).__name__)
        if is_traced(self):
            return f"{title} (traced: it holds no numbers yet)", {}, []
        try:
            return title, {str(label): str(value) for label, value in self.summary().items()}, self.table()
        except (TypeError, ValueError, IndexError, AttributeError):
            # JAX builds copies whose leaves are gradients, shapes or stacks, and prints them in its own errors.
            shape = getattr(getattr(self, "values", None), "shape", None)
            return title + ("" if shape is None else f" with values of shape {shape}"), {}, []


def text_table(rows: Rows) -> str:
    """Columns of text: the first and last flush left, the numbers between them flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = {"left": str.ljust, "right": str.rjust}
    return "\n".join(
        "  ".join(["", *(pad[_side(i, row)](cell, widths[i]) for i, cell in enumerate(row))]).rstrip() for row in rows
    )


def html_table(rows: Rows) -> str:
    lines = [
        "".join(_cell("td" if number else "th", cell, _side(i, row)) for i, cell in enumerate(row))
        for number, row in enumerate(rows)
    ]
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>" if rows else ""


def per_bin_table(header: list[str], bins: Labelled | None, size: int, cells: Callable[[int], Iterable[str]]) -> Rows:
    """One row of `cells(bin)` for each bin, with the middle of a long table left out."""
    half = MOST_ROWS // 4
    shown = range(size) if size <= MOST_ROWS else [*range(half), *range(size - half, size)]
    rows = [[bin_label(bins, i), *cells(i)] for i in shown]
    if size > MOST_ROWS:
        rows.insert(half, [f"... {size - 2 * half} more", *[""] * len(header)])
    return [["bin", *header], *rows]


def bin_label(bins: Labelled | None, index: int) -> str:
    """A bin's label, or its number if there are no bins."""
    return str(index) if bins is None else bins.label(index)


def rounded(value: float, error: float) -> str:
    """`value` down to the third digit of `error`."""
    if not (math.isfinite(value) and 0 < error < math.inf):
        return f"{value:.6g}"
    last = math.floor(math.log10(error)) - 2
    if last >= -6 and max(abs(value), error) < 1e9:
        return f"{value:z.{max(-last, 0)}f}"
    if not value:
        return "0"
    first = math.floor(math.log10(abs(value)))
    return f"{value:.{min(max(first - last, 0), 15)}e}"


def _side(column: int, row: list[str]) -> str:
    return "left" if column in (0, len(row) - 1) else "right"


def _cell(tag: str, content: str, side: str) -> str:
    # The span keeps a notebook's MathJax from pairing dollar signs.
    safe = escape(content).replace("$", "<span>$</span>")
    return f'<{tag} style="text-align:{side}">{safe}</{tag}>'
