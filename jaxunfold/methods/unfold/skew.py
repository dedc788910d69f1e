"""How lopsided each bin's posterior is: the power of f in which it is nearest to normal."""

import numpy as np

from jaxunfold._core.arrays import Array
from jaxunfold.methods.unfold.components import Components

LEAST_POWER = 1e-3
# Past this error in ln f the likelihood's wall may lie too far off for a derivative to see it.
WIDE = 1.0
PROBED_SIGMAS = 2.0


def powers(fits: Components, report: Array | None, paths: Array, widths: Array) -> Array:
    """[prior, bin]. `widths` are the errors of ln(bin), and `paths[prior, :, bin]` its covariance with x."""
    local = np.clip(_without_cubic_term(fits, report, paths, widths**2), LEAST_POWER, 1.0)
    wide = np.flatnonzero((widths > WIDE).any(axis=0))
    if len(wide):
        rows = np.eye(widths.shape[1])[wide] if report is None else report[wide]
        far = _through_far_point(fits, rows, paths[..., wide], widths[:, wide], local[:, wide])
        local[:, wide] = np.where(widths[:, wide] > WIDE, np.clip(far, local[:, wide], 1.0), local[:, wide])
    return local


def _within_bins(fits: Components, report: Array, changes: Array) -> Array:
    """For each reported bin, the mean of its own column of `changes` over the events in it."""
    return np.einsum("jm,km,kmj->kj", report, fits.values, changes) / (fits.values @ report.T)


def _without_cubic_term(fits: Components, report: Array | None, paths: Array, variance: Array) -> Array:
    size = fits.values.shape[1]
    squares = paths[:, :size] ** 2
    bend = 3 * fits.jacobian[..., :size] @ squares
    if fits.stiffness is not None:
        bend -= 2 * (fits.jacobian @ paths) ** 2 / (abs(fits.expected[..., None]) + 1e-100)
    cubic = np.einsum("kij,kij->kj", fits.weighted @ paths, bend)
    if report is not None:
        # The logarithm of a sum is itself curved along the path.
        cubic -= 3 * (_within_bins(fits, report, squares) - variance**2)
    return cubic / (3 * variance**2)


def _through_far_point(fits: Components, report: Array, paths: Array, widths: Array, guess: Array) -> Array:
    """The power that matches the objective's actual rise where `guess` puts an upper limit."""
    size = fits.values.shape[1]
    reach = np.minimum(np.log1p(guess * widths * PROBED_SIGMAS) / guess, 50.0)
    steps = paths * (reach / widths**2)[:, None]
    from_prior = (reach / widths) ** 2 - np.einsum("kij,kij->kj", steps, fits.information @ steps)
    # A true profile would bend away from the walls of other bins, so none grows faster than this one.
    steps[:, :size] = np.minimum(steps[:, :size], reach[:, None])
    growth = np.concatenate([np.expm1(steps[:, :size]), steps[:, size:]], axis=1)
    if fits.stiffness is None:
        from_counts = np.einsum("kij,kij->kj", growth, fits.information @ growth) / 2
    else:
        change = np.maximum(fits.jacobian @ growth / (abs(fits.expected[..., None]) + 1e-100), 1e-12 - 1)
        from_counts = np.einsum("ki,kij->kj", fits.stiffness, change - np.log1p(change))
    rise = from_prior / 2 + from_counts + np.einsum("ki,kij->kj", fits.pull, growth - steps)

    # Solve expm1(power * reach) / power = widths * sqrt(2 * rise).
    ratio = np.maximum(widths * np.sqrt(2 * np.maximum(rise, 0.0)) / reach, 1.0)
    exponent = 2 * np.log(ratio)
    for _ in range(4):
        exponent = np.log1p(ratio * exponent)
    return exponent / reach
