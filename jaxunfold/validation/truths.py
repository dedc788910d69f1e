"""Spectra on the finest true bins that a response has, and the counts that they give."""

from __future__ import annotations

import numpy as np

from jaxunfold._core import TINY, Array, Float, Int, dense, memoized, ratio
from jaxunfold.detector import Binning, Response, scaled, unscaled
from jaxunfold.methods.unfold.geometry import Geometry
from jaxunfold.model import Model


def finest(response: Response) -> Response:
    return response if response.fine is None else response.fine


def parents(response: Response) -> Int[np.ndarray, " fine"]:
    """The true bin that holds each of the finest."""
    return _parents.fget(response)


@memoized
def _parents(response: Response) -> Int[np.ndarray, " fine"]:
    shares = response.true_bins.overlap(finest(response).true_bins)
    return np.asarray(shares.rows)[np.argsort(shares.columns)]


def refined(response: Response, truth: Float[Array, " true"]) -> Float[Array, " fine"]:
    """`truth` on the finest bins: in each bin the simulated shape, tilted as the truth is against it."""
    if (fine := response.fine) is None:
        return truth
    groups = parents(response)
    coarse = Geometry.of(response.true_bins)
    parts = Geometry.of(fine.true_bins)
    shares = parts.volumes if fine.simulated is None else fine.simulated
    shares = np.where(np.bincount(groups, shares)[groups] > 0, shares, 1.0)
    slope = coarse.limited_slopes(np.log(np.maximum(truth, TINY) / np.bincount(groups, shares))).clip(-10, 10)
    # The parts of an open bin can make an axis look logarithmic that is not.
    middles = scaled(unscaled(parts.middles, parts.logarithmic), coarse.logarithmic[groups])
    middles = np.where(parts.logarithmic == coarse.logarithmic[groups], parts.middles, middles)
    offsets = (middles - coarse.middles[groups]) / coarse.widths[groups]
    shares = shares * np.exp((slope[groups] * offsets).sum(axis=1).clip(-20, 20))
    return truth[groups] * ratio(shares, np.bincount(groups, shares)[groups])


def folded_finely(model: Model, spectrum: Float[Array, " fine"]) -> tuple[Float[Array, " true"], Float[Array, " reco"]]:
    """A spectrum on the finest bins as events per true bin, and its mean counts."""
    response = model.response
    values = np.bincount(parents(response), spectrum, response.shape[1])
    expected = model.fold(values)
    if response.fine is None:
        return values, expected
    return values, np.maximum(expected + signal(response.fine, spectrum) - signal(response, values), 0)


def signal(response: Response, values: Float[Array, " true"]) -> Float[Array, " reco"]:
    """The counts that `values` give without background, those from outside the true range included."""
    response = response.folding
    outside = response.outside
    return response.matrix @ values + (0 if outside is None else outside.anchors @ values @ outside.columns)


def reported(spectrum: Float[Array, " own"], own: Binning, bins: Binning) -> Float[Array, " bin"]:
    """A spectrum in other bins; where an edge cuts one of its `own`, it is taken to be smooth."""
    return spectrum if bins is own or bins.matches(own) else dense(own.shares_in(bins, spectrum)) @ spectrum
