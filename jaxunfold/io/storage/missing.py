"""What stands in, after loading, for a user's own code, and for the models and fits that need it."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, NoReturn, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, ArrayLike, Bool, Float, InputError, Pytree, replace
from jaxunfold.detector import Binning
from jaxunfold.methods.unfold.model import Design
from jaxunfold.model import Model
from jaxunfold.results import LIMIT_LEVEL, ONE_SIGMA, Ends, Estimate, Fit, sigmas

# The levels that are commonly quoted. A limit at any other needs a new fit.
LEVELS = (ONE_SIGMA, 0.68, 0.9, 0.95, 0.9545, 0.99)


class MissingError(InputError, AttributeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"this needs your own {name!r}, and a saved file holds no code: "
            f"give it back with load(path, own={{{name!r}: ...}})"
        )


class Missing(Pytree):
    """A user's function or object, or a part that cannot be built without one. Its numbers are attributes.

    Attributes:
        needed_name: the name of the user's code.
        stored_kind: "own", or the kind of the part.
        stored_base: for a subclass of a class that has a kind, the object without the subclass's fields.
    """

    needed_name: str = eqx.field(static=True)
    stored_fields: dict[str, object]
    stored_kind: str = eqx.field(static=True, default="own")
    stored_base: object = None

    def __repr__(self) -> str:
        return f"<missing {self.needed_name}>"

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise MissingError(self.needed_name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "stored_", "needed_")):
            raise AttributeError(name)
        fields = getattr(self.stored_base, "__dict__", {}) | self.stored_fields
        if name not in fields:
            raise MissingError(self.needed_name)
        return fields[name]

    def describe(self) -> str:
        """As a regularizer is printed."""
        fields = self.stored_fields.items()
        numbers = [
            f"{name} = {value:.4g}" for name, value in fields if jnp.isscalar(value) and eqx.is_array_like(value)
        ]
        return f"{self.needed_name}({', '.join(numbers)})"


class IncompleteModel(Model):
    """A model's arguments, some of which are `Missing`, as is all that the constructor would make of them."""

    @property
    def title(self) -> str:
        return "Model"

    @property
    def lack(self) -> MissingError:
        return MissingError(self.sources.needed_name)  # type: ignore[attr-defined]

    @property
    def bare(self) -> NoReturn:
        raise self.lack

    def summary(self) -> dict[str, str]:
        return {
            "bins": "{} reco, {} true".format(*self.response.shape),
            "regularizer": "none" if self.regularizer is None else self.regularizer.describe(),
            "incomplete": str(self.lack),
        }


class IncompleteLinearModel(IncompleteModel):
    """Likewise, for the model of `unfold`."""

    reported_bins: Binning
    assume: str = eqx.field(static=True)
    design: Design


class Answers(NamedTuple):
    """What a fit asks of its model on request, recorded in case the model's code is missing.

    Attributes:
        ends: of the intervals at `levels`.
        nonnegative: whether intervals are cut at zero.
        facts: the fit's own lines of its summary.
    """

    levels: tuple[float, ...] = ()
    ends: Float[Array, "level 2 ... bin"] | None = None
    nonnegative: bool = True
    facts: tuple[tuple[str, str], ...] = ()
    shape_params: Float[Array, "... shape"] | None = None
    shape_covariance: Float[Array, "... shape shape"] | None = None
    significance: Float[Array, "... bin"] | None = None

    @classmethod
    def of(cls, fit: Fit) -> Answers:
        if isinstance(fit, RecordedFit):
            return fit.answers
        facts = fit.facts() if fit.values.ndim == 1 else {}
        answers = cls(nonnegative=fit.model.spectrum.nonnegative_values, facts=tuple(facts.items()))
        if fit.covariance is not None:
            answers = answers._replace(
                levels=LEVELS, ends=np.array([fit.interval(level) for level in LEVELS]), significance=fit.significance
            )
        with contextlib.suppress(InputError):  # most fits have no shape
            answers = answers._replace(shape_params=fit.shape_params, shape_covariance=fit.shape_covariance)
        return answers


class RecordedFit(Fit):
    """The fit of an `IncompleteModel`."""

    model: IncompleteModel = eqx.field(kw_only=True)
    answers: Answers

    @property
    def title(self) -> str:
        return "Fit"

    def _rows(self, key: ArrayLike) -> Self:
        found = Estimate._rows(replace(self, answers=self.answers._replace(ends=None, facts=())), key)
        ends = None if self.answers.ends is None else np.take(self.answers.ends, key, axis=2)  # type: ignore[arg-type]
        return replace(found, answers=found.answers._replace(ends=ends))  # type: ignore[return-value, attr-defined]

    def facts(self) -> dict[str, str]:
        return dict(self.answers.facts)

    def interval(self, level: float = ONE_SIGMA) -> Ends:
        answers = self.answers
        low, high = Estimate.interval(self, level)
        ends = self._recorded(answers.ends)
        if level in answers.levels:
            low, high = ends[answers.levels.index(level)]
            return low, high
        if not np.allclose(
            ends[-1, 1], self.values + sigmas(answers.levels[-1]) * self.errors, 1e-9, 0, equal_nan=True
        ):
            raise self.model.lack  # Some upper end is from the profile likelihood.
        return np.maximum(low, 0.0) if answers.nonnegative else low, high

    @property
    def significance(self) -> Float[Array, "... bin"]:
        return super(Fit, self).significance if self.answers.significance is None else self.answers.significance

    @property
    def is_limit(self) -> Bool[Array, "... bin"]:
        low, high = self.interval(LIMIT_LEVEL)
        return (low == 0) & (self.errors > 0) & (high < np.inf)

    @property
    def shape_params(self) -> Float[Array, "... shape"]:
        return self._recorded(self.answers.shape_params)

    @property
    def shape_covariance(self) -> Float[Array, "... shape shape"]:
        return self._recorded(self.answers.shape_covariance)

    @property
    def _shape(self) -> NoReturn:
        raise self.model.lack

    def curve(self, x: ArrayLike) -> NoReturn:
        raise self.model.lack

    def _recorded(self, answer: Array | None) -> Array:
        if answer is None:
            raise self.model.lack
        return answer
