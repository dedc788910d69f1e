"""What is printed of a result."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxunfold._core import Array, Rows, name_bins, per_bin_table, rounded
from jaxunfold.results.operations import lacks_value, open_bins

if TYPE_CHECKING:
    from jaxunfold.results.estimate import Estimate

# More nuisances than this would push the table off the page, so only those of greatest impact are printed.
MOST_NUISANCES = 10


def summary(result: Estimate, own: dict[str, str]) -> dict[str, str]:
    """The lines above the table; the method's `own` come first."""
    facts = dict(own)
    if assume := result.labels.assume:
        facts["ASSUMES" if assume in ("smooth", "falling") else "assumes"] = result.labels.assumption
    if np.ndim(result.values) > 1:
        return facts | {"batch": "result[k] is one of its rows"}
    if result.record.refolding is not None:
        facts["goodness of fit"] = str(result.record.refolding.goodness)
    if result.unmeasured.any():
        facts["unmeasured"] = name_bins(result.unmeasured)
    if note := open_bins(result):
        facts["density"] = note
    facts["covariance"] = result.covariance_kind
    if result.unit:
        facts["unit"] = result.unit
    return facts | _nuisances(result)


def _nuisances(result: Estimate) -> dict[str, str]:
    values = result.nuisances
    errors = {} if result.record.nuisances is None or result.record.nuisances.errors is None else result.nuisance_errors
    names = list(result.impacts() if len(values) > MOST_NUISANCES and errors else values)
    if result.record.nuisances is not None and len(names) > MOST_NUISANCES:
        # One without a prior is a measurement in its own right.
        has_prior = dict(zip(values, np.isfinite(result.record.nuisances.sigmas), strict=True))
        names.sort(key=lambda name: bool(has_prior[name]))
    facts = {
        f"nuisance {name}": _with_error(values[name], errors[name]) if errors else f"{values[name]:z.3g}"
        for name in names[:MOST_NUISANCES]
    }
    if len(names) > MOST_NUISANCES:
        pulls = result.pulls
        largest = max(pulls, key=lambda name: abs(float(pulls[name])))
        facts["other nuisances"] = f"{len(names) - MOST_NUISANCES} more; see impacts() and pulls"
        facts["largest pull"] = f"{pulls[largest]:+z.2f} ({largest})"
    return facts


def _with_error(value: Array, error: Array) -> str:
    return f"{float(rounded(float(value), float(error))):z.3g} +- {error:.2g}"


def table(result: Estimate) -> Rows:
    """A header, then a row for each bin."""
    values = np.asarray(result.values)
    failed = ~np.asarray(result.converged)
    if values.ndim > 1:
        return [["results", "bins", "failed"], [*map(str, (values.shape[:-1], values.shape[-1], failed.sum()))]]
    size = len(values)
    if result.covariance is None:
        note = "FAILED" if failed else ""
        return per_bin_table([result.quantity, ""], result.bins, size, lambda i: [f"{values[i]:.6g}", note])
    errors = np.asarray(result.errors)
    low, high = map(np.asarray, result.interval())
    is_limit = np.asarray(result.is_limit)
    limits = np.asarray(result.upper_limits)
    flags = {
        "FAILED": failed,
        "hardly seen: upper limit": lacks_value(result) & is_limit,
        "unmeasured: filled by the smoothing": result.unmeasured,
        "at zero: upper limit": is_limit & result.at_zero,
        "upper limit": is_limit,
    }
    notes = np.select([np.broadcast_to(flag, size) for flag in flags.values()], list(flags), "")

    def cells(i: int) -> list[str]:
        if np.isinf(errors[i]):
            return ["-", "-", "-", "unmeasured"]
        value, error, lower, upper, limit = (rounded(x[i], errors[i]) for x in (values, errors, low, high, limits))
        if is_limit[i]:
            return [f"< {limit}", "-", "95% CL", str(notes[i])]
        return [value, error, f"[{lower}, {upper}]", str(notes[i])]

    return per_bin_table([result.quantity, "error", "68% interval", ""], result.bins, size, cells)
