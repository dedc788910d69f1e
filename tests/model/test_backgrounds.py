import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold import Systematic

PERFECT = ju.Response(np.eye(2))
JOINED = ju.Response.join_datasets({"a": PERFECT, "b": PERFECT}, {"a": 1, "b": 0.5})
BACKGROUNDS = {"top": [100, 100], "fakes": [50, 50]}
NOTHING = [0, 0]


def test_the_errors_of_two_backgrounds_add_and_do_not_multiply():
    rates = [Systematic.background(name, 0.2, of=name) for name in BACKGROUNDS]
    model = ju.Model(PERFECT, background=BACKGROUNDS, systematics=rates)
    np.testing.assert_allclose(model.fold(NOTHING, {"top": 1.5, "fakes": -2}), 150 + 20 * 1.5 - 10 * 2)


@pytest.mark.parametrize("factor", [0, 0.02, 1e5])
def test_a_normalisation_multiplies_a_background_with_its_other_errors(factor):
    systematics = [Systematic.normalisation("norm", of="top"), Systematic.background("rate", 0.2)]
    model = ju.Model(PERFECT, background=BACKGROUNDS, systematics=systematics)
    np.testing.assert_allclose(model.fold(NOTHING, {"norm": factor, "rate": 1}), 1.2 * (100 * factor + 50))


def test_one_name_moves_the_response_and_a_background_in_the_data_sets_that_it_names():
    systematics = [
        Systematic.from_responses("scale", {"b": 0.9 * np.eye(2)}),
        Systematic.from_backgrounds("scale", {"top": {"a": [12, 13]}}, {"top": {"a": [9, 9]}}),
        Systematic.background("scale", 0.5, of="fakes"),
    ]
    model = ju.Model(JOINED, background={"top": {"a": [10, 10]}, "fakes": {"b": [2, 4]}}, systematics=systematics)
    assert model.nuisance_names == ("scale",)
    np.testing.assert_allclose(model.fold([100, 200], {"scale": 1}), [112, 213, 45 + 3, 90 + 6])
    np.testing.assert_allclose(model.fold([100, 200], {"scale": -1}), [109, 209, 55 + 1, 110 + 2])


def test_a_background_without_a_name_varies_by_data_set():
    systematics = [
        Systematic.from_backgrounds("shape", {"b": [12, 9]}),
        Systematic.from_replicas("pdf", backgrounds=[{"b": [9, 10]}, {"b": [11, 10]}]),
    ]
    model = ju.Model(JOINED, background={"b": [10, 10]}, systematics=systematics)
    np.testing.assert_allclose(model.fold(NOTHING, {"shape": 1, "pdf 2": 1}), [0, 0, 13, 9])


@pytest.mark.parametrize(
    ("systematic", "cause"),
    [
        (Systematic.background("ice", 0.1, of="tpo"), r"'ice' names the background 'tpo'.*\['top', 'fakes'\]"),
        (Systematic.normalisation("ice", of=["top", "tpo"]), "'ice' names the background 'tpo'"),
        (Systematic.from_backgrounds("ice", {"tpo": [1, 2]}), "'ice' names the background 'tpo'"),
        (Systematic.from_replicas("ice", backgrounds={"tpo": [[1, 2], [2, 2]]}), "'ice' names the background 'tpo'"),
        (Systematic.from_backgrounds("ice", down={"top": [1, 2, 3]}), r"'ice', for the background 'top'.*\(3,\)"),
        (Systematic.from_replicas("ice", backgrounds={"top": [[1], [2]]}), r"'ice', for the background 'top'.*\(1,\)"),
        (Systematic.background("ice", [0.1, 0.1, 0.1]), "'ice' has weights of shape"),
    ],
)
def test_a_systematic_that_does_not_fit_the_backgrounds_is_named(systematic, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.Model(PERFECT, background=BACKGROUNDS, systematics=systematic)
