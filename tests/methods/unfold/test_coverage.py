"""The promise of each `assume`, on a sample of the cases of `benchmarks.coverage`."""

import numpy as np
import pytest

import jaxunfold as ju
from benchmarks import features, measurements, p_values, scenarios, trials

SEED = 31


def response_of(case):
    return ju.Response(case.matrix, case.fine_edges, case.reco_edges, case.simulated)


def study_of(case, n=300, **options):
    return ju.toys(response_of(case), case.fine_truth, n, levels=[0.95], bins=case.edges, **options)


def worst_of(trial):
    study = ju.toys(trial.response, np.zeros(64), 300, expected=trial.expected, levels=[0.95], **trial.options)
    low, high = study.intervals[1]
    return ((low <= trial.truth) & (trial.truth <= high)).mean(axis=0).min()


@pytest.mark.parametrize("resolution", features.RESOLUTIONS)
def test_features_that_the_simulation_lacks_are_covered(resolution):
    for case in features.cases(SEED):
        if case.resolution == resolution and case.significance in (5, 40):
            study = study_of(case)
            assert study.coverage.min() > 0.5 and study.coverage_at(0.95).min() > 0.87, case[:3]


def test_lines_edges_and_endpoints_are_followed():
    for case in features.sharp_cases(SEED):
        if case.resolution == 0.4:
            study = study_of(case)
            assert study.coverage_at(0.95).min() > 0.85, case[:3]
            assert (study.intervals >= 0).all()
            assert (study.intervals[1, 0][:, case.truth == 0] == 0).mean(axis=0).min(initial=1) > 0.9


@pytest.mark.parametrize("resolution", [0.2, 0.8])
def test_sharp_features_are_followed_beside_each_other(resolution):
    for case in features.crowded_cases(SEED):
        if case.resolution == resolution:
            assert study_of(case).coverage_at(0.95).min() > 0.85, case[:3]


def test_a_line_that_the_pilot_partly_absorbs_is_followed():
    for case in features.sharp_cases(SEED):
        if case.resolution == 1.5 and case.kind == "line":
            assert study_of(case).coverage_at(0.95).min() > 0.85, case[:3]


@pytest.mark.parametrize(("resolution", "least"), [(0.4, 0.83), (0.8, 0.68)])
def test_faint_lines_and_steps_are_mostly_covered(resolution, least):
    for case in features.faint_cases(SEED):
        if case.resolution == resolution:
            assert study_of(case).coverage_at(0.95).min() > least, case[:3]


def test_patterns_that_the_counts_show_are_followed():
    for trial in list(measurements.patterns(SEED))[:4]:
        assert worst_of(trial) > 0.8, trial.name


def test_a_rough_simulation_is_not_inherited():
    for trial in measurements.rough_simulations(SEED):
        assert worst_of(trial) > 0.85, trial.name


def test_the_published_rough_simulation_is_not_inherited(public_data):
    data = np.load(public_data / "rough-simulation" / "problem.npz")
    response = ju.Response(data["response"], data["edges"], simulated=data["simulated"])
    study = ju.toys(response, data["truth"], 200, expected=data["toys"].mean(0), levels=[0.95], bins=data["edges"][::4])
    assert study.coverage_at(0.95).min() > 0.85


def test_the_prior_does_not_depend_on_the_reported_bins():
    trial = next(measurements.few_readings(SEED))
    edges = trial.options["bins"]
    wide, finer = (ju.unfold(trial.response, trial.expected, bins=bins) for bins in (edges, None))
    merged = finer.rebin(edges)
    np.testing.assert_allclose(wide.errors, merged.errors, rtol=0.1)
    assert (abs(wide.values - merged.values) < 0.2 * wide.errors).all()


def test_a_true_model_is_rejected_at_the_stated_rate():
    listed = list(measurements.real_shapes(SEED))[:8]
    fit, comparison, statistical = np.mean([p_values.rejected(each, 250, k) for k, each in enumerate(listed)], axis=0)
    assert 0.02 < fit < 0.07 and 0.03 < comparison < 0.07 and 0.75 < statistical < 1.05


def test_smooth_truths_cost_little_width():
    for case in features.cases(SEED):
        if case.kind == "smooth":
            assert trials.measure(trials.of_case(case), 64).width < 1.5


def test_a_slight_excess_over_a_background_gives_limits():
    case = next(features.cases(SEED))
    background = np.full(len(case.matrix), 400.0)
    faint = case.fine_truth * 0.6 * np.sqrt(background.sum()) / case.expected.sum()
    result = ju.unfold(response_of(case), case.matrix @ faint + background, background, bins=case.edges)
    assert result.is_limit.all() and (result.significance < 1).all() and "upper limit" in str(result)
    bright = ju.unfold(response_of(case), case.expected + background, background, bins=case.edges)
    assert not bright.is_limit[0] and bright.significance[0] > 10


def test_toys_with_drawn_nuisances_are_covered():
    case = next(case for case in features.cases(SEED) if case[:3] == ("bump", 0.8, 5))
    x = (case.fine_edges[1:] + case.fine_edges[:-1]) / 2
    up, down = (trials.smeared(case.reco_edges, x * scale, 0.8) for scale in (1.01, 0.99))
    efficiency = case.matrix.sum(axis=0) / trials.smeared(case.reco_edges, x, 0.8).sum(axis=0)
    systematics = [
        ju.Systematic.from_responses("scale", up * efficiency, down * efficiency),
        ju.Systematic.background("noise", 0.2),
    ]
    study = study_of(case, systematics=systematics, background=np.full(len(up), 50.0), nuisances=True)
    assert study.coverage.min() > 0.5 and study.coverage_at(0.95).min() > 0.87


def test_smooth_is_sharper_than_iterative_bayes_and_covers():
    stored = [trials.of_scenario(name, scenarios.stored(name)) for name in ("prompt", "sparse", "cutoff")]
    found = trials.Outcome(*np.array([trials.measure(each, 300, assume="smooth") for each in stored]).T)
    assert ((found.mean_68 > 0.66) & (found.mean_68 < 0.88) & (found.worst_68 > 0.5) & (found.worst_95 > 0.85)).all()
    assert np.exp(np.log(found.score).mean()) < 0.8 and not found.failures.any()


@pytest.mark.parametrize(("assume", "kind"), [("nothing", "line"), ("falling", "endpoint")])
def test_strict_bounds_hold_for_sharp_features(assume, kind):
    case = next(case for case in features.sharp_cases(SEED) if case.resolution == 1.5 and case.kind == kind)
    assert study_of(case, 30, assume=assume).coverage_at(0.95).min() > 0.85


def test_strict_bounds_are_a_result_like_any_other(tmp_path):
    case = next(features.cases(SEED))
    rate = ju.Systematic.rate("rate", 0.1)
    plain, result = (
        ju.unfold(response_of(case), np.round(case.expected), None, each, case.edges, "falling") for each in ((), rate)
    )
    total = result.rebin(case.edges[[0, -1]])
    assert 0.09 < total.errors[0] / total.values[0] < 0.15 and (result.errors > plain.errors).all()
    np.testing.assert_allclose(result.scale(2).interval(0.9), 2 * np.array(result.interval(0.9)))
    assert "never rises" in str(result) and result.significance[0] > 5
    result.save(tmp_path / "saved")
    np.testing.assert_allclose(ju.load(tmp_path / "saved").interval(0.9), result.interval(0.9))
    with pytest.warns(ju.UnfoldingWarning, match="no spectrum that obeys"):
        rising = ju.unfold(response_of(case), np.round(case.expected[::-1]), bins=case.edges, assume="falling")
    assert not rising.converged
