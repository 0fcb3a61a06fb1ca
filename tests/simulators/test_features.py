from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import linalg, signal

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction

TIMES = 0.01 * np.arange(1000)
CHAIN = np.array([[2.0, -1, 0], [-1, 2, -1], [0, -1, 1]])


def tone(frequency):
    return np.sin(2 * np.pi * np.multiply.outer(frequency, TIMES))


@pytest.mark.parametrize(("samples", "segment"), [(200, None), (201, None), (200, 64), (200, 51)])
def test_power_spectrum_equals_scipys(samples, segment):
    records = np.random.default_rng(0).normal(3, 1, (samples, 2))
    _, expected = signal.welch(records, 50, nperseg=segment or samples, axis=0)
    np.testing.assert_allclose(pf.power_spectrum(records, 0.02, segment=segment, axis=0), expected)


def test_peaks_are_found_between_bins_and_lowest_first():
    low = np.linspace(2, 3, 41)
    peaks = pf.peak_frequencies(0.2 * tone(low) + tone(17.33), 0.01, 2)
    # A parabola through a Hann peak is off by at most 0.016 bins.
    np.testing.assert_allclose(peaks, np.c_[low, np.full(41, 17.33)], atol=0.002)


def test_peaks_that_do_not_exist_are_nan():
    peaks = pf.peak_frequencies([tone(5), 0 * TIMES, np.nan * TIMES], 0.01, 2)
    np.testing.assert_allclose(peaks, [[5, np.nan], [np.nan] * 2, [np.nan] * 2], atol=1e-9)


def test_natural_frequencies_equal_scipys():
    factors = np.random.default_rng(0).normal(size=(2, 20, 6, 6))
    mass, stiffness = factors @ factors.mT * np.reshape([1e3, 1e9], (2, 1, 1, 1))
    squares = [linalg.eigh(k, m, eigvals_only=True) for m, k in zip(mass, stiffness, strict=True)]
    expected = np.sqrt(squares)[:, :4] / (2 * np.pi)
    np.testing.assert_allclose(pf.natural_frequencies(mass, stiffness, 4), expected, rtol=1e-8)


def test_rigid_and_massless_modes_are_zero_and_infinite():
    free = pf.natural_frequencies([1, 1], [[1, -1], [-1, 1]])
    np.testing.assert_allclose(2 * np.pi * free, [0, 2**0.5], atol=1e-7)
    in_series = pf.natural_frequencies([0, 1], [[2, -1], [-1, 1]])
    np.testing.assert_allclose(2 * np.pi * in_series, [0.5**0.5, np.inf])


def test_an_unstable_model_is_nan_and_affects_no_other():
    stiffness = [CHAIN, CHAIN - 0.3 * np.eye(3), -CHAIN, CHAIN * np.nan]
    frequencies = pf.natural_frequencies(np.eye(3), stiffness)
    np.testing.assert_allclose(frequencies[0], np.sin(np.array([1, 3, 5]) * np.pi / 14) / np.pi)
    assert np.isnan(frequencies[1:]).all()
    assert np.isnan(pf.natural_frequencies([1, -0.5, 1], CHAIN)).all()


def test_symbolic_features_batch_to_the_numpy_values():
    def features(k, sin, stack):
        record = stack([sin(20 * k * TIMES), sin(50 * k * TIMES)], axis=1)
        return [
            pf.power_spectrum(record, 0.01, segment=100, axis=0),
            pf.peak_frequencies(record, 0.01, axis=0),
            pf.natural_frequencies([1, 2], [[k + 1, -1], [-1, 1]]),
            pf.natural_frequencies(stack([k, k, 1.0]), k * CHAIN, count=2),
        ]

    k, values = pt.dscalar(), np.array([0.7, 1.0, 1.9])
    batched = BatchFunction([k], features(k, pt.sin, pt.stack))(values)
    for index, value in enumerate(values):
        for ours, expected in zip(batched, features(value, np.sin, np.stack), strict=True):
            np.testing.assert_allclose(ours[index], expected, atol=1e-12)


def test_a_feature_is_a_simulators_summary_statistic():
    with pm.Model() as model:
        pm.Simulator(
            "y",
            lambda rng, f, size: np.sin(2 * np.pi * f * TIMES + rng.uniform(0, 6)),
            pm.Flat("f"),
            sum_stat=partial(pf.peak_frequencies, dt=0.01),
            distance=pf.ErrorSidak(0.02),
            observed=tone(5),
        )
    logp = model.compile_logp(mode="FAST_COMPILE")
    assert [logp({"f": f}) for f in (4.9, 5.03, 5.1)] == [-np.inf, 0, -np.inf]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.power_spectrum(np.ones((100, 2))), "axis=0"),
        (lambda: pf.power_spectrum(TIMES, segment=2000), "from 8 to 1000"),
        (lambda: pf.power_spectrum(TIMES, dt=0), "dt must be"),
        (lambda: pf.power_spectrum([np.nan, *TIMES]), "missing values"),
        (lambda: pf.peak_frequencies(TIMES, count=0), "count must be"),
        (lambda: pf.natural_frequencies([1, 1], CHAIN), "of one size"),
        (lambda: pf.natural_frequencies([1, 1, 1], CHAIN, 4), "only 3 degrees"),
        (lambda: pf.natural_frequencies([1, 1, 1], np.triu(CHAIN)), "stiffness matrix is not sym"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
