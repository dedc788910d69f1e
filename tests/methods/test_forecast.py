import functools

import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core import jitted
from jaxunfold.detector.outside import Outside

EDGES = np.linspace(0, 10, 7)
RECO_EDGES = np.concatenate([[-np.inf], np.linspace(0, 10, 19), [np.inf]])
TRUTH = 2000 * np.exp(-0.4 * EDGES[1:])
MATRIX = ju.Response.from_functions(0.8, 1.0, EDGES, RECO_EDGES).matrix
SCALED = ju.Response.from_functions(0.8, 1.0, EDGES, 1.03 * RECO_EDGES).matrix
BACKGROUND = np.linspace(30, 10, 20)


def test_the_covariance_is_that_of_a_normal_posterior():
    """In the space of the counts, where a nuisance adds to their covariance."""
    modes = np.random.default_rng(0).normal(0, 0.3, (6, 8))
    systematics = [ju.Systematic.from_responses("scale", SCALED), ju.Systematic.rate("rate", 0.1, ju.Uniform(-2, 2))]
    found = ju.forecast(ju.Response(MATRIX), TRUTH, ju.OffRegion(BACKGROUND, 0.5), systematics, spread=modes)
    prior = (modes @ modes.T) * np.outer(TRUTH, TRUTH)
    shifts = np.array([(SCALED - MATRIX) @ TRUTH, 0.1 * 4 / 12**0.5 * MATRIX @ TRUTH])
    counts = MATRIX @ prior @ MATRIX.T + np.diag(MATRIX @ TRUTH + 0.75 * BACKGROUND) + shifts.T @ shifts
    wanted = prior - prior @ MATRIX.T @ np.linalg.solve(counts, MATRIX @ prior)
    np.testing.assert_allclose(found.covariance, wanted, rtol=1e-7)
    np.testing.assert_allclose(found.errors**2, wanted.diagonal())


def garbled(garbling, more=0.0, fakes=1.0):
    """A detector with feed-in, fakes and systematics, whose reco bins are then mixed by a matrix."""
    columns = np.array([0.2 * MATRIX[:, 0] ** 2, fakes * np.linspace(0, 0.01, 20)]) @ garbling.T
    outside = Outside(columns, np.array([np.eye(6)[0], np.ones(6)]), 0 * columns, np.array([0.5, 0]), ("low", "fakes"))
    response = ju.Response(garbling @ MATRIX, EDGES, simulated=TRUTH[::-1], outside=outside)
    systematics = [
        ju.Systematic.from_responses("scale", garbling @ SCALED),
        ju.Systematic.normalisation("norm", of="top"),
    ]
    return ju.forecast(response, TRUTH, {"top": garbling @ BACKGROUND, "more": more * np.ones(20)}, systematics)


@pytest.mark.parametrize("kind", ["smearing", "merging", "losses", "background", "fakes"])
def test_no_garbling_lowers_the_error_of_any_combination_of_bins(kind):
    random = np.random.default_rng(0)
    same = np.eye(20)
    before = garbled(same).covariance
    for size in np.geomspace(1e-3, 1, 20):
        changed = random.random(20) < max(size, 0.3)
        after = {
            "smearing": ((1 - size) * same + size * random.dirichlet(np.full(20, 0.2), 20).T,),
            "merging": (same[:, np.where(changed, random.integers(0, 20, 20), np.arange(20))],),
            "losses": (same * (1 - size * random.random(20)),),
            "background": (same, 100 * size * random.random(20)),
            "fakes": (same, 0.0, 1 + 10 * size * random.random(20)),
        }[kind]
        growth = np.linalg.eigvals(np.linalg.solve(before, garbled(*after).covariance)).real - 1
        assert growth.min() > -1e-9 and growth.max() > 1e-6


def errors_at(resolution):
    response = ju.Response.from_functions(0.8, resolution, EDGES, RECO_EDGES)
    return ju.forecast(response, TRUTH, BACKGROUND, ju.Systematic.rate("rate", 0.02)).errors


def test_a_worse_resolution_raises_every_error():
    assert (np.diff([errors_at(each) for each in np.linspace(0.2, 2, 19)], axis=0) > 0).all()


def test_pooling_gives_the_value_of_the_mean_and_the_gradient_of_the_batch():
    def forecast(efficiency):
        return ju.forecast(ju.Response(efficiency * MATRIX), TRUTH)

    def loss(efficiency):
        return forecast(efficiency).pooled(forecast(0.6))[0].errors.sum()

    value, slope = jitted(jax.value_and_grad(loss))(0.9)
    below, at, above = (forecast(0.6 + step).errors.sum() for step in (-1e-6, 0, 1e-6))
    assert value == pytest.approx(at) and slope == pytest.approx((above - below) / 2e-6)


def test_a_spread_of_another_length_is_refused():
    with pytest.raises(ju.InputError, match="spread"):
        ju.forecast(ju.Response(MATRIX), TRUTH, spread=[0.1, 0.2])


def test_wider_bins_sum_the_covariance():
    response, sums = ju.Response(MATRIX, EDGES), np.kron(np.eye(3), np.ones(2))
    wide = ju.forecast(response, TRUTH, bins=EDGES[::2]).covariance
    np.testing.assert_allclose(wide, sums @ ju.forecast(response, TRUTH).covariance @ sums.T)


def test_pooling_takes_the_noise_of_batches_out_whichever_sides_they_fill():
    random = np.random.default_rng(0)
    true = np.append(random.uniform(0, 10, 19_999), 10.5)
    reco = random.normal(true, 2.5)

    def forecast(rows):
        batch = ju.Simulation(true[rows], reco[rows]).soft(0.1, fraction=len(true[rows]) / len(true))
        return ju.forecast(batch.response(EDGES, RECO_EDGES), TRUTH)

    batches = [forecast(slice(start, None, 100)) for start in range(100)]
    pooled = functools.reduce(lambda earlier, batch: batch.pooled(earlier, 0.95)[1], batches)
    whole = forecast(slice(None)).errors.mean()
    assert np.mean([each.errors for each in batches]) < 0.7 * whole and pooled.errors.mean() > 0.95 * whole
