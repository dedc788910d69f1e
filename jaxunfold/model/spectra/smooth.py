"""What spectra given by a smooth density share: quadrature, Hessians, and several species at once."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, Float, Inequalities, InputError, Scalar, is_traced, replace, xp
from jaxunfold.detector import Binning, Stacked, is_logarithmic, scaled
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.spectra.base import Spectrum

# The midpoint rule serves bins narrower than both a share of the axis and a step in ln x.
NARROW_SHARE = 1 / 128
NARROW_LOG_STEP = 0.02
# Exact for polynomials of degree 15 in a bin.
MOST_NODES = 8
# What a field holds until `bind` fills it.
UNBOUND: Any = None


class Quadrature(NamedTuple):
    """Gauss-Legendre nodes and weights, as [node, bin]."""

    nodes: Array
    weights: Array

    @classmethod
    def over(cls, edges: Array) -> Quadrature:
        logarithmic = is_logarithmic(edges)
        t = scaled(edges, logarithmic)
        coarseness = 1 / (len(edges) - 1) / NARROW_SHARE
        if not is_traced(edges):
            narrow = min(np.ptp(t) * NARROW_SHARE, NARROW_LOG_STEP if logarithmic else np.inf)
            coarseness = np.diff(t).max() / narrow
        points, weights = np.polynomial.legendre.leggauss(int(np.clip(np.ceil(coarseness - 1e-9), 1, MOST_NODES)))
        nodes = t[:-1] + xp.diff(t) * (points[:, None] + 1) / 2
        stretch = xp.exp(xp.where(logarithmic, nodes, 0.0))
        return cls(xp.where(logarithmic, stretch, nodes), xp.diff(t) * weights[:, None] / 2 * stretch)

    def integrate(self, density: Array) -> Array:
        """Each bin's integral of a density that is given at the nodes, flat or as [node, bin]."""
        return (density.reshape(self.weights.shape) * self.weights).sum(axis=0)


class SmoothSpectrum(Spectrum):
    """A density with few parameters, which mean the same under every regularizer."""

    needs_continuation: ClassVar[bool] = True

    @abc.abstractmethod
    def penalised(self, x: Array) -> Array:
        """What the regularizer acts on, in each of the penalised cells."""

    def penalty(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, ""]:
        return regularizer.penalty(self.penalised(x)) + self.floor_cost(x)

    def floor_cost(self, x: Float[Array, " own"]) -> Scalar:
        """What `unpenalised` adds to the objective."""
        return 0.0


class Species(SmoothSpectrum):
    """A smooth spectrum for each species of a stacked true binning."""

    parts: tuple[SmoothSpectrum, ...]
    names: tuple[str, ...] = eqx.field(static=True)
    bin_counts: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, parts: Mapping[str, SmoothSpectrum]):
        for name, part in parts.items():
            if not isinstance(part, SmoothSpectrum):
                raise InputError(f"spectrum[{name!r}] must be Splines or ShapedSplines; Bins() serves all species")
        self.parts, self.names, self.bin_counts = tuple(parts.values()), tuple(map(str, parts)), ()

    def bind(self, bins: Binning, signed: bool) -> Self:
        if not isinstance(bins, Stacked):
            raise InputError("spectrum can be a dict only for a response from Response.join_species")
        parts: list[SmoothSpectrum] = bins.in_order("spectrum", dict(zip(self.names, self.parts, strict=True)))
        bound = tuple(part.bind(own, signed) for part, own in zip(parts, bins.binnings, strict=True))
        return replace(self, parts=bound, names=bins.names, bin_counts=tuple(own.size for own in bins.binnings))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def shape_indices(self) -> np.ndarray:
        return np.concatenate([part.shape_indices + span.start for part, span in self._placed])

    @property
    def shape_names(self) -> tuple[str, ...]:
        return tuple(
            f"{own} {name}" for own, part in zip(self.names, self.parts, strict=True) for name in part.shape_names
        )

    @property
    def shape_bounds(self) -> Float[np.ndarray, "2 shape"]:
        return np.hstack([part.shape_bounds for part in self.parts])

    @property
    def lower(self) -> Float[np.ndarray, " own"]:
        return np.concatenate([np.broadcast_to(part.lower, part.size) for part in self.parts])

    @property
    def upper(self) -> Float[np.ndarray, " own"]:
        return np.concatenate([np.broadcast_to(part.upper, part.size) for part in self.parts])

    @property
    def profiles_limits(self) -> bool:
        return any(part.profiles_limits for part in self.parts)

    def _with_spans(self, sizes: Iterable[int]) -> list[tuple[SmoothSpectrum, slice]]:
        """Each species with its slice of a vector that has pieces of these sizes."""
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return list(zip(self.parts, itertools.starmap(slice, ends), strict=True))

    @property
    def _placed(self) -> list[tuple[SmoothSpectrum, slice]]:
        """Each species with its place among the parameters."""
        return self._with_spans(part.size for part in self.parts)

    def penalised_cells(self, bins: Binning) -> tuple[Binning, np.ndarray]:
        assert isinstance(bins, Stacked)
        cells, numbers = {}, []
        for (name, own), part in zip(bins.parts.items(), self.parts, strict=True):
            seen, index = part.penalised_cells(own)
            numbers.append(index + bins.slices[name].start)
            if len(index):
                cells[name] = seen
        return Stacked(cells) if cells else bins, np.concatenate(numbers)

    def values(self, x: Array, regularizer: Regularizer) -> Array:
        return jnp.concatenate([part.values(x[span], regularizer) for part, span in self._placed])

    def penalised(self, x: Array) -> Array:
        return jnp.concatenate([part.penalised(x[span]) for part, span in self._placed])

    def density(self, x: Array, points: Array) -> Array:
        return jnp.stack([part.density(x[span], points) for part, span in self._placed])

    def volume_powers(self, x: Array, regularizer: Regularizer, held: Array) -> Array:
        own = [part.volume_powers(x[span], regularizer, held[span]) for part, span in self._placed]
        return jnp.concatenate(own)

    def shape_params(self, x: Array) -> Array:
        return jnp.concatenate([part.shape_params(x[span]) for part, span in self._placed])

    def normalised(self) -> Self:
        return replace(self, parts=tuple(part.normalised() for part in self.parts))

    def unpenalised(self, efficiency: Float[Array, " true"]) -> Self:
        own = self._with_spans(self.bin_counts)
        return replace(self, parts=tuple(part.unpenalised(efficiency[span]) for part, span in own))

    def floor_cost(self, x: Float[Array, " own"]) -> Scalar:
        return sum(part.floor_cost(x[span]) for part, span in self._placed)

    def penalty_rank(self, regularizer: Regularizer) -> int:
        return sum(part.penalty_rank(regularizer) for part in self.parts)

    def start(self, estimate: Array, efficiency: Array, regularizer: Regularizer) -> Array:
        own = self._with_spans(self.bin_counts)
        return jnp.concatenate([part.start(estimate[span], efficiency[span], regularizer) for part, span in own])

    @property
    def inequalities(self) -> Inequalities | None:
        own = [(part.inequalities, span) for part, span in self._placed if part.inequalities is not None]
        if not own:
            return None
        rows = [
            xp.pad(inequalities.matrix, ((0, 0), (span.start, self.size - span.stop))) for inequalities, span in own
        ]
        return Inequalities(xp.concatenate(rows), xp.concatenate([inequalities.offset for inequalities, _ in own]))
