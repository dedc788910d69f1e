"""Systematic uncertainties, as nuisance parameters of the model."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins, namespace
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.binning import Binning, Numbered, as_binning
from jaxunfold.detector.columns import as_column
from jaxunfold.detector.histograms import is_histogram
from jaxunfold.detector.matrices import add_at, as_matrix
from jaxunfold.detector.measured import as_measured
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.model.systematics.effects import BackgroundScale, Effect, Morph, Polynomial, WeightFunction
from jaxunfold.model.systematics.priors import Normal, Prior, Uniform
from jaxunfold.model.systematics.weights import fit_events, fit_sets, monomials

STANDARD = Normal(0.0, 1.0)

Names = str | Sequence[str]
Priors = Prior | Sequence[Prior]


class Systematic(Pytree):
    """Named nuisance parameters, their priors and their effect. Build one with a `from_...` constructor.

    The weights of all systematics multiply the expected signal of each reco bin. They are not
    renormalised. Where several names are allowed, `prior` is one for all or a list.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    priors: tuple[Prior, ...]
    effect: Effect

    def __init__(self, name: Names, prior: Priors, effect: Effect):
        self.names = _names(name)
        self.priors = tuple(prior) if isinstance(prior, list | tuple) else (prior,) * len(self.names)  # type: ignore[assignment]
        if len(self.priors) != len(self.names) or not all(isinstance(p, Prior) for p in self.priors):
            raise InputError(f"systematic {self.name!r} needs a Normal or Uniform prior for each parameter")
        self.effect = effect

    @property
    def name(self) -> str:
        return ", ".join(self.names)

    def weights(self, xi: ArrayLike) -> Array:
        """The factor on each reco bin's signal at these parameter values."""
        xi = as_floats(f"the parameters of {self.name!r}", xi).ravel()
        if len(xi) != len(self.names):
            raise InputError(f"systematic {self.name!r} takes {len(self.names)} values, not {len(xi)}")
        return self.effect.signal_weights(xi)

    @classmethod
    def from_sets(
        cls,
        name: Names,
        points: ArrayLike,
        histograms: Any,
        nominal: ArrayLike = 0.0,
        prior: Priors = STANDARD,
        degree: int = 1,
        variances: ArrayLike | None = None,
    ) -> "Systematic":
        """Fit a polynomial, 1 at `nominal`, to each reco bin of simulation sets made at `points`.

        `histograms[point, reco bin]` must be normalised to the same exposure. The sets' errors are
        `variances`, or those that the histograms carry, or else Poisson. With several names, `points`
        is [point, parameter] and each parameter has its own powers.
        """
        label, count = f"systematic {name!r}", len(_names(name))
        points = as_floats(f"points of {label}", points)
        points = as_floats(f"points of {label}", points[:, None] if points.ndim == 1 else points, (None, count))
        nominal = _per_parameter(f"nominal of {label}", nominal, count)
        contents, carried = _read_sets(f"histograms of {label}", histograms, len(points))
        if variances is not None:
            carried = as_floats(f"variances of {label}", variances, contents.shape, nonnegative=True)
        _check_degree(label, degree)
        if not is_traced(points):
            spread = (points - points.mean(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-300)
            if np.linalg.matrix_rank(monomials(spread, degree)) < 1 + count * degree:
                raise InputError(f"{label} has too few distinct points for a polynomial of degree {degree}")
        coefficients = fit_sets(points - nominal, contents, carried, degree)
        return cls(name, prior, Polynomial(coefficients, nominal, np.ones(())))

    @classmethod
    def from_events(
        cls,
        name: str,
        values: ArrayLike,
        reco: ArrayLike,
        reco_bins: Binning | ArrayLike,
        sampled: Prior,
        *,
        weights: ArrayLike | None = None,
        nominal: ArrayLike | None = None,
        prior: Prior | None = None,
        degree: int = 1,
    ) -> "Systematic":
        """From the detected events of one simulation in which the parameter varies event by event.

        `values` holds each event's parameter, and `sampled` is the distribution that the generated events
        drew it from. `prior` defaults to `sampled`, and `nominal` to its centre.
        """
        label, bins = f"systematic {name!r}", as_binning("reco_bins", reco_bins)
        _check_degree(label, degree)
        if not isinstance(sampled, Prior):
            raise InputError(f"sampled of {label} must be a Normal or a Uniform")
        slot = bins.index(reco) + 1
        values = as_column(f"values of {label}", values, len(slot))
        weights = np.ones(len(slot)) if weights is None else as_column("weights", weights, len(slot))
        if not is_traced(values, sampled):
            reach = np.abs(values - sampled.centre).max(initial=0) / sampled.width
            if reach > (1 + 1e-6 if isinstance(sampled, Uniform) else 8):
                raise InputError(f"values of {label} lie outside the distribution given as sampled")
        nominal = _per_parameter(f"nominal of {label}", sampled.centre if nominal is None else nominal, 1)
        terms = monomials(((values - nominal) / sampled.width)[:, None], degree)
        sums = [add_at(slot, weights * term, bins.size + 1)[1:] for term in terms.T]
        events = add_at(slot, None, bins.size + 1)[1:]
        coefficients = fit_events(namespace(sums).stack(sums), events, sampled, nominal[0], degree)
        return cls(name, prior or sampled, Polynomial(coefficients, nominal, np.ones(())))

    @classmethod
    def from_slopes(
        cls,
        name: Names,
        slopes: ArrayLike,
        nominal: ArrayLike = 0.0,
        prior: Priors = STANDARD,
        offset: ArrayLike = 1.0,
    ) -> "Systematic":
        """The weights `offset + slopes * (xi - nominal)`; with several names, `slopes[parameter, bin]`."""
        label, count = f"systematic {name!r}", len(_names(name))
        slopes = as_floats(f"slopes of {label}", slopes)
        if count > 1 and (slopes.ndim != 2 or len(slopes) != count):
            raise InputError(f"slopes of {label} must have shape ({count}, bins), not {slopes.shape}")
        offset = as_floats(f"offset of {label}", offset).ravel()
        slopes = slopes.reshape(count, 1, -1)
        if 1 not in (offset.size, slopes.shape[-1]) and offset.size != slopes.shape[-1]:
            raise InputError(f"{label} has {offset.size} offsets for {slopes.shape[-1]} bins")
        return cls(name, prior, Polynomial(slopes, _per_parameter(f"nominal of {label}", nominal, count), offset))

    @classmethod
    def from_function(
        cls, name: Names, function: Callable, prior: Priors = STANDARD, arguments: Sequence[Any] = ()
    ) -> "Systematic":
        """The weights `function(xi, *arguments)`, for any JAX function; xi is a vector for a list of names.

        Pass arrays that change, or that gradients should reach, as `arguments`.
        """
        return cls(name, prior, WeightFunction(function, tuple(arguments), isinstance(name, str)))

    @classmethod
    def from_responses(
        cls,
        name: str,
        up: Response | ArrayLike,
        down: Response | ArrayLike | None = None,
        prior: Prior = STANDARD,
    ) -> "Systematic":
        """Move the response to an alternative one, `up`, at xi = 1 and, if given, to `down` at xi = -1."""

        def matrix(label: str, given: Any) -> Any:
            return given.matrix if isinstance(given, Response) else as_matrix(f"{label} of {name!r}", given)

        return cls(name, prior, Morph(matrix("up", up), None if down is None else matrix("down", down)))

    @classmethod
    def rate(cls, name: str, uncertainty: ArrayLike, prior: Prior = STANDARD) -> "Systematic":
        """The signal times `1 + uncertainty * xi`. An array limits it to some reco bins, or one data set."""
        return cls.from_slopes(name, uncertainty, prior=prior)

    @classmethod
    def background(cls, name: str, uncertainty: ArrayLike, prior: Prior = STANDARD) -> "Systematic":
        """The background times `1 + uncertainty * xi`; `uncertainty` is one number or one per reco bin."""
        return cls(name, prior, BackgroundScale(as_floats(f"uncertainty of {name!r}", uncertainty).ravel()))

    def check(self, response: Response) -> None:
        """Refuse an effect that does not fit the response."""
        effect, label, shapes = self.effect, f"systematic {self.name!r}", []
        if isinstance(effect, Morph):
            for matrix in (effect.up, effect.down):
                if matrix is not None and matrix.shape != response.shape:
                    raise InputError(f"{label} has a matrix of shape {matrix.shape}, not {response.shape}")
        elif isinstance(effect, Polynomial):
            shapes = [effect.coefficients.shape[2:], effect.offset.shape]
        elif isinstance(effect, BackgroundScale):
            shapes = [effect.uncertainty.shape]
        elif isinstance(effect, WeightFunction):
            centre = [prior.centre for prior in self.priors]
            weights = effect.unclipped(jax.numpy.asarray(centre))
            shapes = [weights.shape]
            if not is_traced(weights) and (bad := ~(np.isfinite(weights) & (np.asarray(weights) >= 0))).any():
                where = name_bins(np.atleast_1d(bad))
                raise InputError(f"{label} gives a negative or non-finite weight at its prior's centre, in {where}")
        for shape in shapes:
            if shape not in ((), (1,), response.shape[:1]):
                raise InputError(f"{label} has weights of shape {shape}, for {response.shape[0]} reco bins")


def _names(name: Names) -> tuple[str, ...]:
    names = tuple(name) if isinstance(name, list | tuple) else (name,)
    if not names or not all(isinstance(each, str) for each in names):
        raise InputError(f"a systematic's name must be text, or a list of texts, not {name!r}")
    return names  # type: ignore[return-value]


def _per_parameter(name: str, values: ArrayLike, count: int) -> Array:
    values = as_floats(name, values).ravel()
    if len(values) not in (1, count):
        raise InputError(f"{name} must have {count} values, not {len(values)}")
    return values * np.ones(count)


def _check_degree(label: str, degree: int) -> None:
    if degree not in range(1, 9):
        raise InputError(f"degree of {label} must be a whole number from 1 to 8, not {degree!r}")


def _read_sets(name: str, histograms: Any, count: int) -> tuple[Array, Array]:
    """The contents and variances, as [point, bin]."""
    if len(histograms) != count:
        raise InputError(f"{name} must have a row for each of the {count} points, but has {len(histograms)}")
    sets: list[Array] = []
    for k, one in enumerate(histograms):
        size = np.size(one.values() if is_histogram(one) else getattr(one, "counts", one))
        if sets and size != len(sets[0]):
            raise InputError(f"{name} differ in length: row {k} has {size} bins, and row 0 has {len(sets[0])}")
        sets.append(as_measured(f"row {k} of {name}", one, Numbered(size), nonnegative=True))
    xp = namespace(sets)
    variances = [one.counts if one.variance is None else one.variance for one in sets]
    return xp.stack([one.counts for one in sets]), xp.stack(variances)
