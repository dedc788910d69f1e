"""A weight for each simulated event, and the estimates that follow from them."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    Bool,
    Displayed,
    Float,
    InputError,
    Int,
    Pytree,
    add_diagonal,
    aligned,
    convert,
    is_traced,
    memoized,
    name_bins,
    ratio,
    warn,
    xp,
)
from jaxunfold.detector import Binning, Events, NamedBins, Numbered, named_bins
from jaxunfold.detector.columns import Units, as_columns, column_names, column_units
from jaxunfold.methods.reweight.basis import Basis, inner
from jaxunfold.methods.reweight.sums import NOISE_MODES, noise_modes
from jaxunfold.methods.reweight.trust import effective_events
from jaxunfold.model import Nuisance
from jaxunfold.results import (
    SIMULATION,
    STATISTICAL,
    CountIntervals,
    Estimate,
    FittedNuisances,
    Goodness,
    Labels,
    Linearisation,
    Record,
    SharedModes,
)
from jaxunfold.solver.chunks import map_chunks, sum_chunks
from jaxunfold.solver.threads import one_blas_thread

if TYPE_CHECKING:
    from jaxunfold.methods.reweight.reweight import Inputs

# Values of each true event, or the names of true columns.
Values: TypeAlias = Events | str | tuple[str, ...]

ASSUMPTION = "the variables fix the detector's response"
# The doubts that a summary names.
STRAY = "NOT SIMULATED"
UNEVEN = "UNEVEN"
FINER = "FINER THAN THE BASIS"
# A chunk of so many bins takes 64 MB.
MOST_BINS = 4096
# Weights are too uneven if they leave fewer effective events than this, or than this share of the simulation's.
FEW_EFFECTIVE = 50
LEAST_SHARE = 0.1
# Above this share of an observable's variance outside the basis, its errors hold too little of what nature may do.
MOST_UNEXPLAINED = 0.7
# The floor under the Gram matrix leaves up to this share of a constant unexplained.
FLOOR_SHARE = 0.05


class Terms(NamedTuple):
    """What each true event adds to an estimate: `values`, or 1 in its bin where these are whole numbers."""

    true: tuple[Array, ...]
    weights: Float[Array, " event"]
    signs: Int[Array, " event"]
    seen: Bool[Array, " event"]
    values: Array


class Totals(NamedTuple):
    """The sums of w O, w O^2 and w O phi; the modes of the first; and the number of events, and of detected ones."""

    values: Float[Array, " bin"]
    squares: Float[Array, " bin"]
    slopes: Float[Array, "parameter bin"]
    noise: Float[Array, "mode bin"]
    events: Float[Array, "2 bin"]


class Reweighting(Displayed, Pytree):
    """What `reweight` returns: a weight for each simulated event, with its errors.

    `histogram` and `mean` measure any function of the true events with it. Print it to see its goodness of fit and what
    speaks against it.

    Attributes:
        weights: the new weight of each simulated event. They add up to the true events of the data, and a fake has
            zero. Where the simulation has `generated` events, it is these that have the weights.
        true: the true variables and features of those events, by name. Columns without names are "x0", "x1" and so on.
        converged: False if the fit failed, and the numbers are not to be used.
        effective_share: the share of the simulation's effective events that the new weights leave.
        stray_share: the share of the measured events that lie in a gap of the simulation, along a variable or a
            decorrelated one. A share under 0.1% is given as zero. It is NaN under `jit` or `grad`.

    Examples:
        >>> x = np.linspace(0, 1, 1000)
        >>> weights = ju.reweight(ju.Simulation({"x": x}, {"x": x}), {"x": x[::2]})
        >>> print(list(weights.true), weights.weights.sum().round())
        ['x'] 500.0
    """

    weights: Float[Array, " event"]
    columns: tuple[Array, ...]
    names: tuple[str, ...] = eqx.field(static=True)
    units: Units = eqx.field(static=True)
    signs: Int[Array, " event"]
    seen: Bool[Array, " event"]
    basis: Basis
    theta: Float[Array, " parameter"]
    inverse_gram: Float[Array, "parameter parameter"]
    # Rows of changes of theta: by source, and for the odd and the even part of each nuisance.
    modes: dict[str, Float[Array, "mode parameter"]]
    shifts: Float[Array, "2 nuisance parameter"]
    nuisances: FittedNuisances
    nuisance_labels: tuple[Nuisance, ...] = eqx.field(static=True)
    goodness: Goodness
    converged: Bool[Array, ""]
    effective_share: Float[Array, ""]
    stray_share: Float[Array, ""]

    @property
    def true(self) -> dict[str, Array]:
        return dict(zip(self.names, self.columns, strict=True))

    @property
    def p_value(self) -> Float[Array, ""]:
        """The goodness of fit. A small value says that no weights make the simulation describe the data."""
        return self.goodness.p_value

    @property
    def effective_events(self) -> Float[Array, ""]:
        """The number of equal events that would be worth as much as the weighted ones: (sum of w)² / sum of w²."""
        return effective_events(self.weights)

    @memoized
    def inputs(self) -> Inputs:
        """The samples, from which toys are drawn."""
        raise InputError("toys need the simulated reco values, which a saved or traced result lacks: call reweight")

    @memoized
    def indexed(self) -> Events | None:
        """The true columns as they were given, with any index of pandas."""
        return None

    def histogram(self, values: Values, edges: NamedBins) -> Estimate:
        """The true events in each bin of any observable, with errors by source.

        `join` gives the covariance between several estimates from the same weights, also after operations or saving. A
        histogram has up to 4,096 bins. It refuses a derivative by its own values or edges, so take the `mean` of a soft
        bin for that.

        - A bin without simulated events has an infinite error, and one without detected events is `unmeasured`.
        - A bin is "finer than the basis" if the fitted functions explain under about a quarter of its variance. Its
          content then follows mostly the simulation, and its error may be too small, so this gives a warning. Use wider
          bins, or add the observable to the `features` of `reweight`.

        Args:
            values: one for each simulated event, or a table with a column for each axis; or the names of true columns.
            edges: those of one axis, or of several by name or in order; or any binning.

        Examples:
            >>> x = np.linspace(0, 1, 1000)
            >>> weights = ju.reweight(ju.Simulation({"x": x}, {"x": x}), {"x": x[::2]})
            >>> print(weights.histogram("x", [0, 0.5, 1]).values.round(-1))
            [250. 250.]
            >>> print(weights.histogram(x**2, [0, 0.04, 1]).values.round(-1))
            [100. 400.]
        """
        return self.in_bins(*self.located(values, edges))

    def located(self, values: Values, edges: NamedBins) -> tuple[Int[Array, " event"], Binning]:
        """The bin of each event, or -1, and the bins."""
        names, values = _names(values), aligned(simulation=self.indexed, values=values)[1]
        bins = named_bins("edges", edges, names or column_names(values) or ())  # type: ignore[arg-type]
        if names:
            if len(names) != bins.ndim:
                raise InputError(f"the edges have {bins.ndim} axes, but the values are {list(names)}")
            names = bins.axis_labels if set(names) == set(bins.axis_labels) else names
            units = dict(zip(self.names, self.units, strict=True))
            named = zip(self._named(names).items(), bins.axis_units, strict=True)
            values = tuple(convert(name, each, units[name], unit or units[name]) for (name, each), unit in named)  # type: ignore[misc]
        columns = bins.columns("values", values, self.weights != 0)
        # JAX would give the derivative of a count, which is zero, in silence.
        return _without_derivative(bins, columns) if is_traced(bins, columns) else bins.locate(columns), bins

    def in_bins(self, index: Int[Array, " event"], bins: Binning) -> Estimate:
        """`histogram` of events that have been `located`."""
        return self._estimate(index, bins, False)

    def mean(self, values: Values) -> Estimate:
        """The weighted mean of any observable over the true events, with errors by source.

        It works under `jit` and `grad`, also by `values`. Like `histogram`, it warns of an observable that is finer
        than the basis. The weights are flat beyond the outermost ten or so measured events, so the error is too small
        for a mean that those few events decide, such as that of a hard power law. Take that of the logarithm.

        Args:
            values: one for each simulated event, or a table of several observables; or the names of true columns.

        Returns:
            An `Estimate` with one entry for each observable, and the covariance between them.

        Examples:
            >>> x = np.linspace(0, 1, 1000)
            >>> weights = ju.reweight(ju.Simulation({"x": x}, {"x": x}), {"x": x[::2]})
            >>> print(weights.mean({"x": x, "x squared": x**2}).values.round(2))
            [0.5  0.33]
        """
        names, values = _names(values), aligned(simulation=self.indexed, values=values)[1]
        table = self._named(names) if names else values
        units = column_units("values", table)
        needed = self.weights != 0
        columns = xp.stack(as_columns("values", table, units, detected=needed), axis=1)
        return self._estimate(xp.where(needed[:, None], columns, 0.0), Numbered(len(units), column_names(table)), True)

    def _named(self, names: tuple[str, ...]) -> dict[str, Array]:
        if unknown := set(names) - set(self.names):
            raise InputError(f"there is no true column {min(unknown)!r}, only {list(self.names)}")
        return {name: self.true[name] for name in names}

    @one_blas_thread
    def _estimate(self, values: Array, bins: Binning, is_mean: bool) -> Estimate:
        if bins.size > MOST_BINS:
            raise InputError(f"an estimate from weights has up to {MOST_BINS:,} bins, not {bins.size:,}")
        weights = self.weights
        if is_mean:
            mean = weights @ values / weights.sum()
            # To first order, the mean changes as this sum does.
            values = (values - mean) / weights.sum()
        # Whole steps in size, so that histograms share their compiled code.
        room = np.zeros(bins.size if is_mean else 1 << max(bins.size - 1, 15).bit_length())
        sums = sum_chunks(_totals, (self.basis, room), Terms(self.columns, weights, self.signs, self.seen, values))
        sums = jax.tree.map(lambda leaf: leaf[..., : bins.size], sums)
        rows = {name: self.modes[name] @ sums.slopes for name in sorted(self.modes, key=_in_order)}
        rows[SIMULATION] += xp.pad(sums.noise, ((0, len(rows[SIMULATION]) - NOISE_MODES), (0, 0)))
        sources = {name: own.T @ own for name, own in rows.items()}
        empty, unseen = (sums.events == 0) & (not is_mean)
        sources[SIMULATION] = add_diagonal(sources[SIMULATION], xp.where(empty, np.inf, 0.0))
        odd, even = self.shifts @ sums.slopes
        linear = Linearisation(sources, shared=(SharedModes(self.theta @ np.cos(np.arange(len(self.theta))), rows),))
        if self.nuisance_labels:
            # The noise of the varied samples is inside their shifts, and its size is not known.
            unknown = np.full((len(odd), 1), np.nan)
            linear = linear._replace(
                slopes=odd, unresolved_shifts=even, shift_noise=unknown, gain=np.ones((bins.size, 1))
            )
        # The variance that one more true event adds: not that of a background, so no more than 1 / efficiency.
        per_event = xp.minimum(xp.abs(ratio(xp.diagonal(sources[STATISTICAL]), sums.values)), ratio(*sums.events))
        intervals = CountIntervals(sums.values, np.ones((bins.size, 1)), per_event[:, None], per_event)
        record = Record(
            self.converged,
            unseen,
            nuisances=self.nuisances if self.nuisance_labels else None,
            linearisation=linear,
            intervals=None if is_mean else intervals,
        )
        title, quantity = ("Mean", "mean") if is_mean else ("Histogram", "events")
        labels = Labels(title, quantity, nuisances=self.nuisance_labels)
        if not is_traced(sums, record):
            labels = labels._replace(facts=(*self._coarseness(sums), *self._facts().items()))
        values = mean if is_mean else sums.values
        return Estimate(
            values, linear.covariance(), bins, "propagated, with the prior's bias", labels=labels, record=record
        )

    def _coarseness(self, sums: Totals) -> list[tuple[str, str]]:
        """Warns of the bins that the basis cannot follow, and gives that line of their summary."""
        explained = (sums.slopes * (self.inverse_gram @ sums.slopes)).sum(axis=0)
        variance: Array = sums.squares - sums.values**2 / self.weights.sum()
        fine = sums.squares - explained > MOST_UNEXPLAINED * variance + FLOOR_SHARE * np.abs(sums.squares)
        if not fine.any():
            return []
        warn(
            f"the observable is finer than the basis in {name_bins(fine)}, where the errors may be too small: "
            "use wider bins, or give the observable to reweight among its features"
        )
        return [(FINER, name_bins(fine))]

    def doubts(self) -> dict[str, str]:
        """What speaks against this result, besides its goodness of fit.

        Returns:
            A sentence for each of "FAILED", "NOT SIMULATED" and "UNEVEN" that applies. `reweight` warns of the same.

        Examples:
            >>> x = np.linspace(0, 1, 1000)
            >>> weights = ju.reweight(ju.Simulation({"x": x}, {"x": x}), {"x": x[::2]})
            >>> weights.doubts()
            {}
        """
        found = {}
        if not self.converged:
            found["FAILED"] = "the weights did not settle; check that the data and the simulation have the same units"
        if self.stray_share > 0:
            found[STRAY] = f"{self.stray_share:.2%} of the measured events lie where the simulation has none"
        if self.effective_share < LEAST_SHARE or self.effective_events < FEW_EFFECTIVE:
            found[UNEVEN] = (
                f"the weights leave {self.effective_events:.0f} effective events, {self.effective_share:.1%} of the "
                "simulation's; simulate more, or nearer to the data"
            )
        return found

    def _facts(self) -> dict[str, str]:
        return self.doubts() | {"goodness of fit": str(self.goodness), "assumes": ASSUMPTION}

    def checked(self) -> Reweighting:
        """Warns of all that speaks against this result."""
        if not is_traced(self):
            for doubt in self.doubts().values():
                warn(doubt)
            if self.converged:
                self.goodness.warn_if_poor()
        return self

    def summary(self) -> dict[str, str]:
        events = f"{len(self.weights):,}, worth {self.effective_events:,.0f} equal ones"
        facts = {"variables": ", ".join(self.names), "functions": str(len(self.theta)), "simulated events": events}
        return facts | {"true events": f"{self.weights.sum():.6g}"} | self._facts()

    def changes(self, rows: slice, modes: Float[Array, "mode parameter"]) -> Float[Array, "event mode"]:
        """How these `modes` of theta change the weights of some events."""
        columns = tuple(each[rows] for each in self.columns)
        return self.weights[rows, None] * map_chunks(_changes, (self.basis, modes), columns)

    def publish(self, path: str | PathLike[str], columns: Events | None = None) -> None:
        r"""Write the events, their weights and their errors as a table, whose reader needs nothing of jaxunfold.

        There is a row for each event, of about 2 kB. It holds the true variables, the `weight`, and several hundred
        columns named `mode:SOURCE:NUMBER`. Each mode is a change of the weights by one standard deviation, so any
        histogram has the covariance

        $$
        C = \sum_k h_k h_k^\top
        $$

        where h is that histogram filled with mode k in place of the weight. Weights that have not converged are
        refused.

        Args:
            path: a file that ends in .parquet, or in .h5 or .hdf5 for HDF5.
            columns: more named columns to publish, with a value for each event.

        Examples:
            >>> x = np.linspace(0, 1, 1000)
            >>> weights = ju.reweight(ju.Simulation({"x": x}, {"x": x}), {"x": x[::2]})
            >>> weights.publish("weights.parquet")

            A reader gets the errors of a histogram from the file alone.

            >>> import pyarrow.parquet
            >>> table = pyarrow.parquet.read_table("weights.parquet")
            >>> modes = [table[name] for name in table.column_names if name.startswith("mode:")]
            >>> shifts = np.array([np.histogram(table["x"], [0, 0.5, 1], weights=mode)[0] for mode in modes])
            >>> np.allclose(np.linalg.norm(shifts, axis=0), weights.histogram("x", [0, 0.5, 1]).errors, rtol=0.01)
            True
        """
        from jaxunfold.io.weights import write_weights

        write_weights(self, path, columns)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file that `jaxunfold.load` reads back.

        It is much smaller than that of `publish`. It lacks the reco values, so the loaded weights give histograms and
        means, but no toys.

        Args:
            path: the file, such as "weights.npz".

        Examples:
            >>> x = np.linspace(0, 1, 1000)
            >>> weights = ju.reweight(ju.Simulation({"x": x}, {"x": x}), {"x": x[::2]})
            >>> weights.save("weights.npz")
            >>> print(ju.load("weights.npz").histogram("x", [0, 0.5, 1]).values.round(-1))
            [250. 250.]
        """
        from jaxunfold.io.storage import save

        save(self, path)


def _names(values: Values) -> tuple[str, ...]:
    listed = values if isinstance(values, list | tuple) else [values]
    return tuple(listed) if all(isinstance(each, str) for each in listed) else ()  # type: ignore[arg-type]


def _in_order(source: str) -> tuple[bool, bool]:
    """JAX sorts the keys of a dict."""
    return source != STATISTICAL, source != SIMULATION


def _totals(shared: tuple[Basis, Array], terms: Terms) -> Totals:
    basis, room = shared
    values = terms.values.T if terms.values.ndim > 1 else 1.0 * (terms.values == jnp.arange(len(room))[:, None])
    weighted = values * terms.weights
    present = jnp.stack([terms.weights != 0, (terms.weights != 0) & terms.seen])
    sums = weighted.sum(axis=1), (weighted * values).sum(axis=1), inner(basis(terms.true), weighted)
    return Totals(*sums, noise_modes(weighted, terms.signs).T, 1.0 * present @ values.T)


def _changes(shared: tuple[Basis, Array], columns: tuple[Array, ...]) -> Float[Array, "event mode"]:
    basis, modes = shared
    return (modes @ basis(columns)).T


@jax.custom_jvp
def _without_derivative(bins: Binning, columns: list[Array]) -> Int[Array, " event"]:
    return bins.locate(columns)


@_without_derivative.defjvp
def _refuse_derivative(primals: object, tangents: object) -> tuple[Array, Array]:
    raise InputError("a histogram has no derivative by its values or edges: use mean, of a soft bin")
