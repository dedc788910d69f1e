"""Saves one small file of every kind, and what each reads back, in the format of the jaxunfold that runs it.

    python tests/io/saved/make.py

The folder version1 is from jaxunfold 0.1.0. Once a format is released, its folder must never be written again.
"""

from __future__ import annotations

import contextlib
import functools
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxunfold as ju
from jaxunfold.io import storage

TRUE_EDGES = np.linspace(1, 5, 5)
RECO_EDGES = np.linspace(1, 5, 9)
LEVELS = (0.3, 0.6827, 0.8, 0.95, 0.9999)
# Nothing is measured from the last true bin, so its value is at zero.
ENDING = np.array([60.0, 52, 33, 20, 6, 1, 0, 0])
SLOPE = np.linspace(-1, 1, 8)


@functools.cache
def events():
    rng = np.random.default_rng(0)
    true = 0.8 + rng.exponential(2, 20_000)
    return true, rng.normal(true, 0.2)


@functools.cache
def response():
    """With feed-in, fine bins and the simulation's errors."""
    return ju.Response.from_events(*events(), true_bins=ju.Grid(TRUE_EDGES, labels=["E"]), reco_bins=RECO_EDGES)


def plain():
    return ju.Response(response().matrix, TRUE_EDGES, RECO_EDGES)


def counts(weights=None):
    return response().count(events()[1][:2000], weights)


def bare_counts():
    return np.asarray(counts().counts)


def model():
    return ju.Model(response(), ju.LogTikhonov(0.1, 1), systematics=[ju.Systematic.rate("lumi", 0.05)])


def tilt(xi, size):
    return jnp.exp(size * xi * SLOPE)


def falling(x, params):
    return params[0] * jnp.exp(-params[1] * x)


class Springs(ju.model.Regularizer):
    weight: float

    def penalty(self, f):
        return self.weight * jnp.sum(jnp.diff(f) ** 2)


def varied():
    """A model with each kind of systematic that needs no code."""
    matrix = response().matrix
    sets = [response().count(events()[1] * scale) for scale in (0.97, 1.0, 1.04)]
    systematics = [
        ju.Systematic.from_sets("scale", [-1, 0, 1], sets, degree=2),
        ju.Systematic.from_slopes(["a", "b"], [0.02 * SLOPE, 0.03 * SLOPE**2], prior=ju.Uniform(-1, 2)),
        ju.Systematic.from_responses("blur", matrix * 0.97, matrix * (0.98 + 0.01 * SLOPE[:, None])),
        ju.Systematic.from_responses("one side", matrix * (1 + 0.02 * SLOPE[:, None]), prior=ju.Normal(0.1, 0.5)),
        ju.Systematic.background("noise", 0.2),
    ]
    background = response().count(np.linspace(1, 4.9, 200), np.full(200, 0.2))
    regularizer = ju.Tikhonov(1e4, ends="flat", order=1, bias=response().simulated / 10)
    return ju.Model(response(), regularizer, background=background, systematics=systematics)


def shaped(shape):
    spectrum = ju.ShapedSplines(shape, [1000, 0.5], [1, 2, 3, 4], degree=2)
    return ju.Model(plain(), ju.MaxEnt(50.0), spectrum, background=ju.OffRegion([3, 0, 2, 1, 0, 4, 1, 2], 0.5))


def correlated():
    """A covariance with an error of the normalisation."""
    return np.diag(bare_counts()) + 0.01 * np.outer(bare_counts(), bare_counts())


def two_species():
    other = ju.Response(response().matrix[::-1], TRUE_EDGES, RECO_EDGES)
    spectra = {
        "a": ju.Splines([1, 5], degree=1, log_x=True, log_f=True),
        "b": ju.ShapedSplines(ju.shapes.PowerLaw(2.0), [50, 1]),
    }
    return ju.Model(ju.Response.join_species({"a": plain(), "b": other}), spectrum=spectra)


def area():
    return ju.effective_area(events()[0], TRUE_EDGES, 2.0, detected=events()[1] > 1)


@functools.cache
def fit():
    return ju.fit(model(), counts())


@functools.cache
def unfolded():
    return ju.unfold(response(), counts(), systematics=[ju.Systematic.rate("lumi", 0.05)])


@functools.cache
def scan():
    return ju.scan(model(), counts(), tau=[0.001, 0.01, 0.1, 1.0, 10.0], d=[0.5, 1.0])


@functools.cache
def posterior():
    return ju.sample(model(), counts(), chains=2, draws=200)


def own_function():
    return ju.Model(response(), systematics=[ju.Systematic.from_function("tilt", tilt, arguments=[0.05])])


PARTS: dict[str, Callable[[], object]] = {
    "grid": lambda: ju.Grid(TRUE_EDGES, RECO_EDGES, labels=["x", "y"]),
    "tree": lambda: ju.TreeBinning.fit(np.column_stack(events())[:300], events()[0][:300], leaves=5),
    "merged": lambda: ju.MergedGrid.fit(events()[1][:200], RECO_EDGES),
    "response": response,
    "sparse": lambda: ju.Response(scipy.sparse.eye(3) * 0.5),
    "units": lambda: ju.Response.with_units(50 * response().matrix, TRUE_EDGES),
    "joined": lambda: ju.Response.join_datasets({"b": response(), "a": response()}, {"b": 1.0, "a": 0.5}),
    "area": area,
    "varied_model": varied,
    "species_model": two_species,
    "splines_model": lambda: ju.Model(
        plain(), ju.Tikhonov(1e3), ju.Splines([1, 5], degree=2), ju.Gaussian(bare_counts())
    ),
    "signed_model": lambda: ju.Model(plain(), None, ju.Bins(nonnegative=False), ju.Gaussian(np.diag(bare_counts()))),
    "parts": lambda: [
        ju.LogTikhonov(0.1, 1, reference=[1, 2, 3, 4], per_bin=True),
        ju.MaxEnt(2.0, [1, 2, 3, 4]),
        ju.shapes.LogParabola(2.0),
        ju.OffRegion([1, 2], 0.2),
        ju.Systematic.rate("lumi", 0.05),
    ],
    "containers": lambda: {
        "counts": [counts(np.full(2000, 0.5)), None],
        "more": (np.float32(1), np.inf, "text"),
        "by": {3: 1.5},
    },
    "toys": lambda: ju.toys(model(), response().simulated / 10, n=4),
    "validation": lambda: ju.validate(model(), counts(), n=50),
    "comparison": lambda: fit().compare(response().simulated / 10),
    "scan": scan,
    "scans": lambda: ju.scan_each(model(), [bare_counts(), 2 * bare_counts()], tau=[0.01, 0.1]),
    "l_curve": lambda: ju.scan(model(), counts(), tau=np.geomspace(1e-5, 10, 7)).l_curve(),
    "truth_study": lambda: scan().against(toys=4),
    "example": lambda: ju.datasets.Events(SLOPE, {"charge": ENDING}, SLOPE**2, SLOPE > 0),
}
RESULTS: dict[str, Callable[[], ju.Estimate]] = {
    "estimate": lambda: ju.Estimate(np.array([1.0, 2.0]), np.eye(2), ju.Grid([0, 1, 2]), "given"),
    "fit": fit,
    "fit_at_zero": lambda: ju.fit(ju.Model(plain()), ENDING),
    "fit_varied": lambda: ju.fit(varied(), counts()),
    "fit_weighted": lambda: ju.fit(model(), counts(np.random.default_rng(1).lognormal(0, 0.5, 2000))),
    "fit_correlated": lambda: ju.fit(
        ju.Model(plain(), ju.Tikhonov(1e3), likelihood=ju.Gaussian(correlated())), counts(), covariance="propagated"
    ),
    "fit_shaped": lambda: ju.fit(shaped(ju.shapes.Exponential()), counts()),
    "fit_large": lambda: ju.fit(ju.Model(plain(), ju.LogTikhonov(0.1, 1), hessian_free=True), counts()),
    "fits": lambda: ju.fit_each(model(), [bare_counts(), 2 * bare_counts()]),
    "fits_mapped": lambda: jax.vmap(functools.partial(ju.fit, model()))(np.stack([bare_counts(), ENDING + 1])),
    "unfold": unfolded,
    "unfold_few": lambda: ju.unfold(plain(), ENDING, ju.OffRegion(np.ones(8), 0.5), bins=[1, 2, 4, 5]),
    "unfold_empty": lambda: ju.unfold(plain(), np.zeros(8)),
    "posterior": posterior,
    "bayes": lambda: ju.iterative_bayes(response(), counts(), background=ju.OffRegion(np.ones(8), 0.5)),
    "bayes_at_zero": lambda: ju.iterative_bayes(ju.Response(np.eye(3)), [5, 0, 2]),
    "wiener": lambda: ju.wiener_svd(response(), counts(), np.diag(bare_counts())),
    "flux": lambda: fit().flux(area(), 10.0, same_losses=True),
    "unfold_flux": lambda: unfolded().rebin([1, 2, 5]).flux(3.0, 10.0),
    "fractions": lambda: posterior().density().normalise(),
    "own_function": lambda: ju.fit(own_function(), counts()),
    "own_shape": lambda: ju.fit(shaped(falling), counts()),
    "own_regularizer": lambda: ju.fit(ju.Model(plain(), Springs(1e-4)), ENDING),
    "own_unfold": lambda: ju.unfold(response(), counts(), systematics=own_function().systematics),
}


def named_backgrounds():
    matrix = response().matrix
    systematics = [
        ju.Systematic.background("top", 0.2, of="top", group="theory"),
        ju.Systematic.normalisation("free", ju.Normal(1, 0.3), of="fakes"),
        ju.Systematic.from_backgrounds("scale", up={"top": 6 + SLOPE}, profiled=False),
        ju.Systematic.from_responses("scale", response(), profiled=False),
        ju.Systematic.from_replicas("pdf", [0.99 * matrix, matrix], {"top": [5 + SLOPE, 5 - SLOPE]}),
    ]
    background = {"top": np.full(8, 5.0), "fakes": ju.OffRegion(np.ones(8), 0.5)}
    return ju.Model(response(), background=background, systematics=systematics)


if storage.VERSION > 1:
    PARTS |= {
        "slices": lambda: ju.Slices([0, 1, np.inf], [[0, 1], [0, 1, 2]], ["x", "y"], units=["GeV", None]),
        "power_law": lambda: ju.GeneratedPowerLaw(2.0, (1, 10), 1000),
        "named_model": named_backgrounds,
        "bounded_shape": lambda: ju.ShapedSplines(
            ju.shapes.BrokenPowerLaw(), [9, 1, 2, 3], bounds={"break": (2, None)}, frozen="index1", exposure=5.0
        ),
        "cutoff": ju.shapes.CutoffPowerLaw,
        "free": lambda: [ju.Free(2.0), ju.Systematic.normalisation("free")],
    }
    RESULTS |= {
        "strict": lambda: ju.unfold(response(), counts(), assume="falling"),
        "strict_density": lambda: ju.unfold(plain(), ENDING, assume="nothing").rebin([1, 2, 5]).density(),
        "flux_points": lambda: ju.io.FluxPoints.on_exposure(unfolded().density(), 1e9, "TeV"),
        "ratio": lambda: fit().transform(lambda f: f[1:] / f[:-1]),
    }


@functools.cache
def reweighted():
    true, reco = (column[:600] for column in events())
    return ju.reweight(ju.Simulation({"E": true}, {"E": reco}), {"E": events()[1][-200:]})


if storage.VERSION > 2:
    PARTS |= {
        "weights": reweighted,
        "summed_model": lambda: ju.Model(plain(), ju.Tikhonov(1e3) + ju.MaxEnt(2.0)),
    }
    RESULTS |= {
        "weighted": lambda: reweighted().histogram("E", TRUE_EDGES),
        "joined_results": lambda: ju.join({"fit": fit(), "unfold": unfolded()}),
        "unfoldings": lambda: ju.unfold_each(plain(), [bare_counts(), ENDING], exposure=[1, 0.5]),
    }

OWN = {"tilt": tilt, "falling": falling, "Springs": Springs}
ATTRIBUTES = """
    values covariance errors smearing smearing_offset nuisances nuisance_errors pulls p_value deviance ndof converged
    unmeasured at_zero counts expected draws r_hat shape_params shape_covariance quantity per_width objective penalty
    matrix variance efficiency simulated size chi2 coverage bias intervals verdict curvature tau alpha reference pivot
    per_bin names truth weights failures left_out
"""
# Released results have none of these, or none that mean the same.
NEWER_ATTRIBUTES = "significance is_limit shifts unit assume nominal energy_range"


def readings(obj: object) -> dict[str, np.ndarray]:
    """The numbers and words that a user can read off an object without a new fit, by name."""
    names = (ATTRIBUTES + NEWER_ATTRIBUTES * (storage.VERSION > 1)).split()
    questions = {name: functools.partial(getattr, obj, name) for name in names}
    questions |= {f"interval {level}": lambda level=level: np.array(obj.interval(level)) for level in LEVELS}
    questions["breakdown"] = lambda: obj.breakdown()
    questions["propagated"] = lambda: obj.propagated()
    questions["index"] = lambda: obj.index(np.column_stack(events())[:50])
    questions["index of one"] = lambda: obj.index(events()[1][:50])
    questions["fold"] = lambda: obj.fold(np.full(obj.response.shape[1], 99.0), np.full(len(obj.priors), 0.5))
    questions["fine"] = lambda: obj.fine.matrix
    questions["outside"] = lambda: obj.outside.columns.T @ obj.outside.anchors
    found = {}
    for name, question in questions.items():
        with contextlib.suppress(ju.InputError, AttributeError, TypeError, ValueError):
            found[name] = question()
    if isinstance(obj, dict | list | tuple) and not hasattr(obj, "_fields"):
        items = obj.items() if isinstance(obj, dict) else enumerate(obj)
        found = {str(key): readings(item) or item for key, item in items}
    return _flat(found)


def _flat(found: dict, prefix: str = "") -> dict[str, np.ndarray]:
    flat = {}
    for name, value in found.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}/")
        elif (array := np.asarray(value)).dtype != object:
            flat[prefix + name] = array
    return flat


def refitted(obj: object) -> np.ndarray:
    """The values of a new fit of a model, or of a result's model to its own counts."""
    if isinstance(obj, ju.Model):
        return ju.fit(obj, counts()).values
    return ju.fit(obj.model, obj.experiment.measured if isinstance(obj, ju.Fit) else obj.counts).values


REFITTED = ("varied_model", "species_model", "splines_model", "signed_model", "fit", "fit_shaped", "unfold")
REFITTED += ("own_function", "own_shape", "own_regularizer")
if storage.VERSION > 1:
    REFITTED = ("fit", "unfold")  # Each other model takes seconds to compile, and test_storage.py compares them whole.


def main() -> None:
    warnings.simplefilter("ignore", ju.UnfoldingWarning)
    folder = Path(__file__).with_name(f"version{storage.VERSION}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    expected = {}
    for name, make in (PARTS | RESULTS).items():
        obj = make()
        ju.save(obj, folder / f"{name}.npz")
        expected[name] = readings(obj) | ({"refit": refitted(obj)} if name in REFITTED else {})
    np.savez_compressed(folder / "readings.npz", **_flat(expected))


if __name__ == "__main__":
    main()
