"""Gammapy's spectrum datasets, read by their interface as the OGIP files that they stand for."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csc_array

from jaxunfold._core import InputError
from jaxunfold.io.files import reading
from jaxunfold.io.ogip.reading import Redistribution, Spectrum

# A SpectrumDataset or a SpectrumDatasetOnOff. Gammapy is no dependency, so neither has a type here.
Dataset: TypeAlias = Any


def read_dataset(dataset: Dataset, unit: str, background: bool) -> tuple[Spectrum, Spectrum | None, Redistribution]:
    """The on counts, any off counts or exact background, and the response in cm2 s. Its `mask` marks good channels."""
    with reading(dataset.name, "a spectrum dataset of Gammapy"):
        counts = np.ravel(dataset.counts.data).astype(np.float64)
        reco, true = (part.geom.axes[0].edges.to_value(unit) for part in (dataset.counts, dataset.exposure))
        if len(counts) != len(reco) - 1 or dataset.edisp is None:
            raise InputError("it must be the spectrum of one region, with an energy dispersion")
        matrix = dataset.edisp.get_edisp_kernel().pdf_matrix.T * dataset.exposure.quantity.to_value("cm2 s").ravel()
        ones = np.ones_like(counts)
        good = ones > 0 if dataset.mask is None else np.ravel(dataset.mask.data)
        on = Spectrum(Path(dataset.name), counts, good, ones, ones, 0 * ones, {}, False, None)
        off = None
        if background and getattr(dataset, "counts_off", None) is not None:
            off = on._replace(counts=ones * np.ravel(dataset.counts_off.data))
            on = on._replace(region=np.ravel(dataset.alpha.data))
        elif background and dataset.background is not None:
            off = on._replace(counts=ones * np.ravel(dataset.npred_background().data), variance=0 * ones)
        return on, off, Redistribution(csc_array(matrix, dtype=np.float64), true, reco[:-1], reco[1:])
