"""What analysts hold, all the way to a result: no unit, index or variance is dropped on the way."""

import copy
import datetime
import math
import pickle
import re

import astropy.units as u
import h5py
import hist
import jax
import numpy as np
import pandas as pd
import pytest
import uproot
from matplotlib.figure import Figure

import jaxunfold as ju
from jaxunfold.cli import main
from tests.detector.test_inputs import RECO_EDGES, TRUE_EDGES, filled, table
from tests.problems import BASE, smearing

EDGES = np.array([0.0, 1, 2])
RESPONSE = ju.Response(BASE, EDGES * u.TeV, EDGES * u.TeV)
MODEL = ju.Model(RESPONSE)
ERRORS = np.array([15.55, 18.48])
Systematic = ju.Systematic


def fit(response, counts, **parts):
    return ju.fit(ju.Model(response, **parts), counts)


both = pytest.mark.parametrize("method", [fit, ju.unfold])


def assert_same(result, other):
    np.testing.assert_allclose([result.values, result.errors], [other.values, other.errors], rtol=1e-6)


def backwards(values, index=None):
    """The same entries, in rows that run the other way."""
    return (pd.DataFrame if np.ndim(values) == 2 else pd.Series)(values, index).iloc[::-1]


def histogram(values, variances=None):
    """With its contents set, and not filled."""
    made = hist.Hist(*[hist.axis.Variable(EDGES)] * np.ndim(values), storage=hist.storage.Weight())
    made.view().value = values
    made.view().variance = 0 if variances is None else variances
    return made


@pytest.mark.parametrize("seed", range(3))
def test_the_same_data_in_any_form_gives_the_same_result(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(seed)
    events = table(seed)
    data = table(seed + 100, 500)

    def shuffled(values):
        return pd.Series(values).sample(frac=1, random_state=random)

    def quantity(values):
        return (np.asarray(values) * u.GeV).to(random.choice(["keV", "MeV", "TeV", "erg"]))

    def from_events(position, other, edges=np.asarray):
        arguments = position(events.true), position(events.reco), edges(TRUE_EDGES), edges(RECO_EDGES)
        response = ju.Response.from_events(*arguments, other(events.weights), other(events.detected))
        return response, response.count(position(data.reco), other(data.weights))

    def from_files(ending):
        bins = {"true_bins": TRUE_EDGES, "reco_bins": RECO_EDGES}
        response = ju.io.response_from_events(
            f"mc.{ending}", "true", "reco", weights="weights", detected="detected", rows=700, **bins
        )
        return response, ju.io.count_events(f"data.{ending}", "reco", response, weights="weights")

    for name, frame in (("mc", events), ("data", data)):
        frame = frame.sample(frac=1, random_state=random)
        columns = {key: column.to_numpy() for key, column in frame.items()}
        frame.to_csv(f"{name}.csv")
        frame.rename_axis("event").to_parquet(f"{name}.parquet")
        np.savez(f"{name}.npz", **columns)
        with h5py.File(f"{name}.h5", "w") as file:
            file.update(columns)
        with uproot.recreate(f"{name}.root") as file:
            file["events"] = columns

    response, counts = from_events(np.asarray, np.asarray)
    seen = events[events.detected]
    migrations = filled([TRUE_EDGES, RECO_EDGES], seen.true, seen.reco, weight=seen.weights)
    generated = filled([TRUE_EDGES], events.true, weight=events.weights)
    measured = filled([RECO_EDGES], data.reco, weight=data.weights)
    with uproot.recreate("binned.root") as file:
        file.update({"migrations": migrations, "generated": generated, "measured": measured})
    sums = (data.weights**k for k in (1, 2))
    grouped = [each.groupby(pd.cut(data.reco, RECO_EDGES), observed=False).sum().sort_values() for each in sums]
    forms = [
        from_events(list, list, list),
        from_events(shuffled, shuffled, shuffled),
        from_events(quantity, np.asarray, quantity),
        *map(from_files, ["csv", "parquet", "npz", "h5", "root"]),
        (response, measured),
        (response, ju.Counts(measured)),
        (response, ju.io.read_counts("binned.root:measured")),
        (response, ju.Counts(shuffled(counts.counts), shuffled(counts.variance))),
        (response, ju.Counts(*grouped)),
    ]
    for method in (fit, ju.unfold):
        expected = method(response, counts)
        for form in forms:
            assert_same(method(*form), expected)

    # A histogram holds nothing finer than its bins, which `unfold` allows for and a fit does not need.
    binned = ju.Response.from_histogram(migrations, 0, generated)
    assert_same(fit(binned, measured), fit(response, counts))
    command = "unfold --response binned.root:migrations --true-axis x --generated binned.root:generated"
    assert main(f"{command} --counts binned.root:measured".split()) == 0
    assert_same(ju.load("unfolded.npz"), ju.unfold(binned, counts))
    # Each of the two allows for its own doubt about the shape inside the bins.
    coarse = ju.load("unfolded.npz")
    assert (abs(coarse.values - expected.values) < np.hypot(coarse.errors, expected.errors)).all()


@both
@pytest.mark.parametrize(
    "live_time", [2 * u.min, datetime.timedelta(minutes=2), backwards(pd.to_timedelta([2, 2], "min"))]
)
def test_a_flux_converts_its_time_and_area(method, live_time):
    result = method(RESPONSE, [150, 150])
    flux = result.flux(5e4 * u.cm**2, live_time, 0.5 * u.sr)
    np.testing.assert_allclose(flux.values, result.values / (5 * 120 * 0.5))
    assert u.Unit(flux.unit) == u.Unit("m-2 s-1 sr-1 TeV-1")
    theory = (flux.values * u.Unit(flux.unit)).to("cm-2 h-1 sr-1 GeV-1")
    assert flux.compare(theory, smear=False).chi2 == pytest.approx(0, abs=1e-12)


@both
def test_value_counts_and_labelled_frames_go_by_their_index(method):
    expected = method(RESPONSE, [120, 180])
    events = pd.Series(np.repeat([0.5, 1.5], [120, 180]))
    assert_same(method(RESPONSE, pd.cut(events, EDGES).value_counts()), expected)
    names = pd.cut(events, EDGES, labels=["soft", "hard"])
    assert_same(method(RESPONSE, events.groupby(names, observed=False).size().iloc[::-1]), expected)

    named = ju.Response(pd.DataFrame(BASE, ["soft", "hard"], ["low", "high"]))
    expected = method(ju.Response(BASE), [120, 180])
    for counts in (names.astype(str).value_counts(), pd.Series({"hard": 180, "soft": 120})):
        assert_same(method(named, counts), expected)
    with pytest.raises(ju.InputError, match=r"differ in \['firm', 'hard'\]"):
        method(named, pd.Series({"firm": 180, "soft": 120}))


def test_a_saved_response_keeps_the_labels_of_its_frame(tmp_path):
    ju.save(ju.Response(pd.DataFrame(BASE, ["soft", "hard"])), tmp_path / "response.npz")
    result = fit(ju.load(tmp_path / "response.npz"), pd.Series({"hard": 110, "soft": 190}))
    np.testing.assert_allclose(result.values, np.linalg.solve(BASE, [190, 110]))


@both
def test_weighted_counts_keep_their_errors(method):
    half = RESPONSE.count(np.repeat([0.5, 1.5], 300), np.full(600, 0.25))
    expected = method(RESPONSE, ju.Counts([150, 150], [37.5, 37.5]))
    np.testing.assert_allclose(expected.errors, ERRORS / 2, rtol=0.05)
    for counts in (
        half + half,
        copy.deepcopy(pickle.loads(pickle.dumps(half + half)))[:],
        half + histogram(half.counts, half.variance),
        0.25 * RESPONSE.count(np.repeat([0.5, 1.5], 600)),
        ju.Counts([300, 600], [150, 600]) * backwards([0.5, 0.25]),
        backwards([0.5, 0.25]) * ju.Counts([300, 600], [150, 600]),
    ):
        assert_same(method(RESPONSE, counts), expected)


@both
def test_thousands_and_densities_are_named(method):
    with pytest.warns(ju.UnfoldingWarning, match=r"7\.250 stands for 7250"):
        method(RESPONSE, pd.Series([15.000, 7.250]))
    with pytest.raises(ju.InputError, match="densities"):
        method(ju.Response(BASE / [[10], [40]], reco_bins=[0, 10, 50]), [150, 150])


@both
def test_a_histogram_without_squared_weights_is_no_endless_simulation(method):
    bare = ju.Response.from_histogram(histogram(100 * BASE), "y")
    result = method(bare, [150, 150])
    assert_same(result, method(ju.Response.from_migrations(np.round(100 * BASE), None, EDGES, EDGES), [150, 150]))
    assert (result.errors > 1.1 * ERRORS).all()


@both
def test_a_histogram_is_a_theory(method, tmp_path):
    result = method(RESPONSE, [150, 150])
    theory = np.array([120.5, 170.5])
    with uproot.recreate(tmp_path / "theory.root") as file:
        file["theory"] = theory, EDGES
    exact = result.compare(theory).chi2
    filled_once = filled([EDGES], [0.5, 1.5], weight=theory)
    for given in (histogram(theory), filled_once, ju.io.read_histogram(tmp_path / "theory.root"), backwards(theory)):
        assert result.compare(given).chi2 == pytest.approx(exact)
        ax = result.plot(given, ax=Figure().subplots())
        np.testing.assert_allclose(next(p for p in ax.patches if p.get_label() == "truth").get_data().values, theory)
    simulated = result.compare(histogram(theory, [400, 900])).chi2
    assert simulated == pytest.approx(result.compare(theory, [400, 900]).chi2) and simulated < exact / 2


@both
@pytest.mark.parametrize("counts", [[150, 150], np.int16([150, 150]), np.float32([150, 150]), pd.Series([150, 150])])
def test_the_base_case(method, counts):
    result = method(ju.Response(BASE.tolist()), counts)
    assert_same(result, method(ju.Response(BASE), np.full(2, 150.0)))
    np.testing.assert_allclose([result.values, result.errors], [[100, 200], ERRORS], rtol=0.02)


@both
def test_empty_rows_columns_and_counts(method):
    longer = ju.Response(np.vstack([BASE, [0, 0]]))
    np.testing.assert_allclose(method(longer, [150, 150, 0]).values, [100, 200], rtol=0.01)
    with pytest.raises(ju.InputError, match="40 events in reco bin 2"):
        method(longer, [150, 150, 40])
    with pytest.warns(ju.UnfoldingWarning, match="bin 1 unmeasured"):
        assert method(ju.Response(BASE * [1, 0]), [90, 10]).errors[1] == np.inf
    nothing = method(RESPONSE, [0, 0])
    assert nothing.is_limit.all() and (nothing.upper_limits > 2.9).all() and np.isfinite(nothing.covariance).all()


@both
@pytest.mark.parametrize("counts", [[1, 2, 3], [1, -2], [1, np.nan], [1, np.inf]])
def test_bad_counts_are_named(method, counts):
    with pytest.raises(ju.InputError, match=r"counts must .*(2 bins|bin 1)"):
        method(RESPONSE, counts)


@both
def test_backgrounds_errors_and_misfits(method):
    np.testing.assert_allclose(method(RESPONSE, [180, 160], background=[30, 10]).values, [100, 200], rtol=0.01)
    below = method(RESPONSE, [50, 10], background=[0, 12])
    assert below.converged and (below.values >= 0).all() and below.is_limit[1]
    one_bin = method(ju.Response([[0.5]], variance=[[0.05**2]]), [100])
    assert one_bin.errors[0] / one_bin.values[0] == pytest.approx(0.141, abs=0.002)
    total = method(RESPONSE, [15e4, 15e4], systematics=Systematic.rate("rate", 0.1)).rebin([0, 2])
    assert total.errors[0] / total.values[0] == pytest.approx(0.1, rel=0.02)
    with pytest.warns(ju.UnfoldingWarning, match="poor goodness of fit"):
        method(ju.Response([[0.5], [0.5]]), [100, 900])


def folded(systematic, xi):
    return ju.Model(RESPONSE, background=[30, 10], systematics=systematic).fold([100, 200], xi)


def shaped(initial):
    return ju.ShapedSplines(ju.shapes.Exponential(), initial).parameters.initial


SETS = np.array([[90.0, 50], [100, 60], [130, 65]])
POINTS = np.array([-1.0, 0, 1])
TOYS = np.array([[120.0, 180], [170, 140], [150, 150]])
VECTOR = np.array([3.0, 5.0])
KNOTS = ju.model.clamped_knots([0, 1, 3])

# Each takes a function that it applies to some numbers with an entry for each bin.
PER_BIN = {
    "Counts": lambda form: ju.Counts(form(VECTOR), form(VECTOR**2)).variance,
    "simulated": lambda form: ju.Response(BASE, simulated=form(VECTOR)).simulated,
    "rebin": lambda form: RESPONSE.rebin([0, 2], form(VECTOR)).matrix,
    "from_migrations": lambda form: ju.Response.from_migrations(form(np.round(BASE * 10)), form(9 * VECTOR)).matrix,
    "background": lambda form: ju.Model(RESPONSE, background=form(VECTOR)).fold(form(VECTOR)),
    "OffRegion": lambda form: ju.OffRegion(form(VECTOR), form(VECTOR / 9)).mean,
    "Gaussian": lambda form: ju.Gaussian(form(VECTOR)).precision,
    "Tikhonov": lambda form: ju.Tikhonov(1, bias=form(VECTOR)).bias,
    "LogTikhonov": lambda form: ju.LogTikhonov(1, 1, form(VECTOR)).reference,
    "MaxEnt": lambda form: ju.MaxEnt(1, form(VECTOR)).reference,
    "poisson_nll": lambda form: ju.model.poisson_nll(form(VECTOR), [1, 9]),
    "gaussian_nll": lambda form: ju.model.gaussian_nll([1, 9], [0, 0], covariance=form(VECTOR)),
    "tikhonov_penalty": lambda form: ju.model.tikhonov_penalty(form(VECTOR), 1, "free", 1),
    "log_tikhonov_penalty": lambda form: ju.model.log_tikhonov_penalty([1, 9], 1, 1, form(VECTOR), order=1),
    "maxent_penalty": lambda form: ju.model.maxent_penalty(form(VECTOR), 1, [1, 9]),
    "keep_positive": lambda form: ju.model.keep_positive(form(VECTOR)),
    "rate": lambda form: Systematic.rate("a", form(VECTOR / 9)).weights(1),
    "background rate": lambda form: folded(Systematic.background("a", form(VECTOR / 9)), [1]),
    "from_backgrounds": lambda form: folded(Systematic.from_backgrounds("a", form(VECTOR)), [1]),
    "from_responses": lambda form: folded(Systematic.from_responses("a", form(0.9 * BASE)), [1]),
    "from_sets": lambda form: Systematic.from_sets(
        "a", POINTS, [*map(form, SETS)], variances=[*map(form, SETS)]
    ).weights(1),
    "from_function": lambda form: Systematic.from_function("a", lambda xi, b: b**xi, arguments=[form(VECTOR)]).weights(
        1
    ),
    "fit_each": lambda form: ju.fit_each(MODEL, [*map(form, TOYS)]).values,
    "prior": lambda form: ju.iterative_bayes(RESPONSE, [150, 150], prior=form(VECTOR)).values,
    "wiener_svd": lambda form: ju.wiener_svd(RESPONSE, form(TOYS[0]), form(TOYS[0]), form(VECTOR)).values,
    "choose_bins": lambda form: ju.choose_bins(RESPONSE, form(TOYS[0]), 0.15),
    "toys": lambda form: ju.toys(lambda g: (form(g), form(VECTOR)), form(VECTOR), 3, expected=form(VECTOR)).bias,
    "scale": lambda form: fit(RESPONSE, [150, 150]).scale(form(VECTOR)).values,
    "flux": lambda form: fit(RESPONSE, [150, 150]).flux(form(VECTOR), form(VECTOR)).values,
    "covariance_of": lambda form: fit(RESPONSE, [150, 150]).covariance_of(form(BASE)),
    "compare": lambda form: fit(RESPONSE, [150, 150]).compare(form(TOYS[0]), form(VECTOR)).chi2,
}


@pytest.mark.parametrize("name", PER_BIN)
def test_every_function_goes_by_an_index_and_refuses_a_stray_unit(name):
    call = PER_BIN[name]
    np.testing.assert_allclose(call(backwards), call(np.asarray))
    with pytest.raises(ju.InputError, match="is in kg"):
        call(lambda values: values * u.kg)


def test_points_keep_their_rows_and_parameters_go_by_name():
    x = backwards([0.5, 2.5, 1.0])
    for function in (ju.model.bspline_basis, ju.model.bspline_integrals):
        np.testing.assert_array_equal(function(x, KNOTS), function(x.to_numpy(), KNOTS))
    assert ju.Splines(pd.Series([3, 0, 1]).sort_values()).basis.breaks.tolist() == [0, 1, 3]
    assert shaped(pd.Series({"slope": 2, "norm": 5})).tolist() == [5, 2]
    with pytest.raises(ju.InputError, match="the shape's parameters are"):
        shaped(pd.Series({"index": 2, "norm": 5}))

    slopes = backwards([[0.1, 0.2], [0.3, 0.5]], ["a", "b"])
    plane = Systematic.from_slopes(["a", "b"], slopes, nominal=backwards([0, 1], ["a", "b"]), prior=ju.Normal())
    point = pd.Series({"b": 1, "a": 2})
    np.testing.assert_allclose(plane.weights(point), [1.2, 1.4])
    np.testing.assert_allclose(folded(plane, point), [30 + 180, 10 + 210])


def test_frames_and_histograms_are_rows():
    expected = Systematic.from_sets("a", POINTS, SETS, variances=SETS**1.5).weights(1)
    for given in (
        Systematic.from_sets("a", pd.Series(POINTS), backwards(SETS), variances=backwards(SETS**1.5).iloc[[1, 0, 2]]),
        Systematic.from_sets("a", POINTS, [histogram(row, row**1.5) for row in SETS]),
    ):
        np.testing.assert_allclose(given.weights(1), expected)
    replicas = [Systematic.from_replicas("a", backgrounds=form(SETS)) for form in (np.asarray, pd.DataFrame)]
    np.testing.assert_allclose(*(folded(each, [1, 0, 0]) for each in replicas))

    plain = ju.fit_each(MODEL, TOYS)
    assert_same(ju.fit_each(MODEL, pd.DataFrame(TOYS, [7, 5, 6]).iloc[:, ::-1]), plain)
    weighted = [histogram(row, 4 * row) for row in TOYS]
    np.testing.assert_allclose(ju.fit_each(MODEL, weighted).errors, 2 * plain.errors, rtol=1e-6)
    with pytest.raises(ju.InputError, match="off counts are weighted"):
        ju.fit_each(ju.Model(RESPONSE, background=ju.OffRegion([1, 1], 1)), TOYS, off_counts=weighted)
    cells = np.round(100 * BASE)
    for form in (histogram(cells, 4 * cells), [ju.Counts(row, 4 * row) for row in cells]):
        np.testing.assert_allclose(ju.Response.from_migrations(form).variance, 4 * BASE / 100)


def test_toys_of_weighted_data_are_weighted():
    counts = 100 * ju.Counts([150, 150])
    study = ju.validate(MODEL, counts, n=200).studies["nominal"]
    np.testing.assert_allclose([study.values.std(axis=0), study.errors.mean(axis=0)], [100 * ERRORS] * 2, rtol=0.15)
    # Events of weight 100 under tau are single events under tau / 100^2.
    model = ju.Model(RESPONSE, ju.Tikhonov(1, order=1))
    weighted = ju.scan(model, counts, tau=[1e7]).against([1e4, 2e4])
    single = ju.scan(model, [150, 150], tau=[1e3]).against([100, 200])
    np.testing.assert_allclose(weighted.bias, 100 * single.bias, rtol=1e-4)


def test_ogip_files_take_units_and_refuse_weights(tmp_path):
    exposure = {"area": 2 * u.m**2, "live_time": datetime.timedelta(minutes=2)}
    response = ju.Response(BASE, [1, 2, 4] * u.TeV, [1, 2, 4] * u.TeV)
    path = ju.io.write_ogip(tmp_path, response, backwards([120, 180]), **exposure)
    data = ju.io.read_ogip(path, energy_range=(900 * u.GeV, 5 * u.TeV))
    assert data.counts.tolist() == [120, 180] and data.exposure == pytest.approx(2e4 * 120)
    with pytest.raises(ju.InputError, match="weighted"):
        ju.io.write_ogip(tmp_path, response, 2 * data.response.count([1.5e9]), **exposure)


@both
def test_simulation_errors_need_no_array_larger_than_a_few_matrices(method):
    matrix = smearing(np.linspace(0, 200, 201), 1000)
    response = ju.Response.from_migrations(np.round(1e4 * matrix), np.full(200, 1e4))
    program = str(jax.make_jaxpr(lambda counts: method(response, counts).covariance)(np.full(1000, 50.0)))
    sizes = [math.prod(map(int, shape.split(","))) for shape in set(re.findall(r"f64\[([\d,]+)\]", program))]
    assert matrix.size <= max(sizes) <= 10 * matrix.size
