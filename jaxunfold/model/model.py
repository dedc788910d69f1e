"""The model: a response, a spectrum, a likelihood, a penalty, a background and systematics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins, namespace, replace, to_host
from jaxunfold._core.compiling import compiled
from jaxunfold._core.display import Displayed
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import dense
from jaxunfold.detector.binning import Numbered
from jaxunfold.detector.measured import Measured, as_measured
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.model.likelihoods import Gaussian, Likelihood, Poisson
from jaxunfold.model.regularizers.base import Cells, Regularizer, Unregularized
from jaxunfold.model.spectra.base import Bins, Spectrum
from jaxunfold.model.spectra.smooth import Species
from jaxunfold.model.systematics.effects import BackgroundScale, Effect
from jaxunfold.model.systematics.priors import Prior, Uniform
from jaxunfold.model.systematics.systematic import STANDARD, Systematic

# Past either of these a binned fit forms no Hessian.
MOST_DENSE_BINS, MOST_DENSE_CELLS = 2_000, 20_000_000
MOST_NUISANCES = 1_000

BINS, POISSON = Bins(), Poisson()


class Model(Displayed, Pytree):
    """Expected counts `w(xi) * (A @ f) + b`, and what is minimised to find f.

    Args:
        regularizer: `Tikhonov`, `LogTikhonov`, `MaxEnt`, your own, or None.
        spectrum: `Bins()`, `Splines`, `ShapedSplines`, or a dict of splines with one for each species.
        likelihood: `Poisson()` or `Gaussian(covariance)`.
        background: expected counts per reco bin, or an `OffRegion`.
        systematics: any number of `Systematic`.
        hessian_free: solve by conjugate gradients; chosen from the size by default.

    The parameters x of a model are those of its spectrum, then its nuisances in standard coordinates.
    """

    response: Response
    regularizer: Regularizer | None
    spectrum: Spectrum
    likelihood: Likelihood
    background: Array | OffRegion | None
    background_variance: Array | None
    systematics: tuple[Systematic, ...]
    hessian_free: bool = eqx.field(static=True)

    def __init__(
        self,
        response: Response,
        regularizer: Regularizer | None = None,
        spectrum: Spectrum | Mapping[str, Any] = BINS,
        likelihood: Likelihood = POISSON,
        background: ArrayLike | OffRegion | None = None,
        systematics: Systematic | Sequence[Systematic] = (),
        *,
        hessian_free: bool | None = None,
    ):
        spectrum = Species(spectrum) if isinstance(spectrum, Mapping) else spectrum
        systematics = (systematics,) if isinstance(systematics, Systematic) else tuple(systematics)
        _require("response", response, Response, "a Response: wrap a matrix as Response(matrix)")
        _require("regularizer", regularizer, Regularizer | None, "a regularizer, such as LogTikhonov(tau, d)")
        _require("spectrum", spectrum, Spectrum, "a spectrum, such as Bins()")
        _require("likelihood", likelihood, Likelihood, "Poisson() or Gaussian(covariance)")
        reco, true = response.shape
        if isinstance(likelihood, Gaussian) and len(likelihood.covariance) != reco:
            raise InputError(f"covariance is for {len(likelihood.covariance)} bins, not the {reco} reco bins")
        if not is_traced(response.matrix) and not response.efficiency.any():
            raise InputError("the response's matrix is all zeros: it measures nothing")

        signed = isinstance(likelihood, Gaussian) and (regularizer is None or not regularizer.needs_positive)
        self.response, self.likelihood, self.systematics = response, likelihood, systematics
        self.spectrum = spectrum.bind(response.true_bins, signed)
        if regularizer is None or regularizer.scale_free:
            self.spectrum = self.spectrum.normalised()
        cells = Cells(*self.spectrum.penalised_cells(response.true_bins), response)
        if regularizer is not None and not len(cells.index):
            raise InputError("a shape without breaks leaves nothing to regularise: drop the regularizer")
        self.regularizer = None if regularizer is None else regularizer.bind(cells)
        self.background, self.background_variance = _as_background(background, response, likelihood)
        large = true > MOST_DENSE_BINS or reco * true > MOST_DENSE_CELLS
        self.hessian_free = isinstance(spectrum, Bins) and (large if hessian_free is None else hessian_free)
        if large and hessian_free is False and isinstance(spectrum, Bins):
            raise InputError(
                f"a Hessian is formed for up to {MOST_DENSE_BINS:,} true bins and {MOST_DENSE_CELLS:,} matrix "
                f"cells, but the response is {reco} x {true}: leave hessian_free at its default"
            )
        self._check_systematics()

    def _check_systematics(self) -> None:
        for systematic in self.systematics:
            _require("each of systematics", systematic, Systematic, "a Systematic")
            systematic.check(self.response)
            if isinstance(systematic.effect, BackgroundScale) and self.background is None:
                raise InputError(f"systematic {systematic.name!r} scales a background, but the model has none")
        names = self.nuisance_names
        if len(names) > MOST_NUISANCES:
            raise InputError(f"{len(names)} nuisance parameters are past the limit of {MOST_NUISANCES:,}")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"two nuisance parameters have the name {repeated[0]!r}")

    def checked_counts(self, counts: Any) -> Measured:
        """Counts in any accepted form, refused unless this model can have produced them."""
        signed = isinstance(self.likelihood, Gaussian)
        measured = as_measured("counts", counts, self.response.reco_bins, nonnegative=not signed)
        if signed or is_traced(measured, self.response.matrix, self.response.outside, self.background):
            return measured
        fed = self.response.matrix.sum(axis=1) > 0
        if self.response.outside is not None:
            fed |= self.response.outside.columns.any(axis=0)
        if self.background is not None:
            fed |= (self.background.alpha if isinstance(self.background, OffRegion) else self.background) > 0
        if (stray := ~fed & (measured.counts > 0)).any():
            raise InputError(
                f"counts has {measured.counts[stray].sum():g} events in reco {name_bins(stray)}, which neither the "
                "response nor a background can fill: merge or drop these bins, or give a background"
            )
        return measured

    def bare(self) -> "Model":
        """This model without the binnings, which compiled code does not need."""
        return replace(self, response=replace(self.response, true_bins=None, reco_bins=None, fine=None))

    def with_regularizer(self, **fields: Array) -> "Model":
        """This model with other values for fields of its regularizer, such as `tau`."""
        return replace(self, regularizer=replace(self.regularizer, **fields)) if fields else self

    @property
    def penalizer(self) -> Regularizer:
        """The regularizer, or one that costs nothing."""
        return Unregularized() if self.regularizer is None else self.regularizer

    @property
    def nuisance_names(self) -> tuple[str, ...]:
        """Those of the systematics, then the sides from which events migrate into the true range."""
        sides = () if self.response.outside is None else self.response.outside.names
        return (*(name for systematic in self.systematics for name in systematic.names), *sides)

    @property
    def priors(self) -> tuple[Prior, ...]:
        given = tuple(prior for systematic in self.systematics for prior in systematic.priors)
        return given + (STANDARD,) * (len(self.nuisance_names) - len(given))

    @property
    def flat(self) -> np.ndarray:
        """Which nuisances have a flat prior."""
        return np.array([isinstance(prior, Uniform) for prior in self.priors], bool)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest value of each parameter."""
        reach, size = np.where(self.flat, 1.0, np.inf), self.spectrum.size
        return np.append(np.full(size, self.spectrum.lower), -reach), np.append(np.full(size, np.inf), reach)

    def values(self, x: Array) -> Array:
        """True events per bin."""
        return self.spectrum.values(x[: self.spectrum.size], self.penalizer)

    def nuisances(self, x: Array) -> Array:
        """The nuisance parameters, in their own units; x may have leading axes."""
        xp = namespace(x, self.priors)
        centres, widths = (xp.array([getattr(p, name) for p in self.priors]) for name in ("centre", "width"))
        return centres + widths * x[..., self.spectrum.size :]

    def penalty(self, x: Array) -> Array:
        return self.spectrum.penalty(x[: self.spectrum.size], self.penalizer)

    def expected(self, x: Array) -> Array:
        """Expected counts, without a background that an off region measures."""
        return self.smear(self.values(x), self.nuisances(x))

    def fold(self, values: ArrayLike, nuisances: ArrayLike | Mapping[str, float] | None = None) -> Array:
        """The expected counts of a true spectrum, background included.

        `nuisances` is a vector in the order of `nuisance_names`, or a dict; the rest are at their centres.
        """
        values = as_measured("values", values, self.response.true_bins or Numbered(self.response.shape[1])).counts
        if nuisances is None or isinstance(nuisances, Mapping):
            given = dict(nuisances or {})
            nuisances = [given.pop(n, p.centre) for n, p in zip(self.nuisance_names, self.priors, strict=True)]
            if given:
                raise InputError(f"the model has no nuisance {next(iter(given))!r}, only {self.nuisance_names}")
        return to_host(_fold(self.bare(), values, as_floats("nuisances", nuisances, (len(self.priors),))))

    def smear(self, values: Array, xi: Array) -> Array:
        """`expected` for a spectrum and nuisances in their own units."""
        nominal = self.response.matrix @ values
        signal = nominal + sum(share * (matrix @ values - nominal) for share, matrix in self._mixture(xi))
        if (outside := self.response.outside) is not None:
            signal += (self._outside_factors(xi) * (outside.anchors @ values)) @ outside.columns
        signal *= self.signal_weights(xi)
        if self.background is None:
            return signal
        scale = _product(effect.background_weights(own) for effect, own in self._effects(xi))
        if isinstance(self.background, OffRegion):
            return signal + (scale - 1) * self.background.mean
        return signal + scale * self.background

    def signal_weights(self, xi: Array) -> Array:
        """w(xi): the product of the systematics' weights, per reco bin."""
        return _product(effect.signal_weights(own) for effect, own in self._effects(xi))

    @property
    def has_fixed_matrix(self) -> bool:
        """Whether `matrix_at` is the response's own matrix, whatever the nuisances."""
        return self.response.outside is None and not self._mixture(jnp.zeros(len(self.priors)))

    def matrix_at(self, xi: Array) -> Array:
        """A(xi), dense, and before the weights."""
        nominal = dense(self.response.matrix)
        matrix = nominal + sum(share * (dense(other) - nominal) for share, other in self._mixture(xi))
        if (outside := self.response.outside) is None:
            return matrix
        factors = self._outside_factors(xi)
        return matrix + sum(factors[k] * jnp.outer(outside.columns[k], outside.anchors[k]) for k in range(len(factors)))

    @property
    def has_prediction_variance(self) -> bool:
        known = (self.response.variance, self.response.outside, self.background_variance)
        return any(each is not None for each in known)

    def prediction_variance(self, values: Array) -> Array | None:
        """What the simulation's finite size adds to each reco bin's variance, where it is known."""
        response, terms = self.response, []
        if response.variance is not None:
            terms.append(response.variance @ values**2)
        if response.outside is not None:
            terms.append((response.outside.anchors @ values) ** 2 @ response.outside.variance)
        if self.background_variance is not None:
            terms.append(self.background_variance)
        return sum(terms) if terms else None

    def simulation_covariance(self, values: Array, gain: Array) -> Array:
        """The covariance that the simulation's finite size gives to `gain @ counts`."""
        response, variance = self.response, self.prediction_variance(values)
        if variance is None:
            return np.zeros((len(gain), len(gain)))
        covariance = gain * variance @ gain.T
        if response.variance is None or response.generated_variance is None:
            return covariance
        # A column's cells share their generated events: what one gains, the others lose.
        folded = gain @ dense(response.matrix)
        scaled = folded * values**2
        shared = gain @ dense(response.variance) @ scaled.T
        return covariance + scaled * response.generated_variance @ folded.T - shared - shared.T

    def _effects(self, xi: Array) -> Iterator[tuple[Effect, Array]]:
        start = 0
        for systematic in self.systematics:
            yield systematic.effect, xi[start : (start := start + len(systematic.names))]

    def _mixture(self, xi: Array) -> list[tuple[Array, Any]]:
        return [pair for effect, own in self._effects(xi) for pair in effect.mixture(own)]

    def _outside_factors(self, xi: Array) -> Array:
        assert self.response.outside is not None
        return jnp.exp(self.response.outside.uncertainty * xi[-len(self.response.outside.names) :])

    def summary(self) -> dict[str, str]:
        facts = {
            "bins": "{} reco, {} true".format(*self.response.shape),
            "spectrum": f"{type(self.spectrum).__name__}, {self.spectrum.size} parameters",
            "likelihood": type(self.likelihood).__name__,
            "regularizer": "none" if self.regularizer is None else self.regularizer.describe(),
        }
        if isinstance(self.background, OffRegion):
            facts["background"] = f"{self.background.mean.sum():.6g} events, from an off region"
        elif self.background is not None:
            facts["background"] = f"{self.background.sum():.6g} events"
        if self.nuisance_names:
            facts["nuisances"] = ", ".join(self.nuisance_names)
        return facts

    def save(self, path: Any) -> None:
        """Write a file that `jaxunfold.load` reads back."""
        from jaxunfold.io.storage import save

        save(self, path)


@compiled
def _fold(model: Model, values: Array, xi: Array) -> Array:
    expected = model.smear(values, xi)
    if isinstance(model.background, OffRegion):
        expected += model.background.mean
    # A response moved past its alternative can dip below zero in a nearly empty bin.
    return expected if isinstance(model.likelihood, Gaussian) else jnp.where(expected < 0, 0.0, expected)


def _product(factors: Iterator[Array]) -> Array:
    product = jnp.ones(())
    for factor in factors:
        product *= factor
    return product


def _require(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        raise InputError(f"{name} is {found}, but must be {wanted}")


def _as_background(background: Any, response: Response, likelihood: Likelihood) -> tuple[Any, Array | None]:
    reco = response.shape[0]
    if isinstance(background, OffRegion) and len(background.counts) != reco:
        raise InputError(f"background has {len(background.counts)} off counts, for {reco} reco bins")
    if background is None or isinstance(background, OffRegion):
        return background, None
    signed = isinstance(likelihood, Gaussian)
    given = as_measured("background", background, response.reco_bins, nonnegative=not signed)
    return given.counts, given.variance
