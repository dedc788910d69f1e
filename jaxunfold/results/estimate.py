"""A spectrum with its uncertainty."""

from os import PathLike
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, namespace
from jaxunfold._core.display import Displayed, Rows, per_bin_table, rounded
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import Sparse
from jaxunfold.errors import InputError

if TYPE_CHECKING:
    from jaxunfold.results.comparison import Comparison
    from jaxunfold.results.derived import Derived

ONE_SIGMA = 0.6827


def sigmas(level: float) -> float:
    """The half-width, in standard deviations, of a central normal interval."""
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.6827 or 0.95, but is {level}")
    return NormalDist().inv_cdf(0.5 + level / 2)


def variances(covariance: Array) -> Array:
    return namespace(covariance).diagonal(covariance, axis1=-2, axis2=-1)


def finite_part(covariance: Array) -> Array:
    """`covariance` with the infinite variances of unmeasured bins set to zero."""
    xp = namespace(covariance)
    return xp.where(xp.isinf(covariance), 0.0, covariance)


def add_variance(covariance: Array, variance: Array) -> Array:
    xp = namespace(covariance, variance)
    return covariance + xp.where(np.eye(covariance.shape[-1], dtype=bool), variance[..., None], 0.0)


def entrywise(function: Any, matrix: Array | Sparse) -> Array | Sparse:
    """Apply a function that keeps zero at zero to the entries of a dense or sparse matrix."""
    if isinstance(matrix, Sparse):
        return Sparse(function(matrix.data), matrix.rows, matrix.columns, matrix.shape)
    return function(matrix)


def along_last_axis(matrix: Array | Sparse, x: Array) -> Array:
    """`matrix @ v` for each vector `v` along the last axis of `x`."""
    if not isinstance(matrix, Sparse):
        return x @ matrix.T
    xp, shape = namespace(matrix, x), (*x.shape[:-1], matrix.shape[0])
    if xp is np:
        return (matrix.to_scipy() @ np.asarray(x).reshape(-1, x.shape[-1]).T).T.reshape(shape)
    return xp.zeros(shape).at[..., matrix.rows].add(matrix.data * xp.asarray(x)[..., matrix.columns])


def transform_covariance(matrix: Array | Sparse, covariance: Array) -> Array:
    """M C M', in which only the rows that draw on an unmeasured bin have an infinite variance."""
    xp = namespace(matrix, covariance)
    half = along_last_axis(matrix, finite_part(covariance))
    unmeasured = along_last_axis(entrywise(abs, matrix), 1.0 * xp.isinf(variances(covariance))) > 0
    return add_variance(along_last_axis(matrix, half.swapaxes(-1, -2)), xp.where(unmeasured, np.inf, 0.0))


class Estimate(Displayed, Pytree):
    """True events per bin, corrected for efficiency, with their covariance.

    An unmeasured bin has an infinite variance. The operations return new estimates, and carry along the
    covariance, the intervals, the smearing matrix and the breakdown by source.
    """

    values: Array
    covariance: Array
    bins: Any
    covariance_kind: str = eqx.field(static=True)

    @property
    def errors(self) -> Array:
        return namespace(self.covariance).sqrt(variances(self.covariance))

    @property
    def correlation(self) -> Array:
        """The correlation matrix. A bin that is unmeasured, or exactly known, correlates with no other."""
        if self.covariance is None:
            raise InputError("this result is too large to hold a covariance: rebin or project it first")
        xp, errors = namespace(self.covariance), self.errors
        spread = xp.where((errors == 0) | xp.isinf(errors), 1.0, errors)
        scaled = finite_part(self.covariance) / spread[..., None] / spread[..., None, :]
        return xp.where(np.eye(errors.shape[-1], dtype=bool), 1.0, scaled)

    @property
    def quantity(self) -> str:
        """What the values are, for an axis or a column."""
        return "events"

    @property
    def per_width(self) -> bool:
        """Whether the values have been divided by the bin widths."""
        return False

    def interval(self, level: float = ONE_SIGMA) -> tuple[Array, Array]:
        """The lower and upper ends of each bin's interval."""
        half = sigmas(level) * self.errors
        return self.values - half, self.values + half

    def covariance_of(self, matrix: Array | Sparse) -> Array:
        """The covariance of `matrix @ values`, for a dense or sparse `matrix[k, true]`."""
        return transform_covariance(self._checked_matrix(matrix), self.covariance)

    def _checked_matrix(self, matrix: Array | Sparse) -> Array | Sparse:
        matrix = matrix if isinstance(matrix, Sparse) else namespace(matrix).asarray(matrix, dtype=float)
        size = self.values.shape[-1]
        if len(matrix.shape) != 2 or matrix.shape[1] != size:
            raise InputError(f"matrix must have shape (any, {size}), but has shape {matrix.shape}")
        return matrix

    def breakdown(self) -> dict[str, Array]:
        """The covariance split by source."""
        return {"total": self.covariance}

    def scale(self, factor: ArrayLike, quantity: str | None = None) -> "Derived":
        """Multiply by one factor, or by one for each bin. `quantity` names the outcome."""
        from jaxunfold.results import operations

        return operations.scale(self, factor, quantity)

    def density(self) -> "Derived":
        """Divide by the bin widths (cell volumes in several dimensions)."""
        from jaxunfold.results import operations

        return operations.density(self)

    def normalise(self) -> "Derived":
        """Divide by the total of the measured bins, or by the integral of a density."""
        from jaxunfold.results import operations

        return operations.normalise(self)

    def rebin(self, *edges: ArrayLike) -> "Derived":
        """Merge bins. Give one array of edges for each axis, chosen from the present edges."""
        from jaxunfold.results import operations

        return operations.rebin(self, edges)

    def project(self, *axes: int | str) -> "Derived":
        """Keep these axes, given by position or label, and sum over the others."""
        from jaxunfold.results import operations

        return operations.project(self, axes)

    def select(self, species: str) -> "Derived":
        """One species of a joint fit."""
        from jaxunfold.results import operations

        return operations.select(self, species)

    def flux(
        self,
        area: ArrayLike,
        live_time: ArrayLike,
        solid_angle: ArrayLike = 1.0,
        *,
        per_width: bool = True,
        same_losses: bool | None = None,
    ) -> "Derived":
        """Divide by area, live time, solid angle and, if `per_width`, the bin widths.

        `area` is one number (the area over which events were generated), one number for each bin, or an
        `EffectiveArea`, whose errors are added. The values are already corrected for the response's
        efficiency. Where that is below one and `area` varies by bin, `same_losses` must say whether `area`
        holds those losses too (True: they are corrected for once) or only others (False).
        """
        from jaxunfold.results import operations

        return operations.flux(self, area, live_time, solid_angle, per_width, same_losses)

    def compare(self, theory: ArrayLike, *, smear: bool = True, fitted_parameters: int = 0) -> "Comparison":
        """Test a theory, given in the bins and units of `values`: chi2, degrees of freedom and p-value.

        Where the result has a smearing matrix, the theory is regularised as the data were, unless
        `smear` is False. `fitted_parameters` counts those of the theory that were fitted to these data.
        """
        from jaxunfold.results.comparison import compare

        return compare(self, theory, smear, fitted_parameters)

    def summary(self) -> dict[str, str]:
        """What is printed above the table: label to text."""
        return {"covariance": self.covariance_kind}

    def table(self) -> Rows:
        """The printed table: a header, then a row for each bin."""
        values = np.asarray(self.values)
        failed = ~np.asarray(getattr(self, "converged", True))
        if values.ndim > 1:
            return [
                ["results", "bins", "failed"],
                [*map(str, (values.shape[:-1], values.shape[-1], failed.sum()))],
            ]
        size = len(values)
        if self.covariance is None:
            note = "FAILED" if failed else ""
            return per_bin_table([self.quantity, ""], self.bins, size, lambda i: [f"{values[i]:.6g}", note])
        errors, (low, high) = np.asarray(self.errors), map(np.asarray, self.interval())
        flags = [
            np.broadcast_to(flag, size)
            for flag in (failed, *(getattr(self, name, False) for name in ("unmeasured", "at_zero")))
        ]
        notes = np.select(flags, ["FAILED", "unmeasured: filled by the smoothing", "at zero: upper limit"], "")

        def cells(i: int) -> list[str]:
            if np.isinf(errors[i]):
                return ["-", "-", "-", "unmeasured"]
            value, error, lower, upper = (rounded(x[i], errors[i]) for x in (values, errors, low, high))
            return [value, error, f"[{lower}, {upper}]", str(notes[i])]

        return per_bin_table([self.quantity, "error", "68% interval", ""], self.bins, size, cells)

    def plot(self, truth: ArrayLike | None = None, **options: Any) -> Any:
        """Draw the spectrum; see `jaxunfold.plot.spectrum`."""
        from jaxunfold.plot import spectrum

        return spectrum(self, truth, **options)

    def save(self, path: str | PathLike) -> None:
        """Write a file that `jaxunfold.load` reads back."""
        from jaxunfold.io.storage import save

        save(self, path)

    def to_hist(self) -> Any:
        """A `hist.Hist` of the values and their variances."""
        from jaxunfold.io.export import to_hist

        return to_hist(self)

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each bin."""
        from jaxunfold.io.export import to_pandas

        return to_pandas(self)

    def to_csv(self, path: str | PathLike) -> None:
        """Write a table with a row for each bin."""
        from jaxunfold.io.export import to_csv

        to_csv(self, path)

    def to_root(self, path: str | PathLike) -> None:
        """Write the spectrum and its matrices as ROOT histograms."""
        from jaxunfold.io.export import to_root

        to_root(self, path)

    def to_hepdata(self, folder: str | PathLike, **options: Any) -> Any:
        """Write a HEPData submission; see `jaxunfold.io.hepdata.to_hepdata`."""
        from jaxunfold.io.hepdata import to_hepdata

        return to_hepdata(self, folder, **options)
