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
in_bins = truth.reshape(-1, 4).sum(axis=1)
for colour, (assume, place) in enumerate({"nothing": 0.3, "falling": 0.5, "resolved": 0.7}.items()):
    ends = np.array(ju.unfold(response, counts, bins=edges, assume=assume).interval()) / in_bins
    ax.vlines(edges[:-1] + place, *ends, color=f"C{colour}", lw=5, label=f'assume="{assume}"')
ax.axhline(1, color="black", lw=0.8)
ax.set(xlabel="true value; the step is at 5.5", ylabel="interval / truth", xticks=edges, ylim=(0, 2.3))
ax.legend(loc="upper left", ncols=3)
