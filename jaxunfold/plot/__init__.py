"""Figures. Each function draws on `ax`, or on a new figure, and returns its axes.

Names and labels are shown as plain text; for mathematics, see `style`.
"""

from jaxunfold.plot.chains import corner, trace
from jaxunfold.plot.common import style
from jaxunfold.plot.detector import binning, effective_area, response, tree_estimate
from jaxunfold.plot.diagnostics import breakdown, correlations, impacts, pulls, residuals, systematic_weights
from jaxunfold.plot.scans import l_curve, scan
from jaxunfold.plot.spectra import curve, slices, spectrum
from jaxunfold.plot.studies import bias, coverage, purity

__all__ = [
    "bias",
    "binning",
    "breakdown",
    "corner",
    "correlations",
    "coverage",
    "curve",
    "effective_area",
    "impacts",
    "l_curve",
    "pulls",
    "purity",
    "residuals",
    "response",
    "scan",
    "slices",
    "spectrum",
    "style",
    "systematic_weights",
    "trace",
    "tree_estimate",
]
