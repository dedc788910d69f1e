"""Effects that are given as varied responses or backgrounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Bool,
    Float,
    InputError,
    Int,
    Matrix,
    Scalar,
    Sparse,
    dense,
    is_traced,
    replace,
    xp,
)
from jaxunfold.detector import (
    MAX_DENSE_CELLS,
    Binning,
    Counts,
    CountsLike,
    Response,
    Stacked,
    as_matrix,
    as_measured,
    combined,
)
from jaxunfold.model.backgrounds import UNNAMED, is_by_dataset
from jaxunfold.model.systematics.effects import Change, Context, Effect, Sampled, Terms
from jaxunfold.model.systematics.samples import Sample, difference_variance

# A whole response, or those of some data sets by name.
Variation: TypeAlias = Response | Matrix | dict[str, "Response | Matrix"]
VariationLike: TypeAlias = Response | ArrayLike | Mapping[str, "Response | ArrayLike"]
# Counts by the name of a background, and perhaps by data set.
ByBackground: TypeAlias = dict[str, "Array | Counts | dict[str, Array | Counts]"]

# A variation may take an efficiency past one. Past this it holds something else, such as numbers of events.
MOST_EFFICIENCY = 2.0


class _Shift(Sampled):
    """The change xi `odd` + q(xi) `even`, where q is xi^2 between the two variations, and its tangents beyond them.

    `noise` is the variance of the counts that each part gives, as [part, reco].
    """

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

    def variances(self, context: Context) -> tuple[Float[Array, "term reco"], Int[np.ndarray, " term"]]:
        noise = np.zeros((1 + self.has_even_part, context.response.shape[0])) if self.noise is None else self.noise
        return noise, np.zeros(len(noise), int)

    def _terms(self, matrices: Array, amounts: Array, nominal: Array, context: Context) -> Terms:
        """A rate scales the cells that are varied."""
        noise = self.variances(context)[0]
        rates = nominal * matrices.any(axis=1, keepdims=True) * (matrices.any(axis=2) | (noise > 0))[..., None]
        return Terms(matrices, amounts, rates, noise)

    @property
    def _parts(self) -> Array:
        return xp.stack([dense(part) for part in (self.odd, self.even) if part is not None])

    def _with_parts(self, parts: Array) -> Self:
        return replace(self, odd=parts[0], even=None if self.even is None else parts[1])


class ResponseShift(_Shift):
    """Of the response's matrix."""

    odd: Float[Matrix, "reco true"]
    even: Float[Matrix, "reco true"] | None

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        return Change(signal=self._shift(xi, lambda matrix: matrix @ values))

    def bind(self, context: Context) -> Effect:
        if self.odd.shape != context.response.shape:
            raise InputError(f"{context.label} has a matrix of shape {self.odd.shape}, not {context.response.shape}")
        return self

    def matrix_change(self, xi: Float[Array, " own"], size: int) -> Float[Array, "reco true"]:
        return self._shift(xi)

    def terms(self, context: Context) -> Terms:
        if isinstance(self.odd, Sparse):
            raise InputError(
                f"{context.label} has over {MAX_DENSE_CELLS:,} matrix cells, too many to take a sample's noise out of: "
                "give it profiled=False"
            )
        nominal = dense(_with_feed_in(context.response, context.response))
        return self._terms(self._parts, context.spectrum, nominal, context)

    def with_matrices(self, matrices: Float[Array, "term reco column"], context: Context) -> Self:
        return self._with_parts(matrices)


class BackgroundShift(_Shift):
    """Of the backgrounds."""

    odd: Float[Array, "background reco"]
    even: Float[Array, "background reco"] | None

    moves_signal: ClassVar[bool] = False

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        return Change(shifts=self._shift(xi))

    def terms(self, context: Context) -> Terms:
        means = context.required_backgrounds().means
        return self._terms(self._parts.mT, np.ones(len(means)), means.T, context)

    def with_matrices(self, matrices: Float[Array, "term reco column"], context: Context) -> Self:
        return self._with_parts(matrices.mT)


class _Varied(Effect):
    """Variations as the user gave them. Only a model knows what they differ from, so they act once bound.

    `noise` is that of the shift, where its events have told it. Otherwise it is judged from the samples' scatter.
    """

    noise: Float[Array, "part reco"] | None = eqx.field(kw_only=True, default=None)

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        return Change()


class VariedResponse(_Varied):
    """The response moves to `up` at xi = 1, and to `down` at -1; a missing side mirrors the other.

    A replica moves it by `scale` times its distance from the nominal response, or from a `centre`.
    """

    up: Variation | None
    down: Variation | None
    scale: float = 1.0
    centre: Float[Array, "reco true"] | None = None

    def bind(self, context: Context) -> Effect:
        given = ((1.0, self.up), (-1.0, self.down))
        sides = [(sign, _difference(context, side)) for sign, side in given if side is not None]
        if self.centre is not None:
            sides = [(1.0, dense(_with_feed_in(self.up, self.up)) - self.centre)]  # type: ignore[arg-type]
        odd = combined(*((sign * self.scale / len(sides), change) for sign, change in sides))
        even = combined(*((0.5, change) for _, change in sides)) if len(sides) == 2 else None
        noise = self.noise
        if noise is None:
            noise = _response_noise(context, [side for _, side in given if side is not None])
        return ResponseShift(odd, even, noise=None if noise is None else noise * self.scale**2)


class VariedBackgrounds(_Varied):
    """Likewise for the named backgrounds."""

    up: ByBackground
    down: ByBackground
    scale: float = 1.0
    centre: ByBackground | None = None

    def bind(self, context: Context) -> Effect:
        backgrounds = context.required_backgrounds()
        means = backgrounds.means
        origin = means if self.centre is None else _backgrounds(context, self.centre, means)[0].sums.T
        (up, has_up), (down, has_down) = (_backgrounds(context, side, means) for side in (self.up, self.down))
        above, below = (side.sums.T - origin for side in (up, down))
        above, below = xp.where(has_up.T, above, -below * has_down.T), xp.where(has_down.T, below, -above * has_up.T)
        nominal = Sample.of(means.T, backgrounds.variances.T * (has_up | has_down), up.amounts)
        sides = [(side, given) for side, given, own in ((up, has_up, self.up), (down, has_down, self.down)) if own]
        noise = self.noise
        if noise is None and _has_variances(self.up, self.down):
            noise = _noise(nominal, sides)
        noise = None if noise is None else noise * self.scale**2
        return BackgroundShift(
            self.scale * (above - below) / 2, (above + below) / 2 if len(sides) == 2 else None, noise=noise
        )


class BackgroundDeviation(_Varied):
    """Adds xi times these counts to the named backgrounds."""

    deviations: ByBackground

    def bind(self, context: Context) -> Effect:
        zeros = 0 * context.required_backgrounds().means
        return BackgroundShift(_backgrounds(context, self.deviations, zeros)[0].sums.T, None)


def _has_variances(*given: object) -> bool:
    samples = jax.tree.leaves(given, lambda leaf: isinstance(leaf, Counts | Response))
    return any(isinstance(each, Counts | Response) and each.variance is not None for each in samples)


def _noise(nominal: Sample, sides: Sequence[tuple[Sample, Bool[Array, "reco column"]]]) -> Float[Array, "part reco"]:
    """The variance of the odd and of any even part, for one or two sides with the cells that they vary."""
    own = [difference_variance(side, nominal, varied) for side, varied in sides]
    if len(sides) == 1:
        return xp.stack(own)
    (up, has_up), (down, has_down) = sides
    # Where a side is missing, the other is mirrored.
    odd = xp.where(
        (has_up == has_down).all(axis=1), difference_variance(up, down, has_up & has_down) / 4, own[0] + own[1]
    )
    # The parallelogram law; the least that it gives for samples of one size is a quarter.
    mean = (own[0] + own[1]) / 2
    return xp.stack([odd, xp.maximum(mean - odd, mean / 4)])


def _response_noise(context: Context, sides: Sequence[Variation]) -> Float[Array, "part reco"] | None:
    """`_noise` in counts. It is judged on the fine bins if all have the same, since there a real change is smooth."""
    if not _has_variances(sides):
        return None
    nominal = context.response
    given = [each for side in sides for each in (side.values() if isinstance(side, dict) else [side])]
    fine = nominal.fine
    is_fine = (
        fine is not None
        and fine.true_bins.ndim == 1
        and fine.simulated is not None
        and all(
            isinstance(each, Response) and each.fine is not None and each.fine.true_bins.matches(fine.true_bins)
            for each in given
        )
    )

    spectrum = fine.simulated if fine and is_fine and fine.simulated is not None else context.spectrum

    def sample(response: Response | Matrix, exposure: Scalar = 1.0) -> Sample:
        own = response if isinstance(response, Response) else Response(response, probabilities=False)
        cells = own.fine if is_fine and own.fine else own
        amounts = spectrum
        sums, squares = cells.matrix, cells.variance
        if isinstance(sums, Sparse) and np.prod(sums.shape) > MAX_DENSE_CELLS:
            sums, squares, amounts = (
                (sums @ amounts)[:, None],
                None if squares is None else (squares @ amounts**2)[:, None],
                np.ones(1),
            )
        variance = own.signal_variance(exposure * context.spectrum)
        return Sample.of(
            exposure * dense(sums), None if squares is None else exposure**2 * dense(squares), amounts, variance
        )

    whole = sample(nominal)

    def joined(side: Variation) -> tuple[Sample, Array]:
        if not isinstance(side, dict):
            return sample(side), np.full(whole.sums.shape, _has_variances(side))
        blocks = []
        for name, span, exposure in _datasets(context, side):
            block = (
                sample(side[name], exposure)
                if name in side
                else Sample(*(x if x is whole.amounts else x[span] for x in whole))
            )
            blocks.append(
                (block.sums, block.weights, block.variance, np.full(block.sums.shape, _has_variances(side.get(name))))
            )
        sums, weights, variance, varied = map(xp.concatenate, zip(*blocks, strict=True))
        return Sample(sums, weights, whole.amounts, variance), varied

    return _noise(whole, list(map(joined, sides)))


def _backgrounds(
    context: Context, given: Mapping[str, CountsLike], others: Float[Array, "background reco"]
) -> tuple[Sample, Bool[np.ndarray, "reco background"]]:
    """The given counts, with the `others` for the backgrounds and data sets that are left out; and which are given."""
    backgrounds = context.required_backgrounds()
    bins = context.response.reco_bins
    if backgrounds.names == (UNNAMED,) and is_by_dataset(given, bins):
        given = {UNNAMED: given}
    backgrounds.rows(context.label, tuple(given))

    def filled(label: str, counts: CountsLike | None, other: Array, bins: Binning) -> tuple[Array, Array, Array]:
        if isinstance(counts, Mapping):
            stacked = _stacked(label, counts, bins)
            parts = [
                filled(f"{label} [{name!r}]", counts.get(name), other[span], stacked.parts[name])
                for name, span in stacked.slices.items()
            ]
            sums, squares, is_given = map(xp.concatenate, zip(*parts, strict=True))
            return sums, squares, is_given
        found = as_measured(label, other if counts is None else counts, bins)
        return (
            found.counts,
            0 * other if found.variance is None else found.variance,
            np.full(bins.size, counts is not None),
        )

    rows = [
        filled(f"{context.label}, for the background {name!r},", given.get(name), other, bins)
        for name, other in zip(backgrounds.names, others, strict=True)
    ]
    sums, squares, is_given = (xp.stack(each, axis=1) for each in zip(*rows, strict=True))
    return Sample.of(sums, squares, np.ones(len(rows))), is_given


def mean_of(name: str, replicas: Sequence[object]) -> Any:
    """Of varied responses, with their feed-in, or of backgrounds."""

    def plain(leaf: Response | Counts | Matrix) -> Array:
        return leaf.counts if isinstance(leaf, Counts) else dense(_with_feed_in(leaf, leaf))

    arrays = jax.tree.map(plain, list(replicas), is_leaf=lambda leaf: isinstance(leaf, Response | Counts | Sparse))
    if len(shapes := sorted({str(jax.tree.map(np.shape, each)) for each in arrays})) > 1:
        raise InputError(f"{name} must be two or more of one shape, but are {len(arrays)} of {', '.join(shapes)}")
    return jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *arrays)


def as_variation(name: str, given: VariationLike) -> Variation:
    """A checked variation."""
    if isinstance(given, Mapping):
        return {str(key): as_variation(f"{name}[{key!r}]", part) for key, part in given.items()}  # type: ignore[misc]
    return given if isinstance(given, Response) else as_matrix(name, given)


def _difference(context: Context, variation: Variation) -> Matrix:
    """The variation less the nominal response, with the feed-in if the variation knows its own."""
    nominal = context.response
    if not isinstance(variation, dict):
        _check_fits(context.label, variation, nominal, nominal.reco_bins)
        return combined((1.0, _with_feed_in(variation, variation)), (-1.0, _with_feed_in(nominal, variation)))
    blocks = []
    for name, span, exposure in _datasets(context, variation):
        block: Array = np.zeros((span.stop - span.start, nominal.shape[1]))
        if name in variation:
            own = variation[name]
            _check_fits(
                f"{context.label}, for {name!r},",
                own,
                nominal,
                _stacked(context.label, variation, nominal.reco_bins).parts[name],
            )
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


def _datasets(context: Context, by_name: Mapping[str, object]) -> list[tuple[str, slice, Scalar]]:
    """The name, the reco bins and the exposure of each."""
    spans = _stacked(context.label, by_name, context.response.reco_bins).slices
    exposures = context.response.exposures
    return [(name, span, 1.0 if exposures is None else exposures[k]) for k, (name, span) in enumerate(spans.items())]


def _stacked(label: str, by_name: Mapping[str, object], bins: Binning) -> Stacked:
    if not isinstance(bins, Stacked) or not set(by_name) <= set(bins.names):
        known = list(bins.names) if isinstance(bins, Stacked) else "none"
        raise InputError(f"{label} names the data sets {list(by_name)}, but the response has: {known}")
    return bins
