"""Other tools, set up to do as well as they can."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize
from scipy.special import ndtr, xlogy

import jaxunfold as ju
from benchmarks.measure import stored
from benchmarks.newton import curvature_matrix

NUISANCE_SIGMA = 0.1


def problem_with_nuisances():
    """200 reco bins of about equal content, as a tree's leaves have, and five shape systematics."""
    problem, centres = stored("small"), np.arange(15) + 0.5
    edges = np.concatenate([[-np.inf], 15 * np.linspace(0, 1, 199) ** 1.5, [np.inf]])
    matrix = np.diff(ndtr((edges[:, None] - centres) / 0.9), axis=0)
    counts = np.random.default_rng(0).poisson(matrix @ problem["truth"]).astype(float)
    slopes = 0.3 * np.cos(np.arange(1, 6)[:, None] * np.linspace(0, 2 * np.pi, 200) + 1)
    return problem | {"response": matrix, "counts": counts}, slopes


def systematics(slopes):
    prior = ju.Normal(1, NUISANCE_SIGMA)
    return [ju.Systematic.from_slopes(f"effect {k}", row, 1, prior) for k, row in enumerate(slopes)]


def rough_spectrum(problem, steps=20):
    matrix, counts = problem["response"], problem["counts"]
    f = np.full(matrix.shape[1], counts.mean())
    for _ in range(steps):
        f = f * (matrix.T @ (counts / (matrix @ f)))
    return f


def minuit_fit(problem, slopes, tau=1e-2, d=1.0):
    from iminuit import Minuit

    matrix, counts, curvature = problem["response"], problem["counts"], curvature_matrix(15, True)
    saturated = (xlogy(counts, counts) - counts).sum()

    def objective(x):
        f, xi = x[:15], x[15:] - 1
        expected = np.prod(1 + slopes * xi[:, None], axis=0) * (matrix @ f)
        bend = curvature @ np.log10((f + d) / problem["acceptance"])
        restraint = bend @ bend / tau + xi @ xi / NUISANCE_SIGMA**2
        return expected.sum() - counts @ np.log(expected) + saturated + restraint / 2

    start = rough_spectrum(problem)
    minuit = Minuit(objective, np.append(start, np.ones(5)))
    minuit.errordef, minuit.errors = Minuit.LIKELIHOOD, np.append(np.sqrt(start), np.full(5, NUISANCE_SIGMA))
    minuit.limits = [(0, None)] * 15 + [(None, None)] * 5
    return minuit.migrad().hesse()


def funfolding_likelihood(problem, tau, d, slopes=()):
    from funfolding.model import LinearModel, LinearModelSystematics, PolynominalSytematic
    from funfolding.solution import StandardLLH

    effects = []
    for k, row in enumerate(slopes):
        effects.append(PolynominalSytematic(str(k), 1, lambda x: np.exp(-(((x - 1) / NUISANCE_SIGMA) ** 2) / 2)))
        effects[-1].coeffs = np.stack([row, 1 - row], axis=1)
    model = LinearModelSystematics(systematics=effects, cache_precision=[]) if effects else LinearModel()
    reco, true = np.indices(problem["response"].shape).reshape(2, -1)
    model.initialize(reco, true, problem["response"].ravel())
    likelihood = StandardLLH(float(tau), log_f=True, log_f_offset=d, reg_factor_f=1 / problem["acceptance"])
    likelihood.initialize(problem["counts"], model)
    if not effects:
        return likelihood
    return lambda x: likelihood(x) + sum(effect.lnprob_prior(x[15 + k : 16 + k]) for k, effect in enumerate(effects))


def funfolding_fit(problem, tau, d):
    likelihood, start = funfolding_likelihood(problem, tau, d), np.log(rough_spectrum(problem))
    with np.errstate(all="ignore"):
        return np.exp(optimize.minimize(lambda u: -likelihood(np.exp(u)), start, method="BFGS").x)


def funfolding_chains(problem, centre, covariance, slopes=(), walkers=48, steps=10_000):
    """emcee on funfolding's likelihood, as funfolding runs it, but started from the fit: [chain, draw, bin]."""
    import emcee

    np.random.seed(0)
    sampler = emcee.EnsembleSampler(walkers, len(centre), funfolding_likelihood(problem, 1e-2, 1.0, slopes))
    sampler.run_mcmc(np.abs(np.random.multivariate_normal(centre, covariance / 4, walkers)), steps)
    return sampler.get_chain(discard=steps // 10).swapaxes(0, 1)[..., :15]


def stock_nuts(problem, start, tau=1e-2, d=1.0):
    """A compiled run of blackjax as its guide sets it up: ln f, diagonal window adaptation, four chains."""
    import blackjax

    curvature = curvature_matrix(len(start), True)

    def log_density(u):
        expected, bend = (
            problem["response"] @ jnp.exp(u),
            curvature @ jnp.log10((jnp.exp(u) + d) / problem["acceptance"]),
        )
        return problem["counts"] @ jnp.log(expected) - expected.sum() - bend @ bend / (2 * tau) + u.sum()

    def chain(key):
        warm_key, key = jax.random.split(key)
        (state, tuned), _ = blackjax.window_adaptation(blackjax.nuts, log_density).run(warm_key, np.log(start), 500)
        step = blackjax.nuts(log_density, **tuned).step
        draw = lambda state, key: ((state := step(key, state)[0]), state.position)  # noqa: E731
        return jnp.exp(jax.lax.scan(draw, state, jax.random.split(key, 2000))[1])

    run = jax.jit(jax.vmap(chain))
    return lambda: run(jax.random.split(jax.random.key(0), 4))
