"""The first paper's six isolator classes, against independent Monte Carlo."""

import numpy as np
import pytest
from locations import reference, shared
from oscillators import rule_named, table

import pymc_falsify as pf
from pymc_falsify import models

pytestmark = pytest.mark.slow
EXPECTED = reference("building")["relative"]
PHIS = [0.9, 0.95, 0.99]


def classes(rule, names=models.ISOLATORS):
    path = shared("data/ground_motion/elcentro_3p417_ms2.txt")
    quake = pf.Signal(pf.read_ground_motion(path, units="m/s2", dt=0.02).values[1:1502], dt=0.02)
    data = table("building_data")
    falsifier = rule_named(rule, EXPECTED["sigma"], PHIS[0])
    return {
        name: models.building(name).model(data["time"], quake, falsifier, data["relative"])
        for name in names
    }


def by_rejection(candidates):
    return {n: pf.sample_rejection(10_000, model=m, random_seed=0) for n, m in candidates.items()}


def by_tempering(candidates):
    return pf.sample_classes(candidates, thresholds=PHIS, random_seed=0, progressbar=False)


@pytest.mark.parametrize("sampler", [by_rejection, by_tempering])
@pytest.mark.parametrize("rule", ["ES", "EB", "LS", "LB"])
def test_surviving_fractions_and_class_probabilities_match(rule, sampler):
    found = sampler(classes(rule))
    for phi in PHIS:
        kept = [EXPECTED["kept"][rule][f"{phi:.2f}"][name] for name in found]
        expected, expected_se = (np.array([k[key] for k in kept]) for key in ("fraction", "se"))
        rows = [pf.evidence_path(idata).loc[phi] for idata in found.values()]
        fractions = np.exp([row["log_evidence"] for row in rows])
        # A count of zero has an error too: that of the count which the reference predicts.
        errors = fractions * [row["se"] for row in rows]
        if sampler is by_rejection:
            errors = np.maximum(errors, np.sqrt(expected * (1 - expected) / 10_000))
        errors = np.hypot(errors, expected_se)
        seen = expected > 0
        assert (np.abs(fractions - expected)[seen] <= 4 * errors[seen]).all(), (phi, fractions)
        assert (fractions[~seen] < 1e-4).all(), (phi, fractions)

        probabilities = expected / expected.sum()
        slopes = (np.eye(len(kept)) - probabilities[:, None]) / expected.sum()
        allowed = 4 * np.sqrt(slopes**2 @ np.where(seen, errors, 2.5e-5) ** 2)
        assert (np.abs(pf.compare_path(found).loc[phi] - probabilities) <= allowed).all()


@pytest.mark.parametrize("name", ["bouc_wen", "bilinear", "caltrans"])
def test_bayesian_evidence_matches_even_far_out_in_the_priors_tails(name):
    found = pf.evidence(pf.sample(250, model=classes("Bayes", [name])[name], random_seed=0))
    expected = EXPECTED["bayes"][name]
    assert abs(found.log_evidence - expected["log_evidence"]) <= 4 * np.hypot(
        found.se, expected["se"]
    )
