import os
from pathlib import Path

import matplotlib
import numpy as np
import pytest

matplotlib.use("Agg")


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
