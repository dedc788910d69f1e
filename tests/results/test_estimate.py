import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import jaxunfold as ju
from jaxunfold._core.sparse import Sparse, dense
from jaxunfold.detector.area import EffectiveArea
from jaxunfold.detector.binning import Stacked
from jaxunfold.results.intervals import ONE_SIGMA, DrawIntervals, sigmas
from jaxunfold.results.record import Record

EDGES = np.array([0.0, 1, 3, 7, 8])
VALUES = np.array([10.0, 20, 40, 30])
ROOT = np.random.default_rng(0).normal(size=(4, 4))
COVARIANCE = ROOT @ ROOT.T + np.eye(4)
PAIRS = np.array([[1.0, 1, 0, 0], [0, 0, 1, 1]])


def estimate(values=VALUES, covariance=COVARIANCE, bins=None, kind=ju.Estimate, **fields):
    return kind(values, covariance, bins or ju.Grid(EDGES), "given", **fields)


class Skewed(ju.Estimate):
    def interval(self, level=ONE_SIGMA):
        factor = np.exp(sigmas(level) * self.errors / self.values)
        return self.values / factor, self.values * factor


class Large(ju.Estimate):
    @property
    def smearing_offset(self):
        raise ju.InputError("too large")

    def covariance_of(self, matrix):
        return dense(matrix) @ COVARIANCE @ dense(matrix).T


def test_scaling_by_40_scales_the_covariance_by_1600_and_keeps_chi2():
    result, theory = estimate(), VALUES + 2
    scaled = result.scale(40)
    np.testing.assert_allclose(scaled.covariance, 1600 * COVARIANCE)
    chi2 = np.full(4, 2.0) @ np.linalg.solve(COVARIANCE, np.full(4, 2.0))
    for comparison in (result.compare(theory), scaled.compare(40 * theory)):
        assert (comparison.chi2, comparison.ndof) == (pytest.approx(chi2), 4)
        assert comparison.p_value == pytest.approx(scipy.stats.chi2.sf(chi2, 4))


def test_a_normalised_two_bin_result_has_one_degree_of_freedom():
    result = estimate(np.array([100.0, 300]), np.diag([100.0, 300]), ju.Grid([0, 1, 2])).normalise()
    binomial = 0.25 * 0.75 / 400
    np.testing.assert_allclose(result.covariance, binomial * np.array([[1, -1], [-1, 1]]))
    for theory in ([0.3, 0.7], [3, 7]):
        comparison = result.compare(theory)
        assert (comparison.chi2, comparison.ndof) == (pytest.approx(0.05**2 / binomial), 1)
    with pytest.warns(ju.UnfoldingWarning, match="constraint"):
        result.scale(2).compare([3, 7])


def test_rebin_sums_counts_averages_densities_and_may_drop_the_ends():
    merged = estimate().rebin([0, 3, 8])
    np.testing.assert_allclose(merged.values, [30, 70])
    np.testing.assert_allclose(merged.covariance, PAIRS @ COVARIANCE @ PAIRS.T)
    averaged = estimate().density().rebin([0, 3, 8])
    np.testing.assert_allclose(averaged.covariance, merged.density().covariance)
    np.testing.assert_allclose(averaged.values, [10, 14])
    np.testing.assert_allclose(estimate().rebin([1, 7]).values, [60])
    assert estimate().density().normalise().values @ np.diff(EDGES) == pytest.approx(1)


def test_the_density_of_an_open_bin_is_kept_and_commutes_with_normalise():
    result = estimate(bins=ju.Grid([0, 1, 3, 7, np.inf], units=["GeV"]))
    widths = np.array([1, 2, 4, 4])
    density = result.density()
    np.testing.assert_allclose(density.values, VALUES / widths)
    assert "divided by the width 4" in str(density)
    theory = VALUES + np.arange(4)
    comparison = density.compare(theory / widths)
    assert (comparison.chi2, comparison.ndof) == (pytest.approx(result.compare(theory).chi2), 4)
    for shape in (density.normalise(), result.normalise().density()):
        np.testing.assert_allclose(shape.values, VALUES / widths / 100)
        assert shape.compare(theory / widths).chi2 == pytest.approx(result.normalise().compare(theory).chi2)
        assert shape.unit == "GeV-1"
    np.testing.assert_allclose(density.rebin([0, 3, np.inf]).values, [30 / 3, 70 / 3])


def test_project_and_select():
    values = np.arange(1.0, 25)
    grid = ju.Grid([0, 1, 2], [0, 1, 2, 4], np.arange(5), labels=["a", "b", "c"])
    cube = estimate(values, np.diag(values), grid)
    np.testing.assert_allclose(cube.project("c", 0).values, values.reshape(2, 3, 4).sum(axis=1).T.ravel())
    np.testing.assert_allclose(cube.project("b").errors ** 2, values.reshape(2, 3, 4).sum(axis=(0, 2)))
    np.testing.assert_allclose(cube.density().project(1).values, cube.project(1).density().values)
    assert cube.rebin([0, 2], [0, 4], [0, 2, 4]).values.sum() == values.sum()
    deuterons = estimate(bins=Stacked({"p": [0, 1], "d": [0, 1, 2, 4]})).select("d")
    np.testing.assert_allclose(deuterons.covariance, COVARIANCE[1:, 1:])
    np.testing.assert_allclose(deuterons.density().values, [20, 40, 15])


def test_asymmetric_intervals_survive_scaling_and_fade_in_sums():
    result = estimate(kind=Skewed, covariance=np.diag((0.4 * VALUES) ** 2))
    low, high = result.interval(0.95)
    np.testing.assert_allclose(result.scale(3).interval(0.95), (3 * low, 3 * high))
    np.testing.assert_allclose(result.scale(-1).interval(0.95), (-high, -low))
    np.testing.assert_allclose(result.rebin(EDGES).interval(0.95), (low, high))
    total = result.rebin([0, 8])
    (down,), (up,) = abs(np.array(total.interval(0.95)) - 100)
    assert 1.2 < up / down < (high[0] - 10) / (10 - low[0])
    # The sum of independent log-normal bins is itself close to log-normal.
    np.testing.assert_allclose(total.interval(), Skewed.interval(total), rtol=0.01)


def test_draws_are_transformed():
    draws = np.random.default_rng(1).gamma(2.0, VALUES / 2, (2, 500, 4))
    result = estimate(record=Record(intervals=DrawIntervals(draws)))
    np.testing.assert_allclose(
        result.rebin([0, 3, 8]).interval(0.9), np.quantile(draws @ PAIRS.T, [0.05, 0.95], axis=(0, 1))
    )
    fractions = draws / draws.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(result.normalise().interval(0.9), np.quantile(fractions, [0.05, 0.95], (0, 1)))


def test_an_unmeasured_bin_spoils_only_what_contains_it():
    result = estimate(VALUES * [1, 1, 1, 0], np.diag([10, 20, 40, np.inf]))
    merged = result.rebin([0, 3, 8])
    np.testing.assert_allclose(merged.covariance, [[30, 0], [0, np.inf]])
    np.testing.assert_allclose(result.correlation, np.eye(4))
    for derived in (merged, result.normalise(), result.density(), result.flux(2, 3)):
        assert np.isfinite(derived.errors[:-1]).all() and np.isinf(derived.errors[-1])
        assert np.isfinite(derived.interval()).all(axis=0).tolist() == np.isfinite(derived.errors).tolist()
        assert not np.isnan([derived.covariance, derived.correlation]).any()
    assert result.compare(VALUES + 1).ndof == 3
    assert result.compare(VALUES + 1).chi2 == pytest.approx(1 / 10 + 1 / 20 + 1 / 40)


def test_flux_carries_the_errors_of_the_area():
    areas = np.array([2.0, 4, 5, 0])
    flux = estimate().flux(EffectiveArea(areas, 0.1 * areas, ju.Grid(EDGES)), 10, 0.5)
    factors = 1 / (areas[:3] * 5 * np.diff(EDGES)[:3])
    np.testing.assert_allclose(flux.values[:3], VALUES[:3] * factors)
    np.testing.assert_allclose(flux.errors[:3], factors * np.sqrt(np.diag(COVARIANCE) + VALUES**2 / 100)[:3])
    np.testing.assert_allclose(flux.interval(0.9)[1][:3], (flux.values + sigmas(0.9) * flux.errors)[:3])
    np.testing.assert_allclose(sum(flux.breakdown().values()), flux.covariance)
    assert list(flux.breakdown()) == ["unfolding", "area"] and flux.unmeasured[3]


def test_flux_does_not_correct_twice_for_the_efficiency():
    efficiency = np.array([0.2, 0.4, 0.5, 0.8])
    result = ju.iterative_bayes(ju.Response(np.diag(efficiency), EDGES), efficiency * VALUES)
    with pytest.raises(ju.InputError, match="same_losses"):
        result.flux(100 * efficiency, 1.0)
    for merged, area in ((result, efficiency), (result.rebin([0, 3, 8]), [10 / 30, 44 / 70])):
        once = merged.flux(100 * np.array(area), 1.0, same_losses=True)
        np.testing.assert_allclose(once.values, merged.flux(100, 1.0).values)
    np.testing.assert_allclose(result.flux(VALUES, 1, per_width=False, same_losses=False).values, 1)


def test_a_result_without_a_covariance_gives_those_of_its_sums():
    large, whole = estimate(kind=Large, covariance=None), estimate()
    area = EffectiveArea(VALUES, VALUES / 10, ju.Grid(EDGES))
    for operation in (lambda r: r, lambda r: r.density().normalise(), lambda r: r.flux(area, 2.0)):
        assert operation(large).covariance is None and "68%" not in str(operation(large))
        merged, wanted = (operation(each).rebin([0, 3, 8]) for each in (large, whole))
        np.testing.assert_allclose(merged.covariance, wanted.covariance)
        np.testing.assert_allclose(merged.interval(), wanted.interval())
        assert merged.compare(wanted.values).chi2 == pytest.approx(0)
    sparse = Sparse.from_scipy(scipy.sparse.csr_array(PAIRS))
    np.testing.assert_allclose(whole.covariance_of(sparse), whole.covariance_of(PAIRS.tolist()))


def test_operations_under_jit_and_grad():
    def chain(result):
        return result.flux(VALUES, 2.0).rebin(np.array([0.0, 1, 3, 8])).normalise()

    traced, concrete = jax.jit(lambda r: (chain(r), chain(r).interval()))(estimate()), chain(estimate())
    np.testing.assert_allclose(traced[0].covariance, concrete.covariance)
    np.testing.assert_allclose(traced[1], concrete.interval())
    jacobian = jax.jit(jax.jacobian(lambda values: chain(estimate(values)).values))(VALUES)
    np.testing.assert_allclose(concrete.covariance, jacobian @ COVARIANCE @ jacobian.T)
    slope = jax.jit(jax.grad(lambda theory: estimate().compare(theory).chi2))(VALUES + 1)
    np.testing.assert_allclose(slope, 2 * np.linalg.solve(COVARIANCE, np.ones(4)))


def test_operations_on_a_batch_equal_those_on_each():
    batch = estimate(np.array([VALUES, VALUES[::-1]]), np.array([COVARIANCE, 2 * COVARIANCE]))
    single = estimate(VALUES[::-1], 2 * COVARIANCE)
    together, alone = (each.rebin([0, 1, 3, 8]).normalise() for each in (batch, single))
    np.testing.assert_allclose(together.covariance[1], alone.covariance)
    np.testing.assert_allclose(np.array(together.interval())[:, 1], alone.interval())
    assert together.compare([1, 1, 1]).chi2[1] == pytest.approx(alone.compare([1, 1, 1]).chi2)


def test_a_derived_result_is_saved_whole(tmp_path):
    result = ju.iterative_bayes(ju.Response(np.eye(4) / 2, EDGES), VALUES).flux(3, 2).rebin([0, 3, 8]).normalise()
    result.save(tmp_path / "result.npz")
    loaded = ju.load(tmp_path / "result.npz")
    assert eqx.tree_equal(loaded, result) and str(loaded) == str(result)


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (lambda r: r.rebin([0, 2, 8]), "2 .* is no edge"),
        (lambda r: r.rebin([0, 3, 9]), "9.* is no edge"),
        (lambda r: r.rebin([0, 3], [0, 1]), "each of the 1 axes"),
        (lambda r: r.project("energy"), "axes to keep"),
        (lambda r: r.select("p"), "no species 'p'"),
        (lambda r: r.scale([1, 2]), "factor must be one number or one for each of 4"),
        (lambda r: r.scale(np.nan), "finite"),
        (lambda r: r.scale(0).normalise(), "positive total"),
        (lambda r: r.density().density(), "already"),
        (lambda r: r.flux(1, 1).flux(1, 1), "already"),
        (lambda r: r.flux(1, 0), "live_time must be positive"),
        (lambda r: r.flux(EffectiveArea(VALUES, VALUES, ju.Grid(2 * EDGES)), 1), "other bin edges"),
        (lambda r: r.compare([1, 2]), "theory must"),
        (lambda r: r.compare(VALUES, fitted_parameters=4), "no degree of freedom"),
        (lambda r: r.covariance_of(np.eye(3)), "matrix must have shape"),
        (lambda r: r.interval(95), "between 0 and 1"),
    ],
)
def test_bad_input_is_refused_by_name(operation, cause):
    with pytest.raises(ju.InputError, match=cause):
        operation(estimate())


def test_the_errors_of_one_simulation_count_once_in_a_flux():
    random = np.random.default_rng(0)
    true, edges = random.uniform(0, 2, 4000), [0, 1, 2]
    detected, other = random.random((2, 4000)) < 0.1 + 0.2 * true
    result = ju.iterative_bayes(ju.Response.from_events(true, true, edges, edges, None, detected), [900, 2000])
    same, second = (
        result.flux(ju.effective_area(true, edges, 5.0, detected=each), 1.0, same_losses=True)
        for each in (detected, other)
    )
    np.testing.assert_allclose(same.errors, result.flux(5.0, 1.0).errors)
    assert (second.errors / second.values > 1.2 * same.errors / same.values).all()
