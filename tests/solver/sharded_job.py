"""One process of a two-process job: `python -m tests.solver.sharded_job ADDRESS FOLDER PROCESS`."""

import sys

import jax
import numpy as np

import jaxunfold as ju
from tests.problems import COUNTS, MATRIX, TRUTH


def model():
    return ju.Model(ju.Response(MATRIX), ju.LogTikhonov(0.01, 1))


def scan():
    return ju.scan(model(), COUNTS, tau=np.geomspace(1e-3, 1, 9), d=np.geomspace(0.1, 10, 11)).values


def weights():
    true, reco = np.random.default_rng(0).normal(size=(2, 9000)).cumsum(axis=0)
    return ju.reweight(ju.Simulation(true, reco), 0.1 + reco[:900]).weights


def job():
    return {
        "scan": scan(),
        "weights": weights(),
        "toys": ju.toys(model(), TRUTH, 50).bias,
        "default": ju.toys(ju.Response(MATRIX), TRUTH, 8).values,
        "chains": ju.sample(model(), COUNTS, chains=3, draws=300, method="hmc").draws,
    }


if __name__ == "__main__":
    address, folder, process = sys.argv[1:]
    jax.distributed.initialize(
        address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    with ju.sharded(jax.make_mesh((2, 2), ("hosts", "cards"))):
        results = job()
    np.savez(f"{folder}/{process}.npz", devices=jax.device_count(), **results, **{"own devices": scan()})
