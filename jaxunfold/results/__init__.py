"""What every method returns, and what can be computed from it."""

from jaxunfold.results.batches import at_once, rows_of, stacked
from jaxunfold.results.comparison import Recipe, chi_squared
from jaxunfold.results.estimate import Batch, Derived, Estimate
from jaxunfold.results.fit import PROPAGATED, Fit, Fitted
from jaxunfold.results.goodness import POOR_FIT, Goodness, chi2_survival
from jaxunfold.results.intervals import (
    LIMIT_LEVEL,
    ONE_SIGMA,
    CountIntervals,
    DrawIntervals,
    EmptyBinIntervals,
    Ends,
    Intervals,
    sigmas,
)
from jaxunfold.results.joining import NUISANCE_FITS, Joined, stack
from jaxunfold.results.laplace import SINGULAR_INFLATION
from jaxunfold.results.limits import Minima, bounded_interval
from jaxunfold.results.linearisation import (
    BIN_WIDTH,
    HIDDEN,
    INPUT_COVARIANCE,
    REGULARISATION,
    SIMULATION,
    STATISTICAL,
    Covariances,
    Linearisation,
    SharedModes,
    noise_of,
    propagated,
    same_sign_shifts_of,
    unfitted_step,
    with_nuisances_apart,
)
from jaxunfold.results.operations import (
    Derivation,
    covariance_root,
    lacks_value,
    mapped_record,
    open_bins,
    per_bin,
    widths,
    with_unseen_flagged,
)
from jaxunfold.results.propagation import Propagation, to_values
from jaxunfold.results.record import ASSUMPTIONS, FittedNuisances, Labels, Record, Refolding
from jaxunfold.results.steps import Step
