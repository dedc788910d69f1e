import numpy as np
import pytest
from scipy.ndimage import label

import jaxunfold as ju

AXES = [np.linspace(-4, 4, 17), np.linspace(-4, 4, 13)]


@pytest.mark.parametrize("seed", range(4))
def test_merged_bins_are_full_and_full_cells_stay_apart(seed):
    random = np.random.default_rng(seed)
    points, weights = random.normal(size=(5000, 2)), random.lognormal(0, 0.3, 5000)
    merged = ju.MergedGrid.fit(points, AXES, weights, min_events=25)
    counts, cells = merged.count(points, weights), merged.grid.count(points, weights)
    assert (counts**2 / counts.variance).min() >= 25
    assert counts.sum() == pytest.approx(cells.sum())
    full = (cells > 0) & (cells**2 >= 25 * cells.variance)
    assert len(set(merged.groups[full])) == full.sum() < merged.size
    assert all(label(merged.groups.reshape(16, 12) == k, np.ones((3, 3)))[1] == 1 for k in range(merged.size))
    assert merged.index([[9, 0]]) == -1
    response = ju.Response.from_events(points[:, 0], points, [-9, 0, 9], merged, weights)
    np.testing.assert_allclose(response.matrix @ response.simulated, counts)


def test_too_few_events_are_refused():
    with pytest.raises(ju.InputError, match="fewer than min_events"):
        ju.MergedGrid.fit([0.5, 1.5], [0, 1, 2])
