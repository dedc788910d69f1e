"""Small problems share programs, and no result depends on that."""

import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core import call_padded, compiling, padding
from jaxunfold.model import Model
from tests.problems import COUNTS, EDGES, MATRIX, TRUTH, smearing

RESPONSE = ju.Response(MATRIX, EDGES)
BACKGROUND = np.linspace(8, 2, 12)


def with_systematics():
    systematics = [
        ju.Systematic.from_responses("resolution", up=smearing(sigma=0.55), down=smearing(sigma=0.47)),
        ju.Systematic.rate("luminosity", 0.03),
    ]
    return ju.unfold(RESPONSE, COUNTS + BACKGROUND, background=BACKGROUND, systematics=systematics)


def sparse_on_and_off():
    """With merged reco bins, and a linear fit that is negative in a bin."""
    response = ju.Response.from_migrations(np.round(smearing(reco_bins=18) * TRUTH / 4), TRUTH / 4, EDGES)
    on = np.array([9, 14, 12, 11, 6, 3, 1, 0, 0, 0, 0, 0, 1, 0, 2, 1, 0, 1])
    result = ju.unfold(response, on, ju.OffRegion(np.tile([2, 5, 3], 6), 0.3))
    assert result.model.groups is not None and (result.record.intervals.centre < 0).any()
    return result


def normal_on_two_axes():
    matrix = np.kron(smearing(EDGES[:4], 4), smearing(EDGES[:3], 3))
    counts = np.random.default_rng(0).poisson(matrix @ TRUTH).astype(float)
    likelihood = ju.Gaussian(np.diag(counts) + 0.01 * np.outer(counts, counts))
    return ju.unfold(ju.Response(matrix, [EDGES[:4], EDGES[:3]]), counts, likelihood=likelihood)


def bayes():
    return ju.iterative_bayes(RESPONSE, ju.Counts(COUNTS, 2 * COUNTS), background=BACKGROUND)


@pytest.mark.parametrize("case", [with_systematics, sparse_on_and_off, normal_on_two_axes, bayes])
def test_results_do_not_depend_on_the_padding(case, monkeypatch):
    padded = case()
    monkeypatch.setattr(padding, "SIZES", ())
    plain = case()
    assert jax.tree.map(np.shape, jax.tree.leaves(padded)) == jax.tree.map(np.shape, jax.tree.leaves(plain))

    def numbers(result):
        matrices = [result.covariance, result.comparison_covariance(), *result.breakdown().values()]
        vectors = [result.values, *result.interval(), *result.interval(0.95)]
        scaled = [*(np.array(matrices) / np.outer(plain.errors, plain.errors)), np.array(vectors) / plain.errors]
        return np.concatenate([*scaled, result.smearing, [result.ndof, *result.pulls.values()]], None)

    np.testing.assert_allclose(numbers(padded), numbers(plain), rtol=0, atol=1e-8)
    # Beside a common error, a change of the counts in their last digit moves the deviance by 1e-6.
    assert padded.p_value == pytest.approx(plain.p_value, abs=1e-6 if case is normal_on_two_axes else 1e-8)


class Dispatched(Exception):
    """Carries the structure and the shapes for which a program would be compiled."""


@pytest.mark.parametrize("method, wanted", [(ju.unfold, 4), (ju.iterative_bayes, 3)])
def test_twenty_binnings_share_programs(method, wanted, monkeypatch):
    def stop(self, *arguments):
        leaves, structure = jax.tree.flatten(arguments)
        raise Dispatched(structure, *map(np.shape, leaves))

    monkeypatch.setattr(compiling.compiled, "__call__", stop)
    programs = set()
    for bins in range(5, 25):
        edges = np.linspace(0, 6, bins + 1)
        response = ju.Response(smearing(edges, 2 * bins), edges)
        systematics = [ju.Systematic.rate(f"rate {k}", 0.01) for k in range(1 + bins % 4)]
        with pytest.raises(Dispatched) as call:
            method(response, np.ones(2 * bins), systematics=systematics)
        programs.add(call.value.args)
    assert len(programs) == wanted


class Own(ju.Poisson):
    """May count its bins."""


@pytest.mark.parametrize(
    "parts, reco",
    [
        ({}, 16),
        ({"likelihood": Own()}, 12),
        ({"systematics": [ju.Systematic.from_function("own", lambda xi: 1 + xi * BACKGROUND / 100, ju.Normal())]}, 12),
    ],
)
def test_a_user_s_code_sees_no_padding(parts, reco):
    model = Model(RESPONSE, **parts)
    assert call_padded(lambda seen: seen.response.shape[0], model.room(24), model.bare) == reco
