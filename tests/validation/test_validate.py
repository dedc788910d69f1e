import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core.arrays import replace
from jaxunfold.validation.quality import quality
from jaxunfold.validation.stresses import broad_stresses, own_factors
from jaxunfold.validation.truths import folded_finely, refined

EDGES = np.arange(5.0)
UNBIASED = {"using": ju.iterative_bayes, "iterations": 30, "n": 200}


def simulate(seed, slope=1.5, shift=0.0, events=200_000):
    random = np.random.default_rng(seed)
    true = random.exponential(slope, events)
    true = true[true < 4]
    reco = true + shift + random.normal(0, 0.3, len(true))
    return ju.Response.from_events(true, reco, true_bins=EDGES, reco_bins=np.linspace(0, 4, 9))


def statuses(validation):
    return {check.name: check.status for check in validation.checks}


def test_a_sound_fit_passes_and_an_over_regularised_one_fails(stored):
    data = stored("sparse")
    response = ju.Response(data["response"], simulated=data["simulated"])
    sound, stiff = (
        ju.validate(ju.Model(response, ju.LogTikhonov(tau, 1.0)), data["toys"][0], n=128) for tau in (0.1, 1e-6)
    )
    assert sound.passed and statuses(sound)["bottom line"] == "pass" and statuses(sound)["closure"] == "not run"
    assert not stiff.passed and statuses(stiff)["stress: bump"] == "FAIL" and "smooth less" in str(stiff)
    assert (response.matrix @ sound.studies["nominal"].truth).sum() == pytest.approx(data["toys"][0].sum())


def test_the_default_passes_where_smooth_hides_a_narrow_feature(stored):
    data = stored("prompt")
    response = ju.Response(data["response"], data["true_edges"], data["reco_edges"], data["simulated"])
    default, smooth = (ju.validate(response, data["toys"][0], assume=assume) for assume in ("resolved", "smooth"))
    assert default.passed and not smooth.passed
    assert statuses(smooth)["stress: narrow bump"] == statuses(smooth)["stress: narrow dip"] == "FAIL"
    assert "the best hidden is" in str(smooth) and "in the worst bin" in str(smooth)


def test_closure_sees_a_simulation_that_differs():
    response = simulate(0)
    found = [
        statuses(ju.validate(response, truth=response.simulated / 20, independent=other, **UNBIASED))["closure"]
        for other in (simulate(1), simulate(1, shift=0.15))
    ]
    assert found == ["pass", "FAIL"]


def test_stresses_change_the_shape_inside_wide_bins():
    response, steeper = simulate(0, events=2_000_000), simulate(1, slope=0.75, events=2_000_000)
    stresses = broad_stresses(response)
    for name, stress in {"own": lambda x: np.exp(-x / 1.5), "flat": [2] * 4}.items():
        stresses[name] = own_factors(name, stress, response)
    spectrum = refined(response, response.simulated)
    cases = {name: folded_finely(ju.Model(response), spectrum * factors) for name, factors in stresses.items()}
    truth, expected = cases["own"]
    wanted = steeper.matrix @ steeper.simulated * truth.sum() / steeper.simulated.sum()
    assert abs(expected / wanted - 1).max() < 0.02 < 0.08 < abs(response.matrix @ truth / wanted - 1).max()
    np.testing.assert_allclose(cases["flat"][1], 2 * response.matrix @ response.simulated)


def test_errors_that_are_too_small_fail_the_bottom_line():
    def boastful(response, counts):
        result = ju.iterative_bayes(response, counts, 30)
        return replace(result, covariance=result.covariance / 9)

    response = ju.Response(simulate(0).matrix, EDGES, simulated=[5000, 2500, 1200, 600])
    found = statuses(ju.validate(response, using=boastful, n=50))
    assert found["bottom line"] == found["coverage"] == "FAIL"


def test_purity_stability_and_conditioning():
    response = ju.Response([[0.9, 0.3], [0.1, 0.7]], [0, 1, 2], [0, 1, 2])
    found = quality(response, np.array([100.0, 200]), np.array([150.0, 150]))
    np.testing.assert_allclose([found.purity, found.stability], [[90 / 150, 140 / 150], [0.9, 0.7]])
    cosine = 0.34 / np.sqrt(0.82 * 0.58)
    assert found.condition == pytest.approx(np.sqrt((1 + cosine) / (1 - cosine))) and found.modes == 2


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    response, name = simulate(0), r"<script>$\oops$"
    counts = np.round(response.matrix @ response.simulated / 50)
    validation = ju.validate(response, counts, stresses={name: [1, 1, 1, 2]}, **UNBIASED)
    validation.save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert validation.verdict in page and "<script>" not in page and "stress: &lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/png;"] * 3
    assert not plt.get_fignums() and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs a spectrum"),
        ({"truth": [0, 0]}, "gives no counts"),
        ({"truth": [9, 9], "n": 5}, "at least 50"),
        ({"truth": [9, 9], "stresses": {"dip": [1, -1]}}, r"stresses\['dip'\] must be zero or more"),
        ({"truth": [9, 9], "independent": ju.Response(np.eye(3))}, "independent must be"),
    ],
)
def test_bad_input_is_refused_by_name(options, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.validate(ju.Response(np.eye(2)), **options)


@pytest.fixture(scope="module")
def collider():
    """An open last bin, events from below the first edge, and a fifth of fakes."""
    random = np.random.default_rng(0)
    true = random.exponential(2, 1_000_000)
    reco = random.normal(true, 0.5)
    true[:200_000] = np.nan
    return ju.Response.from_events(true, reco, np.r_[1:6, np.inf], np.r_[np.linspace(1, 6, 11), np.inf])


@pytest.mark.parametrize(("fault", "check"), [("open bin", "harder tail"), ("fakes", "cutoff"), ("first edge", "bump")])
def test_what_a_method_takes_from_the_simulation_fails(collider, fault, check):
    outside = collider.outside if fault == "fakes" else collider.folding.outside
    matrix = collider.matrix if fault == "fakes" else collider.folding.matrix
    matrix = matrix + (fault != "first edge") * outside.columns.T @ outside.anchors

    def least_squares(response, counts):
        counts = np.asarray(counts)
        covariance = np.linalg.inv(matrix.T / counts @ matrix)
        return covariance @ matrix.sum(axis=0), covariance

    validation = ju.validate(collider, truth=collider.simulated / 3, using=least_squares, n=50)
    study = validation.studies[check]
    assert not validation.passed and abs(study.bias_in_errors).max() > 3


def test_the_default_passes_with_open_bins_fakes_and_events_from_outside(collider):
    validation = ju.validate(collider, truth=collider.simulated / 3, n=100)
    assert validation.passed and {"harder tail", "softer tail"} < set(validation.studies)
