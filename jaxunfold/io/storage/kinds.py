"""The format's kinds, and how each maps to a class. To rename a class or a field, change only its Python side here."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jaxunfold._core import Sparse
from jaxunfold.detector.area import EffectiveArea
from jaxunfold.detector.binning import Grid, Numbered, Stacked
from jaxunfold.detector.binning.holdout import Holdout
from jaxunfold.detector.binning.merged import MergedGrid
from jaxunfold.detector.binning.slices import Slices
from jaxunfold.detector.binning.tree import Nodes, TreeBinning
from jaxunfold.detector.counts import Counts
from jaxunfold.detector.generated import GeneratedPowerLaw
from jaxunfold.detector.outside import Outside, Shells
from jaxunfold.detector.response import Response
from jaxunfold.io.flux_points import FluxPoints
from jaxunfold.io.storage import builders
from jaxunfold.io.storage.average import PriorAverage
from jaxunfold.io.storage.missing import Answers, IncompleteLinearModel, IncompleteModel, RecordedFit
from jaxunfold.methods.reweight.basis import Basis
from jaxunfold.methods.reweight.result import Reweighting
from jaxunfold.methods.sample.posterior import Posterior
from jaxunfold.methods.scan.result import LCurve, Scan, TruthStudy
from jaxunfold.methods.unfold.bounds import StrictIntervals
from jaxunfold.methods.unfold.each import Unfoldings
from jaxunfold.methods.unfold.linear import Unfolding
from jaxunfold.methods.unfold.model import Affine, Design, LinearModel
from jaxunfold.methods.unfold.strict import StrictBounds
from jaxunfold.model import shapes
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.model.experiment import Experiment
from jaxunfold.model.likelihoods.gaussian import Gaussian
from jaxunfold.model.likelihoods.poisson import Poisson
from jaxunfold.model.model import Model
from jaxunfold.model.regularizers.base import Sum
from jaxunfold.model.regularizers.maxent import MaxEnt
from jaxunfold.model.regularizers.normal import LogNormal
from jaxunfold.model.regularizers.tikhonov import LogTikhonov, Tikhonov
from jaxunfold.model.spectra.bins import Bins
from jaxunfold.model.spectra.shaped import PlainShape, ShapedSplines
from jaxunfold.model.spectra.smooth import Species
from jaxunfold.model.spectra.splines import Splines
from jaxunfold.model.systematics import effects, variations
from jaxunfold.model.systematics.nuisances import Nuisance
from jaxunfold.model.systematics.priors import Free, FreeFactor, Normal, Uniform
from jaxunfold.model.systematics.systematic import Systematic
from jaxunfold.results import intervals
from jaxunfold.results.comparison import Comparison
from jaxunfold.results.estimate import Batch, Derived, Estimate
from jaxunfold.results.fit import Fit
from jaxunfold.results.goodness import Goodness
from jaxunfold.results.joining import Joined
from jaxunfold.results.linearisation import Linearisation, SharedModes
from jaxunfold.results.record import FittedNuisances, Labels, Record, Refolding
from jaxunfold.results.steps import Step
from jaxunfold.validation.quality import Quality
from jaxunfold.validation.report import Check, Validation
from jaxunfold.validation.study import Study

# The fields whose own fields are entries of their owner, with their classes.
PARTS: dict[str, type] = {
    "goodness": Goodness,
    "holdout": Holdout,
    "labels": Labels,
    "nodes": Nodes,
    "record": Record,
    "experiment": Experiment,
}


@dataclasses.dataclass(frozen=True)
class Kind:
    """One row of the format.

    Attributes:
        spelling: the entries, as "entry=attribute.path", or as one word if the two are the same.
        make: takes each entry by the last name of its path, but those of one of `PARTS` as that part. By default
            it is the class.
        read: for entries that are not simply at their paths, how to get them from an object.
        caches: the fields that `make` computes, which are not saved.
        rank: for a kind whose `make` refuses what `vmap` returns, the number of axes of the array in its first entry.
    """

    name: str
    cls: type
    spelling: str = ""
    make: Callable[..., object] | None = None
    read: Mapping[str, Callable[[Any], object]] = dataclasses.field(default_factory=dict)
    caches: str = ""
    rank: int | None = None

    @functools.cached_property
    def paths(self) -> dict[str, list[str]]:
        return {word.partition("=")[0]: word.rpartition("=")[2].split(".") for word in self.spelling.split()}

    def entries_of(self, obj: object) -> dict[str, object]:
        """Those that lie inside a field that is None are left out."""
        return {
            entry: self.read[entry](obj) if entry in self.read else functools.reduce(getattr, path, obj)
            for entry, path in self.paths.items()
            if len(path) == 1 or getattr(obj, path[0]) is not None
        }

    def arguments(self, entries: Mapping[str, object]) -> dict[str, object]:
        """What `make` takes. An entry that is left out has its argument's default."""
        arguments = {}
        parts: dict[str, dict[str, object]] = {}
        for entry, value in entries.items():
            path = self.paths[entry]
            if len(path) > 1 and path[0] in PARTS:
                parts.setdefault(path[0], {})[path[1]] = value
            else:
                arguments[path[-1]] = value
        return arguments | {name: PARTS[name](**fields) for name, fields in parts.items()}


def field_names(cls: object) -> list[str] | None:
    """Those of a dataclass or a named tuple."""
    if not isinstance(cls, type):
        return None
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields) if hasattr(cls, "_fields") else None


def is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "jaxunfold"


_BASIS = "breaks=basis.breaks degree=basis.degree log_x=basis.log_x"
_EXPERIMENT = "counts=experiment.measured off_counts=experiment.off_counts settings=experiment.fields"
_ESTIMATE = """
    values covariance bins covariance_kind title=labels.title quantity=labels.quantity unit=labels.unit
    per_width=labels.per_width assume=labels.assume nuisances=labels.nuisances facts=labels.facts
    converged=record.converged unmeasured=record.unmeasured at_zero=record.at_zero efficiency=record.efficiency
    refolding=record.refolding reco_bins=record.reco_bins fitted_nuisances=record.nuisances intervals=record.intervals
    linearisation=record.linearisation simulated=record.simulated modes=record.modes resolution=labels.resolution
    fixed_prior=labels.fixed_prior
"""
_FITTED = f"{_ESTIMATE} model {_EXPERIMENT} status objective"

_TABLE = [
    # The detector
    Kind("sparse matrix", Sparse, "entries=data rows columns shape", builders.sparse, rank=1),
    Kind("grid", Grid, "edges=axes labels units", lambda axes, **rest: Grid(*axes, **rest), rank=1),
    Kind(
        "slices", Slices, "outer inner labels units", lambda outer, inner, **rest: Slices(outer, inner, **rest), rank=1
    ),
    Kind("merged grid", MergedGrid, "grid groups", caches="first_cells", rank=1),
    Kind("numbered bins", Numbered, "size=bins names", lambda bins, names=None: Numbered(bins, names)),
    Kind(
        "stacked bins",
        Stacked,
        "names parts=binnings",
        lambda names, binnings: Stacked(dict(zip(names, binnings, strict=True))),
    ),
    Kind(
        "tree",
        TreeBinning,
        """feature=nodes.feature threshold=nodes.threshold children=nodes.children bin_of_node estimates bounds
        holdout_lots=holdout.lots holdout_threshold=holdout.threshold holdout_salt=holdout.salt
        holdout_uses_target=holdout.uses_target labels units target_unit""",
    ),
    Kind("counts", Counts, "counts variance left_out"),
    Kind(
        "response",
        Response,
        "matrix true_bins reco_bins simulated variance generated_variance outside fine exposures probabilities",
        builders.response,
        rank=2,
    ),
    Kind("outside", Outside, "columns anchors variance uncertainty names shells"),
    Kind("shells", Shells, "counts variance positions row species=part"),
    Kind("effective area", EffectiveArea, "values errors bins unit"),
    Kind("generated power law", GeneratedPowerLaw, "index energy_range events unit weights", builders.power_law),
    # The model
    Kind(
        "model",
        Model,
        "response regularizer spectrum likelihood background systematics hessian_free nuisances=sources.labels",
        builders.model,
        caches="backgrounds dataset_sizes padded_datasets",
        rank=2,
    ),
    Kind("off region", OffRegion, "counts alpha grouped", rank=1),
    Kind("poisson", Poisson),
    Kind("gaussian", Gaussian, "covariance", caches="precision"),
    Kind("tikhonov", Tikhonov, "tau ends order bias", caches="differences origin widths"),
    Kind("log tikhonov", LogTikhonov, "tau d reference ends order per_bin", caches="differences origin"),
    Kind("maximum entropy", MaxEnt, "alpha reference", caches="shares"),
    Kind("log-normal", LogNormal, "tau log_reference root floor description"),
    Kind("sum of penalties", Sum, "terms places factor", caches="spans seen"),
    Kind("free bins", Bins, "nonnegative", caches="bounded count"),
    Kind("splines", Splines, f"{_BASIS} log_f", caches="quadrature at_nodes control efficiency span bin_count"),
    Kind(
        "shaped splines",
        ShapedSplines,
        f"""shape initial=parameters.initial names=parameters.names bounds=parameters.bounds frozen=parameters.frozen
        exposure {_BASIS}""",
        builders.shaped_splines,
        read={"shape": lambda own: own.shape.function if isinstance(own.shape, PlainShape) else own.shape},
        caches="quadrature at_nodes in_cells widths control mean norm span",
    ),
    Kind(
        "species",
        Species,
        "names parts",
        lambda names, parts: Species(dict(zip(names, parts, strict=True))),
        caches="bin_counts",
    ),
    Kind(
        "linear model",
        LinearModel,
        """response likelihood background systematics nuisances=sources.labels assume bins=reported_bins design
        resolution""",
        builders.model,
        caches="backgrounds dataset_sizes padded_datasets regularizer spectrum hessian_free groups",
        rank=2,
    ),
    Kind(
        "design",
        Design,
        """in_true_bins in_counts in_bins folding bin_width_shift unmeasured one_count pilot least_variance held
        held_root bin_width_variance bin_width_spread efficiency simulated classes weights moved""",
    ),
    Kind("affine map", Affine, "mean modes"),
    Kind("exponential", shapes.Exponential, "pivot"),
    Kind("power law", shapes.PowerLaw, "pivot"),
    Kind("log parabola", shapes.LogParabola, "pivot"),
    Kind("cutoff power law", shapes.CutoffPowerLaw, "pivot"),
    Kind("broken power law", shapes.BrokenPowerLaw, "pivot width"),
    Kind(
        "systematic",
        Systematic,
        "names priors effect group profiled source modes",
        lambda names, priors, **rest: Systematic(names, priors, **rest),
    ),
    Kind("nuisance", Nuisance, "name source group"),
    Kind("normal prior", Normal, "mean sigma"),
    Kind("uniform prior", Uniform, "low high"),
    Kind("no prior", Free, "nominal"),
    Kind("free factor", FreeFactor, caches="nominal"),
    Kind("polynomial weights", effects.Polynomial, "coefficients nominal offset noise"),
    Kind(
        "weight function", effects.WeightFunction, "function arguments takes_number=scalar", caches="reco fingerprint"
    ),
    Kind("background rate", effects.BackgroundRate, "uncertainty nominal of"),
    Kind("background factor", effects.BackgroundFactor, "uncertainty nominal of"),
    Kind("varied response", variations.VariedResponse, "up down scale centre noise"),
    Kind("response shift", variations.ResponseShift, "odd even noise"),
    Kind("background shift", variations.BackgroundShift, "odd even noise"),
    Kind("varied backgrounds", variations.VariedBackgrounds, "up down scale centre noise"),
    Kind("background deviation", variations.BackgroundDeviation, "deviations noise"),
    # Results
    Kind("estimate", Estimate, _ESTIMATE),
    Kind(
        "fit",
        Fit,
        f"{_FITTED} params parameter_covariance answers",
        builders.fit,
        # Only the writer sees whether a model holds a user's code, and so needs answers.
        read={
            "linearisation": lambda fit: None if fit.covariance is None or fit.params.ndim > 1 else fit.linearisation,
            "answers": lambda fit: None,
        },
    ),
    Kind("unfolding", Unfolding, f"{_FITTED} offset_covariance"),
    Kind("unfoldings", Unfoldings, f"{_FITTED} offset_covariance designs backgrounds"),
    Kind(
        "posterior",
        Posterior,
        _ESTIMATE + "model names other_draws diverging r_hat ess nuisance_r_hat nuisance_ess method warmup mode",
    ),
    Kind("prior average", PriorAverage, _ESTIMATE + "model weights failures"),
    Kind("derived", Derived, _ESTIMATE + "parent step area_variance source"),
    Kind("flux points", FluxPoints, _ESTIMATE + "parent step area_variance source"),
    Kind("joined", Joined, _ESTIMATE + "parts shared_bias=between"),
    Kind("batch", Batch, "rows", Batch.of, caches="values covariance bins covariance_kind labels record"),
    Kind("step", Step, "matrix total_weights merges shift divisor"),
    Kind("refolding", Refolding, "counts expected variance goodness=goodness.numbers"),
    Kind("fitted nuisances", FittedNuisances, "values errors centres sigmas"),
    Kind(
        "linearisation",
        Linearisation,
        """sources slopes nuisance_covariance same_sign_shifts unresolved_shifts shift_noise
        gain smearing offset scatter shared""",
    ),
    Kind("shared modes", SharedModes, "origin shifts"),
    Kind(
        "reweighting",
        Reweighting,
        """weights columns names units signs seen basis theta inverse_gram modes shifts fitted_nuisances=nuisances
        nuisances=nuisance_labels goodness=goodness.numbers converged effective_share stray_share""",
    ),
    Kind("event basis", Basis, "quantiles scores reach centre decorrelation splines degree dtype"),
    Kind("answers", Answers, "levels ends nonnegative facts shape_params shape_covariance significance"),
    Kind("count intervals", intervals.CountIntervals, "centre gain growth one_count alpha"),
    Kind("empty-bin intervals", intervals.EmptyBinIntervals, "at_zero excess"),
    Kind("draw intervals", intervals.DrawIntervals, "draws"),
    Kind("mixture intervals", intervals.MixtureIntervals, "weights log_modes widths powers detection one_event"),
    Kind("strict intervals", StrictIntervals, "bounds factors"),
    Kind(
        "strict bounds",
        StrictBounds,
        "matrix counts report background dispersion extra_variance covariance shifts proportional runs widths",
    ),
    Kind("comparison", Comparison, "chi2 ndof p_value expected smeared"),
    Kind("scan", Scan, f"values=held_values model {_EXPERIMENT} names axes params=held_params status deviance penalty"),
    Kind("l-curve", LCurve, "x y curvature strengths corner"),
    Kind("truth study", TruthStudy, "chi2 bias coverage failures"),
    Kind("toy study", Study, "truth values errors intervals converged strengths bins levels method unmeasured"),
    Kind("validation", Validation, "checks studies quality response result"),
    Kind("check", Check, "name status finding"),
    Kind("response quality", Quality, "purity stability condition modes"),
]
BY_NAME = {kind.name: kind for kind in _TABLE}
BY_CLASS = {kind.cls: kind for kind in _TABLE} | {
    IncompleteModel: BY_NAME["model"],
    IncompleteLinearModel: BY_NAME["linear model"],
    RecordedFit: BY_NAME["fit"],
}
