"""Figures of results, responses, scans and toys, drawn with Matplotlib.

Each function draws on `ax`, or on a new figure, and returns its axes, so `ax.figure.savefig("name.pdf")` saves it.
Axes take their labels and units from the bins. Figures follow Matplotlib's current style, and grow with its font.

A figure of a spectrum or its errors says what the result assumes, and whether it failed to converge. Only `spectrum`
takes a batch: give the others one row, `result[k]`. Bins that stand in a row, as in a correlation matrix, are named by
their ranges if there are up to 30, and else by their slice or species.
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
