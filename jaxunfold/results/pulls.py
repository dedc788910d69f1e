"""Nuisance parameters, measured against their priors."""

from typing import Any

from jaxunfold._core.arrays import Array


class Pulls:
    """For a result that has a `model`, `nuisances` and `nuisance_errors`."""

    @property
    def pulls(self: Any) -> dict[str, Array]:
        """Each nuisance's distance from its prior's centre, in the prior's standard deviations."""
        named = zip(self.nuisances.items(), self.model.priors, strict=True)
        return {name: (value - prior.centre) / prior.sigma for (name, value), prior in named}

    @property
    def constraints(self: Any) -> dict[str, Array]:
        """Each nuisance's error over its prior's standard deviation: below 1 where the data constrain it."""
        named = zip(self.nuisance_errors.items(), self.model.priors, strict=True)
        return {name: error / prior.sigma for (name, error), prior in named}
