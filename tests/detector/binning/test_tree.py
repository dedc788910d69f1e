import numpy as np
import pandas as pd
import pytest

import jaxunfold as ju

EDGES = np.linspace(0, 1, 5)


def simulate(count, seed):
    """A poor proxy and two useless ones, on which a deep tree learns much noise."""
    random = np.random.default_rng(seed)
    true = random.uniform(size=count)
    return true, np.column_stack([true + random.normal(0, 0.5, count), random.normal(size=(count, 2))])


def apparent_resolving_power(tree, matrix):
    """How far the mean estimate moves from the first true bin to the last."""
    means = tree.estimates @ matrix / matrix.sum(axis=0)
    return means[-1] - means[0]


def plain_matrix(tree, true, features):
    counts = np.histogram2d(tree.index(features), true, (np.arange(tree.size + 1), EDGES))[0]
    return counts / counts.sum(axis=0)


@pytest.mark.parametrize("use", ["same", "subset", "superset", "discrete", "float32"])
def test_the_events_that_grew_a_tree_do_not_bias_its_response(use):
    convert = {"discrete": lambda x: np.round(8 * x), "float32": np.float32}.get(use, np.asarray)
    true, features = simulate(18_000, 0)
    features = convert(features)
    known = features[:, 1] > 0 if use == "superset" else slice(None)
    tree = ju.TreeBinning.fit(features[known], true[known], leaves=1000, min_events=2)
    used = np.random.default_rng(1).permutation(18_000)[: 12_000 if use == "subset" else None]
    response = ju.Response.from_events(true[used], features[used], EDGES, tree)
    new_true, new_features = simulate(100_000, 1)
    honest = apparent_resolving_power(tree, plain_matrix(tree, new_true, convert(new_features)))
    assert apparent_resolving_power(tree, plain_matrix(tree, true[used], features[used])) > honest + 0.04
    assert apparent_resolving_power(tree, response.matrix) == pytest.approx(honest, abs=0.02)
    assert (response.matrix @ response.simulated)[: tree.size].sum() == pytest.approx(len(used))
    if use == "same":
        assert response.matrix.sum(axis=1).min() > 0


def test_efficiency_is_kept_and_independent_events_lose_nothing():
    true, features = simulate(6000, 0)
    detected = np.random.default_rng(2).uniform(size=6000) < true
    features[~detected] = np.nan
    tree = ju.TreeBinning.fit(features, true, detected=detected, leaves=10)
    response = ju.Response.from_events(true, features, EDGES, tree, detected=detected)
    generated = np.histogram(true, EDGES)[0]
    np.testing.assert_allclose(response.simulated, generated)
    np.testing.assert_allclose(response.efficiency, np.histogram(true[detected], EDGES)[0] / generated)
    assert tree.size == 10 and tree.count(features[detected]).sum() == detected.sum()
    true, features = simulate(6000, 1)
    independent = ju.Response.from_events(true, features, EDGES, tree)
    np.testing.assert_allclose(independent.matrix, plain_matrix(tree, true, features))


def test_leaves_resolve_a_steep_spectrum_and_hold_enough_events():
    random = np.random.default_rng(0)
    energy = 10 ** random.uniform(-12, -7, 30_000)
    proxy, weights = energy * random.lognormal(0, 0.3, 30_000), energy**-2.7
    tree = ju.TreeBinning.fit(proxy, energy, weights, leaves=50, min_events=30)
    assert np.histogram(np.log10(tree.estimates), np.arange(-12, -6))[0].min() >= 5
    counts = tree.count(proxy, weights)
    assert (counts**2 / counts.variance).min() >= 30
    assert np.std(np.log(tree.predict(proxy) / energy)) < 0.35


def test_classes_and_named_columns():
    x, y = np.random.default_rng(0).uniform(size=(2, 3000))
    table, classes = pd.DataFrame({"x": x, "y": y}), 10 * (x > 0.5) + (y > 0.3)
    tree = ju.TreeBinning.fit(table, classes, classify=True, leaves=4)
    assert np.mean(tree.predict({"y": y, "unused": y, "x": x}) == classes) > 0.98
    np.testing.assert_array_equal(tree.index(table[["y", "x"]]), tree.index(table.to_numpy()))
    with pytest.raises(ju.InputError, match=r"lacks the columns \['y'\]"):
        tree.count(table.rename(columns={"y": "z"}))
    with pytest.raises(ju.InputError, match="2 columns"):
        tree.count([0.1, 0.2])


def test_a_seed_fixes_the_tree_and_a_saved_tree_still_knows_its_events(tmp_path):
    true, features = simulate(2000, 0)
    one, again, other = (ju.TreeBinning.fit(features, true, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(one.index(features), again.index(features))
    assert not np.array_equal(one.index(features), other.index(features))
    ju.save(one, tmp_path / "tree.npz")
    before, after = (ju.Response.from_events(true, features, EDGES, t) for t in (one, ju.load(tmp_path / "tree.npz")))
    np.testing.assert_array_equal(before.matrix, after.matrix)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": {"size": np.full(300, np.nan)}}, r"features\['size'\] must be finite"),
        ({"features": np.zeros((2, 300))}, "a row for each"),
        ({"features": np.ones(300)}, "no cut"),
        ({"target": np.ones(300)}, "different targets"),
        ({"weights": np.zeros(300)}, "weight is not zero"),
        ({"min_events": 1000}, "min_events"),
        ({"leaves": 1}, "leaves"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ju.InputError, match=message):
        ju.TreeBinning.fit(**{"features": np.arange(300), "target": np.arange(300)} | changes)
