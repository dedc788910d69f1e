"""A primal-dual interior-point method for batches of small convex problems, in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jaxunfold._core import Bool, Float

# Maps points [problem, size] to the gradient, the Hessian and the barrier's weights [problem, constraint].
Derivatives: TypeAlias = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]

MOST_STEPS = 2000  # Twenty are usual. A few bounds on 1e8 events take hundreds, but only those go on.
TO_BOUNDARY = 0.99  # The share of the way to the nearest constraint that one step may go.
FASTEST_DECREASE = 0.1  # The barrier's factor after a full step.
DAMPING = 1e-14  # Added to a unit diagonal: just above rounding, so that no system is singular.


def minimize(
    derivatives: Derivatives,
    rows: Float[np.ndarray, "constraint size"],
    floors: Float[np.ndarray, "problem constraint"],
    start: Float[np.ndarray, "problem size"],
    barrier: Float[np.ndarray, " problem"],
) -> tuple[Float[np.ndarray, "problem size"], Bool[np.ndarray, " problem"]]:
    """The minima of f(u) - sum(t log(rows u - floors)), and which of them converged.

    Small weights t make the logarithms constraints, and large ones make them Poisson terms. Every iterate is
    feasible up to rounding, converged or not.

    Args:
        derivatives: gives the gradient and the Hessian of the convex function f, and t.
        rows, floors: the constraints, `rows @ u > floors`.
        start: points that obey them.
        barrier: about how far f(start) lies above the minimum, per constraint. Weights are raised to it at first.
    """
    points = start.copy()
    barrier = barrier[:, None]
    active = np.arange(len(start))
    slack = start @ rows.T - floors
    dual = np.maximum(derivatives(start)[2], barrier) / slack
    for _ in range(MOST_STEPS):
        gradient, hessian, weights = derivatives(points[active])
        pull = np.maximum(weights, barrier) / slack
        descent = pull @ rows - gradient
        step = _solve(hessian + (rows.T * (dual / slack)[:, None]) @ rows, descent)
        slack_step = step @ rows.T
        dual_step = pull - dual * (1 + slack_step / slack)
        length = _length(slack, slack_step)
        dual_length = _length(dual, dual_step)
        points[active] += length * step
        slack = slack + length * slack_step
        dual = dual + dual_length * dual_step
        smallest = weights.min(axis=1)
        going = (barrier[:, 0] > smallest) | (np.abs(np.sum(step * descent, axis=1)) > smallest)
        barrier = barrier * np.maximum(1 - np.minimum(length, dual_length), FASTEST_DECREASE)
        active, slack, dual, barrier = (each[going] for each in (active, slack, dual, barrier))
        if not active.size:
            break
    return points, ~np.isin(np.arange(len(start)), active)


def _solve(
    matrices: Float[np.ndarray, "problem size size"], vectors: Float[np.ndarray, "problem size"]
) -> Float[np.ndarray, "problem size"]:
    scale = np.einsum("pii->pi", matrices) ** -0.5
    scaled = matrices * scale[:, :, None]
    scaled *= scale[:, None]
    np.einsum("pii->pi", scaled)[:] += DAMPING
    return scale * np.linalg.solve(scaled, (scale * vectors)[..., None])[..., 0]


def _length(
    positive: Float[np.ndarray, "problem constraint"], step: Float[np.ndarray, "problem constraint"]
) -> Float[np.ndarray, "problem 1"]:
    """The longest share of `step`, up to one, that keeps `positive` so."""
    return TO_BOUNDARY / np.maximum(np.max(-step / positive, axis=1, keepdims=True), TO_BOUNDARY)
