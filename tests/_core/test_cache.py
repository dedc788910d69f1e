"""Compiled programs are bounded in a process, and kept between processes."""

import functools
import importlib
import os
import pkgutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import jaxunfold as ju
from jaxunfold._core import cache, compiled, compiling
from jaxunfold.model.systematics import weights

VALUES = np.array([-1.0, 0.5])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The package's own cache, empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    # JAX holds on to a cache that it has used.
    reset_cache()
    yield tmp_path / "jaxunfold"
    jax.config.update("jax_compilation_cache_dir", before)
    reset_cache()


@pytest.fixture
def anew(monkeypatch):
    """Calls a function as a new process would, and gives its result and the steps that it took."""

    def call(function=weights.keep_positive, *arguments):
        steps = []

        def note(event, seconds, fun_name=""):
            if function.__name__ in fun_name:
                steps.append(event.split("/")[-1])

        with monkeypatch.context() as patch:
            patch.setattr(compiling, "_outermost", compiling._Program)
            patch.setattr(compiling, "_nested", compiling._Program)
            jax.monitoring.register_event_duration_secs_listener(note)
            result = np.asarray(function(*arguments or [VALUES]))
            jax.monitoring.unregister_event_duration_listener(note)
        return result.tolist(), "compiled" if "backend_compile_duration" in steps else "traced" if steps else "loaded"

    return call


def test_a_program_is_loaded_without_tracing_from_a_private_folder(folder, anew):
    # A function that one of these took from an unlisted library would have every program traced.
    for module in pkgutil.walk_packages(ju.__path__, "jaxunfold."):
        if cache._TRACED.match(module.name):
            importlib.import_module(module.name)
    first, step = anew()
    assert step == "compiled" and anew() == (first, "loaded")
    assert [each.stat().st_mode & 0o777 for each in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
    assert jax.config.jax_compilation_cache_dir is None


def test_a_changed_constant_source_or_flag_never_finds_the_old_program(folder, anew, monkeypatch):
    first, _ = anew()
    with monkeypatch.context() as patch:
        patch.setattr(weights, "SAFELY_POSITIVE", 0.9)
        assert anew()[0] != first
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_IMPORTED", {})
        assert anew() == anew() == (first, "traced")
    with monkeypatch.context() as patch:
        patch.setattr(ju.Tikhonov, "penalty", lambda self, f: 0.0)
        assert anew() == anew() == (first, "traced")
    with monkeypatch.context() as patch:
        patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
        assert anew()[1] == "compiled"
    with jax.default_matmul_precision("highest"):
        assert anew()[1] == "compiled"
    assert anew() == (first, "loaded")


class Scaled(ju.model.Regularizer):
    FACTOR = 2.0

    def penalty(self, f):
        return self.FACTOR * f.sum()


def test_a_user_s_class_is_traced_anew_and_compiled_only_if_it_changed(folder, anew, monkeypatch):
    penalty = compiled(ju.model.Regularizer.__call__)
    assert anew(penalty, Scaled(), VALUES) == (-1, "compiled")
    assert anew(penalty, Scaled(), VALUES) == (-1, "traced")
    monkeypatch.setattr(Scaled, "FACTOR", 4.0)
    assert anew(penalty, Scaled(), VALUES) == (-2, "compiled")


def test_programs_that_differ_only_in_the_argument_that_they_use_are_told_apart(folder):
    assert [compiled(pick)(1.0, 2.0) for pick in (lambda a, b: -a, lambda a, b: -b)] == [-1, -2]


def test_a_function_may_enclose_a_mapped_value():
    assert jax.vmap(lambda a: compiled(lambda b: a * b)(2.0))(VALUES).tolist() == [-2, 1]


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[:40] + b"xx" + old[42:]])
def test_a_damaged_entry_is_replaced(folder, anew, damage):
    first, _ = anew()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [anew(), anew()] == [(first, "compiled"), (first, "loaded")]


def test_what_others_can_write_to_is_not_used(folder, anew):
    anew()
    for path in folder.iterdir():
        path.chmod(0o620)
    assert anew()[1] == "compiled"
    folder.chmod(0o770)
    before = set(folder.iterdir())
    assert anew()[1] == anew(weights.keep_positive, np.ones(3))[1] == "compiled" and set(folder.iterdir()) == before


def test_a_home_that_takes_no_files_only_costs_time(folder, anew, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    folder.touch()
    assert anew()[1] == anew()[1] == "compiled"
    folder.unlink()
    monkeypatch.setattr(cache.tempfile, "NamedTemporaryFile", full)
    assert anew()[1] == anew()[1] == "compiled"


@pytest.mark.parametrize("setting", ["jax_enable_compilation_cache", "jax_compilation_cache_dir"])
def test_the_switch_or_another_cache_keeps_the_folder_away(folder, anew, setting):
    before = getattr(jax.config, setting)
    jax.config.update(setting, False if "enable" in setting else str(folder.parent / "own"))
    anew()
    jax.config.update(setting, before)
    assert not folder.exists()


def test_the_entries_that_were_used_longest_ago_make_room(folder, anew, monkeypatch):
    for age, size in enumerate([1, 2]):
        anew(weights.keep_positive, np.ones(size))
        for path in folder.iterdir():
            os.utime(path, (age, min(age, path.stat().st_mtime)))
    anew(weights.keep_positive, np.ones(1))
    (folder / "notes").touch()
    os.utime(folder / "notes", (0, 0))
    most = 1.2 * sum(path.stat().st_size for path in folder.iterdir())
    monkeypatch.setattr(cache, "MOST_BYTES", most)
    anew(weights.keep_positive, np.ones(3))
    assert sum(path.stat().st_size for path in folder.iterdir()) <= most and (folder / "notes").exists()
    assert [anew(weights.keep_positive, np.ones(size))[1] == "compiled" for size in (1, 2)] == [False, True]


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's memory maps")
def test_a_process_lets_go_of_the_programs_that_it_used_longest_ago(monkeypatch):
    def maps():
        return Path("/proc/self/maps").read_text().count("r-xp")

    monkeypatch.setattr(compiling, "_outermost", functools.lru_cache(2)(compiling._Program))
    double = compiled(lambda x: 2 * x)
    double(np.ones(2)), double(np.ones(3))
    before = maps()
    for size in range(4, 10):
        double(np.ones(size))
    assert maps() <= before


# A decomposition needs LAPACK, which only lowering one would load.
PROGRAM = """
import jax, numpy as np, jaxunfold as ju
traced = []
jax.monitoring.register_event_duration_secs_listener(lambda event, seconds, fun_name="": traced.append(fun_name))
print(ju.model.gaussian_nll(np.zeros(2), np.array([2.0, 0]), 4 * np.eye(2)), "gaussian_nll" in traced)
"""


def test_an_import_writes_nothing_and_processes_that_start_together_serve_a_later_one(tmp_path):
    def run(program):
        environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        return subprocess.check_output(
            [sys.executable, "-c", program], env=environment | {"HOME": str(tmp_path)}, text=True
        ).split()

    run("import jaxunfold; jaxunfold.unfold")
    assert not list(tmp_path.iterdir())
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(run, [PROGRAM] * 2)
    assert first[0] == second[0] and run(PROGRAM) == [first[0], "False"] and "True" in (first[1], second[1])
    assert len(list((tmp_path / ".cache" / "jaxunfold").iterdir())) == 2
