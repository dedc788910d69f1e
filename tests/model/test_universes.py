import numpy as np
import pytest

import jaxunfold as ju
from tests.problems import COUNTS, EDGES, MATRIX, TRUTH

RESPONSE = ju.Response(MATRIX, EDGES, simulated=TRUTH)
BACKGROUND = np.linspace(60, 5, 12)
RANDOM = np.random.default_rng(0)
DRAWS = RANDOM.normal([0.3, 0, 0], size=(10_000, 3))
FACTORS = 1 + 0.05 * DRAWS @ np.linspace(-1, 1, 6) ** np.arange(3)[:, None]
MATRICES = MATRIX * FACTORS[:, None]
BACKGROUNDS = BACKGROUND * (1 + 0.1 * DRAWS[:, :1])


def shifts(result, values, changes=MATRICES - MATRIX, of_background=BACKGROUNDS - BACKGROUND):
    return -(changes @ values + of_background) @ result.linearisation.gain.T / np.sqrt(len(changes) - 1)


def test_ten_thousand_universes_have_their_covariance_in_every_method(tmp_path):
    flux = ju.Systematic.from_replicas("flux", MATRICES, BACKGROUNDS, profiled=False)
    counts = MATRIX @ TRUTH + BACKGROUND
    model = ju.Model(RESPONSE, background=BACKGROUND, systematics=flux)
    assert model.nuisance_names == ("flux mode 1", "flux mode 2", "flux mode 3")
    ju.unfold(RESPONSE, counts, BACKGROUND, model.systematics).save(tmp_path / "result.npz")
    for result, tolerance in (
        (ju.fit(model, counts), 1e-4),
        (ju.iterative_bayes(RESPONSE, counts, 4, BACKGROUND, systematics=model.systematics), 1e-4),
        (ju.load(tmp_path / "result.npz"), 0.03),
    ):
        rows = shifts(result, TRUTH)
        errors = np.linalg.norm(rows, axis=0)
        assert np.abs((result.breakdown()["flux"] - rows.T @ rows) / np.outer(errors, errors)).max() < tolerance
        assert result.record.modes["flux"].shape == (3, 10_000)


def test_universes_are_shared_by_name_within_a_model_and_between_results():
    def bayes(matrices, backgrounds):
        flux = [ju.Systematic.from_replicas("flux", matrices), ju.Systematic.from_replicas("flux", None, backgrounds)]
        return ju.iterative_bayes(RESPONSE, MATRIX @ TRUTH + BACKGROUND, 4, BACKGROUND, systematics=flux)

    inputs = {
        "a": (MATRICES[:150], BACKGROUNDS[:150]),
        "b": (MATRIX * FACTORS[:150, None, ::-1] ** 2, BACKGROUNDS[150:300]),
    }
    results = {name: bayes(*own) for name, own in inputs.items()}
    rows = np.hstack([shifts(results[k], TRUTH, own[0] - MATRIX, own[1] - BACKGROUND) for k, own in inputs.items()])
    joined = ju.join(results)
    assert np.allclose(joined.breakdown()["flux"], rows.T @ rows, rtol=1e-4)
    again = ju.join({"both": joined, "b": results["b"].scale(2.0)})
    assert np.allclose(again.covariance[:12, 12:], 2 * rows.T @ rows[:, 6:], rtol=1e-4)
    with pytest.raises(ju.InputError, match="different numbers of universes"):
        ju.join(results | {"c": results["a"].with_source("other", TRUTH), "d": bayes(MATRICES[:3], BACKGROUNDS[:3])})
    with pytest.raises(ju.InputError, match="differ in their numbers of replicas"):
        bayes(MATRICES[:150], BACKGROUNDS[:3])


def test_the_noise_of_universes_does_not_measure_them():
    def sampled(factor):
        events = RANDOM.poisson(factor * MATRIX * 2000)
        return ju.Response(events / 2000, EDGES, simulated=TRUTH, variance=events / 2000**2)

    flux = ju.Systematic.from_replicas("flux", [sampled(1 + 0.05 * k) for k in (1, -1) * 60])
    model = ju.Model(RESPONSE, systematics=flux)
    total = ju.fit(model, 300 * COUNTS.sum() / (MATRIX @ TRUTH).sum() * MATRIX @ TRUTH).rebin(EDGES[::6])
    assert np.isclose(total.errors / total.values, 0.05, rtol=0.1)


def test_a_file_that_holds_each_of_many_replicas_opens_as_it_was(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxunfold.model.systematics.universes.MOST_REPLICAS", 200)
        model = ju.Model(RESPONSE, systematics=ju.Systematic.from_replicas("flux", MATRICES[:101]))
        model.save(tmp_path / "model.npz")
    assert ju.load(tmp_path / "model.npz").nuisance_names == model.nuisance_names
