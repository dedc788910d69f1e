import itertools

import jax
import numpy as np
import pytest
from scipy import integrate, optimize

import jaxunfold as ju
from tests.problems import half_deviance, smearing

EDGES = np.geomspace(1, 100, 41)
MATRIX = smearing(np.log(EDGES), 20, 0.2)
RESPONSE = ju.Response(MATRIX, EDGES)
EXPOSURE = 1e13


def power_law(norm, index):
    return norm * np.diff(EDGES ** (1 - index)) / (1 - index)


def integrals(density):
    return np.array([integrate.quad(density, low, high)[0] for low, high in itertools.pairwise(EDGES)])


def model(shape, initial, systematics=(), **options):
    return ju.Model(RESPONSE, spectrum=ju.ShapedSplines(shape, initial, **options), systematics=systematics)


COUNTS = np.random.default_rng(0).poisson(MATRIX @ power_law(100, 2.2))


def profile(index):
    """The best norm makes the totals equal."""
    expected = MATRIX @ power_law(1, index)
    return half_deviance(expected * COUNTS.sum() / expected.sum(), COUNTS)


def test_named_parameters_of_a_flux_have_errors_and_profile_intervals():
    fit = ju.fit(model(ju.shapes.PowerLaw(), {"index": 2, "norm": 1e-12}, exposure=EXPOSURE), COUNTS)
    best = optimize.minimize_scalar(profile, (2, 3))
    assert list(fit.shape_values) == ["norm", "index"]
    assert fit.shape_values["index"] == pytest.approx(best.x, rel=1e-6)
    assert fit.shape_values["norm"] * EXPOSURE == pytest.approx(COUNTS.sum() / (MATRIX @ power_law(1, best.x)).sum())
    curvature = (profile(best.x + 1e-3) + profile(best.x - 1e-3) - 2 * best.fun) / 1e-6
    assert fit.shape_errors["index"] == pytest.approx(curvature**-0.5, rel=1e-4)
    ends = [optimize.brentq(lambda x: profile(x) - best.fun - 1.959964**2 / 2, best.x, far) for far in (1.1, 4)]
    np.testing.assert_allclose(fit.shape_intervals(0.95)["index"], ends, rtol=1e-5)
    assert "shape index" in str(fit)


def test_a_frozen_parameter_keeps_its_value_and_can_be_scanned():
    def fit_at(index):
        return ju.fit(model(ju.shapes.PowerLaw(), {"norm": 10, "index": index}, frozen="index"), COUNTS)

    fit = fit_at(2.5)
    assert (fit.shape_values["index"], fit.shape_errors["index"], fit.ndof) == (2.5, 0, 19)
    assert fit.shape_errors["norm"] == pytest.approx(fit.shape_values["norm"] / np.sqrt(COUNTS.sum()))
    assert fit.shape_intervals()["index"] == (2.5, 2.5) and "2.5 (frozen)" in str(fit)
    indices = np.array([1.8, 2.6])
    np.testing.assert_allclose(jax.vmap(lambda x: fit_at(x).objective)(indices), list(map(profile, indices)))


def test_a_bound_holds_the_fit_its_interval_and_the_posterior():
    bound = optimize.minimize_scalar(profile, (2, 3)).x + 0.05
    bounds = {"index": (bound, 1000), "norm": (0, None)}
    bounded = model(ju.shapes.PowerLaw(), [1e-12, 3], bounds=bounds, exposure=EXPOSURE)
    fit = ju.fit(bounded, COUNTS)
    assert fit.shape_values["index"] == bound and "(at its bound)" in str(fit)
    high = optimize.brentq(lambda x: profile(x) - profile(bound) - 0.5, bound, 4)
    np.testing.assert_allclose(fit.shape_intervals()["index"], [bound, high], rtol=1e-4)

    posterior = ju.sample(bounded, COUNTS, seed=0)
    draws = 1 - np.log(posterior.draws[..., 1] / posterior.draws[..., 0]) / np.log(EDGES[1] / EDGES[0])
    grid = bound + np.linspace(0, 1, 1000)
    weights = [np.exp(-profile(x)) / (MATRIX @ power_law(1, x)).sum() for x in grid]
    assert draws.min() >= bound and draws.mean() == pytest.approx(np.average(grid, weights=weights), abs=0.01)


def test_a_function_s_parameters_are_named_by_a_dict_and_bounded_by_species():
    def falling(x, params):
        return params[0] * x ** -params[1]

    reco = np.eye(2)[:, :, None, None] * MATRIX
    response = ju.Response.join_species({name: ju.Response(np.vstack(reco[k]), EDGES) for k, name in enumerate("pd")})
    spectra = {
        "p": ju.ShapedSplines(falling, {"n": 10, "gamma": 2.0}, bounds={"gamma": (None, 2.1)}),
        "d": ju.ShapedSplines(falling, [50, 2], frozen=["p0"]),
    }
    counts = np.tile(MATRIX @ power_law(50, 2.2), 2)
    values = ju.fit(ju.Model(response, spectrum=spectra), counts).shape_values
    assert (values["p gamma"], values["d p0"], values["d p1"]) == (2.1, 50, pytest.approx(2.2))


def test_a_source_that_is_not_profiled_widens_the_parameters_too():
    def errors(profiled):
        rate = ju.Systematic.rate("area", 0.1, profiled=profiled)
        fit = ju.fit(model(ju.shapes.PowerLaw(), [10, 2], rate), MATRIX @ power_law(1e4, 2.2))
        return fit.shape_errors["norm"], np.ptp(fit.shape_intervals()["norm"]) / 2, fit.curve(1.0)[1]

    np.testing.assert_allclose(errors(False), errors(True), rtol=0.02)


def test_a_cutoff_is_found_and_its_absence_gives_a_limit():
    cutoff = model(ju.shapes.CutoffPowerLaw(), [100, 2, 0.01], bounds={"inverse_cutoff": (0, None)})
    fit = ju.fit(cutoff, MATRIX @ integrals(lambda x: 3000 * x**-1.5 * np.exp(-x / 12)))
    np.testing.assert_allclose(fit.shape_params, [3000, 1.5, 1 / 12], rtol=1e-6)
    low, high = ju.fit(cutoff, MATRIX @ power_law(3000, 2)).shape_intervals(0.95)["inverse_cutoff"]
    assert low == pytest.approx(0, abs=1e-9) and 0 < high < 0.02


def test_a_break_is_found_with_errors_that_cover():
    broken = model(ju.shapes.BrokenPowerLaw(), [1000, 2, 2.5, 5])
    expected = MATRIX @ integrals(lambda x: 5000 * min(x**-1.5, 8**1.5 * x**-3))
    truth = [5000, 1.5, 3, 8]
    np.testing.assert_allclose(ju.fit(broken, expected).shape_params, truth, rtol=1e-3)
    fits = ju.fit_each(broken, np.random.default_rng(1).poisson(expected, (300, 20)))
    pulls = (fits.shape_params - truth) / np.stack(list(fits.shape_errors.values()), axis=1)
    assert fits.converged.all()
    np.testing.assert_allclose((abs(pulls) < 1).mean(axis=0), 0.68, atol=0.08)


@pytest.mark.parametrize(
    ("initial", "options", "cause"),
    [
        ({"norm": 1, "gamma": 2}, {}, r"parameters are \('norm', 'index'\)"),
        ([1, 2], {"frozen": "gamma"}, "frozen names 'gamma'"),
        ([1, 2], {"frozen": {"index": 3}}, "frozen takes only names"),
        ([1, 2], {"frozen": ["norm", "index"]}, "nothing to fit"),
        ([1, 2], {"bounds": {"gamma": (0, 1)}}, "bounds names 'gamma'"),
        ([1, 2], {"bounds": {"index": (3, 1)}}, "low < high"),
        ([1, 2], {"bounds": {"index": 3}}, r"must be \(low, high\)"),
        ([1, 2], {"bounds": [(0, 1), (0, 3)]}, "must be a dict"),
        ([1, 2], {"bounds": {"index": (2.5, None)}}, "initial index is 2, outside its bounds"),
    ],
)
def test_bad_parameters_are_named(initial, options, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.ShapedSplines(ju.shapes.PowerLaw(), initial, **options)
