"""Differentiable unfolding of detector-smeared spectra."""

import importlib
from typing import Any

import jax

jax.config.update("jax_enable_x64", True)

_HOMES = {
    "errors": "InputError UnfoldingWarning",
    "detector.binning": "Grid",
    "detector.merged": "MergedGrid",
    "detector.tree": "TreeBinning",
    "detector.response": "Response",
    "detector.area": "effective_area",
    "model.model": "Model",
    "model.spectra": "Bins",
    "model.splines": "Splines",
    "model.shaped_splines": "ShapedSplines",
    "model.likelihoods": "Poisson Gaussian",
    "model.regularizers": "Tikhonov LogTikhonov MaxEnt",
    "model.backgrounds": "OffRegion",
    "model.priors": "Normal Uniform",
    "model.systematics": "Systematic",
    "estimate": "Estimate",
    "inference.fit": "fit fit_each Fit",
    "inference.scan": "scan scan_each",
    "inference.batching": "sharded",
    "inference.sample": "sample",
    "inference.density": "log_density",
    "inference.unfold": "unfold",
    "inference.iterative_bayes": "iterative_bayes",
    "inference.wiener": "wiener_svd",
    "validation.toys": "toys",
    "validation.validate": "validate",
    "io.storage": "load save",
}


def __getattr__(name: str) -> Any:
    if name in ("io", "plot", "datasets"):
        return importlib.import_module(f"jaxunfold.{name}")
    if name == "shapes":
        return importlib.import_module("jaxunfold.model.shapes")
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"jaxunfold.{module}"), name)
    raise AttributeError(name)
