import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from small_models import LINE, TIMES, polynomial, run

import pymc_falsify as pf

# pm.Simulator itself calls PyTensor in a deprecated way.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*RandomVariable:DeprecationWarning")
REACH = 0.05 * stats.norm.isf((1 - 0.9 ** (1 / 12)) / 2)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def classes():
    models = {"_flat $": polynomial(0), r"$\line$": polynomial(1), "parabola": polynomial(2)}
    found = pf.sample_classes(models, draws=100, particles=200, random_seed=0, progressbar=False)
    return list(models.values()), found


def drawn(figure, label, panel=0):
    """The points of the first line or band with this label."""
    ax = figure.axes[panel]
    artist = next(a for a in [*ax.lines, *ax.collections] if a.get_label().startswith(label))
    if artist in ax.lines:
        return artist.get_xydata()
    return np.concatenate([path.vertices for path in artist.get_paths()])


def render(figure):
    figure.savefig(io.BytesIO(), dpi=20)


def given_draws(**values):
    posterior = xr.Dataset({name: (["chain", "draw"], v[None]) for name, v in values.items()})
    return xr.DataTree.from_dict({"posterior": posterior})


def test_the_fit_shows_the_measurements_and_the_draws_spread(classes):
    model, idata = classes[0][1], classes[1][r"$\line$"]
    curves = idata.posterior["coefficients"].values.reshape(-1, 2) @ [TIMES**0, TIMES]
    figure = pf.plot_fit(idata, model, prob=0.5)
    np.testing.assert_allclose(drawn(figure, "measured").T, [TIMES, LINE])
    np.testing.assert_allclose(drawn(figure, "median")[:, 1], np.median(curves, 0), atol=1e-3)
    assert drawn(figure, "range")[:, 1].max() == pytest.approx(curves.max())
    top = np.quantile(curves[:, -1], 0.75)
    assert drawn(figure, "50% band")[:, 1].max() == pytest.approx(top, abs=2e-3)
    with model:
        figure = pf.plot_residuals(idata)
    np.testing.assert_allclose(drawn(figure, "bounds")[:, 1], -REACH)
    assert np.abs(drawn(figure, "range")[:, 1]).max() <= REACH


@pytest.mark.parametrize("with_model", [True, False])
def test_a_falsified_class_shows_its_closest_model_and_its_misses(classes, with_model):
    model, idata = classes[0][0] if with_model else None, classes[1]["_flat $"]
    level = idata["closest"]["coefficients"].values[0, 0]
    np.testing.assert_allclose(drawn(pf.plot_fit(idata, model), "closest")[:, 1], level)
    missed = np.abs(level - LINE) > REACH
    crosses = drawn(pf.plot_residuals(idata, model), "beyond")
    np.testing.assert_allclose(crosses.T, [TIMES[missed], (level - LINE)[missed]])


def test_each_sensor_of_an_ordinary_likelihood_gets_a_panel():
    shape = np.column_stack([TIMES, -TIMES])
    with pm.Model(coords={"time": TIMES[::-1], "sensor": ["$a_$", "b"]}):
        gain = pm.Normal("gain")
        pm.Normal("y", gain * shape, 1, observed=shape, dims=("time", "sensor"))
        pm.Cauchy("z", gain, 1, observed=LINE)
        idata = given_draws(gain=np.array([1.0, 2, 3]))
        figure = pf.plot_fit(idata, var_names="y")
        np.testing.assert_allclose(drawn(figure, "median", 1).T, [TIMES, -2 * TIMES[::-1]])
        render(figure)
        assert len(pf.plot_residuals(idata, var_names="y", coords={"sensor": "b"}).axes) == 1
        with pytest.raises(ValueError, match="no mean for 'z'"):
            pf.plot_fit(idata)
        figure = pf.plot_fit(idata, var_names="z", expression=gain + 1, x=TIMES)
        np.testing.assert_allclose(drawn(figure, "median")[:, 1], 3)


def test_a_long_record_is_thinned_and_says_so():
    times = np.linspace(0, 1, 100_000)
    with pm.Model():
        pf.Unfalsified("y", pm.Normal("k") * times, pf.ErrorSidak(1), observed=times)
        figure = pf.plot_fit(given_draws(k=np.linspace(2, 1, 4000)), x=times)
    envelope = drawn(figure, "range of 100 draws")
    assert len(envelope) < 10_000
    assert envelope[:, 1].max() == 2
    assert len(drawn(figure, "measured")) == 100_000


CALLS = type("Counter", (), {"n": 0})


def line(k):
    CALLS.n += 1
    return k * TIMES


@pytest.mark.parametrize("measured", [TIMES, TIMES + 1])
def test_plots_run_an_outside_simulator_only_to_check_it(measured, tmp_path):
    def model():
        with pm.Model() as built:
            predicted = pf.External(line, 12)(k=pm.Uniform("k", 0, 2))
            pm.Potential("y", pf.ErrorSidak(0.1).logp(predicted, measured))
        return built

    pf.sample_rejection(200, model=model(), random_seed=0).to_netcdf(tmp_path / "result.nc")
    before = CALLS.n
    idata = xr.load_datatree(tmp_path / "result.nc")
    assert len(drawn(pf.plot_fit(idata, model()), "measured")) == 12
    pf.plot_residuals(idata, model())
    assert 0 < before <= CALLS.n <= before + 2 * 2


@pytest.mark.parametrize("offset", [0, 3])
def test_a_table_s_result_needs_no_model(offset):
    k = np.linspace(0, 2, 21)
    runs = pd.DataFrame({"$x_$": k, "gone": np.nan, "b": 2 * k})
    parameters = {"k $_$": k, "fixed": 1}
    result = pf.falsify(runs, [1, np.nan, 2 + offset], pf.ErrorSidak(0.1), parameters)
    fit, residuals, axes = (p(result) for p in (pf.plot_fit, pf.plot_residuals, pf.plot_survivors))
    for figure in (fit, residuals, axes):
        render(figure)
    falsified, highlighted = (np.array(c.get_segments()) for c in axes.axes[0].collections)
    if offset:
        assert drawn(residuals, "beyond")[:, 0].tolist() == [0, 2]
        assert (len(falsified), len(highlighted)) == (21, 10)
    else:
        np.testing.assert_allclose(highlighted[:, :, 1], [[0.45, 0.5], [0.5, 0.5], [0.55, 0.5]])
        assert len(falsified) == 18
        assert drawn(fit, "median")[-1, 1] == pytest.approx(2)


def test_class_probabilities_are_those_of_compare_path(classes):
    figure = pf.plot_class_probabilities(classes[1], prior=[1, 1, 5])
    path = pf.compare_path(classes[1], prior=[1, 1, 5])
    np.testing.assert_allclose([line.get_ydata() for line in figure.axes[0].lines], path.T)
    assert len(figure.legends[0].get_texts()) == 3
    render(figure)


def test_progress_is_drawn_for_every_verdict(classes):
    with pytest.raises(pf.NotConverged) as stopped:
        run(polynomial(2), particles=200, max_simulations=3000)
    for idata in [*classes[1].values(), stopped.value.result]:
        first = pf.run_history(idata).query("search == 0")
        points = drawn(pf.plot_progress(idata), "search 1")
        np.testing.assert_allclose(points, first[["n_simulations", "threshold_y"]])
    with pytest.raises(ValueError, match="no tempering level"):
        pf.plot_progress(pf.falsify([[1.0]], [1], pf.ErrorSidak(1)))


def test_a_stochastic_simulator_is_refused_with_the_remedy():
    with pm.Model():
        rule, k = pf.ErrorSidak(1), pm.Normal("k")
        pm.Simulator("y", lambda rng, k, size: k * TIMES, k, distance=rule, observed=TIMES)
        with pytest.raises(ValueError, match="sample_posterior_predictive"):
            pf.plot_fit(given_draws(k=np.ones(3)))


def test_dates_do_not_overlap_in_the_narrow_panels_of_the_residual_checks():
    dates = np.arange("2024-01-01", "2024-10-27", 2, dtype="datetime64[D]").astype("M8[ns]")
    measured = np.random.default_rng(0).normal(size=len(dates))
    with pm.Model(coords={"date": dates}):
        level = pm.Normal("level") * np.ones(len(dates))
        pf.Unfalsified("y", level, pf.Likelihood(1.0), observed=measured, dims="date")
        figure = pf.plot_residual_checks(pf.sample(50, random_seed=0, progressbar=False))
    figure.canvas.draw()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
    assert len(boxes) > 2 and not any(box.count_overlaps(boxes) > 1 for box in boxes)
