"""From events to binnings and response matrices."""

from jaxunfold.detector.area import EffectiveArea
from jaxunfold.detector.binning import (
    Binning,
    BinsLike,
    Boxes,
    Grid,
    Numbered,
    Slices,
    Stacked,
    as_binning,
    finite_edges,
    is_logarithmic,
    subdivide,
)
from jaxunfold.detector.binning.edges import range_label, scaled, unscaled
from jaxunfold.detector.binning.merged import MergedGrid
from jaxunfold.detector.binning.tree import TreeBinning
from jaxunfold.detector.columns import Events, as_column
from jaxunfold.detector.counts import Counts
from jaxunfold.detector.events import NamedBins, ResponseBuilder, Simulation, named_bins
from jaxunfold.detector.generated import GeneratedPowerLaw
from jaxunfold.detector.histograms import is_histogram
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, above_one, as_matrix, combined, entries
from jaxunfold.detector.measured import CountsLike, as_flat_counts, as_measured, as_rows, as_values
from jaxunfold.detector.outside import FAKES
from jaxunfold.detector.response import Response
