"""The recipes of docs/how-to/migrating.md, as they are written there, against the other tools' numbers or formulas."""

import contextlib
from types import SimpleNamespace

import hist
import numpy as np
import pytest

import jaxunfold as ju
from tests.test_manual import code_blocks


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    names = {"__name__": "__main__"}
    with contextlib.chdir(tmp_path_factory.mktemp("page")):
        exec("\n".join(code_blocks("docs/how-to/migrating.md")), names)
    return SimpleNamespace(**names)


def test_the_fakes_of_a_roounfold_response_are_not_unfolded_as_signal(page):
    truth = page.unknown.values()
    for result in (page.bayes, ju.unfold(page.response, page.data), ju.fit(ju.Model(page.response), page.data)):
        assert (abs(result.values - truth) < 3 * result.errors).all()
        assert result.values.sum() == pytest.approx(truth.sum(), rel=0.02)
    closure = ju.iterative_bayes(page.response, page.measured)
    np.testing.assert_allclose(closure.values, page.truth.values())


def roounfold_inputs(peer, problem):
    """The guide's inputs, by way of the three histograms."""
    true, reco = (hist.axis.Regular(len(peer[f"{problem}_{name}"]), 0, 10) for name in ("generated", "measured"))
    migrations = hist.Hist(reco, true)
    migrations.view(flow=True)[...] = peer[f"{problem}_migrations"]
    generated, measured, counts = (peer[f"{problem}_{name}"] for name in ("generated", "measured", "counts"))
    response = ju.Response.from_histogram(
        migrations, "y", generated=hist.Hist(true, data=generated), measured=hist.Hist(reco, data=measured)
    )
    return response.matrix, generated, measured, counts


@pytest.mark.parametrize(("problem", "method"), [("fakes", "bayes"), ("ten", "bayes"), ("fakes", "invert")])
def test_roounfold(page, stored, problem, method):
    peer = stored("roounfold")
    values, covariance = getattr(page, f"roounfold_{method}")(*roounfold_inputs(peer, problem))
    np.testing.assert_allclose(values, peer[f"{problem}_{method}"], rtol=1e-10)
    np.testing.assert_allclose(covariance, peer[f"{problem}_{method}_covariance"], atol=1e-8)


def test_roounfold_with_handle_fakes(page, stored):
    peer = stored("roounfold")
    values, _ = page.roounfold_bayes(*roounfold_inputs(peer, "fakes"), handle_fakes=True)
    np.testing.assert_allclose(values, peer["fakes_bayes_handled"], rtol=1e-10)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_tunfold_scan_tau(stored, order):
    peer = stored("roounfold")
    matrix, _, _, counts = roounfold_inputs(peer, "ten")
    model = ju.Model(ju.Response(matrix), ju.Tikhonov(1.0, order=order), likelihood=ju.Gaussian(counts))
    found = ju.scan(model, counts, tau=peer["ten_tau"] ** -2).criterion("global_correlation")
    np.testing.assert_allclose(found, peer["ten_correlation"][order], atol=1e-6)
    # TUnfold refines its choice between points, which are 12% apart.
    assert peer["ten_tau"][found.argmin()] == pytest.approx(peer["ten_best_tau"][order], rel=0.06)


def test_tunfold_add_sys_error(page):
    matrix = page.response.matrix
    change = matrix * np.linspace(-0.05, 0.05, len(matrix))[:, None]
    conditions = page.t * np.diff(np.eye(5), 2, axis=0)
    weighted = matrix.T / page.counts
    inverse = np.linalg.inv(weighted @ matrix + conditions.T @ conditions)
    values = inverse @ weighted @ page.signal
    wanted = inverse @ (change.T / page.counts @ (page.signal - matrix @ values) - weighted @ change @ values)
    found = page.tunfold_shift(matrix, matrix + change, page.signal, page.counts, ju.Tikhonov(1 / page.t**2))
    np.testing.assert_allclose(found, wanted)


def test_tunfold_without_its_area_constraint(page, stored):
    peer = stored("tunfold")
    regularizer = ju.Tikhonov(1 / peer["tunfold_tau"] ** 2)
    values, covariance = page.tunfold(peer["response"], peer["counts"], peer["counts"], regularizer, area=False)
    np.testing.assert_allclose(values, peer["values"])
    np.testing.assert_allclose(covariance, peer["covariance"])


def density_conditions(widths):
    """TUnfoldDensity's default curvature: of f / width, at the distances between the centres, times their mean."""
    distances = (widths[1:] + widths[:-1]) / 2
    slopes = np.diff(np.diag(1 / widths), axis=0) / distances[:, None]
    return np.diff(slopes, axis=0) * widths.mean() ** 2 / (distances[1:] + distances[:-1])[:, None]


@pytest.mark.parametrize(
    ("recipe", "conditions"),
    [
        ("plain", np.diff(np.eye(5), 2, axis=0)),
        ("density", density_conditions(np.full(5, 2.0))),
        ("with_overflow", np.column_stack([density_conditions(np.full(4, 2.0)), np.zeros(2)])),
    ],
)
def test_tunfold_with_its_area_constraint(page, recipe, conditions):
    """Schmitt, arXiv:1205.6201: chi2 and the penalty, with a Lagrange multiplier on the total."""
    matrix = page.migrations.values() / page.truth.values()
    weighted = matrix.T / page.counts
    efficiency = matrix.sum(axis=0)[:, None]
    system = np.block([[weighted @ matrix + page.t**2 * conditions.T @ conditions, efficiency], [efficiency.T, 0]])
    gain = np.linalg.solve(system, np.vstack([weighted, np.ones(len(matrix))]))[:-1]
    values, covariance = getattr(page, recipe)
    np.testing.assert_allclose(values, gain @ page.signal, rtol=1e-8)
    np.testing.assert_allclose(covariance, gain * page.counts @ gain.T, rtol=1e-6)


def test_funfolding(page, stored):
    peer = stored("funfolding")
    # The scale of the reference does not enter the penalty.
    matrix = peer["response"] * peer["acceptance"] / peer["acceptance"].max()
    values = page.funfolding(matrix, peer["counts"], peer["tau"], peer["d"])
    assert (abs(values - peer["values"]) < 1e-3 * np.ptp(peer["interval"], axis=0)).all()


def test_pyhf(page):
    """pyhf 0.7.6 with MINUIT: `histosys` for the scale and the fake rate, and `lumi` on the signal."""
    fit = page.profiled
    np.testing.assert_allclose(page.strengths.values, [1.110565, 1.036844], atol=1e-4)
    np.testing.assert_allclose(page.strengths.errors, [0.08202, 0.129313], rtol=2e-3)
    theirs = {"scale": (0.436052, 1.014994), "fake rate": (-0.017486, 0.999926), "top rate": (1.101971, 0.05252)}
    for name, (value, error) in (theirs | {"lumi": (0, 0.019995 / 0.02)}).items():
        assert fit.nuisances[name] == pytest.approx(value, abs=2e-3 * error)
        assert fit.nuisance_errors[name] == pytest.approx(error, rel=2e-3)


def test_gammapy(page):
    """Gammapy 2.1's fits of a `SpectrumDatasetOnOff` with the same counts, exposure and energy dispersion."""
    cutoff = page.observation.fit(ju.shapes.CutoffPowerLaw(), {"norm": 3e-11, "index": 2.2, "inverse_cutoff": 0.1})
    ln10 = np.log(10)
    for fit, values, errors in (
        (page.parabola, [2.71423e-11, 2.26281, 0.189242 * ln10], [2.42259e-12, 0.161151, 0.135390 * ln10]),
        (cutoff, [3.05828e-11, 2.12027, 0.152159], [5.16102e-12, 0.250691, 0.117269]),
    ):
        np.testing.assert_allclose((fit.shape_params - values) / errors, 0, atol=0.01)
        np.testing.assert_allclose(list(fit.shape_errors.values()), errors, rtol=0.01)
    assert page.beta == pytest.approx(0.189242, abs=1e-3)
