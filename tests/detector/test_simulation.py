import jax
import numpy as np
import pandas as pd
import pytest

import jaxunfold as ju

EDGES, RECO_EDGES = np.linspace(0, 4, 5), np.linspace(0, 4, 9)


def table(count):
    random = np.random.default_rng(0)
    true = random.uniform(-0.5, 4.5, count)
    flags = random.random((2, count)) < [[0.7], [0.9]]
    reco = np.where(flags[0], random.normal(true, 0.2), np.nan)
    return {"true": true, "reco": reco, "w": random.uniform(0.5, 2, count), "seen": flags[0], "signal": flags[1]}


def assert_same(a, b):
    for own, other in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-12)


def test_named_columns_flags_and_files_give_numpys_histograms(tmp_path):
    t = table(70_000)
    true, reco = (pd.DataFrame({"other": 0.0, "x": t[level]}) for level in ("true", "reco"))
    simulation = ju.Simulation(true, reco[::-1], pd.Series(t["w"]), fiducial=pd.Series(t["signal"]))
    response = simulation.response({"x": EDGES}, RECO_EDGES)
    signal = t["w"] * t["signal"]
    cells = np.histogram2d(t["reco"], t["true"], (RECO_EDGES, EDGES), weights=signal)[0]
    np.testing.assert_allclose(response.matrix, cells / np.histogram(t["true"], EDGES, weights=signal)[0])
    fakes = response.outside.columns[2] * response.simulated.sum()
    np.testing.assert_allclose(fakes, np.histogram(t["reco"], RECO_EDGES, weights=t["w"] - signal)[0])

    pd.DataFrame(t).to_parquet(tmp_path / "events.parquet")
    streamed = ju.Simulation(
        {"x": "true"},
        {"x": "reco"},
        lambda chunk: 1 * chunk["w"],
        "seen",
        fiducial=t["signal"],
        source=lambda: ju.io.iter_table(tmp_path / "events.parquet", rows=9000),
    )
    assert_same(streamed.response({"x": EDGES}, RECO_EDGES), response)
    np.testing.assert_array_equal(np.concatenate([streamed.at(each).weights for each in streamed.chunks()]), t["w"])


def test_a_placeholder_is_no_value():
    t = table(3000)
    edges = np.r_[-np.inf, RECO_EDGES]
    flagged = ju.Simulation(t["true"], t["reco"], None, t["seen"], fiducial=t["signal"])
    filled = np.where(t["signal"], t["true"], -999), np.nan_to_num(t["reco"], nan=9999)
    assert_same(flagged.replace(true=filled[0], reco=filled[1]).response(EDGES, edges), flagged.response(EDGES, edges))
    with pytest.warns(ju.UnfoldingWarning, match="true holds -999|reco holds 9999") as caught:
        assert_same(ju.Simulation(*filled).response(EDGES, edges), flagged.response(EDGES, edges))
    assert len(caught) == 2
    with pytest.raises(ju.InputError, match="weights holds -999"):
        flagged.replace(weights=np.where(t["signal"], 1, -999)).response(EDGES, edges)
    whole_numbers = np.arange(-2000.0, 2000)
    assert ju.Simulation(whole_numbers, whole_numbers).response([-2000, 2000], [-2000, 2000]).simulated == 4000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda good: ju.Simulation({"x": [1, 2]}, {"x": [1]}), "same events"),
        (lambda good: good.replace(weights=[1.0]), "same events"),
        (lambda good: good.replace(weight=[1, 1]), "not .'weight'"),
        (lambda good: good.replace(reco={"y": [1, 1]}), "no columns .'y'"),
        (lambda good: good.response({"y": EDGES}, EDGES), "lacks the columns .'y'"),
        (lambda good: good.replace(true=None).response(EDGES, EDGES), "no truth"),
        (lambda good: good.replace(reco=[1, np.nan], detected=[1, 1]).response(EDGES, EDGES), "must be finite"),
        (lambda good: ju.Simulation("a", "b").response(EDGES, EDGES), "need a source"),
        (lambda good: ju.Simulation("a", "b", source=iter([])), "must be a function"),
        (lambda good: ju.Simulation("a", "b", source=lambda: [{"a": [1]}]).response(EDGES, EDGES), "no column 'b'"),
    ],
)
def test_bad_simulations_are_refused(call, message):
    with pytest.raises(ju.InputError, match=message):
        call(ju.Simulation({"x": [1, 2]}, {"x": [1, 2]}))


@pytest.mark.parametrize("weight", [2, np.float32(2), np.int64(2)])
def test_any_number_is_one_weight_for_all(weight):
    assert ju.Simulation([0.5, 0.5], [0.5, 0.5], weight).response([0, 1], [0, 1]).simulated == [4]


def test_a_minibatch_is_at_most_all_events():
    with pytest.raises(ju.InputError, match="at most 1"):
        ju.Simulation([0.5], [0.5]).soft(0.1, fraction=10)
