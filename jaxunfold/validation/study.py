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
    """What pseudo-experiments say about a method, as `toys` returns it.

    It prints as a table. The figures for each bin are taken over the toys that converged.

    Attributes:
        truth: the true events in each of `bins`.
        values: the unfolded spectrum of each toy, `[toy, bin]`.
        errors: their errors, `[toy, bin]`.
        intervals: their intervals, `[level, end, toy, bin]`, with the lower end first.
        levels: those of the intervals: 68.27%, and any that `toys` was given.
        converged: whether each toy gave a result.
        strengths: for each scanned field, the value that each toy chose.
        bins: the binning of the values.

    Examples:
        A sound method has pulls of width 1, and no bias.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> study = ju.toys(ju.Model(response), [100, 200], n=100)
        >>> print(study.failures, study.pull_width.round(), abs(study.bias_in_errors).round())
        0 [1. 1.] [0. 0.]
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
        """The number of toys that failed, and are left out."""
        return int(np.count_nonzero(~self.converged))

    @property
    def measured(self) -> Array:
        """The bins that the response sees, and whose errors are finite. Only these count in a verdict."""
        return np.logical_not(np.isinf(self.errors[self.converged]).any(axis=0) | self.unmeasured)

    @property
    def bias(self) -> Array:
        """The mean of values - truth in each bin."""
        return self._mean(self.values) - self.truth

    @property
    def bias_in_errors(self) -> Array:
        """The bias over the mean error."""
        errors = self._mean(self.errors)
        return self.bias / np.where(errors > 0, errors, np.nan)

    @property
    def spread(self) -> Array:
        """The standard deviation of the values in each bin."""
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
        """The standard deviation of `pulls` in each bin: below 1 where the errors allow for more than the scatter."""
        return self._deviation(self.pulls)

    @property
    def coverage(self) -> Array:
        """For each bin, the share of toys whose 68.27% interval holds the truth."""
        return self.coverage_at(ONE_SIGMA)

    @property
    def score(self) -> Array:
        """`score_at` for the 68.27% intervals."""
        return self.score_at(ONE_SIGMA)

    def coverage_at(self, level: float) -> Array:
        """For each bin, the share of toys whose interval holds the truth.

        By chance alone it scatters by sqrt(level (1 - level) / n), which is 0.05 for 100 toys at 68%.

        Args:
            level: one of `levels`. To keep another, pass it to `toys`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> study = ju.toys(ju.Model(response), [100, 200], n=100)
            >>> print(study.coverage_at(0.6827) > 0.5)
            [ True  True]
        """
        low, high = self._interval(level)
        return self._mean((low <= self.truth) & (self.truth <= high))

    def score_at(self, level: float) -> Array:
        r"""The interval score of each bin, averaged over the toys. Lower is better.

        Wide intervals always cover, so coverage alone cannot rank methods. This charges for both width and misses.

        $$
        S = u - l + \frac{2}{1 - \mathrm{level}} \, d
        $$

        Here l and u are the ends of the interval, and d is the distance by which it misses the truth, or zero.

        Args:
            level: one of `levels`.

        Examples:
            Exact normal intervals at 68.27% score about three errors.

            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> study = ju.toys(ju.Model(response), [100, 200], n=100)
            >>> print((study.score_at(0.6827) / study.errors.mean(axis=0)).round())
            [3. 3.]
        """
        low, high = self._interval(level)
        miss = np.maximum(low - self.truth, 0) + np.maximum(self.truth - high, 0)
        return self._mean(high - low + 2 / (1 - level) * miss)

    def plot(self, level: float = ONE_SIGMA, ax: Axes | None = None, **options: str) -> Axes:
        """Draw the coverage of each bin with `ju.plot.coverage`, and return the axes.

        Args:
            level: one of `levels`.
            ax: the axes to draw on; by default new ones.
            **options: those of `ju.plot.coverage`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ax = ju.toys(ju.Model(response), [100, 200], n=100).plot()
        """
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
