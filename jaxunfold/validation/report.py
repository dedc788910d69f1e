"""The outcome of `validate`: a verdict in text, in a notebook, or as a page."""

from __future__ import annotations

import base64
import dataclasses
import io
import textwrap
from collections.abc import Iterator
from html import escape
from os import PathLike
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jaxunfold._core import html_table
from jaxunfold.detector import Response
from jaxunfold.results import Estimate
from jaxunfold.validation.quality import Quality
from jaxunfold.validation.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Status = Literal["pass", "caution", "FAIL", "note", "not run"]

_COLOURS = {"pass": "#1a7f37", "caution": "#9a6700", "FAIL": "#cf222e"}
_STYLE = """
body {font: 15px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 62em; margin: 2em auto; padding: 0 1em}
table {border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 0.5em 0}
th, td {padding: 0.3em 0.8em; border-bottom: 1px solid #d8dee4; vertical-align: top}
summary {cursor: pointer}
"""


class Check(NamedTuple):
    name: str
    status: Status
    finding: str


@dataclasses.dataclass(frozen=True, repr=False)
class Validation:
    """The outcome of `validate`. It prints as a list of checks, and a notebook shows it with its figures.

    `quality` says how well the response separates the true bins, and counts in no verdict.

    - Its `purity` is the share of a reco bin's events that come from its own true bin, and its `stability` is the
      share of a true bin's detected events that stay in its own reco bins. Both have a number for each true bin. A
      reco bin belongs to the true bin that contains it where the edges nest, and otherwise to the true bin most likely
      to feed it.
    - Its `condition` is the condition number of the response, with rows and columns scaled to their statistical
      precision. Its `modes` counts the combinations of bins that the counts fix to better than their own size.

    Attributes:
        checks: each has a `name`, a `finding` in words, and a `status`: "pass", "caution", "FAIL", "note" or "not run".
        studies: the toy `Study` of each truth: "nominal", and each stress by its name.
        quality: the response's `purity`, `stability`, `condition` and `modes`; None for `reweight`.
        response: the response that was validated; None for `reweight`.
        result: the unfolded data, or None if no counts were given.

    Examples:
        Of the 150 counts in the first reco bin, 90 come from the first true bin, which holds 100 events.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> validation = ju.validate(ju.Model(response), [150, 150], n=100)
        >>> print(validation.verdict, validation.quality.purity[0].round(2), validation.quality.stability[0].round(2))
        PASSED 0.6 0.9
    """

    checks: tuple[Check, ...]
    studies: dict[str, Study]
    quality: Quality | None
    response: Response | None
    result: Estimate | None

    @property
    def passed(self) -> bool:
        """Whether no check failed. Cautions do not count against it."""
        return not self._named("FAIL")

    @property
    def verdict(self) -> str:
        """One line, which names the checks that failed or gave a caution."""
        if not self.passed:
            return f"FAILED: {', '.join(self._named('FAIL'))}"
        cautions = self._named("caution")
        return f"PASSED, with caution on: {', '.join(cautions)}" if cautions else "PASSED"

    def __repr__(self) -> str:
        width = max(len(check.name) for check in self.checks)
        lines = [
            textwrap.fill(
                finding,
                110,
                initial_indent=f"  {status:<8} {name:<{width}}  ",
                subsequent_indent=" " * (width + 13),
            )
            for name, status, finding in self.checks
        ]
        return "\n".join([self._title(), self.verdict, "", *lines])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><td style="color:{_COLOURS.get(status, "#656d76")};white-space:nowrap"><b>{status}</b></td>'
            f'<td style="text-align:left;white-space:nowrap">{escape(name)}</td>'
            f'<td style="text-align:left">{escape(finding)}</td></tr>'
            for name, status, finding in self.checks
        )
        colour = _COLOURS["FAIL" if not self.passed else "caution" if self._named("caution") else "pass"]
        figures = "".join(
            f'<h3>{title}</h3><img alt="{title}" style="max-width:100%" src="data:image/png;base64,{image}">'
            for title, image in self._figures()
        )
        tables = "".join(
            f"<details><summary>{escape(name)}</summary>{html_table(study.table())}</details>"
            for name, study in self.studies.items()
        )
        return (
            f'<div class="mathjax_ignore tex2jax_ignore"><h2>{escape(self._title())}</h2>'
            f'<p style="color:{colour};font-size:1.2em;font-weight:bold">{escape(self.verdict)}</p>'
            f"<table>{rows}</table>{figures}<h3>Toys, bin by bin</h3>{tables}</div>"
        )

    def save(self, path: str | PathLike) -> None:
        """Write the verdict, the checks, the figures and the tables of the toys as one self-contained HTML page.

        To keep the numbers for `ju.load`, use `ju.save`.

        Args:
            path: the file to write.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ju.validate(ju.Model(response), [150, 150], n=100).save("validation.html")
        """
        from jaxunfold.io.files import replacing

        page = (
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{escape(self._title())}</title><style>{_STYLE}</style></head>"
            f"<body>{self._repr_html_()}</body></html>\n"
        )
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8")

    def _named(self, status: Status) -> list[str]:
        return [check.name for check in self.checks if check.status == status]

    def _title(self) -> str:
        study = self.studies["nominal"]
        return f"Validation of {study.method}, with {len(study.converged)} toys for each truth"

    def _figures(self) -> Iterator[tuple[str, str]]:
        from jaxunfold import plot

        if self.result is not None and self.response is not None:
            left, right = _panels()
            plot.spectrum(self.result, ax=left)
            plot.residuals(self.result, ax=right)
            yield "The data: unfolded, and refolded", _encoded(left.figure)
        left, right = _panels()
        for name, study in self.studies.items():
            plot.coverage(study, ax=left, label=name)
            plot.bias(study, ax=right)
        yield "Coverage and bias for each truth", _encoded(left.figure)
        if self.response is None or self.quality is None:
            return
        left, right = _panels()
        plot.response(self.response, ax=left)
        plot.purity(self.quality, self.response.true_bins, ax=right)
        yield "The response", _encoded(left.figure)


def _panels() -> np.ndarray:
    # Without pyplot, so that no window opens and no figure is left behind.
    from matplotlib.figure import Figure

    return Figure(figsize=(11, 4.2), layout="constrained").subplots(1, 2, gridspec_kw={"wspace": 0.06})


def _encoded(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return base64.b64encode(image.getvalue()).decode()
