"""Coverage and width of `reweight` in each bin, in whole experiments."""

import matplotlib.pyplot as plt
import numpy as np

import jaxunfold as ju

MEASURED, BUMP = 3_000, 0.05
edges, random = np.linspace(0, 6, 13), np.random.default_rng(0)


def events(size, bump=0.0):
    true = np.where(random.random(size) < bump, random.normal(3, 0.3, size), random.exponential(2, size))
    return true, random.normal(true, 0.25)


def experiment():
    true, reco = events(4 * MEASURED)
    return ju.reweight(ju.Simulation(true, reco), events(random.poisson(MEASURED), BUMP)[1]).histogram(true, edges)


truth = np.histogram(events(1000 * MEASURED, BUMP)[0], edges)[0] / 1000
results = [experiment() for _ in range(40)]
misses = np.array([result.values - truth for result in results])
errors = np.array([result.errors for result in results])

_, (coverage, width) = plt.subplots(2, sharex=True, figsize=(7, 4.5), layout="constrained")
coverage.stairs(np.mean(abs(misses) < errors, axis=0), edges, baseline=None, lw=1.5)
coverage.axhline(0.6827, color="grey", ls=":")
coverage.set(ylabel="coverage at 68%", ylim=(0, 1.05))
for label, each in {"stated error": errors, "real miss": misses}.items():
    width.stairs(100 * np.mean(each**2, axis=0) ** 0.5 / truth, edges, baseline=None, label=label, lw=1.5)
width.set(ylabel="root mean square / %", xlabel="true value; the bump is at 3", ylim=0)
width.legend(loc="upper left")
