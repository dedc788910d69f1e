"""What a set of pseudo-experiments says about a method."""

from __future__ import annotations

from typing import TYPE_CHECKING

import equinox as eqx
import numpy as np

from jaxunfold._core import Array, Bool, Displayed, Float, InputError, Pytree, Rows, per_bin_table
from jaxunfold.detector import Binning
from jaxunfold.results import ONE_SIGMA

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Study(Displayed, Pytree):
    """The `values[toy, bin]` and `errors` of each toy, and its `intervals[level, end, toy, bin]`.

    The figures per bin are taken over the toys that `converged`; `failures` counts the others.
    `strengths` holds, for each scanned field, the value that each toy chose.
    """

    truth: Float[Array, " bin"]
    values: Float[Array, "toy bin"]
    errors: Float[Array, "toy bin"]
    intervals: Float[Array, "level end toy bin"]
    converged: Bool[Array, " toy"]
    strengths: dict[str, Array]
    bins: Binning
    levels: tuple[float, ...] = eqx.field(static=True)
    method: str = eqx.field(static=True)
    unmeasured: Bool[Array, " bin"] | bool = False

    @property
    def failures(self) -> int:
        return int(np.count_nonzero(~self.converged))

    @property
    def measured(self) -> Array:
        """The bins that the response sees, and whose errors are finite. Only these count in a verdict."""
        return np.logical_not(np.isinf(self.errors[self.converged]).any(axis=0) | self.unmeasured)

    @property
    def bias(self) -> Array:
        """The mean of values - truth."""
        return self._mean(self.values) - self.truth

    @property
    def bias_in_errors(self) -> Array:
        """The bias over the mean error."""
        errors = self._mean(self.errors)
        return self.bias / np.where(errors > 0, errors, np.nan)

    @property
    def spread(self) -> Array:
        """The standard deviation of the values."""
        return self._deviation(self.values)

    @property
    def pulls(self) -> Array:
        """(values - truth) / errors for each toy and bin; NaN for a failed toy."""
        usable = self.converged[:, None] & (self.errors > 0)
        return (self.values - self.truth) / np.where(usable, self.errors, np.nan)

    @property
    def pull_mean(self) -> Array:
        """The mean of `pulls` in each bin."""
        return self._mean(self.pulls)

    @property
    def pull_width(self) -> Array:
        """Their standard deviation: below 1 where the errors allow for more than the scatter."""
        return self._deviation(self.pulls)

    @property
    def coverage(self) -> Array:
        """The share of toys whose 68.27% interval holds the truth."""
        return self.coverage_at(ONE_SIGMA)

    @property
    def score(self) -> Array:
        """The interval score at 68.27%: lower is better."""
        return self.score_at(ONE_SIGMA)

    def coverage_at(self, level: float) -> Array:
        """`coverage` at one of the `levels` that the toys kept."""
        low, high = self._interval(level)
        return self._mean((low <= self.truth) & (self.truth <= high))

    def score_at(self, level: float) -> Array:
        """The mean width, plus 2 / (1 - level) times the distance by which the interval misses."""
        low, high = self._interval(level)
        miss = np.maximum(low - self.truth, 0) + np.maximum(self.truth - high, 0)
        return self._mean(high - low + 2 / (1 - level) * miss)

    def plot(self, level: float = ONE_SIGMA, ax: Axes | None = None, **options: str) -> Axes:
        """Draw the coverage; see `jaxunfold.plot.coverage`."""
        from jaxunfold.plot import coverage

        return coverage(self, level, ax=ax, **options)

    def summary(self) -> dict[str, str]:
        failed = f"{self.failures} FAILED and are left out" if self.failures else "none failed"
        summary = {"method": self.method, "toys": f"{len(self.converged)}, {failed}"}
        for level in self.levels if self.measured.any() else ():
            covered = self.coverage_at(level)[self.measured]
            summary[f"coverage at {level:.2%}"] = f"mean {covered.mean():.3f}, worst bin {covered.min():.3f}"
        for field, chosen in self.strengths.items() if self.converged.any() else ():
            low, median, high = np.quantile(chosen[self.converged], [0.16, 0.5, 0.84])
            summary[f"chosen {field}"] = f"median {median:.3g}, 68% in [{low:.3g}, {high:.3g}]"
        return summary

    def table(self) -> Rows:
        columns = {
            "truth": (self.truth, ".5g"),
            "bias": (self.bias, "+.3g"),
            "spread": (self.spread, ".3g"),
            "pull mean": (self.pull_mean, "+.2f"),
            "pull width": (self.pull_width, ".2f"),
            "coverage": (self.coverage, ".3f"),
        }
        notes = np.where(self.measured, "", "unmeasured")

        def cells(i: int) -> list[str]:
            return [*(format(column[i], style) for column, style in columns.values()), str(notes[i])]

        return per_bin_table([*columns, ""], self.bins, len(self.truth), cells)

    def _interval(self, level: float) -> Array:
        matches = np.flatnonzero(abs(np.array(self.levels) - level) < 1e-4)
        if not len(matches):
            raise InputError(f"this study has the levels {self.levels}: pass levels=[{level}] to toys")
        return self.intervals[matches[0]]

    def _mean(self, per_toy: Array) -> Array:
        return per_toy[self.converged].sum(axis=0) / (np.count_nonzero(self.converged) or np.nan)

    def _deviation(self, per_toy: Array) -> Array:
        return np.sqrt(self._mean((per_toy - self._mean(per_toy)) ** 2))
