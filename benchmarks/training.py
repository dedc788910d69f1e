"""Training on `forecast`: what it does to the errors of `unfold`, and what a batch's noise does to it.

Run `python -m benchmarks.training`. The observable is a weighted sum of three readings of an exponential spectrum: one
with a resolution of 1.2, one with 0.8 and a scale error of 3%, and one that is only noise.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxunfold as ju

EDGES = np.linspace(0, 10, 6)
FINE_EDGES = np.linspace(0, 14, 29)
RECO_EDGES = np.concatenate([[-np.inf], np.linspace(0, 10, 31), [np.inf]])
SIMULATED = 200_000
WIDTH = 0.2
STEPS = 300
START = np.array([0.5, 0.5, 1.0])

_bumps = np.exp(-(((FINE_EDGES[1:, None] - np.linspace(-2, 16, 37)) / 4) ** 2))
PRIORS = {"default": (EDGES, 0.5), "smooth": (FINE_EDGES, 0.5 * _bumps / np.linalg.norm(_bumps, axis=1)[:, None])}
RUNS = [("default", "default", True), ("smooth", "smooth", True), ("smooth, not pooled", "smooth", False)]


def draw(seed):
    random = np.random.default_rng(seed)
    true = random.exponential(3, SIMULATED)
    return true, true[:, None] * [1, 1, 0] + random.normal(0, [1.2, 0.8, 1], (SIMULATED, 3))


def spectrum(edges, measured):
    return -measured * np.diff(np.exp(-edges / 3))


def simulated(shares, true, readings, scale_error, width=None):
    """The events, and their systematics."""
    shares = shares / shares[:2].sum()
    events = ju.Simulation(true, readings @ shares)
    events = events if width is None else events.soft(width, fraction=len(true) / SIMULATED)
    scaled = events.replace(reco=readings @ (shares * np.array([1, 1.03, 1])))
    return events, [ju.Variation("scale", scaled)] if scale_error else []


def forecast(shares, true, readings, measured, scale_error=True, prior="default"):
    edges, spread = PRIORS[prior]
    events, systematics = simulated(shares, true, readings, scale_error, WIDTH)
    response = events.response(edges, RECO_EDGES)
    return ju.forecast(response, spectrum(edges, measured), None, systematics, EDGES, spread=spread)


def typical(errors, measured):
    return 100 * np.exp(np.log(errors / spectrum(EDGES, measured)).mean())


def trained(true, readings, pooling, *setting):
    optimiser = optax.adam(optax.cosine_decay_schedule(0.03, STEPS))

    def loss(shares, mean, batch):
        alone = forecast(shares, *batch, *setting)
        pooled, mean = alone.pooled(mean)
        return jnp.log((pooled if pooling else alone).errors).mean(), mean

    @jax.jit
    def step(shares, state, mean, batch):
        slope, mean = jax.grad(loss, has_aux=True)(shares, mean, batch)
        updates, state = optimiser.update(slope, state)
        return optax.apply_updates(shares, updates), state, mean

    shares, state, mean = START, optimiser.init(START), forecast(START, true, readings, *setting)
    for rows in np.random.default_rng(0).integers(0, SIMULATED, (STEPS, 2000)):
        shares, state, mean = step(shares, state, mean, (true[rows], readings[rows]))
    return np.asarray(shares / shares[:2].sum())


def main():
    true, readings = draw(0)
    start = time.process_time()
    gradient = jax.jit(jax.grad(lambda shares, *batch: jnp.log(forecast(shares, *batch, 1e4).errors).mean()))
    gradient(START, true[:2000], readings[:2000]).block_until_ready()
    print(f"The first gradient, with one variation: {time.process_time() - start:.1f} CPU s")

    print("\n| Measured events | Batch | Errors of one batch, over the whole sample's | Pooled |\n|---|---|---|---|")
    for measured in (1e4, 1e6):
        whole = typical(forecast(START, true, readings, measured).errors, measured)
        for size in (100, 1000, 10_000):
            rows = np.random.default_rng(1).integers(0, SIMULATED, (100, size))
            alone = [forecast(START, true[each], readings[each], measured) for each in rows]
            pooled = alone[:1]
            for each in alone[1:]:
                pooled.append(each.pooled(pooled[-1])[1])
            means = [np.mean([typical(each.errors, measured) for each in own[30:]]) for own in (alone, pooled)]
            print(f"| {measured:,.0f} | {size:,} | {means[0] / whole:.2f} | {means[1] / whole:.2f} |")

    print("\n| Measured events | Scale error | Training | Shares | Errors of unfold / % |\n|---|---|---|---|---|")
    for measured, scale_error in ((1e4, False), (1e4, True), (1e5, True)):
        runs = {name: trained(true, readings, pooling, measured, scale_error, prior) for name, prior, pooling in RUNS}
        for name, shares in ({"none": START} | runs).items():
            events, systematics = simulated(shares, *draw(1), scale_error)
            response = events.response(EDGES, RECO_EDGES)
            errors = ju.unfold(response, response.signal(spectrum(EDGES, measured)), systematics=systematics).errors
            print(f"| {measured:,.0f} | {scale_error} | {name} | {shares.round(2)} | {typical(errors, measured):.2f} |")


if __name__ == "__main__":
    main()
