"""Takes the noise out of variations, so that the counts constrain a nuisance only by what its samples really show.

No spectrum can mimic noise, so a fit would take it for a measurement. docs/explanation/systematics.md gives the method.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from jaxunfold._core import Array, Float, constant, dense, ratio, square_root, xp
from jaxunfold.detector import MAX_DENSE_CELLS, Response
from jaxunfold.model.systematics.effects import Bound, Sampled, Terms

# One of n directions is kept from sqrt(2 ln n + this) standard deviations on, which noise reaches once in 100 times.
THRESHOLD = 6.0
# A pattern passes if its norm, in units of the noise, is this far above sqrt(its dimensions): three sigma.
PATTERN_THRESHOLD = 2.2
# Where doubling the spectrum moves the counts by less than this share of the noise, no spectrum can mimic a variation.
LEAST_MODE = 0.01
# Less than this share of a pattern's noise, or of its square, is rounding.
ROUNDING_SHARE = 1e-6


def without_noise(bound: Sequence[Bound], cells: Callable[[], Array] | None) -> tuple[list[Bound], list[Bound]]:
    """All effects, with only what passes its noise in those that are profiled; and what does not pass in these.

    Args:
        cells: gives the counts of each cell that is fitted, if a response without fine bins is split into any.
    """
    found = list(bound)
    unresolved = []
    for moves_signal in (True, False):
        chosen = {
            k: each.effect
            for k, each in enumerate(bound)
            if each.profiled and isinstance(each.effect, Sampled) and each.effect.moves_signal == moves_signal
        }
        noisy = [k for k, effect in chosen.items() if effect.noise is not None]
        if not noisy:
            continue
        context = bound[noisy[0]].context
        coarse, fine = _spectrum_columns(context.response, context.spectrum, cells)
        if not moves_signal:
            # The size of the signal is not known yet.
            means = context.required_backgrounds().means.T
            scale = ratio(means.sum(), context.signal.sum())
            coarse, fine = scale * coarse, xp.concatenate([means, scale * fine], axis=1)
        terms = [effect.terms(bound[k].context) for k, effect in chosen.items()]
        for (k, effect), parts in zip(chosen.items(), _denoised(terms, coarse, fine), strict=True):
            if k in noisy:
                found[k], rest = (
                    bound[k]._replace(effect=effect.with_matrices(part, bound[k].context)) for part in parts
                )
                unresolved.append(rest)
    return found, unresolved


def _spectrum_columns(
    response: Response, spectrum: Float[Array, " true"], cells: Callable[[], Array] | None
) -> tuple[Array, Array]:
    """The counts of each true bin; and those of its parts, and of the events from outside the true range."""
    if np.prod(response.shape) > MAX_DENSE_CELLS:
        return (response.signal(spectrum)[:, None],) * 2
    coarse = dense(response.folding.matrix) * spectrum
    parts = []
    if (fine := response.fine) is not None and fine.simulated is not None:
        parts = [dense(fine.folding.matrix) * fine.simulated]
    elif cells is not None:
        columns = cells()
        parts = [columns * ratio(coarse.sum(), columns.sum())]
    if (outside := response.outside) is not None:
        parts.append(outside.columns.T * (outside.anchors @ spectrum))
        parts += [] if outside.shells is None else [outside.shells.counts.T]
    return coarse, xp.concatenate([coarse, *parts], axis=1)


def _modes(columns: Float[Array, "reco column"]) -> Float[Array, "reco mode"]:
    """The singular vectors, from the smoothest on, with zeros for those that hardly move the counts."""
    modes, sizes, _ = xp.linalg.svd(columns, full_matrices=False)
    return modes * (sizes > LEAST_MODE)


def _denoised(variations: Sequence[Terms], coarse: Array, fine: Array) -> list[tuple[Array, Array]]:
    """The matrices of each variation, with only the parts that pass its noise; and those of the other parts.

    In units of all their noise, a shift is a sum of parts:

    1. A rate, which is kept if it is significant.
    2. The modes of the `coarse` columns, and then of the `fine` ones. They are kept up to the last significant one.
    3. A pattern that no spectrum gives, which is kept if its square passes that of the noise.

    What is kept beyond the coarse modes can measure a nuisance, and goes through `_common_patterns` too.
    """
    stacked = zip(
        *((each.matrices @ each.amounts, each.rates @ each.amounts, each.noise) for each in variations), strict=True
    )
    # Which parts are kept is a choice, and has no derivative.
    shifts, rates, noise, coarse, fine = map(constant, (*map(xp.concatenate, stacked), coarse, fine))
    errors = square_root(noise.sum(axis=0))
    scale = ratio(1.0, errors)
    shifts, rates, noise = shifts * scale, rates * scale, noise * scale**2
    first = _modes(coarse * scale[:, None])
    fine = fine * scale[:, None]
    modes = xp.concatenate([first, _modes(fine - first @ (first.T @ fine))], axis=1)
    is_coarse = np.arange(modes.shape[1]) < first.shape[1]
    threshold = THRESHOLD + 2 * xp.log(1 + modes.any(axis=0).sum())

    to_rate = ratio(rates, noise)
    information = (to_rate * rates).sum(axis=1, keepdims=True)
    rate = ratio((to_rate * shifts).sum(axis=1, keepdims=True), information)
    has_rate = rate**2 * information > threshold
    shifts = shifts - has_rate * rate * rates

    amplitudes = shifts @ modes
    kept = xp.cumsum((amplitudes**2 > threshold * (noise @ modes**2))[:, ::-1], axis=1)[:, ::-1] > 0

    beyond = xp.maximum(1 - (modes**2).sum(axis=1), 0.0)
    power, dimensions = _power(noise, beyond)
    squares = ((shifts - amplitudes @ modes.T) ** 2).sum(axis=1)
    passes = (squares > power * (1 + PATTERN_THRESHOLD / dimensions**0.5) ** 2) & (beyond.sum() > ROUNDING_SHARE)
    passes = 1.0 * passes[:, None]
    kept = kept | (passes > 0)
    # The projector on what is kept beyond the coarse modes is passes + modes diag(mask) modes'.
    mask = kept * ~is_coarse - passes
    patterns = passes * shifts + mask * amplitudes @ modes.T
    components, shares, own_shares = _common_patterns(patterns, *_power(noise, passes + mask @ modes.T**2))

    to_rate = has_rate * ratio(to_rate, information) * scale
    ends = np.cumsum([len(each.matrices) for each in variations])[:-1]
    by_term = (
        to_rate,
        (kept & is_coarse)[..., None],
        mask[..., None],
        passes[..., None],
        shares[..., None],
        own_shares[:, None, None],
    )
    found = []
    for terms, *own in zip(variations, *(xp.split(each, ends) for each in by_term), strict=True):
        own_rate, smooth, own_mask, whole, share, other_share = own
        scaled = (own_rate * (terms.matrices @ terms.amounts)).sum(axis=1)[:, None, None] * terms.rates
        rest = scale[:, None] * (terms.matrices - scaled)
        pattern = whole * rest + modes @ (own_mask * (modes.T @ rest))
        # What passes is fitted less its share of noise, which is no real change and needs no propagating.
        shrunk = other_share * pattern + components.T @ ((share - other_share) * (components @ pattern))
        passed = (other_share > 0) * pattern + components.T @ (
            (1.0 * (share > 0) - (other_share > 0)) * (components @ pattern)
        )
        both = xp.stack([shrunk, passed])
        both = whole * both + modes @ (own_mask * (modes.T @ both) + smooth * (modes.T @ rest))
        is_exact = ~terms.noise.any(axis=1, keepdims=True) | (errors == 0)
        shrunk, passed = xp.where(is_exact[..., None], terms.matrices, scaled + errors[:, None] * both)
        found.append((shrunk, terms.matrices - passed))
    return found


def _power(noise: Float[Array, "term reco"], leverage: Array) -> tuple[Float[Array, " term"], Float[Array, " term"]]:
    """The mean square of the noise in a subspace, whose projector has this diagonal; and its degrees of freedom."""
    power = xp.maximum((noise * leverage).sum(axis=1), 0.0)
    return power, xp.maximum(ratio(power**2, (noise**2 * leverage).sum(axis=1)), 1.0)


def _common_patterns(
    patterns: Float[Array, "term reco"], power: Float[Array, " term"], dimensions: Float[Array, " term"]
) -> tuple[Float[Array, "component reco"], Float[Array, "term component"], Float[Array, " term"]]:
    """The principal components of the patterns, so that two nuisances are not told apart by their noise.

    With them come the share of each that is kept, 1 - noise / its square if it passes the noise, and each term's own
    such share, for what other spectra add to its pattern. An exact pattern counts as if it had the largest noise.
    """
    is_noisy = power > 0
    patterns = patterns * square_root(ratio(1.0, xp.where(is_noisy, power, power.max())))[:, None]
    _, sizes, components = xp.linalg.svd(patterns, full_matrices=False)
    # The largest singular value that so many patterns of pure noise would have (Marchenko and Pastur).
    count = is_noisy.sum()
    edge = 1 + (count**0.5 - 1 + PATTERN_THRESHOLD) * ratio(count, is_noisy @ dimensions**0.5)

    def share(squares: Array) -> Array:
        return xp.where(squares > edge**2, 1 - ratio(1.0, squares), 0.0)

    own = share((patterns**2).sum(axis=1))
    return components, xp.where(sizes**2 > ROUNDING_SHARE, share(sizes**2), own[:, None]), own
