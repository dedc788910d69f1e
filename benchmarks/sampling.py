"""Seconds for each effective sample of the worst bin, warm-up included."""

import functools
import time

import numpy as np
from blackjax.diagnostics import effective_sample_size
from scipy.linalg import block_diag

import jaxunfold as ju
from benchmarks import peers
from benchmarks.measure import Row, log_model, seconds, stored


def cost(run):
    return seconds(run) / float(effective_sample_size(run()).min())


def ours(model, counts):
    return cost(lambda: ju.sample(model, counts, draws=2000).draws)


def funfolding_cost(run):
    start, draws = time.perf_counter(), run()
    return (time.perf_counter() - start) / float(effective_sample_size(draws).min())


@functools.cache
def _small():
    problem = stored("small")
    return problem, ju.fit(log_model(problem), problem["counts"]), ours(log_model(problem), problem["counts"])


def stock_blackjax():
    problem, fit, own = _small()
    yield Row("effective sample, small | stock blackjax", own, cost(peers.stock_nuts(problem, fit.values)), 20)


def funfolding_sampling():
    problem, fit, own = _small()
    theirs = funfolding_cost(lambda: peers.funfolding_chains(problem, fit.values, fit.covariance))
    yield Row("effective sample, small | funfolding", own, theirs, 150)


def nuisance_sampling():
    problem, slopes = peers.problem_with_nuisances()
    model = log_model(problem, systematics=peers.systematics(slopes))
    fit = ju.fit(model, problem["counts"])
    centre = np.append(fit.values, list(fit.nuisances.values()))
    covariance = block_diag(fit.covariance, np.diag(list(fit.nuisance_errors.values())) ** 2)
    theirs = funfolding_cost(lambda: peers.funfolding_chains(problem, centre, covariance, slopes, steps=15_000))
    yield Row("effective sample, 200x15, five nuisances | funfolding", ours(model, problem["counts"]), theirs, 300)
