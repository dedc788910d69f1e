"""The result of sampling."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, Bool, Float, InputError, compiled, finite_part, memoized, sandwich
from jaxunfold.model import Model
from jaxunfold.results import ONE_SIGMA, STATISTICAL, Estimate, Fit, Linearisation, covariance_root

# The usual bars (Vehtari et al., arXiv:1903.08008, ask more of long runs): past them no quantile is good to 0.1 sigma.
MOST_R_HAT = 1.05
LEAST_ESS = 100


class Posterior(Estimate):
    """Draws from a model's posterior, as `sample` returns them.

    It has all that an `Estimate` has, but for a smearing matrix. `values` are the means of the `draws`, and `interval`
    gives their quantiles. `nuisance_draws` holds the draws of the other parameters.

    Attributes:
        r_hat: split R-hat for each bin (Vehtari et al., arXiv:1903.08008). It is near 1 if the chains agree.
        ess: the effective sample size for each bin: how many independent draws these are worth.
        names: the nuisances, and then the strength if it was sampled.
        nuisance_r_hat: split R-hat for each of `names`.
        nuisance_ess: the effective sample size for each of `names`.
        mode: the fit that the chains started from. Its likelihood ratio is the `significance`.
        model: the model that was sampled.

    Examples:
        The draws answer any question, such as the chance that the second bin holds more than the first.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> posterior = ju.sample(ju.Model(response), [150, 150])
        >>> print(posterior.draws.shape, np.mean(posterior.draws[..., 1] > posterior.draws[..., 0]).round(1))
        (4, 1000, 2) 1.0
    """

    model: Model
    names: tuple[str, ...] = eqx.field(static=True)
    other_draws: Float[Array, "chain draw name"]
    diverging: Bool[Array, "chain draw"]
    r_hat: Float[Array, " bin"]
    ess: Float[Array, " bin"]
    nuisance_r_hat: Float[Array, " name"]
    nuisance_ess: Float[Array, " name"]
    method: str = eqx.field(static=True)
    warmup: int = eqx.field(static=True)
    mode: Fit | None = None

    @property
    def significance(self) -> Float[Array, " bin"]:
        return self.mode.significance if self.mode else super().significance

    @memoized
    def linearisation(self) -> Linearisation:
        """Draws tell only the nuisances apart. The rest is shared among the other sources as it is at the mode."""
        found = super().linearisation
        if self.mode is None or self.mode.covariance is None or list(found.sources) != [STATISTICAL]:
            return found
        parts = {name: finite_part(part) for name, part in self.mode.linearisation.sources.items()}
        rest = found.sources[STATISTICAL]
        whole = Linearisation(parts).covariance()
        # T whole T' = rest, and so T part T' add up to it. What the mode holds fixed is left to the counts.
        stretch = covariance_root(rest).T @ np.linalg.pinv(covariance_root(whole).T)
        found = found._replace(sources={name: sandwich(stretch, part) for name, part in parts.items()})
        return found.adding(STATISTICAL, rest - sandwich(stretch, whole))

    @property
    def converged(self) -> bool:
        """False if an R-hat passes 1.05, an effective sample size is below 100, or a transition has diverged."""
        return not self.problems()

    @property
    def median(self) -> Float[Array, " bin"]:
        """The median of the draws in each bin."""
        return np.median(np.asarray(self.draws), axis=(0, 1))

    @property
    def nuisance_draws(self) -> dict[str, Float[Array, "chain draw"]]:
        return {name: self.other_draws[..., k] for k, name in enumerate(self.names)}

    @property
    def divergences(self) -> int:
        """The number of transitions that diverged."""
        return int(self.diverging.sum())

    def _worst(self) -> tuple[float, float]:
        return np.append(self.r_hat, self.nuisance_r_hat).max(), np.append(self.ess, self.nuisance_ess).min()

    def problems(self) -> list[str]:
        """What speaks against these chains, and what to do about it. The list is empty if they have `converged`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ju.sample(ju.Model(response), [150, 150]).problems()
            []
        """
        r_hat, ess = self._worst()
        found = []
        if not r_hat <= MOST_R_HAT:
            found.append(f"the chains have not mixed (R-hat {r_hat:.3f}): take more draws, or regularise more")
        if not ess >= LEAST_ESS:
            found.append(f"there are only {ess:.0f} effective samples: take more draws")
        if self.divergences:
            found.append(f"{self.divergences} transitions diverged: regularise more, or give the bins an upper bound")
        return found

    def facts(self) -> dict[str, str]:
        chains, draws = self.diverging.shape
        facts = {
            "status": "converged" if self.converged else "FAILED: " + "; ".join(self.problems()),
            "sampler": f"{self.method.upper()}, {chains} chains of {draws} draws after {self.warmup} to warm up",
            "diagnostics": "R-hat at most {:.3f}, at least {:.0f} effective samples".format(*self._worst()),
            "regularizer": self.model.summary()["regularizer"],
        }
        for name in self.names[len(self.labels.nuisances) :]:
            low, middle, high = np.quantile(self.nuisance_draws[name], [0.5 - ONE_SIGMA / 2, 0.5, 0.5 + ONE_SIGMA / 2])
            facts[f"sampled {name}"] = f"{middle:.3g} [{low:.3g}, {high:.3g}]"
        return facts

    def to_arviz(self) -> Any:
        """The draws as ArviZ data, with the variable "spectrum" and one for each of `names`.

        It needs the `arviz` extra, and works with ArviZ 0.23 and 1.x.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> data = ju.sample(ju.Model(response), [150, 150]).to_arviz()
            >>> data.posterior["spectrum"].dims
            ('chain', 'draw', 'bin')
        """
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
