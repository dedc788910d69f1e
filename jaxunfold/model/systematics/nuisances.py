"""All nuisance parameters of a model, with their effects stacked by kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, Extra, Float, InputError, Int, Pytree, is_traced, ratio, replace, xp
from jaxunfold.detector import Response
from jaxunfold.model.backgrounds import Backgrounds
from jaxunfold.model.systematics.denoising import without_noise
from jaxunfold.model.systematics.effects import Bound, Change, Context, Effect, Polynomial, Sampled
from jaxunfold.model.systematics.priors import Normal, Prior
from jaxunfold.model.systematics.systematic import Systematic

# A Hessian over so many takes 32 MB, and a tenth of a second to factorise.
MOST_NUISANCES = 2_000
# Up to so many, problems with nearly as many nuisances share a program.
MOST_PADDED = 32
# The precision of a flat prior: just enough to centre a nuisance that the data say nothing about.
FLAT_PRECISION = 1e-7
# That of no prior. It moves even a yield of a million events by only a thousandth of its error.
FREE_PRECISION = 1e-12


class Stack(NamedTuple):
    """Effects of one kind along a first axis, and for each the numbers of its parameters."""

    effect: Effect
    places: Int[Array, "effect own"]

    def padded(self, extra: Extra) -> Stack:
        """With more effects, which change nothing: their numbers are zeros, but for the offsets of weights."""
        more = (0, _room(len(self.places)))
        effect, places = jax.tree.map(lambda leaf: np.pad(leaf, [more] + [(0, 0)] * (leaf.ndim - 1)), self)
        if isinstance(effect, Polynomial):
            effect.offset[len(self.places) :] = 1  # type: ignore[index]
        return Stack(effect, places)


def _room(count: int) -> int:
    """What is missing to a power of two, from 4 to `MOST_PADDED`."""
    return max(1 << (count - 1).bit_length(), 4) - count if 0 < count < MOST_PADDED else 0


class Nuisance(NamedTuple):
    """One parameter. `source` names it in a breakdown, and `group` in a breakdown by group."""

    name: str
    source: str
    group: str


class FittedNuisances(NamedTuple):
    """In their own units, with the centres and standard deviations of their priors."""

    values: Float[Array, "... nuisance"]
    errors: Float[Array, "... nuisance"] | None
    centres: Float[Array, "... nuisance"]
    sigmas: Float[Array, "... nuisance"]


class Noise(NamedTuple):
    """What the samples behind each nuisance's shift leave open.

    Attributes:
        relative, absolute: the variance of a shift of the counts is relative * signal^2 + absolute.
        unresolved: the parts of the effects that do not pass their noise, and so must not constrain a nuisance.
        as_given: the whole effects.
    """

    relative: Float[Array, "nuisance reco"]
    absolute: Float[Array, "nuisance reco"]
    unresolved: tuple[Stack, ...]
    as_given: tuple[Stack, ...]

    def variances(self, signal: Float[Array, " reco"]) -> Float[Array, "nuisance reco"]:
        return self.relative * signal**2 + self.absolute


class Nuisances(Pytree):
    """The parameters xi = centres + widths * z. A fit moves the z that are `profiled`.

    The others stay at their priors' centres, and their variances are propagated.
    """

    labels: tuple[Nuisance, ...] = eqx.field(static=True)
    priors: tuple[Prior, ...]
    kinds: tuple[type[Prior], ...] = eqx.field(static=True)
    profiled: tuple[bool, ...] = eqx.field(static=True)
    centres: Float[Array, " nuisance"]
    widths: Float[Array, " nuisance"]
    stacks: tuple[Stack, ...]
    noise: Noise | None

    @classmethod
    def of(
        cls,
        systematics: Sequence[Systematic],
        response: Response,
        backgrounds: Backgrounds | None,
        cells: Callable[[], Array] | None,
    ) -> Nuisances:
        """Systematics of one name share one parameter. `cells` is for `without_noise`."""
        owners: dict[str, tuple[int, Prior, Systematic]] = {}
        bound = []
        for systematic in systematics:
            for name, prior in zip(systematic.names, systematic.priors, strict=True):
                _check_agreement(
                    name, prior, systematic, *owners.setdefault(name, (len(owners), prior, systematic))[1:]
                )
            if len(owners) > MOST_NUISANCES:
                raise InputError(f"{len(owners)} nuisance parameters are past the limit of {MOST_NUISANCES:,}")
            bound += bound_effects(systematic, [owners[name][0] for name in systematic.names], response, backgrounds)
        groups = {name: each.group for each in systematics for name in each.names if each.group is not None}
        sources = {name: owner.source or name for name, (_, _, owner) in owners.items()}
        priors = tuple(prior for _, prior, _ in owners.values())
        stacks = _stacks(bound)
        noise = None
        if any(isinstance(each.effect, Sampled) and each.effect.noise is not None for each in bound):
            passed, unresolved = without_noise(bound, cells)
            noise = Noise(*_variances(bound, len(priors)), _stacks(unresolved), stacks)
            stacks = _stacks(passed)
        return cls(
            labels=tuple(Nuisance(name, source, groups.get(name, source)) for name, source in sources.items()),
            priors=priors,
            kinds=tuple(map(type, priors)),
            profiled=tuple(owner.profiled for _, _, owner in owners.values()),
            centres=xp.array([prior.centre for prior in priors], float),
            widths=xp.array([prior.width for prior in priors], float),
            stacks=stacks,
            noise=noise,
        )

    @property
    def room(self) -> int:
        """How many nuisances padding adds."""
        return _room(self.size)

    def padded(self, extra: Extra) -> Nuisances:
        """The new ones have normal priors, and no effect."""
        kinds, profiled = self.kinds + (Normal,) * self.room, self.profiled + self.profiled[-1:] * self.room
        return replace(self, kinds=kinds, profiled=profiled)

    @property
    def as_given(self) -> Nuisances:
        """With the effects as they were given, taken to be exact."""
        return self if self.noise is None else replace(self, stacks=self.noise.as_given, noise=None)

    @property
    def size(self) -> int:
        return len(self.kinds)

    @property
    def free(self) -> Int[np.ndarray, " free"]:
        """The numbers of those that are profiled."""
        return np.flatnonzero(self.profiled)

    @property
    def fixed(self) -> Int[np.ndarray, " held"]:
        return np.flatnonzero(np.logical_not(self.profiled))

    @property
    def is_measurement(self) -> np.ndarray:
        return np.array([kind.is_measurement for kind in self.kinds], bool)

    @property
    def precision(self) -> Float[np.ndarray, " nuisance"]:
        """Of each z in the objective."""
        return np.where(self.is_measurement, 1.0, np.where(np.isinf(self.spread), FREE_PRECISION, FLAT_PRECISION))

    @property
    def bounds(self) -> Float[np.ndarray, "2 free"]:
        """The lower and upper bounds on the z that are profiled."""
        return np.reshape([kind.bounds for kind in self.kinds], (-1, 2))[self.free].T

    @property
    def spread(self) -> Float[np.ndarray, " nuisance"]:
        return np.array([kind.spread for kind in self.kinds])

    @property
    def flat_precision(self) -> Float[np.ndarray, " nuisance"]:
        """1 / variance of each z that is profiled under a flat prior: no error can be larger than that prior's."""
        return np.where(self.profiled, ~self.is_measurement / self.spread**2, 0.0)

    @property
    def has_even_part(self) -> bool:
        return any(stack.effect.has_even_part for stack in self.stacks)

    def standard(self, free: Float[Array, "... free"]) -> Float[Array, "... nuisance"]:
        """All z, from those that are profiled."""
        if all(self.profiled):
            return free
        return free @ np.eye(self.size)[self.free]

    def at(self, free: Float[Array, "... free"]) -> Float[Array, "... nuisance"]:
        """All parameters in their own units, from the z that are profiled."""
        return self.centres + self.widths * self.standard(free)

    def log_prior(self, free: Float[Array, " free"]) -> Float[Array, ""]:
        """The log density of the z that are profiled. It is 1 for one that has no prior."""
        lower, upper = self.bounds
        flat = np.nan_to_num(-np.log(upper - lower), neginf=0.0)
        each = jnp.where(self.is_measurement[self.free], -(free**2 + np.log(2 * np.pi)) / 2, flat)
        return jnp.where((lower <= free) & (free <= upper), each, -np.inf).sum()

    def fitted(self, xi: Float[Array, " nuisance"], errors: Float[Array, " nuisance"] | None) -> FittedNuisances | None:
        """For a result. The `errors` are those of the z."""
        errors = None if errors is None else errors * self.widths
        return FittedNuisances(xi, errors, self.centres, self.widths * self.spread) if self.size else None

    def _each(self, function: Callable[[Effect, Array], Change], xi: Array) -> Iterable[tuple[Change, Array]]:
        for effect, index in self.stacks:
            yield jax.vmap(function)(effect, jnp.asarray(xi)[index]), index

    def change(self, xi: Float[Array, " nuisance"], values: Float[Array, " true"]) -> Change:
        """The sum of all effects."""
        changes = self._each(lambda effect, own: effect.change(own, values), xi)
        return add_changes(jax.tree.map(lambda part: part.sum(axis=0), change) for change, _ in changes)

    def matrix_change(self, xi: Float[Array, " nuisance"], size: int) -> Float[Array, "reco true"] | None:
        """d (the change of the signal) / d values, or None if no effect moves the matrix."""
        changes = self._each(lambda effect, own: Change(signal=effect.matrix_change(own, size)), xi)
        return add_changes(jax.tree.map(lambda part: part.sum(axis=0), change) for change, _ in changes).signal

    def _by_nuisance(self, function: Callable[[Effect, Array], Change], xi: Array) -> Change:
        """Adds up changes that lead with an axis over an effect's own parameters, into one over all nuisances."""

        def scattered(part: Array, index: Array) -> Array:
            return jnp.zeros((self.size, *part.shape[2:])).at[index].add(part)

        return add_changes(
            jax.tree.map(lambda part, index=index: scattered(part, index), change)
            for change, index in self._each(function, xi)
        )

    def slopes(self, xi: Float[Array, " nuisance"], values: Float[Array, " true"]) -> Change:
        """d change / d z, along a first axis. Each effect is differentiated by its own few parameters alone."""

        def own_slopes(effect: Effect, own: Array) -> Change:
            along = jax.linearize(lambda own: effect.change(own, values), own)[1]
            return jax.vmap(along)(jnp.eye(len(own)))

        return jax.tree.map(lambda part: (part.T * self.widths).T, self._by_nuisance(own_slopes, xi))

    def steps(self, xi: Float[Array, " nuisance"], values: Float[Array, " true"], sizes: Array) -> Change:
        """What is added to the change if one z alone moves by its entry in `sizes`, along a first axis."""

        def own_steps(effect: Effect, both: Array) -> Change:
            own, moves = both.T
            start = effect.change(own, values)
            moved = jax.vmap(lambda move: effect.change(own + move, values))(jnp.diag(moves))
            return jax.tree.map(jnp.subtract, moved, start)

        return self._by_nuisance(own_steps, jnp.stack([xi, sizes * self.widths], axis=1))

    def curvature(
        self, xi: Float[Array, " nuisance"], values: Float[Array, " true"], pull: Change
    ) -> tuple[Float[Array, "nuisance nuisance"], Float[Array, "nuisance true"]]:
        """The second derivatives of the sum of `pull` times the change: by z twice, and by z and the values."""

        def paired(effect: Effect, own: Array, values: Array) -> Array:
            pairs = zip(effect.change(own, values), pull, strict=True)
            return sum(
                (jnp.sum(part * weight) for part, weight in pairs if part is not None and weight is not None),
                jnp.zeros(()),
            )

        second = jax.vmap(jax.jacfwd(jax.grad(paired, (1, 2)), 1), (0, 0, None))
        twice = jnp.zeros((self.size, self.size))
        mixed = jnp.zeros((self.size, len(values)))
        for effect, index in self.stacks:
            own_twice, own_mixed = second(effect, jnp.asarray(xi)[index], values)
            twice = twice.at[index[:, :, None], index[:, None]].add(own_twice)
            mixed = mixed.at[index].add(own_mixed.mT)
        return twice * self.widths * self.widths[:, None], mixed * self.widths[:, None]


def bound_effects(
    systematic: Systematic, places: Sequence[int], response: Response, backgrounds: Backgrounds | None
) -> list[Bound]:
    """For a systematic whose parameters have these numbers."""
    bound = []
    for effect, own in systematic.effects:
        priors = [systematic.priors[k] for k in own]
        # Without a prior, the parameter's own unit stands in.
        sigmas = [prior.width * min(prior.spread, 1.0) for prior in priors]
        centres = xp.stack([prior.centre for prior in priors])
        context = Context(f"systematic {systematic.name!r}", centres, xp.stack(sigmas), response, backgrounds)
        bound.append(Bound(effect.bind(context), context, np.array([places[k] for k in own]), systematic.profiled))
    return bound


def _stacks(bound: Iterable[Bound]) -> tuple[Stack, ...]:
    by_kind: dict[object, list[Stack]] = {}
    for effect, _, places, _ in bound:
        stack = Stack(replace(effect, noise=None) if isinstance(effect, Sampled) else effect, places)
        leaves, structure = jax.tree.flatten(stack)
        by_kind.setdefault((structure, *map(np.shape, leaves)), []).append(stack)
    return tuple(jax.tree.map(lambda *leaves: xp.stack(leaves), *stacks) for stacks in by_kind.values())


def _variances(bound: Sequence[Bound], size: int) -> tuple[Array, Array]:
    """The first two fields of `Noise`."""
    relative = absolute = np.zeros((size, bound[0].context.response.shape[0]))
    for effect, context, places, _ in bound:
        if isinstance(effect, Sampled) and effect.noise is not None:
            noise, owners = effect.variances(context)
            own = (np.arange(size)[:, None] == places[owners]) @ noise
            relative = relative + effect.moves_signal * ratio(own, context.signal**2)
            absolute = absolute + (not effect.moves_signal) * own
    return relative, absolute


def add_changes(changes: Iterable[Change]) -> Change:
    total = Change()
    for change in changes:
        total = Change(*(b if a is None else a if b is None else a + b for a, b in zip(total, change, strict=True)))
    return total


def _check_agreement(name: str, prior: Prior, systematic: Systematic, first_prior: Prior, first: Systematic) -> None:
    if systematic is first:
        return
    numbers = (prior.centre, prior.width), (first_prior.centre, first_prior.width)
    if type(prior) is not type(first_prior) or not (is_traced(numbers) or np.allclose(*numbers, rtol=1e-12, atol=0)):
        raise InputError(f"the systematics named {name!r} are one nuisance parameter, but have two priors")
    if systematic.source is not None and first.source is not None and len(systematic.names) != len(first.names):
        raise InputError(f"the systematics named {systematic.name!r} have different numbers of replicas")
    if systematic.profiled != first.profiled:
        raise InputError(f"the systematics named {name!r} are one nuisance parameter, but only one is profiled")
    if None not in (systematic.group, first.group) and systematic.group != first.group:
        raise InputError(f"the systematics named {name!r} are in two groups, {first.group!r} and {systematic.group!r}")
