"""Results as Rivet's reference data, in the format of YODA 2."""

from __future__ import annotations

import json
import re

import numpy as np

from jaxunfold._core import InputError
from jaxunfold.detector import Boxes
from jaxunfold.io import export
from jaxunfold.io.files import FilePath, io_extra, replacing
from jaxunfold.results import open_bins


def to_yoda(results: export.Results, path: FilePath, analysis: str = "ANALYSIS", *, density: bool = True) -> None:
    """Write Rivet's reference data, as `Estimate1D` objects of YODA 2.

    They hold the values with the signed errors by source of `to_hepdata`, to seven digits. The format has no place for
    a covariance or for upper limits. An open bin becomes the underflow or overflow.

    The first object is `/REF/ANALYSIS/d01-x01-y01`. The number after d counts the observables of a joined result, the
    entries of a dict or the rows of a batch. The number after y counts the slices of a result with several axes.

    Args:
        results: a result, a batch, or a dict of results by name. The title of a row says if it failed.
        path: the file. One whose name ends in .gz is packed.
        analysis: Rivet's name for the analysis, such as "CMS_2027_I1234567".
        density: whether to divide by the bin widths, as Rivet divides its histograms. A density is not divided again.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> ju.io.to_yoda(result, "muons.yoda", "MUONS_2027")
        >>> from pathlib import Path
        >>> Path("muons.yoda").read_text().splitlines()[0]
        'BEGIN YODA_ESTIMATE1D_V3 /REF/MUONS_2027/d01-x01-y01'
    """
    with io_extra():
        import babyyoda
        from babyyoda.grogu.estimate1d_v3 import GROGU_ESTIMATE1D_V3 as Estimate1D

    if not re.fullmatch(r"[\w-]+", analysis, re.ASCII):
        raise InputError(f"analysis must be made of letters, digits and underscores, but is {analysis!r}")
    objects = []
    for table, (name, result) in enumerate(export.parts(results).items(), 1):
        runs = [np.arange(len(result.values) + 1)]
        if isinstance(result.bins, Boxes):
            runs = list(map(np.asarray, result.bins.runs[1]))
            result = result.density() if density and not result.per_width else result
        errors = export.signed_errors(result)
        # The format has no way to quote these signs.
        labels = [re.sub(r'[\s",\\\[\]]+', " ", source).strip() for source in errors]
        blank = Estimate1D.Bin(np.nan, labels, *np.full((2, len(labels)), np.nan))
        rows = zip(export.measured_values(result), *np.transpose(list(errors.values()), (1, 2, 0)), strict=True)
        bins = iter([Estimate1D.Bin(value, labels, down, up) for value, down, up in rows])
        notes = "; ".join(filter(None, [name, export.title(result), open_bins(result)]))
        for number, edges in enumerate(runs, 1):
            key = f"/REF/{analysis}/d{table:02}-x01-y{number:02}"
            below, above = ([blank] * bool(np.isfinite(edges[end])) for end in (0, -1))
            inside = [next(bins) for _ in edges[1:]]
            annotations = {"IsRef": "1", "Path": key, "Title": json.dumps(notes)}
            objects.append(Estimate1D(annotations, key, below + inside + above, edges[np.isfinite(edges)], labels))
    with replacing(path) as draft:
        babyyoda.write_grogu(objects, str(draft))
