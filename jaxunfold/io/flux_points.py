"""Flux points, and their table in the gamma-astro-data-formats convention (version 0.2, spectra/flux_points)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Rows, as_floats, convert, per_bin_table, replace, xp
from jaxunfold.detector import BinsLike, CountsLike, Grid
from jaxunfold.io.export import assumption, check_single
from jaxunfold.io.files import FilePath, io_extra, replacing
from jaxunfold.results import LIMIT_LEVEL, Batch, Derived, Estimate, Fit, operations

if TYPE_CHECKING:
    from astropy.table import Table
    from matplotlib.axes import Axes

    from jaxunfold.plot.sed import Curve

FORMATS = {".fits": "fits", ".ecsv": "ascii.ecsv"}


class FluxPoints(Derived):
    r"""dN/dE, as its mean over each bin of true energy. `Observation.flux` makes these points.

    They are a result like any other, with a covariance, `significance`, `upper_limits`, `compare` and the exports.

    No spectral shape is assumed. For a spectrum E^-2 the mean is the value at `energies`. For E^-gamma and a bin from
    E1 to E2, it is higher by a share of about

    $$
    \frac{\gamma \, (\gamma - 2)}{24} \left( \ln \frac{E_2}{E_1} \right)^2
    $$

    which is 2% for an index of 2.5 and four bins a decade.

    Attributes:
        values: dN/dE in each bin.
        unit: of the values: per cm2, second and `energy_unit`.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
        >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
        >>> points = data.flux(ju.fit(ju.Model(data.response), data.counts))
        >>> print(points.values.round(3), points.unit)
        [0.1 0.2] cm-2 s-1 keV-1
    """

    @classmethod
    def on_exposure(cls, density: Estimate, exposure: ArrayLike, unit: str) -> Self:
        """From photons per `unit` of energy, on an exposure in cm2 s."""
        if density.values.ndim > 1 and density.is_strict:
            return cast(Self, Batch.of([cls.on_exposure(row, exposure, unit) for row in density]))
        bins = density.bins
        if not isinstance(bins, Grid) or bins.ndim != 1:
            raise InputError("flux points need a result with bins along one axis of energy")
        if bins.units[0] not in (None, unit):
            raise InputError(f"the result's energies are in {bins.units[0]}, but these data are in {unit}")
        derivation = operations.scale(density, 1 / as_floats("exposure", exposure, (), positive=True), "dN/dE")
        labels = derivation.labels._replace(unit=f"cm-2 s-1 {unit}-1")
        points = cls.of(density, derivation._replace(bins=replace(bins, units=(unit,)), labels=labels))
        return cast(Self, replace(points, labels=labels._replace(title="Flux points")))

    @property
    def _grid(self) -> Grid:
        assert isinstance(self.bins, Grid)
        return self.bins

    @property
    def energy_unit(self) -> str:
        """The unit of the bins' edges, such as "keV"."""
        return str(self._grid.units[0])

    @property
    def exposure(self) -> Float[Array, ""]:
        """That of the `Observation`, in cm2 s."""
        return 1 / self.step.reach(np.ones(self._grid.size))[0]

    @property
    def energies(self) -> Float[Array, " bin"]:
        """The geometric middle of each bin, in `energy_unit`; the plain one of a bin that starts at zero."""
        edges = self._grid.edges
        return xp.where(edges[:-1] > 0, (edges[:-1] * edges[1:]) ** 0.5, edges[1:] / 2)

    def weighted(self, power: float = 2, unit: str | None = None) -> Derived:
        """Multiply each point by a power of its energy in `energies`, with its errors and limits.

        Args:
            power: of the energy; 2 gives E^2 dN/dE.
            unit: to convert to, such as "erg cm-2 s-1".

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
            >>> points = data.flux(ju.fit(ju.Model(data.response), data.counts))
            >>> weighted = points.weighted(2)  # E^2 is 1 x 2 and 2 x 3
            >>> print(weighted.values.round(3), weighted.unit)
            [0.2 1.2] keV cm-2 s-1
        """
        own = self._weighted_unit(power)
        factors = convert(f"E^{power:g} dN/dE", self.energies**power, own, unit or own)
        derivation = operations.scale(self, factors, f"E^{power:g} dN/dE")
        return Derived.of(self, derivation._replace(labels=derivation.labels._replace(unit=unit or own)))

    def _weighted_unit(self, power: float) -> str:
        if power in (0, 1):
            return "cm-2 s-1" if power else self.unit
        exponent = "" if power == 2 else f"{power - 1:g}" if float(power).is_integer() else f"({power - 1:g})"
        return f"{self.energy_unit}{exponent} cm-2 s-1"

    def rebin(self, *edges: BinsLike | Mapping[str, BinsLike]) -> Self:
        """Merge points, each new one being the mean of dN/dE over its wider bin.

        Args:
            *edges: the new edges, which are chosen from the present ones.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
            >>> points = data.flux(ju.fit(ju.Model(data.response), data.counts))
            >>> print(points.rebin([1, 3]).values.round(3))
            [0.15]
        """
        return self.on_exposure(self.parent.rebin(*edges), self.exposure, self.energy_unit)

    def curve(self, energies: ArrayLike) -> tuple[Float[Array, " point"], Float[Array, " point"]]:
        """Give dN/dE and its error at any energies, if these points come from a fit of a shape or of splines.

        Args:
            energies: in `energy_unit`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
            >>> fit = data.fit(ju.shapes.PowerLaw(), {"norm": 0.1, "index": 0}, frozen="index")
            >>> flux, error = data.flux(fit).curve([1.5, 2.5])
            >>> print(flux.round(2))
            [0.15 0.15]
        """
        fit = self.origin
        if not isinstance(fit, Fit):
            raise InputError("only the flux of a fit with a shape or splines has a curve")
        density, error = fit.curve(energies)
        return density / self.exposure, error / self.exposure

    def table(self) -> Rows:
        rows = super().table()
        if np.ndim(self.values) > 1 or self.covariance is None:
            return rows
        significance = self.significance
        column = per_bin_table(["significance"], self.bins, len(significance), lambda i: [f"{significance[i]:.1f}"])
        rows = [[*row[:-1], own[1], row[-1]] for row, own in zip(rows, column, strict=True)]
        rows[0][0] = f"energy / {self.energy_unit}"
        return rows

    def plot(
        self,
        truth: CountsLike | None = None,
        *,
        model: Fit | FluxPoints | Callable[[Array], ArrayLike] | None = None,
        power: float = 0,
        unit: str | None = None,
        **options: Any,
    ) -> Axes:
        """Draw E^power dN/dE on logarithmic axes, with arrows for the upper limits.

        A model is drawn as a curve. A panel below then shows the residuals from the model's mean in each bin. To draw
        several instruments together, give each the same `ax` and its own `label`.

        Args:
            truth: dN/dE in each bin, to compare with. It cannot be given together with `model`.
            model: a `Fit` of the same data, or `other.flux(fit)` for a fit of other data; both get their 68% band.
                It may also be a function of the energy that gives dN/dE in these points' units.
            power: of the energy.
            unit: of the vertical axis, such as "erg cm-2 s-1" for a `power` of 2.
            **options: those of `plot.spectrum`, and `model_label`. Beside your own `ax`, the residuals need a
                `ratio_ax`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
            >>> points = data.flux(ju.fit(ju.Model(data.response), data.counts))
            >>> ax = points.plot(power=2, model=lambda energy: 0.08 * energy, unit="erg cm-2 s-1")
        """
        from jaxunfold.plot.sed import sed

        own = self._weighted_unit(power)
        factor = float(convert("the flux", 1.0, own, unit or own))  # type: ignore[arg-type]
        curve = None if model is None else self._curve_of(model)
        return sed(self, self.energies, truth, curve, power, factor, unit or own, **options)

    def _curve_of(self, model: Fit | FluxPoints | Callable[[Array], ArrayLike]) -> Curve:
        if callable(function := model):
            return lambda energies: (
                as_floats("model", function(energies), energies.shape, unit=self.unit),
                0 * energies,
            )
        if isinstance(model, Fit):
            if not np.array_equal(model.counts, self.counts):
                raise InputError("model is a fit of other data, on another exposure: pass their flux(model)")
            model = self.on_exposure(model.density(), self.exposure, self.energy_unit)
        if not isinstance(model, FluxPoints) or model.unit != self.unit:
            raise InputError(f"model must be a fit, the flux of a fit in {self.unit}, or a function of the energy")
        if not model.converged:
            raise InputError("model is a fit that did not converge, so it has no curve to draw")
        return model.curve

    def to_table(self) -> Table:
        """Make an astropy table in the flux-points convention of gamma-astro-data-formats.

        Its SED_TYPE is "dnde", and its UL_CONF is 0.95.

        | Columns | Hold |
        |---|---|
        | `e_ref`, `e_min`, `e_max` | `energies`, and the edges |
        | `dnde`, `e2dnde`, `flux` | dN/dE, E^2 dN/dE, and the integral over the bin; NaN if it is unmeasured |
        | Each with `_err`, `_errp`, `_errn` | The error, and the upper and lower side of the 68% interval |
        | Each with `_ul` | The upper end of the 95% interval, in every row |
        | `significance`, `is_ul` | The result's `significance` and `is_limit` |
        | `success` | Whether the point is measured and the fit converged |
        | `row` | For a batch, whose rows follow each other, the number of each |

        There is no `ts` or `sqrt_ts`. Gammapy's tests for any source in a range of measured energy, and so counts the
        events that spill into it. `significance` tests for photons of that true energy, with the neighbours free to
        explain the counts, and so is smaller.

        The convention has no place for correlations. To test a model, use `compare`, or export with `to_hepdata`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
            >>> points = data.flux(ju.fit(ju.Model(data.response), data.counts))
            >>> points.to_table()["e2dnde"].value.round(3).tolist()
            [0.2, 1.2]
        """
        with io_extra():
            from astropy.table import Column, Table, vstack

        if self.values.ndim == 2:
            tables = [row.to_table() for row in self]
            table = vstack(tables)
            table.add_column(np.arange(len(self)).repeat(self.values.shape[1]), 0, "row")
            table.meta = tables[0].meta
            return table
        check_single(self)
        edges = self._grid.edges
        table = Table(meta={"SED_TYPE": "dnde", "UL_CONF": LIMIT_LEVEL})
        if self.assume:
            table.meta |= {"ASSUME": self.assume, "comments": [assumption(self)]}
        for name, energies in {"e_ref": self.energies, "e_min": edges[:-1], "e_max": edges[1:]}.items():
            table[name] = Column(energies, unit=self.energy_unit)
        low, high = self.interval()
        numbers = {
            "": self.values,
            "_err": self.errors,
            "_errp": high - self.values,
            "_errn": self.values - low,
            "_ul": self.interval(LIMIT_LEVEL)[1],
        }
        measured = np.where(np.isfinite(self.errors), 1.0, np.nan)
        for kind, factors, power in (("dnde", 1, 0), ("e2dnde", self.energies**2, 2), ("flux", np.diff(edges), 1)):
            for suffix, values in numbers.items():
                table[kind + suffix] = Column(measured * factors * values, unit=self._weighted_unit(power))
        # Not sqrt_ts: Gammapy's tests the channels of a range of measured energy, and counts what spills into them.
        table["significance"] = self.significance
        table["is_ul"] = self.is_limit
        table["success"] = np.isfinite(measured) & self.converged
        return table

    def write(self, path: FilePath) -> None:
        """Write the table of `to_table` to a file that Gammapy's `FluxPoints.read` takes.

        Args:
            path: the file, whose name ends in .fits or .ecsv.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
            >>> points = data.flux(ju.fit(ju.Model(data.response), data.counts))
            >>> points.write("points.fits")
            >>> from astropy.table import Table
            >>> Table.read("points.fits").meta["SED_TYPE"]
            'dnde'
        """
        if (ending := Path(path).suffix.lower()) not in FORMATS:
            raise InputError(f"cannot write {path}: the name of a flux-points table must end in .fits or .ecsv")
        table = self.to_table()
        table.meta["EXTNAME"] = "FLUXPOINTS"
        with replacing(path) as draft:
            table.write(draft, format=FORMATS[ending])
