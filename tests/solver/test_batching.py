import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core import progress
from jaxunfold.solver import batching, checkpoints
from jaxunfold.solver.batching import map_batched
from tests.problems import COUNTS, MATRIX
from tests.solver.sharded_job import job

ROOT = Path(__file__).parents[2]


def affine(shared, row):
    return {"sum": shared @ row["x"] + row["y"]}


@pytest.mark.parametrize("count", [1, 7, 101])
def test_rows_come_back_whole_and_in_order(count):
    rows = {"x": np.arange(2.0 * count).reshape(count, 2), "y": np.arange(count)}
    found = map_batched(affine, np.array([1.0, 10]), rows, lanes=4, rounds=2)
    np.testing.assert_array_equal(found["sum"], rows["x"] @ [1, 10] + rows["y"])


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_run_shows_progress_but_not_in_a_log(monkeypatch, capsys, terminal):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_PROGRESS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    map_batched(affine, np.ones(2), {"x": np.ones((101, 2)), "y": np.arange(101)}, lanes=4, rounds=2, progress="rows")
    assert ("rows" in capsys.readouterr().err) == terminal


def test_an_interrupted_scan_resumes_and_other_data_start_afresh(tmp_path, monkeypatch):
    model = ju.Model(ju.Response(MATRIX), ju.LogTikhonov(1, 1))
    grid = {"tau": np.geomspace(1e-3, 1, 64), "d": np.geomspace(0.1, 10, 320)}
    computed, around = [], checkpoints.Checkpoints.around

    def watched(self, compute):
        def counting(start):
            if start == stop_at:
                raise KeyboardInterrupt
            computed.append(start)
            return compute(start)

        return around(self, counting)

    monkeypatch.setattr(checkpoints.Checkpoints, "around", watched)
    stop_at = 0 if batching.lanes_for(72) > 64 else 64
    with pytest.raises(KeyboardInterrupt):
        ju.scan(model, COUNTS, checkpoint=tmp_path, **grid)
    stop_at, kept = None, {int(path.stem) for path in tmp_path.glob("*/*.npz")}
    computed.clear()
    resumed = ju.scan(model, COUNTS, checkpoint=tmp_path, **grid)
    assert computed and not kept & set(computed) and (kept or batching.lanes_for(72) > 64)
    np.testing.assert_array_equal(resumed.values, ju.scan(model, COUNTS, **grid).values)
    other = ju.scan(model, COUNTS + 1, checkpoint=tmp_path, **grid)
    np.testing.assert_array_equal(other.values, ju.scan(model, COUNTS + 1, **grid).values)


@contextlib.contextmanager
def two_processes(arguments, folder, devices):
    """Runs Python with `arguments(address, process)` twice on this machine, while the block does."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
    commands = [[sys.executable, *arguments(address, str(k))] for k in range(2)]
    processes = [subprocess.Popen(command, env=environment, cwd=folder) for command in commands]
    try:
        yield
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_the_manual_s_job_for_several_hosts(tmp_path):
    script = re.search(
        r"```py\n(# job.py.*?)```", (ROOT / "docs" / "how-to" / "large-jobs.md").read_text("utf-8"), re.DOTALL
    )[1]
    (tmp_path / "job.py").write_text(script)
    model = ju.Model(ju.Response(MATRIX), ju.LogTikhonov(0.01, 1))
    model.save(tmp_path / "model.npz")
    np.save(tmp_path / "counts.npy", COUNTS)
    with two_processes(lambda address, process: ["job.py", address, "2", process], tmp_path, 1):
        expected = ju.scan(model, COUNTS, tau=np.geomspace(1e-4, 1, 200))
    np.testing.assert_allclose(ju.load(tmp_path / "scan.npz").values, expected.values, rtol=1e-6)


def test_two_processes_with_two_devices_each_equal_one_device(tmp_path):
    with two_processes(lambda address, process: ["-m", "tests.solver.sharded_job", address, ".", process], tmp_path, 2):
        expected = job()
    for k in range(2):
        found = np.load(tmp_path / f"{k}.npz")
        assert found["devices"] == 4
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-6, err_msg=name)
        np.testing.assert_allclose(found["own devices"], expected["scan"], rtol=1e-6)


def test_the_callers_64_bit_mode_reaches_the_worker_threads(monkeypatch):
    monkeypatch.setattr(batching, "cores", lambda: 2)
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            found = map_batched(lambda shared, row: shared + row, np.array(1e-12), np.ones(4), lanes=1)
    finally:
        jax.config.update("jax_enable_x64", True)
    np.testing.assert_equal(found, np.full(4, 1 + 1e-12))
