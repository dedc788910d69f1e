"""The methods that toys can be run on, behind one interface."""

import abc
import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, replace
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError, UnfoldingWarning
from jaxunfold.methods.classic.iterative_bayes import iterative_bayes, iterative_bayes_each
from jaxunfold.methods.classic.wiener import wiener_svd
from jaxunfold.methods.fit import fit, fit_each
from jaxunfold.methods.scan.scan import scan, scan_each
from jaxunfold.methods.unfold.unfold import unfold, unfold_each
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.model.likelihoods import Gaussian
from jaxunfold.model.model import Model
from jaxunfold.results.estimate import Estimate

Levels = tuple[float, ...]


class Findings(NamedTuple):
    """What is kept of each toy; `intervals` ends in the axes [level, end, bin]."""

    values: Array
    errors: Array
    intervals: Array
    converged: Array
    strengths: dict[str, Array]

    @classmethod
    def of(cls, result: Any, levels: Levels) -> "Findings":
        intervals = np.stack([np.stack(result.interval(level), axis=-2) for level in levels], axis=-3)
        return cls(result.values, result.errors, intervals, np.asarray(getattr(result, "converged", True)), {})


class Analysis(abc.ABC):
    """A way from counts to a spectrum. `model`, where there is one, leads back from a spectrum to counts."""

    name: str
    model: Any = None

    @abc.abstractmethod
    def one(self, counts: Any, off: Array | None = None) -> Estimate:
        """The result for these counts, and for these off counts if they are given."""

    def each(self, counts: Array, off: Array | None, levels: Levels, size: int) -> Findings:
        """The outcome of each row of `counts`; a toy that the method refuses counts as failed."""
        nothing = np.full(size, np.nan)
        failed = Findings(nothing, nothing, np.full((len(levels), 2, size), np.nan), np.asarray(False), {})
        outcomes, refusals = [], []
        for toy, row in enumerate(counts):
            try:
                with quietly():
                    result = self.one(row, None if off is None else off[toy])
            except (InputError, ArithmeticError, np.linalg.LinAlgError) as error:
                refusals.append(error)
                outcomes.append(failed)
                continue
            if result.values.shape != (size,):
                raise InputError(f"the method gives values of shape {result.values.shape}, for {size} true bins")
            outcomes.append(Findings.of(result, levels))
        if len(refusals) == len(counts) > 1:
            raise refusals[0]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *outcomes)

    def numbers_per_toy(self, reco: int, true: int) -> int:
        """Roughly how many numbers `each` holds for one toy."""
        return 4 * (reco + true * true)


class Fitting(Analysis):
    def __init__(self, model: Model):
        self.model = model
        self.name = "a fit with " + ("no regularizer" if model.regularizer is None else model.regularizer.describe())

    def one(self, counts: Any, off: Array | None = None) -> Estimate:
        return fit(_with_off(self.model, off), counts)

    def each(self, counts: Array, off: Array | None, levels: Levels, size: int) -> Findings:
        return Findings.of(fit_each(self.model, counts, off_counts=off), levels)


class Scanning(Analysis):
    def __init__(self, model: Model, grid: Mapping[str, ArrayLike], criterion: str | None):
        self.model, self.criterion = model, criterion
        self.grid: dict[str, Any] = dict(grid)
        self.name = f"a fit with {', '.join(grid)} chosen by {criterion or 'the default criterion'}"

    def one(self, counts: Any, off: Array | None = None) -> Estimate:
        return scan(_with_off(self.model, off), counts, **self.grid).best(self.criterion)

    def each(self, counts: Array, off: Array | None, levels: Levels, size: int) -> Findings:
        best = scan_each(self.model, counts, off_counts=off, **self.grid).best(self.criterion)
        return Findings.of(best, levels)._replace(strengths=best.trial.fields)

    def numbers_per_toy(self, reco: int, true: int) -> int:
        return super().numbers_per_toy(reco, true) + 4 * true * math.prod(map(np.size, self.grid.values()))


class OnResponse(Analysis):
    """`function(response, counts, **options)`, batched where it is one of ours."""

    def __init__(self, response: Response, function: Callable[..., Any], options: dict[str, Any]):
        parts = {name: options[name] for name in ("background", "systematics", "likelihood") if name in options}
        if function is wiener_svd and "covariance" in options:
            parts["likelihood"] = Gaussian(options["covariance"])
        if options.get("bins") is not None:
            raise InputError("toys report on the response's true bins: pass response.rebin(bins), not bins")
        self.model, self.function, self.options = Model(response, **parts), function, options
        self.name = getattr(function, "__name__", type(function).__name__)

    def one(self, counts: Any, off: Array | None = None) -> Estimate:
        return _as_estimate(self.function(self.model.response, counts, **self._options(off)))

    def each(self, counts: Array, off: Array | None, levels: Levels, size: int) -> Findings:
        response = self.model.response
        if self.function is iterative_bayes:
            return Findings.of(iterative_bayes_each(response, counts, **self._options(off)), levels)
        if self.function is unfold:
            return Findings.of(unfold_each(response, counts, off_counts=off, **self.options), levels)
        return super().each(counts, off, levels, size)

    def numbers_per_toy(self, reco: int, true: int) -> int:
        stored = self.options.get("iterations", 4) if self.function is iterative_bayes else 4
        return (6 + stored) * true * (reco + true)

    def _options(self, off: Array | None) -> dict[str, Any]:
        return self.options if off is None else self.options | {"background": _with_off(self.model, off).background}


class Function(Analysis):
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]):
        self.function, self.options = function, options
        self.name = getattr(function, "__name__", type(function).__name__)

    def one(self, counts: Any, off: Array | None = None) -> Estimate:
        return _as_estimate(self.function(counts, **self.options))


def as_analysis(
    method: Any,
    using: Callable[..., Any] | None,
    grid: Mapping[str, ArrayLike] | None,
    criterion: str | None,
    options: dict[str, Any],
) -> Analysis:
    if (grid or criterion) and not (grid and isinstance(method, Model)):
        raise InputError("choosing the strength in each toy needs a Model and a grid, such as {'tau': taus}")
    if isinstance(method, Response):
        return OnResponse(method, using or unfold, options)
    if using is not None:
        raise InputError("using needs a Response as the method")
    if isinstance(method, Model):
        if options:
            raise InputError(f"a Model holds its own settings, and cannot take {', '.join(options)}")
        if method.hessian_free:
            raise InputError("toys need each bin's error, which a model too large for a Hessian does not give")
        return Scanning(method, grid, criterion) if grid else Fitting(method)
    if not callable(method):
        raise InputError(f"method must be a Model, a Response or a function, but is a {type(method).__name__}")
    return Function(method, options)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For results whose status is read and reported instead."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnfoldingWarning)
        yield


def _with_off(model: Model, off: Array | None) -> Model:
    if off is None or not isinstance(model.background, OffRegion):
        return model
    return replace(model, background=replace(model.background, counts=off))


def _as_estimate(result: Any) -> Estimate:
    if isinstance(result, Estimate):
        return result
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError("the method must return an Estimate, (values, errors) or (values, covariance)")
    values, spread = (np.asarray(part, float) for part in result)
    if spread.shape not in (values.shape, values.shape * 2):
        raise InputError(f"the method gives values of shape {values.shape} and errors of shape {spread.shape}")
    return Estimate(values, np.diag(spread**2) if spread.ndim == 1 else spread, None, "given")
