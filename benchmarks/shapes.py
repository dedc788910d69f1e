"""What new shapes cost: further binnings in one process, their padding, and the first gradient."""

import json
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxunfold as ju
from benchmarks.measure import Row, new_process, seconds
from jaxunfold.detector.soft import soft_histogram


def _events():
    """Simulated true and reco values, and measured ones."""
    random = np.random.default_rng(1)
    true = random.exponential(3, 10**5)
    return true, random.normal(true, 0.4), random.normal(random.gamma(1.2, 2, 10**4), 0.4)


def _edges(bins):
    return np.linspace(0, 10, bins + 1)


def binnings(reco_per_true):
    """Seconds for each binning, from the events to the printed result."""
    true, reco, measured = _events()
    times = []
    for bins, reco_bins in [(12, 12 * reco_per_true + 1), *((n, n * reco_per_true) for n in range(6, 26))]:
        start = time.perf_counter()
        response = ju.Response.from_events(true, reco, _edges(bins), _edges(reco_bins))
        str(ju.unfold(response, response.count(measured)))
        times.append(time.perf_counter() - start)
    return times


def first_call(gradient, options=False, forecast=False):
    """Seconds for a first `unfold` of soft events, or for a gradient by the detector's resolution."""
    true, reco, measured = (each[:20_000] for each in _events())

    def loss(blur):
        response = ju.Response.from_soft_events(true, true + blur * (reco - true), _edges(15), _edges(30), 0.05)
        if forecast:
            errors = ju.forecast(response, np.histogram(true, _edges(15))[0]).errors
        else:
            errors = ju.unfold(response, soft_histogram(blur * measured, _edges(30), 0.05)).errors
        return jnp.log(errors).mean() if gradient else errors

    start = time.perf_counter()
    program = jax.jit(jax.grad(loss), compiler_options=ju.compiler_options() if options else None)
    assert np.isfinite((program if gradient else loss)(1.0)).all()
    return time.perf_counter() - start


def _in_new_process(call):
    return json.loads(new_process(f"from benchmarks.shapes import *; print({call})"))


def further_binnings():
    for reco_per_true in (2, 3):
        first, *further = _in_new_process(f"binnings({reco_per_true})")
        work = f"20 binnings of 6 to 25 bins, {reco_per_true} reco bins to each | the first"
        yield Row(work, sum(further), first, 5, True)


def padding_cost():
    true, reco, measured = _events()
    for bins, reco_bins in [(6, 12), (12, 24), (15, 45), (18, 72), (25, 50)]:
        response = ju.Response.from_events(true, reco, _edges(bins), _edges(reco_bins))

        def work(response=response, counts=response.count(measured)):  # noqa: B008
            return ju.unfold(response, counts).interval()

        with mock.patch("jaxunfold._core.padding.SIZES", ()):
            unpadded = seconds(work, 200)
        yield Row(f"warm unfold, {reco_bins}x{bins} | without padding", seconds(work, 200), unpadded, 1.5, True)


def first_gradient():
    plain = _in_new_process("first_call(False)")
    for work, arguments in (
        ("unfold and soft events", "True"),
        ("the same, with compiler_options", "True, True"),
        ("forecast, with compiler_options", "True, True, True"),
    ):
        yield Row(
            f"first gradient, {work} | a first unfold", _in_new_process(f"first_call({arguments})"), plain, 2.5, True
        )
