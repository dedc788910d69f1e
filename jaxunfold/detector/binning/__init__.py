"""Rules that sort events into numbered bins."""

from jaxunfold.detector.binning.base import Binning, Numbered
from jaxunfold.detector.binning.edges import finite_edges, is_logarithmic, subdivide
from jaxunfold.detector.binning.grid import BinsLike, Boxes, Grid, as_binning
from jaxunfold.detector.binning.slices import Slices
from jaxunfold.detector.binning.stacked import Stacked, as_reported

__all__ = [
    "Binning",
    "BinsLike",
    "Boxes",
    "Grid",
    "Numbered",
    "Slices",
    "Stacked",
    "as_binning",
    "as_reported",
    "finite_edges",
    "is_logarithmic",
    "subdivide",
]
