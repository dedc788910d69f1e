"""Many varied responses: the first fit, warm fits beside pyhf, and a thousand nuisances."""

import json

import numpy as np

import jaxunfold as ju
from benchmarks.measure import Row, new_process, once, seconds

FIRST_UNFOLDING = """
from benchmarks.nuisances import *
response, counts, systematics = problem(40, 20, {})
assert ju.unfold(response, counts, systematics=systematics).converged
"""


def problem(reco, true, count):
    """A response, counts, and `count` variations of the matrix, each a smooth wave of 1% up and down."""
    random = np.random.default_rng(0)
    true_edges = np.linspace(0, 10, true + 1)
    reco_edges = np.linspace(0, 10, reco + 1)
    x, y = ((edges[1:] + edges[:-1]) / 2 for edges in (true_edges, reco_edges))
    # A Gaussian of 0.6 true bins.
    matrix = np.exp(-(((y[:, None] - x) * true / 6) ** 2) / 2)
    matrix *= 0.8 / matrix.sum(axis=0).max()
    truth = 2e4 * np.exp(-0.3 * x)
    waves = [0.01 * np.cos(a * x + b * y[:, None] + 2 * np.pi * c) for a, b, c in random.random((count, 3))]
    systematics = [
        ju.Systematic.from_responses(f"source {k}", matrix * (1 + wave), matrix * (1 - wave))
        for k, wave in enumerate(waves)
    ]
    counts = random.poisson(matrix * (1 + sum(random.normal() * wave for wave in waves)) @ truth)
    return ju.Response(matrix, true_edges, reco_edges, truth), counts, systematics


def pyhf_fit(response, counts, systematics, backend="numpy", **minuit):
    """A function that fits the same model with pyhf, and gives [value, error] of each bin and then each nuisance.

    Each true bin is a sample with a `normfactor`, and each variation a `histosys` on all of them.
    """
    import pyhf

    pyhf.set_backend(backend, pyhf.optimize.minuit_optimizer(**minuit))
    truth = response.simulated

    def sample(j):
        def events(matrix):
            return (matrix[:, j] * truth[j]).tolist()

        sides = {
            each.name: {"hi_data": events(each.effect.up), "lo_data": events(each.effect.down)} for each in systematics
        }
        modifiers = [{"name": name, "type": "histosys", "data": data} for name, data in sides.items()]
        factor = {"name": f"bin {j}", "type": "normfactor", "data": None}
        return {"name": f"bin {j}", "data": events(response.matrix), "modifiers": [factor, *modifiers]}

    samples = [sample(j) for j in range(len(truth))]
    model = pyhf.Model({"channels": [{"name": "reco", "samples": samples}]}, poi_name=None)
    order = [
        model.config.par_order.index(name) for name in [s["name"] for s in samples] + [s.name for s in systematics]
    ]
    scales = np.append(truth, np.ones(len(systematics)))[:, None]
    data = [*counts, *model.config.auxdata]
    # MINUIT maps each range through a sine, which at pyhf's own -5 to 5 shrinks an error of 1 by 0.7%.
    bounds = [(10 * low, high if low == 0 else 10 * high) for low, high in model.config.suggested_bounds()]

    def fit():
        found = pyhf.infer.mle.fit(data, model, par_bounds=bounds, return_uncertainties=True)
        return np.asarray(found)[order] * scales

    return fit


def many_variations():
    def process(count):
        return once(lambda: new_process(FIRST_UNFOLDING.format(count)))

    times = np.median([[process(150), process(2)] for _ in range(3)], axis=0)
    yield Row("new process that unfolds 40x20 with 150 varied responses | with 2", *times, 2, True)


def pyhf_fits():
    for count in (30, 100):
        response, counts, systematics = inputs = problem(36, 18, count)
        model = ju.Model(response, systematics=systematics)
        ours = seconds(lambda model=model, counts=counts: ju.fit(model, counts).covariance)
        theirs = {backend: seconds(pyhf_fit(*inputs, backend), 3) for backend in ("numpy", "jax")}
        fastest = min(theirs, key=theirs.get)
        yield Row(f"fit and covariance, 36x18, {count} varied responses | pyhf ({fastest})", ours, theirs[fastest], 50)


def large_model(method, count):
    """The seconds of the first and of a second call, and the process's peak memory in GiB."""
    # Here, so that its import of SciPy is no part of the time of a first unfolding.
    from benchmarks.scale import peak_gib

    response, counts, systematics = problem(200, 50, count)

    def run():
        if method == "unfold":
            assert ju.unfold(response, counts, systematics=systematics).converged
        else:
            assert ju.fit(ju.Model(response, systematics=systematics), counts).converged

    return once(run), once(run), peak_gib()


def thousand_nuisances():
    for method in ("fit", "unfold"):
        for count in (100, 1000):
            code = f"from benchmarks.nuisances import *\nprint(json.dumps(large_model({method!r}, {count})))"
            first, warm, peak = json.loads(new_process(code))
            work = f"{method} 200x50, {count} nuisances, {first:.1f} s, warm {warm:.2f} s: peak GiB | 2 GiB"
            yield Row(work, peak, 2, 1, True)
