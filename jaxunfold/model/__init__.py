"""The statistical model and its parts. The functions here are pure and jitted; the classes are there to be extended."""

from jaxunfold.model import shapes
from jaxunfold.model.likelihoods.base import Likelihood
from jaxunfold.model.likelihoods.gaussian import gaussian_nll
from jaxunfold.model.likelihoods.poisson import poisson_nll
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.regularizers.maxent import maxent_penalty
from jaxunfold.model.regularizers.tikhonov import log_tikhonov_penalty, tikhonov_penalty
from jaxunfold.model.spectra.base import Spectrum
from jaxunfold.model.spectra.basis import bspline_basis, bspline_integrals, clamped_knots
from jaxunfold.model.systematics.effects import Change, Effect
from jaxunfold.model.systematics.weights import keep_positive, polynomial_weights

__all__ = [
    "Change",
    "Effect",
    "Likelihood",
    "Regularizer",
    "Spectrum",
    "bspline_basis",
    "bspline_integrals",
    "clamped_knots",
    "gaussian_nll",
    "keep_positive",
    "log_tikhonov_penalty",
    "maxent_penalty",
    "poisson_nll",
    "polynomial_weights",
    "shapes",
    "tikhonov_penalty",
]
