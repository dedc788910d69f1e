"""Systematic uncertainties, as nuisance parameters of the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Float,
    InputError,
    Matrix,
    Pytree,
    Sparse,
    aligned,
    as_floats,
    in_name_order,
    is_pandas,
    is_traced,
    ratio,
    refuse_fork,
    unlabelled,
    xp,
)
from jaxunfold.detector import (
    BinsLike,
    Counts,
    CountsLike,
    Events,
    Response,
    Simulation,
    as_binning,
    as_column,
    as_flat_counts,
)
from jaxunfold.model.backgrounds import UNNAMED
from jaxunfold.model.systematics import variations
from jaxunfold.model.systematics.effects import BackgroundFactor, BackgroundRate, Effect, Polynomial, WeightFunction
from jaxunfold.model.systematics.priors import STANDARD, FreeFactor, Normal, Prior, Uniform
from jaxunfold.model.systematics.variations import VariationLike
from jaxunfold.model.systematics.weights import fit_events, fit_sets, monomials

if TYPE_CHECKING:
    import pandas as pd

Rows = TypeVar("Rows")
Names: TypeAlias = str | Sequence[str]
Priors: TypeAlias = Prior | Sequence[Prior]

# Higher powers follow the noise of any simulation.
MOST_DEGREE = 8
# No sample of events reaches so many standard deviations.
FURTHEST_DRAW = 8.0


class Systematic(Pytree):
    """A systematic uncertainty: named nuisance parameters xi, their priors, and their effect on the expected counts.

    Build one with a constructor below, and call the class itself only for an `Effect` of your own. A prior is `Normal`,
    `Uniform` or `Free`, and in most constructors `Normal(0, 1)` by default.

    Systematics of one name are one parameter, across the response, the backgrounds and data sets. They must agree in
    their prior, in `profiled`, and in any `group` that they give. See "How systematics enter" in the manual for how
    their effects combine, and for what is done about the noise of those that are made from samples.

    Args:
        name: one name, or a list for several parameters.
        prior: one for all parameters, or a list with one for each.
        effect: an `Effect`, which gets all the parameters; or a list of effects, with one parameter each in turn.
        group: the name under which it is added to others in `breakdown(by="group")`, in plots and in exports.
        profiled: False keeps it at its prior's centre. Its uncertainty is propagated, and the counts never constrain
            it.
        source: the one name that all its parameters have in a breakdown.
        modes: if its parameters are the principal modes of many replicas, the amplitude of each replica in each. A
            model sets this itself.

    Examples:
        One parameter scales both the signal and the background.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> both = [ju.Systematic.rate("luminosity", 0.1), ju.Systematic.background("luminosity", 0.1)]
        >>> model = ju.Model(response, background=[30, 10], systematics=both)
        >>> print(model.nuisance_names, model.fold([100, 200], [1]))
        ('luminosity',) [198. 176.]
    """

    names: tuple[str, ...] = eqx.field(static=True)
    priors: tuple[Prior, ...]
    effect: Effect | tuple[Effect, ...]
    group: str | None = eqx.field(static=True)
    profiled: bool = eqx.field(static=True)
    source: str | None = eqx.field(static=True)
    modes: Float[Array, "mode universe"] | None

    def __init__(
        self,
        name: Names,
        prior: Priors,
        effect: Effect | Sequence[Effect],
        *,
        group: str | None = None,
        profiled: bool = True,
        source: str | None = None,
        modes: Float[Array, "mode universe"] | None = None,
    ):
        self.names = _names(name)
        self.priors = tuple(prior) if isinstance(prior, Sequence) else (prior,) * len(self.names)
        self.effect = tuple(effect) if isinstance(effect, Sequence) else effect
        self.group = None if group is None else str(group)
        self.profiled = bool(profiled)
        self.source = source
        self.modes = modes
        if len(self.priors) != len(self.names) or not all(isinstance(each, Prior) for each in self.priors):
            raise InputError(f"systematic {self.name!r} needs a Normal or Uniform prior for each parameter")
        if not profiled and any(np.isinf(each.spread) for each in self.priors):
            raise InputError(f"systematic {self.name!r} has no prior to propagate, so it must be profiled")

    @property
    def name(self) -> str:
        return self.source or ", ".join(self.names)

    @property
    def effects(self) -> list[tuple[Effect, tuple[int, ...]]]:
        """Each effect, with the places of its parameters in `names`."""
        if isinstance(self.effect, tuple):
            return [(effect, (number % len(self.names),)) for number, effect in enumerate(self.effect)]
        return [(self.effect, tuple(range(len(self.names))))]

    def weights(self, xi: ArrayLike) -> Float[Array, " reco"]:
        """The factor on each reco bin's signal at these parameter values.

        It is that of `rate`, `from_sets`, `from_events`, `from_slopes` or `from_function`. The other constructors put
        no weight on the signal, and give 1; `Model.fold` shows their effect.

        Args:
            xi: a value for each parameter, in its own units.

        Examples:
            >>> print(ju.Systematic.rate("trigger", [0.1, 0.02]).weights(-1).round(2))
            [0.9  0.98]
        """
        point = as_floats(f"the parameters of {self.name!r}", in_name_order(xi, self.names)).ravel()
        if len(point) != len(self.names):
            raise InputError(f"systematic {self.name!r} takes {len(self.names)} values, not {len(point)}")
        refuse_fork()
        return jnp.exp(sum(effect.log_weights(point[np.array(own)]) for effect, own in self.effects))

    @classmethod
    def from_sets(
        cls,
        name: Names,
        points: ArrayLike,
        histograms: Sequence[CountsLike],
        nominal: ArrayLike = 0.0,
        prior: Priors = STANDARD,
        degree: int = 1,
        variances: ArrayLike | None = None,
        *,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        """Weights on the signal, from simulation sets that were made at a few values of a parameter.

        In each reco bin a polynomial is fitted to the sets, with their errors, and scaled to 1 at `nominal`. A bin that
        too few sets fill has no effect. Several parameters each have their own powers, and no products.

        Args:
            name: of the parameter, or a list of names for several.
            points: the parameter's value in each set; with several names, as [set, parameter].
            histograms: the reco counts of each set, which must be normalised to the same exposure.
            nominal: the value at which the response was simulated, or one for each parameter.
            prior: in the units of `points`, or a list with one for each parameter. It is needed unless
                `nominal` is zero.
            degree: of the polynomial, from 1 to 8.
            variances: of the histograms, as [set, reco bin]. By default they are those that the histograms carry, or
                else Poisson.
            group: its group in a breakdown.
            profiled: False only propagates it; see `Systematic`.

        Examples:
            >>> sets = [[900, 400], [1000, 500], [1100, 600]]
            >>> light = ju.Systematic.from_sets("light", [0.9, 1.0, 1.1], sets, nominal=1.0, prior=ju.Normal(1.0, 0.05))
            >>> print(light.weights(1.05).round(2))
            [1.05 1.1 ]
        """
        label = f"systematic {name!r}"
        names = _names(name)
        count = len(names)
        if sum(map(is_pandas, (points, histograms, variances))) > 1:
            points, histograms, variances = aligned(points=points, histograms=histograms, variances=variances)
        places = as_floats(f"points of {label}", in_name_order(points, names, -1), per_bin=False)
        places = as_floats(f"points of {label}", places[:, None] if places.ndim == 1 else places, (None, count))
        origin = _origin(label, nominal, names, prior)
        contents, carried = _read_sets(f"histograms of {label}", histograms, len(places))
        if variances is not None:
            carried = as_floats(f"variances of {label}", _listed(variances), contents.shape, nonnegative=True)
        _check_degree(label, degree)
        if not is_traced(places):
            spread = ratio(places - places.mean(axis=0), np.ptp(places, axis=0))
            if np.linalg.matrix_rank(monomials(spread, degree)) < 1 + count * degree:
                raise InputError(f"{label} has too few distinct points for a polynomial of degree {degree}")
        coefficients, noise = fit_sets(places - origin, contents, carried, degree)
        return cls(
            name, prior, Polynomial(coefficients, origin, np.ones(()), noise=noise), group=group, profiled=profiled
        )

    @classmethod
    def from_events(
        cls,
        name: str,
        values: Events,
        reco: Events | Simulation,
        reco_bins: BinsLike,
        sampled: Prior,
        *,
        weights: Events | None = None,
        nominal: ArrayLike | None = None,
        prior: Prior | None = None,
        degree: int = 1,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        """Weights on the signal, from one simulation in which a parameter varies from event to event.

        Give the detected events. If a reco bin holds more of those with high values than were drawn, its weight rises
        with the parameter. That weight is a polynomial, as in `from_sets`.

        Args:
            name: of the parameter.
            values: the parameter's value in each event.
            reco: each event's measured values. For gradients, give a `Simulation.soft`, which brings its selection and
                its reco weights.
            reco_bins: those of the response.
            sampled: the `Normal` or `Uniform` from which the generated events drew the parameter.
            weights: of the events.
            nominal: the value at which the weight is 1; by default the centre of `sampled`.
            prior: by default `sampled`.
            degree: of the polynomial, from 1 to 8.
            group: its group in a breakdown.
            profiled: False only propagates it; see `Systematic`.

        Examples:
            A gain that is 2% higher moves 2% of the first bin's events into the second.

            >>> random = np.random.default_rng(0)
            >>> gain = random.uniform(0.9, 1.1, 200_000)
            >>> reco = gain * random.uniform(0, 2, 200_000)
            >>> systematic = ju.Systematic.from_events("gain", gain, reco, [0, 1, 3], sampled=ju.Uniform(0.9, 1.1))
            >>> print(systematic.weights(1.02).round(2))
            [0.98 1.02]
        """
        label = f"systematic {name!r}"
        bins = as_binning("reco_bins", reco_bins)
        _check_degree(label, degree)
        if not isinstance(sampled, Normal | Uniform):
            raise InputError(f"sampled of {label} must be a Normal or a Uniform")
        if is_traced(reco):
            raise InputError(f"reco of {label} is traced, but a count has no derivative: pass a Simulation.soft")
        reco, values, weights = aligned(reco=reco, values=values, weights=weights)
        shares: Matrix
        squares: Matrix
        if isinstance(reco, Simulation):
            shares, squares = reco.soft_sums(bins)
        else:
            index = bins.index(reco)
            shares = squares = Sparse(1.0 * (index >= 0), index.clip(0), np.arange(len(index)), (bins.size, len(index)))
        drawn = as_column(f"values of {label}", values, shares.shape[1])
        factors = np.ones(len(drawn)) if weights is None else as_column("weights", weights, len(drawn))
        if not is_traced(drawn, sampled):
            reach = np.abs(drawn - sampled.centre).max(initial=0) / sampled.width
            if reach > min(sampled.bounds[1] + 1e-6, FURTHEST_DRAW):
                raise InputError(f"values of {label} lie outside the distribution given as sampled")
        origin = _origin(label, sampled.centre if nominal is None else nominal, _names(name), prior or sampled)
        terms = monomials(((drawn - origin) / sampled.width)[:, None], 2 * degree).T
        sums = xp.stack([shares @ row for row in factors * terms[: degree + 1]])
        noise = xp.stack([squares @ row for row in factors**2 * terms])
        events = ratio(shares.sum(axis=1) ** 2, squares.sum(axis=1))
        coefficients, noise = fit_events(sums, noise, events, sampled, origin[0])
        return cls(
            name,
            prior or sampled,
            Polynomial(coefficients, origin, np.ones(()), noise=noise),
            group=group,
            profiled=profiled,
        )

    @classmethod
    def from_slopes(
        cls,
        name: Names,
        slopes: ArrayLike,
        nominal: ArrayLike = 0.0,
        prior: Priors = STANDARD,
        offset: ArrayLike = 1.0,
        *,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        r"""Weights on the signal that are linear in the parameters.

        $$
        w_i = o_i + \sum_k s_{ki} \, (\xi_k - \xi_k^0)
        $$

        Args:
            name: of the parameter xi, or a list of names for several.
            slopes: s, for all reco bins or for each; with several names, as [parameter, reco bin].
            nominal: the value xi0 at which the weight is `offset`, or one for each parameter.
            prior: of xi, or a list with one for each parameter. It is needed unless `nominal` is zero.
            offset: o, for all reco bins or for each.
            group: its group in a breakdown.
            profiled: False only propagates it; see `Systematic`.

        Examples:
            >>> ice = ju.Systematic.from_slopes(["absorption", "scattering"], [[0.1, 0.2], [0.0, -0.05]])
            >>> print(ice.weights([1, 1]).round(2))
            [1.1  1.15]
        """
        label = f"systematic {name!r}"
        names = _names(name)
        count = len(names)
        coefficients = as_floats(f"slopes of {label}", in_name_order(slopes, names))
        if count > 1 and (coefficients.ndim != 2 or len(coefficients) != count):
            raise InputError(f"slopes of {label} must have shape ({count}, bins), not {coefficients.shape}")
        coefficients = coefficients.reshape(count, 1, -1)
        offsets = as_floats(f"offset of {label}", offset).ravel()
        if 1 not in (offsets.size, coefficients.shape[-1]) and offsets.size != coefficients.shape[-1]:
            raise InputError(f"{label} has {offsets.size} offsets for {coefficients.shape[-1]} bins")
        origin = _origin(label, nominal, names, prior)
        return cls(name, prior, Polynomial(coefficients, origin, offsets), group=group, profiled=profiled)

    @classmethod
    def from_function(
        cls,
        name: Names,
        function: Callable[..., Array],
        prior: Priors = STANDARD,
        arguments: Sequence[object] = (),
        *,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        """Weights on the signal, from any JAX function of the parameters.

        Args:
            name: of the parameter xi, or a list of names for several, which makes xi a vector.
            function: `function(xi, *arguments)` gives a weight for all reco bins or for each. At the prior's centre
                these must be finite and not negative.
            prior: of xi, or a list with one for each parameter.
            arguments: what else the function gets. Pass arrays here if they change, or if gradients should reach them.
            group: its group in a breakdown.
            profiled: False only propagates it; see `Systematic`.

        Examples:
            >>> tilt = ju.Systematic.from_function("tilt", lambda xi, x: x**xi, ju.Normal(0, 0.1), [np.array([1.0, 4])])
            >>> print(tilt.weights(0.5).round(2))
            [1. 2.]
        """
        return cls(
            name,
            prior,
            WeightFunction(function, unlabelled("arguments", tuple(arguments)), isinstance(name, str)),
            group=group,
            profiled=profiled,
        )

    @classmethod
    def from_responses(
        cls,
        name: str,
        up: VariationLike | None = None,
        down: VariationLike | None = None,
        prior: Prior = STANDARD,
        *,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        """Move the response, with the events that it feeds in from outside, to `up` at xi = 1 and to `down` at -1.

        One side alone gives a straight line. Two give a parabola, which continues along its tangents.

        A matrix is exact, while a `Response` that is made from events knows its noise, and only what passes that noise
        is fitted. A response of more than ten million cells is too large for this, so its noisy variations need
        `profiled=False`.

        Args:
            name: of the parameter xi.
            up: a `Response` or a matrix, on the nominal bins. For joined data sets it may be a dict of some of them.
            down: the same for the other side.
            prior: of xi.
            group: its group in a breakdown.
            profiled: False only propagates it; see `Systematic`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> scale = ju.Systematic.from_responses("scale", up=[[0.8, 0.2], [0.2, 0.8]])
            >>> model = ju.Model(response, systematics=scale)
            >>> print(model.fold([100, 200], [1]), model.fold([100, 200], [-1]))
            [120. 180.] [180. 120.]
        """
        if up is None and down is None:
            raise InputError(f"systematic {name!r} needs a varied response, as up or down")
        sides = [
            None if given is None else variations.as_variation(f"{side} of {name!r}", given)
            for side, given in (("up", up), ("down", down))
        ]
        return cls(name, prior, variations.VariedResponse(sides[0], sides[1]), group=group, profiled=profiled)

    @classmethod
    def from_backgrounds(
        cls,
        name: str,
        up: CountsLike | None = None,
        down: CountsLike | None = None,
        prior: Prior = STANDARD,
        *,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        """Move backgrounds to `up` at xi = 1 and to `down` at -1, as `from_responses` moves the response.

        An array is exact, while `Counts` and histograms bring the noise of their samples.

        Args:
            name: of the parameter xi.
            up: the varied counts of some backgrounds, as a dict by name, or just the counts of one that has no name.
                For joined data sets, a background may be a dict of some of them.
            down: the counts at xi = -1, in the same form.
            prior: of xi. Give the same as to any varied response of this name.
            group: its group in a breakdown.
            profiled: False only propagates it; see `Systematic`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> scale = ju.Systematic.from_backgrounds("scale", up={"top": [26, 14]})
            >>> print(ju.Model(response, background={"top": [30, 10]}, systematics=scale).fold([0, 0], [0.5]))
            [28. 12.]
        """
        sides = [_by_background(f"{side} of {name!r}", given) for side, given in (("up", up), ("down", down))]
        if not any(sides):
            raise InputError(f"systematic {name!r} needs varied backgrounds, as up or down")
        return cls(name, prior, variations.VariedBackgrounds(sides[0], sides[1]), group=group, profiled=profiled)

    @classmethod
    def from_replicas(
        cls,
        name: str,
        responses: Sequence[Response | ArrayLike] | None = None,
        backgrounds: Mapping[str, Sequence[CountsLike]] | Sequence[CountsLike] | None = None,
        *,
        about_mean: bool = False,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        r"""The uncertainty that equally likely universes, PDF replicas or bootstraps give by their covariance.

        $$
        A(\xi) = A + \sum_{k=1}^{n} \xi_k \, \frac{A_k - A}{\sqrt{n - 1}}
        $$

        Here A is the nominal response and Ak that of replica k, and backgrounds move likewise. Each xi is a standard
        normal parameter, called "flux 1" and so on for the name "flux". In a breakdown they are one source.

        - Of more than 100 replicas, a model takes the principal modes, "flux mode 1" and so on. They are only as many
          as the rank of the covariance, which must stay within the limit of 2,000 parameters. Replicas times matrix
          cells must stay within 50 million.
        - Under `jit` or `grad` of the responses, each replica stays a parameter.
        - Give the same universes, in the same order, wherever their name appears, also in results that are joined.

        Args:
            name: of the source.
            responses: a `Response` or a matrix for each of two or more replicas.
            backgrounds: the same replicas of some backgrounds, as a dict of lists by name, or just the list of one that
                has no name.
            about_mean: whether the distances are taken from the replicas' own mean, so that only their spread counts.
            group: its group in a breakdown.
            profiled: False only propagates it; see `Systematic`.

        Examples:
            These 200 universes vary only one thing.

            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> flux = ju.Systematic.from_replicas("flux", [k * response.matrix for k in np.linspace(0.9, 1.1, 200)])
            >>> ju.Model(response, systematics=flux).nuisance_names
            ('flux mode 1',)
        """
        varied = (
            []
            if responses is None
            else [variations.as_variation(f"replica {k} of {name!r}", each) for k, each in enumerate(responses)]
        )
        named = (
            backgrounds if isinstance(backgrounds, Mapping) else {} if backgrounds is None else {UNNAMED: backgrounds}
        )
        named = {key: _listed(replicas) for key, replicas in named.items()}
        counts = set(map(len, [*named.values(), *[varied] * (responses is not None)]))
        if len(counts) != 1:
            raise InputError(f"systematic {name!r} needs equally many replicas of each part, but has {sorted(counts)}")
        count = counts.pop()
        label = f"replicas of {name!r}"
        if count < 2:
            raise InputError(f"{label} must be two or more of one shape, but are {count}")
        if about_mean and any(isinstance(each, dict) for each in varied):
            raise InputError(
                f"{label} are dicts: join their data sets as the nominal ones, with Response.join_datasets"
            )
        scale = (count - 1) ** -0.5
        rows = zip(*named.values(), strict=True)
        others = [_by_background(label, dict(zip(named, each, strict=True))) for each in rows]
        centres = [variations.mean_of(label, each) if about_mean and each else None for each in (varied, others)]
        effects: list[Effect] = [variations.VariedResponse(each, None, scale, centres[0]) for each in varied]
        effects += [variations.VariedBackgrounds(each, {}, scale, centres[1]) for each in others]
        names = [f"{name} {k + 1}" for k in range(count)]
        return cls(names, STANDARD, effects, group=group, profiled=profiled, source=name)

    @classmethod
    def rate(
        cls,
        name: str,
        uncertainty: ArrayLike,
        prior: Prior = STANDARD,
        *,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        """An uncertainty of the signal's rate, which is multiplied by `1 + uncertainty * xi`.

        It leaves the backgrounds alone. To scale a simulated one too, add a `background` of the same name.

        Args:
            name: of the parameter xi.
            uncertainty: the relative one, such as 0.02. An array with an entry for each reco bin can limit it to some
                bins, or to one data set.
            prior: of xi.
            group: its group in a breakdown.
            profiled: False only propagates it; see `Systematic`.

        Examples:
            >>> print(ju.Systematic.rate("luminosity", 0.02).weights(1).round(2))
            [1.02]
        """
        return cls.from_slopes(name, uncertainty, prior=prior, group=group, profiled=profiled)

    @classmethod
    def background(
        cls,
        name: str,
        uncertainty: ArrayLike,
        prior: Prior = STANDARD,
        *,
        of: Names | None = None,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        """An uncertainty of the rate of backgrounds, which are multiplied by `1 + uncertainty * xi`.

        Args:
            name: of the parameter xi.
            uncertainty: the relative one, for all reco bins or for each.
            prior: of xi.
            of: the name of a background, or a list of names; by default all.
            group: its group in a breakdown.
            profiled: False only propagates it; see `Systematic`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> rate = ju.Systematic.background("fake rate", 0.4, of="fakes")
            >>> model = ju.Model(response, background={"top": [20, 5], "fakes": [10, 5]}, systematics=rate)
            >>> print(model.fold([0, 0], {"fake rate": 1}))
            [34. 12.]
        """
        sizes = as_floats(f"uncertainty of {name!r}", uncertainty).ravel()
        return cls(
            name,
            prior,
            BackgroundRate(sizes, np.zeros(()), None if of is None else _names(of)),
            group=group,
            profiled=profiled,
        )

    @classmethod
    def normalisation(
        cls,
        name: str,
        prior: Prior | None = None,
        *,
        of: Names | None = None,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        """A factor xi on backgrounds of unknown size, which also scales their other uncertainties.

        By default only the counts fix it. That needs a control region, without which the spectrum is nearly unmeasured.

        Args:
            name: of the parameter xi.
            prior: of the factor itself, such as `Normal(1, 0.3)`. By default it is free above zero, and starts at 1.
            of: the name of a background, or a list of names; by default all.
            group: its group in a breakdown.
            profiled: False only propagates it, which needs a `prior`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> model = ju.Model(response, background=[30, 10], systematics=ju.Systematic.normalisation("top rate"))
            >>> print(model.fold([0, 0], {"top rate": 2}))
            [60. 20.]
        """
        effect = BackgroundFactor(np.ones(1), np.ones(()), None if of is None else _names(of))
        return cls(name, prior or FreeFactor(), effect, group=group, profiled=profiled)


def _names(name: Names) -> tuple[str, ...]:
    names = (name,) if isinstance(name, str) or not isinstance(name, Sequence) else tuple(name)
    if not names or not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
        raise InputError(f"a systematic's name must be text, or a list of different texts, not {name!r}")
    return names


def _origin(label: str, nominal: ArrayLike, names: tuple[str, ...], prior: Priors) -> Float[Array, " own"]:
    """The nominal value of each parameter."""
    count = len(names)
    values = as_floats(f"nominal of {label}", in_name_order(nominal, names)).ravel()
    if len(values) not in (1, count):
        raise InputError(f"nominal of {label} must have {count} values, not {len(values)}")
    if prior is STANDARD and not is_traced(values) and values.any():
        raise InputError(f"{label} needs a prior, such as Normal({values[0]:g}, sigma): the default is centred at zero")
    return values * np.ones(count)


def _check_degree(label: str, degree: int) -> None:
    if degree not in range(1, MOST_DEGREE + 1):
        raise InputError(f"degree of {label} must be a whole number from 1 to {MOST_DEGREE}, not {degree!r}")


def _by_background(name: str, given: CountsLike | None) -> variations.ByBackground:
    def flat(label: str, counts: CountsLike) -> Array | Counts:
        """Plain numbers are exact. `Counts` of whole numbers are a sample even without weights."""
        found = as_flat_counts(label, counts, predicted=True)
        is_sample = isinstance(counts, Counts) and not is_traced(found) and not (found.counts % 1).any()
        return Counts(found.counts, found.variances()) if is_sample or found.variance is not None else found.counts

    def checked(label: str, counts: CountsLike) -> Array | Counts | dict[str, Array | Counts]:
        if isinstance(counts, Mapping):
            return {str(key): flat(f"{label}[{key!r}]", part) for key, part in counts.items()}
        return flat(label, counts)

    named = {} if given is None else given if isinstance(given, Mapping) else {UNNAMED: given}
    return {str(key): checked(f"{name}[{key!r}]", counts) for key, counts in named.items()}


def _named(backgrounds: object) -> Mapping:
    """By name, of which a single background needs none."""
    if isinstance(backgrounds, Mapping):
        return backgrounds
    return {} if backgrounds is None else {UNNAMED: backgrounds}


def _listed(rows: Rows) -> Rows | list[pd.Series]:
    """A DataFrame, which would iterate over the names of its columns, as a list of its rows."""
    return [row.rename(None) for _, row in rows.iterrows()] if is_pandas(rows) and rows.ndim == 2 else rows


def _read_sets(name: str, histograms: Sequence[CountsLike], count: int) -> tuple[Array, Array]:
    """The contents and variances, as [point, bin]."""
    if len(histograms) != count:
        raise InputError(f"{name} must have a row for each of the {count} points, but has {len(histograms)}")
    sets = [as_flat_counts(f"row {k} of {name}", one, nonnegative=True) for k, one in enumerate(_listed(histograms))]
    for k, one in enumerate(sets):
        if len(one) != len(sets[0]):
            raise InputError(f"{name} differ in length: row {k} has {len(one)} bins, and row 0 has {len(sets[0])}")
    return xp.stack([one.counts for one in sets]), xp.stack([one.variances() for one in sets])
