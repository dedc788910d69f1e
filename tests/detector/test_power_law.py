import astropy.units as u
import numpy as np
import pytest
from scipy import integrate

import jaxunfold as ju


@pytest.mark.parametrize("index", [0, 1, 2.7])
@pytest.mark.parametrize("weights", [None, np.log1p])
def test_totals_are_integrals_of_the_power_law(index, weights):
    edges = np.array([0, 100, 300, 1000, 20_000, np.inf])
    totals = ju.GeneratedPowerLaw(index, (0.2, 50) * u.TeV, 1e6, weights).totals(edges * u.GeV)
    ends = np.clip(edges, 200, 50_000)
    weight = weights or np.ones_like
    integrals = [integrate.quad(lambda e: weight(e) * e**-index, *ends[k : k + 2], epsabs=0)[0] for k in range(5)]
    np.testing.assert_allclose(
        totals, 1e6 * np.array(integrals) / integrate.quad(lambda e: e**-index, 200, 5e4)[0], 1e-6
    )


def test_the_effective_area_of_selected_events_and_its_error():
    random = np.random.default_rng(0)
    power_law = ju.GeneratedPowerLaw(2, (1, 100), 20_000)
    areas = []
    for _ in range(100):
        energy = 1 / random.uniform(0.01, 1, 20_000)
        areas.append(ju.effective_area(energy[random.uniform(size=20_000) < 0.1], [1, 3, 100], 50, generated=power_law))
    values = np.array([area.values for area in areas])
    np.testing.assert_allclose(values.mean(axis=0), 5, rtol=0.01)
    np.testing.assert_allclose(values.std(axis=0), areas[0].errors, rtol=0.2)


@pytest.mark.parametrize(
    ("law", "events", "message"),
    [
        ((-2.7, (1, 9), 100), {}, "pass 2.7"),
        ((2, (9, 1), 100), {}, r"\(low, high\)"),
        ((2, (3, 9), 100), {}, "at least the selected events"),
        ((2, (1, 9) * u.TeV, 100), {}, "energy_range is in TeV"),
        ((2, (1, 9), 100), {"weights": [2.0]}, "the events have weights"),
    ],
)
def test_a_power_law_that_cannot_have_made_the_events_is_refused(law, events, message):
    with pytest.raises(ju.InputError, match=message):
        ju.Response.from_events([1.5], [1.5], [1, 2, 9], [1, 9], generated=ju.GeneratedPowerLaw(*law), **events)
