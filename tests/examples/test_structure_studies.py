"""The examples with modes and with impacts."""

import re

import pytest
from scripts import run_example


def test_the_damaged_storey_is_found_although_two_modes_swap(tmp_path):
    output = run_example(tmp_path, "damaged_storey.py")
    assert "before the damage: 2 1 " in output and "Damaged storey: 4" in output
    lower, _, upper = map(float, re.search(r"^4 +(.*)$", output, re.M)[1].split())
    assert 0.55 < lower < 0.65 < upper < 0.75


@pytest.mark.slow
def test_an_impact_oscillators_gap_and_restitution_are_found(tmp_path):
    output = run_example(tmp_path, "impact_oscillator.py")
    for name, true in (("gap", 0.3), ("restitution", 0.7)):
        mean, sd = map(float, re.search(rf"^{name} +(.*)$", output, re.M)[1].split()[:2])
        assert abs(mean - true) < 4 * sd
        assert sd < 0.09  # a third of the prior's
