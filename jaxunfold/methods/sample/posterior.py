"""The result of sampling."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array
from jaxunfold._core.compiling import compiled
from jaxunfold.errors import InputError
from jaxunfold.model.model import Model
from jaxunfold.results.estimate import ONE_SIGMA, Estimate, sigmas
from jaxunfold.results.pulls import Pulls

MOST_R_HAT, LEAST_ESS = 1.05, 100


class Posterior(Pulls, Estimate):
    """Draws from a model's posterior. `values` is their mean, and `interval` gives their quantiles.

    `r_hat` and `ess` have an entry for each bin, and `nuisance_r_hat` and `nuisance_ess` one for each
    of `names`: the nuisances, then the strength if it was sampled.
    """

    model: Model
    counts: Array
    draws: Array
    names: tuple[str, ...] = eqx.field(static=True)
    other_draws: Array
    diverging: Array
    r_hat: Array
    ess: Array
    nuisance_r_hat: Array
    nuisance_ess: Array
    method: str = eqx.field(static=True)
    warmup: int = eqx.field(static=True)

    @property
    def median(self) -> Array:
        return np.median(self.draws, axis=(0, 1))

    @property
    def nuisance_draws(self) -> dict[str, Array]:
        return {name: self.other_draws[..., k] for k, name in enumerate(self.names)}

    @property
    def nuisances(self) -> dict[str, Array]:
        """The posterior mean of each nuisance."""
        return {name: self.nuisance_draws[name].mean() for name in self.model.nuisance_names}

    @property
    def nuisance_errors(self) -> dict[str, Array]:
        return {name: self.nuisance_draws[name].std() for name in self.model.nuisance_names}

    @property
    def expected(self) -> Array:
        """The counts that the mean spectrum and nuisances predict."""
        return self.model.fold(self.values, self.nuisances)

    @property
    def divergences(self) -> int:
        return int(self.diverging.sum())

    @property
    def converged(self) -> bool:
        return not self.problems()

    def _worst(self) -> tuple[float, float]:
        return np.append(self.r_hat, self.nuisance_r_hat).max(), np.append(self.ess, self.nuisance_ess).min()

    def problems(self) -> list[str]:
        """What speaks against these chains, and what to do about it."""
        (r_hat, ess), found = self._worst(), []
        if not r_hat <= MOST_R_HAT:
            found.append(f"the chains have not mixed (R-hat {r_hat:.3f}): take more draws, or regularise more")
        if not ess >= LEAST_ESS:
            found.append(f"there are only {ess:.0f} effective samples: take more draws")
        if self.divergences:
            found.append(f"{self.divergences} transitions diverged: regularise more, or give the bins an upper bound")
        return found

    def interval(self, level: float = ONE_SIGMA) -> tuple[Array, Array]:
        """Central intervals of the draws."""
        sigmas(level)
        low, high = np.quantile(self.draws, [0.5 - level / 2, 0.5 + level / 2], axis=(0, 1))
        return low, high

    def summary(self) -> dict[str, str]:
        chains, draws, _ = self.draws.shape
        facts = {
            "status": "converged" if self.converged else "FAILED: " + "; ".join(self.problems()),
            "sampler": f"{self.method.upper()}, {chains} chains of {draws} draws after {self.warmup} to warm up",
            "diagnostics": "R-hat at most {:.3f}, at least {:.0f} effective samples".format(*self._worst()),
            "regularizer": self.model.summary()["regularizer"],
            **super().summary(),
        }
        for name, own in self.nuisance_draws.items():
            low, middle, high = np.quantile(own, [0.5 - ONE_SIGMA / 2, 0.5, 0.5 + ONE_SIGMA / 2])
            label = f"nuisance {name}" if name in self.model.nuisance_names else f"sampled {name}"
            facts[label] = f"{middle:.3g} [{low:.3g}, {high:.3g}]"
        return facts

    def to_arviz(self) -> Any:
        """The draws as ArviZ data, with the variable "spectrum" and one for each of `names`."""
        try:
            import arviz
        except ImportError:
            raise InputError('to_arviz needs ArviZ: run pip install ".[arviz]" in a clone of jaxunfold') from None
        posterior = {name if name != "spectrum" else "spectrum_nuisance": d for name, d in self.nuisance_draws.items()}
        groups: dict[str, Any] = {
            "posterior": {"spectrum": self.draws, **posterior},
            "sample_stats": {"diverging": self.diverging},
        }
        labels: dict[str, Any] = {
            "dims": {"spectrum": ["bin"]},
            "coords": {"bin": np.arange(len(self.values))},
        }
        # Before version 1, one dict would be taken, without an error, for the posterior's variables.
        if int(arviz.__version__.split(".")[0]) >= 1:
            return arviz.from_dict(groups, **labels)
        return arviz.from_dict(**groups, **labels)


@compiled
def diagnose(draws: Array) -> tuple[Array, Array]:
    """Split R-hat, of the draws and of their spread, and the effective sample size, per variable."""
    from blackjax.diagnostics import effective_sample_size, potential_scale_reduction

    half = draws.shape[1] // 2
    halves = jnp.concatenate([draws[:, :half], draws[:, -half:]])
    halves -= halves.mean(axis=(0, 1))
    constant = (halves == halves[0, 0]).all(axis=(0, 1))
    halves /= halves.std(axis=(0, 1))
    r_hat = jnp.maximum(potential_scale_reduction(halves), potential_scale_reduction(jnp.abs(halves)))
    ess = effective_sample_size(halves)
    # A bin that the model fixes, as outside a spline's breaks, has nothing to mix.
    fixed = constant & ~constant.all()
    return jnp.where(fixed, 1.0, r_hat), jnp.where(fixed, 2 * half * len(draws), ess)
