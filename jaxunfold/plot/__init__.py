"""Figures. Each function draws on `ax`, or on a new figure, and returns its axes.

Names and labels are shown as plain text; for mathematics, set a label on the returned axes.
"""

from jaxunfold.plot.chains import corner, trace
from jaxunfold.plot.detector import binning, response, tree_estimate
from jaxunfold.plot.diagnostics import bias, breakdown, correlations, coverage, pulls, purity, residuals
from jaxunfold.plot.scans import l_curve, scan
from jaxunfold.plot.spectra import curve, spectrum

__all__ = [
    "bias",
    "binning",
    "breakdown",
    "corner",
    "correlations",
    "coverage",
    "curve",
    "l_curve",
    "pulls",
    "purity",
    "residuals",
    "response",
    "scan",
    "spectrum",
    "trace",
    "tree_estimate",
]
