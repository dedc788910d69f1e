import gc
import lzma
import os
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

plt.switch_backend("Agg")
# The tests' own programs run once, so they are compiled quickly; the package's set their own level.
FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_disable_hlo_passes=tree_reduction_rewriter",
    "--xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11)),
    "--xla_cpu_parallel_codegen_split_count=1",  # the other cores have their own tests
    "--xla_gpu_enable_triton_gemm=false",
    "--xla_gpu_autotune_level=0",
]
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
# Workers, pages and commands compile many of the same programs, so they share them for the length of one run.
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["XDG_CACHE_HOME"] = CACHE.name
# Several workers share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def compile_quickly(lowered, compile=jax.stages.Lowered.compile):
    """Optimising a single fit takes far longer than it saves here. Batches and child processes compile as for users."""
    batched = lowered.as_text().startswith("module @jit__map_lanes")
    return compile(lowered, None if batched else {"xla_backend_optimization_level": 0})


jax.stages.Lowered.compile = compile_quickly
# This shortens lowering. As a changed setting, it also keeps those programs from child processes.
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_collection_finish():
    """Tracing makes many objects, and so starts many searches for garbage, which need not cover the imports."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def no_figure_stays_open():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public experimental data, which is not part of the project."""
    if "JAXUNFOLD_DATA" not in os.environ:
        pytest.skip("JAXUNFOLD_DATA is not set")
    return Path(os.environ["JAXUNFOLD_DATA"])


@pytest.fixture(scope="session")
def stored():
    """Loads a synthetic problem with known answers by name, such as "small" or "prompt"."""
    return lambda name: dict(np.load(Path(__file__).parents[1] / "benchmarks" / "data" / f"{name}.npz"))


@pytest.fixture
def frames(tmp_path):
    """A file from pandas' `to_hdf`, which needs PyTables and so is stored.

    The same three events are in "fixed", "table" and "levels" (a table with two index levels). "matrix" is
    [[0.9, 0.3], [0.1, 0.7]], "counts" a Series of (150, 150), and "unsorted" one from `value_counts`.
    """
    path = tmp_path / "frames.h5"
    path.write_bytes(lzma.decompress((Path(__file__).parent / "io" / "pandas.h5.xz").read_bytes()))
    return path


@pytest.fixture
def root_object(tmp_path):
    """Writes a ROOT file that lists an object "m" of a class which uproot cannot write."""
    import uproot

    def key(*texts):
        return b"".join(bytes([len(text)]) + text.encode() for text in texts)

    def write(kind):
        path = tmp_path / "object.root"
        name = "m" * 20
        with uproot.recreate(path) as file:
            file[name] = "text"
        old = key("TObjString", name, "Collectable string class")
        path.write_bytes(path.read_bytes().replace(old, key(kind, "m", " " * (len(old) - len(kind) - 4))))
        return path

    return write
