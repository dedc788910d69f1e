"""Effects that are given as varied responses or backgrounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Matrix, dense, is_traced, replace, xp
from jaxunfold.detector import (
    Binning,
    CountsLike,
    Response,
    Stacked,
    as_matrix,
    as_measured,
    combined,
)
from jaxunfold.model.backgrounds import UNNAMED, is_by_dataset
from jaxunfold.model.systematics.effects import Change, Context, Effect

# A whole response, or those of some data sets by name.
Variation: TypeAlias = Response | Matrix | dict[str, "Response | Matrix"]
VariationLike: TypeAlias = Response | ArrayLike | Mapping[str, "Response | ArrayLike"]
# Counts by the name of a background, and perhaps by data set.
ByBackground: TypeAlias = dict[str, "Array | dict[str, Array]"]
Tree = TypeVar("Tree")

# A variation may take an efficiency past one. Past this it holds something else, such as numbers of events.
MOST_EFFICIENCY = 2.0


class _Shift(Effect):
    """The change xi `odd` + q(xi) `even`, where q is xi^2 between the two variations, and its tangents beyond them."""

    odd: Matrix
    even: Matrix | None

    def _shift(self, xi: Float[Array, " own"], applied: Callable[[Matrix], Array] = dense) -> Array:
        """That change, after a linear map."""
        x = xi[0]
        shift = x * applied(self.odd)
        if self.even is None:
            return shift
        return shift + jnp.where(jnp.abs(x) <= 1, x**2, 2 * jnp.abs(x) - 1) * applied(self.even)

    @property
    def has_even_part(self) -> bool:
        return self.even is not None


class ResponseShift(_Shift):
    """Of the response's matrix."""

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        return Change(signal=self._shift(xi, lambda matrix: matrix @ values))

    def bind(self, context: Context) -> Effect:
        if self.odd.shape != context.response.shape:
            raise InputError(f"{context.label} has a matrix of shape {self.odd.shape}, not {context.response.shape}")
        return self

    def matrix_change(self, xi: Float[Array, " own"], size: int) -> Float[Array, "reco true"]:
        return self._shift(xi)


class BackgroundShift(_Shift):
    """Of the backgrounds, as [background, reco]."""

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        return Change(shifts=self._shift(xi))


class _Varied(Effect):
    """Variations as the user gave them. Only a model knows what they differ from, so they act once bound."""

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        return Change()


class VariedResponse(_Varied):
    """The response moves to `up` at xi = 1, and to `down` at -1; a missing side mirrors the other."""

    up: Variation | None
    down: Variation | None

    def bind(self, context: Context) -> Effect:
        given = ((1.0, self.up), (-1.0, self.down))
        sides = [(sign, _difference(context, side)) for sign, side in given if side is not None]
        odd = combined(*((sign / len(sides), change) for sign, change in sides))
        even = combined(*((0.5, change) for _, change in sides)) if len(sides) == 2 else None
        return ResponseShift(odd, even)


class VariedBackgrounds(_Varied):
    """The named backgrounds move to `up` at xi = 1, and to `down` at -1; a missing side mirrors the other."""

    up: ByBackground
    down: ByBackground

    def bind(self, context: Context) -> Effect:
        means = context.required_backgrounds().means
        (up, has_up), (down, has_down) = (_background_changes(context, side, means) for side in (self.up, self.down))
        up, down = xp.where(has_up, up, -down), xp.where(has_down, down, -up)
        return BackgroundShift((up - down) / 2, (up + down) / 2 if self.up and self.down else None)


class BackgroundDeviation(_Varied):
    """Adds xi times these counts to the named backgrounds."""

    deviations: ByBackground

    def bind(self, context: Context) -> Effect:
        zeros = np.zeros(context.required_backgrounds().known.shape)
        return BackgroundShift(_background_changes(context, self.deviations, zeros)[0], None)


def _background_changes(
    context: Context, given: Mapping[str, CountsLike], origins: Float[Array, "background reco"]
) -> tuple[Float[Array, "background reco"], Array]:
    """The given counts less `origins`, with zeros for the other backgrounds; and a column that marks those given."""
    backgrounds = context.required_backgrounds()
    bins = context.response.reco_bins
    if backgrounds.names == (UNNAMED,) and is_by_dataset(given, bins):
        given = {UNNAMED: given}
    is_given = backgrounds.rows(context.label, tuple(given))[:, None] > 0
    changes = [
        _counts_difference(f"{context.label}, for the background {name!r},", given[name], origin, bins)
        if name in given
        else 0 * origin
        for name, origin in zip(backgrounds.names, origins, strict=True)
    ]
    return xp.stack(changes), is_given


def deviations(name: str, replicas: Sequence[Tree]) -> list[Tree]:
    """Each replica's distance from their mean, scaled so that the outer products add up to their covariance."""
    shapes = sorted({str(jax.tree.map(np.shape, replica)) for replica in replicas})
    if len(replicas) < 2 or len(shapes) > 1:
        raise InputError(f"{name} must be two or more of one shape, but are {len(replicas)} of {', '.join(shapes)}")
    mean = jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *replicas)
    return [jax.tree.map(lambda x, centre: (x - centre) / np.sqrt(len(replicas) - 1), each, mean) for each in replicas]


def whole_matrix(name: str, given: Response | ArrayLike) -> Float[Array, "reco true"]:
    """The dense matrix of a response, with its feed-in."""
    if isinstance(given, Mapping):
        raise InputError(f"{name} is a dict: join its data sets as the nominal ones, with Response.join_datasets")
    own = given if isinstance(given, Response) else as_matrix(name, given)
    return dense(_with_feed_in(own, own))


def as_variation(name: str, given: VariationLike) -> Variation:
    """A checked variation, without the parts of a response that do not vary."""
    if isinstance(given, Mapping):
        return {str(key): as_variation(f"{name}[{key!r}]", part) for key, part in given.items()}  # type: ignore[misc]
    return replace(given, fine=None) if isinstance(given, Response) else as_matrix(name, given)


def _difference(context: Context, variation: Variation) -> Matrix:
    """The variation less the nominal response, with the feed-in if the variation knows its own."""
    nominal = context.response
    if not isinstance(variation, dict):
        _check_fits(context.label, variation, nominal, nominal.reco_bins)
        return combined((1.0, _with_feed_in(variation, variation)), (-1.0, _with_feed_in(nominal, variation)))
    bins = _datasets(context.label, variation, nominal.reco_bins)
    blocks = []
    for number, (name, span) in enumerate(bins.slices.items()):
        block: Array = np.zeros((span.stop - span.start, nominal.shape[1]))
        if name in variation:
            own = variation[name]
            _check_fits(f"{context.label}, for {name!r},", own, nominal, bins.parts[name])
            exposure = 1.0 if nominal.exposures is None else nominal.exposures[number]
            block = exposure * dense(_with_feed_in(own, own)) - dense(_with_feed_in(nominal, own))[span]
        blocks.append(block)
    return xp.concatenate(blocks)


def _with_feed_in(response: Response | Matrix, variation: Response | Matrix) -> Matrix:
    if not isinstance(response, Response):
        return response
    # One made from events knows that nothing feeds in; a bare matrix says nothing about it.
    knows = isinstance(variation, Response) and (variation.outside is not None or variation.variance is not None)
    if response.outside is None or not knows:
        return response.matrix
    response = response.folding
    assert response.outside is not None
    return combined((1.0, response.matrix), (1.0, response.outside.columns.T @ response.outside.anchors))


def _check_fits(label: str, given: Response | Matrix, nominal: Response, reco: Binning) -> None:
    if given.shape != (shape := (reco.size, nominal.shape[1])):
        raise InputError(f"{label} has a matrix of shape {given.shape}, not {shape}")
    if isinstance(given, Response):
        for side, own, wanted in (("true", given.true_bins, nominal.true_bins), ("reco", given.reco_bins, reco)):
            if own.ends is not None and wanted.ends is not None and not wanted.matches(own):
                raise InputError(f"{label} has other {side} bin edges than the response")
    elif nominal.probabilities and not is_traced(given) and (most := given.sum(axis=0).max()) > MOST_EFFICIENCY:
        raise InputError(
            f"{label} has a column that sums to {most:g}: for numbers of events, pass Response.from_migrations(...)"
        )


def _datasets(label: str, by_name: Mapping[str, object], bins: Binning) -> Stacked:
    if not isinstance(bins, Stacked) or not set(by_name) <= set(bins.names):
        known = list(bins.names) if isinstance(bins, Stacked) else "none"
        raise InputError(f"{label} names the data sets {list(by_name)}, but the response has: {known}")
    return bins


def _counts_difference(label: str, varied: CountsLike, nominal: Array, bins: Binning) -> Float[Array, " reco"]:
    if isinstance(varied, Mapping):
        stacked = _datasets(label, varied, bins)
        varied = {name: varied.get(name, nominal[span]) for name, span in stacked.slices.items()}
    return as_measured(label, varied, bins).counts - nominal
