"""Backgrounds: expected, or measured in a region without signal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, ArrayLike, Bool, Float, InputError, Pytree, as_floats, is_traced, name_bins, xp
from jaxunfold.detector import Binning, Counts, CountsLike, Stacked, as_flat_counts, as_measured
from jaxunfold.model.pooling import Windows

# With so many off counts in a channel, a free background there biases the signal by under 1% of its error.
PLENTY = 10.0
# A channel's background is taken from as many neighbours as hold so many background events, on and off together.
# With fewer the weights of a fit are noisy, and with more they miss the peaks of a sparse background.
POOLED_EVENTS = 20.0
# Each round divides what is left of the bias by three or more.
POOLING_ROUNDS = 2
# The signal is taken as smooth over so many on counts. That leaves a fit of 200 events about 1% too high.
TREND_EVENTS = 200.0
# In standard deviations; a flat background shows such a rise once in a hundred windows or less.
RISE = 2.3
UNNAMED = "background"


class Pooled(NamedTuple):
    """Which channels are `sparse`, and an estimate of each channel's mean off `counts`."""

    sparse: Bool[Array, " reco"]
    counts: Float[Array, " reco"]


class OffRegion(Pytree):
    """A background that is measured, by counting in a region without signal.

    The background is `alpha` times the mean of the off counts, which are Poisson. It adds no parameters to a fit. Where
    the off counts are plenty, each bin's mean is profiled in closed form, which is the W statistic of XSPEC. Where they
    are sparse that would bias the signal low, so they are subtracted. See "How systematics enter" in the manual.

    Args:
        counts: the off counts per reco bin. Weighted ones are refused.
        alpha: the ratio of on to off exposure, for all bins or for each. Zero marks a bin without background.
        grouped: False gives the W statistic in every bin, to reproduce published fits.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> off = ju.OffRegion([150, 50], alpha=0.2)
        >>> print(off.mean, ju.fit(ju.Model(response, background=off), [180, 160]).values.round(1))
        [30. 10.] [100. 200.]
    """

    counts: Float[Array, " reco"]
    alpha: Float[Array, " reco"]
    grouped: bool = eqx.field(static=True)

    def __init__(self, counts: CountsLike, alpha: ArrayLike, grouped: bool = True):
        self.counts = unweighted_off_counts(as_flat_counts("off counts", counts, nonnegative=True))
        size = len(self.counts)
        ratios = as_floats("alpha", alpha, nonnegative=True).ravel()
        if ratios.size not in (1, size):
            raise InputError(f"alpha must be one number or one for each of the {size} off counts")
        self.alpha = ratios * np.ones(size)
        self.grouped = bool(grouped)
        if not is_traced(ratios, self.counts) and (unused := (self.alpha == 0) & (self.counts > 0)).any():
            raise InputError(f"alpha is zero in {name_bins(unused)}, where there are off counts")

    @property
    def mean(self) -> Float[Array, " reco"]:
        """The background in each reco bin as the off counts alone estimate it, which is `alpha * counts`."""
        return self.alpha * self.counts

    def expected_off(self, signal: Float[Array, " reco"], on: Float[Array, " reco"]) -> Float[Array, " reco"]:
        """The most likely mean of the off counts, given the on counts and all else that is expected there."""
        alpha = jnp.where(self.alpha > 0, self.alpha, 1.0)
        # The larger root of (1 + alpha) alpha b^2 - linear b - off signal, in the form that does not cancel.
        linear = alpha * (on + self.counts) - (1 + alpha) * signal
        square = linear**2 + 4 * alpha * (1 + alpha) * self.counts * signal
        root = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1.0)), 0.0)
        mean = jnp.where(
            linear >= 0,
            (linear + root) / (2 * alpha * (1 + alpha)),
            2 * self.counts * signal / jnp.where(linear >= 0, 1.0, root - linear),
        )
        return jnp.where(self.alpha > 0, mean, 0.0)

    def _from_neighbours(self, counts: Float[Array, " reco"], datasets: Windows, plenty: float = PLENTY) -> Pooled:
        """Of these estimates of the off counts. No channel looks beyond its window in `datasets`."""
        used = 1.0 * (self.alpha > 0)
        ladder = datasets.ladder()
        held = ladder.sum(counts) - counts
        widths = ladder.sum(used) - used
        # No window grows into a region that is plainly denser, such as the low energies of a steep background.
        predicted = (held / jnp.maximum(widths, 1.0))[1:] * widths[:-1]
        meets_rise = jnp.pad(predicted - held[:-1] > RISE * jnp.sqrt(jnp.maximum(predicted, 1.0)), ((0, 1), (0, 0)))
        windows = ladder.first((held >= POOLED_EVENTS / (1 + self.alpha)) | meets_rise)
        neighbours = windows.sum(used) - used
        # Half a count keeps a region without any from claiming that there is no background.
        mean = (windows.sum(counts) - counts + 0.5) / jnp.maximum(neighbours, 1.0)
        is_line = counts > mean + 5 * jnp.sqrt(mean) + 5
        sparse = (mean < plenty) & (neighbours * used > 0) & ~is_line
        return Pooled(sparse, jnp.where(sparse, mean, counts))

    def smoothed_mean(self, datasets: Windows) -> Float[Array, " reco"]:
        """`mean`, with that of their neighbours in the sparse channels if these are grouped."""
        return self.alpha * self._from_neighbours(self.counts, datasets).counts if self.grouped else self.mean

    def pooled(
        self, signal: Float[Array, " reco"], on: Float[Array, " reco"], datasets: Windows, plenty: float = PLENTY
    ) -> Pooled:
        """The mean off counts, from each sparse channel's neighbours, given roughly all else that is expected.

        Weights from the off counts alone would correlate with the excess, and lose alpha events for each parameter
        that is fitted. With the background's share of the on counts added, that correlation is zero.
        """
        pooled = self._from_neighbours(self.counts, datasets, plenty)
        # A signal that followed the noise of the counts would bring the correlation back.
        seen = signal > 0
        trend = datasets.holding(on, TREND_EVENTS).line(jnp.log(jnp.where(seen, signal, 1.0)), seen * on)
        for _ in range(POOLING_ROUNDS):
            background = self.alpha * pooled.counts
            share = background / jnp.where(background > 0, background + seen * jnp.exp(trend), 1.0)
            pooled = self._from_neighbours((self.counts + share * on) / (1 + self.alpha), datasets, plenty)
        return pooled


def unweighted_off_counts(off: Counts) -> Float[Array, "*toy reco"]:
    if off.variance is not None and not is_traced(off) and (off.variance != off.counts).any():
        raise InputError("off counts are weighted, so not Poisson: pass alpha * counts as the background")
    return off.counts


Background: TypeAlias = Counts | OffRegion
BackgroundLike: TypeAlias = CountsLike | OffRegion | Mapping[str, "BackgroundLike"]


class Backgrounds(Pytree):
    """A model's backgrounds, a row for each name.

    `known` is zero in the row of an `OffRegion`, which `measured` marks. `squares` holds any variances.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    known: Float[Array, "background reco"]
    squares: Float[Array, "background reco"] | None
    off: OffRegion | None
    measured: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, parts: Mapping[str, Background]) -> Backgrounds:
        regions = [part for part in parts.values() if isinstance(part, OffRegion)]
        if len(regions) > 1:
            raise InputError("only one background can be an OffRegion: give the others as expected counts")
        rows = [part.counts * isinstance(part, Counts) for part in parts.values()]
        squares = [part.variance if isinstance(part, Counts) else None for part in parts.values()]
        filled = [0 * row if own is None else own for row, own in zip(rows, squares, strict=True)]
        return cls(
            names=tuple(parts),
            known=xp.stack(rows),
            squares=xp.stack(filled) if any(own is not None for own in squares) else None,
            off=regions[0] if regions else None,
            measured=tuple(isinstance(part, OffRegion) for part in parts.values()),
        )

    @property
    def variances(self) -> Float[Array, "background reco"]:
        return 0 * self.known if self.squares is None else self.squares

    @property
    def variance(self) -> Float[Array, " reco"] | None:
        """That of all `known` together."""
        return None if self.squares is None else self.squares.sum(axis=0)

    @property
    def means(self) -> Float[Array, "background reco"]:
        return self.known if self.off is None else self.known + np.array(self.measured)[:, None] * self.off.mean

    def rows(self, label: str, names: tuple[str, ...] | None) -> Float[np.ndarray, " background"]:
        """1 for the backgrounds with these names, or for all, and 0 for the others."""
        for name in names or ():
            if name not in self.names:
                raise InputError(f"{label} names the background {name!r}, but the model has only {list(self.names)}")
        return np.array([1.0 * (names is None or name in names) for name in self.names])


def as_backgrounds(background: BackgroundLike | None, bins: Binning, signed: bool) -> dict[str, Background]:
    """Checked backgrounds by name. The keys of a dict name data sets if they can, and otherwise backgrounds."""
    if background is None:
        return {}
    if not isinstance(background, Mapping) or is_by_dataset(background, bins):
        return {UNNAMED: as_background("background", background, bins, signed)}
    return {str(name): as_background(f"background[{name!r}]", part, bins, signed) for name, part in background.items()}


def is_by_dataset(parts: Mapping[str, object], bins: Binning) -> bool:
    return isinstance(bins, Stacked) and len(parts) > 0 and set(map(str, parts)) <= set(bins.names)


def as_background(name: str, background: BackgroundLike, bins: Binning, signed: bool) -> Background:
    """One background. In a dict by data set, those that are left out have none."""
    if isinstance(background, OffRegion):
        if len(background.counts) != bins.size:
            raise InputError(f"{name} has {len(background.counts)} off counts, for {bins.size} reco bins")
        return background
    if not isinstance(background, Mapping):
        sample = as_measured(name, background, bins)
        # Events of negative weight can leave a bin of a sample below zero.
        is_exact = True if sample.variance is None else sample.variance == 0
        as_floats(name, sample.counts * is_exact, nonnegative=not signed)
        return sample
    if not isinstance(bins, Stacked) or not is_by_dataset(background, bins):
        known = list(bins.names) if isinstance(bins, Stacked) else "none"
        raise InputError(f"{name} has the entries {list(background)}, but the response's data sets are: {known}")
    given = {str(key): part for key, part in background.items()}
    parts = {key: as_background(f"{name}[{key!r}]", given[key], bins.parts[key], signed) for key in given}
    regions = {key: part for key, part in parts.items() if isinstance(part, OffRegion)}
    if not regions:
        counts = {key: part for key, part in parts.items() if isinstance(part, Counts)}
        pieces = [counts.get(key, Counts(np.zeros(own.size))) for key, own in bins.parts.items()]
        if any(piece.variance is not None for piece in pieces):
            # One without a variance is exact, which `join` would take for a number of events.
            pieces = [Counts(piece.counts, 0 * piece.counts) if piece.variance is None else piece for piece in pieces]
        return Counts.join(pieces)
    if len(regions) < len(parts) or len({region.grouped for region in regions.values()}) > 1:
        raise InputError(f"{name} must hold only OffRegions, all grouped alike, or none: name the others apart")
    whole = [regions.get(key, OffRegion(np.zeros(own.size), 0.0)) for key, own in bins.parts.items()]
    return OffRegion(
        xp.concatenate([region.counts for region in whole]),
        xp.concatenate([region.alpha for region in whole]),
        next(iter(regions.values())).grouped,
    )
