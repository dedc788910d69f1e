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
    """Named nuisance parameters, their priors and their effect. Build one with a constructor below.

    Systematics of one name are one parameter, and their effects combine: weights multiply, and are not
    renormalised; changes of the response, and of a background's rate or shape, add.

    Args:
        name: one, or a list for several parameters; `prior` is then one for all, or a list.
        effect: an `Effect`, which gets all the parameters; or a list of effects, with one parameter each in turn.
        group: the name under which `breakdown(by="group")` adds it to others.
        profiled: False keeps it at its prior's centre and only propagates its uncertainty.
        source: the one name that all its parameters have in a breakdown.
        modes: if its parameters are the principal modes of many replicas, the amplitude of each replica in each.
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
        """The factor on each reco bin's signal at these parameter values."""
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
        """Fit a polynomial, 1 at `nominal`, to each reco bin of simulation sets made at `points`.

        `histograms[point, reco bin]` must be normalised to the same exposure.

        Args:
            points: the parameter of each set. With several names it is [point, parameter], and each has its own powers.
            degree: of the polynomial.
            variances: of the histograms; by default those that they carry, or else Poisson.
        """
        label = f"systematic {name!r}"
        names = _names(name)
        count = len(names)
        if sum(map(is_pandas, (points, histograms, variances))) > 1:
            points, histograms, variances = aligned(points=points, histograms=histograms, variances=variances)
        places = as_floats(f"points of {label}", in_name_order(points, names, -1), per_bin=False)
        places = as_floats(f"points of {label}", places[:, None] if places.ndim == 1 else places, (None, count))
        origin = _per_parameter(f"nominal of {label}", nominal, names)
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
        """From the detected events of one simulation in which the parameter varies event by event.

        Args:
            values: each event's parameter.
            reco: each event's measured values, which are sorted into `reco_bins`. For gradients, a `Simulation.soft`,
                which brings its selection and its reco weights.
            sampled: the distribution from which the generated events drew the parameter.
            weights: of the events.
            nominal: where the weight is 1; by default the centre of `sampled`.
            prior: by default `sampled`.
            degree: of the polynomial in each reco bin.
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
        origin = _per_parameter(f"nominal of {label}", sampled.centre if nominal is None else nominal, _names(name))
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
        """The weights `offset + slopes * (xi - nominal)`; with several names, `slopes[parameter, bin]`."""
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
        origin = _per_parameter(f"nominal of {label}", nominal, names)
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
        """The weights `function(xi, *arguments)`, for any JAX function; xi is a vector for a list of names.

        Pass arrays that change, or that gradients should reach, as `arguments`.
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
        """Move the response, with its feed-in, to `up` at xi = 1 and to `down` at xi = -1.

        One side alone gives a straight line. Two give a parabola, which continues along its tangents. For joined
        data sets a side may be a dict with the varied responses of some of them.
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
        """Move backgrounds to `up` at xi = 1 and to `down` at xi = -1, as `from_responses` moves the response.

        A side is a dict with the varied counts of some backgrounds, or just the counts of one without a name.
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
        """From n equally likely universes or PDF replicas, whose covariance about the nominal model is the uncertainty.

        Each replica becomes a standard normal parameter, "name 1" and so on, that scales its distance from the nominal
        model over sqrt(n - 1). Of more than 100, a model takes the principal modes, "name mode 1" and so on, which have
        the same covariance and are only as many as its rank.

        Args:
            backgrounds: by name, the same replicas of some backgrounds; or just those of one without a name.
            about_mean: take the distances from the replicas' own mean, so that only their spread counts.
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
        """The signal times `1 + uncertainty * xi`. An array limits it to some reco bins, or one data set."""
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
        """The backgrounds named in `of`, or all, times `1 + uncertainty * xi`: one number, or one per reco bin."""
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
        """The backgrounds named in `of`, or all, times xi, with their other uncertainties.

        Without a `prior` xi is free above zero, for control regions to fix.
        """
        effect = BackgroundFactor(np.ones(1), np.ones(()), None if of is None else _names(of))
        return cls(name, prior or FreeFactor(), effect, group=group, profiled=profiled)


def _names(name: Names) -> tuple[str, ...]:
    names = (name,) if isinstance(name, str) or not isinstance(name, Sequence) else tuple(name)
    if not names or not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
        raise InputError(f"a systematic's name must be text, or a list of different texts, not {name!r}")
    return names


def _per_parameter(name: str, given: ArrayLike, names: tuple[str, ...]) -> Float[Array, " own"]:
    count = len(names)
    values = as_floats(name, in_name_order(given, names)).ravel()
    if len(values) not in (1, count):
        raise InputError(f"{name} must have {count} values, not {len(values)}")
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
