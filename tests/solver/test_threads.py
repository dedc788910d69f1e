import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jaxunfold as ju
from jaxunfold.solver.threads import one_blas_thread
from tests.problems import BASE, smearing


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


@pytest.fixture
def before():
    """Three threads for BLAS. A thread that lived on would keep all others from changing that."""
    import scipy.linalg  # noqa: F401  It has a BLAS of its own.

    with ThreadPoolExecutor(1) as pool:
        limits = pool.submit(threadpool_limits, 3, "blas").result()
    yield blas_threads()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limits.restore_original_limits).result()


def test_fits_from_several_threads_leave_the_blas_threads_as_they_were(before):
    # Only from 32 bins on is the setting touched.
    response = ju.Response(smearing(np.linspace(0, 32, 33), 32, 0.3))
    model = ju.Model(response)
    counts = np.random.default_rng(0).poisson(response.matrix @ np.full(32, 500), (24, 32))
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda row: ju.fit(model, row).values, counts))
    assert blas_threads() == before
    np.testing.assert_allclose(values, np.linalg.solve(response.matrix, counts.T).T, rtol=1e-6)


def test_threads_may_leave_in_any_order(before):
    with ThreadPoolExecutor(1) as other:
        with one_blas_thread:
            other.submit(one_blas_thread.__enter__).result()
        assert blas_threads() <= {1}
        other.submit(one_blas_thread.__exit__).result()
    assert blas_threads() == before


FORKING = """
import multiprocessing
import jax
import jaxunfold as ju

response = ju.Response([[0.9, 0.3], [0.1, 0.7]], [1, 2, 3])
model = ju.Model(response, ju.Tikhonov(1.0))
counts = [150, 150]
result = ju.fit(model, counts)
shape = ju.ShapedSplines(ju.shapes.PowerLaw(), [100, 1])
calls = {
    "fit": lambda: ju.fit(model, counts),
    "unfold": lambda: ju.unfold(response, counts),
    "scan": lambda: ju.scan(model, counts, tau=[1, 2]),
    "sample": lambda: ju.sample(model, counts),
    "toys": lambda: ju.toys(model, counts, 2),
    "iterative_bayes": lambda: ju.iterative_bayes(response, counts),
    "a shape": lambda: ju.Model(response, spectrum=shape),
    "a function": lambda: ju.Model(response, systematics=ju.Systematic.from_function("a", lambda xi: 1 + xi)),
    "transform": lambda: result.transform(lambda f: f[0] / f[1]),
    "weights": lambda: ju.Systematic.rate("a", 0.1).weights(1),
    "splines": lambda: ju.model.bspline_basis([0.5], [0, 1], 0),
    "a penalty": lambda: model.regularizer(counts),
}

def call(name):
    jax.device_put = jax.local_devices = None  # on a GPU, the first contact would abort the process
    calls[name]()

with multiprocessing.get_context("fork").Pool(1) as pool:
    for name in calls:
        try:
            pool.apply_async(call, [name]).get(10)
        except ju.InputError as error:
            assert "spawn" in str(error), name
        except multiprocessing.TimeoutError:
            raise SystemExit(f"{name} hangs")
        else:
            raise SystemExit(f"{name} ran")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_a_fork_after_a_fit_is_refused_and_never_hangs():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_models_and_results_can_be_sent_to_spawned_processes():
    response = ju.Response(BASE)
    model, result = pickle.loads(pickle.dumps((ju.Model(response), ju.unfold(response, [150, 150]))))
    np.testing.assert_allclose(ju.fit(model, [150, 150]).values, [100, 200])
    np.testing.assert_array_equal(result.interval(), ju.unfold(response, [150, 150]).interval())
