"""Rewrites a document of format version 1, which named the classes and fields of jaxunfold 0.1, to version 2."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace as Fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, Float, InputError, add_diagonal, compiled, diagonal, replace, symmetric_power, weigh
from jaxunfold.detector import Counts
from jaxunfold.io.storage.documents import Node, mapping
from jaxunfold.io.storage.missing import IncompleteModel
from jaxunfold.model import Experiment, GaussianMisfit, Model, Observed, PoissonMisfit, deviance_moments
from jaxunfold.results import Derivation, Labels, Propagation, Record, mapped_record, propagated, to_values
from jaxunfold.results.laplace import laplace

# The classes that need only a kind's name. Their fields are its entries, except for those that are renamed with
# "field=entry", or dropped with "field=".
RENAMED = {
    "Sparse": ("sparse matrix", "data=entries"),
    "Grid": ("grid", "axes=edges"),
    "MergedGrid": ("merged grid", "first_cells="),
    "Numbered": ("numbered bins", "bins=size"),
    "Stacked": ("stacked bins", "binnings=parts"),
    "Measured": ("counts", ""),
    "Response": ("response", ""),
    "Outside": ("outside", ""),
    "EffectiveArea": ("effective area", ""),
    "Poisson": ("poisson", ""),
    "Gaussian": ("gaussian", "precision="),
    "Tikhonov": ("tikhonov", "differences= origin= widths="),
    "LogTikhonov": ("log tikhonov", "differences= origin="),
    "MaxEnt": ("maximum entropy", "shares="),
    "LogGaussian": ("log-normal", "precision="),
    "Bins": ("free bins", "bounded= count="),
    "Species": ("species", "bin_counts="),
    "Exponential": ("exponential", ""),
    "PowerLaw": ("power law", ""),
    "LogParabola": ("log parabola", ""),
    "Systematic": ("systematic", ""),
    "Normal": ("normal prior", ""),
    "Uniform": ("uniform prior", ""),
    "Polynomial": ("polynomial weights", ""),
    "WeightFunction": ("weight function", "scalar=takes_number"),
    "Morph": ("varied response", ""),
    "Estimate": ("estimate", ""),
    "Step": ("step", ""),
    "Comparison": ("comparison", ""),
    "LCurve": ("l-curve", ""),
    "TruthStudy": ("truth study", ""),
    "Study": ("toy study", ""),
    "Validation": ("validation", ""),
    "Check": ("check", ""),
    "Quality": ("response quality", ""),
}
# These were only ever inside another class, whose rule reads their fields.
INNER = ("Nodes", "Holdout", "Basis", "Trial", "Average", "Mixture")
# A model makes these anew.
CACHES = ("Differences", "Quadrature")
# The built-in examples, which come back as their numbers.
EXAMPLES = ("Events", "Muons", "MuonCapture")
STATISTICAL_NAMES = ("statistical", "statistics", "counts")


def migrated(document: Node, build: Callable[[Node], Any]) -> Node:
    """`build` makes objects of the nodes of models and parents, from which version 2 has some more entries."""
    return _Migration(build).node(document)


class _Migration:
    def __init__(self, build: Callable[[Node], Any]):
        self.build = build
        self.rules: dict[str, Callable[[Fields], Node]] = {
            "TreeBinning": _tree,
            "OffRegion": lambda old: _node("off region", **vars(old), grouped=False),
            "Splines": lambda old: _node("splines", **_basis(old.basis), log_f=old.log_f),
            "ShapedSplines": lambda old: _node(
                "shaped splines", shape=old.shape, initial=old.initial, **_basis(old.basis)
            ),
            "PlainShape": lambda old: old.function,
            "BackgroundScale": lambda old: _node(
                "background rate", **vars(old), nominal=np.zeros(old.uncertainty.shape[:-1]), of=None
            ),
            "Model": _model,
            "Scan": _scan,
            "Fit": self._fit,
            "Posterior": self._posterior,
            "Unfolding": self._unfolding,
            "DirectEstimate": self._direct,
            "Derived": self._derived,
        }

    def node(self, old: Node) -> Node:
        match old:
            case {"tuple": list(items)}:
                return list(map(self.node, items))
            case {"list": list(items)}:
                return _node("list", items=list(map(self.node, items)))
            case {"dict": list(values), "keys": list(keys)}:
                return _node("mapping", keys=list(map(self.node, keys)), values=list(map(self.node, values)))
            case {"own": name, "fields": fields}:
                return _node("own", name=name, base=None, fields=self._each(fields))
            case {"result": {"class": name, "fields": fields}, "answers": answers}:
                return self._instance(name, fields, self.build(self.node(answers)))
            case {"class": name, "fields": fields}:
                return self._instance(name, fields, {})
            case {"function": name}:
                raise InputError(f"this jaxunfold has no {name!r}")
            case dict() | list():
                raise InputError("its description is damaged")
        return old

    def _each(self, fields: dict[str, Node]) -> dict[str, Node]:
        return {name: self.node(value) for name, value in fields.items()}

    def _instance(self, name: str, stored: dict[str, Node], answers: dict[str, object]) -> Node:
        if name in CACHES:
            return None
        if name not in (*RENAMED, *self.rules, *INNER, *EXAMPLES):
            raise InputError(f"this jaxunfold has no {name!r}: make it anew from its model")
        fields = self._each(stored)
        if name in EXAMPLES:
            return _node("own", name=name, base=None, fields=fields)
        if name in RENAMED:
            kind, changes = RENAMED[name]
            entries = dict(change.split("=") for change in changes.split())
            return _node(
                kind, **{entry: value for field, value in fields.items() if (entry := entries.get(field, field))}
            )
        if name == "Fit":
            fields |= {"answers": answers, "stored_spectrum": stored["model"]["fields"]["spectrum"]}
        return Fields(**fields) if name in INNER else self.rules[name](Fields(**fields))

    def _estimate(self, old: Fields, model: Node, standard: Array | None, errors: Array | None) -> dict[str, Node]:
        """What all results of a model have. `standard` and `errors` are of its nuisances, in their priors' widths."""
        response = self.build(model["response"])
        efficiency = response.matrix.sum(axis=len(response.matrix.shape) - 2)
        entries = {
            **_basics(old),
            "model": model,
            "nuisances": model["nuisances"],
            "reco_bins": model["response"]["reco_bins"],
            "efficiency": efficiency,
            "unmeasured": efficiency == 0,
        }
        if model["nuisances"] and standard is not None:
            centres, widths, sigmas = _priors(model)
            errors = None if errors is None else errors * widths
            entries["fitted_nuisances"] = _node(
                "fitted nuisances", values=centres + widths * standard, errors=errors, centres=centres, sigmas=sigmas
            )
        return entries

    def _fit(self, old: Fields) -> Node:
        size = old.params.shape[-1] - len(old.model["nuisances"])
        covariance = old.parameter_covariance
        errors = None if covariance is None else diagonal(covariance)[..., size:] ** 0.5
        entries = self._estimate(old, old.model, old.params[..., size:], errors)
        bounded = old.stored_spectrum["fields"].get("bounded")
        at_zero = (old.values <= 0) & ~entries["unmeasured"] & (bounded is True)
        node = _node(
            "fit",
            **entries,
            **_experiment(old.trial),
            converged=old.status == 0,
            at_zero=at_zero,
            refolding=_refolding(old.trial.measured["counts"], old, old.model),
            params=old.params,
            parameter_covariance=covariance,
            status=old.status,
            objective=old.objective,
        )
        fit = self.build(node)
        if isinstance(fit.model, IncompleteModel):
            return node | _recorded(old)
        if covariance is None or old.params.ndim > 1:
            return node
        share = np.divide(old.effective_counts, old.expected, out=np.ones(len(old.expected)), where=old.expected > 0)
        smearing, offset, scatter, shifts, sources = _linearise(
            fit.model.as_given.bare, fit.experiment, old.params, covariance, share
        )
        own = diagonal(old.covariance)
        scatter = add_diagonal(scatter, np.where(at_zero | np.isinf(own), own, 0.0))
        return node | {"linearisation": _linearisation(smearing, offset, scatter, shifts, sources)}

    def _posterior(self, old: Fields) -> Node:
        draws = old.other_draws[..., : len(old.model["nuisances"])]
        centres, widths, _ = _priors(old.model)
        means = draws.mean(axis=(0, 1))
        entries = self._estimate(old, old.model, (means - centres) / widths, draws.std(axis=(0, 1)) / widths)
        model = self.build(old.model)
        expected = np.nan * old.counts if isinstance(model, IncompleteModel) else model.fold(old.values, means)
        for name in ("names", "other_draws", "diverging", "r_hat", "ess", "nuisance_r_hat", "nuisance_ess"):
            entries[name] = getattr(old, name)
        node = _node(
            "posterior",
            **entries,
            refolding=_untested_refolding(old.counts, expected, _variance(old.model, expected)),
            intervals=_node("draw intervals", draws=old.draws),
            method=old.method,
            warmup=old.warmup,
        )
        return node | {"converged": not self.build(node).problems()}

    def _unfolding(self, old: Fields) -> Node:
        average = old.average
        counts = old.measured["counts"]
        errors = diagonal(average.nuisance_covariance) ** 0.5
        entries = self._estimate(old, old.model, average.standard_nuisances, errors)
        efficiency = self.build(old.response).efficiency
        unmeasured = efficiency == 0
        sources = {"choice of prior": average.prior_covariance}
        if average.width_shift is not None:
            sources["bin width"] = average.width_shift[..., None] * average.width_shift[..., None, :]
        if average.simulation_covariance is not None:
            sources["simulation"] = average.simulation_covariance
        priors = average.weights.shape[-1]
        converged = (2 * average.failures <= priors) & np.isfinite(diagonal(old.covariance)).all(axis=-1)
        is_empty = ~counts.any(axis=-1, keepdims=True) & (old.model["likelihood"]["kind"] == "poisson")
        facts = [["status", "converged" if converged.all() else "FAILED"], ["priors", f"{priors}, averaged"]]
        if np.any(left_out := old.measured["left_out"]):
            facts.append(["left out", f"{np.sum(left_out):.6g} measured events outside the reco bins"])
        return _node(
            "prior average",
            **entries | {"efficiency": efficiency, "unmeasured": unmeasured},
            title="Unfolding",
            facts=facts,
            converged=converged,
            at_zero=(average.significance < 1)[..., None] & ~unmeasured,
            refolding=_refolding(counts, average, old.model),
            linearisation=_linearisation(
                average.smearing, average.smearing_offset, average.scatter, average.nuisance_shifts, sources
            ),
            intervals=_node(
                "mixture intervals",
                **vars(average.mixture),
                detection=average.significance,
                one_event=is_empty / np.where(unmeasured, np.inf, efficiency),
            ),
            weights=average.weights,
            failures=average.failures,
        )

    def _direct(self, old: Fields) -> Node:
        matrix = self.build(old.response).matrix
        sources = dict(zip(old.sources, old.source_covariances, strict=True))
        is_matrix = old.count_covariance.ndim > old.expected.ndim
        variance = diagonal(old.count_covariance) if is_matrix else old.count_covariance
        return _node(
            "estimate",
            **_basics(old),
            title=old.method[:1].upper() + old.method[1:],
            facts=[["errors", "leave out the method's bias"]],
            converged=np.isfinite(old.values).all(axis=-1),
            unmeasured=diagonal(old.covariance) == np.inf,
            at_zero=old.at_zero,
            efficiency=matrix.sum(axis=len(matrix.shape) - 2),
            refolding=_untested_refolding(old.counts, old.expected, variance),
            reco_bins=old.response["reco_bins"],
            linearisation=_linearisation(old.smearing, old.smearing_offset, old.covariance, None, sources),
            intervals=_node("empty-bin intervals", at_zero=old.at_zero),
        )

    def _derived(self, old: Fields) -> Node:
        parent = self.build(old.parent)
        step = self.build(old.step)
        record = Record(parent.record.converged)
        if step.matrix.data.ndim == 1:  # What `vmap` returned has a stack of steps.
            record = mapped_record(parent, Derivation(step, None, Labels()), old.covariance)
        draws = record.intervals and _node("draw intervals", **vars(record.intervals))
        shared = old.parent.keys() & {"nuisances", "fitted_nuisances", "refolding", "reco_bins"}
        return _node(
            "derived",
            **_basics(old),
            **{name: old.parent[name] for name in shared},
            title=old.name[:1].upper() + old.name[1:],
            quantity=old.name,
            per_width=old.divided_by_width,
            converged=record.converged,
            unmeasured=record.unmeasured,
            at_zero=record.at_zero,
            efficiency=record.efficiency,
            intervals=draws,
            parent=old.parent,
            step=old.step,
            area_variance=old.area_variance,
        )


def _node(kind: str, **entries: Node) -> Node:
    return {"kind": kind, **entries}


def _basics(old: Fields) -> dict[str, Node]:
    return {name: getattr(old, name) for name in ("values", "covariance", "bins", "covariance_kind")}


def _basis(old: Fields | None) -> dict[str, Node]:
    return {} if old is None else {"breaks": old.breaks, "degree": old.degree, "log_x": old.log_x}


def _experiment(old: Fields) -> dict[str, Node]:
    return {"counts": old.measured, "off_counts": old.off_counts, "settings": old.fields}


def _tree(old: Fields) -> Node:
    entries = {name: value for name, value in vars(old).items() if name not in ("nodes", "holdout")}
    holdout = {f"holdout_{name}": value for name, value in vars(old.holdout).items()}
    return _node("tree", **entries, **vars(old.nodes), **holdout)


def _scan(old: Fields) -> Node:
    return _node(
        "scan", **{name: value for name, value in vars(old).items() if name != "trial"}, **_experiment(old.trial)
    )


def _model(old: Fields) -> Node:
    entries = dict(vars(old))
    variance = entries.pop("background_variance")
    if isinstance(old.background, np.ndarray):
        entries["background"] = _node("counts", counts=old.background, variance=variance)
    names = [name for systematic in old.systematics for name in systematic["names"]]
    names += old.response["outside"]["names"] if old.response["outside"] else []
    return _node(
        "model", **entries, nuisances=[_node("nuisance", name=name, source=name, group=name) for name in names]
    )


def _priors(model: Node) -> Float[np.ndarray, "3 ... nuisance"]:
    """The centre, width and standard deviation of each. Those of the feed-in come last, and are standard normal."""
    rows = [
        (prior["mean"], prior["sigma"], prior["sigma"])
        if prior["kind"] == "normal prior"
        else ((prior["low"] + prior["high"]) / 2, (half := (prior["high"] - prior["low"]) / 2), half / np.sqrt(3))
        for systematic in model["systematics"]
        for prior in systematic["priors"]
    ]
    rows += [(0.0, 1.0, 1.0)] * (len(model["nuisances"]) - len(rows))
    columns = [np.stack(np.broadcast_arrays(*column), axis=-1) for column in zip(*rows, strict=True)]
    return np.stack(columns) if rows else np.zeros((3, 0))


def _variance(model: Node, poisson: Array) -> Array:
    """That of the counts: the model's if it has one, and otherwise `poisson`."""
    if (covariance := model["likelihood"].get("covariance")) is None:
        return poisson
    is_matrix = covariance.shape[-2:] == poisson.shape[-1:] * 2
    return (diagonal(covariance) if is_matrix else covariance) + 0 * poisson


def _refolding(counts: Array, old: Fields, model: Node) -> Node:
    """`old.effective_counts` are the means of the bins as plain Poisson counts, and infinite for normal bins."""
    effective = old.effective_counts
    mean, variance = np.sum(deviance_moments(effective), axis=-1)
    goodness = np.stack([old.deviance, mean, variance, (effective > 0).sum(axis=-1), old.fitted_dof], axis=-1)
    spread = _variance(model, old.expected**2 / np.where(effective > 0, effective, 1.0))
    return _node("refolding", counts=counts, expected=old.expected, variance=spread, goodness=goodness)


def _untested_refolding(counts: Array, expected: Array, variance: Array) -> Node:
    goodness = np.full((*counts.shape[:-1], 5), np.nan)
    return _node("refolding", counts=counts, expected=expected, variance=variance, goodness=goodness)


def _linearisation(
    smearing: Array, offset: Array, scatter: Array, shifts: Array | None, sources: dict[str, Array]
) -> Node:
    """The statistical part of the covariance, under any of its names, is what the others leave."""
    return _node(
        "linearisation",
        smearing=smearing,
        offset=offset,
        scatter=scatter,
        shifts=np.zeros((0, offset.shape[-1])) if shifts is None else shifts,
        turns=None,
        sources=mapping({name: part for name, part in sources.items() if name not in STATISTICAL_NAMES}),
    )


@compiled
def _linearise(model: Model, experiment: Experiment, x: Array, covariance: Array, share: Array) -> tuple[Node, ...]:
    """The derivatives of a fit, which its file does not hold, with the weights, variances and covariance that it had.

    It was fitted with all of a Gaussian covariance and a `share` of each Poisson term, and no same-sign shifts.
    """
    problem = experiment.problem(model)
    misfit = problem.misfit
    if isinstance(misfit, PoissonMisfit):
        misfit = replace(misfit, share=share, padding=misfit.padding._replace(counts=0.0, variance=0.0), weighted=False)
    elif isinstance(misfit, GaussianMisfit):
        # In counts of zero the likelihood finds no normalisation to leave out.
        nothing = 0 * misfit.counts
        variance = model.prediction_variance(problem.estimate)
        whole = model.likelihood.given(Observed(Counts(nothing), model.off, nothing, variance, model.datasets))
        misfit = replace(whole, counts=misfit.counts)
    problem = replace(problem, model=experiment.applied(model), misfit=misfit, information=None)
    propagation = Propagation(problem, x, laplace(problem, x))
    found = propagation.scatter()._replace(same_sign_shifts=None)
    size = model.spectrum.size
    shifts: Array = np.zeros((len(x), 0))
    if len(x) > size:
        shifts = covariance[:, size:] @ symmetric_power(covariance[size:, size:], -0.5)
    # The simulation's share is that at fixed nuisances.
    weighted = weigh(misfit.information(propagation.expected), propagation.jacobian * propagation.normal.free)
    gain = to_values(problem, x, propagation.normal.covariance - shifts @ shifts.T) @ weighted.T
    sources = propagated(model, propagation.values, gain, propagation.noise)
    return found.smearing, found.offset, found.covariance(), to_values(problem, x, shifts).T, sources


def _recorded(old: Fields) -> dict[str, Node]:
    """The entries of a fit whose code is missing. Its breakdown has lost the signs of the nuisances' shifts."""
    stored = old.answers
    intervals = {float(name.split()[1]): ends for name, ends in stored.items() if name.startswith("interval ")}
    answers = _node(
        "answers",
        levels=list(intervals),
        ends=np.array(list(intervals.values())) if intervals else None,
        nonnegative=old.stored_spectrum["fields"].get("bounded", True),
        facts=list(map(list, stored.get("summary", {}).items())),
    )
    parts = old.stored_spectrum["fields"].get("parts", {"tuple": [old.stored_spectrum]})["tuple"]
    if old.params.ndim == 1 and any(part.get("class") == "ShapedSplines" for part in parts):
        shape_params = functools.partial(_shape_params, [part["fields"] for part in parts])
        slopes = np.asarray(jax.jacfwd(shape_params)(old.params))
        answers["shape_params"] = np.asarray(shape_params(old.params))
        answers["shape_covariance"] = slopes @ old.parameter_covariance @ slopes.T
    if "smearing" not in stored:
        return {"answers": answers}
    linear = (stored["smearing"], stored["smearing_offset"], stored["propagated"], None, stored["breakdown"])
    return {"answers": answers, "linearisation": _linearisation(*linear)}


def _shape_params(spectra: list[dict[str, Node]], x: Array) -> Array:
    """Each species has its shape's parameters, then its splines' weights, whose `mean` may have gone into a `norm`."""
    found = []
    for fields in spectra:
        splines = 0 if fields["at_nodes"] is None else fields["at_nodes"].shape[1]
        params, weights, x = jnp.split(x, np.cumsum([len(fields.get("initial", ())), splines]))
        if fields.get("norm") is not None:
            index, log_slope = fields["norm"]["tuple"]
            tail = 1 - fields["mean"] @ weights
            params = params.at[index].add(jnp.log(tail) / log_slope if log_slope else params[index] * (tail - 1))
        found.append(params)
    return jnp.concatenate(found)
