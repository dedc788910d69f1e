"""Truths that differ from the simulated one, and the counts that they would give."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, as_floats
from jaxunfold._core.sparse import dense
from jaxunfold.detector.binning import Binning, Grid, Stacked, is_logarithmic
from jaxunfold.detector.matrices import ratio
from jaxunfold.detector.response import Response

# Each takes a bin's place along the axis, from 0 to 1, and the axis' length in e-folds.
_SHAPES: dict[str, Callable[[Array, Array], Array]] = {
    "harder index": lambda place, length: np.exp(0.1 * length * (place - 0.5)),
    "softer index": lambda place, length: np.exp(-0.1 * length * (place - 0.5)),
    "bump": lambda place, length: 1 + 0.5 * np.exp(-(((place - 0.4) / 0.1) ** 2) / 2),
    "cutoff": lambda place, length: np.exp(-2 * place**4),
}
# On an axis that is not logarithmic, the index stresses tilt the spectrum as if it spanned two decades.
_LINEAR_LENGTH = 2 * np.log(10)


def stressed(model: Any, truth: Array, own: dict[str, Any]) -> dict[str, tuple[Array, Array]]:
    """The nominal, built-in and user's truths by name, each with its expected counts.

    Where the response has finer true bins the reweighting acts on those, so that it changes the shape
    inside each bin, as a different spectrum does.
    """
    response = model.response
    fine = response if response.fine is None else response.fine
    groups = dense(response.true_bins.overlap(fine.true_bins)).argmax(axis=0)
    place, length = _places(fine.true_bins)
    weights = {"nominal": np.ones(len(groups))} | {name: shape(place, length) for name, shape in _SHAPES.items()}
    for name, stress in own.items():
        label = f"stresses[{name!r}]"
        if callable(stress):
            weights[name] = as_floats(label, stress(*_centers(fine.true_bins)), groups.shape, nonnegative=True)
        else:
            weights[name] = as_floats(label, np.ravel(stress), truth.shape, nonnegative=True)[groups]

    shares = np.ones(len(groups))
    if fine is not response:
        shares = fine.true_bins.widths if fine.simulated is None else fine.simulated
        shares = np.where(np.bincount(groups, shares)[groups] > 0, shares, 1.0)
    spread = truth[groups] * ratio(shares, np.bincount(groups, shares)[groups])
    cases = {}
    for name, weight in weights.items():
        values = np.bincount(groups, spread * weight, len(truth))
        inside_bins = signal(fine, spread * weight) - signal(response, values)
        cases[name] = values, np.maximum(np.asarray(model.fold(values)) + inside_bins, 0)
    return cases


def signal(response: Response, values: Array) -> Array:
    """The counts that `values` give without background, those from outside the true range included."""
    outside = response.outside
    return response.matrix @ values + (0 if outside is None else outside.anchors @ values @ outside.columns)


def _axis_centers(edges: Array) -> Array:
    return np.sqrt(edges[1:]) * np.sqrt(edges[:-1]) if is_logarithmic(edges) else (edges[1:] + edges[:-1]) / 2


def _centers(bins: Binning) -> list[Array]:
    """The centre of each bin on each axis; the bin numbers where there are no edges."""
    if isinstance(bins, Grid):
        return [axis.ravel() for axis in np.meshgrid(*map(_axis_centers, bins.axes), indexing="ij")]
    return [np.arange(bins.size, dtype=float)]


def _places(bins: Binning) -> tuple[Array, Array]:
    """Each bin's place from 0 to 1 along the first axis of its species, and the length of that axis."""
    if isinstance(bins, Stacked):
        places, lengths = zip(*map(_places, bins.binnings), strict=True)
        return np.concatenate(places), np.concatenate(lengths)
    x, ends = _centers(bins)[0], bins.axes[0][[0, -1]] if isinstance(bins, Grid) else [-0.5, bins.size - 0.5]
    logarithmic = isinstance(bins, Grid) and is_logarithmic(bins.axes[0])
    x, (low, high) = (np.log(x), np.log(ends)) if logarithmic else (x, ends)
    return (x - low) / (high - low), np.full(bins.size, high - low if logarithmic else _LINEAR_LENGTH)
