"""Files written by released versions. They must always open, so they are never regenerated."""

import shutil

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from known_problems import normal_mass, sidak
from locations import ROOT
from small_models import assert_evidence

import pymc_falsify as pf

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
    if phase == "searching":
        with pytest.raises(pf.NotConverged) as caught:
            pf.sample(model=stored_model(), checkpoint=path, max_simulations=1, **OPTIONS)
        assert len(pf.run_history(caught.value.result)) >= 1
    assert_evidence(pf.sample(model=stored_model(), checkpoint=path, **OPTIONS), TRUTH)
