"""The examples on engineering practice, run as a user runs them."""

import re

import pytest
from locations import shared
from scripts import run_example

pytestmark = pytest.mark.slow


def test_the_bridge_example_lists_the_five_published_survivors(tmp_path):
    output = run_example(tmp_path, "bridge.py", shared("data/bridge"))
    assert "5 of 1,024 runs survive" in output
    assert re.findall(r"^(\d+) .* 0\.2$", output, re.M) == ["321", "322", "323", "577", "833"]


def test_the_excavation_example_finds_the_125_published_survivors(tmp_path):
    output = run_example(tmp_path, "excavation.py", shared("data/excavation"))
    assert "125 of 1,426 runs survive. Their row numbers add up to 59,610." in output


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


def test_the_frame_s_survivors_hold_the_truth_and_a_second_run_resumes(tmp_path):
    pytest.importorskip("distributed")
    pattern = r"([\d.]+) to ([\d.]+) \(truth ([\d.]+)\)"
    ranges = re.findall(pattern, run_example(tmp_path, "frame_opensees.py"))
    assert len(ranges) == 2
    for lower, upper, truth in (map(float, found) for found in ranges):
        assert 0.4 < lower < truth < upper < lower + 0.6
    assert (tmp_path / "frame.npz").exists()
    assert re.findall(pattern, run_example(tmp_path, "frame_opensees.py")) == ranges
