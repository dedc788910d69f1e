"""Sampling a model's posterior."""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import ArrayLike, as_floats, is_traced, to_host
from jaxunfold.errors import InputError, warn
from jaxunfold.methods.sample.chains import Chains
from jaxunfold.methods.sample.density import log_density
from jaxunfold.methods.sample.hierarchical import Hierarchical
from jaxunfold.methods.sample.posterior import Posterior, diagnose
from jaxunfold.methods.scan.scan import MOST_STORED_NUMBERS, scan_trial
from jaxunfold.model.model import Model
from jaxunfold.model.trial import Trial
from jaxunfold.solver.batching import Progress

# Draws with a divergence are discarded, and taken again with a shorter step.
RETRIES, SHORTER = 3, 0.5


def sample(
    model: Model,
    counts: Any,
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
    """Draw from the posterior: the likelihood times exp(-penalty), flat in f >= 0.

    Warns, and sets `.converged` to False, if the chains have not mixed or have diverged.

    Args:
        method: "nuts" or "hmc".
        upper: a bound N on each bin, for a prior that is flat on [0, N].
        strength: (low, high), to sample tau or alpha too, with a prior flat in its logarithm.
        warmup: the least number of warm-up steps. Warm-up goes on until the metric fits.
        progress: show a bar on long runs.
    """
    trial = Trial.single(model, counts)
    if is_traced(model, trial):
        raise InputError("sample cannot run under jit, vmap or grad: use log_density with a sampler there")
    _check_sizes(model, seed=(seed, 0), chains=(chains, 1), draws=(draws, 4), warmup=(warmup, 0))
    if str(method).lower() not in ("nuts", "hmc"):
        raise InputError(f'method must be "nuts" or "hmc", not {method!r}')
    names = model.nuisance_names
    if strength is None:
        density: Any = log_density(model, trial.measured, upper=upper)
    else:
        model, strengths = _at_likeliest_strength(model, trial, strength)
        density = to_host(Hierarchical.of(log_density(model, trial.measured, upper=upper), strengths))
        names += (model.penalizer.strength or "",)

    with Progress("sample" if progress else None, draws) as bar:
        running = Chains(density, method.lower(), chains, seed, bar)
        warmup = running.warm_up(warmup)
        for retries_left in range(RETRIES, -1, -1):
            stretch = running.advance(draws, give_up=retries_left > 0)
            if not stretch.diverged.any():
                break
            running.step_size *= SHORTER

    size, flat = model.response.shape[1], stretch.values.reshape(chains * draws, -1)
    r_hat, ess = to_host(diagnose(np.concatenate([stretch.values, stretch.nuisances], axis=-1)))
    result = Posterior(
        values=flat.mean(axis=0),
        covariance=np.atleast_2d(np.cov(flat.T)),
        bins=model.response.true_bins,
        covariance_kind="of the posterior draws",
        model=model,
        counts=trial.measured.counts,
        draws=stretch.values,
        names=names,
        other_draws=stretch.nuisances,
        diverging=stretch.diverged,
        r_hat=r_hat[:size],
        ess=ess[:size],
        nuisance_r_hat=r_hat[size:],
        nuisance_ess=ess[size:],
        method=method.lower(),
        warmup=warmup,
    )
    for problem in result.problems():
        warn(problem)
    return result


def _check_sizes(model: Model, **given: tuple[int, int]) -> None:
    for name, (value, least) in given.items():
        if not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    if given["chains"][0] * max(given["draws"][0], 500) * 3 * model.response.shape[1] > MOST_STORED_NUMBERS:
        raise InputError(f"these chains would store more than the limit of {MOST_STORED_NUMBERS:,} numbers")


def _at_likeliest_strength(model: Model, trial: Trial, strength: ArrayLike) -> tuple[Model, np.ndarray]:
    name = model.penalizer.strength
    if name is None:
        raise InputError("strength= needs a regularizer with a strength, such as LogTikhonov or MaxEnt")
    low, high = ends = as_floats("strength", strength, (2,), positive=True)
    if low >= high:
        raise InputError(f"strength must be (low, high), but is ({low:g}, {high:g})")
    grid = np.geomspace(low, high, 32)
    scores = scan_trial(model, trial, {name: grid}, False, None).criterion("marginal_likelihood")
    weights = np.nan_to_num(np.exp(np.nanmin(np.append(scores, np.inf)) - scores)) + 1e-300
    return model.with_regularizer(**{name: np.exp(np.average(np.log(grid), weights=weights))}), ends
