"""Flux points as astronomers draw them. `FluxPoints.plot` is the way in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from jaxunfold._core import Array, Float, InputError
from jaxunfold.detector import CountsLike
from jaxunfold.model import Quadrature, edges_of
from jaxunfold.plot.bins import BinAxis, draw_points
from jaxunfold.plot.common import GUIDE, legend, literal, new_axes, raised, require_single
from jaxunfold.plot.spectra import spectrum
from jaxunfold.results import ONE_SIGMA, Estimate, per_bin, sigmas

# From energies to dN/dE and its error.
Curve: TypeAlias = Callable[[Array], tuple[Array, Array]]

# Residuals are shown up to this; limits far above a model would flatten the rest.
LARGEST_RESIDUAL = 2.0


def sed(
    points: Estimate,
    middles: Float[Array, " bin"],
    truth: CountsLike | None,
    model: Curve | None,
    power: float,
    factor: float,
    unit: str,
    *,
    ax: Axes | None = None,
    ratio_ax: Axes | None = None,
    level: float = ONE_SIGMA,
    model_label: str = "model",
    yscale: str = "log",
    **options: Any,
) -> Axes:
    """`factor` `middles`^power dN/dE, which is in `unit`, with the band of a `model` and the residuals from it."""
    require_single(points)
    if truth is not None and model is not None:
        raise InputError("give truth or model, not both: the lower panel compares the points with one of them")
    if ax is None and model is not None:
        ax, ratio_ax = new_axes(2, 1, (6.4, 5.4), sharex=True, height_ratios=(3, 1)).flat
    axis = BinAxis.of(points.bins, len(points.values))
    # The weight is that of the table, even where equal bins are marked at their plain middles.
    factors = factor * middles**power
    scaled_truth = None if truth is None else factors * per_bin("truth", truth, points, unit=points.unit)
    shown = points.scale(factors)
    earlier_lines = 0 if ax is None else len(ax.lines)
    ax = spectrum(shown, scaled_truth, ax=ax, ratio_ax=ratio_ax, level=level, yscale=yscale, **options)
    if "ylabel" not in options:
        weight = "" if power == 0 else r"E\," if power == 1 else rf"E^{{{power:g}}}\,"
        ax.set_ylabel(f"${weight}dN/dE$ ({raised(unit)})")
    drawn = axis._replace(scale="log" if axis.edges[0] > 0 else "linear", label=ax.get_xlabel())
    drawn.apply(ax)
    if model is None:
        return ax

    energies = drawn.spaced(301)[1:]
    values, errors = factor * energies**power * np.array(model(energies))
    ax.plot(energies, values, color="0.15", linewidth=1.1, label=literal(model_label))
    half = sigmas(level) * errors
    ax.fill_between(energies, values - half, values + half, color="0.5", alpha=0.3, linewidth=0)
    legend(ax, "lower left")
    if ratio_ax is not None:
        colour = ax.lines[earlier_lines].get_color()
        _residuals(ratio_ax, points, axis, model, level, colour)
        drawn.apply(ratio_ax)
        ax.set_xlabel("")
    return ax


def _residuals(ax: Axes, points: Estimate, axis: BinAxis, model: Curve, level: float, colour: ColorType) -> None:
    """A point is the mean over its bin, so it is compared with the model's mean there."""
    assert points.bins is not None
    edges = edges_of(points.bins)
    quadrature = Quadrature.over(edges)
    means = quadrature.integrate(model(quadrature.nodes.ravel())[0]) / np.diff(edges)
    limits = np.asarray(points.is_limit)
    low, high = points.interval(level)
    marks = np.array([low, points.values, np.where(limits, points.upper_limits, high)])
    marks = marks / np.where(means > 0, means, np.nan) - 1
    draw_points(ax, axis, marks, limits, "", colour)
    ax.axhline(0, **GUIDE)
    shown = abs(np.append(marks[::2, ~limits], marks[2, limits & (marks[2] < LARGEST_RESIDUAL)]))
    reach = 1.15 * min(shown[np.isfinite(shown)].max(initial=1e-6), LARGEST_RESIDUAL)
    ax.set(ylim=(-min(reach, 1.15), reach), ylabel="data / model \N{MINUS SIGN} 1")
