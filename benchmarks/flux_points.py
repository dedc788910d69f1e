"""Flux points of the Crab Nebula's MAGIC runs beside Gammapy's, which must also read our export.

The runs are those of open-gamma-ray-astro/joint-crab, in `$JAXUNFOLD_DATA/crab/magic`.
`python -m benchmarks.flux_points` prints both sets of points, and times nothing.
"""

import os
import tempfile
from pathlib import Path

import numpy as np

import jaxunfold as ju
from benchmarks.measure import Row, seconds

ENERGY_RANGE = (0.08, 30)  # TeV
POINTS = 10


def analyses():
    """Two functions that give the same points with errors, significances and limits: ours, and Gammapy's."""
    from astropy import units
    from gammapy.datasets import Datasets, SpectrumDatasetOnOff
    from gammapy.estimators import FluxPointsEstimator
    from gammapy.modeling import Fit
    from gammapy.modeling.models import LogParabolaSpectralModel, SkyModel

    paths = sorted(Path(os.environ["JAXUNFOLD_DATA"], "crab", "magic").glob("pha*"))
    data = ju.io.read_ogip(paths, energy_range=ENERGY_RANGE, unit="TeV")
    # Gammapy's points end at the edges of channels.
    channels = data.response.reco_bins.species[0].edges
    edges = channels[np.linspace(0, len(channels) - 1, POINTS + 1).astype(int)]

    datasets = Datasets([SpectrumDatasetOnOff.read(path) for path in paths])
    for dataset in datasets:
        dataset.mask_fit = dataset.counts.geom.energy_mask(*ENERGY_RANGE * units.TeV)
    shape = LogParabolaSpectralModel(amplitude="4e-11 cm-2 s-1 TeV-1", reference="1 TeV", alpha=2.5, beta=0.2)
    datasets.models = SkyModel(spectral_model=shape, name="crab")
    # Its points need this fit first, which is left out of its time.
    Fit().run(datasets)
    estimator = FluxPointsEstimator(edges * units.TeV, source="crab", selection_optional=["errn-errp", "ul"])

    def ours():
        points = data.flux(ju.unfold(data.response, data.counts, data.background, bins=edges))
        return points, points.interval(), points.significance, points.upper_limits

    return ours, lambda: estimator.run(datasets)


def check_export(points):
    from gammapy.estimators import FluxPoints

    for name in ("points.fits", "points.ecsv"):
        with tempfile.TemporaryDirectory() as folder:
            points.write(Path(folder, name))
            read = FluxPoints.read(Path(folder, name))
        expected = {
            "dnde": (points.values, points.unit),
            "dnde_errp": (points.interval()[1] - points.values, points.unit),
            "dnde_ul": (points.interval(0.95)[1], points.unit),
            "e2dnde": (points.weighted(2, "erg cm-2 s-1").values, "erg cm-2 s-1"),
            "flux": (points.values * points.bins.widths, "cm-2 s-1"),
        }
        for column, (values, unit) in expected.items():
            np.testing.assert_allclose(getattr(read, column).quantity.to_value(unit).ravel(), values, rtol=1e-6)
        np.testing.assert_array_equal(read.is_ul.data.ravel(), points.is_limit)


def magic_flux_points():
    if "JAXUNFOLD_DATA" not in os.environ:
        print("magic_flux_points: skipped, since JAXUNFOLD_DATA is not set")
        return
    ours, theirs = analyses()
    check_export(ours()[0])
    yield Row("ten flux points with limits, MAGIC | Gammapy's FluxPointsEstimator", seconds(ours), seconds(theirs), 20)


if __name__ == "__main__":
    ours, theirs = analyses()
    points = ours()[0]
    check_export(points)
    print(points, "Gammapy reads the export. Its own points are:", sep="\n\n")
    theirs().to_table(sed_type="dnde")["e_ref", "dnde", "dnde_err", "dnde_ul", "sqrt_ts"].pprint_all()
