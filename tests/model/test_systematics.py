import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxunfold as ju
from benchmarks.nuisances import problem, pyhf_fit
from jaxunfold import Systematic
from tests.problems import BASE, COUNTS, MATRIX, TRUTH, half_deviance, numerical_hessian

TILT = np.linspace(-0.1, 0.1, 12)


def test_a_rate_uncertainty_widens_the_total_and_is_its_own_source():
    model = ju.Model(ju.Response(BASE), systematics=[Systematic.rate("rate", 0.1)])
    fit = ju.fit(model, [150, 150])
    assert fit.covariance.sum() == pytest.approx(300 + 30**2)
    parts = fit.breakdown()
    assert [parts["statistical"].sum(), parts["rate"].sum()] == pytest.approx([300, 900])
    assert [fit.pulls["rate"], fit.constraints["rate"]] == pytest.approx([0, 1], abs=1e-8)
    assert fit.propagated().sum() == pytest.approx(1200)
    assert fit.profile_interval(nuisance="rate") == pytest.approx((-1, 1), abs=1e-3)


def test_a_flat_prior_on_negative_values_that_the_data_cannot_constrain():
    rate = Systematic.from_slopes("loss", 1.0, prior=ju.Uniform(-0.1, 0))
    fit = ju.fit(ju.Model(ju.Response(BASE), systematics=[rate]), [150, 150])
    assert fit.nuisances["loss"] == pytest.approx(-0.05, abs=2e-3)
    assert fit.nuisance_errors["loss"] == pytest.approx(0.1 / np.sqrt(12), rel=1e-4)
    np.testing.assert_allclose(fit.values, np.array([100, 200]) / (1 + fit.nuisances["loss"]))


def test_every_kind_together_matches_scipy_on_a_numpy_objective():
    background, up, down = np.full(12, 20.0), MATRIX * (1 + TILT[:, None] * np.arange(6) / 9), MATRIX * 0.98
    wave = np.cos(np.arange(12))
    systematics = [
        Systematic.from_slopes("tilt", TILT, nominal=1, prior=ju.Normal(1.2, 0.5)),
        Systematic.from_function(
            ["a", "b"],
            lambda xi: jnp.exp(xi[0] * wave + xi[0] * xi[1]),
            [ju.Uniform(-0.5, 0.2), ju.Normal(0, 0.3)],
        ),
        Systematic.background("noise", 0.3),
        Systematic.from_responses("model", up, down),
    ]
    model = ju.Model(ju.Response(MATRIX), ju.LogTikhonov(0.1, 1), background=background, systematics=systematics)
    counts = np.round(COUNTS * np.exp(-0.1 * wave) + 25)

    def objective(x):
        f, (tilt, a, b, noise, t) = x[:6], x[6:]
        matrix = MATRIX + t * (up - down) / 2 + t**2 * ((up + down) / 2 - MATRIX)
        expected = (1 + TILT * (tilt - 1)) * np.exp(a * wave + a * b) * (matrix @ f) + background * (1 + 0.3 * noise)
        priors = ((tilt - 1.2) / 0.5) ** 2 + (b / 0.3) ** 2 + noise**2 + t**2
        return half_deviance(expected, counts) + np.sum(np.diff(np.log10(f + 1), 2) ** 2) / 0.2 + priors / 2

    scale = np.append(np.sqrt(TRUTH), [0.3, 0.02, 0.3, 1, 1])
    start = np.append(TRUTH, [1, 0, 0, 0, 0])
    best = start + scale * optimize.minimize(lambda y: objective(start + scale * y), np.zeros(11), jac="3-point").x
    fit = ju.fit(model, counts)
    np.testing.assert_allclose((np.append(fit.values, list(fit.nuisances.values())) - best) / scale, 0, atol=1e-3)
    covariance = np.linalg.inv(numerical_hessian(objective, best, 1e-2 * scale))
    # In the first bins `up` and `down` both lower the efficiency, which adds to what a Hessian holds.
    turns = fit.linearisation.same_sign_shifts
    np.testing.assert_allclose(fit.covariance - turns.T @ turns, covariance[:6, :6], rtol=2e-3)
    np.testing.assert_allclose(list(fit.nuisance_errors.values()), np.sqrt(np.diag(covariance))[6:], rtol=1e-3)
    np.testing.assert_allclose(model.fold(fit.values, fit.nuisances), fit.expected)


def test_sets_are_fitted_with_their_errors_and_are_safe_in_empty_bins():
    points = np.array([0.8, 0.9, 1.05, 1.2])
    histograms = np.array([[810.0, 0, 0, 50], [905, 0, 0, 41], [1100, 0, 0, 30], [1150, 0, 4, 33]])
    systematic = Systematic.from_sets("gain", points, histograms, nominal=1, prior=ju.Normal(1, 0.1), degree=2)
    np.testing.assert_allclose(systematic.weights(1.0), 1)
    for column, weight in zip(histograms.T, systematic.weights(1.13), strict=True):
        polynomial = np.poly1d(np.polyfit(points, column, 2, w=column**-0.5)) if column.all() else np.poly1d(1)
        assert weight == pytest.approx(polynomial(1.13) / polynomial(1))


def test_a_plane_through_sets_of_two_parameters():
    points = np.array([[0, 0], [1, 0], [0, 1], [-1, -1.0]])
    histograms = 1000 * (1 + points @ np.array([[0.1, -0.2], [0.05, 0.0]]))
    np.testing.assert_allclose(Systematic.from_sets(["a", "b"], points, histograms).weights([2, 1]), [1.25, 0.6])


def test_a_polynomial_that_turns_negative_stays_positive():
    weights = np.array([Systematic.from_slopes("steep", [2.0]).weights(xi)[0] for xi in np.linspace(-5, 0, 200)])
    assert weights.min() > 0 and (np.diff(weights) > 0).all()


@pytest.mark.parametrize("sampled", [ju.Uniform(0.9, 1.1), ju.Normal(1, 0.05)])
def test_one_simulation_with_a_parameter_for_each_event(sampled):
    random = np.random.default_rng(1)
    xi, reco = sampled.draw(random, 1_000_000), random.uniform(0, 2, 1_000_000)
    weight = lambda xi, slope: 1 + slope * (xi - 1) + 10 * (xi - 1) ** 2  # noqa: E731
    kept = random.uniform(0, 2.2, len(xi)) < weight(xi, np.where(reco < 1, 2, -1))
    systematic = Systematic.from_events("dom", xi[kept], reco[kept], [0, 1, 2], sampled, degree=2)
    np.testing.assert_allclose(systematic.weights(1.08), weight(1.08, np.array([2, -1])), atol=0.012)


def test_values_errors_and_pulls_are_those_of_pyhf():
    pytest.importorskip("pyhf")
    pytest.importorskip("iminuit")
    response, counts, systematics = problem(12, 6, 3)
    values, errors = pyhf_fit(response, counts, systematics, tolerance=1e-4)().T
    fit = ju.fit(ju.Model(response, systematics=systematics), counts)
    np.testing.assert_allclose(([*fit.values, *fit.pulls.values()] - values) / errors, 0, atol=1e-3)
    np.testing.assert_allclose([*fit.errors, *fit.constraints.values()], errors, rtol=1e-3)


def test_the_traced_program_does_not_grow_with_the_number_of_variations():
    def lines(count):
        response, counts, systematics = problem(12, 6, count)
        model = ju.Model(response, systematics=systematics)
        return str(jax.make_jaxpr(lambda counts: ju.fit(model, counts).covariance)(1.0 * counts)).count(" = ")

    assert lines(150) == pytest.approx(lines(3), rel=0.02)


def test_an_energy_scale_moves_the_events_that_feed_in_from_below():
    random = np.random.default_rng(0)
    true = 50 * (1 + random.pareto(3, 100_000))
    reco = true * random.normal(1, 0.15, len(true))
    edges = np.geomspace(100, 400, 5)
    nominal, up = (ju.Response.from_events(true, scale * reco, edges, edges) for scale in (1, 1.03))
    model = ju.Model(nominal, systematics=Systematic.from_responses("scale", up))
    np.testing.assert_allclose(model.fold(nominal.simulated, {"scale": 1}), np.histogram(1.03 * reco, edges)[0])


def test_one_side_is_mirrored_and_two_are_met_exactly():
    def folded(xi, **sides):
        model = ju.Model(ju.Response(BASE), systematics=Systematic.from_responses("model", **sides))
        return model.fold([100, 200], {"model": xi}) / 150

    np.testing.assert_allclose([folded(xi, down=0.8 * BASE) for xi in (-1, 1)], [[0.8, 0.8], [1.2, 1.2]])
    both = [folded(xi, up=0.9 * BASE, down=0.8 * BASE)[0] for xi in (-1, 0, 1)]
    np.testing.assert_allclose(both, [0.8, 1, 0.9])


def test_replicas_give_their_sample_covariance_as_one_source():
    random = np.random.default_rng(0)
    matrices = BASE * random.normal(1, 0.03, (20, 2, 2))
    tops = random.normal(50, 5, (20, 2))
    replicas = Systematic.from_replicas("pdf", list(matrices), {"top": list(tops)}, about_mean=True)
    fit = ju.fit(ju.Model(ju.Response(BASE), background={"top": [50, 50]}, systematics=replicas), [200, 200])
    moves = np.linalg.solve(BASE, (matrices @ [100, 200] + tops).T)
    assert list(fit.breakdown()) == ["statistical", "pdf"]
    np.testing.assert_allclose(fit.breakdown()["pdf"], np.cov(moves), rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: [Systematic.from_sets("ice", [1, 1], np.ones((2, 2)))], "'ice' has too few distinct points"),
        (lambda: [Systematic.from_sets("ice", [0, 1, 2], np.ones((2, 2)))], "'ice' must have a row for each"),
        (lambda: [Systematic.from_sets("ice", [0, 1], [[1, np.nan], [1, 1]])], "'ice' must be finite"),
        (lambda: [Systematic.from_slopes("ice", [1, 2, 3])], "'ice' has weights of shape"),
        (lambda: [Systematic.from_function("ice", lambda xi: jnp.log(xi))], "'ice' gives a negative"),
        (lambda: [Systematic.background("ice", 0.1)], "'ice' scales a background"),
        (lambda: [Systematic.rate("ice", 0.1, ju.Uniform(1, 0))], "low must lie below high"),
        (lambda: [Systematic.rate("ice", 0.1), Systematic.rate("ice", 0.1, ju.Normal(0, 2))], "'ice' .* two priors"),
        (lambda: [Systematic.rate("ice", 0.1), Systematic.rate("ice", 0.1, profiled=False)], "'ice' .* only one is"),
        (lambda: [Systematic.rate("ice", 0.1, group=group) for group in "ab"], "'ice' are in two groups"),
        (lambda: [Systematic.from_responses("ice")], "'ice' needs a varied response"),
        (lambda: [Systematic.from_responses("ice", np.eye(3))], r"'ice' has a matrix of shape \(3, 3\)"),
        (lambda: [Systematic.from_responses("ice", 100 * BASE)], "'ice' has a column that sums to 100"),
        (lambda: [Systematic.from_responses("ice", {"run": BASE})], r"'ice' names the data sets \['run'\]"),
        (lambda: [Systematic.from_replicas("ice", [np.eye(3)] * 2)], "'ice' has a matrix of shape"),
        (
            lambda: [Systematic.from_replicas("ice", [BASE, np.eye(3)], about_mean=True)],
            "'ice' must be .* of one shape",
        ),
        (lambda: [Systematic.from_replicas("ice", [BASE] * n) for n in (2, 3)], "'ice' have different numbers"),
    ],
)
def test_bad_systematics_are_named(build, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.Model(ju.Response(BASE), systematics=build())


def test_a_nominal_value_away_from_the_default_prior_is_refused():
    with pytest.raises(ju.InputError, match=r"needs a prior, such as Normal\(1, sigma\)"):
        ju.Systematic.from_sets("light", [0.9, 1, 1.1], [[900], [1000], [1100]], nominal=1)
    with pytest.raises(ju.InputError, match="needs a prior"):
        ju.Systematic.from_slopes("light", [0.1], nominal=1)
