"""The errors that a detector allows under a fixed prior: a loss for training."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    TINY,
    Array,
    ArrayLike,
    Float,
    Pytree,
    as_floats,
    compiled,
    constant,
    dense,
    inverse_and_logdet,
    replace,
    sandwich,
    weigh,
    xp,
)
from jaxunfold.detector import FAKES, BinsLike, CountsLike, Response, as_binning, as_values
from jaxunfold.model import (
    BackgroundLike,
    Model,
    Nuisances,
    SystematicsLike,
    as_systematics,
    fold_at,
)


class Forecast(Pytree):
    """What `forecast` returns. Its parameters are standard normal: the prior's modes, and then the nuisances.

    Attributes:
        modes: what one standard deviation of each mode does to the reported bins.
        shifts: what that of each parameter does to the counts.
        variance: of the counts.
    """

    modes: Float[Array, "bin mode"]
    shifts: Float[Array, "parameter reco"]
    variance: Float[Array, " reco"]

    @property
    @compiled
    def covariance(self) -> Float[Array, "bin bin"]:
        """The posterior's."""
        precision = sandwich(self.shifts, 1 / (self.variance + TINY)) + np.eye(len(self.shifts))
        size = self.modes.shape[1]
        return sandwich(self.modes, inverse_and_logdet(precision)[0][:size, :size])

    @property
    def errors(self) -> Float[Array, " bin"]:
        """The roots of the variances."""
        return xp.sqrt(self.covariance.diagonal())

    def pooled(self, mean: Forecast, memory: float = 0.9) -> tuple[Forecast, Forecast]:
        """For a minibatch: the running `mean` with this batch's gradient, for the loss; and the next step's mean.

        The loss then has little noise, and none that the gradient shares and would learn to raise.

        Args:
            mean: from the last step; at first the forecast of the whole sample.
            memory: its weight in the next, which has the noise of (1 + memory) / (1 - memory) batches.
        """
        return (
            jax.tree.map(lambda own, old: own + constant(old - own), self, mean),
            jax.tree.map(lambda own, old: own + memory * (old - own), self, mean),
        )


def forecast(
    response: Response,
    truth: CountsLike,
    background: BackgroundLike | None = None,
    systematics: SystematicsLike = (),
    bins: BinsLike | None = None,
    *,
    spread: ArrayLike = 0.5,
) -> Forecast:
    """The posterior errors to expect of Poisson counts, under a normal prior K that does not depend on the detector.

    The covariance is (K^-1 + J' V^-1 J)^-1, where J holds the counts' slopes in the bins and the nuisances, and V their
    variances. No further smearing, merging, loss or background lowers it. It ranks designs, and is no error to publish.
    The simulation counts as exact; fakes and events from outside the true bins count as background.

    Args:
        truth: the expected events in each true bin, which is the prior's mean.
        background: as for `unfold`.
        systematics: likewise. The counts constrain all of them, profiled or not, to first order.
        bins: wider ones to report on, by default the response's. The shape inside the response's own bins counts as
            known, and would seem to measure nuisances: make those finer than the resolution.
        spread: the prior's relative standard deviation: one for all bins, one for each, or as [bin, mode] the relative
            changes that independent modes make.

    Example:
        ```py
        loss = jnp.log(ju.forecast(response, truth, background).errors).mean()
        ```
    """
    model = Model(response, background=background)
    own = response.true_bins
    values = as_values("truth", truth, own, nonnegative=True)
    relative = as_floats("spread", spread)
    as_floats("spread", relative, (len(values), None)[: relative.ndim])
    # What is not profiled keeps its noise. Taking that out would be a choice that follows the detector.
    given = [replace(each, profiled=False) for each in as_systematics(systematics, response, model.backgrounds)]
    # Without a simulated spectrum, fakes are a background of their own and do not follow each reco bin's signal.
    response, given = jax.tree.map(
        lambda leaf: replace(leaf, simulated=None) if isinstance(leaf, Response) else leaf,
        (response, given),
        is_leaf=lambda leaf: isinstance(leaf, Response),
    )
    sources = Nuisances.of(given, response, model.backgrounds, None)
    modes = values[:, None] * relative if relative.ndim == 2 else xp.diag(values * relative)
    # Every side has a row, so that batches can be pooled whichever they fill.
    feed_in = dict.fromkeys([*own.sides, FAKES], np.zeros(response.shape[0]))
    if outside := response.outside:
        feed_in |= zip(
            outside.names, weigh(outside.anchors @ values * outside.uncertainty, outside.columns), strict=True
        )
    found = _forecast(replace(model, response=response, sources=sources).bare, values, modes, [*feed_in.values()])
    if bins is None:
        return found
    return replace(found, modes=dense(as_binning("bins", bins).in_units_of(own).overlap(own)) @ modes)


@compiled
def _forecast(model: Model, truth: Array, modes: Array, feed_in: list[Array]) -> Forecast:
    sources = model.sources
    shifts = jnp.vstack([(dense(model.response.matrix) @ modes).T, *feed_in]) * model.signal_weights(sources.centres)
    if sources.size:
        widths = np.minimum(sources.spread, sources.precision**-0.5)
        shifts = jnp.vstack([shifts, widths[:, None] * model.nuisance_jacobian(truth, sources.centres)])
    from_off = 0.0 if model.off is None else model.off.alpha * model.off.mean
    return Forecast(modes, shifts, fold_at(model, truth, sources.centres) + from_off)
