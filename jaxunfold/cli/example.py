"""The files of `jaxunfold example --analysis`: a toy, and no experiment's data or simulation."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np

from jaxunfold._core import InputError
from jaxunfold.io.columns import EventColumns
from jaxunfold.io.files import io_extra

# Of each process: the events that are expected, their mean pt above its least, and the width of their mass.
PROCESSES = {"signal": (8000, 35, 5), "top": (400, 50, 20), "diboson": (200, 60, 8)}
SIMULATED_PER_EXPECTED = 5
MEASURED = ("pt", "y", "mass", "triggered")


def write_analysis(folder: Path, seed: int) -> None:
    """The data's spectra are a tenth harder than the simulation's."""
    with io_extra():
        import uproot

    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty: name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    data = []
    for name, (expected, mean, width) in PROCESSES.items():
        data.append(_events(random, random.poisson(expected), 1.1 * mean, width))
        events = _events(random, SIMULATED_PER_EXPECTED * expected, mean, width)
        events["w_mc"] = 0 * events["pt"] + 1 / SIMULATED_PER_EXPECTED
        truth = {key: each for key, each in events.items() if key not in MEASURED}
        events = {key: each[events["triggered"]] for key, each in events.items()}
        pt, y = events["true_pt"], events["true_y"]
        events["sf"] = 0 * pt + 1
        weights = {f"sf_lepton_{k}": 1 + 0.002 * np.cos(k + pt / 40 * np.sin(k) + y**2 / 4) for k in range(80)}
        with uproot.recreate(folder / f"{name}.root") as file:
            file.mktree("truth", truth)
            for side, sign in (("up", 0.003), ("down", -0.003)):
                weights |= {f"sf_trigger_{k}_{side}": 1 + sign * np.cos(k * y / 7) for k in range(14)}
                for k in range(3):
                    shifted = {key: (1 + sign * np.cos(k * y)) * events[key] for key in ("pt", "mass")}
                    file.mktree(f"momentum_{k}_{side}", events | shifted)
            file.mktree("nominal", events | {key: each.astype("f4") for key, each in weights.items()})
    with uproot.recreate(folder / "data.root") as file:
        file.mktree("events", {key: np.concatenate([each[key] for each in data]) for key in MEASURED})
    shutil.copyfile(Path(__file__).with_name("analysis.toml"), folder / "analysis.toml")


def _events(random: np.random.Generator, size: int, mean: float, width: float) -> EventColumns:
    pt = 10 + random.exponential(mean, size)
    events: EventColumns = {"cos_theta": random.uniform(-1, 1, size)}
    events["triggered"] = random.random(size) < 0.85 - 0.15 * events["cos_theta"] ** 2
    for name, true, resolution in (
        ("pt", pt, 2 + 0.06 * pt),
        ("y", random.normal(0, 1.3, size), 0.08),
        ("mass", random.normal(91, width, size), 2),
    ):
        events |= {f"true_{name}": true, name: np.where(events["triggered"], random.normal(true, resolution), -999)}
    return events
