"""What every penalty on a spectrum provides."""

from __future__ import annotations

import abc
import dataclasses
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from jaxunfold._core import (
    TINY,
    Array,
    ArrayLike,
    Float,
    InputError,
    Int,
    Pytree,
    Scalar,
    as_floats,
    compiled,
    constant,
    inverse_and_logdet,
    is_traced,
    replace,
    xp,
)
from jaxunfold.detector import Binning, Grid, Numbered, Response
from jaxunfold.model.regularizers.differences import seen_directions

# The species and the axis to which a term of a sum is confined, if any.
Place: TypeAlias = tuple[str | None, int | str | None]

# Stands in for an offset of zero, so that a bin at zero keeps a finite logarithm.
LEAST_OFFSET = 1e-30


class PenalisedBins(Pytree):
    """What a penalty acts on: the `bins` with the numbers `index` among the response's true bins, along any `axis`."""

    bins: Binning
    index: Int[np.ndarray, " cell"]
    response: Response | None
    axis: int | None = None

    def pick(self, name: str, per_true_bin: Array) -> Array:
        size = self.bins.size if self.response is None else self.response.shape[1]
        if per_true_bin.size not in (1, size):
            raise InputError(f"{name} must have an entry for each of the {size} true bins, not {per_true_bin.size}")
        return (per_true_bin * np.ones(size))[self.index]


class Regularizer(Pytree):
    """The base of all penalties on the spectrum.

    A subclass lists its numbers as annotated fields, and goes to `Model` as `regularizer=`. It must define
    `penalty(f)`: the number that is added to the misfit for the true events f in each bin, in pure JAX. Naming its
    `strength` lets scans order their fits, and criteria choose among them.

    Penalties add up with `+`. Calling one, as `regularizer(f)`, gives its value for a spectrum on equal bins.

    Attributes:
        strength: the name of the field that sets the strength.
        power: the penalty is proportional to that field to this power. It is 1 by default, and -1 for a tau.

    Examples:
        >>> import jax.numpy as jnp
        >>> class SoftSteps(ju.model.Regularizer):
        ...     alpha: float
        ...     strength = "alpha"
        ...     def penalty(self, f):
        ...         return self.alpha * jnp.sum(jnp.sqrt(1 + jnp.diff(f) ** 2))
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(ju.fit(ju.Model(response, SoftSteps(0.02)), [150, 150]).values.round(-1))
        [110. 190.]
    """

    # The field that sets the strength, and the power of it that multiplies the penalty.
    strength: ClassVar[str | None] = None
    power: ClassVar[int] = 1
    # Whether the penalty is a convex function of x, and whether it is a quadratic form in f.
    convex: ClassVar[bool] = False
    is_quadratic: ClassVar[bool] = False
    # Whether the penalty ignores the spectrum's normalisation.
    scale_free: ClassVar[bool] = False
    # Whether it is a quadratic form in differences, which can be taken along one axis alone.
    takes_differences: ClassVar[bool] = False
    # What `l_curve_height` is, and whether a knee is sought in it or in the plain roughness.
    l_curve_label: ClassVar[str] = "ln(roughness)"
    knee_on_l_curve: ClassVar[bool] = True

    @abc.abstractmethod
    def penalty(self, f: Float[Array, " cell"]) -> Float[Array, ""]:
        """The term added to minus the log likelihood."""

    def __call__(self, f: ArrayLike) -> Array:
        """The penalty of a spectrum on equal bins. `Model.penalty` uses the model's own bins."""
        values = as_floats("f", f, (None,))
        return _penalty(self.bind(PenalisedBins(Numbered(len(values)), np.arange(len(values)), None)), values)

    def __add__(self, other: Regularizer) -> Sum:
        if not isinstance(other, Regularizer):
            return NotImplemented
        return Sum(*zip(*self._placed(), *other._placed(), strict=True))

    def on(self, species: str | None = None, axis: int | str | None = None) -> Sum:
        """This penalty for one species, along one axis of a grid, or both.

        Add such terms with `+` to give each species or axis a strength of its own. What no term is on has no penalty.
        `scan`, `Scan.at` and `Model.with_regularizer` know the fields of a sum by these names:

        | Field | Is |
        |---|---|
        | `tau_pt`, `alpha_protons`, `tau` | A term's strength, followed by its place if it has one |
        | `tau_0`, `tau_1` | The same, numbered by term, if two names would be equal |
        | `d`, and all others | That field of every term |
        | `factor` | What multiplies the whole sum; 1 at first |

        The `factor` is the strength that "l_curve", "knee" and `sample(strength=...)` vary. `print(model)` shows the
        names of all single numbers.

        The marginal likelihood and a sampled strength need a prior that can be normalised. For a sum that means `Bins`,
        and `Tikhonov` or `LogTikhonov` terms that differ only in `tau`, `order`, `ends` and place. Other sums refuse
        both, and `Scan.best` then takes "cross_validation", or "knee" for `ShapedSplines`.

        Args:
            species: a name from `Response.join_species`.
            axis: of a `Grid`, by position or by label. Only `Tikhonov` and `LogTikhonov` take one.

        Returns:
            A sum with this one term, which is itself a regularizer.

        Examples:
            >>> by_axis = ju.LogTikhonov(0.01, d=1.0).on(axis="pt") + ju.LogTikhonov(0.1, d=1.0).on(axis="y")
            >>> grid = ju.Grid([0, 1, 2, 3], [0, 1, 2, 3], labels=["pt", "y"])
            >>> print(ju.Model(ju.Response(np.eye(9), true_bins=grid), by_axis))
            Model
            ...
              regularizer  Sum(tau_pt = 0.01, d = 1, tau_y = 0.1, factor = 1)
        """
        terms, places = zip(*self._placed(), strict=True)
        return Sum(terms, [(species or own, along if axis is None else axis) for own, along in places])

    def _placed(self) -> list[tuple[Regularizer, Place]]:
        return [(self, (None, None))]

    def bind(self, cells: PenalisedBins) -> Self:
        """This regularizer, prepared for the bins that it will act on."""
        return self

    def check(self, name: str, values: ArrayLike) -> Array:
        """Valid values for one of the fields."""
        return as_floats(name, values, positive=name == self.strength, per_bin=False)

    def rank(self, size: int) -> int:
        """The number of directions, among `size` bins, in which the penalty changes."""
        return size - self.unseen

    @property
    def unseen(self) -> int:
        """The number of directions that cost nothing, for one species along one axis."""
        return 0

    @property
    def offset(self) -> Scalar | None:
        return None

    @property
    def needs_positive(self) -> bool:
        """Whether the penalty is undefined for a negative bin."""
        return self.offset is not None

    def settings(self) -> dict[str, object]:
        """The arguments that make this regularizer."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def updated(self, **fields: object) -> Self:
        """A new regularizer with other values for some of its `settings`, which is not yet bound."""
        settings = self.settings()
        for name in fields.keys() - settings.keys():
            raise InputError(f"{type(self).__name__} has no field {name!r}, only {', '.join(settings)}")
        return type(self)(**(settings | fields))

    def numbers(self) -> dict[str, Array]:
        """The fields that are single numbers, which a scan can vary."""
        fields = [field.name for field in dataclasses.fields(self) if not field.metadata.get("static")]
        values = {name: getattr(self, name) for name in fields}
        return {name: value for name, value in values.items() if eqx.is_array_like(value) and np.ndim(value) == 0}

    def with_numbers(self, numbers: Mapping[str, Array]) -> Self:
        """With checked values for some of its `numbers`."""
        return replace(self, **numbers)

    def has_known_volume(self, is_binned: bool) -> bool:
        """Whether `log_precision` holds, so that the penalty can be normalised as a prior."""
        return True

    def log_precision(self, x: Float[Array, " cell"], rank: int) -> Float[Array, ""]:
        """The log determinant of the prior's precision in the `rank` directions that it sees, up to a constant."""
        return rank * jnp.log(self.multiplier)

    @property
    def multiplier(self) -> Scalar:
        """What multiplies the penalty, such as alpha or 1 / tau."""
        return 1.0 if self.strength is None else self.numbers()[self.strength] ** self.power

    def l_curve_height(self, roughness: Array) -> Array:
        """The L-curve's second coordinate, where `roughness` is the penalty over its `multiplier`."""
        return xp.log(roughness + TINY)

    def describe(self) -> str:
        numbers = ", ".join(f"{name} = {value:.4g}" for name, value in self.numbers().items())
        return f"{type(self).__name__}({numbers})"

    def spectrum_at(self, x: Float[Array, " cell"]) -> Float[Array, " cell"]:
        return x if self.offset is None else self.offset * jnp.expm1(x)

    def penalty_at(self, x: Float[Array, " cell"]) -> Float[Array, ""]:
        return self.penalty(self.spectrum_at(x))

    def hessian_at(self, x: Float[Array, " cell"]) -> Float[Array, "cell cell"]:
        return jax.hessian(self.penalty_at)(x)

    def diagonal_at(self, x: Float[Array, " cell"]) -> Float[Array, " cell"]:
        """Roughly the Hessian's diagonal, for problems too large for a Hessian."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(x))
        return jnp.abs(jax.jvp(jax.grad(self.penalty_at), (x,), (signs,))[1])


@compiled
def _penalty(regularizer: Regularizer, f: Float[Array, " cell"]) -> Float[Array, ""]:
    return regularizer.penalty(f)


class Sum(Regularizer):
    """`factor` times a sum of penalties, each on all bins or in its place: what `a + b` and `a.on(...)` give.

    The strength of a term is named after its place, as `tau_pt`; if two names would be equal, all are numbered, as
    `tau_0`. Any other field, such as `d`, keeps its name, and is set in all terms at once.
    """

    terms: tuple[Regularizer, ...]
    places: tuple[Place, ...] = eqx.field(static=True)
    factor: Array
    spans: tuple[tuple[int, int], ...] = eqx.field(static=True)
    seen: int = eqx.field(static=True)

    strength: ClassVar[str | None] = "factor"

    def __init__(self, terms: Sequence[Regularizer], places: Sequence[Place], factor: ArrayLike = 1.0):
        self.terms, self.places = tuple(terms), tuple(places)
        self.factor = as_floats("factor", factor, (), positive=True)
        self.spans, self.seen = (), 0

    def _placed(self) -> list[tuple[Regularizer, Place]]:
        if is_traced(self.factor) or self.factor != 1:
            raise InputError("a sum with a factor cannot be a term: add its terms first, and set the factor last")
        return list(zip(self.terms, self.places, strict=True))

    def bind(self, cells: PenalisedBins) -> Self:
        slices = cells.bins.slices
        parts = dict(zip(slices, cells.bins.species, strict=True))
        terms, spans, axes = [], [], []
        for term, (species, axis) in zip(self.terms, self.places, strict=True):
            if species not in (None, *parts):
                raise InputError(f"there is no species {species!r} to penalise, only {list(filter(None, parts))}")
            bins, span = (parts[species], slices[species]) if species else (cells.bins, slice(0, cells.bins.size))
            number: Any = bins.axis_labels.index(axis) if axis in bins.axis_labels else axis
            has_axis = all(isinstance(part, Grid) and number in range(part.ndim) for part in bins.species)
            if axis is not None and not (has_axis and term.takes_differences):
                raise InputError(f"axis={axis!r} needs Tikhonov or LogTikhonov, on a Grid that has this axis")
            terms.append(term.bind(PenalisedBins(bins, cells.index[span], cells.response, number)))
            spans.append((span.start, span.stop))
            axes.append((species, (term.unseen, number)))
        seen = (seen_directions(part, [own for on, own in axes if on in (None, name)]) for name, part in parts.items())
        return replace(self, terms=tuple(terms), spans=tuple(spans), seen=sum(seen))

    def penalty(self, f: Float[Array, " cell"]) -> Float[Array, ""]:
        return self.factor * sum(term.penalty(f[a:b]) for term, (a, b) in zip(self.terms, self.spans, strict=True))

    def _fields(self) -> list[tuple[Regularizer, dict[str, str]]]:
        """Each term, with its own name for each of its fields, by the name that it has in the sum."""
        pairs = zip(self.terms, self.places, strict=True)
        names = ["_".join(str(word) for word in (term.strength, *place) if word is not None) for term, place in pairs]
        if len(set(names)) < len(names):
            names = [f"{term.strength}_{k}" for k, term in enumerate(self.terms)]
        return [
            (term, {name if field == term.strength else field: field for field in term.settings()})
            for term, name in zip(self.terms, names, strict=True)
        ]

    def settings(self) -> dict[str, object]:
        own = {name: getattr(term, field) for term, fields in self._fields() for name, field in fields.items()}
        return own | {"factor": self.factor}

    def numbers(self) -> dict[str, Array]:
        known = {name for term, fields in self._fields() for name, field in fields.items() if field in term.numbers()}
        return {name: value for name, value in self.settings().items() if name in {*known, "factor"}}  # type: ignore[misc]

    def _shared_out(self, given: Mapping[str, Any]) -> list[tuple[Regularizer, dict[str, Any]]]:
        for name in given.keys() - self.settings().keys():
            raise InputError(f"the sum has no field {name!r}, only {', '.join(self.settings())}")
        return [(term, {own[name]: given[name] for name in given.keys() & own}) for term, own in self._fields()]

    def updated(self, **fields: Any) -> Self:
        terms = [term.updated(**own) for term, own in self._shared_out(fields)]
        return type(self)(terms, self.places, fields.get("factor", self.factor))

    def with_numbers(self, numbers: Mapping[str, Array]) -> Self:
        terms = tuple(term.with_numbers(own) for term, own in self._shared_out(numbers))
        return replace(self, terms=terms, factor=numbers.get("factor", self.factor))

    def check(self, name: str, values: ArrayLike) -> Array:
        for term, own in self._fields():
            values = term.check(own[name], values) if name in own else values
        return super().check(name, values)

    def rank(self, size: int) -> int:
        return self.seen

    @property
    def unseen(self) -> int:
        return min(term.unseen for term in self.terms)

    @property
    def offset(self) -> Scalar | None:
        offsets = [term.offset for term in self.terms if term.offset is not None]
        return xp.array(offsets).min() if offsets else None

    @property
    def convex(self) -> bool:  # type: ignore[override]
        return all(term.convex and (term.offset is None) == (self.offset is None) for term in self.terms)

    @property
    def is_quadratic(self) -> bool:  # type: ignore[override]
        return all(term.is_quadratic for term in self.terms)

    @property
    def scale_free(self) -> bool:  # type: ignore[override]
        return all(term.scale_free for term in self.terms)

    def has_known_volume(self, is_binned: bool) -> bool:
        """Only differences of one quantity, in free bins, add up to a normal prior."""
        quantities = [term.settings() | dict.fromkeys(("tau", "ends", "order")) for term in self.terms]
        same = eqx.tree_equal(*quantities)
        return is_binned and all(term.takes_differences for term in self.terms) and (is_traced(same) or bool(same))

    def log_precision(self, x: Float[Array, " cell"], rank: int) -> Float[Array, ""]:
        precision = self.hessian_at(x)
        # One matrix at a time, since batches of LAPACK calls can deadlock a CPU.
        seen = sequential_vmap(lambda one: jnp.linalg.eigh(one)[1])(constant(precision))[:, len(x) - rank :]
        return inverse_and_logdet(seen.T @ precision @ seen)[1]


class Unregularized(Regularizer):
    """What a model without a regularizer uses."""

    convex: ClassVar[bool] = True
    is_quadratic: ClassVar[bool] = True

    def penalty(self, f: Float[Array, " cell"]) -> Float[Array, ""]:
        return jnp.zeros(())

    def rank(self, size: int) -> int:
        return 0

    @property
    def unseen(self) -> int:
        return sys.maxsize
