"""The statistical model and its parts. The functions here are pure and jitted; the classes are there to be extended."""

from jaxunfold.model import shapes
from jaxunfold.model.backgrounds import UNNAMED, BackgroundLike, OffRegion
from jaxunfold.model.experiment import Experiment, weighted
from jaxunfold.model.likelihoods.base import Deviance, Likelihood, Misfit, Observed
from jaxunfold.model.likelihoods.gaussian import Gaussian, GaussianMisfit, gaussian_nll
from jaxunfold.model.likelihoods.poisson import PoissonMisfit, deviance_moments, poisson_nll
from jaxunfold.model.model import BINS, POISSON, Model, fold_at
from jaxunfold.model.problem import Problem
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.regularizers.maxent import maxent_penalty
from jaxunfold.model.regularizers.tikhonov import log_tikhonov_penalty, tikhonov_penalty
from jaxunfold.model.spectra.base import Spectrum
from jaxunfold.model.spectra.basis import bspline_basis, bspline_integrals, clamped_knots, edges_of
from jaxunfold.model.spectra.parameters import BoundsLike, InitialLike
from jaxunfold.model.spectra.shaped import ShapedSplines, ShapeLike
from jaxunfold.model.spectra.smooth import Quadrature
from jaxunfold.model.systematics.effects import Change, Effect
from jaxunfold.model.systematics.nuisances import FittedNuisances, Nuisance, Nuisances
from jaxunfold.model.systematics.priors import Normal, Prior, Uniform
from jaxunfold.model.systematics.simulated import SystematicsLike, Variation, as_systematics
from jaxunfold.model.systematics.systematic import Systematic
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
