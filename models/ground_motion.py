"""An earthquake that needs no file."""

import numpy as np

from pymc_falsify import Signal


def synthetic_ground_motion(
    random_seed: int | None = 0, *, duration: float = 30, dt: float = 0.02, peak: float = 3.417
) -> Signal:
    """A ground acceleration in m/s²: filtered noise that builds up, holds and dies away.

    The spectrum is Kanai and Tajimi's for firm soil, with a high-pass filter so that the ground
    does not drift. The defaults have the step and peak of the 1940 El Centro record.

    Parameters
    ----------
    random_seed : int, optional
        Which earthquake.
    duration, dt : float
        Its length and sampling step, in seconds.
    peak : float
        Its largest absolute acceleration.
    """
    if not (0 < 2 * dt <= duration < np.inf and 0 < peak < np.inf):
        raise ValueError(
            f"dt and peak must be positive and duration at least two steps, not dt={dt}, "
            f"peak={peak} and duration={duration}."
        )
    n = round(duration / dt) + 1
    s = 2j * np.pi * np.fft.rfftfreq(n, dt)
    soil = (2 * 0.6 * 15 * s + 15**2) / (s**2 + 2 * 0.6 * 15 * s + 15**2)
    high_pass = s**2 / (s**2 + 2 * 0.6 * 1.5 * s + 1.5**2)
    noise = np.random.default_rng(random_seed).standard_normal(n)
    stationary = np.fft.irfft(np.fft.rfft(noise) * soil * high_pass, n)
    progress = np.linspace(0, 1, n)
    envelope = np.minimum((progress / 0.06) ** 2, np.exp(-3 * np.maximum(progress - 0.2, 0)))
    values = stationary * envelope
    return Signal(values * (peak / np.abs(values).max()), dt)
