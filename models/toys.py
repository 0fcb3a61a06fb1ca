"""Dasgupta and Johnson's toy problem (Eqs. 18-19): yᵢ = (0.9 + 0.2 βᵢ) θ, βᵢ ~ Beta(2, 2)."""

from typing import Any

import numpy as np
import pymc as pm

from pymc_falsify import Unfalsified


def toy(falsifier: Any, observed: Any = (0.921, 1.017), *, simulator: bool = False) -> pm.Model:
    """The toy problem, with a standard normal prior on `theta` and the observed variable `"y"`.

    Parameters
    ----------
    falsifier : Falsifier or Likelihood
        The rule. The paper's errors have a standard deviation of 0.05.
    observed : array_like
        The measurements. The default is the paper's pair.
    simulator : bool
        Hide β in a `pm.Simulator`, as the paper does. By default it is the variable `beta`, which
        gives the same evidence and the same posterior of `theta`, sooner.
    """
    n = np.size(observed)

    def simulate(rng: np.random.Generator, theta: Any, size: Any = None) -> Any:
        return (0.9 + 0.2 * rng.beta(2, 2, size or n)) * theta

    with pm.Model(model=None) as model:
        theta = pm.Normal("theta", 0, 1)
        if simulator:
            pm.Simulator("y", simulate, theta, distance=falsifier, observed=np.ravel(observed))
        else:
            beta = pm.Beta("beta", 2, 2, shape=n)
            Unfalsified("y", (0.9 + 0.2 * beta) * theta, falsifier, observed)
    return model
