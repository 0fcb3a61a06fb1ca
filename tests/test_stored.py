"""Files written by released versions. They must always open, so they are never regenerated."""

import json
import shutil

import numpy as np
import pymc as pm
import pytest
import stored_models
import xarray as xr
from known_problems import normal_mass, sidak
from locations import ROOT
from scipy import stats
from small_models import assert_evidence

import pymc_falsify as pf
from pymc_falsify.results import read_record

STORED = ROOT / "tests" / "stored"
OPTIONS = {
    "draws": 25,
    "particles": 100,
    "thresholds": [0.99],
    "random_seed": 0,
    "progressbar": False,
}
TRUTH = np.log(normal_mass(np.array([1.0, -0.5]), 0.02 * sidak(2))).sum()


def stored_model():
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pf.Unfalsified("y", x, pf.ErrorSidak(0.02, phi=0.95), observed=[1.0, -0.5])
    return model


def test_a_format_1_result_opens_whole_and_compares_with_a_new_one():
    with xr.open_datatree(STORED / "result-1.nc") as stored:
        assert_evidence(stored, TRUTH)
        assert list(pf.evidence_path(stored).index) == [0.95, 0.99]
        assert len(pf.run_history(stored)) > 2
        assert pf.predict(stored, "x", stored_model()).shape == (4, 25, 2)
        fresh = pf.sample(model=stored_model(), **OPTIONS)
        table = pf.compare({"stored": stored, "fresh": fresh})
    np.testing.assert_allclose(table["probability"], 0.5, atol=0.1)


@pytest.mark.parametrize("phase", ["searching", "finished"])
def test_a_format_1_checkpoint_resumes(phase, tmp_path):
    path = shutil.copy(STORED / f"checkpoint-1-{phase}.npz", tmp_path)
    for _ in range(2):
        idata = pf.sample(model=stored_model(), checkpoint=path, **OPTIONS)
        assert_evidence(idata, TRUTH)
    assert [file.name for file in tmp_path.iterdir()] == [f"checkpoint-1-{phase}.npz"]


def resume(name, model, tmp_path, **options):
    """From a copy of a stored checkpoint, which must be as it was if it is refused."""
    source = STORED / f"checkpoint-1-{name}.npz"
    path = tmp_path / source.name
    if not path.exists():
        shutil.copy(source, path)
    if name in ("falsified", "mixed"):
        options["thresholds"] = [0.99]
    try:
        return pf.sample(model=model, checkpoint=path, **stored_models.OPTIONS, **options)
    except pf.ModelFalsified as outcome:
        return outcome.result
    except ValueError:
        assert path.read_bytes() == source.read_bytes() and list(tmp_path.iterdir()) == [path]
        raise


def logged(calls, scale=1):
    return lambda k: calls.append(k) or scale * stored_models.deflections(k)


@pytest.mark.parametrize("name", ["external", "falsified", "ode", "mixed"])
def test_a_finished_format_1_checkpoint_gives_the_result_that_it_gave(name, tmp_path):
    model = getattr(stored_models, "decay" if name == "ode" else name)()
    idata = resume(name, model, tmp_path, max_simulations=1)
    with xr.open_datatree(STORED / f"result-1-{name}.nc") as stored:
        assert set(idata.children) == set(stored.children)
        for group in stored.children:
            xr.testing.assert_allclose(idata[group].dataset, stored[group].dataset, rtol=1e-9)
        assert pf.run_history(idata).equals(pf.run_history(stored))
        np.testing.assert_allclose(pf.evidence_path(idata), pf.evidence_path(stored))
        assert read_record(idata).message == read_record(stored).message


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("ode", lambda: stored_models.decay(gain=1.003)),
        ("ode", lambda: stored_models.decay(gain=1.0001)),
        ("mixed", lambda: stored_models.mixed(c=0.7)),
        ("external", lambda: stored_models.external(logged([], 1.003))),
        ("external-searching", lambda: stored_models.external(logged([], 1.003))),
    ],
)
def test_a_format_1_checkpoint_of_an_edited_model_is_refused(name, model, tmp_path):
    with pytest.raises(ValueError, match="predicts differently"):
        resume(name, model(), tmp_path)


def test_a_format_1_checkpoint_allows_a_more_accurate_solver(tmp_path):
    assert "posterior" in resume("ode", stored_models.decay(rtol=1e-9), tmp_path).children


def test_an_unfinished_format_1_checkpoint_keeps_its_runs_and_finishes_right(tmp_path):
    def particles(value):
        if isinstance(value, dict) and value.get("class") == "Particles":
            points, weights = (value["fields"][key] for key in ("points", "log_weight"))
            rows = np.arange(points["shape"][0])
            yield from floats[points["start"] + rows][np.isfinite(floats[weights["start"] + rows])]
        elif isinstance(value, dict | list):
            for member in value.values() if isinstance(value, dict) else value:
                yield from particles(member)

    with np.load(STORED / "checkpoint-1-external-searching.npz") as file:
        floats, content = file["float64"], json.loads(file["content"].tobytes())
    held, calls = np.exp(np.unique(list(particles(content)))), []
    with pytest.raises(pf.NotConverged):
        resume("external-searching", stored_models.external(), tmp_path, max_simulations=1)
    model = stored_models.external(logged(calls))
    idata = resume("external-searching", model, tmp_path)
    kept = model["fit"].owner.inputs[0].tag.external.runs()[0]["k"].to_numpy()
    assert len(held) > 50 and np.isclose(held[:, None], kept, rtol=1e-14).any(axis=1).all()
    assert np.isin(calls, held).sum() <= 2
    ends = np.log(
        1 / (0.5 + np.array([1, -1]) * 0.05 * stats.norm.isf((1 - 0.99 ** (1 / 3)) / 2) / 3)
    )
    assert_evidence(idata, np.log(normal_mass(ends.mean() - 1, np.ptp(ends) / 2)))


def test_a_format_1_result_spares_its_runs_unless_the_function_was_edited():
    with xr.open_datatree(STORED / "result-1-external.nc") as stored:
        fit, calls = stored.posterior["fit"], []
        np.testing.assert_allclose(
            pf.predict(stored, "fit", stored_models.external(logged(calls))), fit
        )
        assert len(calls) <= 2
        edited = stored_models.external(logged([], 5))
        np.testing.assert_allclose(pf.predict(stored, "fit", edited), 5 * fit)
