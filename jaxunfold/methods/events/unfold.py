"""`unfold` for several observables of the same events."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from jaxunfold._core import InputError
from jaxunfold.detector import Events, NamedBins, Simulation
from jaxunfold.methods.events.covariance import joint_result
from jaxunfold.methods.events.inputs import Backgrounds, BinnedEvents, Source, about, expected_counts
from jaxunfold.methods.unfold.unfold import STRICT, Unfolder
from jaxunfold.results import Joined


def unfold_events(
    simulation: Simulation,
    measured: Events | Simulation | None,
    observables: Mapping[str, NamedBins],
    background: Backgrounds = None,
    systematics: Source | Iterable[Source] = (),
    *,
    reco_bins: Mapping[str, NamedBins] | None = None,
    assume: str = "resolved",
    fixed_prior: bool = False,
) -> Joined:
    """The true spectra of several observables, with the covariance between them.

    Each is what `unfold` gives for it, and `result.select(name)` returns that, with its own goodness of fit. Between
    two, the data give the covariance gain_a @ (squared weights in each pair of reco bins) @ gain_b.T. The simulated
    samples and the nuisances add theirs.

    Args:
        measured: named columns of the selected events. For weights, flags or files, give a `Simulation` whose truth
            is None. With None, the counts are those that the simulation expects, as for a blind analysis.
        observables: by the name of a column, its true edges. One of several axes has any name, and the edges of each
            axis by column, or a binning with labels.
        background: a `Simulation`, or a dict of backgrounds by name. One that is not simulated is a dict by observable
            of what `unfold` takes, and its own errors are taken as independent between observables.
        systematics: any number of `Variation` and `Systematic`, or dicts with a `Systematic` for each observable.
        reco_bins: for some of the observables. The others get finer bins than their true ones, placed where the
            simulation measures these.
        assume: "resolved" or "smooth", as for `unfold`.
        fixed_prior: gives `unfold` the counts that the simulation expects as its `prior_counts`.

    Example:
        ```py
        bins = {"pt": pt_edges, "y": y_edges, "both": {"pt": [30, 60, 200], "y": [0, 1, 2.5]}}
        result = ju.unfold_events(simulation, measured, bins, {"top": top}, [ju.Variation("generator", other)])
        result.select("pt").plot()
        ```
    """
    if assume in STRICT:
        raise InputError(f"strict bounds have no covariance to join: use unfold for assume={assume!r}")
    events = BinnedEvents(simulation, measured, observables, background, systematics, reco_bins)
    results: dict = {}
    plans = []
    for name, (response, counts, backgrounds, sources) in events.inputs.items():
        with about(name):
            expected = expected_counts(response, backgrounds) if fixed_prior else None
            unfolder = Unfolder(response, backgrounds, sources, assume=assume, prior_counts=expected)
            results[name] = unfolder(counts)
        plans.append(unfolder.plan)
    return joint_result(events, results, plans)
