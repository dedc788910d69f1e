"""Draws the README's figure: `python -m benchmarks.figure`."""

import matplotlib.pyplot as plt
import numpy as np

import jaxunfold as ju
from benchmarks.measure import ROOT
from benchmarks.scenarios import bell
from benchmarks.trials import smeared

EVENTS = 40_000


def bump() -> tuple[ju.Response, np.ndarray, np.ndarray]:
    """A response on fine bins, the edges to report on, and a truth on the fine bins."""
    fine_edges, reco_edges = np.linspace(0, 16, 65), np.linspace(-1, 17, 37)
    x = (fine_edges[1:] + fine_edges[:-1]) / 2
    matrix = 0.8 * smeared(reco_edges, x, 0.8)
    simulated = np.exp(-0.15 * x)
    truth = simulated * (1 + 1.2 * bell(x, 8.5, 0.8))
    truth *= EVENTS / (matrix @ truth).sum()
    return ju.Response(matrix, fine_edges, reco_edges, simulated), fine_edges[::4], truth


def main() -> None:
    response, edges, truth = bump()
    counts = np.random.default_rng(0).poisson(response.matrix @ truth)

    figure, (top, bottom) = plt.subplots(2, sharex=True, height_ratios=(2, 1), figsize=(7.5, 4.6), layout="constrained")
    results = {
        "jaxunfold": ju.unfold(response, counts, bins=edges),
        "iterative Bayes, 4 iterations": ju.iterative_bayes(response.rebin(edges), counts),
    }
    for label, result in results.items():
        result.plot(truth.reshape(-1, 4).sum(axis=1), ax=top, ratio_ax=bottom, label=label, xlabel="true value")
    figure.savefig(ROOT / "docs" / "bump.png", dpi=110)


if __name__ == "__main__":
    main()
