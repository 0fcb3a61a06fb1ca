"""The examples on engineering practice, run as a user runs them."""

import re
import runpy

import numpy as np
import pytest
from locations import ROOT, shared
from scripts import run_example

import pymc_falsify as pf

pytestmark = pytest.mark.slow


def test_the_bridge_example_lists_the_five_published_survivors(tmp_path):
    output = run_example(tmp_path, "bridge.py", shared("data/bridge"))
    assert "5 of 1,024 runs survive" in output
    assert re.findall(r"^(\d+) .* 0\.2$", output, re.M) == ["321", "322", "323", "577", "833"]


def test_the_excavation_example_finds_the_125_published_survivors(tmp_path):
    output = run_example(tmp_path, "excavation.py", shared("data/excavation"))
    assert "125 of 1,426 runs survive. Their row numbers add up to 59,610." in output
    assert "(20, 75, 130, 170)" in output
    probability, worst = map(float, output.split()[-2:])
    assert 0 < probability < worst < 1


def test_the_tanks_fail_their_check_and_correlated_errors_widen_the_bands(tmp_path):
    output = run_example(tmp_path, "tanks.py", shared("data/tanks"))
    assert len(re.findall(r"^(plain|overflow|leaky) .*autocorrelation", output, re.M)) == 3
    independent, correlated = re.findall(r"RMSE ([\d.]+) V.* cover ([\d.]+)%", output)
    assert float(independent[0]) < 0.25 and float(independent[1]) < 85 <= float(correlated[1])


def test_a_gaussian_likelihood_misses_the_truth_that_falsification_holds(tmp_path):
    output = run_example(tmp_path, "biased_errors.py")
    gaussian, survivors = re.findall(r"([\d.]+) +([\d.]+) +(?:True|False)", output)
    assert float(gaussian[1]) < 195
    assert 190 < float(survivors[0]) < 200 < float(survivors[1]) < 210


def test_the_emulated_frame_agrees_with_the_full_sampler_and_a_second_run_resumes(tmp_path):
    pytest.importorskip("distributed")
    output = run_example(tmp_path, "frame_opensees.py")
    log_evidence, se = map(float, re.findall(r"evidence (\S+) ± ([\d.]+)\.", output)[0])
    new, stored = map(int, re.findall(r"(\d+) new runs of (\d+)", output)[0])
    assert new < stored < 150

    example = runpy.run_path(str(ROOT / "examples" / "frame_opensees.py"))
    model = example["model_of"](pf.External(example["frequencies"], shape=3))
    full = pf.sample(500, model=model, particles=300, random_seed=0, progressbar=False)
    found = pf.evidence(full)
    assert abs(log_evidence - found.log_evidence) < 3 * np.hypot(se, found.se)
    ranges = re.findall(r"(\w+): ([\d.]+) to ([\d.]+) \(truth ([\d.]+)\)", output)
    assert len(ranges) == 2
    for name, *numbers in ranges:
        (lower, upper, truth), draws = map(float, numbers), full.posterior[name].values
        assert lower < truth < upper
        assert [lower, upper] == pytest.approx([draws.min(), draws.max()], abs=0.02)

    again = run_example(tmp_path, "frame_opensees.py")
    more, total = map(int, re.findall(r"(\d+) new runs of (\d+)", again)[0])
    assert more < new and total == stored + more
