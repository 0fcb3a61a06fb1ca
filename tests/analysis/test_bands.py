import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_falsify as pf

X = np.array([1.0, 2.0, 3.0])
K = stats.norm(2, 0.1).ppf((np.arange(1000) + 0.5) / 1000).reshape(2, 500)
Z = stats.norm.ppf(0.95)


@pytest.fixture
def fitted():
    with pm.Model("beam", coords={"at": X}) as model:
        mu = pm.Deterministic("mu", pm.Normal("k") * X, dims="at")
        errors = pf.autoregressive(pm.HalfNormal("sigma"), 0.8)
        pf.Unfalsified("y", mu, pf.Likelihood(errors), observed=[9, np.nan, 9], dims="at")
        pm.Normal("z", mu, 0.3, observed=[9, 9, 9])
        pm.Potential("p", pf.ErrorSidak(1).logp(mu, [9, 9, 9]))
    result = az.from_dict({"posterior": {"beam::k": K, "beam::sigma": np.full(K.shape, 0.3)}})
    return result, model, errors


@pytest.mark.parametrize("name", ["mu", "beam::mu", "y", "z", "p"])
def test_a_name_in_a_named_model_gives_the_prediction_and_never_the_data(fitted, name):
    result, model, _ = fitted
    for expression in (name, model[name]):
        np.testing.assert_allclose(pf.predict(result, expression, model), K[..., None] * X)


def test_the_band_of_a_new_measurement_adds_the_errors(fitted):
    result, model, free = fitted
    predicted = pf.predict(result, "y", model)
    spread = np.hypot(0.1 * X, 0.3)
    laws = [(0.3, 0), (free, 0), (result.posterior["beam::sigma"], 0), (pf.ErrorBH(0.3), 0)]
    for errors, bias in [
        *laws,
        (pm.Normal.dist(1, 0.3), 1),
        (pf.combine_errors(model=pm.Normal.dist(1, 0.3)), -1),
    ]:
        band = pf.bands(predicted, 0.9, errors=errors)
        # A simulated 5% quantile has a standard error of 0.01 standard deviations.
        for end, side in (("lower", -Z), ("upper", Z)):
            np.testing.assert_allclose((band[end] - 2 * X + bias) / spread, side, atol=0.04)
    assert band.equals(pf.bands(predicted, 0.9, errors=errors))
    with pytest.raises(ValueError, match="lost their draws"):
        pf.bands(predicted.drop_encoding(), errors=free)


def test_a_prediction_can_be_saved(fitted, tmp_path):
    predicted = pf.predict(fitted[0], "y", fitted[1])
    predicted.to_netcdf(tmp_path / "prediction.nc")
    assert (tmp_path / "prediction.nc").stat().st_size > predicted.nbytes


@pytest.mark.parametrize("name", ["y", "z"])
def test_plot_fit_draws_the_band_of_new_measurements(fitted, name):
    result, model, _ = fitted
    figure = pf.plot_fit(result, model, var_names=name, x=X + 0.5, errors=True)
    [band] = [c for c in figure.axes[0].collections if c.get_label() == "90% of new measurements"]
    top = band.get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(6 + Z * np.hypot(0.3, 0.3), abs=0.02)
    plt.close(figure)
