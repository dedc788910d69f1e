"""Cures for wide bins: a response made from the wrong spectrum is wrong inside each true bin."""

from typing import NamedTuple

import numpy as np

from jaxunfold._core.arrays import Array, replace
from jaxunfold._core.sparse import dense
from jaxunfold.detector.binning import Grid
from jaxunfold.detector.response import Response
from jaxunfold.methods.unfold.smoothness import FEWEST_BINS_TO_SMOOTH
from jaxunfold.model.model import Model
from jaxunfold.model.regularizers.differences import species
from jaxunfold.model.systematics.effects import Morph
from jaxunfold.model.systematics.systematic import Systematic

FEWEST_RECO_BINS_TO_SUBDIVIDE = 3
STEEPEST_SLOPE = 2.0


def subdivided(model: Model) -> tuple[Model, Array | None]:
    """The model on its response's finer true bins, if it has any, and the matrix that sums those up."""
    response, fine = model.response, model.response.fine
    if fine is None or response.shape[0] < FEWEST_RECO_BINS_TO_SUBDIVIDE:
        return model, None
    parents = dense(response.true_bins.overlap(fine.true_bins)).argmax(axis=0)
    members = parents == np.arange(response.shape[1])[:, None]
    if fine.simulated is not None:
        # The events of a part that the simulation left empty are assigned to its neighbours already.
        members &= (fine.simulated > 0) | (members @ fine.simulated == 0)[parents]

    def refined(other: Array | None) -> Array | None:
        if other is None:
            return None
        nominal, other = dense(response.matrix)[:, parents], dense(other)[:, parents]
        return np.where(nominal > 0, dense(fine.matrix) * other / np.where(nominal > 0, nominal, 1.0), other)

    def on_fine_bins(systematic: Systematic) -> Systematic:
        effect = systematic.effect
        if not isinstance(effect, Morph):
            return systematic
        return replace(systematic, effect=Morph(refined(effect.up), refined(effect.down)))

    spectrum = replace(model.spectrum, count=fine.shape[1])
    systematics = tuple(map(on_fine_bins, model.systematics))
    return replace(model, response=fine, spectrum=spectrum, systematics=systematics), 1.0 * members


class Borders(NamedTuple):
    """Pairs of neighbouring true bins, and how much a slope inside them passes for a transfer of events.

    A slope s of ln(f / simulated) moves a bin's events by s / 12 of its width. Where the detector smears
    across the border, that looks like f s / 12 events in the next bin. An outermost bin has one border
    for all of its shift, which `lower_ends` and `upper_ends` mark.
    """

    lower: Array
    upper: Array
    blur: Array
    simulated_slope: Array
    lower_ends: Array
    upper_ends: Array

    @classmethod
    def of(cls, response: Response) -> "Borders | None":
        """None where the shape that the matrix assumes inside a bin is unknown."""
        lines, start = [], 0
        for bins in species(response.true_bins):
            numbers = np.arange(start, start := start + bins.size)
            shape = bins.shape if isinstance(bins, Grid) else ()
            for axis, length in enumerate(shape):
                if length >= FEWEST_BINS_TO_SMOOTH:
                    lines.append(np.moveaxis(numbers.reshape(shape), axis, -1).reshape(-1, length))
        if response.simulated is None or not lines:
            return None
        lower = np.concatenate([line[:, :-1].ravel() for line in lines])
        upper = np.concatenate([line[:, 1:].ravel() for line in lines])
        first = np.concatenate([(line[:, :-1] == line[:, :1]).ravel() for line in lines])
        efficiency, simulated = response.efficiency, response.simulated
        columns = (dense(response.matrix) / np.where(efficiency > 0, efficiency, 1.0)).T
        # For a normal resolution and reco bins like the true ones, the transfer starts as 6 x the overlap.
        blur = np.tanh(6 * np.minimum(columns[lower], columns[upper]).sum(axis=1))
        blur *= (simulated[lower] > 0) & (simulated[upper] > 0)
        logs = np.log(np.where(simulated > 0, simulated, 1.0))
        return cls(lower, upper, blur, logs[upper] - logs[lower], first, np.roll(first, -1))

    def apparent_change(self, values: Array) -> Array:
        """For `values[prior, bin]`: by what share each bin seems larger to the matrix than it is."""
        below, above = values[:, self.lower], values[:, self.upper]
        slope = np.clip(np.log(above / below) - self.simulated_slope, -STEEPEST_SLOPE, STEEPEST_SLOPE)
        moved = np.sqrt(below * above) + (self.lower_ends * below + self.upper_ends * above) / 2
        transfer, change = self.blur * slope * moved / 12, np.zeros_like(values)
        np.add.at(change.T, self.upper, transfer.T)
        np.subtract.at(change.T, self.lower, transfer.T)
        return np.clip(change / values, -1.0, 1.0)
