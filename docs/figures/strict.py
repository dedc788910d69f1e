"""The intervals of one spectrum under three assumptions."""

import matplotlib.pyplot as plt
import numpy as np

import jaxunfold as ju
from benchmarks.trials import smeared

fine_edges, reco_edges = np.linspace(0, 10, 41), np.linspace(-1, 11, 25)
edges, x = fine_edges[::4], (fine_edges[1:] + fine_edges[:-1]) / 2
response = ju.Response(0.8 * smeared(reco_edges, x, 0.4), fine_edges, reco_edges)
truth = 2000 * np.exp(-0.15 * x) * np.where(x < 5.5, 1, 0.5)
counts = np.random.default_rng(0).poisson(response.matrix @ truth)

_, ax = plt.subplots(figsize=(7, 3.8), layout="constrained")
for assume, colour in {"nothing": "#deebf7", "falling": "#9ecae1", "resolved": "#2171b5"}.items():
    low, high = ju.unfold(response, counts, bins=edges, assume=assume).interval()
    ax.stairs(high, edges, baseline=low, fill=True, color=colour, label=f'assume="{assume}"')
ax.stairs(truth.reshape(-1, 4).sum(axis=1), edges, baseline=None, color="black", label="truth")
ax.set(xlabel="true value", ylabel="events", ylim=0)
ax.legend()
