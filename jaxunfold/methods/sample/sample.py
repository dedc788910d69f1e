"""Sampling a model's posterior."""

from __future__ import annotations

import numpy as np

from jaxunfold._core import TINY, Array, ArrayLike, InputError, Progress, as_floats, is_traced, replace, to_host, warn
from jaxunfold.detector import CountsLike
from jaxunfold.methods.sample.chains import CHUNK, Chains, Stretch
from jaxunfold.methods.sample.density import density_and_mode
from jaxunfold.methods.sample.hierarchical import Hierarchical
from jaxunfold.methods.sample.posterior import Posterior, diagnose
from jaxunfold.methods.scan.scan import MOST_STORED_NUMBERS, scan_experiment
from jaxunfold.model import Experiment, Model
from jaxunfold.results import STATISTICAL, DrawIntervals, Fit, with_nuisances_apart

# Draws with a divergence are discarded, and taken again with a shorter step.
RETRIES = 3
SHORTER = 0.5


def sample(
    model: Model,
    counts: CountsLike,
    seed: int = 0,
    chains: int = 4,
    draws: int = 1000,
    *,
    method: str = "nuts",
    upper: ArrayLike | None = None,
    strength: tuple[float, float] | None = None,
    warmup: int = 0,
    progress: bool = True,
) -> Posterior:
    r"""Draw from the posterior of a model, with Markov chains.

    The posterior of the spectrum f is

    $$
    p(f \mid n) \propto L(n \mid f) \, \exp\left(-\mathrm{penalty}(f)\right), \qquad f \ge 0
    $$

    where L is the likelihood of the counts n. The nuisances are drawn too, under their priors. See "The model of `fit`,
    `scan` and `sample`" in the manual.

    It warns, and `converged` is false, if R-hat passes 1.05, an effective sample size is below 100, or a divergence
    remains. It also warns of a poor goodness of fit, and of bins that the data cannot tell apart. A bin that the
    detector does not see needs a regularizer or `upper`. It cannot run under `jit`, `vmap` or `grad`, so use
    `log_density` there.

    Args:
        model: as for `fit`. It must be small enough to have a Hessian.
        counts: as for `fit`.
        seed: the same one gives the same draws.
        chains: how many chains run side by side.
        draws: how many draws each chain keeps, after its warm-up.
        method: "nuts" or "hmc", both from blackjax.
        upper: a bound N, for a prior that is flat from 0 to N. Give one number, or one for each bin.
        strength: (low, high), to sample tau or alpha too, with a prior that is flat in its logarithm. The errors then
            include the uncertainty of the strength.
        warmup: the least number of warm-up steps. Warm-up goes on until the metric fits.
        progress: whether a long run shows a bar.

    Returns:
        A `Posterior`. Its `values` are the means of the draws, and its intervals are their quantiles.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> posterior = ju.sample(ju.Model(response), [150, 150])
        >>> print(posterior.values.round(-1), posterior.draws.shape)
        [100. 200.] (4, 1000, 2)
    """
    experiment = Experiment.single(model, counts)
    if is_traced(model, experiment):
        raise InputError("sample cannot run under jit, vmap or grad: use log_density with a sampler there")
    for name, value, least in (("seed", seed, 0), ("chains", chains, 1), ("draws", draws, 4), ("warmup", warmup, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    if chains * max(draws, CHUNK) * 3 * model.response.shape[1] > MOST_STORED_NUMBERS:
        raise InputError(f"these chains would store more than the limit of {MOST_STORED_NUMBERS:,} numbers")
    if str(method).lower() not in ("nuts", "hmc"):
        raise InputError(f'method must be "nuts" or "hmc", not {method!r}')
    names = model.nuisance_names
    strengths = None
    if strength is not None:
        model, strengths = _at_likeliest_strength(model, experiment, strength)
        names += (model.penalizer.strength or "",)
    plain, mode = density_and_mode(model, experiment, upper)
    density = plain if strengths is None else to_host(Hierarchical.of(plain, strengths))

    with Progress("sample" if progress else None, draws) as bar:
        running = Chains(density, method.lower(), chains, seed, bar)
        warmup = running.warm_up(warmup)
        for retries_left in range(RETRIES, -1, -1):
            stretch = running.advance(draws, give_up=retries_left > 0)
            if not stretch.diverged.any():
                break
            running.step_size *= SHORTER

    r_hat, ess = diagnose(np.concatenate([stretch.values, stretch.nuisances], axis=-1))
    result = _posterior(mode, _with_unfitted(mode, stretch, running.random), names, r_hat, ess, method.lower(), warmup)
    for problem in result.problems():
        warn(problem)
    return replace(result, record=result.record._replace(converged=result.converged))


def _with_unfitted(mode: Fit, stretch: Stretch, random: np.random.Generator) -> Stretch:
    """With draws, to first order, of the sources that the counts must not constrain."""
    model = mode.model
    sources = model.sources
    if (shifts := mode.unfitted_shifts()) is None:
        return stretch
    normal = random.standard_normal((*stretch.diverged.shape, len(shifts)))
    moves = normal @ shifts
    values = stretch.values + moves
    if model.spectrum.nonnegative_values:
        # A loss is taken as a factor, which keeps each draw above zero.
        losses = stretch.values * np.exp(
            np.minimum(moves, 0) / np.maximum(mode.values, stretch.values.std(axis=(0, 1)) + TINY)
        )
        values = np.where(moves < 0, losses, values)
    nuisances = np.array(stretch.nuisances)
    nuisances[..., sources.fixed] += (
        normal[..., : len(sources.fixed)] * (sources.spread * sources.widths)[sources.fixed]
    )
    return stretch._replace(values=values, nuisances=nuisances)


def _posterior(
    mode: Fit, stretch: Stretch, names: tuple[str, ...], r_hat: Array, ess: Array, method: str, warmup: int
) -> Posterior:
    sources = mode.model.sources
    size = stretch.values.shape[-1]
    flat = np.concatenate([stretch.values, stretch.nuisances[..., : sources.size]], axis=-1).reshape(
        -1, size + sources.size
    )
    scales = np.append(np.ones(size), sources.widths)
    means = flat.mean(axis=0)
    covariance = np.atleast_2d(np.cov((flat / scales).T))
    fitted = mode.record.nuisances
    # The noise of a shift is known to first order, as at the mode.
    noise = {name: getattr(mode.linearisation, name) for name in ("gain", "shift_noise")} if sources.noise else {}
    record = mode.record._replace(
        at_zero=False,
        nuisances=fitted and fitted._replace(values=means[size:], errors=flat[:, size:].std(axis=0)),
        linearisation=with_nuisances_apart({STATISTICAL: covariance}, size)._replace(**noise),
        intervals=DrawIntervals(stretch.values),
    )
    return Posterior(
        values=means[:size],
        covariance=covariance[:size, :size],
        bins=mode.bins,
        covariance_kind="of the posterior draws",
        labels=mode.labels,
        record=record,
        model=mode.model,
        names=names,
        other_draws=stretch.nuisances,
        diverging=stretch.diverged,
        r_hat=r_hat[:size],
        ess=ess[:size],
        nuisance_r_hat=r_hat[size:],
        nuisance_ess=ess[size:],
        method=method,
        warmup=warmup,
        mode=mode,
    )


def _at_likeliest_strength(model: Model, experiment: Experiment, strength: ArrayLike) -> tuple[Model, Array]:
    name = model.penalizer.strength
    if name is None:
        raise InputError("strength= needs a regularizer with a strength, such as LogTikhonov or MaxEnt")
    low, high = ends = as_floats("strength", strength, (2,), positive=True)
    if low >= high:
        raise InputError(f"strength must be (low, high), but is ({low:g}, {high:g})")
    grid = np.geomspace(low, high, 32)
    scores = scan_experiment(model, experiment, {name: grid}, False, None).criterion("marginal_likelihood")
    weights = np.nan_to_num(np.exp(np.nanmin(np.append(scores, np.inf)) - scores)) + TINY
    return model.with_numbers({name: np.exp(np.average(np.log(grid), weights=weights))}), ends
