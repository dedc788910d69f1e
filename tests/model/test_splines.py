import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxunfold as ju
from tests.problems import half_deviance, smearing

EDGES = np.geomspace(1, 100, 21)
MATRIX = smearing(np.log(EDGES), 30, 0.2)
RESPONSE = ju.Response(MATRIX, EDGES)


def power_law(norm, index):
    return norm * np.diff(EDGES ** (1 - index)) / (1 - index)


def test_a_shape_alone_is_a_forward_folding_fit():
    counts = np.random.default_rng(0).poisson(MATRIX @ power_law(5000, 2.2))
    fit = ju.fit(ju.Model(RESPONSE, spectrum=ju.ShapedSplines(ju.shapes.PowerLaw(), [1, 3])), counts)
    objective = lambda p: half_deviance(MATRIX @ power_law(1000 * p[0], p[1]), counts)  # noqa: E731
    best = optimize.minimize(objective, [5, 2.2], method="Nelder-Mead", tol=1e-10).x
    np.testing.assert_allclose(fit.shape_params, best * [1000, 1], rtol=1e-6)
    assert not fit.shape_is_degenerate


def test_splines_of_logarithms_hold_a_power_law_at_any_strength():
    spectrum = ju.Splines(np.geomspace(1, 100, 5), log_x=True, log_f=True)
    fit = ju.fit(ju.Model(RESPONSE, ju.LogTikhonov(1e-6, 0), spectrum), MATRIX @ power_law(5000, 2.2))
    np.testing.assert_allclose(fit.values, power_law(5000, 2.2), rtol=1e-6)
    density, error = fit.curve([2.0, 50.0])
    np.testing.assert_allclose(density, 5000 * np.array([2.0, 50.0]) ** -2.2, rtol=1e-6)
    assert 0 < error[0] / density[0] < error[1] / density[1] < 0.2


def test_tails_at_both_ends_join_with_two_continuous_derivatives():
    truth = power_law(1e5, 2) * (1 + 0.5 * np.exp(-(((np.arange(20) - 9.5) / 2) ** 2)))
    spectrum = ju.ShapedSplines(ju.shapes.PowerLaw(), [1e4, 2.5], np.geomspace(2, 50, 9), log_x=True)
    fit = ju.fit(ju.Model(RESPONSE, ju.MaxEnt(1), spectrum), MATRIX @ truth)
    np.testing.assert_allclose(fit.values, truth, rtol=0.02)
    for joint, inward in ((2, 1), (50, -1)):
        x = joint * (1 + inward * np.array([-0.01, 0.01, 0.02]))
        phi = fit.curve(x)[0] / (fit.shape_params[0] * x ** -fit.shape_params[1]) - 1
        assert phi[0] == pytest.approx(0, abs=1e-14)
        assert phi[2] / phi[1] == pytest.approx(8, rel=0.03)


def test_two_species_seen_in_two_observables():
    light, heavy = (np.kron(MATRIX[::3] * 3, np.array([[share], [1 - share]])) / 1.3 for share in (0.9, 0.2))
    reco = [np.arange(11), np.arange(3)]
    response = ju.Response.join_species({"p": ju.Response(light, EDGES, reco), "d": ju.Response(heavy, EDGES, reco)})
    spectrum = ju.ShapedSplines(ju.shapes.PowerLaw(), [1e3, 2], [1, 5, 20, 50], log_x=True)
    counts = light @ power_law(5000, 2.2) + heavy @ power_law(800, 1.6)
    fit = ju.fit(ju.Model(response, ju.MaxEnt(10), {"d": spectrum, "p": spectrum}), counts.reshape(10, 2))
    np.testing.assert_allclose(fit.shape_params, [5000, 2.2, 800, 1.6], rtol=1e-5)
    np.testing.assert_allclose(fit.select("d").values, power_law(800, 1.6), rtol=1e-5)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: ju.Splines([1, 30, 20, 100]), "breaks are out of order: the knot 20 follows 30"),
        (lambda: ju.Splines([1, 30, 200]), "breaks run from 1 to 200, outside the response"),
        (
            lambda: ju.ShapedSplines(lambda x, p: p[0] - x, [50], [1, 9, 100]),
            "shape must be positive and finite",
        ),
        (lambda: ju.ShapedSplines(lambda x, p: jnp.exp(p[0] * x), [50]), "shape must be positive and finite"),
        (lambda: ju.ShapedSplines(ju.shapes.PowerLaw(), [1]), "1 values in initial"),
        (lambda: ju.ShapedSplines(ju.shapes.PowerLaw(), [1, 2], [2, 9, 50]), "breaks leave no free spline"),
    ],
)
def test_bad_spectra_are_named(build, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.Model(RESPONSE, spectrum=build())


@pytest.mark.parametrize(("slope", "end"), [(1.0, 10), (2.0, 10), (0.5, 5)])
def test_unpenalised_logarithms_keep_their_intervals_in_an_empty_tail(slope, end):
    edges = np.linspace(0, 10, 11)
    response = ju.Response.from_functions(0.8, 0.3, edges, np.linspace(0, 10, 21))
    truth = 300 * np.exp(-slope * edges[:-1]) * (edges[:-1] < end)
    model = ju.Model(response, spectrum=ju.Splines(np.linspace(0, 10, 5), log_f=True))
    for counts in np.random.default_rng(0).poisson(response.matrix @ truth, (3, 20)):
        counts[14:] = 0
        fit = ju.fit(model, counts)
        high = fit.interval(0.95)[1]
        assert (truth < high)[truth < 3].all()
        # With no count seen, Poisson's limit is ln(20) measured events.
        limits = (high * response.efficiency)[8:] / np.log(20)
        assert (limits > 0.999).all() and (limits < 1.5).all() and (fit.errors[8:] > 1).all()
        assert fit.expected.sum() == pytest.approx(counts.sum(), abs=0.1)
