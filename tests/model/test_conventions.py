"""Systematics and backgrounds mean what physicists mean by them."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxunfold as ju
from jaxunfold import Systematic
from jaxunfold.validation.analyses import quietly

METHODS = {
    "unfold": ju.unfold,
    "fit": lambda response, counts, **parts: ju.fit(ju.Model(response, **parts), counts),
}
PERFECT = ju.Response(0.5 * np.eye(2))


def relative(result, source):
    return np.diag(result.breakdown(by="group")[source]) ** 0.5 / result.values


@pytest.mark.parametrize("method", METHODS)
def test_p_values_are_uniform_with_an_unprofiled_variation_that_a_control_region_sees(method):
    random = np.random.default_rng(1)
    matrix = 0.4 * np.kron(np.eye(2), np.ones((2, 1)))
    response = ju.Response.join_datasets({"signal": ju.Response(matrix), "control": ju.Response(np.zeros((6, 2)))})
    nominal = np.r_[np.full(4, 500.0), np.full(6, 2e4)]
    other = nominal * np.linspace(1.05, 1.25, 10)
    parts = {"background": nominal, "systematics": Systematic.from_backgrounds("generator", other, profiled=False)}

    def p_value(xi, factors=1.0):
        means = response.matrix @ [1e4, 5e3] + nominal + xi * (other - nominal)
        with quietly():
            return METHODS[method](response, random.poisson(means * factors), **parts).p_value

    assert stats.kstest([p_value(xi) for xi in random.normal(size=150)], "uniform").pvalue > 0.01
    assert all(p_value(xi, np.r_[np.ones(9), 1.3]) < 1e-9 for xi in (-2, 2))


@pytest.mark.parametrize("about_mean", [False, True])
def test_replicas_count_their_distance_from_the_nominal(about_mean):
    changes = 0.1 + 0.02 * stats.zscore(np.arange(40), ddof=1)
    replicas = [PERFECT.matrix * (1 + change) for change in changes]
    systematic = Systematic.from_replicas("pdf", replicas, about_mean=about_mean, profiled=False)
    result = ju.unfold(PERFECT, [1e6, 1e6], systematics=systematic)
    assert relative(result, "pdf") == pytest.approx(0.02 if about_mean else 0.1033, rel=0.01)


def test_flux_universes_move_a_cross_section():
    random = np.random.default_rng(2)
    true = random.uniform(0, 1, 20_000)
    events = true, random.normal(true, 0.02).clip(0, 0.999), [0, 0.5, 1], np.linspace(0, 1, 5)
    changes = 0.08 * stats.zscore(random.normal(size=10), ddof=1)
    universes = [ju.Response.from_events(*events, reco_weights=np.full(len(true), 1 + change)) for change in changes]
    response = ju.Response.from_events(*events)
    result = ju.unfold(response, response.count(events[1]), systematics=Systematic.from_replicas("flux", universes))
    assert relative(result, "flux") == pytest.approx(0.08, rel=0.02)


def test_a_plain_number_is_an_exact_background_beside_counts():
    response = ju.Response.join_datasets({"signal": PERFECT, "control": ju.Response(np.zeros((1, 2)))})
    background = {"top": {"signal": ju.Counts([100.0, 100.0], [4.0, 4.0]), "control": [3000]}}
    model = ju.Model(response, background=background, systematics=Systematic.normalisation("rate", of="top"))
    result = ju.fit(model, {"signal": [600, 600], "control": [3000]})
    assert result.nuisance_errors["rate"] == pytest.approx(3000**-0.5, rel=1e-3)


def test_from_events_refuses_a_derivative_by_the_measured_values():
    values, reco = np.random.default_rng(3).normal(size=(2, 1000))

    def weight(shift):
        return Systematic.from_events("x", values, reco + shift, [-5, 0, 5], ju.Normal()).weights(1.0)[0]

    with pytest.raises(ju.InputError, match="traced"):
        jax.grad(weight)(0.0)
