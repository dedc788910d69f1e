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
    as_reported,
    finite_edges,
    is_logarithmic,
    subdivide,
)
from jaxunfold.detector.binning.edges import range_label, scaled, unscaled
from jaxunfold.detector.binning.merged import MergedGrid
from jaxunfold.detector.binning.tree import TreeBinning
from jaxunfold.detector.collector import EventCollector
from jaxunfold.detector.columns import Events, as_column
from jaxunfold.detector.counts import Counts
from jaxunfold.detector.events import Chunk, NamedBins, ResponseBuilder, Simulation, named_bins
from jaxunfold.detector.generated import GeneratedLike, GeneratedPowerLaw
from jaxunfold.detector.histograms import is_histogram
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, above_one, as_matrix, combined, entries
from jaxunfold.detector.measured import CountsLike, as_flat_counts, as_measured, as_rows, as_values
from jaxunfold.detector.outside import FAKES
from jaxunfold.detector.response import Response
from jaxunfold.detector.sample import NO_TRUTH, placeholder
from jaxunfold.detector.variations import CellSums, Task, in_one_pass, one_hot, placed, weights_of
