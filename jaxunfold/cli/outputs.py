"""The files that a command writes: all of them, or none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import jaxunfold as ju
from jaxunfold._core import InputError
from jaxunfold.io.files import check_target, io_extra, replacing
from jaxunfold.io.flux_points import FORMATS, FluxPoints

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from jaxunfold.validation.report import Validation

_WRITERS: dict[str, Callable[[ju.Estimate, Path], None]] = {
    ".npz": ju.save,
    ".csv": ju.io.to_csv,
    ".root": ju.io.to_root,
    **dict.fromkeys(FORMATS, lambda result, path: cast(FluxPoints, result).write(path)),
}
FIGURES = (".png", ".pdf", ".svg")


class FailedFit(Exception):
    """The fit gave no result that can be used."""


def save_figure(ax: Axes, path: Path) -> None:
    """In the format that the name ends in."""
    import matplotlib.pyplot as plt

    figure = cast("Figure", ax.figure)
    try:
        figure.savefig(path, dpi=150, bbox_inches="tight")
    except ValueError as error:
        raise InputError(f"a label cannot be drawn: {error}") from None
    finally:
        plt.close(figure)


class Outputs:
    """Checks the paths when made, so that a mistake in one does not cost a whole run."""

    def __init__(
        self,
        results: Sequence[str],
        plot: str,
        page: str | None = None,
        hepdata: str | None = None,
        flux_points: bool = False,
    ) -> None:
        for path in results:
            if _ending(path) in FORMATS and not flux_points:
                raise InputError(f"cannot write {path}: a table of flux points needs --pha")
        self.results = results
        self.plot = plot
        self.page = page
        self.hepdata = hepdata
        self.paths = [*results, plot, *filter(None, [page])]
        for path, endings in [*((result, tuple(_WRITERS)) for result in results), (plot, FIGURES)]:
            if _ending(path) not in endings:
                raise InputError(f"cannot write {path}: its name must end in one of {', '.join(endings)}")
        targets = [check_target(path) for path in self.paths]
        for path, target in zip(self.paths, targets, strict=True):
            if targets.count(target) > 1:
                raise InputError(f"{path} is given for two outputs")
            if not os.access(target.parent, os.W_OK):
                raise InputError(f"cannot write {path}: no permission for the folder {target.parent}")
        with io_extra():  # a missing library shows now, not after the fit
            if ".root" in map(_ending, results):
                import hist  # noqa: F401
                import uproot  # noqa: F401
            if hepdata:
                import yaml  # noqa: F401

    def protect(self, inputs: Iterable[Path]) -> None:
        """Refuse to write over any of these."""
        for source in inputs:
            for path in self.paths:
                target = check_target(path)
                if target.exists() and target.samefile(source):
                    raise InputError(f"{path} is an input and would be overwritten: name another output")

    def write(self, result: ju.Estimate, draw: Callable[[], Axes], validation: Validation | None = None) -> None:
        """Write every file beside its target, and put them in place once all have succeeded."""
        with contextlib.ExitStack() as drafts:
            for path in self.results:
                _WRITERS[_ending(path)](result, drafts.enter_context(replacing(path)))
            save_figure(draw(), drafts.enter_context(replacing(self.plot)))
            if self.page and validation:
                validation.save(drafts.enter_context(replacing(self.page)))
            if self.hepdata:
                ju.io.to_hepdata(result, self.hepdata)

    def __str__(self) -> str:
        return f"Wrote {', '.join([*self.paths, *filter(None, [self.hepdata])])}"


def _ending(path: str) -> str:
    return Path(path).suffix.lower()
