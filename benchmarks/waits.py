"""What users wait for, on the CPU and on a GPU if there is one: `python -m benchmarks.waits [--scale S] [NAME ...]`.

Each job runs in a new process with an empty cache, and then in another, which finds what the first has kept. Seconds
are split into importing, tracing (with lowering), compiling (or loading) and running. Making the inputs does not count.
"""

import argparse
import collections
import importlib.machinery
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

import jaxunfold as ju
from benchmarks.measure import Row, log_model, new_process, once, seconds, stored
from benchmarks.nuisances import problem
from benchmarks.scale import image_problem, peak_gib

# A job makes its inputs and returns its work. `n` scales a number of fits, toys, draws or events.


def million(n):
    """A scan of a million fits, 60x15"""
    small = stored("small")
    grid = {"tau": np.geomspace(*small["tau"][[0, -1]], n(1000)), "d": np.geomspace(0.01, 10, 1000)}
    return lambda: ju.scan(log_model(small), small["counts"], progress=False, **grid)


def best(n):
    """The same, and `best()`"""
    scan = million(n)
    return lambda: scan().best()


def fitted(reco, true, nuisances):
    response, counts, systematics = problem(reco, true, nuisances)
    return ju.Model(response, ju.LogTikhonov(1e-2, 1), systematics=systematics), counts


def scan_each(n):
    """`scan_each` with errors: 300 toys x 400 points, 200x15, five nuisances"""
    model, counts = fitted(200, 15, 5)
    toys = np.random.default_rng(0).poisson(counts, (n(300), len(counts)))
    return lambda: ju.scan_each(model, toys, tau=np.geomspace(1e-4, 1, 20), d=np.geomspace(0.1, 10, 20)).errors


def choosing(n):
    """1,000 toys that each choose among 40 strengths, 200x50"""
    medium = stored("medium")
    grid = {"tau": np.geomspace(*medium["tau"][[0, -1]], 40)}
    return lambda: ju.toys(log_model(medium), medium["truth"], n(1000), grid=grid)


def two_axes(n):
    """`unfold`, 2000x1000 on two axes"""
    across, along = problem(50, 40, 0)[0], problem(40, 25, 0)[0]
    edges = [np.linspace(0, 10, bins + 1) for bins in (40, 25)]
    truth = np.kron(across.simulated, along.simulated) / 1e5
    response = ju.Response(np.kron(across.matrix, along.matrix), edges, simulated=truth)
    counts = np.random.default_rng(0).poisson(response.matrix @ truth)
    return lambda: ju.unfold(response, counts)


def varied(n):
    """`unfold`, 600x300, 100 varied responses"""
    response, counts, systematics = problem(600, 300, n(100))
    return lambda: ju.unfold(response, counts, systematics=systematics)


def unfold_toys(n):
    """1,000 toys of `unfold`, 80x40, 50 varied responses"""
    response, _, systematics = problem(80, 40, 50)
    return lambda: ju.toys(response, response.simulated, n(1000), systematics=systematics)


def sample(n):
    """`sample`, four chains, 200x50, 30 nuisances"""
    model, counts = fitted(200, 50, 30)
    return lambda: ju.sample(model, counts, draws=n(1000), progress=False)


def chains(n):
    """The same, 512 chains of 100"""
    model, counts = fitted(200, 50, 30)
    return lambda: ju.sample(model, counts, chains=n(512), draws=100, progress=False)


def validate(n):
    """`validate`, 192x96"""
    response, counts, _ = problem(192, 96, 0)
    return lambda: ju.validate(response, counts, n=max(n(300), 50))


def gradient(n):
    """A gradient through `unfold` and 4,000,000 soft events, in the user's `jit`, with no XLA flags"""
    random = np.random.default_rng(0)
    true = random.exponential(3, n(4_000_000)) % 10
    features = jax.device_put(random.normal(true, [[0.5], [1]]))

    def loss(share, true, features):
        reco = share * features[0] + (1 - share) * features[1]
        response = ju.Response.from_soft_events(true, reco, np.linspace(0, 10, 13), np.linspace(0, 10, 31), 0.1)
        return jnp.log(ju.unfold(response, response.matrix @ np.geomspace(3000, 100, 12)).errors).mean()

    slope, true = jax.jit(jax.grad(loss)), jax.device_put(true)
    return lambda: slope(0.5, true, features)


def sparse(n):
    """A sparse fit of 160x160 bins"""
    response, counts = image_problem(160)
    model = ju.Model(response, ju.LogTikhonov(1e-3, 0.1))
    return lambda: ju.fit(model, counts)


def strict(n):
    """50 toys of strict bounds"""
    response = problem(45, 15, 0)[0]
    return lambda: ju.toys(response, response.simulated, n(50), assume="nothing")


JOBS = [
    million,
    best,
    scan_each,
    choosing,
    two_axes,
    varied,
    unfold_toys,
    sample,
    chains,
    validate,
    gradient,
    sparse,
    strict,
]


def recorded_spans():
    """From now on, when each import, trace and compilation began and ended."""
    spans = collections.defaultdict(list)

    def record(owner, name, phase):
        function = getattr(owner, name)

        def timed(*arguments):
            start = time.time()
            try:
                return function(*arguments)
            finally:
                spans[phase].append((start, time.time()))

        setattr(owner, name, timed)

    def listen(event, start, end, **_):
        spans["compile" if "backend_compile" in event else "trace"].append((start, end))

    record(importlib.machinery.SourceFileLoader, "exec_module", "import")
    record(serialize_executable, "deserialize_and_load", "compile")
    jax.monitoring.register_event_time_span_listener(listen)
    return spans


def covered(spans, since=0):
    """Seconds within any of the spans, which may nest or overlap."""
    total = 0
    for start, end in sorted(spans):
        total += max(end - max(start, since), 0)
        since = max(since, end)
    return total


def split(name, scale, began):
    """Seconds of importing, tracing, compiling and running in the first call, and of a warm call."""
    imported = time.time() - began
    spans = recorded_spans()
    work = globals()[name](lambda number: max(round(scale * number), 2))
    imported += covered(spans["import"])
    start, first = time.time(), once(work)
    importing = covered(spans["import"], start)
    compiling = covered(spans["import"] + spans["compile"], start) - importing
    preparing = covered([span for phase in spans.values() for span in phase], start)
    return imported + importing, preparing - compiling - importing, compiling, first - preparing, seconds(work, 3)


def in_new_process(call, **environment):
    code = f"import time; began = time.time()\nfrom benchmarks.waits import *\nprint(json.dumps({call}))"
    return json.loads(new_process(code, **environment))


BARE = "import jax; jax.jit(lambda x: x + 1)(1.0).block_until_ready()"
UNFOLD = """
import numpy as np, jaxunfold as ju
p = np.load("benchmarks/data/prompt.npz")
ju.unfold(ju.Response(p["response"], p["true_edges"], p["reco_edges"], p["simulated"]), p["toys"][0])
"""


def start_up(scale=1):
    def in_turn():
        with tempfile.TemporaryDirectory() as folder:
            return [once(lambda code=code: new_process(code, cache=folder)) for code in (UNFOLD, UNFOLD, BARE)]

    first, second, bare = np.median([in_turn() for _ in range(max(round(5 * scale), 1))], axis=0)
    yield Row("first process that unfolds 45x15 | one that runs a trivial jit", first, bare, 2.5, True)
    yield Row("second process that unfolds 45x15 | one that runs a trivial jit", second, bare, 1.7, True)


def many_shapes(count):
    """Unfolds or fits that many shapes, and gives the peak memory in GiB. Its growth is shown on the way."""
    warnings.simplefilter("ignore", ju.UnfoldingWarning)
    for k in range(1, count + 1):
        response, counts, _ = problem(40 + k // 25, 6 + k % 25, 0)
        str(ju.unfold(response, counts) if k % 2 else ju.fit(ju.Model(response, ju.LogTikhonov(1e-2, 1)), counts))
        if k % max(count // 10, 1) == 0:
            maps = Path("/proc/self/maps").read_text().count("\n")
            print(f"{k} shapes: {peak_gib():.2f} GiB, {maps} memory maps", file=sys.stderr)
    return peak_gib()


def shapes(scale):
    count = round(1000 * scale)
    peak = in_new_process(f"many_shapes({count})")
    yield Row(f"{count} shapes in one process: peak GiB | 1.5 GiB", peak, 1.5, 1, True)


def main():
    known = {each.__name__: each for each in [*JOBS, start_up, shapes]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of fits, toys, events and shapes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no job {', '.join(unknown)}")
    chosen = [known[name] for name in options.names or known]
    backend, kind = in_new_process("[jax.default_backend(), jax.devices()[0].device_kind]")
    devices = {"CPU": {"JAX_PLATFORMS": "cpu"}} | ({} if backend == "cpu" else {kind: {}})
    print(f"JAX {jax.__version__}, scale {options.scale:g}; seconds: in all (import + trace + compile + run)\n")
    print("| Job | Device | First | First, with the cache | Warm |\n" + "|---" * 5 + "|")
    for job in (each for each in chosen if each in JOBS):
        for device, environment in devices.items():
            call = f"split({job.__name__!r}, {options.scale}, began)"
            with tempfile.TemporaryDirectory() as folder:
                runs = [in_new_process(call, cache=folder, **environment) for _ in range(2)]
            firsts = (f"{sum(run[:4]):.1f} ({' + '.join(f'{part:.1f}' for part in run[:4])})" for run in runs)
            print(f"| {job.__doc__} | {device} | {' | '.join(firsts)} | {runs[0][4]:.2g} |", flush=True)
    print()
    for ratios in (each for each in chosen if each not in JOBS):
        print(*ratios(options.scale), sep="\n", flush=True)


if __name__ == "__main__":
    main()
