import jax
import numpy as np
import pytest
from scipy import stats

import jaxunfold as ju
from benchmarks import scenarios
from tests.problems import slope

MATRIX = np.array([[0.9, 0.3], [0.1, 0.7]])
PROMPT = scenarios.stored("prompt")
RESPONSE = ju.Response(PROMPT.matrix, PROMPT.true_edges, PROMPT.reco_edges, PROMPT.simulated)


def pulls(result, truth):
    return abs(result.values - truth) / result.errors


def test_two_bins_are_not_smoothed():
    result = ju.unfold(ju.Response(MATRIX), [150, 150])
    np.testing.assert_allclose(result.values, [100, 200], rtol=1e-3)
    np.testing.assert_allclose(result.errors, [15.55, 18.48], rtol=3e-3)
    # Any proper prior pulls a little. What matters is that doubling a bin leaves a bias far below the errors.
    np.testing.assert_allclose(result.smearing, np.eye(2), atol=2e-3)
    assert (abs(result.smearing - np.eye(2)) * result.values < 0.01 * result.errors[:, None]).all()


@pytest.mark.parametrize("level", [0.6827, 0.95])
def test_intervals_of_few_counts_are_garwood_s(level):
    counts = np.array([3.0, 40.0])
    exact = stats.gamma.ppf([[0.5 - level / 2], [0.5 + level / 2]], [counts, counts + 1])
    np.testing.assert_allclose(ju.unfold(ju.Response(np.eye(2)), counts).interval(level), exact, rtol=0.01, atol=0.03)


def test_a_perfect_detector_returns_its_counts():
    simulated = 2000 * 0.7 ** np.arange(12)
    counts = np.random.default_rng(0).poisson(simulated).astype(float)
    counts[6] = 275
    result = ju.unfold(ju.Response(np.eye(12), np.arange(13), simulated=simulated), counts)
    assert pulls(result, counts).max() < 0.25
    np.testing.assert_allclose(result.errors, np.sqrt(counts), rtol=0.1)


@pytest.mark.parametrize("efficiency", [[0.01, 1, 1, 1, 1, 0.01], [0.3, 0.9, 0.3, 0.9, 0.3, 0.9]])
def test_an_efficiency_that_jumps_adds_no_error(efficiency):
    result = ju.unfold(ju.Response(np.diag(efficiency), np.arange(7)), 2e4 * np.array(efficiency))
    np.testing.assert_allclose(result.errors**2, 2e4 / np.array(efficiency), rtol=0.05)


def test_noise_free_counts_have_nearly_the_errors_of_real_ones():
    real = ju.toys(RESPONSE, PROMPT.truth, 1000, expected=PROMPT.expected).errors
    # Noise may be a faint line, and so widens the errors. The manual gives this factor.
    shares = ju.unfold(RESPONSE, PROMPT.expected).errors / np.median(real, axis=0)
    assert ((shares > 2 / 3) & (shares < 1)).all()


def test_a_bin_that_the_counts_push_to_zero_has_a_tight_limit():
    with pytest.warns(ju.UnfoldingWarning, match="goodness of fit"):
        result = ju.unfold(ju.Response(MATRIX), [300, 0])
    assert 1 < result.interval(0.95)[1][1] < 15


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3, 1e4, 1e6])
@pytest.mark.parametrize("response", [RESPONSE, ju.Response(PROMPT.matrix)], ids=["simulated", "bare"])
def test_counts_folded_with_the_matrix_close(response, scale):
    truth = scale * PROMPT.truth
    result = ju.unfold(response, PROMPT.matrix @ truth)
    assert pulls(result, truth).max() < 1.1
    assert result.converged


def test_errors_allow_for_wide_bins_when_only_a_matrix_is_known():
    with np.errstate(all="raise"):
        result = ju.unfold(RESPONSE, 100 * PROMPT.expected)
    assert pulls(result, 100 * PROMPT.truth).max() < 1.5
    shares = np.diag(result.breakdown()["bin width"]) / result.errors**2
    assert shares.max() > 0.5


def test_the_result_does_not_depend_on_the_units():
    expected = ju.unfold(RESPONSE, PROMPT.toys[0])
    for unit in (1e-20, 1e12):
        response = ju.Response.with_units(PROMPT.matrix * unit, 7 * PROMPT.true_edges, simulated=PROMPT.simulated)
        result = ju.unfold(response, PROMPT.toys[0])
        np.testing.assert_allclose(result.values * unit, expected.values, rtol=1e-3)
        np.testing.assert_allclose(result.errors * unit, expected.errors, rtol=1e-2)


def test_no_counts_give_poisson_limits():
    result = ju.unfold(RESPONSE, np.zeros(45))
    low, high = result.interval(0.95)
    assert result.at_zero.all()
    assert np.isfinite(result.covariance).all()
    assert (low == 0).all()
    limits = high * RESPONSE.efficiency
    np.testing.assert_allclose(limits[1:], 3.0, rtol=0.01)
    # The prior is widest at the end of the range, which may only raise a limit.
    assert 2.97 < limits[0] < 3.09


def test_a_background_above_the_counts_gives_limits():
    result = ju.unfold(RESPONSE, np.full(45, 8), background=np.full(45, 10))
    low, high = result.interval(0.95)
    assert (low == 0).all()
    # Each limit holds for its bin alone, and is at least 3 events, so their sum has no meaning. The total has its own.
    assert (high * RESPONSE.efficiency > 3).all() and (high * RESPONSE.efficiency < 20).all()
    total = result.rebin(PROMPT.true_edges[[0, -1]])
    assert 1.96 * 450**0.5 < total.interval(0.95)[1] * RESPONSE.efficiency.mean() < 4 * 450**0.5


def test_zero_columns_and_zeros_in_the_simulation():
    matrix, simulated = PROMPT.matrix.copy(), PROMPT.simulated.copy()
    matrix[:, 14], simulated[[5, 14]] = 0, 0
    with pytest.warns(ju.UnfoldingWarning, match="bin 14 unmeasured"):
        result = ju.unfold(ju.Response(matrix, simulated=simulated), matrix @ PROMPT.truth)
    assert result.unmeasured.tolist() == [False] * 14 + [True]
    assert "bin 14" in result.summary()["unmeasured"]
    assert pulls(result, PROMPT.truth).max() < 1


def test_a_rate_uncertainty_widens_the_total():
    result = ju.unfold(RESPONSE, PROMPT.toys[0], systematics=ju.Systematic.rate("rate", 0.1))
    parts, total = result.breakdown(), result.values.sum()
    assert np.sqrt(result.covariance.sum()) / total == pytest.approx(0.1, rel=0.03)
    assert np.sqrt(parts["rate"].sum()) / total == pytest.approx(0.1, rel=0.03)
    assert result.constraints["rate"] == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(sum(parts.values()), result.covariance, rtol=1e-9)
    assert all((np.diag(part) >= 0).all() for part in parts.values())


def test_simulation_errors_count():
    result = ju.unfold(ju.Response([[0.5]], variance=[[0.05**2]]), [100])
    assert result.errors[0] / result.values[0] == pytest.approx(0.1414, rel=0.01)
    assert result.breakdown()["simulation"][0, 0] == pytest.approx(20**2, rel=0.02)


def test_a_simulation_that_loses_no_event_adds_no_error():
    result = ju.unfold(ju.Response.from_migrations([[50]]), [100])
    assert result.errors[0] == pytest.approx(10, rel=0.02)


def test_gaussian_counts_in_tiny_units():
    covariance = np.array([[150.0, 60.0], [60.0, 150.0]])
    result = ju.unfold(ju.Response(MATRIX), [150e-38, 150e-38], likelihood=ju.Gaussian(covariance * 1e-76))
    inverse = np.linalg.inv(MATRIX)
    np.testing.assert_allclose(result.values * 1e38, [100, 200], rtol=1e-3)
    np.testing.assert_allclose(result.covariance * 1e76, inverse @ covariance @ inverse.T, rtol=5e-3)


def test_off_counts_add_their_own_noise():
    for off, values, variances in ((400, [300, 400], [600, 700]), (200, [400, 500], [550, 650])):
        result = ju.unfold(ju.Response(np.eye(2)), [500, 600], ju.OffRegion([off, off], 0.5))
        np.testing.assert_allclose(result.values, values, rtol=1e-3)
        np.testing.assert_allclose(result.errors**2, variances, rtol=5e-3)


def test_each_row_of_a_vmap_equals_a_single_unfolding():
    results = jax.jit(jax.vmap(lambda counts: ju.unfold(RESPONSE, counts)))(PROMPT.toys[:3])
    single = ju.unfold(RESPONSE, PROMPT.toys[2])
    np.testing.assert_allclose(results.covariance[2], single.covariance, rtol=1e-5)
    np.testing.assert_allclose(np.array(results.interval(0.9))[:, 2], single.interval(0.9), rtol=1e-6)
    assert results.p_value[2] == pytest.approx(single.p_value)


def test_derivatives_by_the_counts_and_the_response_match_finite_differences():
    random = np.random.default_rng(0)
    small = scenarios.held_out()["hundred"]
    counts = random.poisson(30 * small.expected) + 1.0
    by_counts, by_matrix = random.normal(size=counts.shape) * counts**0.5, 0.01 * random.random(small.matrix.shape)

    @jax.jit
    def numbers(t):
        response = ju.Response(small.matrix * (1 + t[1] * by_matrix), small.true_edges, simulated=small.simulated)
        result = ju.unfold(response, counts + t[0] * by_counts)
        return jax.numpy.stack([result.values, result.errors, *result.interval(0.95)])

    exact = np.moveaxis(jax.jit(jax.jacfwd(numbers))(np.zeros(2)), -1, 0)
    for direction, found in zip(np.eye(2), exact, strict=True):
        wanted = slope(lambda step, direction=direction: numbers(step * direction))
        np.testing.assert_allclose(found, wanted, rtol=1e-2, atol=1e-4 * abs(wanted).max())


def test_the_p_value_is_fair_also_in_nearly_empty_channels():
    response = ju.Response(np.repeat(PROMPT.matrix, 20, axis=0) / 20, PROMPT.true_edges, simulated=PROMPT.simulated)
    counts = np.random.default_rng(0).poisson(response.matrix @ PROMPT.truth / 300, (40, 900))
    assert 0.3 < np.mean([ju.unfold(response, toy).p_value for toy in counts]) < 0.9


def test_a_smeared_truth_has_a_fair_chi2():
    counts = np.random.default_rng(0).poisson(PROMPT.matrix @ PROMPT.truth, (20, 45))
    tests = [ju.unfold(RESPONSE, toy).compare(PROMPT.truth) for toy in counts]
    assert np.mean([test.chi2 / test.ndof for test in tests]) == pytest.approx(1, abs=0.25)
    assert ju.unfold(RESPONSE, counts[0]).compare(1.03 * PROMPT.truth).p_value < 1e-6


@pytest.mark.parametrize("assume", ["resolved", "smooth"])
def test_the_result_s_model_gives_it_again(tmp_path, assume):
    result = ju.unfold(RESPONSE, PROMPT.toys[0], assume=assume)
    result.save(tmp_path / "result.npz")
    loaded = ju.load(tmp_path / "result.npz")
    np.testing.assert_array_equal(loaded.interval(0.9), result.interval(0.9))
    assert str(loaded) == str(result) and ("ASSUMES" in str(result)) == (assume == "smooth")
    fit = ju.fit(loaded.model, PROMPT.toys[0])
    assert fit.converged
    np.testing.assert_allclose([fit.values, *fit.interval()], [result.values, *result.interval()], rtol=1e-6)


def test_the_profile_interval_is_that_of_the_poisson_likelihood():
    counts = [900, 400]
    exact = ju.fit(ju.Model(ju.Response(MATRIX)), counts)
    found = ju.unfold(ju.Response(MATRIX), counts).profile_interval(0.95)
    assert (abs(np.subtract(found, exact.profile_interval(0.95))) < 0.05 * exact.errors).all()


def test_the_result_s_model_is_linear_in_the_counts():
    result = ju.unfold(RESPONSE, PROMPT.toys[0])
    moved = result.values + (PROMPT.toys[:4] - PROMPT.toys[0]) @ result.linearisation.gain.T
    np.testing.assert_allclose(ju.fit_each(result.model, PROMPT.toys[:4]).values, moved, rtol=1e-6)
    assert ju.toys(result.model, PROMPT.truth, 50).coverage.mean() > 0.6
    with pytest.raises(ju.InputError, match="only fit, fit_each and toys"):
        ju.sample(result.model, PROMPT.toys[0])


def test_a_flat_rate_that_the_counts_cannot_measure_stays_at_its_centre():
    rate = ju.Systematic.from_slopes("rate", 1.0, prior=ju.Uniform(-0.2, 0.1))
    result = ju.unfold(RESPONSE, PROMPT.toys[0], systematics=rate)
    assert result.nuisances["rate"] == pytest.approx(-0.05, abs=0.005)


@pytest.mark.parametrize("events", [1e4, 1e8, 1e11])
def test_the_prior_does_not_measure_a_nuisance_that_a_spectrum_can_absorb(events):
    wave = 0.05 * np.sin(np.arange(15.0))
    shape = ju.Systematic.from_responses("shape", 0.9 * PROMPT.matrix * (1 + wave), 0.9 * PROMPT.matrix * (1 - wave))
    response = ju.Response(0.9 * PROMPT.matrix, PROMPT.true_edges, simulated=PROMPT.simulated)
    result = ju.unfold(response, np.round(response.matrix @ PROMPT.truth * events / 1e5), systematics=shape)
    assert result.converged and result.constraints["shape"] > 0.9


def test_bad_input_is_refused_by_name():
    with pytest.raises(ju.InputError, match="counts"):
        ju.unfold(RESPONSE, np.ones(44))
    with pytest.raises(ju.InputError, match=r"true edges.*7\.3"):
        ju.unfold(RESPONSE, PROMPT.toys[0], bins=[4, 4.3, 7.3])
    with pytest.raises(ju.InputError, match="true_bins"):
        ju.unfold(ju.Response(MATRIX), [1, 1], bins=[0, 2])
    with pytest.raises(ju.InputError, match=r"4,096 true bins.*use fit"):
        ju.unfold(ju.Response(np.full((2, 4097), 0.1)), [1, 1])
    with pytest.raises(ju.InputError, match="assume must be one of"):
        ju.unfold(RESPONSE, PROMPT.toys[0], assume="flat")
    with pytest.raises(ju.InputError, match="under jit"):
        jax.jit(lambda counts: ju.unfold(RESPONSE, counts, assume="nothing").values)(PROMPT.toys[0])


def test_a_grid_is_smoothed_along_each_axis():
    def smearing(size):
        bell = np.exp(-0.5 * (np.arange(size)[:, None] - np.arange(size)) ** 2 / 0.7**2)
        return bell / bell.sum(axis=0)

    x, y = np.indices((4, 5)).reshape(2, -1)
    matrix, truth = np.kron(smearing(4), smearing(5)), 2000 * np.exp(-0.5 * x + 0.3 * y - 0.1 * y**2)
    study = ju.toys(ju.Response(matrix, [np.arange(5.0), np.arange(6.0)]), truth, 20, assume="smooth")
    assert study.coverage.mean() > 0.62
    assert np.median(study.errors / ju.toys(ju.Response(matrix), truth, 20, assume="smooth").errors) < 0.75


def test_species_are_not_smoothed_into_each_other():
    blocks = {"light": PROMPT.matrix[:, :8], "heavy": PROMPT.matrix[:, 8:]}
    response = ju.Response.join_species({name: ju.Response(block) for name, block in blocks.items()})
    truth = np.append(1e4 * 0.5 ** np.arange(8), 3e3 * 0.7 ** np.arange(7))
    result = ju.unfold(response, PROMPT.matrix @ truth, assume="smooth")
    assert pulls(result, truth).max() < 0.5
    assert result.effective_dof < 8


# The first three channels lie at the threshold, and hold 1 event where the published curve gives 20. The default allows
# for a feature that such a deficit may stand for, and so is wider than a smooth spectrum: coverage comes first.
@pytest.mark.parametrize(("assume", "first", "width"), [("smooth", 0, 0.6), ("resolved", 0, 1.2), ("resolved", 3, 0.8)])
def test_the_crab_nebula_gives_its_published_flux(public_data, assume, first, width):
    data = np.load(public_data / "crab" / "fact.npz")
    edges = data["true_edges"]
    on, background = data["on"][first:], (data["alpha"] * data["off"])[first:]
    result = ju.unfold(ju.Response(data["response"][first:], edges), on, background, assume=assume)
    centres = np.sqrt(edges[1:] * edges[:-1])
    for low, high in ((1, 2), (2, 4), (4, 10)):
        band = (low < centres) & (centres < high)
        error, published = np.sqrt(band @ result.covariance @ band), data["published"] @ band
        assert abs(result.values @ band - published) < 2 * error < width * published


def test_eight_neutron_readings_unfold_into_many_more_bins(public_data):
    matrix = np.loadtxt(public_data / "neutron" / "response_nns_he3.csv", delimiter=",")
    place = np.arange(52)
    truth = 2e3 * (0.1 + scenarios.bell(place, 6, 3) + 2 * scenarios.bell(place, 40, 4))
    counts = np.random.default_rng(0).poisson(matrix @ truth)
    result = ju.unfold(ju.Response.with_units(matrix), counts)
    low, high = result.interval(0.95)
    assert ((low <= truth) & (truth <= high)).mean() > 0.85
    assert np.sum((matrix @ result.values - counts) ** 2 / counts) < len(counts)
    assert abs(result.values.sum() - truth.sum()) < 3 * np.sqrt(result.covariance.sum()) < 0.5 * truth.sum()


def test_bins_that_the_data_cannot_tell_apart_are_named():
    with pytest.warns(ju.UnfoldingWarning, match="cannot tell true bins 0, 1 apart"):
        ju.unfold(ju.Response([[0.5, 0.25], [0.3, 0.15]]), [150, 90])


def test_too_many_reported_bins_are_refused_at_once():
    with pytest.raises(ju.InputError, match="up to 4,096 bins, but bins makes 20,000"):
        ju.unfold(ju.Response(np.eye(2), [0, 1, 2]), [5, 5], bins=np.linspace(0, 2, 20_001))
