"""Coverage and width in each bin, for a bump that the simulation lacks."""

import matplotlib.pyplot as plt
import numpy as np

import jaxunfold as ju
from benchmarks.figure import bump

response, edges, fine_truth = bump()
truth, expected = fine_truth.reshape(len(edges) - 1, -1).sum(axis=1), response.matrix @ fine_truth
studies = {
    "unfold": ju.toys(response, fine_truth, 500, expected=expected, bins=edges),
    'unfold, assume="smooth"': ju.toys(response, fine_truth, 500, expected=expected, bins=edges, assume="smooth"),
    "iterative Bayes": ju.toys(response.rebin(edges), truth, 500, expected=expected, using=ju.iterative_bayes),
}

_, (spectrum, coverage, width) = plt.subplots(3, sharex=True, figsize=(7, 6.5), layout="constrained")
spectrum.stairs(truth, edges, baseline=None, color="black", label="truth")
simulated = response.rebin(edges).simulated
spectrum.stairs(simulated * truth[0] / simulated[0], edges, baseline=None, color="grey", ls="--", label="simulation")
for label, study in studies.items():
    coverage.stairs(study.coverage, edges, baseline=None, label=label, lw=1.5)
    width.stairs(100 * np.median(study.errors, axis=0) / truth, edges, baseline=None, label=label, lw=1.5)
coverage.axhline(0.6827, color="grey", ls=":")
spectrum.set(ylabel="events", ylim=0)
coverage.set(ylabel="coverage at 68%", ylim=(-0.05, 1.05))
width.set(ylabel="median error / %", xlabel="true value", ylim=0)
spectrum.legend()
width.legend(loc="upper left")
