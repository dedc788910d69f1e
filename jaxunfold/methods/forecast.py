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
    """What `forecast` returns: the errors that a detector allows.

    Its parameters are standard normal. They are the prior's modes, and then the nuisances.

    Attributes:
        modes: what one standard deviation of each of the prior's modes does to the reported bins.
        shifts: what one standard deviation of each parameter does to the counts.
        variance: the variance of the counts.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> loss = np.log(ju.forecast(response, [100, 200]).errors).mean()
        >>> print(loss.round(1))
        2.8
    """

    modes: Float[Array, "bin mode"]
    shifts: Float[Array, "parameter reco"]
    variance: Float[Array, " reco"]

    @property
    @compiled
    def covariance(self) -> Float[Array, "bin bin"]:
        """The covariance of the reported bins in the posterior."""
        precision = sandwich(self.shifts, 1 / (self.variance + TINY)) + np.eye(len(self.shifts))
        size = self.modes.shape[1]
        return sandwich(self.modes, inverse_and_logdet(precision)[0][:size, :size])

    @property
    def errors(self) -> Float[Array, " bin"]:
        """The standard deviation of each reported bin in the posterior."""
        return xp.sqrt(self.covariance.diagonal())

    def pooled(self, mean: Forecast, memory: float = 0.9) -> tuple[Forecast, Forecast]:
        """Pool the forecast of this minibatch with those of the earlier ones, to train on small batches.

        A batch's noise passes for resolution, and a gradient would learn to raise it. So take the loss at a running
        mean of the earlier batches, with the gradient of the present one. That mean never has less noise than the whole
        sample.

        Args:
            mean: the running mean from the last step. At first it is the forecast of the whole sample.
            memory: the weight of the old mean in the next, which has the noise of (1 + memory) / (1 - memory) batches.

        Returns:
            The forecast to take the loss from, and the `mean` for the next step.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> whole, batch = ju.forecast(response, [100, 200]), ju.forecast(response, [110, 190])
            >>> pooled, mean = batch.pooled(whole)
            >>> np.allclose(pooled.errors, whole.errors)  # only its gradient is that of the batch
            True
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
    r"""The errors to expect of a detector under a fixed prior, as a loss for optimising an analysis.

    Do not train on the errors of `unfold`, since a worse detector can lower them. Here the prior K does not depend on
    the detector, and the covariance is

    $$
    C = \left(K^{-1} + J^\top V^{-1} J\right)^{-1}
    $$

    where J holds the slopes of the expected counts in the true bins and the nuisances, and V their Poisson variances.
    No further smearing, merging of reco bins, loss of events or added background lowers it. It ranks designs, and is no
    error to publish. See "A loss for training" in the manual.

    The simulation counts as exact. Fakes and events from outside the true bins count as background. It works under
    `jit`, `vmap` and `grad`.

    Args:
        response: the detector. The shape inside its true bins counts as known, and would seem to measure nuisances,
            so make them finer than the resolution.
        truth: the expected events in each true bin, which is the prior's mean.
        background: as for `unfold`.
        systematics: as for `unfold`. The counts constrain all of them, profiled or not, to first order.
        bins: wider bins to report on; by default the response's.
        spread: the prior's relative standard deviation, for all bins or for each, by which each is free on its own.
            Or an array [bin, mode] of the relative changes that independent modes make, for a smooth prior.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(ju.forecast(response, [100, 200]).errors.round())
        [15. 18.]

        For a smooth prior, take wide bumps as the modes, and scale them so that each bin is still free by 50%.

        >>> edges = np.arange(13)
        >>> bumps = np.exp(-(((edges[1:, None] - np.linspace(-2, 14, 9)) / 4) ** 2))
        >>> smooth = 0.5 * bumps / np.linalg.norm(bumps, axis=1, keepdims=True)
        >>> fine = ju.Response(np.eye(12), true_bins=edges)
        >>> ju.forecast(fine, np.full(12, 100), bins=edges[::4], spread=smooth).errors.shape
        (3,)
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
