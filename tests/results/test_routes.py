"""Wherever the manual gives two ways to one number they agree, also with fitted nuisances."""

import numpy as np
import pytest

import jaxunfold as ju

EDGES = np.array([0.0, 1, 2, 3, 4, 6, np.inf])
COARSE = np.array([0.0, 2, 4, np.inf])
PAIRS = np.kron(np.eye(3), np.ones(2))
AREA = 50.0
METHODS = ["unfold", "fit", "iterative_bayes", "wiener_svd"]


def simulate(seed, events, scale):
    """With fakes, events from below the range, and an efficiency that rises."""
    random = np.random.default_rng(seed)
    true = random.exponential(scale, events) - 0.3
    reco = random.normal(true, 0.4)
    detected = (random.random(events) < 0.8 - 0.6 * np.exp(-abs(true))) & (reco > 0)
    return np.where(random.random(events) < 0.1, np.nan, true), reco, detected


TRUE, RECO, DETECTED = simulate(0, 100_000, 2.5)
RESPONSE = ju.Response.from_events(TRUE, RECO, EDGES, np.append(np.arange(12) * 0.6, np.inf), detected=DETECTED)
_, _reco, _seen = simulate(1, 20_000, 2.0)
COUNTS = np.histogram(_reco[_seen], RESPONSE.reco_bins.edges)[0] * 1.0
# The counts cannot tell a rate from the spectrum, so its prior puts it at +10%.
RATE = ju.Systematic.from_function("rate", lambda xi: 1 + xi, prior=ju.Normal(0.1, 0.02))
MODEL = ju.Model(RESPONSE, ju.Tikhonov(1e6), systematics=RATE)


@pytest.fixture(scope="module")
def results():
    return {
        "unfold": ju.unfold(RESPONSE, COUNTS, systematics=RATE),
        "fit": ju.fit(MODEL, COUNTS),
        "iterative_bayes": ju.iterative_bayes(RESPONSE, COUNTS),
        "wiener_svd": ju.wiener_svd(RESPONSE, COUNTS, COUNTS),
    }


def assert_same(one, other):
    np.testing.assert_allclose(one.values, other.values, rtol=1e-6)
    np.testing.assert_allclose(one.covariance, other.covariance, atol=1e-6 * other.covariance.max())
    np.testing.assert_allclose(one.interval(0.95), other.interval(0.95), rtol=1e-3)


def area(edges):
    real = ~np.isnan(TRUE)
    return AREA * np.histogram(TRUE[real & DETECTED], edges)[0] / np.histogram(TRUE[real], edges)[0]


ROUTES = {
    "flux by either area": (lambda r: r.flux(AREA, 3.0), lambda r: r.flux(area(EDGES), 3.0, same_losses=True)),
    "flux of merged bins by either area": (
        lambda r: r.rebin(COARSE).flux(AREA, 3.0),
        lambda r: r.rebin(COARSE).flux(area(COARSE), 3.0, same_losses=True),
    ),
    "flux and rebin": (lambda r: r.flux(AREA, 3.0).rebin(COARSE), lambda r: r.rebin(COARSE).flux(AREA, 3.0)),
    "flux and density": (lambda r: r.flux(AREA, 3.0), lambda r: r.density().flux(AREA, 3.0)),
    "flux and scale": (lambda r: r.flux(AREA, 2.0, per_width=False), lambda r: r.scale(0.01)),
    "density and normalise": (lambda r: r.density().normalise(), lambda r: r.normalise().density()),
    "density and rebin": (lambda r: r.density().rebin(COARSE), lambda r: r.rebin(COARSE).density()),
    "normalise and rebin": (lambda r: r.normalise().rebin(COARSE), lambda r: r.rebin(COARSE).normalise()),
    "rebin twice": (lambda r: r.rebin(COARSE).rebin([0, 4]), lambda r: r.rebin([0, 4])),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("route", ROUTES)
def test_operations(results, method, route):
    assert_same(*(way(results[method]) for way in ROUTES[route]))


@pytest.mark.parametrize("method", METHODS)
def test_sums_and_their_parts(results, method):
    result = results[method]
    merged = result.rebin(COARSE)
    function = result.transform(lambda values: PAIRS @ values)
    for covariance in (result.covariance_of(PAIRS), function.covariance, sum(merged.breakdown().values())):
        np.testing.assert_allclose(covariance, merged.covariance, atol=1e-6 * merged.covariance.max())
    fractions = result.transform(lambda values: values / values.sum())
    np.testing.assert_allclose(fractions.errors, result.normalise().errors)
    np.testing.assert_allclose(result.errors_of([1, 4]), result.errors[[1, 4]])
    np.testing.assert_allclose(result.record.efficiency, area(EDGES) / AREA)
    theory = result.values * np.linspace(0.98, 1.02, 6)
    assert result.scale(3).compare(3 * theory).chi2 == pytest.approx(result.compare(theory).chi2)


def test_bins_and_rebin(results):
    direct = ju.unfold(RESPONSE, COUNTS, systematics=RATE, bins=COARSE)
    merged = results["unfold"].rebin(COARSE)
    assert direct.nuisances["rate"] == pytest.approx(0.1, abs=1e-3)
    # The cells follow the reported bins, so the two are not the same fit.
    assert (abs(direct.values - merged.values) < 0.1 * merged.errors).all()
    np.testing.assert_allclose(direct.errors, merged.errors, rtol=0.15)
    assert_same(direct.flux(AREA, 1.0), direct.flux(area(COARSE), 1.0, same_losses=True))


def test_one_fit_by_every_call(results):
    fit = results["fit"]
    each = ju.fit_each(MODEL, np.stack([COUNTS, COUNTS]))
    scan = ju.scan(MODEL, COUNTS, tau=[1e5, 1e6])
    for many in (each, scan):
        assert (abs(many.values[1] - fit.values) < 1e-3 * fit.errors).all()
        np.testing.assert_allclose(many.errors[1], fit.errors, rtol=1e-3)
        assert many.deviance[1] == pytest.approx(fit.deviance, abs=1e-2)
    assert_same(ju.fit(results["unfold"].model, COUNTS), results["unfold"])


def test_two_equal_data_sets_are_one_with_twice_the_exposure():
    # Without edges, since the tail of an open bin is estimated from the order of the reco bins.
    response = ju.Response(RESPONSE.matrix)
    counts = np.round(RESPONSE.matrix @ RESPONSE.simulated / 10)
    joined = ju.Response.join_datasets({"a": response, "b": response})
    both = ju.fit(ju.Model(joined, systematics=RATE), {"a": counts, "b": counts})
    summed = ju.fit(ju.Model(response, systematics=RATE), 2 * counts)
    assert_same(both, summed.scale(0.5))
