"""Reading inputs from files, and writing results to them."""

import importlib
from typing import Any

_HOMES = {
    "binned": "read_histogram read_matrix read_vector",
    "tables": "iter_table read_table",
    "responses": "count_events read_counts read_response response_from_events",
    "ogip": "Observation read_ogip",
    "storage": "load save",
    "export": "to_csv to_hist to_pandas to_root",
    "hepdata": "to_hepdata",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
