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
    r"""The true spectra of several observables of the same events, with the covariance between them.

    Each observable is unfolded as by `unfold`. Since they share their events, the data give two of them the covariance

    $$
    C_{ab} = G_a N_{ab} G_b^\top
    $$

    where G is the derivative of an observable's values by its counts, and N holds the squared weights of the events in
    each pair of reco bins. The simulated samples and the nuisances add theirs. See "Correlations between results" in
    the manual.

    The result is a joined one, as from `join`. Its `covariance` is that of all bins, and `converged` is false if any
    observable failed. `select(name)` gives one observable, with its own intervals, pulls and goodness of fit.

    One pass over the events fills the responses and variations of all observables, for all samples that have the same
    `source`. To choose reco bins, the start of the simulation is read before that.

    Reco bins that you do not give are the true bins split in three, or in two along each of several axes. Each edge
    moves by the median of reco minus true near it, so the detector need not be calibrated. The outermost bins reach as
    far as 98% of the events from the ends of the true range. They do not depend on the data.

    Args:
        simulation: the simulated signal.
        measured: named columns of the selected events. For weights, flags or files, give a `Simulation` whose truth
            is None. With None, the counts are those that the simulation expects, as for a blind analysis.
        observables: the true edges of each, by the name of its column. An observable of several axes may have any
            name, and is a dict with the edges of each column, or a binning with labels.
        background: a `Simulation` whose weights are scaled to the data, or a dict of backgrounds by name. One that is
            not simulated is a dict by observable of what `unfold` takes. Its own errors count as independent between
            observables.
        systematics: any number of `Variation` and `Systematic`. Give a `Systematic` that has an entry for each reco
            bin as a dict by observable. Variations of one name are one parameter, so a jet scale can move the signal
            and the backgrounds together.
        reco_bins: a dict with the reco bins of some or all observables. Give your own to add a sideband or a control
            region.
        assume: "resolved" or "smooth", as for `unfold`. Strict bounds have no covariance, so they are refused.
        fixed_prior: whether to give `unfold` the counts that the simulation expects as its `prior_counts`, for a blind
            analysis.

    Returns:
        One `Estimate` with the bins of all observables, one observable after another.

    Examples:
        The first bins of these two observables hold the same events, so they are fully correlated.

        >>> x = np.linspace(0, 1, 1000)
        >>> events = {"x": x, "y": x**2}
        >>> result = ju.unfold_events(ju.Simulation(events, events), events, {"x": [0, 0.5, 1], "y": [0, 0.25, 1]})
        >>> print(result.select("y").values.round(), result.correlation[0, 2].round(1))
        [500. 500.] 1.0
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
