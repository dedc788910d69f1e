"""Sums of penalties, against the closed forms of a Gaussian likelihood."""

import numpy as np
import pytest
from scipy.optimize import minimize

import jaxunfold as ju
from tests.problems import COUNTS, EDGES, MATRIX, half_deviance

GRID = ju.Grid([0, 1, 2], [0, 1, 2, 3], labels=["x", "y"])
ALONG_X = np.kron(np.diff(np.eye(2), axis=0), np.eye(3))
ALONG_Y = np.kron(np.eye(2), np.diff(np.eye(3), 2, axis=0))
BY_AXIS = ju.Tikhonov(1e4, order=1).on(axis="x") + ju.Tikhonov(1e3).on(axis=1)
MODEL = ju.Model(ju.Response(MATRIX, GRID), BY_AXIS, likelihood=ju.Gaussian(COUNTS))
SPECIES = ju.Response.join_species(
    {"p": ju.Response(MATRIX[:, :3], EDGES[:4]), "He": ju.Response(MATRIX[:, 3:], EDGES[:4])}
)


def closed_form(tau_x, tau_y):
    """The values, and minus the log evidence. A flat spectrum and a slope along y cost nothing."""
    prior = ALONG_X.T @ ALONG_X / tau_x + ALONG_Y.T @ ALONG_Y / tau_y
    hessian = MATRIX.T / COUNTS @ MATRIX + prior
    f = np.linalg.solve(hessian, MATRIX.sum(axis=0))
    chi2 = np.sum((MATRIX @ f - COUNTS) ** 2 / COUNTS) + f @ prior @ f
    return f, (chi2 + np.linalg.slogdet(hessian)[1] - np.log(np.linalg.eigvalsh(prior)[2:]).sum()) / 2


def test_a_scan_varies_the_strength_of_each_axis(tmp_path):
    grid = {"tau_x": [1e4, 1e6, 1e9], "tau_1": [1e2, 1e5]}
    ju.scan(MODEL, COUNTS, **grid).save(tmp_path / "scan.npz")
    scan = ju.load(tmp_path / "scan.npz")
    expected = [[closed_form(x, y) for y in grid["tau_1"]] for x in grid["tau_x"]]
    np.testing.assert_allclose(scan.values, [[f for f, _ in row] for row in expected], rtol=1e-6)
    np.testing.assert_allclose(scan.criterion(), [[score for _, score in row] for row in expected], rtol=1e-6)

    for x, y in [(1e6, 1e2), (3e5, 7e7)]:
        fit = scan.at(tau_x=x, tau_1=y)
        np.testing.assert_allclose(fit.values, closed_form(x, y)[0], rtol=1e-6)
        assert fit.model.regularizer.numbers() == {"tau_x": x, "tau_1": y, "factor": 1}
    with pytest.raises(ju.InputError, match="one value for each of tau_x, tau_1"):
        scan.at(tau_x=1.0)
    with pytest.raises(ju.InputError, match="tau must be positive"):
        scan.at(tau_x=1.0, tau_1=0.0)
    with pytest.raises(ju.InputError, match="over the strength, factor"):
        scan.best("l_curve")


def test_penalties_of_different_kinds_on_each_species():
    logarithmic, entropy = ju.LogTikhonov(1e-3, 1.0), ju.MaxEnt(30.0)
    model = ju.Model(SPECIES, logarithmic.on("p") + entropy.on("He")).with_regularizer(alpha_He=50.0, factor=2.0)
    scan = ju.scan(model, COUNTS, tau_p=[1e-4, 1e-3])

    def objective(log_f):
        f = np.exp(log_f)
        q = f[3:] / f[3:].sum()
        penalty = np.diff(np.log10(f[:3] + 1), 2)[0] ** 2 / 2e-3 + 50 * q @ np.log(3 * q)
        return half_deviance(MATRIX @ f, COUNTS) + 2 * penalty

    np.testing.assert_allclose(scan.values[1], np.exp(minimize(objective, np.full(6, 6.0)).x), rtol=1e-4)
    assert scan.default_criterion == "cross_validation"
    with pytest.raises(ju.InputError, match="no marginal likelihood"):
        scan.best("marginal_likelihood")


def test_equal_names_are_numbered():
    both = ju.LogTikhonov(0.1, 1.0) + ju.LogTikhonov(5.0, 1.0, order=1)
    assert both.describe() == "Sum(tau_0 = 0.1, d = 1, tau_1 = 5, factor = 1)"
    assert [term.d for term in both.updated(d=2.0).terms] == [2, 2]


@pytest.mark.parametrize(
    ("regularizer", "message"),
    [
        (ju.Tikhonov(1.0).on("Fe"), "no species 'Fe'"),
        (ju.Tikhonov(1.0).on(axis=1), "axis=1 needs"),
        (ju.Tikhonov(1.0).on("p", "y"), "axis='y' needs"),
        (ju.MaxEnt(1.0).on(axis=0), "needs Tikhonov"),
    ],
)
def test_a_place_must_exist(regularizer, message):
    with pytest.raises(ju.InputError, match=message):
        ju.Model(SPECIES, regularizer)
