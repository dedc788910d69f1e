"""The methods that toys can be run on, behind one interface."""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from jaxunfold._core import Array, ArrayLike, Bool, Float, InputError, UnfoldingWarning, as_numbers, in_bin_order, xp
from jaxunfold.detector import Binning, Counts, CountsLike, Response
from jaxunfold.methods.classic.direct import classic_model
from jaxunfold.methods.classic.iterative_bayes import bayes_experiment, checked_prior, floats_per_run, iterative_bayes
from jaxunfold.methods.classic.wiener import wiener_svd
from jaxunfold.methods.fit import ROUNDS, fit, fit_experiment
from jaxunfold.methods.minimum import solved
from jaxunfold.methods.scan.scan import scan, scan_each
from jaxunfold.methods.unfold.model import LinearModel
from jaxunfold.methods.unfold.unfold import STRICT, Unfolder, unfold, unfold_experiment
from jaxunfold.model import Experiment, Gaussian, Model
from jaxunfold.results import Ends, Estimate, Minima, bounded_interval
from jaxunfold.solver.batching import gather, lanes_for, map_batched
from jaxunfold.solver.newton import ROUGH_GOAL
from jaxunfold.validation.truths import folded_finely, refined

Shared = TypeVar("Shared")
Result = TypeVar("Result")
Levels: TypeAlias = tuple[float, ...]
# A user's method returns an `Estimate`, or values with their errors or covariance.
Method: TypeAlias = Callable[..., Estimate | tuple[ArrayLike, ArrayLike]]
Toys: TypeAlias = Float[Array, "toy reco"] | Counts
Options: TypeAlias = Mapping[str, object]

# Sets of lanes in each call: enough to pay for it, and few enough that a short study compiles the same program.
UNFOLDING_ROUNDS = 4


class Findings(NamedTuple):
    """What is kept of each toy."""

    values: Float[Array, "*toy bin"]
    errors: Float[Array, "*toy bin"]
    intervals: Float[Array, "*toy level end bin"]
    converged: Bool[Array, "*toy"]
    strengths: dict[str, Array]

    @classmethod
    def of(
        cls, values: Array, errors: Array, converged: Array | bool, interval: Callable[[float], Ends], levels: Levels
    ) -> Findings:
        intervals = xp.stack([xp.stack(interval(level), axis=-2) for level in levels], axis=-3)
        return cls(values, errors, intervals, xp.asarray(converged), {})

    @classmethod
    def of_estimate(cls, result: Estimate, levels: Levels) -> Findings:
        return cls.of(result.values, result.errors, result.converged, result.interval, levels)


class Analysis(abc.ABC):
    """A way from counts to a spectrum. `model`, where there is one, leads back from a spectrum to counts."""

    name: str
    model: Model | None = None
    # Gives the same analysis with another background and other systematics, which it takes by name.
    remade: Callable[[Options], Analysis]

    @abc.abstractmethod
    def one(self, counts: CountsLike, off: Array | None = None) -> Estimate:
        """The result for these counts, and for these off counts if they are given."""

    def each(self, counts: Toys, off: Array | None, levels: Levels, size: int) -> Findings:
        """The findings in `size` bins for each row of `counts`; a toy that the method refuses counts as failed."""
        nothing = np.full(size, np.nan)
        failed = Findings(nothing, nothing, np.full((len(levels), 2, size), np.nan), np.asarray(False), {})
        refusals = []

        def findings(toy: int) -> Findings:
            try:
                with quietly():
                    result = self.one(counts[toy], None if off is None else off[toy])
            except (InputError, ArithmeticError, np.linalg.LinAlgError) as error:
                refusals.append(error)
                return failed
            if result.values.shape != (size,):
                raise InputError(f"the method gives values of shape {result.values.shape}, for {size} true bins")
            return Findings.of_estimate(result, levels)

        rows = ((toy, jax.tree.map(lambda leaf: np.asarray(leaf)[None], findings(toy))) for toy in range(len(counts)))
        found = gather(rows, len(counts), "toys")
        if len(refusals) == len(counts) > 1:
            raise refusals[0]
        return found

    @property
    def bins(self) -> Binning | None:
        """The bins of its results, if they are known."""
        return None if self.model is None else self.model.bins

    def fold(self, truth: Float[Array, " true"]) -> Float[Array, " reco"]:
        """The mean counts of a spectrum in the response's true bins."""
        if self.model is None:
            raise InputError("a function has no response to fold the truth with: pass the expected counts")
        return self.model.fold(truth)

    def in_true_bins(self, result: Estimate) -> Float[Array, " true"]:
        """One of its results, in the response's true bins."""
        return result.values

    def numbers_per_toy(self, reco: int, true: int) -> int:
        """Roughly how many numbers `each` keeps for one toy."""
        return 4 * reco + 12 * true


class Fitting(Analysis):
    model: Model

    def __init__(self, model: Model):
        self.model = model
        self.name = "a fit with " + ("no regularizer" if model.regularizer is None else model.regularizer.describe())

    def one(self, counts: CountsLike, off: Array | None = None) -> Estimate:
        return fit(self.model.with_off_counts(off), counts)

    def each(self, counts: Toys, off: Array | None, levels: Levels, size: int) -> Findings:
        model = self.model
        experiments = Experiment.stacked(model, counts, off)
        mapped = functools.partial(map_batched, lanes=lanes_for(model.floats_per_fit), rounds=ROUNDS, progress="toys")
        if model.is_linear:
            return mapped(_findings_of(fit_experiment, levels), model.bare, experiments)
        minima = mapped(_minimum, model.bare, experiments)._replace(experiment=experiments)
        interval = functools.partial(bounded_interval, model, minima)
        return Findings.of(minima.values, minima.errors, minima.converged, interval, levels)


class Scanning(Analysis):
    model: Model

    def __init__(self, model: Model, grid: Mapping[str, ArrayLike], criterion: str | None):
        self.model = model
        self.criterion = criterion
        self.grid = dict(grid)
        self.name = f"a fit with {', '.join(grid)} chosen by {criterion or 'the default criterion'}"

    def one(self, counts: CountsLike, off: Array | None = None) -> Estimate:
        model = self.model.with_off_counts(off)
        return scan(model, counts, progress=True, checkpoint=None, **self.grid).best(self.criterion)

    def each(self, counts: Toys, off: Array | None, levels: Levels, size: int) -> Findings:
        best = scan_each(self.model, counts, off_counts=off, **self.grid).best(self.criterion)
        return Findings.of_estimate(best, levels)._replace(strengths=best.experiment.fields)

    def numbers_per_toy(self, reco: int, true: int) -> int:
        return 8 * reco + 4 * true * (true + math.prod(map(np.size, self.grid.values())))


class Default(Analysis):
    """`unfold`."""

    model: LinearModel

    def __init__(self, unfolder: Unfolder):
        self.unfolder = unfolder
        self.model = unfolder.model
        self.name = "unfold" + f' with assume="{self.model.assume}"' * (self.model.assume != "resolved")
        self.name += ", its prior fixed on prior_counts" * (unfolder.plan.expected is not None)

    def one(self, counts: CountsLike, off: Array | None = None) -> Estimate:
        return self.unfolder(counts, off)

    def each(self, counts: Toys, off: Array | None, levels: Levels, size: int) -> Findings:
        if self.model.assume in STRICT:
            return super().each(counts, off, levels, size)
        experiments = Experiment.stacked(self.model, counts, off)
        lanes = lanes_for(self.unfolder.floats_per_toy)
        findings = _findings_of(unfold_experiment, levels)
        return map_batched(
            findings, self.unfolder.plan, experiments, lanes=lanes, rounds=UNFOLDING_ROUNDS, progress="toys"
        )

    def fold(self, truth: Float[Array, " true"]) -> Float[Array, " reco"]:
        """`unfold` sees inside the bins, where the simulated shape would give the truth a step at each edge."""
        return folded_finely(self.model, refined(self.model.response, truth))[1]

    def in_true_bins(self, result: Estimate) -> Float[Array, " true"]:
        """The pilot, since the noise of the values would pass for structure finer than the resolution."""
        return self.unfolder.linear(result.counts).model.design.in_true_bins.mean


class OnResponse(Analysis):
    """`function(response, counts, **options)`."""

    model: Model

    def __init__(self, response: Response, function: Method, options: Options):
        parts = {name: options[name] for name in ("background", "systematics", "likelihood") if name in options}
        if function is wiener_svd and "covariance" in options:
            parts["likelihood"] = _bound_call(Gaussian, options["covariance"])
        self.model = _bound_call(Model, response, **parts)
        self.function = function
        # The model's are filled from their events, and reduced to their modes, once for all toys.
        self.options = {**options, **({"systematics": self.model.systematics} if "systematics" in options else {})}
        self.name = getattr(function, "__name__", type(function).__name__)

    def one(self, counts: CountsLike, off: Array | None = None) -> Estimate:
        redrawn = {} if off is None else {"background": self.model.with_off_counts(off).background}
        return _as_estimate(self.function(self.model.response, counts, **self.options | redrawn))


class IterativeBayes(OnResponse):
    def each(self, counts: Toys, off: Array | None, levels: Levels, size: int) -> Findings:
        model = self.model
        call = inspect.signature(iterative_bayes).bind(model.response, counts, **self.options)
        call.apply_defaults()
        iterations = call.arguments["iterations"]
        classic = classic_model(model.response, model.background, model.systematics)
        shared = (classic.bare, checked_prior(model, iterations, call.arguments["prior"]))
        lanes = lanes_for(floats_per_run(model.response, iterations))
        experiments = Experiment.stacked(model, counts, off)
        return map_batched(
            _findings_of(bayes_experiment(iterations), levels), shared, experiments, lanes=lanes, progress="toys"
        )


class Function(Analysis):
    def __init__(self, function: Method, options: Options):
        self.function = function
        self.options = options
        self.name = getattr(function, "__name__", type(function).__name__)

    def one(self, counts: CountsLike, off: Array | None = None) -> Estimate:
        return _as_estimate(self.function(counts, **self.options))


def as_analysis(
    method: Model | Response | Method,
    using: Method | None,
    grid: Mapping[str, ArrayLike] | None,
    criterion: str | None,
    options: Options,
) -> Analysis:
    def remade(parts: Options) -> Analysis:
        if not isinstance(method, Model):
            return _analysis(method, using, grid, criterion, {**options, **parts})
        return _analysis(method.with_inputs(**parts), using, grid, criterion, options)  # type: ignore[arg-type]

    analysis = _analysis(method, using, grid, criterion, options)
    analysis.remade = remade
    return analysis


def _analysis(
    method: Model | Response | Method,
    using: Method | None,
    grid: Mapping[str, ArrayLike] | None,
    criterion: str | None,
    options: Options,
) -> Analysis:
    if (grid or criterion) and not (grid and isinstance(method, Model)):
        raise InputError("choosing the strength in each toy needs a Model and a grid, such as {'tau': taus}")
    if isinstance(method, Response):
        if using is None or using is unfold:
            return Default(_bound_call(Unfolder, method, **options))
        return (IterativeBayes if using is iterative_bayes else OnResponse)(method, using, options)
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


def _bound_call(function: Callable[..., Result], *arguments: object, **options: object) -> Result:
    """Calls with a user's options, whose types `function` checks."""
    for name in options.keys() - inspect.signature(function).parameters.keys():
        raise InputError(f"neither toys nor the method takes an argument {name!r}")
    return function(*arguments, **options)


@functools.cache
def _findings_of(
    method: Callable[[Shared, Experiment], Estimate], levels: Levels
) -> Callable[[Shared, Experiment], Findings]:
    """For a method that runs in compiled code."""
    return lambda shared, experiment: Findings.of_estimate(method(shared, experiment), levels)


def _minimum(model: Model, experiment: Experiment) -> Minima:
    """Without its experiment. The compiler drops the rest of the fit."""
    return solved(experiment.problem(model), ROUGH_GOAL).minima


def _as_estimate(result: Estimate | tuple[ArrayLike, ArrayLike]) -> Estimate:
    if isinstance(result, Estimate):
        return result
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError("the method must return an Estimate, (values, errors) or (values, covariance)")
    values, spread = (as_numbers("the result", in_bin_order("the result", part)) for part in result)
    if spread.shape not in (values.shape, values.shape * 2):
        raise InputError(f"the method gives values of shape {values.shape} and errors of shape {spread.shape}")
    return Estimate(values, np.diag(spread**2) if spread.ndim == 1 else spread, None, "given")
