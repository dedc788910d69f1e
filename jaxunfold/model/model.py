"""The model: a response, a spectrum, a likelihood, a penalty, backgrounds and systematics."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from types import UnionType
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Displayed,
    Extra,
    Float,
    InputError,
    Pytree,
    Scalar,
    as_floats,
    compiled,
    dense,
    is_traced,
    memoized,
    name_bins,
    replace,
    resized,
    room_for,
    text_labels,
)
from jaxunfold.detector import Binning, Counts, CountsLike, Numbered, Response, as_measured, as_values
from jaxunfold.model.backgrounds import UNNAMED, Background, BackgroundLike, Backgrounds, OffRegion, as_backgrounds
from jaxunfold.model.likelihoods.base import Likelihood
from jaxunfold.model.likelihoods.poisson import Poisson
from jaxunfold.model.pooling import Windows
from jaxunfold.model.regularizers.base import PenalisedBins, Regularizer, Unregularized
from jaxunfold.model.spectra.base import Spectrum
from jaxunfold.model.spectra.bins import Bins
from jaxunfold.model.spectra.smooth import SmoothSpectrum, Species
from jaxunfold.model.systematics.built_in import built_in_systematics
from jaxunfold.model.systematics.effects import Change
from jaxunfold.model.systematics.nuisances import Nuisances, add_changes
from jaxunfold.model.systematics.priors import Prior
from jaxunfold.model.systematics.simulated import SystematicsLike, as_systematics
from jaxunfold.model.systematics.systematic import Systematic
from jaxunfold.model.systematics.weights import keep_positive

# Past either of these a Hessian takes seconds a step, and a binned fit forms none.
MOST_DENSE_BINS = 2_000
MOST_DENSE_CELLS = 20_000_000
# A summary names no more nuisances than fit on a few lines.
MOST_NAMES = 12
BINS = Bins()
POISSON = Poisson()
UNREGULARIZED = Unregularized()


class Model(Displayed, Pytree):
    r"""The counts that a true spectrum is expected to give, and what is minimised to find that spectrum.

    $$
    \mu_i = w_i(\xi) \sum_j A_{ij}(\xi) \, f_j + b_i(\xi)
    $$

    Here mu are the expected counts in the reco bins, A is the response, f are the true events in each bin, and b is the
    sum of the backgrounds. The nuisance parameters xi can move A and b, and put weights w on the signal.

    One model serves `fit`, `scan`, `sample`, `toys` and `validate`, while `unfold` builds its own. A model cannot be
    changed. It is a JAX pytree whose numbers are its leaves, so other values of the same shape compile nothing new.

    A background takes one of these forms, here and in every other method:

    | `background=` | Means |
    |---|---|
    | An array | Expected counts per reco bin, which are exact |
    | `Counts` or a histogram | The same, with variances that enter the errors. A bin that has one may be negative |
    | An `OffRegion` | A background that is measured in a region without signal |
    | A dict by data set | One background of joined data sets. Those that are left out have none |
    | A dict by other names | Several backgrounds, each in any form above. At most one is an `OffRegion` |

    Args:
        response: the `Response` A, at the nominal values of the nuisances.
        regularizer: `Tikhonov`, `LogTikhonov`, `MaxEnt`, a sum of these, your own, or None for no penalty.
        spectrum: `Bins()`, `Splines`, `ShapedSplines` or your own. For a response from `Response.join_species`, it
            may be a dict with `Splines` or `ShapedSplines` for each species.
        likelihood: `Poisson()`, `Gaussian(covariance)` or your own.
        background: in any form of the table.
        systematics: any number of `Systematic` and `Variation`, with up to 2,000 parameters in all.
        hessian_free: whether `Bins` are fitted by conjugate gradients, without a Hessian. That is the default, and
            the only way, beyond 2,000 true bins or 20 million matrix cells.

    Attributes:
        response: as given.
        regularizer: with its present values, such as `model.regularizer.tau`.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> model = ju.Model(response, background={"top": [20, 5], "fakes": [10, 5]})
        >>> print(ju.fit(model, [180, 160]).values.round(1))
        [100. 200.]
    """

    response: Response
    regularizer: Regularizer | None
    spectrum: Spectrum
    likelihood: Likelihood
    background: Background | dict[str, Background] | None
    systematics: tuple[Systematic, ...]
    backgrounds: Backgrounds | None
    sources: Nuisances
    dataset_sizes: tuple[int, ...] = eqx.field(static=True)
    hessian_free: bool = eqx.field(static=True)
    padded_datasets: Windows | None = eqx.field(default=None, kw_only=True)

    # Whether it is the model of `unfold`, whose values are linear in the counts and take no search.
    is_linear: ClassVar[bool] = False

    def __init__(
        self,
        response: Response,
        regularizer: Regularizer | None = None,
        spectrum: Spectrum | Mapping[str, SmoothSpectrum] = BINS,
        likelihood: Likelihood = POISSON,
        background: BackgroundLike | None = None,
        systematics: SystematicsLike = (),
        *,
        hessian_free: bool | None = None,
    ):
        spectrum = Species(spectrum) if isinstance(spectrum, Mapping) else spectrum
        self._set_folding(response, likelihood, background, systematics, None)
        _require("regularizer", regularizer, Regularizer | None, "a regularizer, such as LogTikhonov(tau, d)")
        _require("spectrum", spectrum, Spectrum, "a spectrum, such as Bins()")
        reco, true = response.shape
        large = true > MOST_DENSE_BINS or reco * true > MOST_DENSE_CELLS
        if large and hessian_free is False and spectrum.is_binned:
            raise InputError(
                f"a Hessian is formed for up to {MOST_DENSE_BINS:,} true bins and {MOST_DENSE_CELLS:,} matrix "
                f"cells, but the response is {reco} x {true}: leave hessian_free at its default"
            )

        self.hessian_free = spectrum.is_binned and (large if hessian_free is None else hessian_free)
        signed = likelihood.signed and (regularizer is None or not regularizer.needs_positive)
        spectrum = spectrum.bind(response.true_bins, signed)
        spectrum = spectrum.unpenalised(response.efficiency) if regularizer is None else spectrum
        self.spectrum = spectrum.normalised() if regularizer is None or regularizer.scale_free else spectrum
        self.regularizer = None if regularizer is None else _bound(regularizer, self.spectrum, response)

    def _set_folding(
        self,
        response: Response,
        likelihood: Likelihood,
        background: BackgroundLike | None,
        systematics: SystematicsLike,
        cells: Callable[[], Array] | None,
    ) -> None:
        """All that leads from a spectrum to counts. `cells` gives the counts of any finer cells that are fitted.

        They hold the events from beyond the true range, which otherwise get nuisances.
        """
        _require("response", response, Response, "a Response: wrap a matrix as Response(matrix)")
        _require("likelihood", likelihood, Likelihood, "Poisson() or Gaussian(covariance)")
        likelihood.check(response.shape[0])
        if not is_traced(response.matrix) and not response.efficiency.any():
            raise InputError("the response's matrix is all zeros: it measures nothing")
        self.response = response
        self.likelihood = likelihood
        self.dataset_sizes = tuple(part.size for part in response.reco_bins.species)
        parts = as_backgrounds(background, response.reco_bins, likelihood.signed)
        self.background = parts[UNNAMED] if list(parts) == [UNNAMED] else parts or None
        self.backgrounds = Backgrounds.of(parts) if parts else None
        self.systematics = as_systematics(systematics, response, self.backgrounds)
        built_in = built_in_systematics(response, cells is None)
        self.sources = Nuisances.of([*self.systematics, *built_in], response, self.backgrounds, cells)

    def with_regularizer(self, **fields: object) -> Model:
        """A copy of this model with other values for some arguments of its regularizer.

        Args:
            **fields: the new values by name, such as `tau` or `reference`. For the names in a sum of penalties, see
                `Regularizer.on`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> model = ju.Model(response, ju.Tikhonov(100.0, order=1))
            >>> print(model.with_regularizer(tau=5.0).regularizer.tau, model.regularizer.tau)
            5.0 100.0
        """
        if not fields:
            return self
        if self.regularizer is None:
            raise InputError(f"the model has no regularizer, so no {', '.join(fields)} to set")
        return replace(self, regularizer=_bound(self.regularizer.updated(**fields), self.spectrum, self.response))

    def with_inputs(self, background: BackgroundLike | None, systematics: Sequence[Systematic] = ()) -> Self:
        """This model with other samples of the same backgrounds and systematics."""
        other = self._constructor()(
            self.response, likelihood=self.likelihood, background=background, systematics=systematics
        )
        return replace(
            self, **{name: vars(other)[name] for name in ("background", "backgrounds", "systematics", "sources")}
        )

    def _constructor(self) -> Callable[..., Model]:
        return Model

    def with_numbers(self, numbers: Mapping[str, Array]) -> Self:
        """`with_regularizer` for checked values of `Regularizer.numbers`, which need no binning."""
        return replace(self, regularizer=self.penalizer.with_numbers(numbers)) if numbers else self

    def with_off_counts(self, counts: Float[Array, " reco"] | None) -> Self:
        """This model with other counts in its off region."""
        if counts is None:
            return self
        if self.backgrounds is None or self.off is None:
            raise InputError("off_counts needs a model whose background is an OffRegion")
        off = replace(self.off, counts=counts)
        is_off = lambda part: isinstance(part, OffRegion)  # noqa: E731
        background = jax.tree.map(lambda part: off if is_off(part) else part, self.background, is_leaf=is_off)
        return replace(self, background=background, backgrounds=replace(self.backgrounds, off=off))

    @memoized
    def bare(self) -> Model:
        """Without the binnings, names and inputs that compiled code does not need, and would be compiled for."""
        sources = self.sources
        response = self.response.folding
        outside = None if response.outside is None else replace(response.outside, shells=None, names=())
        return replace(
            self,
            response=replace(response, true_bins=None, reco_bins=None, fine=None, exposures=None, outside=outside),
            background=None,
            systematics=(),
            backgrounds=None if self.backgrounds is None else replace(self.backgrounds, names=()),
            sources=replace(sources, labels=(), priors=(), noise=sources.noise and sources.noise._replace(as_given=())),
        )

    def room(self, leading: int, **sizes: int) -> Extra:
        """`room_for` a method's own axes and those of this model."""
        reco, true = self.response.shape
        extra = room_for(leading, reco=reco, true=true, **sizes)
        return extra and extra | {"nuisance": self.sources.room}

    def padded(self, extra: Extra) -> Self:
        """The sizes of the data sets become arrays, so that no program depends on them."""
        return replace(self, dataset_sizes=(), padded_datasets=resized(self.datasets, extra))

    @property
    def datasets(self) -> Windows:
        """Each reco bin's data set. That of a bin which only pads is empty."""
        return self.padded_datasets or Windows.whole(self.dataset_sizes)

    @property
    def as_given(self) -> Self:
        """With the systematics as they were given, noise and all, and taken to be exact."""
        return self if self.sources.noise is None else replace(self, sources=self.sources.as_given)

    @property
    def _fed(self) -> Array:
        """The reco bins that the response or a background can fill."""
        response = self.response
        fed = response.matrix.sum(axis=1) > 0
        if response.outside is not None:
            fed = fed | response.outside.columns.any(axis=0)
        if self.backgrounds is not None:
            fed = fed | self.backgrounds.known.any(axis=0) | (False if self.off is None else self.off.alpha > 0)
        return fed

    @memoized
    def _unfed(self) -> Array | None:
        """The reco bins that nothing can fill, if there are any and they are known."""
        return None if self.likelihood.signed or is_traced(fed := self._fed) or fed.all() else ~fed

    def checked_counts(self, counts: CountsLike) -> Counts:
        """Counts in any accepted form as `Counts`, for a method of your own.

        They are refused if this model cannot have produced them, such as events in a reco bin that nothing fills.

        Args:
            counts: the measured counts per reco bin.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> print(ju.Model(response).checked_counts([150, 150]).counts)
            [150. 150.]
        """
        measured = as_measured("counts", counts, self.response.reco_bins, nonnegative=not self.likelihood.signed)
        if measured.variance is not None and self.off is not None:
            as_floats("counts beside an OffRegion", measured.counts, nonnegative=not self.likelihood.signed)
        if self._unfed is not None and not is_traced(measured) and (stray := self._unfed & (measured.counts > 0)).any():
            raise InputError(
                f"counts has {measured.counts[stray].sum():g} events in reco {name_bins(stray)}, which nothing can "
                "fill, neither the response nor a background: merge or drop these bins, or give a background"
            )
        return measured

    @property
    def penalizer(self) -> Regularizer:
        """The regularizer, or one that costs nothing."""
        return UNREGULARIZED if self.regularizer is None else self.regularizer

    @property
    def off(self) -> OffRegion | None:
        return None if self.backgrounds is None else self.backgrounds.off

    @property
    def off_mean(self) -> Scalar:
        """The background that an off region measures."""
        return 0.0 if self.off is None else self.off.mean

    @property
    def bins(self) -> Binning:
        """The response's true bins, which are those of a result."""
        return self.response.true_bins

    @property
    def nuisance_names(self) -> tuple[str, ...]:
        """The names of the nuisance parameters: first those of the systematics, then those of the response.

        A response that is made from events brings "underflow" and "overflow", for the events that migrate in from
        outside the true range. An open true bin brings one for its tail, such as "overflow slope".
        """
        return tuple(label.name for label in self.sources.labels)

    @property
    def modes(self) -> dict[str, Float[Array, "mode universe"]] | None:
        """By name, the `Systematic.modes` of those that have any."""
        return {each.name: each.modes for each in self.systematics if each.modes is not None} or None

    @property
    def priors(self) -> tuple[Prior, ...]:
        return self.sources.priors

    @property
    def size(self) -> int:
        """The number of parameters: those of the spectrum, and the profiled nuisances."""
        return self.spectrum.size + sum(self.sources.profiled)

    @memoized
    def efficiency(self) -> Float[Array, " true"]:
        """For each true bin, the chance that one of its events is measured in any reco bin."""
        return self.response.efficiency

    @property
    def floats_per_fit(self) -> int:
        """Roughly how many numbers the working arrays of one fit hold, for planning batches."""
        reco, true = self.response.shape
        if self.hessian_free:
            return 32 * (reco + true) + 4 * sum(np.size(leaf) for leaf in jax.tree.leaves(self.response.matrix))
        rows = reco if self.spectrum.is_binned else reco + 2 * true
        moved = sum(np.size(leaf) for leaf in jax.tree.leaves(self.sources.stacks))
        # Each fit inverts the covariance of the counts anew if its first estimate adds to it.
        correlated = max((np.size(leaf) for leaf in jax.tree.leaves(self.likelihood)), default=0)
        return rows * (self.size + self.sources.size) + 2 * self.size**2 + moved + 3 * correlated + 8 * reco

    def values(self, x: Float[Array, " parameter"]) -> Float[Array, " true"]:
        """The true events in each of the response's bins, at the parameters x.

        The vector x starts with the spectrum's own parameters. For `Bins` these are the values f themselves, but
        under `LogTikhonov` they are ln(1 + f / d), and under `MaxEnt` they are logarithms too. The profiled nuisances
        follow, each as its distance from its prior's centre: in units of sigma for `Normal`, and of half the range
        for `Uniform`.

        Args:
            x: the model's parameters, as in `Fit.params`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> model = ju.Model(response, ju.LogTikhonov(0.1, d=1.0, order=1))
            >>> print(model.values(np.log([101, 201])).round(1))
            [100. 200.]
        """
        return self.spectrum.values(x[: self.spectrum.size], self.penalizer)

    def nuisances(self, x: Float[Array, "... parameter"]) -> Float[Array, "... nuisance"]:
        """The nuisance parameters, in their own units."""
        return self.sources.at(x[..., self.spectrum.size :])

    def penalty(self, x: Float[Array, " parameter"]) -> Float[Array, ""]:
        return self.spectrum.penalty(x[: self.spectrum.size], self.penalizer)

    def expected(self, x: Float[Array, " parameter"]) -> Float[Array, " reco"]:
        """Expected counts, without a background that an off region measures."""
        return self.smear(self.values(x), self.nuisances(x))

    def fold(
        self, values: CountsLike, nuisances: ArrayLike | Mapping[str, float] | None = None
    ) -> Float[Array, " reco"]:
        """The expected counts of a true spectrum in each reco bin, backgrounds included.

        Args:
            values: the true events in each of the response's bins.
            nuisances: their values in their own units, as a vector in the order of `nuisance_names`, or as a dict.
                Those that are not given stay at the centres of their priors.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> model = ju.Model(response, background=[30, 10], systematics=ju.Systematic.rate("luminosity", 0.1))
            >>> print(model.fold([100, 200]), model.fold([100, 200], {"luminosity": 1}))
            [180. 160.] [195. 175.]
        """
        spectrum = as_values("values", values, self.response.true_bins or Numbered(self.response.shape[1]))
        xi: object = self.sources.centres if nuisances is None else nuisances
        if text_labels(nuisances) is not None:
            nuisances = dict(nuisances)  # type: ignore[arg-type]
        if isinstance(nuisances, Mapping):
            for name in nuisances.keys() - set(self.nuisance_names):
                raise InputError(f"the model has no nuisance {name!r}, only {self.nuisance_names}")
            xi = [nuisances.get(*pair) for pair in zip(self.nuisance_names, self.sources.centres, strict=True)]
        return fold_at(self.as_given.bare, spectrum, as_floats("nuisances", xi, (self.sources.size,)))

    def log_likelihood(self, x: ArrayLike, counts: CountsLike, off_means: ArrayLike | None = None) -> Float[Array, ""]:
        """The logarithm of the probability of the counts at the parameters x, for a sampler of your own.

        It is normalised, so it can be part of a larger model. Unlike a fit, it takes the response and any simulated
        background to be exact. Nuisances that are not profiled stay at their centres. A `hessian_free` model is
        refused, here and in `log_prior`.

        Args:
            x: the model's parameters; see `values`.
            counts: per reco bin. Weighted ones have no Poisson distribution, so they need a `Gaussian` likelihood.
            off_means: with an `OffRegion`, the expected off counts, which you sample too. The probability is then
                that of the on and the off counts, and the latter are Poisson.

        Examples:
            Each bin's chance of just its expected 150 counts is about 1 / sqrt(2 pi 150).

            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> print(ju.Model(response).log_likelihood([100, 200], [150, 150]).round(2))
            -6.85
        """
        measured = self.checked_counts(counts)
        if not (self.likelihood.signed or is_traced(measured) or (measured.variances() == measured.counts).all()):
            raise InputError("weighted counts have no normalised Poisson likelihood: use Gaussian(variances)")
        if (off_means is None) != (self.off is None):
            raise InputError("off_means, the expected off counts, must be given just if the model has an OffRegion")
        if off_means is not None:
            off_means = as_floats("off_means", off_means, measured.counts.shape, nonnegative=True)
        return _log_likelihood(self.bare, self._checked_parameters(x), measured.counts, off_means)

    def log_prior(self, x: ArrayLike) -> Float[Array, ""]:
        r"""The logarithm of the prior density at the parameters x, for a sampler of your own.

        The spectrum's prior is exp(-penalty). It is normalised, so it has the right dependence on the strength:

        $$
        \ln p = P_0 - P(x) + \frac{1}{2} \ln \mathrm{pdet}(H) - \frac{r}{2} \ln (2 \pi)
        $$

        Here P is the penalty, P0 its least value and H its Hessian, which has r eigenvalues above zero with the
        product pdet(H). The nuisances' priors are added, and outside the bounds of x the result is minus infinity.

        | Part of x | Its density |
        |---|---|
        | Bins under `Tikhonov` | Normal in f |
        | Bins under `LogTikhonov` | Normal in ln(1 + f / d). `sample` takes its density in f instead |
        | Plain `Splines` under `Tikhonov` | Normal in their coefficients |
        | Directions that the penalty does not see, such as a straight line | 1, which is improper |
        | A profiled nuisance | Standard normal, or flat from -1 to 1 for `Uniform`, or 1 for `Free` |

        The improper directions do not depend on tau, but evidences of different `order` or `ends` cannot be compared
        because of them. `MaxEnt` and other penalties that are not quadratic in x are refused, as is a proper prior
        that a bound cuts off. Under a JAX trace these give NaN.

        Args:
            x: the model's parameters; see `values`.

        Examples:
            A step of one standard deviation between the two bins costs a half.

            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> model = ju.Model(response, ju.Tikhonov(100.0, order=1))
            >>> print((model.log_prior([100, 110]) - model.log_prior([100, 100])).round(2))
            -0.5
        """
        found = _log_prior(self.bare, self._checked_parameters(x))
        if not is_traced(found) and np.isnan(found):
            raise InputError(
                "this prior has no known normalisation, being no normal one, or cut off by a bound: take Tikhonov or "
                "LogTikhonov on bins, or Tikhonov on plain splines, with an order of 1 or more"
            )
        return found

    def _checked_parameters(self, x: ArrayLike) -> Float[Array, " parameter"]:
        if self.is_linear or self.hessian_free:
            raise InputError("log densities need a Model that forms its Hessian, and not that of unfold")
        return as_floats("x", x, (self.size,))

    def smear(
        self, values: Float[Array, " true"], xi: Float[Array, " nuisance"], detail: Array | None = None
    ) -> Float[Array, " reco"]:
        """`expected` for a spectrum, and nuisances in their own units. `detail` is added to A f."""
        return self.combine(self.parts(values, xi, detail))

    def parts(
        self, values: Float[Array, " true"], xi: Float[Array, " nuisance"], detail: Array | None = None
    ) -> Change:
        """All that `combine` makes the expected counts of: the nominal signal, and the nuisances' changes."""
        signal = self.response.signal(values)
        return add_changes([Change(signal=signal), Change(signal=detail), self.sources.change(xi, values)])

    def combine(self, parts: Change) -> Float[Array, " reco"]:
        """The expected counts, each from its own reco bin's parts."""
        assert parts.signal is not None
        signal = parts.signal if parts.log_weights is None else parts.signal * jnp.exp(parts.log_weights)
        if self.backgrounds is None:
            return signal
        means = self.backgrounds.means
        varied = means if parts.shifts is None else means + parts.shifts
        varied = varied if parts.rates is None else varied * keep_positive(1 + parts.rates)
        varied = varied if parts.factors is None else varied * jnp.where(parts.factors < -1, 0.0, 1 + parts.factors)
        return signal + (varied - means + self.backgrounds.known).sum(axis=0)

    def nuisance_jacobian(
        self, values: Float[Array, " true"], xi: Float[Array, " nuisance"], detail: Array | None = None
    ) -> Float[Array, "nuisance reco"]:
        """d `smear` / dz, for all nuisances, profiled or not."""
        along = jax.linearize(self.combine, self.parts(values, xi, detail))[1]
        return jax.vmap(along)(self.completed(self.sources.slopes(xi, values)))

    def nuisance_steps(
        self, sizes: Array, values: Float[Array, " true"], xi: Float[Array, " nuisance"], detail: Array | None = None
    ) -> Float[Array, "nuisance reco"]:
        """`smear`, if one z alone moves by its entry in `sizes`."""
        parts = self.parts(values, xi, detail)
        steps = self.completed(self.sources.steps(xi, values, sizes))
        return jax.vmap(lambda step: self.combine(jax.tree.map(jnp.add, parts, step)))(steps)

    def completed(self, changes: Change) -> Change:
        """The nuisances' `changes`, with zeros for the signal if no effect moves it."""
        return add_changes([changes, Change(signal=jnp.zeros((self.sources.size, self.response.shape[0])))])

    def signal_weights(self, xi: Float[Array, " nuisance"]) -> Scalar:
        """w(xi): the product of the systematics' weights, per reco bin."""
        log_weights = self.sources.change(xi, jnp.zeros(self.response.shape[1])).log_weights
        return 1.0 if log_weights is None else jnp.exp(log_weights)

    def matrix_at(self, xi: Float[Array, " nuisance"] | None) -> Float[Array, "reco true"]:
        """A(xi), dense, with the feed-in and the fakes, and before the weights. None stands for no nuisances at all."""
        response = self.response.folding
        matrix = dense(response.matrix)
        if (outside := response.outside) is not None:
            matrix = matrix + outside.columns.T @ outside.anchors
        change = None if xi is None else self.sources.matrix_change(xi, self.response.shape[1])
        return matrix if change is None else matrix + change

    @property
    def has_prediction_variance(self) -> bool:
        from_backgrounds = None if self.backgrounds is None else self.backgrounds.squares
        parts = (self.response.variance, self.response.outside, from_backgrounds, self.sources.noise)
        return any(each is not None for each in parts)

    def prediction_variance(self, values: Float[Array, " true"]) -> Float[Array, " reco"] | None:
        """What the simulation's finite size adds to each reco bin's variance, where it is known."""
        terms = [self.response.signal_variance(values), None if self.backgrounds is None else self.backgrounds.variance]
        if (noise := self.sources.noise) is not None:
            terms.append(noise.variances(self.response.signal(values)).sum(axis=0))
        known = [term for term in terms if term is not None]
        return sum(known[1:], known[0]) if known else None

    def unresolved_shifts(
        self, values: Float[Array, " true"], detail: Array | None = None
    ) -> Float[Array, "nuisance reco"] | None:
        """What does not pass the noise in each nuisance's shift of the counts. It is propagated, and not fitted."""
        sources = self.sources
        if sources.noise is None or not sources.noise.unresolved:
            return None
        rest = replace(self, sources=replace(sources, stacks=sources.noise.unresolved))
        at = (values, sources.centres, detail)
        return rest.nuisance_steps(np.minimum(sources.spread, 1), *at) - rest.smear(*at)

    def shared_events_covariance(self, values: Float[Array, " true"], gain: Float[Array, "bin reco"]) -> Scalar:
        """What `gain @ counts` has beyond `prediction_variance`, as a column's cells share their generated events."""
        response = self.response.folding
        if response.variance is None or response.generated_variance is None:
            return 0.0
        folded = gain @ dense(response.matrix)
        scaled = folded * values**2
        half = (scaled * response.generated_variance / 2 - gain @ dense(response.variance) * values**2) @ folded.T
        return half + half.T

    def summary(self) -> dict[str, str]:
        facts = {
            "bins": "{} reco, {} true".format(*self.response.shape),
            "spectrum": f"{type(self.spectrum).__name__}, {self.spectrum.size} parameters",
            "likelihood": type(self.likelihood).__name__,
            "regularizer": "none" if self.regularizer is None else self.regularizer.describe(),
        }
        if (backgrounds := self.backgrounds) is not None:
            for name, means, measured in zip(backgrounds.names, backgrounds.means, backgrounds.measured, strict=True):
                label = name if name == UNNAMED else f"background {name}"
                facts[label] = f"{means.sum():.6g} events" + ", from an off region" * measured
        if names := self.nuisance_names:
            more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
            facts["nuisances"] = ", ".join(names[:MOST_NAMES]) + more
        return facts

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file that `jaxunfold.load` reads back.

        Args:
            path: the file, which is replaced if it exists.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ju.Model(response, background=[30, 10]).save("model.npz")
            >>> print(ju.load("model.npz").fold([100, 200]))
            [180. 160.]
        """
        from jaxunfold.io.storage import save

        save(self, path)


@compiled
def fold_at(model: Model, values: Float[Array, " true"], xi: Float[Array, " nuisance"]) -> Float[Array, " reco"]:
    """`Model.fold`, for checked arrays."""
    expected = model.smear(values, xi) + model.off_mean
    # A response moved past its alternative can dip below zero in a nearly empty bin.
    return expected if model.likelihood.signed else jnp.where(expected < 0, 0.0, expected)


@compiled
def _log_likelihood(model: Model, x: Array, counts: Array, off_means: Array | None) -> Float[Array, ""]:
    expected = fold_at(model.with_off_counts(off_means), model.values(x), model.nuisances(x))
    on = model.likelihood.log_probability(expected, counts)
    return on if model.off is None or off_means is None else on + POISSON.log_probability(off_means, model.off.counts)


@compiled
def _log_prior(model: Model, x: Array) -> Float[Array, ""]:
    own, z = jnp.split(x, [model.spectrum.size])
    return model.spectrum.log_prior(own, model.penalizer) + model.sources.log_prior(z)


def _bound(regularizer: Regularizer, spectrum: Spectrum, response: Response) -> Regularizer:
    cells = PenalisedBins(*spectrum.penalised_cells(response.true_bins), response)
    if not len(cells.index):
        raise InputError("a shape without breaks leaves nothing to regularise: drop the regularizer")
    return regularizer.bind(cells)


def _require(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        raise InputError(f"{name} is {found}, but must be {wanted}")
