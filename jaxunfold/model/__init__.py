"""The statistical model and its parts. The functions here are pure and jitted."""

from jaxunfold.model import shapes
from jaxunfold.model.likelihoods import gaussian_nll, poisson_nll
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.regularizers.maxent import maxent_penalty
from jaxunfold.model.regularizers.tikhonov import log_tikhonov_penalty, tikhonov_penalty
from jaxunfold.model.spectra.bsplines import bspline_basis, bspline_integrals, clamped_knots
from jaxunfold.model.systematics.weights import keep_positive, polynomial_weights

__all__ = [
    "Regularizer",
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
